"""Tells the code of the libraries that we know from *foreign* code: a user's, a model hub's, or another package's.

Library code keeps its state on modules and configs, so it is guarded by identity. Foreign code may keep it anywhere.
"""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from hf_paged.patches.compat import PASSIVE_HOOKS

PREVIOUS = "_hf_paged_forward"  # holds a `forward` that was set on the model before ours
# These run a model's forward, and may call foreign code on the way.
FRAMEWORKS = (
    *("torch", "transformers", "accelerate", "peft", "trl", "kernels", "hf_paged"),
    *("torchao", "bitsandbytes", "compressed_tensors", "optimum", "contextlib", "functools"),
)
FLASH_ATTENTION = "transformers.modeling_flash_attention_utils"  # which calls a package, or a kernel from the Hub
# What these call is no part of a model. The rest of the standard library counts as such too.
UTILITIES = [
    *("numpy", "triton", "huggingface_hub", "safetensors", "tokenizers", "packaging", "regex", "tqdm"),
    *("fla", "causal_conv1d", "mamba_ssm"),  # kernels for mixers
    FLASH_ATTENTION,
    *("typing_extensions", "importlib_metadata", "_frozen_importlib", "_frozen_importlib_external"),
]
HARMLESS_MODES = ("torch.utils._device", "hf_paged.kernels.draws")
# Whose hooks take any batch.
HOOK_AUTHORS = ("transformers", "accelerate", "trl", "torch.distributed", "optimum.quanto.nn")


def _within(module: str, packages: Iterable[str]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


@functools.cache
def is_utility(module: str) -> bool:
    in_standard_library = module.partition(".")[0] in sys.stdlib_module_names or module.startswith("namedtuple_")
    return _within(module, UTILITIES) or (in_standard_library and module not in FRAMEWORKS)


def is_framework(module: str) -> bool:
    return _within(module, FRAMEWORKS)


@functools.cache
def is_library(module: str) -> bool:
    return is_framework(module) or is_utility(module)


def is_foreign_code(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Code is judged by the globals that it runs in, which `functools.wraps` does not copy."""
    if not is_library(str(namespace.get("__name__"))):
        return True
    # Some patchers compile their text into a library's own globals. So do dataclasses, for their special methods.
    is_generated = code.co_name.startswith("__") or code.co_filename.startswith("<frozen")
    return not is_generated and code.co_filename.startswith("<") and "__file__" in namespace


def is_foreign_class(kind: type) -> bool:
    return not is_library(str(kind.__module__))


def layers(callback: Any) -> Iterator[Any]:
    """The functions and callable objects that a callable is made of, outermost first."""
    pending, seen = [callback], set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, MethodType | staticmethod | classmethod):
            pending.append(value.__func__)
        elif isinstance(value, property):
            pending.append(value.fget)
        elif isinstance(value, functools.partial | functools.partialmethod):
            pending += [*filter(inspect.isroutine, (*value.args, *value.keywords.values())), value.func]
        elif callable(value) and not isinstance(value, type):
            yield value
            pending.append(getattr(value, "__dict__", {}).get("__wrapped__"))


def is_foreign(callback: Any) -> bool:
    return any(
        is_foreign_code(layer.__code__, layer.__globals__)
        if isinstance(layer, FunctionType)
        else is_foreign_class(type(layer))
        for layer in layers(callback)
    )


def foreign_method(kind: type, names: Iterable[str] | None = None) -> str | None:
    """Name a method of a class that is foreign: overridden in a subclass, or patched."""
    for owner in kind.__mro__[:-1]:
        members = vars(owner)
        for name in members if names is None else members.keys() & names:
            if _is_foreign_member(members[name]):
                return f"{owner.__name__}.{name}"
    return None


def _is_foreign_member(member: Any) -> bool:
    if type(member) is FunctionType and not member.__dict__:  # most are, and this is asked at every call
        return is_foreign_code(member.__code__, member.__globals__)
    return is_foreign(member)


def name_of(callback: Any) -> str:
    function = next(layers(callback), callback)
    return str(getattr(function, "__name__", type(function).__name__))


def is_compiled(value: Any) -> bool:
    """Whether `torch.compile` made this wrapper, or this module around another."""
    if isinstance(value, nn.Module):
        return "_orig_mod" in value._modules
    return isinstance(value, FunctionType) and value.__code__.co_name == "compile_wrapper"


def is_foreign_hook(hook: Any) -> bool:
    """Whether a hook may expect the batch as the user gave it. PEFT's do, for `adapter_names` and the like."""
    return is_foreign(hook) or not all(_within(author, HOOK_AUTHORS) for author in _authors(hook))


def describe_hook(hook: Any, module: nn.Module | None, what: str = "the batch as you gave it") -> str:
    author = next(_authors(hook), "")
    if _within(author, ["peft"]):
        return (
            "PEFT treats rows or tokens differently, in a way that needs its own hooks. Use plain LoRA, and name "
            "adapters by row only if they are all on attention or dense MLP layers"
        )
    remedy = (
        "Make it permanent with prune.remove" if author == "torch.nn.utils.prune" else "Remove it while you generate"
    )
    owner = "every module" if module is None else type(module).__name__
    return f"{owner} has the forward hook {name_of(hook)}, which must see {what}. {remedy}"


def _authors(callback: Any) -> Iterator[str]:
    return (getattr(layer, "__globals__", {}).get("__name__") or type(layer).__module__ for layer in layers(callback))


def is_passive_hook(hook: Any) -> bool:
    return not is_foreign_hook(hook) and name_of(hook) in PASSIVE_HOOKS


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._forward_hooks, module._forward_pre_hooks


def global_hook_tables() -> tuple[dict[int, Any], dict[int, Any]]:
    return torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks


def active_mode() -> str | None:
    """Name a torch function mode or dispatch mode that is on for this thread. A default device does not count."""
    if not (torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack()):
        return None
    modes = torch.overrides._get_current_function_mode_stack()
    modes += torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return next((type(mode).__name__ for mode in modes if type(mode).__module__ not in HARMLESS_MODES), None)


def is_paged_forward(forward: Any) -> bool:
    """Recognise our own patch. `functools.wraps` gives others' wrappers its name and its mark, but not its globals."""
    return getattr(forward, "__globals__", {}).get("__name__") == "hf_paged.patches.forward"
