"""A forward that is given a `PagedCache` runs on the engine. Every other forward goes straight through."""

import builtins
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from hf_paged.engine.forking import go_serial_if_forked
from hf_paged.patches.attention import current_view
from hf_paged.patches.cache import PagedCache
from hf_paged.patches.compat import CACHE, CACHE_NAMES
from hf_paged.patches.foreign import PREVIOUS, is_foreign
from hf_paged.patches.inputs import token_mask, why_not_packable
from hf_paged.patches.runtime import Snapshot
from hf_paged.patches.view import uncompiled

ASKED_FOR_CACHE = "route='cache' was asked for. Leave that out to use the kernels"


def make_forward(model_type: Any) -> Callable[..., Any]:
    """A plain function with the model's signature. It holds no state, so that others can wrap, rebind and copy it."""

    def template(model: Any, *args: Any, **kwargs: Any) -> Any:
        return _ByName.dispatch(model, args, kwargs)

    # `datasets` pickles this function with its globals, so it gets only those that it needs.
    forward = FunctionType(template.__code__, {"__name__": __name__, "__builtins__": builtins, "_ByName": _ByName})
    functools.update_wrapper(forward, model_type.forward)
    forward._is_hf_paged = True  # type: ignore[attr-defined]
    return forward


def is_paged_forward(forward: Any) -> bool:
    """`functools.wraps` gives the wrappers of others our name and our mark, but not our globals."""
    return getattr(forward, "__globals__", {}).get("__name__") == __name__


def why_wrapped(model: Any) -> str | None:
    """A wrapper around our forward would act twice on a cache in place: on the model, and on its view."""
    forward = uncompiled(model.forward)
    if not is_paged_forward(forward) and is_foreign(forward):
        return "the model's forward was replaced after hf_paged.enable. Override it in a subclass instead"
    return None


def dispatch(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    if isinstance(cache, PagedCache) and cache._runtime.model is model:
        return _forward_over_cache(model, cache, args, kwargs)
    # A library's wrapper around this forward may be tied to the model, even when it is called on the view.
    view = None if torch.compiler.is_compiling() else current_view.get()
    if view is not None and view._parameters is model._parameters:
        model = view
    previous = model.__dict__.get(PREVIOUS)
    return previous(*args, **kwargs) if previous else type(model).forward(model, *args, **kwargs)


@torch.compiler.disable
def _forward_over_cache(model: Any, cache: PagedCache, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    go_serial_if_forked()
    arguments = {name: value for name, value in kwargs.items() if name not in CACHE_NAMES}
    if args:
        arguments["input_ids"] = args[0]
    by_position = "it is given several arguments by position. Pass them by name"
    snapshot = by_position if len(args) > 1 else plan_forward(cache, arguments)
    if isinstance(snapshot, Snapshot):
        return _forward_in_place(cache, snapshot, arguments)
    cache._runtime.record("cache", cache._gathers_for or snapshot, None)  # which may refuse
    cache._gathers_for = cache._gathers_for or snapshot
    cache._start_gathering()
    previous = uncompiled(model.__dict__.get(PREVIOUS))
    return previous(*args, **kwargs) if previous else type(model).forward(model, *args, **kwargs)


class _ByName:
    """A class is pickled by its name alone, whereas a function would bring its own globals along."""

    dispatch = staticmethod(dispatch)


def plan_forward(cache: PagedCache, arguments: dict[str, Any]) -> Snapshot | str:
    """The model's snapshot if this forward can read the cache in place, or else the reason why not."""
    runtime, input_ids, given = cache._runtime, arguments.get("input_ids"), arguments.get("attention_mask")
    if reason := cache._why_gathered() or why_wrapped(runtime.model):
        return reason
    if runtime.options.route == "cache":
        return ASKED_FOR_CACHE
    if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in runtime.model.parameters()):
        return "gradients are on. Run it under torch.no_grad()"
    if input_ids is None or input_ids.ndim != 2 or not input_ids.numel() or input_ids.is_floating_point():
        return "the input is not a batch of token ids. Pass input_ids of shape [rows, tokens]"
    if getattr(runtime.model.config, "output_hidden_states", False) or runtime.model.config.output_attentions:
        return "the model's config asks for attentions or hidden states. Turn that off if you do not need it"
    past, (count, new) = cache._mask, input_ids.shape
    if past.numel() and len(past) != count:
        raise ValueError(f"this cache holds {len(past)} rows, but was given {count}: use a new cache")
    if given is not None and (not isinstance(given, torch.Tensor) or given.shape != (count, past.shape[1] + new)):
        return "attention_mask does not cover the cache and the input. Pass one with a column for each of their tokens"
    mask = token_mask(given, count, past.shape[1] + new)
    if (past.numel() and not torch.equal(mask[:, :-new], past)) or not mask[:, -1].any():
        return "attention_mask has changed for tokens in the cache, or ends in padding. Pad on the left only"
    snapshot = runtime.snapshot(cache._weights, tries_behaviour=cache._weights is None and cache._rows is None)
    if isinstance(snapshot, str):
        return snapshot
    if cache._rows is not None and cache._rows.engine is not snapshot.engine:
        return "the model has moved since the cache was filled. Start a new cache"
    return why_not_packable(snapshot.packed, arguments, mask, new, mask.shape[1]) or snapshot


def _forward_in_place(cache: PagedCache, snapshot: Snapshot, arguments: dict[str, Any]) -> Any:
    input_ids = arguments["input_ids"]
    count, new = input_ids.shape
    mask = token_mask(arguments.get("attention_mask"), count, cache._mask.shape[1] + new)
    if cache._weights is None:  # `generate` records its own route
        cache._runtime.record("lockstep", None, snapshot.packed.backend)
    logits = cache._extend(snapshot, input_ids, mask, min(arguments.get("logits_to_keep") or new, new))
    output = snapshot.packed.output_type(logits=logits, **{CACHE: cache})
    return output.to_tuple() if arguments.get("return_dict") is False else output
