"""Lists what a model's forward depends on, the values of tensors aside, and notices when any of it is replaced.

An inventory is taken by walking Python objects. To see that it still holds takes one pass of identity comparisons.
Only if that fails is it taken again, and compared by value.
"""

import functools
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from itertools import chain
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from hf_paged.patches.compat import BOOKKEEPING, QUANTIZER_STATE, SAME_SETTINGS, stored
from hf_paged.patches.model import foreign

PLAIN = {bool, int, float, complex, str, bytes, type(None), range, torch.dtype, torch.device, torch.Size}
# Attributes of a module that no forward depends on, or that are listed in another way.
IGNORED = (
    set(vars(nn.Module())) - {"training"}
    | {"_hf_paged", "_replicate_for_data_parallel", "_compiled_call_impl", "generate", "generation_config"}
    | BOOKKEEPING
)
THREAD_IDS = threading.get_ident, threading.current_thread
IMMUTABLE_TYPE = 1 << 8  # among the flags of a class that is written in C
READ_APART = {"_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks", "_compiled_call_impl"}
MAX_DEPTH = 6  # of objects within objects, from a module or a function
MAX_ITEMS = 4096  # a larger container is not listed
BY_IDENTITY = -9  # the depth of an object whose content cannot matter

Code = dict[CodeType, dict[str, Any]]  # functions that were seen to run, each with its globals


class Hook(NamedTuple):
    """Does not hold its function, which may keep all that it has captured alive."""

    module: nn.Module | None  # None if it is on every module
    table: dict[int, Any]
    key: int

    @property
    def function(self) -> Callable[..., Any] | None:
        return self.table.get(self.key)


