"""Watches a model run: which code it enters, and whether the foreign part of it can be trusted with packed tokens.

None of these checks looks at the values of weights, so zeros cannot hide anything from them.
"""

import dis
import functools
import sys
from collections import deque
from collections.abc import Callable
from itertools import chain, islice
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_paged.engine.calls import watch_calls
from hf_paged.patches import foreign
from hf_paged.patches.inventory import PLAIN, Code, Inventory
from hf_paged.patches.survey import NotPageable
from hf_paged.patches.tracing import note_foreign_code

T = TypeVar("T")

OUTPUT_FUNCTIONS = {"print", "write", "writelines"}
MAX_SAVED_ELEMENTS = 1 << 22  # of a tensor that foreign code might write to
# Operators that pick tokens by their place, when their `dim` is that of the tokens.
BY_PLACE = {"select", "slice", "split", "split_with_sizes", "unbind", "roll", "flip"}
ACROSS_TOKENS = {"cumsum", "cumprod", "cummax", "cummin", "sort", "nonzero"}
COPIES = {"clone", "_to_copy", "_unsafe_view"}  # whether these run depends on strides, and so on the length


class Audit:
    def __init__(self, model: Inventory) -> None:
        self.model = model
        self.code: Code = {}
        self.classes: dict[type, None] = {}  # whose methods ran
        self.foreign: dict[CodeType, None] = {}  # of the last run
        self._given_tensors: set[CodeType] = set()
        self._saved: list[tuple[Any, Any]] = []
        self._saved_ids: set[int] = set()
        self._opaque: FrameType | None = None
        self._culprit: CodeType | None = None
        self._refusal: NotPageable | None = None

    @property
    def has_foreign_code(self) -> bool:
        return self._culprit is not None

    def takes_tensors(self, code: CodeType) -> bool:
        return code in self._given_tensors

    def run(self, work: Callable[[], T]) -> T:
        """Run a forward. If foreign code leaves a trace, that is undone, and the model is refused."""
        self.foreign, self._saved, self._saved_ids, self._opaque = {}, [], set(), None
        try:
            return watch_calls(work, self._on_event)
        finally:
            if any([_restore(*saved) for saved in self._saved]):
                self._refusal = self._refusal or _side_effects(self._culprit)
            self._saved = []
            if self._refusal is not None:
                raise self._refusal

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._opaque is not None:
            if event == "return" and frame is self._opaque:
                self._opaque = None
        elif event == "call":
            self._enter(frame)
        elif event == "c_call" and frame.f_code in self.foreign and argument.__name__ in OUTPUT_FUNCTIONS:
            self._refuse(_side_effects(frame.f_code))

    def _enter(self, frame: FrameType) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if foreign.is_utility(module):
            self._opaque = frame
        elif code.co_name == "compile_wrapper" and module.startswith("torch."):
            if not str(getattr(frame.f_locals.get("fn"), "__module__", None)).startswith("torch.nn.attention"):
                self._refuse(NotPageable("a function in its forward is compiled", "Leave out torch.compile there"))
            self._opaque = frame  # Transformers compiles FlexAttention
        elif foreign.is_foreign_code(code, frame.f_globals):
            self._enter_foreign(frame)
        elif code not in self.code and not module.startswith("hf_paged."):
            self.code[code] = frame.f_globals
            if code.co_argcount and code.co_varnames[0] == "self":
                self.classes[type(frame.f_locals["self"])] = None

    def _enter_foreign(self, frame: FrameType) -> None:
        code, variables = frame.f_code, dict(frame.f_locals)
        if any(isinstance(value, torch._ops.OpOverload) and value.namespace == "aten" for value in variables.values()):
            self._opaque = frame  # a device's own implementation of an operator
            return
        self.code[code], self._culprit = frame.f_globals, code
        note_foreign_code()
        if code not in self.foreign:
            if _assigns_outer_variables(code):
                self._refuse(_side_effects(code))
            self._save(lambda state: state.add_globals(code, frame.f_globals))
        arguments = [value for name, value in variables.items() if name not in code.co_freevars]
        self.foreign[code] = None
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(arguments)):
            self._given_tensors.add(code)
        # An argument may be changed at will, unless it outlives the forward.
        lasting = [value for value in arguments if isinstance(value, nn.Module) or id(value) in self.model.seen]
        for value in (*lasting, *(variables[name] for name in code.co_freevars if name in variables)):
            if id(value) not in self._saved_ids:
                self._saved_ids.add(id(value))
                self._save(lambda state: state.add(value))  # noqa: B023

    def _save(self, reach: Callable[[Inventory], None]) -> None:
        state = Inventory(self.code, enters_children=False)
        reach(state)
        # Library modules that it merely calls may update themselves, as rotary embeddings do.
        library = [module for module in state.modules[1:] if not foreign.is_foreign_class(type(module))]
        exempt = {id(table) for module in library for table in (vars(module), module._buffers)}
        buffers = [
            tensor for module in state.modules if id(module._buffers) not in exempt for tensor in module.buffers(False)
        ]
        for target in (*state.containers, *state.tensors, *buffers, *state.arrays):
            if id(target) not in exempt and ~id(target) not in self._saved_ids:
                self._saved_ids.add(~id(target))
                self._saved.append((target, _copy(target)))

    def _refuse(self, refusal: NotPageable) -> None:
        """Raised from the profile function, this stops the code before it has done anything."""
        self._refusal = self._refusal or refusal
        raise refusal


