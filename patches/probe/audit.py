"""Watches a model run: which code it enters, and whether the foreign part of it has side effects."""

import dis
import logging
import random
from collections.abc import Callable, Container
from functools import cache
from types import CodeType, FrameType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hf_paged.engine.call_watcher import watch_calls
from hf_paged.errors import NotPageable
from hf_paged.patches.model import foreign
from hf_paged.patches.model.inventory import Code, Inventory
from hf_paged.patches.model.view import running_module
from hf_paged.patches.probe.operators import draws_random_numbers
from hf_paged.patches.probe.side_effects import Snapshot

T = TypeVar("T")

# By these, foreign code reports to the world outside.
OUTPUT_FUNCTIONS = {"print", "write", "writelines", "open", "put", "put_nowait", "send"}
OUTPUT_MODULES = ("queue", "pickle", "pathlib", "multiprocessing", "asyncio", "socket", "tqdm", "torch.serialization")
GLOBAL_GENERATORS = {id(vars(random)["_inst"]), id(np.random.mtrand._rand)}  # a draw from torch's is seen by `Sandbox`


class Audit:
    def __init__(self, model: Inventory) -> None:
        self.model = model
        self.code: Code = {}
        self.classes: dict[type, None] = {}  # whose methods ran
        self.foreign: dict[CodeType, None] = {}  # of the last run
        self.foreign_modules: set[nn.Module | None] = set()  # in whose own forward that ran
        self._given_tensors: set[CodeType] = set()
        self._noted: dict[int, CodeType] = {}  # the libraries' code that needs no second look
        self.is_disturbed = False  # if something has changed that foreign code was not seen to store
        self._snapshot = Snapshot()
        self._saved_ids: set[int] = set()
        self._opaque: FrameType | None = None
        self.culprit: CodeType | None = None
        self._refusal: NotPageable | None = None

    @property
    def has_foreign_code(self) -> bool:
        return self.culprit is not None

    def takes_tensors(self, code: CodeType) -> bool:
        return code in self._given_tensors

    def run(self, work: Callable[[], T], written: Container[int] = ()) -> T:
        """Run a forward. If foreign code leaves a trace, that is undone, and the model is refused.

        `written` is the memory that this thread writes to meanwhile, if the caller watches that.
        """
        self.foreign, self._saved_ids, self._opaque = {}, set(), None
        self.foreign_modules, self._snapshot = set(), Snapshot()
        try:
            return watch_calls(work, self._on_event)
        finally:
            snapshot, self._snapshot = self._snapshot, Snapshot()
            if snapshot.undo(self.foreign, written):
                self._refusal = self._refusal or _side_effects(self.culprit)
            elif snapshot.has_changed():
                self.is_disturbed = True
            if self._refusal is not None:
                raise self._refusal

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._opaque is not None:
            if event == "return" and frame is self._opaque:
                self._opaque = None
            elif event == "call" and frame.f_code is logging.Logger._log.__code__:
                self._refuse_if_called_by_foreign_code(self._opaque)
        elif event == "call":
            if id(frame.f_code) not in self._noted:
                self._enter(frame)
        elif event == "c_call" and argument.__name__ in OUTPUT_FUNCTIONS and frame.f_code in self.foreign:
            self._refuse(_side_effects(frame.f_code))
        elif event == "c_call" and id(getattr(argument, "__self__", None)) in GLOBAL_GENERATORS:
            self._refuse(draws_random_numbers(frame.f_code))

    def _enter(self, frame: FrameType) -> None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if module == "unittest.mock":
            self._refuse(
                NotPageable("a part of it is a mock, which records its calls", "Patch it with a plain function")
            )
        if module == "random" and id(frame.f_locals.get("self")) in GLOBAL_GENERATORS and frame.f_back is not None:
            self._refuse(draws_random_numbers(frame.f_back.f_code))
        if module.startswith(OUTPUT_MODULES):
            self._refuse_if_called_by_foreign_code(frame)
        if foreign.is_utility(module):
            self._opaque = frame
        elif code.co_name == "compile_wrapper" and module.startswith("torch."):
            if not str(getattr(frame.f_locals.get("fn"), "__module__", None)).startswith("torch.nn.attention"):
                self._refuse(NotPageable("a function in its forward is compiled", "Leave out torch.compile there"))
            self._opaque = frame  # Transformers compiles FlexAttention
        elif foreign.is_foreign_code(code, frame.f_globals):
            self._enter_foreign(frame)
        elif module.startswith("hf_paged."):
            self._noted[id(code)] = code
        else:
            self._noted[id(code)], self.code[code] = code, frame.f_globals
            if code.co_argcount and code.co_varnames[0] == "self":
                self.classes[type(frame.f_locals["self"])] = None

    def _enter_foreign(self, frame: FrameType) -> None:
        code, variables = frame.f_code, dict(frame.f_locals)
        if code.co_name == "__del__" or any(map(_is_aside, variables.values())):
            self._opaque = frame
            return
        self.code[code], self.culprit = frame.f_globals, code
        self.foreign_modules.add(running_module(frame))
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
        if state.has_thread_state and self.culprit is not None:
            cause = f"{self.culprit.co_qualname} reads a thread's own state, and one thread runs the rows of all"
            self._refuse(NotPageable(cause, "Keep that state in an ordinary attribute"))
        if id(np.random.mtrand._rand) in state.seen and self.culprit is not None:  # whose calls no profiler sees
            self._refuse(draws_random_numbers(self.culprit))
        # Library modules that it merely calls may update themselves, as rotary embeddings do.
        library = [module for module in state.modules[1:] if not foreign.is_foreign_class(type(module))]
        exempt = {id(table) for module in library for table in (vars(module), module._buffers)}
        buffers = [
            tensor for module in state.modules if id(module._buffers) not in exempt for tensor in module.buffers(False)
        ]
        targets = *state.containers, *state.tensors, *buffers, *state.arrays
        self._snapshot.add((target for target in targets if id(target) not in exempt), state.modules)

    def _refuse_if_called_by_foreign_code(self, frame: FrameType) -> None:
        if frame.f_back is not None and frame.f_back.f_code in self.foreign:
            self._refuse(_side_effects(frame.f_back.f_code))

    def _refuse(self, refusal: NotPageable) -> None:
        """Raised from the profile function, this stops the code before it has done anything."""
        self._refusal = self._refusal or refusal
        raise refusal


def _is_aside(argument: Any) -> bool:
    """A signal handler is given a frame, and a device's own implementation of an operator is given that operator."""
    kind = type(argument)
    return kind is FrameType or (issubclass(kind, torch._ops.OpOverload) and argument.namespace == "aten")


def _side_effects(code: CodeType | None) -> NotPageable:
    return NotPageable(
        f"{code.co_qualname if code else 'its code'} keeps or reports something as it runs, and must see the batch "
        "as you gave it",
        "Take that code out while you generate",
    )


@cache
def _assigns_outer_variables(code: CodeType) -> bool:
    return any(
        each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")
        or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        for each in dis.get_instructions(code)
    )