class Inventory:
    """With `code`, it follows those functions into their closures and globals. It passes by the objects in `known`."""

    def __init__(self, code: Code | None = None, known: Iterable[int] = (), enters_children: bool = True) -> None:
        self.key: list[Any] = []  # equal for equal inventories, while both are alive
        self.modules: list[nn.Module] = []
        self.parameter_tables: list[dict[str, Any]] = []  # of those modules that have any
        self.buffer_tables: list[dict[str, Any]] = []
        self.functions: list[FunctionType] = []
        self.containers: list[Any] = []  # those that can change: dicts, lists, sets, deques and classes
        self.tensors: list[Tensor] = []  # other than parameters and buffers
        self.arrays: list[np.ndarray] = []
        self.unlisted: list[Any] = []  # data that is too large, too deep, or of a kind that cannot be walked
        self.hooks: list[Hook] = []  # the foreign ones
        self.has_compiled_parts = False
        self.has_thread_state = False
        self.seen: dict[int, Any] = dict.fromkeys(known)  # holds the objects, so that their ids are not reused
        self._code, self._enters_children = code or {}, enters_children
        self._globals: set[tuple[int, str]] = set()
        self._views: list[Any] = []
        self._readers: list[Callable[[], Any]] = []
        self._states: list[dict[str, Any]] = []  # the attributes of each module
        self._getters: list[Callable[[dict[str, Any]], Any]] = []  # of those that matter
        self._filled: list[Any] = []
        self._values: list[Any] = []
        self._sizes: list[int] = []
        self._hook_tables: list[dict[int, Any]] = []
        self._hook_owners: list[nn.Module | None] = []
        self._all_hooks: list[tuple[int, int]] = []
        self._listed_hooks: list[Any] = []

    @classmethod
    def of_model(cls, model: nn.Module) -> "Inventory":
        return cls().add_model(model)

    @classmethod
    def of_code(cls, code: Code, classes: Iterable[type], model: "Inventory") -> "Inventory":
        """What these functions read by name, and the methods of these classes and of the model's modules."""
        inventory = cls(code, map(id, model.modules))
        for each, namespace in code.items():
            inventory.add_globals(each, namespace)
        for root in (*dict.fromkeys(map(type, model.modules)), *model.functions, *classes, Tensor):
            inventory.add(root)
        return inventory.finish()

    def add_model(self, model: nn.Module) -> "Inventory":
        self._add_hooks(foreign.global_hook_tables(), None)
        self.add(model)
        return self.finish()

    def finish(self) -> "Inventory":
        self._sizes = self._read_sizes()
        self._filled = [view for view in self._views if view]  # most tables of hooks and tensors are empty
        self._values = list(self._read())
        self._sort_hooks()
        return self

    def parameters(self) -> list[Tensor]:
        return [tensor for table in self.parameter_tables for tensor in table.values() if tensor is not None]

    def buffers(self) -> list[Tensor]:
        return [tensor for table in self.buffer_tables for tensor in table.values() if tensor is not None]

    def is_intact(self) -> bool:
        """Foreign hooks may have come and gone. `hooks` is brought up to date."""
        try:
            is_same = self._read_sizes() == self._sizes and all(map(operator.is_, self._read(), self._values))
        except KeyError:
            return False
        return is_same and (self._read_hooks() == self._all_hooks or self._sort_hooks())

    def _read_hooks(self) -> list[tuple[int, int]]:
        return [(key, id(hook)) for table in filter(None, self._hook_tables) for key, hook in list(table.items())]

    def _sort_hooks(self) -> bool:
        """Find the foreign hooks, and say whether the others are those that were listed."""
        all_hooks, found, listed = self._read_hooks(), [], []
        for table, module in zip(self._hook_tables, self._hook_owners, strict=True):
            for key, hook in list(table.items()) if table else ():
                if foreign.is_foreign_hook(hook):
                    found.append(Hook(module, table, key))
                elif not foreign.is_passive_hook(hook):
                    listed.append((key, hook))
        self.hooks = found
        if is_same := listed == self._listed_hooks:
            self._all_hooks = all_hooks
        return is_same

    def _read_sizes(self) -> list[int]:
        return list(map(len, chain(self._views, self._states)))

    def _read(self) -> Iterable[Any]:
        attributes = map(operator.call, self._getters, self._states)
        values = chain.from_iterable(chain(self._filled, attributes))
        return chain(values, map(type, self.modules), map(operator.call, self._readers))

    def add(self, value: Any, depth: int = MAX_DEPTH) -> None:
        kind = type(value)
        if kind in PLAIN:
            self.key.append(SAME_SETTINGS.get(value, value) if kind is str else value)
        elif issubclass(kind, dict | list | tuple | set | frozenset | deque):
            self._add_container(value, depth)
        elif kind is MethodType:
            self.add(value.__func__, depth)
            self.add(value.__self__, depth - 1 if foreign.is_foreign(value) else BY_IDENTITY)
        elif issubclass(kind, functools.partial):
            self.add((value.func, value.args, value.keywords), depth)
        else:
            self.key += self._identify(value)
            if id(value) not in self.seen:
                self.seen[id(value)] = value
                self._add_object(value, depth)

    def _identify(self, value: object) -> list[object]:
        return [id(value)]

    def _omits(self, module: nn.Module, name: str, value: Any) -> bool:
        return False

    def add_globals(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Of a library's globals, only code can matter. Its own counters and caches would count as changes."""
        is_foreign = foreign.is_foreign_code(code, namespace)
        pending, visited = [namespace], {id(namespace)}
        while pending:
            table = pending.pop()
            takes_data = is_foreign and not foreign.is_library(str(table.get("__name__")))
            for name in filter(table.__contains__, code.co_names):
                value = table[name]
                if isinstance(value, ModuleType) and id(vars(value)) not in visited:
                    visited.add(id(vars(value)))
                    pending.append(vars(value))
                if (id(table), name) not in self._globals and (takes_data or _is_code(value)):
                    self._globals.add((id(table), name))
                    self._readers.append(functools.partial(table.get, name))
                    self.add(value)

    def _add_container(self, container: Any, depth: int) -> None:
        self.key.append(len(container))
        if depth <= 0 or len(container) > MAX_ITEMS:
            self.key.append(id(container))
            self.seen[id(container)] = container
            self.unlisted += [container] if depth > BY_IDENTITY else []
            self.containers += [container] if isinstance(container, list | deque) else []  # a log, perhaps
            return
        if not isinstance(container, tuple | frozenset):
            self.containers.append(container)
            self._views += (
                [dict.keys(container), dict.values(container)] if isinstance(container, dict) else [container]
            )
        for item in list(chain.from_iterable(dict.items(container)) if isinstance(container, dict) else container):
            self.add(item, depth - 1)

    def _add_object(self, value: Any, depth: int) -> None:
        kind = type(value)
        self.has_compiled_parts |= foreign.is_compiled(value)
        self.has_thread_state |= issubclass(kind, threading.local | ContextVar) or any(value is f for f in THREAD_IDS)
        if issubclass(kind, nn.Module):
            self._add_module(value)
        elif issubclass(kind, Tensor):
            self.tensors.append(value)
        elif issubclass(kind, np.ndarray):
            self.arrays.append(value)
        elif issubclass(kind, type):
            self._add_class(value)
        elif kind is FunctionType:
            self._add_function(value, depth)
        elif issubclass(kind, staticmethod | classmethod | property):
            self.add(tuple(foreign.layers(value)), depth)
        elif kind.__name__ in QUANTIZER_STATE and kind.__module__.startswith("bitsandbytes."):
            for name in QUANTIZER_STATE[kind.__name__]:
                self._add_attribute(value, name, depth - 1)
        elif _is_registry(value):
            tables = (*vars(value).values(), *(table for owner in kind.__mro__ for table in vars(owner).values()))
            self.add(tuple(table for table in tables if isinstance(table, dict)))
        elif depth > 0 and (issubclass(kind, PreTrainedConfig | SimpleNamespace) or foreign.is_foreign_class(kind)):
            self._add_attribute(value, "__class__", depth)
            self.add(getattr(value, "__dict__", None), depth)
            for name in chain.from_iterable(_slots(owner) for owner in kind.__mro__):
                self._add_attribute(value, name, depth - 1)
        elif depth > BY_IDENTITY and _is_data(value):
            self.unlisted.append(value)

    def _add_attribute(self, owner: Any, name: str, depth: int) -> None:
        self._readers.append(functools.partial(getattr, owner, name, None))
        self.add(getattr(owner, name, None), depth)

    def _add_module(self, module: nn.Module) -> None:
        state = vars(module)
        self.modules.append(module)
        self.parameter_tables += [stored(module._parameters)] if module._parameters else []
        self.buffer_tables += [stored(module._buffers)] if module._buffers else []
        self.containers += [state, stored(module._parameters), stored(module._buffers)]
        # The tables of tensors are read at each call. To hold their values would keep replaced weights alive.
        self._views += [module._modules.values(), module._parameters.keys(), module._buffers.keys()]
        self._states.append(state)
        listed = {name: value for name, value in list(state.items()) if name not in IGNORED}
        listed = {name: value for name, value in listed.items() if not self._omits(module, name, value)}
        self._getters.append(operator.itemgetter(*listed, *READ_APART & state.keys()))
        tables = module._parameters, module._buffers, *foreign.hook_tables(module)
        self.seen.update({id(table): table for table in tables})
        self.key += [type(module), *map(id, tables if self._identify(module) else ())]
        self.key += [*module._parameters, *module._buffers]
        self.has_compiled_parts |= state.get("_compiled_call_impl") is not None
        self._add_hooks(foreign.hook_tables(module), module)
        for name, value in listed.items():
            self.key.append(name)
            self.add(value)
        for name, child in list(module._modules.items()) if self._enters_children else ():
            self.key.append(name)
            self.add(child)

    def _add_hooks(self, tables: Iterable[dict[int, Any]], module: nn.Module | None) -> None:
        for table in tables:
            self._hook_tables.append(table)
            self._hook_owners.append(module)
            for key, hook in list(table.items()):
                if not foreign.is_foreign_hook(hook) and not foreign.is_passive_hook(hook):
                    self._listed_hooks.append((key, hook))
                    self.add(hook)

    def _add_class(self, kind: type) -> None:
        if kind.__flags__ & IMMUTABLE_TYPE or foreign.is_utility(str(kind.__module__)):
            return
        members, is_foreign = vars(kind), foreign.is_foreign_class(kind)
        self._views.append(members.values())
        self.containers += [kind] if is_foreign else []
        for name, member in list(members.items()):
            # Python and the libraries leave private notes on classes as they go.
            is_note = name.startswith("__") if is_foreign else name.startswith("_")
            if not is_note or callable(member) or isinstance(member, staticmethod | classmethod | property):
                self.key.append(name)
                self.add(member, MAX_DEPTH if is_foreign or not isinstance(member, dict | list | set) else BY_IDENTITY)
        self.add(kind.__bases__)

    def _add_function(self, function: FunctionType, depth: int) -> None:
        self.functions.append(function)
        if (wrapped := function.__dict__.get("__wrapped__")) is not None:
            self.add(wrapped, depth)
        if function.__code__ not in self._code:
            return
        self._add_attribute(function, "__code__", 0)
        if foreign.is_foreign_code(function.__code__, function.__globals__):
            for name in ("__defaults__", "__kwdefaults__", "__dict__"):
                self._add_attribute(function, name, MAX_DEPTH)
            for cell in function.__closure__ or ():
                self._readers.append(functools.partial(cell_content, cell))
                self.add(cell_content(cell))
        else:  # a library's decorator may hold a registry, as that of experts functions does
            for content in map(cell_content, function.__closure__ or ()):
                if type(content) is FunctionType or _is_registry(content):
                    self.add(content)


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, ModuleType) or _is_registry(value)


def _is_data(value: Any) -> bool:
    kind = type(value)
    if _is_code(value) or hasattr(kind, "__get__") or kind is TypeVar or foreign.is_framework(str(kind.__module__)):
        return False
    return hasattr(value, "__dict__") or hasattr(kind, "__len__")


def _is_registry(value: Any) -> bool:
    """Such as Transformers' tables of attention, mask and experts functions."""
    kind = type(value)
    return kind.__module__.startswith("transformers.") and issubclass(kind, Mapping) and not issubclass(kind, dict)


def _slots(kind: type) -> list[str]:
    return [name for name, member in vars(kind).items() if type(member).__name__ == "member_descriptor"]


def cell_content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that is not yet set
        return None
