"""Follows the addresses of a model's parameters, and the number of its hooks, from step to step."""

import itertools
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hf_paged.patches.compat import stored
from hf_paged.patches.model.foreign import global_hook_tables, hook_tables, is_passive_hook

_versions = itertools.count()  # no two watches ever have the same


class AddressWatch:
    """It is read at every step. So a change during a call is noticed, even if it is undone before the next call."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._version = next(_versions)
        tables = [stored(module._parameters) for module in modules]
        slots = [(table, name) for table in tables for name, parameter in table.items() if parameter is not None]
        self._tables, self._names = [table for table, _ in slots], [name for _, name in slots]
        self._is_plain = all(type(table[name]) is nn.Parameter for table, name in slots)
        self._hooks = [*global_hook_tables(), *(table for module in modules for table in hook_tables(module))]
        self._num_hooks = self._last_hook = -1
        self._is_active: dict[int, bool] = {}  # by the id of a hook's handle
        self._parameters: list[int] = []
        self._others: list[int] = []

    def read(self, others: list[int] | None = None) -> int:
        """Return a number that stays the same for as long as nothing moves.

        The addresses of `others`, such as buffers, are given once a call, as some forwards replace those at each step.
        """
        try:
            addresses = self._read_parameters(self._is_plain)
        except (TypeError, RuntimeError):  # one has been removed, or replaced by another kind
            addresses = self._read_parameters(False)
        if self._last_hook != RemovableHandle.next_id or self._num_hooks:
            self._count_hooks()
        addresses.append(self._num_hooks)
        if addresses != self._parameters or others not in (None, self._others):
            self._version = next(_versions)
            self._parameters, self._others = addresses, self._others if others is None else others
        return self._version

    def _read_parameters(self, is_plain: bool) -> list[int]:
        tensors: Iterable[Any] = map(dict.get, self._tables, self._names)
        return list(map(Tensor.data_ptr if is_plain else _address, tensors))

    def _count_hooks(self) -> None:
        """Passive ones do not count: each `gradient_checkpointing_enable()` adds one, as trainers do at every step."""
        self._last_hook = RemovableHandle.next_id
        hooks = {key: hook for table in filter(None, self._hooks) for key, hook in table.copy().items()}
        self._is_active = {
            key: self._is_active[key] if key in self._is_active else not is_passive_hook(hook)
            for key, hook in hooks.items()
        }
        self._num_hooks = sum(self._is_active.values())


def _address(tensor: Tensor | None) -> int:
    return tensor.data_ptr() if type(tensor) is nn.Parameter else id(tensor)
