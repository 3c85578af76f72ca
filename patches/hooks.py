"""Tells a user's hooks and wrappers, which expect the padded batch, from those that libraries put in for themselves."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

LIBRARIES = ("transformers.", "accelerate.", "peft.", "trl.", "torch.distributed.", "torch.amp.", "hf_paged.")
PREVIOUS = "_hf_paged_forward"  # holds a `forward` that was set on the model before ours


def foreign_hook(modules: list[nn.Module]) -> str | None:
    """Describe a hook or a wrapper that expects the batch as the user gave it, if there is one."""
    for name, hook in _hooks(modules):
        if is_foreign(hook):
            function = getattr(hook, "func", hook)
            return f"{name} has the forward hook {getattr(function, '__name__', type(function).__name__)}"
    for module in modules:
        state = vars(module)
        for forward in (state["forward"], state.get(PREVIOUS)) if "forward" in state else ():
            if not all(author.startswith(LIBRARIES) for author in _authors(forward, type(module).forward)):
                return f"the forward of {type(module).__name__} has been replaced"
    return None


def is_bare(module: nn.Module) -> bool:
    """Whether a call reaches the module's own forward with nobody's hook or wrapper on the way, ours aside."""
    state = vars(module)
    authors = _authors(state.get("forward"), type(module).forward)
    hooked = module._forward_hooks or module._forward_pre_hooks or PREVIOUS in state
    return not hooked and all(author.startswith("hf_paged.") for author in authors)


def is_foreign(hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    owner = getattr(function, "__module__", None) or ""
    per_row = owner.startswith("peft.") and function is not hook  # adapter_names and the like
    return per_row or not owner.startswith(LIBRARIES)


def _authors(forward: Any, original: Any) -> Iterator[str]:
    """The modules in which the layers of a wrapped forward were written. `functools.wraps` hides `__module__`."""
    while forward is not None:
        function = getattr(forward, "func", forward)
        function = getattr(function, "__func__", function)
        if function is original:
            return
        yield getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
        forward = getattr(forward, "__wrapped__", None)


def _hooks(modules: list[nn.Module]) -> Iterator[tuple[str, Any]]:
    for hook in (*torch_module._global_forward_hooks.values(), *torch_module._global_forward_pre_hooks.values()):
        yield "every module", hook
    for module in modules:
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            yield type(module).__name__, hook
