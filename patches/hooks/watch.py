"""Says whether a model's modules are as they were when their programs were recorded."""

from itertools import chain, repeat

from torch import nn

from hf_paged.kernels.fused import PLAIN_TENSORS
from hf_paged.patches.model.foreign import global_hook_tables, hook_tables
from hf_paged.patches.model.inventory import Hook
from hf_paged.patches.model.outline import Omissions, Outline
from hf_paged.patches.model.view import walk


class Skeleton:
    """Follows which modules a model has, with which forwards and hooks. It is quick enough for every step."""

    def __init__(self, model: nn.Module) -> None:
        modules = walk(model)
        self._states = list(map(vars, modules))
        self._children = [module._modules.values() for module in modules if module._modules]
        self._hooks = [table for tables in (global_hook_tables(), *map(hook_tables, modules)) for table in tables]
        self.parts, self._hook_keys = self._read_parts(), self._read_hook_keys()

    def is_intact(self) -> bool:
        return self._read_parts() == self.parts and self._read_hook_keys() == self._hook_keys

    def _read_parts(self) -> list[object]:
        return [*chain.from_iterable(self._children), *map(dict.get, self._states, repeat("forward"))]

    def _read_hook_keys(self) -> list[int]:
        return list(chain.from_iterable(filter(None, self._hooks)))


class Watch:
    """Follows a module and all within it. It is read just before a program runs, so after any hook that came first."""

    def __init__(self, module: nn.Module, omissions: Omissions) -> None:
        self._module = module
        self._hook: Hook | None = None  # one within it. While that is there, nothing else needs a look
        self._first = self._outline = Outline(module, omissions)
        self._is_same = True
        self._num_absent = self._addresses().count(0)

    def read(self) -> list[int] | None:
        """Return where its tensors lie. Or None if it has changed, or if a hook or a wrapper is within it."""
        if self._first.wrappers or ((hook := self._hook) is not None and hook.key in hook.table):
            return None
        if not self._outline.is_intact():
            outline = Outline(self._module, self._first.omissions)
            self._is_same, self._outline = outline.key == self._first.key, outline
        self._hook = hook = next((hook for hook in self._outline.hooks if hook.module is not self._module), None)
        addresses = self._addresses()
        return addresses if hook is None and self._is_same and addresses.count(0) == self._num_absent else None

    def _addresses(self) -> list[int]:
        tables = chain(self._outline.parameter_tables, self._outline.buffer_tables)
        tensors = chain.from_iterable(map(dict.values, tables))
        return [each.data_ptr() if type(each) in PLAIN_TENSORS else 0 if each is None else id(each) for each in tensors]

    @property
    def has_own_hooks(self) -> bool:
        """As of the last `read`."""
        return bool(self._outline.hooks)