def _side_effects(code: CodeType | None) -> NotPageable:
    return NotPageable(
        f"{code.co_qualname if code else 'its code'} keeps or reports something as it runs, and must see the batch "
        "as you gave it",
        "Take that code out while you generate",
    )


@functools.cache
def _assigns_outer_variables(code: CodeType) -> bool:
    return any(
        each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")
        or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        for each in dis.get_instructions(code)
    )


def _copy(target: Any) -> Any:
    if isinstance(target, Tensor):
        is_small = type(target) is Tensor and target.numel() <= MAX_SAVED_ELEMENTS
        return 0 if target.is_inference() else target._version, target.detach().clone() if is_small else None
    if isinstance(target, dict | type):
        return dict(vars(target) if isinstance(target, type) else target)
    return list(target) if isinstance(target, list | set | deque) else target.copy()


def _restore(target: Any, saved: Any) -> bool:
    """Put a container or a tensor back as it was, and say whether it had changed."""
    if isinstance(target, Tensor):
        version, values = saved
        if target.is_inference() or target._version == version:
            return False
        if values is not None:
            target.data.copy_(values)
        return True
    now = _copy(target)
    if not isinstance(saved, dict | list):  # an array
        target[...] = saved
        return bool(now.tobytes() != saved.tobytes())
    old, new = (list(chain.from_iterable(x.items())) if isinstance(x, dict) else x for x in (saved, now))
    if len(old) == len(new) and all(
        a is b or (type(a) in PLAIN and type(a) is type(b) and a == b) for a, b in zip(old, new, strict=True)
    ):
        return False
    if isinstance(target, type) and isinstance(saved, dict):
        for name in now.keys() - saved.keys():
            delattr(target, name)
        for name in [name for name, value in saved.items() if now.get(name) is not value]:
            setattr(target, name, saved[name])
    else:
        target.clear()
        (dict.update if isinstance(target, dict) else getattr(type(target), "extend", set.update))(target, saved)
    return True


class Operators(TorchDispatchMode):
    """Notes where foreign code computes. Given a packed forward's inputs, it also checks that it goes token by token.

    The embedding of the token at `poisoned` becomes NaN. That survives a weight of zero, so any mixing of tokens shows.
    """

    def __init__(self, inputs: tuple[Tensor, ...] = (), poisoned: int | None = None) -> None:
        super().__init__()
        self.sites: set[tuple[CodeType, Any]] = set()
        self.by_place: CodeType | None = None
        self._length = inputs[0].shape[-1] if poisoned is not None else None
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
            if self._length and args and isinstance(args[0], Tensor) and self._length in args[0].shape:
                keeps_tokens = bool(outputs) and self._length in outputs[0].shape
                if (reads_inputs and (name in ACROSS_TOKENS or not keeps_tokens) and not name.startswith("new_")) or (
                    name in BY_PLACE and self._picks_tokens(name, args, keeps_tokens)
                ):
                    self.by_place = frame.f_code
        return result

    def _picks_tokens(self, name: str, args: tuple[Any, ...], keeps_tokens: bool) -> bool:
        if name in ("roll", "flip"):
            dims = args[1] if name == "flip" else (args[2] if len(args) > 2 else None)
            return not dims or any(args[0].shape[dim] == self._length for dim in dims)
        if name == "slice" and keeps_tokens:  # `x[:, :50]` takes all of a short input, but not of a long one
            dim, end = args[1] if len(args) > 1 else 0, args[3] if len(args) > 3 else None
            return bool(args[0].shape[dim] == self._length and args[0].shape[dim] < (end or 0) < sys.maxsize)
        return not keeps_tokens


def _is_attention(func: Any) -> bool:
    """These count as random whether or not they drop anything."""
    return "attention" in func.overloadpacket.__name__


def _foreign_caller() -> FrameType | None:
    """The frame that asked for the operator under way, if it is foreign."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] == "torch":
        frame = frame.f_back
    return frame if frame is not None and foreign.is_foreign_code(frame.f_code, frame.f_globals) else None


@functools.lru_cache(4096)
def _position(code: CodeType, offset: int) -> Any:
    """Where in the source an instruction is. Its offset would not do, as Python rewrites calls that run often."""
    return next(islice(code.co_positions(), offset // 2, None))
