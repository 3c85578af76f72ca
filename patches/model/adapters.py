"""Runs each row of a batch with its own LoRA adapter.

In a *mixing* view all adapters are active, and a gate clears each one's low-rank activation for the tokens of other
rows. So PEFT's own forward does the work, and is fused as any other.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_paged.errors import NotPageable
from hf_paged.patches import compat
from hf_paged.patches.model.attention import current_handler
from hf_paged.patches.model.foreign import hook_tables, is_compiled, name_of
from hf_paged.patches.model.packed import PagedHandler
from hf_paged.patches.model.view import make_view, walk

BASE = "__base__"  # PEFT's name for no adapter
OWN = ("peft.", "torch.nn.", "transformers.")  # of modules that keep no state which a copy would miss
SOME_TOKENS = "an adapter gets only some of the tokens, as in an expert or a mixer"
PLAIN_LORA = "Use plain LoRA on the linear layers to mix adapters at full speed"


def adapter_names(model: nn.Module) -> list[str]:
    return list(getattr(model, "peft_config", None) or ())


def choices(model: nn.Module) -> tuple[str | None, ...]:
    """What a `Sequence.adapter` counts. None stands for the adapters that are active."""
    return None, BASE, *adapter_names(model)


def is_merged(model: nn.Module) -> bool:
    return any(getattr(layer, "merged", False) for layer in compat.adapter_layers(walk(model)))


def with_adapter(model: PreTrainedModel, name: str) -> Any:
    """A view with the model's own attention and `generate`, in which only this adapter is active, of whatever kind.

    Given PEFT's wrapper, PEFT itself switches the view, and later does all that its forward does for that kind.
    """
    if is_compiled(model):
        return with_adapter(cast(PreTrainedModel, model._orig_mod), name)
    view = make_view(model, None, copies=lambda module: _is_wrapper(model) and type(module).__module__.startswith(OWN))
    for module in walk(view):
        if module._modules:
            vars(module).pop("generate", None)  # which would run the model itself
    if not _is_wrapper(model):
        for layer in compat.adapter_layers(walk(view)):
            compat.activate_adapters(layer, [] if name == BASE else [name])
        return view
    for module in walk(view):  # a switch freezes parameters, and a call adds hooks
        if module._modules or type(module).__module__.startswith(OWN):
            compat.detach_tables(module)
    if name == BASE:
        vars(view)["_hf_paged_scope"] = scope = view.disable_adapter()  # which lasts as long as the view
        scope.__enter__()
    else:
        getattr(view.base_model, "enable_adapter_layers", bool)()  # prompt tuning has none
        view.set_adapter(name)
    return view


def why_unusable(model: PreTrainedModel, name: str | None) -> str | None:
    """Why an adapter would not give PEFT's tokens. None stands for those that are active."""
    if name is not None and _is_wrapper(model) and _is_tied_to_active(model.base_model):
        return (
            f"{type(model.base_model).__name__} runs only its active adapter: call set_adapter, and leave adapter out"
        )
    configs = {} if _is_wrapper(model) else getattr(model, "peft_config", None) or {}
    for each, config in configs.items():
        if getattr(config, "alora_invocation_tokens", None) and each in _active_names(model, name):
            return (
                f"the adapter {each!r} is an activated LoRA, which works only through PEFT's own wrapper: load it with "
                "PeftModel.from_pretrained, and pass that model"
            )
    return None


def _active_names(model: nn.Module, name: str | None = None) -> set[str]:
    if name is not None:
        return {name}
    layer = next(iter(compat.adapter_layers(walk(model))), None)
    return set() if layer is None or layer.disable_adapters else set(layer.active_adapters)


def _is_tied_to_active(tuner: nn.Module) -> bool:
    """Whether it has a `generate`, lasting hooks or a way of switching of its own, that a view would miss."""
    if not type(tuner).__module__.startswith("peft."):
        return False
    if "BaseTuner" not in (kind.__name__ for kind in type(tuner).__mro__):
        return True
    hooks = (hook for module in walk(tuner) for table in hook_tables(module) for hook in list(table.values()))
    return hasattr(type(tuner), "generate") or any(getattr(hook, "__self__", None) is tuner for hook in hooks)


