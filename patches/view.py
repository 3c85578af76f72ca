"""A second set of module objects over a model's own weights.

The engine's attention and fused modules are put into this view. The model itself, its config, and any other model
that shares that config are never switched, so another thread can run them at any time.
"""

import copy
import functools
from types import MethodType
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedConfig

from hf_paged.patches.fingerprint import walk
from hf_paged.patches.hooks import foreign_hook, is_foreign

M = TypeVar("M", bound=nn.Module)


def shallow_copy(module: M) -> M:
    """It shares the module's very dicts of parameters, buffers and hooks, so it sees them replaced."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=dict(module._modules), _compiled_call_impl=None)
    return twin


def make_view(model: M, attention: str | None) -> M:
    """Modules with no children are shared rather than copied: some, like rotary embeddings, keep state."""
    return _connect(model, {id(module): shallow_copy(module) for module in walk(model) if module._modules}, attention)


def _connect(model: M, twins: dict[int, Any], attention: str | None) -> M:
    for twin in list(twins.values()):
        for table in (twin._modules, vars(twin)):
            table.update({name: _redirect(value, twins, attention) for name, value in table.items()})
    return twins[id(model)]


def _redirect(value: Any, twins: dict[int, Any], attention: str | None) -> Any:
    if id(value) in twins:
        return twins[id(value)]
    if attention and isinstance(value, PreTrainedConfig):
        config = twins[id(value)] = copy.copy(value)
        vars(config).update({name: _redirect(item, twins, attention) for name, item in vars(value).items()})
        config._attn_implementation_internal = attention
        return config
    # Accelerate and others replace `forward` with a function that is bound to the module.
    if isinstance(value, MethodType) and id(value.__self__) in twins:
        return MethodType(value.__func__, twins[id(value.__self__)])
    if isinstance(value, functools.partial) and value.args and id(value.args[0]) in twins:
        return functools.partial(value.func, twins[id(value.args[0])], *value.args[1:], **value.keywords)
    return value


def without_hooks(model: M) -> M:
    """A view with the model's own attention, for a forward that neither the user's hooks nor ours should see."""
    twins: dict[int, Any] = {id(m): shallow_copy(m) for m in walk(model) if m._modules or foreign_hook([m])}
    for twin in twins.values():
        for name in ("_forward_hooks", "_forward_pre_hooks"):
            vars(twin)[name] = {key: hook for key, hook in vars(twin)[name].items() if not is_foreign(hook)}
    return _connect(model, twins, None)
