"""Finds what foreign code has stored during a forward, and undoes it. It leaves other threads' edits as they are."""

import dis
import operator
from collections import deque
from collections.abc import Collection, Container, Iterable
from functools import cache
from itertools import chain
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from hf_paged.engine.turns import has_other_threads
from hf_paged.patches.model.inventory import PLAIN

MAX_SAVED_ELEMENTS = 1 << 22  # of a tensor that foreign code might write to
STORES = {"STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
STORING_METHODS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "setattr"),
    *("pop", "popleft", "remove", "discard", "clear"),
}


class Snapshot:
    """Of the containers, tensors and arrays that foreign code can reach in one forward."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Any, Any]] = {}
        self._attribute_tables: set[int] = set()
        self._was_alone = not has_other_threads()

    def add(self, targets: Iterable[Any], modules: Iterable[nn.Module]) -> None:
        self._attribute_tables |= {id(table) for m in modules for table in (vars(m), m._buffers, m._parameters)}
        for target in targets:
            if id(target) not in self._saved:
                self._saved[id(target)] = target, _copy(target)

    def has_changed(self) -> bool:
        return any(_differs(target, saved) for target, saved in self._saved.values())

    def undo(self, codes: Collection[CodeType], written: Container[int]) -> bool:
        """Undo the changes that this code can have made, and say whether there were any.

        `written` is the memory that this thread was seen to write to.
        """
        is_alone, has_undone = self._was_alone and not has_other_threads(), False
        for target, saved in self._saved.values():
            if _differs(target, saved):
                wanted = saved if is_alone else self._without_own_changes(target, saved, codes, written)
                if wanted is not None and _differs(target, wanted):
                    _restore(target, wanted)
                    has_undone = True
        return has_undone

    def _without_own_changes(
        self, target: Any, saved: Any, codes: Collection[CodeType], written: Container[int]
    ) -> Any:
        """None if the change can only be another thread's."""
        if isinstance(target, Tensor):
            return saved if target.layout is torch.strided and memory_of(target) in written else None
        if id(target) in self._attribute_tables:
            own, now = set[object]().union(*map(_stored_names, codes)), dict(target)
            kept = {name: value for name, value in now.items() if name in saved or name not in own}
            return kept | {name: value for name, value in saved.items() if name in own}
        return saved if any(map(_stores, codes)) else None


def memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


@cache
def _stores(code: CodeType) -> bool:
    instructions = {each.opname for each in dis.get_instructions(code)}
    return bool(instructions & STORES or STORING_METHODS.intersection(code.co_names))


@cache
def _stored_names(code: CodeType) -> set[object]:
    """The attributes that it assigns, or may name to `setattr` or `register_buffer`."""
    assigned = {each.argval for each in dis.get_instructions(code) if each.opname in ("STORE_ATTR", "DELETE_ATTR")}
    return assigned | {each for each in code.co_consts if isinstance(each, str)}


def _copy(target: Any) -> Any:
    if isinstance(target, Tensor):
        is_small = type(target) is Tensor and target.numel() <= MAX_SAVED_ELEMENTS
        return 0 if target.is_inference() else target._version, target.detach().clone() if is_small else None
    if isinstance(target, dict | type):
        return dict(vars(target) if isinstance(target, type) else target)
    return list(target) if isinstance(target, list | set | deque) else target.copy()


def _differs(target: Any, saved: Any) -> bool:
    if isinstance(target, Tensor):
        return not target.is_inference() and target._version != saved[0]
    now = _copy(target)
    if not isinstance(saved, dict | list):  # an array
        return bool(now.tobytes() != saved.tobytes())
    old, new = (list(chain.from_iterable(x.items())) if isinstance(x, dict) else x for x in (saved, now))
    return len(old) != len(new) or not all(
        a is b or (type(a) in PLAIN and type(a) is type(b) and a == b) for a, b in zip(old, new, strict=True)
    )


def _restore(target: Any, saved: Any) -> None:
    if isinstance(target, Tensor):
        if saved[1] is not None:
            target.data.copy_(saved[1])
    elif not isinstance(saved, dict | list):
        target[...] = saved
    elif isinstance(saved, dict):  # name by name, as another thread may be reading it
        now = _copy(target)
        put, remove = (setattr, delattr) if isinstance(target, type) else (operator.setitem, operator.delitem)
        for name in now.keys() - saved.keys():
            remove(target, name)
        for name in [name for name, value in saved.items() if name not in now or now[name] is not value]:
            put(target, name, saved[name])
    else:
        target.clear()
        getattr(type(target), "extend", set.update)(target, saved)
