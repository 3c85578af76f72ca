"""Copies of modules that run their own code, with their attributes and hooks as those are at that moment."""

import functools
import operator
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig

from hf_paged.errors import PagedError
from hf_paged.patches import compat
from hf_paged.patches.hooks.step import name_stand_in
from hf_paged.patches.model.attention import ATTENTION_NAME, current_view
from hf_paged.patches.model.foreign import is_foreign_hook, name_of

USE_CACHE_ROUTE = "Use hf_paged.enable(model, route='cache') for this"


class LiveCopy:
    """The forward of a module's copy in a view. That copy has the module's hooks, which are shown the module itself."""

    def __init__(self, module: nn.Module, clones: dict[nn.Module, nn.Module]) -> None:
        self.module, self.clone, self._clones = module, clones[module], clones
        self._forward = self.clone.forward
        state, own = vars(module), vars(self.clone)
        redirected = {name for name in own.keys() - {"_modules"} if _differ(own[name], state.get(name))}
        self._configs = {name for name in redirected if isinstance(own[name], PreTrainedConfig)}
        self._originals = {
            name: state.get(name) for name in {*redirected, "forward"} - self._configs - compat.BOOKKEEPING
        }
        self._fixed = {name: own[name] for name in redirected} | {"forward": self}
        self._fixed |= {name: _Hooks(module, name) for name in ("_forward_hooks", "_forward_pre_hooks")}
        self.refresh()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run_own_code(*args, **kwargs)

    def run_own_code(self, *args: Any, **kwargs: Any) -> Any:
        before, after = self.refresh(), vars(self.clone)
        try:
            return self._forward(*args, **kwargs)
        finally:
            vars(self.module).update({name: value for name, value in after.items() if value is not before.get(name)})
            for name in before.keys() - after.keys():
                vars(self.module).pop(name, None)

    def refresh(self) -> dict[str, Any]:
        """Give the copy the module's attributes as they are now, and return those."""
        state = vars(self.module)
        if any(state.get(name) is not value for name, value in self._originals.items()):
            raise PagedError(f"a hook has replaced a method of the model in the middle of a step. {USE_CACHE_ROUTE}")
        own = state | self._fixed | {name: _with_our_attention(state[name]) for name in self._configs}
        own["_modules"] = {name: self._clones.get(child, child) for name, child in state["_modules"].items()}
        object.__setattr__(self.clone, "__dict__", own.copy())  # at once, as other threads may be running it
        return own


class _Hooks(MutableMapping[int, Callable[..., Any]]):
    """One of a module's tables of hooks, as its copy has it."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self._module, self._state, self._name = module, vars(module), name

    def __len__(self) -> int:
        return len(self._state[self._name])

    def __iter__(self) -> Iterator[int]:
        return iter(self._state[self._name])

    def __getitem__(self, key: int) -> Callable[..., Any]:
        return functools.partial(self._call, self._state[self._name][key])

    def __setitem__(self, key: int, hook: Callable[..., Any]) -> None:
        self._state[self._name][key] = hook

    def __delitem__(self, key: int) -> None:
        del self._state[self._name][key]

    def _call(self, hook: Callable[..., Any], clone: nn.Module, *shown: Any) -> Any:
        if (found := name_stand_in(shown)) and is_foreign_hook(hook):  # it was added during this very step
            raise PagedError(f"the hook {name_of(hook)} must see {found}, which the kernels lack. {USE_CACHE_ROUTE}")
        token = current_view.set(None)  # it may run the model
        try:
            return hook(self._module, *shown)
        finally:
            current_view.reset(token)


def _differ(copied: Any, original: Any) -> bool:
    """A view has copies of small containers too, but with the same items."""
    if type(copied) in (list, set, dict) and type(original) is type(copied):
        if type(copied) is set:
            return bool(copied != original)
        return not all(map(operator.is_, tree_leaves(copied), tree_leaves(original)))
    return copied is not original


def _with_our_attention(config: PreTrainedConfig) -> PreTrainedConfig:
    clone = object.__new__(type(config))
    vars(clone).update(vars(config))
    for name in config.sub_configs:
        if isinstance(inner := vars(config).get(name), PreTrainedConfig):
            vars(clone)[name] = _with_our_attention(inner)
    compat.set_attention_name(clone, ATTENTION_NAME)
    return clone
