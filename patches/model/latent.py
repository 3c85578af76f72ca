"""Latent attention: keys and values that a linear layer expands from what the model hands to its cache.

In a view that layer computes nothing. Its weight is folded into the queries and the output, and attention runs over the
latents as one KV head: a key is the part that all heads share, and goes on with the value, which is the latent.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from hf_paged.kernels.plain import head_linear
from hf_paged.patches.model.attention import ATTEND, attention_dtype, current_handler

_latents: ContextVar[Tensor] = ContextVar("hf_paged_latents")


class Expansion(NamedTuple):
    """For each head, the layer's output has the first features of a key, and then a value."""

    place: int  # of the attention's module, among those of a view
    name: str  # of the layer within that


def fold(module: nn.Module, name: str) -> None:
    """Change an attention's module and its expanding layer, which must both be copies."""
    layer = cast(nn.Module, module._modules[name])
    layer.forward = functools.partial(_note_latents, len(cast(Tensor, layer.weight)))
    vars(module)[ATTEND] = functools.partial(_attend, name)


def _note_latents(width: int, input: Tensor) -> Tensor:
    """The result is NaN, so that the probe finds a model out that has another use for it."""
    _latents.set(input)
    return input.new_full((1,), torch.nan).expand(*input.shape[:-1], width)


def _attend(name: str, module: Any, query: Tensor, key: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
    handler, weight, (rows, heads, tokens, width) = current_handler.get(), module._modules[name].weight, query.shape
    each = len(weight) // heads
    own = each - value.shape[-1]

    def product(*args: Any) -> Tensor:
        as_one_node: Callable[..., Tensor] = getattr(handler, "as_one_node", lambda _, __, compute: compute())
        return as_one_node(head_linear, args, lambda: head_linear(*args))

    by_token = query.transpose(1, 2).flatten(0, 1).to(attention_dtype(value))
    folded = torch.cat([by_token[..., own:], product(by_token[..., :own], weight, 0, own, True)], -1)
    latents = _latents.get().reshape(rows, 1, tokens, -1).to(value.dtype)
    arguments = arguments | ({"scaling": width**-0.5} if arguments["scaling"] is None else {})
    folded = folded.view(rows, tokens, heads, -1).transpose(1, 2)
    return product(handler.attend(module, folded, key[:, :1, :, own:], latents, arguments), weight, own, each, False)
