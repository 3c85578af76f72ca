"""Chooses how a forward reads a `PagedCache`: on the kernels, or through the model's own attention."""

from typing import Any

import torch

from hf_paged.errors import NeedsStockShapes, Refusal
from hf_paged.patches.cache.access import CacheFacts, can_hand_over, facts_of, past_mask
from hf_paged.patches.cache.paged_cache import PagedCache
from hf_paged.patches.guard.structure import Depth
from hf_paged.patches.model.padding import token_mask
from hf_paged.patches.packable import why_not_packable
from hf_paged.patches.route import ASKED_FOR_CACHE, TURN_OFF, Route, announce, why_hooked, why_wrapped
from hf_paged.patches.runtime import PreparedModel

GRADIENTS = "gradients are on. Run it under torch.no_grad()"
SHORT_MASK = "attention_mask does not cover the cache and the input. Pass one with a column for each of their tokens"


def choose_forward_route(cache: PagedCache, arguments: dict[str, Any], num_positional: int) -> Route:
    """Choose and announce how a forward reads a cache: in place, as on `lockstep`, or gathered, as on `cache`."""
    facts = facts_of(cache)
    model = _prepare_forward(facts, arguments, num_positional)
    route = Route("cache", model.reason) if isinstance(model, Refusal) else Route("lockstep", None, model)
    if isinstance(model, NeedsStockShapes):
        route = _hooked_forward_route(cache, facts, arguments, model.reason)
    if route.prepared is None or facts.in_generate is None:  # or else `generate` has announced it, with its reason
        announce(facts.runtime, route)
    elif not route.prepared.batch_key.is_invariant:  # a callback may have changed the model since
        facts.runtime.last_call.taken = facts.runtime.last_call.taken._replace(invariant=False)
    return route


def _prepare_forward(cache: CacheFacts, arguments: dict[str, Any], num_positional: int) -> PreparedModel | Refusal:
    if reason := cache.why_gathered or _why_forward_gathers(cache, arguments, num_positional):
        return Refusal(reason)
    if reason := cache.hooked_for or why_hooked(cache.runtime, None, arguments.get("output_hidden_states")):
        return NeedsStockShapes(reason)
    model = cache.runtime.prepare(Depth.STEP if cache.in_generate or cache.engine else Depth.CALL)
    if isinstance(model, Refusal):
        return model
    if cache.engine not in (None, model.engine):
        return Refusal("the model has moved since the cache was filled. Start a new cache")
    count, new = arguments["input_ids"].shape
    mask = token_mask(arguments.get("attention_mask"), count, cache.mask.shape[1] + new)
    reason = why_not_packable(model.packed, arguments, mask, new, mask.shape[1])
    return Refusal(reason) if reason else model


def _why_forward_gathers(cache: CacheFacts, arguments: dict[str, Any], num_positional: int) -> str | None:
    runtime, input_ids, given = cache.runtime, arguments.get("input_ids"), arguments.get("attention_mask")
    if num_positional > 1:
        return "it is given several arguments by position. Pass them by name"
    if reason := why_wrapped(runtime.model):
        return reason
    if runtime.options.route == "cache":
        return ASKED_FOR_CACHE
    if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in runtime.model.parameters()):
        return GRADIENTS
    if input_ids is None or input_ids.ndim != 2 or not input_ids.numel() or input_ids.is_floating_point():
        return "the input is not a batch of token ids. Pass input_ids of shape [rows, tokens]"
    if runtime.model.config.output_attentions or arguments.get("output_attentions"):
        return f"output_attentions is set. {TURN_OFF}"
    if cache.hooked_for:
        return None
    past, (count, new) = cache.mask, input_ids.shape
    if past.numel() and len(past) != count:
        raise ValueError(f"this cache holds {len(past)} rows, but was given {count}: use a new cache")
    if given is not None and (not isinstance(given, torch.Tensor) or given.shape != (count, past.shape[1] + new)):
        return SHORT_MASK
    mask = token_mask(given, count, past.shape[1] + new)
    if (past.numel() and not torch.equal(mask[:, :-new], past)) or not mask[:, -1].any():
        return "attention_mask has changed for tokens in the cache, or ends in padding. Pad on the left only"
    return None


def _hooked_forward_route(cache: PagedCache, facts: CacheFacts, arguments: dict[str, Any], reason: str) -> Route:
    """The model's own forward takes a prompt, and anything else that is no plain decode step."""
    if torch.is_grad_enabled():
        return Route("cache", GRADIENTS)
    depth = Depth.STEP if facts.hooked_for else Depth.CALL
    step = facts.runtime.prepare_hooked(depth, arguments.get("output_hidden_states") or None, reason)
    if isinstance(step, Refusal):
        return Route("cache", step.reason)
    count, new = arguments["input_ids"].shape
    mask = past_mask(cache, arguments.get("attention_mask"), count, new)
    if mask is None:
        return Route("cache", SHORT_MASK)
    if new > 1 or facts.engine is not None or not mask[:, -1].all():
        return Route("lockstep", reason, hooked=step)
    if why := why_not_packable(step.packed, arguments | {"output_hidden_states": None}, mask, 1, mask.shape[1]):
        return Route("cache", why)
    return Route("lockstep", reason, hooked=step, step_mask=mask if can_hand_over(cache, step, mask[:, :-1]) else None)
