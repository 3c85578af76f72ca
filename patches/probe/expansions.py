"""Finds the linear layers that expand a model's cached latents into its keys and values, by following those."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_paged.kernels.fused import PLAIN_TENSORS
from hf_paged.patches.model import foreign
from hf_paged.patches.model.attention import AttentionHandler, EmptyCache
from hf_paged.patches.model.latent import Expansion
from hf_paged.patches.model.view import walk

MOVES = {"cat", "clone", "copy_", "new_empty", "_to_copy", "_unsafe_view"}  # and every view


def find_expansions(
    view: nn.Module, handler: AttentionHandler, run: Callable[[Any, EmptyCache], object]
) -> list[Expansion]:
    """`run` makes one forward of `view` with a handler and a cache. All of the view's modules must be copies."""
    follower = _Follower(handler, {module: place for place, module in enumerate(walk(view))})
    for layer in filter(_is_plain_linear, walk(view)):
        layer.forward = functools.partial(follower.run_linear, layer, layer.forward)
    with follower:
        run(follower, follower.cache)
    return list(dict.fromkeys(each for each in follower.found if each.place not in follower.refused))


def _is_plain_linear(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or layer.bias is not None or foreign.is_foreign(layer.forward):
        return False
    return type(layer.weight) in PLAIN_TENSORS and layer.weight.is_floating_point() and not layer.weight.is_meta


class _Follower(TorchDispatchMode):
    """From the cache to the attention, nothing but one linear layer may compute with the latents."""

    def __init__(self, handler: AttentionHandler, places: dict[nn.Module, int]) -> None:
        super().__init__()
        self.handler, self.places, self.cache = handler, places, EmptyCache(0)
        self.found: list[Expansion] = []
        self.refused: set[int] = set()
        self._start_over()

    def _start_over(self) -> None:
        self._followed: list[Tensor] = []
        self._products: list[tuple[nn.Module, Tensor, Tensor]] = []
        self._is_aside = self._has_computed = False
        self.cache.updates.clear()

    def _is_followed(self, value: object) -> bool:
        cached = (states for update in self.cache.updates for states in update[:2])
        return isinstance(value, Tensor) and any(_base(value) is _base(each) for each in (*cached, *self._followed))

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._is_aside and any(map(self._is_followed, tree_leaves((args, kwargs)))):
            self._has_computed |= not (func.is_view or func.overloadpacket.__name__ in MOVES)
            self._followed += [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        return result

    def run_linear(self, layer: Any, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        if not self._is_followed(input):
            return forward(input)
        self._is_aside = True
        output = forward(input)
        self._has_computed |= not torch.equal(output, functional.linear(input, layer.weight))
        self._is_aside = False
        self._followed.append(output)
        self._products.append((layer, input, output))
        return output

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        self._is_aside = True
        if name := self._expanding_layer(module, query, key, value):
            self.found.append(Expansion(self.places[module], name))
        else:
            self.refused.add(self.places[module])
        result = self.handler.attend(module, query, key, value, arguments)
        self._start_over()
        return result

    def _expanding_layer(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor) -> str | None:
        (_, heads, tokens, size), is_simple = key.shape, len(self._products) == len(self.cache.updates) == 1
        if self._has_computed or not is_simple or query.shape != key.shape:
            return None
        layer, latents, output = self._products[0]
        own = output.shape[-1] // heads - value.shape[-1]
        if not 0 < own < size or output.numel() != tokens * heads * (own + value.shape[-1]):
            return None
        expanded = torch.cat([key[0, ..., :own], value[0]], -1).transpose(0, 1)
        shared = [each for each in self.cache.updates[0][:2] if each.shape == (1, 1, tokens, size - own)]
        is_shared = any((key[..., own:] == each.to(key.dtype)).all() for each in shared)
        is_whole = latents.numel() == tokens * latents.shape[-1]
        if not (is_shared and is_whole and torch.equal(expanded.flatten(), output.flatten().to(expanded.dtype))):
            return None
        return next((name for name, child in module._modules.items() if child is layer), None)


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base
