"""Checks, by the operators that it calls, that foreign code treats each token by itself.

None of this looks at the values of weights, so zeros cannot hide anything from it.
"""

import functools
import sys
from itertools import islice
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_paged.patches import foreign
from hf_paged.patches.survey import NotPageable

# Operators that pick tokens by their place, when their `dim` is that of the tokens.
BY_PLACE = {"select", "slice", "split", "split_with_sizes", "unbind", "roll", "flip"}
ACROSS_TOKENS = {"cumsum", "cumprod", "cummax", "cummin", "sort", "nonzero"}
COPIES = {"clone", "_to_copy", "_unsafe_view"}  # whether these run depends on strides, and so on the length


class Operators(TorchDispatchMode):
    """Notes where foreign code computes. Given a packed forward's inputs, it also checks that it goes token by token.

    The embedding of the token at `poisoned` becomes NaN. That survives a weight of zero, so any mixing of tokens shows.
    """

    def __init__(self, inputs: tuple[Tensor, ...] = (), poisoned: int | None = None) -> None:
        super().__init__()
        self.sites: set[tuple[CodeType, Any]] = set()
        self.by_place: CodeType | None = None
        self.length = inputs[0].shape[-1] if poisoned is not None else None
        self._from_inputs = {id(tensor): tensor for tensor in inputs}  # and the integers that are derived from them
        self._poisoned = poisoned

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame = _foreign_caller()
        if frame is not None and torch.Tag.nondeterministic_seeded in func.tags and not _is_attention(func):
            raise NotPageable(f"{frame.f_code.co_qualname} draws random numbers", "Turn that off to use the kernels")
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        reads_inputs = any(id(leaf) in self._from_inputs for leaf in tree_leaves((args, kwargs)))
        if reads_inputs:
            self._from_inputs |= {id(tensor): tensor for tensor in outputs if not tensor.is_floating_point()}
        if name == "embedding" and reads_inputs and self._poisoned is not None:
            result[..., self._poisoned, :], self._poisoned = torch.nan, None
        if frame is not None:
            if not func.is_view and name not in COPIES:
                self.sites.add((frame.f_code, _position(frame.f_code, frame.f_lasti)))
            if self.length and args and isinstance(args[0], Tensor) and self.length in args[0].shape:
                keeps_tokens = bool(outputs) and self.length in outputs[0].shape
                if (reads_inputs and (name in ACROSS_TOKENS or not keeps_tokens) and not name.startswith("new_")) or (
                    name in BY_PLACE and self._picks_tokens(name, args, keeps_tokens)
                ):
                    self.by_place = frame.f_code
        return result

    def _picks_tokens(self, name: str, args: tuple[Any, ...], keeps_tokens: bool) -> bool:
        if name in ("roll", "flip"):
            dims = args[1] if name == "flip" else (args[2] if len(args) > 2 else None)
            return not dims or any(args[0].shape[dim] == self.length for dim in dims)
        return not keeps_tokens


class OpenSlices(TorchFunctionMode):
    """Finds `x[:, :50]`, which takes all of a short input, and so reaches no operator, but not all of a long one."""

    def __init__(self, operators: Operators) -> None:
        super().__init__()
        self.operators = operators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        length = self.operators.length
        if length and func in (Tensor.__getitem__, Tensor.__setitem__) and (frame := _foreign_caller()):
            tensor, index = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            for place, part in enumerate(index):
                if isinstance(part, slice) and isinstance(part.stop, int) and part.stop > length:
                    emptied = tensor[(*index[:place], slice(0), *index[place + 1 :])]
                    if emptied.shape.count(length) < tensor[index].shape.count(length):
                        self.operators.by_place = frame.f_code
        return func(*args, **(kwargs or {}))


def _is_attention(func: Any) -> bool:
    """These count as random whether or not they drop anything."""
    return "attention" in func.overloadpacket.__name__


def _foreign_caller() -> FrameType | None:
    """The frame that asked for the operator under way, if it is foreign."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(("torch.", __name__)):
        frame = frame.f_back
    return frame if frame is not None and foreign.is_foreign_code(frame.f_code, frame.f_globals) else None


@functools.lru_cache(4096)
def _position(code: CodeType, offset: int) -> Any:
    """Where in the source an instruction is. Its offset would not do, as Python rewrites calls that run often."""
    return next(islice(code.co_positions(), offset // 2, None))