def _is_wrapper(model: PreTrainedModel) -> bool:
    return hasattr(model, "get_base_model")


def check_mixable(model: nn.Module) -> None:
    if is_merged(model):
        raise NotPageable("an adapter is merged", "Call unmerge_adapter()")
    if not adapter_names(model):
        raise NotPageable("they are prompts, not layers", PLAIN_LORA)
    for layer in compat.adapter_layers(walk(model)):
        kind = type(layer)
        is_linear = kind.__module__.startswith("peft.tuners.lora.") and "Linear" in kind.__name__
        if not is_linear or layer.lora_variant or any(linear.bias is not None for linear in layer.lora_B.values()):
            raise NotPageable(f"an adapter has a {kind.__name__} that is not plain LoRA", PLAIN_LORA)


def mix_adapters(view: PreTrainedModel, mixers: list[nn.Module], selects_logits: bool) -> None:
    """The view's linear layers must be copies."""
    if any(list(compat.adapter_layers(walk(mixer))) for mixer in mixers):
        raise NotPageable(SOME_TOKENS, PLAIN_LORA)
    head = view.get_output_embeddings() if selects_logits else None
    layers, names = list(compat.adapter_layers(walk(view))), adapter_names(view)
    active = _active_names(view)
    gates = [[name in active if choice is None else name == choice for name in names] for choice in choices(view)]
    tables: dict[torch.device, Tensor] = {}
    for layer in layers:
        compat.activate_adapters(layer, names)
        for name, linear in layer.lora_A.items():
            device = linear.weight.device
            if device not in tables:
                tables[device] = torch.tensor(gates, dtype=torch.float32, device=device)
            linear.forward = GatedForward(linear.forward, _Gates(tables[device], layer is head), names.index(name))


@dataclass(frozen=True, eq=False)
class _Gates:
    """Gives `[rows, adapters]` for the step's tokens, or for those whose logits are wanted."""

    table: Tensor  # `[choices, adapters]`
    of_logits: bool
    is_pure = True  # within a step, so that a program calls it once

    def __call__(self, count: int) -> Tensor:
        handler = current_handler.get()
        if not isinstance(handler, PagedHandler):
            return self.table[:1].repeat(count, 1)
        adapters, wanted = handler.batch.adapters, handler.batch.logit_indices
        if self.of_logits:
            adapters = adapters[wanted] if len(wanted) else adapters[:1]
        if count != len(adapters):
            raise NotPageable(SOME_TOKENS, PLAIN_LORA)
        return self.table.index_select(0, adapters.to(self.table.device))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Gates) and repr(self) == repr(other)  # as in two views of one model

    def __repr__(self) -> str:
        return f"gates of {'logits' if self.of_logits else 'tokens'} on {self.table.device}"


@dataclass(frozen=True, eq=False)
class GatedForward:
    """Stands in for the forward of an adapter's first linear layer."""

    forward: Callable[[Tensor], Tensor]
    gates: Callable[[int], Tensor]
    adapter: int

    def __call__(self, x: Tensor) -> Tensor:
        hidden = self.forward(x)
        gates = self.gates(hidden.shape[:-1].numel())[:, self.adapter]
        return hidden * gates.view(*hidden.shape[:-1], 1).to(hidden.dtype)


@contextmanager
def lifting_row_hooks(model: nn.Module) -> Iterator[list[str] | None]:
    """Take off for a while the hooks by which PEFT passes `adapter_names`, and yield those names if there are any."""
    found = [
        (module._forward_pre_hooks, key, hook)
        for module in walk(model)
        for key, hook in list(module._forward_pre_hooks.items())
        if isinstance(hook, functools.partial) and name_of(hook) == compat.ADAPTER_NAMES_HOOK
    ]
    is_disabled = any(layer.disable_adapters for layer in compat.adapter_layers(walk(model)))  # which overrules them
    if is_disabled or len({id(hook.keywords["adapter_names"]) for *_, hook in found}) != 1:
        yield None
        return
    try:
        for hooks, key, _ in found:
            del hooks[key]
        yield cast(list[str], found[0][2].keywords["adapter_names"])
    finally:
        for hooks, key, hook in found:
            hooks[key] = hook
