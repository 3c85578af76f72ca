"""A second set of module objects over a model's own weights.

The engine's attention and fused modules are put into this view. The model itself, its config, and any other model
that shares that config are never switched, so another thread can run them at any time.
"""

import copy
import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import CellType, FrameType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedConfig

from hf_paged.engine.call_watcher import watch_calls
from hf_paged.patches import compat
from hf_paged.patches.compat import shallow_copy
from hf_paged.patches.model import foreign
from hf_paged.patches.model.inventory import MAX_DEPTH, MAX_ITEMS, cell_content

M = TypeVar("M", bound=nn.Module)

MODULE_TABLES = set(vars(nn.Module()))


def walk(model: nn.Module) -> list[nn.Module]:
    """As `model.modules()`, without building names."""
    modules = [model]
    seen = {id(model)}
    for module in modules:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def module_calls(frame: FrameType | None) -> Iterator[dict[str, Any]]:
    """The `self`, `args` and `kwargs` of each call of a module within the watched work, from the innermost."""
    while frame is not None and frame.f_code is not watch_calls.__code__:
        is_call = frame.f_code.co_name == "_call_impl" and frame.f_globals.get("__name__") == nn.Module.__module__
        if is_call and not compat.is_wrapped_function(frame.f_locals["self"]):
            yield frame.f_locals
        frame = frame.f_back


def running_module(frame: FrameType) -> nn.Module | None:
    return next((call["self"] for call in module_calls(frame)), None)


def make_view(
    model: M, attention: str | None, keeps_compile: bool = False, copies: Callable[[nn.Module], bool] | None = None
) -> M:
    """Modules with no children are shared, unless `copies` says otherwise: some, like rotary embeddings, keep state."""

    def needs_copy(module: nn.Module) -> bool:
        return (copies is not None and copies(module)) or (not keeps_compile and _is_compiled(module))

    return _Copier(attention, keeps_compile).copy(model, needs_copy)


def without_hooks(model: M) -> M:
    """A view with the model's own attention, for a forward that neither the user's hooks nor ours should see."""

    def has_foreign_hook(module: nn.Module) -> bool:
        return any(foreign.is_foreign_hook(hook) for table in foreign.hook_tables(module) for hook in table.values())

    view = _Copier(None, keeps_compile=False).copy(model, has_foreign_hook)
    for clone in filter(has_foreign_hook, walk(view)):
        for name in ("_forward_hooks", "_forward_pre_hooks"):
            hooks = vars(clone)[name].items()
            vars(clone)[name] = {key: hook for key, hook in hooks if not foreign.is_foreign_hook(hook)}
    return view


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for module in walk(model):
            if lengths := {name: value for name, value in vars(module).items() if name.endswith(compat.ROPE_LENGTH)}:
                stack.callback(_regrow, module, lengths, dict(module._buffers))
            elif "rope_deltas" in vars(module):
                stack.callback(vars(module).update, rope_deltas=module.rope_deltas)
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _regrow(rotary: nn.Module, lengths: dict[str, Any], buffers: dict[str, Any]) -> None:
    """Dynamic RoPE grows its table for a long text, and shrinks it for a short one such as ours."""
    if any(getattr(rotary, name) is not length for name, length in lengths.items()):
        vars(rotary).update(lengths)
        rotary._buffers.update(buffers)


def is_training(model: nn.Module) -> bool:
    return any(module.training for module in model.modules())


def uncompiled(function: Any) -> Any:
    """What `torch.compile` was given."""
    while foreign.is_compiled(function) or getattr(function, "__globals__", {}).get("__name__") == INLINER:
        function = function.__wrapped__
    return function


INLINER = "torch._dynamo.external_utils"  # wraps once more what it would otherwise skip


def _is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or foreign.is_compiled(vars(module).get("forward"))


@dataclass
class _Copier:
    attention: str | None
    keeps_compile: bool

    def copy(self, model: M, needs_copy: Callable[[nn.Module], bool]) -> M:
        self.clones: dict[int, Any] = {id(m): shallow_copy(m) for m in walk(model) if m._modules or needs_copy(m)}
        for clone in list(self.clones.values()):
            clone._modules.update({name: self._redirect(child) for name, child in clone._modules.items()})
            state = vars(clone)
            state.update({name: self._redirect(value) for name, value in state.items() if name not in MODULE_TABLES})
        return self.clones[id(model)]

    def _redirect(self, value: Any, depth: int = MAX_DEPTH) -> Any:
        if not self.keeps_compile and foreign.is_compiled(value):
            return self._redirect(value._orig_mod if isinstance(value, nn.Module) else uncompiled(value))
        if id(value) in self.clones:
            return self.clones[id(value)]
        # Accelerate and others replace `forward` with a function that is bound to the module.
        if isinstance(value, MethodType) and id(value.__self__) in self.clones:
            return MethodType(self._redirect(value.__func__, depth), self.clones[id(value.__self__)])
        if isinstance(value, functools.partial) and depth:
            parts = [self._redirect_callable(part, depth - 1) for part in (value.func, *value.args)]
            keywords = {name: self._redirect_callable(part, depth - 1) for name, part in value.keywords.items()}
            old = value.func, *value.args, *value.keywords.values()
            is_same = all(map(operator.is_, old, (*parts, *keywords.values())))
            return value if is_same else functools.partial(parts[0], *parts[1:], **keywords)
        if type(value) is FunctionType and depth and not self.keeps_compile:
            return self._rebound(value, depth)
        if self.attention is None:
            return value
        if isinstance(value, PreTrainedConfig):
            config = self.clones[id(value)] = copy.copy(value)
            vars(config).update({name: self._redirect(item) for name, item in vars(value).items()})
            compat.set_attention_name(config, self.attention)
            return config
        # The view is used again whenever the model's settings are equal again, perhaps in other containers.
        if depth and type(value) in (list, set, dict) and len(value) <= MAX_ITEMS:
            if isinstance(value, dict):
                return {key: self._redirect(item, depth - 1) for key, item in value.items()}
            return type(value)(self._redirect(item, depth - 1) for item in value)
        return value

    def _redirect_callable(self, value: Any, depth: int) -> Any:
        return self._redirect(value, depth) if callable(value) else value

    def _rebound(self, function: FunctionType, depth: int) -> FunctionType:
        """Make a wrapper that closes over a module's old `forward` call the clone's. Other variables stay shared."""
        redirect = functools.partial(self._redirect_callable, depth=depth - 1)

        def cell(old: CellType) -> CellType:
            new = redirect(cell_content(old))
            return old if new is cell_content(old) else CellType(new)

        closure = tuple(map(cell, function.__closure__ or ()))
        defaults = tuple(map(redirect, function.__defaults__ or ()))
        keywords = {name: redirect(value) for name, value in (function.__kwdefaults__ or {}).items()}
        old = *(function.__closure__ or ()), *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        if all(map(operator.is_, old, (*closure, *defaults, *keywords.values()))):
            return function
        clone = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, closure)
        clone.__kwdefaults__ = keywords
        clone.__dict__ = function.__dict__
        return clone
