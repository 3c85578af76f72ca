"""Checks, by the operators that it calls, that foreign code treats each token by itself.

None of this looks at the values of weights, so zeros cannot hide anything from it.
"""

import functools
import operator
import sys
import traceback
from collections.abc import Callable, Iterable
from itertools import islice
from types import CodeType, FrameType
from typing import Any, Self

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_paged.errors import NotPageable
from hf_paged.kernels.draws import draws
from hf_paged.patches.model import foreign
from hf_paged.patches.model.view import running_module

# Operators that pick tokens by their place, when their `dim` is that of the tokens.
BY_PLACE = {"select", "slice", "split", "split_with_sizes", "unbind"}
REDUCTIONS = {"sum", "mean", "max", "min", "amax", "amin", "var", "std", "median", "logsumexp", "linalg_vector_norm"}
INDEXING = ("index", "gather", "scatter")  # for these, a count of the tokens only pairs each with itself
ACROSS_TOKENS = {"cumsum", "cumprod", "cummax", "cummin", "sort", "nonzero"}
COPIES = {"clone", "_to_copy", "_unsafe_view"}  # whether these run depends on strides, and so on the length


class Operators(TorchDispatchMode):
    """Notes where foreign code computes. Given a packed forward's inputs, it also checks that it goes token by token.

    The embedding of the token at `poisoned` becomes NaN. That survives a weight of zero, so any mixing of tokens shows.
    """

    def __init__(
        self, inputs: tuple[Tensor, ...] = (), poisoned: int | None = None, exempt: Iterable[type] = ()
    ) -> None:
        super().__init__()
        self.exempt = set(exempt)  # classes of modules whose own code may mix tokens
        self.sites: set[tuple[CodeType, Any]] = set()
        self.by_place: CodeType | None = None
        self.length = inputs[0].shape[-1] if inputs and inputs[0].shape[-1] > 1 else None
        # Tensors that are not floating-point, by what they derive from.
        self._from_inputs = {id(tensor): tensor for tensor in inputs}
        self._from_places: dict[int, Tensor] = {}
        self._poisoned = poisoned

    def __torch_dispatch__(self, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        frame, name = self.foreign_caller(), func.overloadpacket.__name__
        if frame is not None and draws(func):
            raise draws_random_numbers(frame.f_code)
        result = func(*args, **(kwargs or {}))
        given, outputs = (
            set(map(id, tree_leaves((args, kwargs)))),
            [x for x in tree_leaves(result) if torch.is_tensor(x)],
        )
        integers = {id(tensor): tensor for tensor in outputs if not tensor.is_floating_point()}
        reads_inputs = not given.isdisjoint(self._from_inputs)
        counts_places = frame is not None and name == "arange" and len(result) == self.length
        reads_places = counts_places or (not given.isdisjoint(self._from_places) and not name.startswith(INDEXING))
        self._from_inputs |= integers if reads_inputs else {}
        self._from_places |= integers if reads_places else {}
        if name == "embedding" and reads_inputs and self._poisoned is not None:
            result[..., self._poisoned, :], self._poisoned = torch.nan, None
        if frame is not None:
            if not func.is_view and name not in COPIES:
                self.sites.add((frame.f_code, _position(frame.f_code, frame.f_lasti)))
            if (reads_places and len(integers) < len(outputs)) or self._picks_tokens(name, args, outputs, reads_inputs):
                self.by_place = frame.f_code
        return result

    def foreign_caller(self) -> FrameType | None:
        frame = _foreign_caller()
        return None if frame is not None and self.exempt and type(running_module(frame)) in self.exempt else frame

    def _picks_tokens(self, name: str, args: tuple[Any, ...], outputs: list[Tensor], reads_inputs: bool) -> bool:
        if not (args and isinstance(args[0], Tensor) and self.length in args[0].shape) or name.startswith("new_"):
            return False
        if name in ("roll", "flip"):
            dims = args[1] if name == "flip" else (args[2] if len(args) > 2 else None)
            return not dims or any(args[0].shape[dim] == self.length for dim in dims)
        keeps_tokens = bool(outputs) and self.length in outputs[0].shape
        if reads_inputs:
            return name in ACROSS_TOKENS or not keeps_tokens
        return not keeps_tokens and (name in BY_PLACE or (name in REDUCTIONS and args[0].is_floating_point()))


class Lengths(TorchFunctionMode):
    """Finds what would act on a long input, but reaches no operator on a short one: `x[:, :50]`, `x.shape[1] > 50`."""

    def __init__(self, operators: Operators) -> None:
        super().__init__()
        self.operators = operators

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        result, length = func(*args, **(kwargs or {})), self.operators.length
        if length is None or (frame := self.operators.foreign_caller()) is None:
            return result
        if func in (Tensor.__getitem__, Tensor.__setitem__) and _has_open_slice(args[0], args[1], length):
            self.operators.by_place = frame.f_code
        if isinstance(result, torch.Size):
            return torch.Size([_Length(self.operators) if size == length else size for size in result])
        return _Length(self.operators) if func is Tensor.size and result == length else result


class _Length(int):
    """The number of tokens. It notices when foreign code compares it with anything but itself, 0 or 1."""

    operators: Operators

    def __new__(cls, operators: Operators) -> Self:
        length = super().__new__(cls, operators.length or 0)
        length.operators = operators
        return length

    def _compare(self, test: Callable[[Any, Any], Any], other: Any) -> Any:
        frame = sys._getframe(1)
        is_threshold = isinstance(other, int | float) and float(other) not in (0, 1, float(self))
        if is_threshold and frame is self.operators.foreign_caller():
            self.operators.by_place = frame.f_code
        return test(int(self), other)

    __hash__ = int.__hash__


for _test in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
    setattr(_Length, f"__{_test.__name__}__", functools.partialmethod(_Length._compare, _test))


def _has_open_slice(tensor: Tensor, index: Any, length: int) -> bool:
    """Whether a slice of the tokens has a bound beyond them."""
    index = index if isinstance(index, tuple) else (index,)
    for place, part in enumerate(index):
        bounds = (part.start, part.stop) if isinstance(part, slice) else ()
        if any(isinstance(bound, int) and abs(bound) > length for bound in bounds):
            emptied = tensor[(*index[:place], slice(0), *index[place + 1 :])]
            if emptied.shape.count(length) < tensor[index].shape.count(length):
                return True
    return False


def draws_random_numbers(code: CodeType) -> NotPageable:
    return NotPageable(
        f"it draws random numbers in or around {code.co_qualname}", "Turn that off, as model.eval() does for dropout"
    )


def _foreign_caller() -> FrameType | None:
    """The frame that asked for the operator under way, if it is foreign."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and str(frame.f_globals.get("__name__")).startswith(
        ("torch.", __package__, "hf_paged.patches.model")
    ):
        frame = frame.f_back
    if frame is None or not foreign.is_foreign_code(frame.f_code, frame.f_globals):
        return None
    callers = (caller.f_globals.get("__name__") for caller, _ in traceback.walk_stack(frame))
    return None if foreign.FLASH_ATTENTION in callers else frame


@functools.lru_cache(4096)
def _position(code: CodeType, offset: int) -> Any:
    """Where in the source an instruction is. Its offset would not do, as Python rewrites calls that run often."""
    return next(islice(code.co_positions(), offset // 2, None))
