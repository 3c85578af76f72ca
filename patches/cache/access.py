"""All that the rest of hf_paged does with a `PagedCache`."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard, TypeVar

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer

from hf_paged.engine.cuda.transfer import upload
from hf_paged.engine.engine import Engine
from hf_paged.engine.forced_rows import ForcedRows
from hf_paged.engine.forward_batch import BatchKey
from hf_paged.errors import PagedError
from hf_paged.patches.cache import handover
from hf_paged.patches.cache.layer import PagedLayer
from hf_paged.patches.cache.paged_cache import STALE, PagedCache
from hf_paged.patches.cache.state_layer import StateLayer
from hf_paged.patches.compat import CACHE
from hf_paged.patches.hooks.model import HookedStep
from hf_paged.patches.model.attention import EmptyCache
from hf_paged.patches.model.padding import token_mask, unpad
from hf_paged.patches.runtime import PreparedModel, Runtime

T = TypeVar("T")

USED = "the cache has been used by the model's own attention. Start a new cache to use the kernels again"


class CacheFacts(NamedTuple):
    """What the choice of a route needs to know."""

    runtime: Runtime
    why_gathered: str | None  # set if only the model's own attention can read it
    mask: Tensor  # the columns that are tokens, while it is in place
    engine: Engine | None  # that holds its rows
    in_generate: PreparedModel | None  # on route `lockstep`: the model as the call found it
    hooked_for: str | None  # set if its prompts go through the model's own forward, and its steps have stock's shapes


def is_cache_of(cache: object, model: object) -> TypeGuard[PagedCache]:
    return isinstance(cache, PagedCache) and cache._runtime.model is model


def facts_of(cache: PagedCache) -> CacheFacts:
    rows = cache._rows
    is_used = rows is None and not cache._hooked_for and any(map(_has_content, cache.layers))
    why_gathered, engine = cache._gathers_for or (USED if is_used else None), rows.engine if rows else None
    return CacheFacts(cache._runtime, why_gathered, cache._mask, engine, cache._in_generate, cache._hooked_for)


def implied_mask(cache: PagedCache, arguments: dict[str, Any]) -> dict[str, Tensor]:
    """A model with no attention needs no mask for its past, and `generate` gives it none."""
    input_ids, past = arguments.get("input_ids"), cache._mask
    if arguments.get("attention_mask") is not None or input_ids is None or input_ids.shape[:-1] != past.shape[:1]:
        return {}
    if any(isinstance(layer, DynamicLayer) for layer in cache.layers):
        return {}
    return {"attention_mask": torch.cat([past, past.new_ones(input_ids.shape)], dim=1)}


def _has_content(layer: CacheLayerMixin) -> bool:
    if isinstance(layer, StateLayer):
        return any(layer.has_previous_state.values())
    return isinstance(layer, PagedLayer) and layer.is_initialized


def cache_of_output(runtime: Runtime, prepared: PreparedModel, sequences: Tensor, prompt_mask: Tensor) -> PagedCache:
    """Build the cache that `generate` returns. As stock's, it lacks the last column, and has the padding after EOS."""
    num_new = sequences.shape[1] - 1 - prompt_mask.shape[1]
    mask = torch.cat([prompt_mask, prompt_mask.new_ones(len(prompt_mask), num_new)], dim=1)
    cache = PagedCache(runtime)
    rows = cache._adopt(prepared, unpad(sequences[:, :-1], mask), mask)
    for sequence, length in zip(rows.sequences, prompt_mask.sum(1).tolist(), strict=True):
        sequence.num_prompt_tokens = min(length, len(sequence.tokens))  # a KV budget replays evictions from here
    return cache


def run_in_generate(
    cache: PagedCache, prepared: PreparedModel | None, is_hooked: bool, reason: str | None, loop: Callable[[], T]
) -> T:
    """Run a decoding loop that reads the cache in place. With no `prepared` model, `reason` says why it cannot."""
    try:
        cache._in_generate = prepared
        if is_hooked:
            start_hooked(cache, reason)
        cache._gathers_for = None if prepared or is_hooked else reason
        return loop()
    finally:
        cache._in_generate = None


def start_hooked(cache: PagedCache, reason: str | None) -> None:
    """Make a cache ready for a forward of the model's own, after which it may be handed over."""
    cache._start_gathering()
    cache._gathers_for, cache._hooked_for = None, reason
    for layer in cache.layers:
        if isinstance(layer, PagedLayer):
            layer.is_passing_through = True


def past_mask(cache: PagedCache, given: Tensor | None, count: int, new: int) -> Tensor | None:
    """For a cache that is not in place: the mask of a forward, if that covers just the cache and the input."""
    lengths = [layer.get_seq_length() for layer in cache.layers if isinstance(layer, DynamicLayer)]
    if not lengths:  # states alone need no mask for their past
        past = max((layer.num_columns for layer in cache.layers if isinstance(layer, StateLayer)), default=0)
        return token_mask(None, count, past + new)
    shape = count, max(lengths) + new
    return token_mask(given, *shape) if given is None or getattr(given, "shape", None) == shape else None


def can_hand_over(cache: PagedCache, step: HookedStep, past: Tensor) -> bool:
    if (own := cache._handover) is not None and past.shape == cache._mask.shape and (past & ~cache._mask).any():
        raise PagedError("attention_mask now shows tokens that were padding, whose KV is gone. Start a new cache")
    if own is not None and own.rows.layers == step.packed.layers and torch.equal(past, cache._mask):
        return True
    cache._take_back()
    return bool(past.any(dim=1).all()) and handover.can_take(cache, step, past)


def forward_hooked(cache: PagedCache, step: HookedStep, mask: Tensor, arguments: dict[str, Any]) -> Any:
    """Do a forward of one token for each row on the kernels, and return what the model would."""
    if cache._handover is None:
        cache._handover = handover.take(cache, cache._runtime, step, mask[:, :-1])
        cache._set_mask(mask[:, :-1])
    input_ids, positions = arguments["input_ids"], arguments.get("position_ids")
    if positions is None:
        positions = upload(mask[:, :-1].sum(1, keepdim=True), input_ids.device)
    axes = (step.packed.num_axes,) if step.packed.num_axes else ()
    if positions.shape != (shape := (*axes, *input_ids.shape)):
        positions = positions.expand(shape)
    with cache._handover.rows.step(BatchKey(step.packed)) as batch:
        output = step.decode(batch, input_ids, positions, mask.shape[1] - 1)
    cache._set_mask(mask)
    for name in [name for name, value in output.items() if isinstance(value, EmptyCache)]:
        output[name] = cache
    return output.to_tuple() if arguments.get("return_dict") is False else output


def start_gathering(cache: PagedCache, reason: str | None) -> None:
    cache._gathers_for = reason
    cache._start_gathering()
    for layer in cache.layers if cache._hooked_for else ():
        if isinstance(layer, PagedLayer):
            layer.is_passing_through = False


def forward_in_place(cache: PagedCache, prepared: PreparedModel, arguments: dict[str, Any]) -> Any:
    """Do a forward of the model on the engine, and return what the model would."""
    input_ids = arguments["input_ids"]
    count, new = input_ids.shape
    mask = token_mask(arguments.get("attention_mask"), count, cache._mask.shape[1] + new)
    logits = _extend(cache, prepared, input_ids, mask, min(arguments.get("logits_to_keep") or new, new))
    output = prepared.packed.output_type(logits=logits, **{CACHE: cache})
    return output.to_tuple() if arguments.get("return_dict") is False else output


def _extend(cache: PagedCache, prepared: PreparedModel, input_ids: Tensor, mask: Tensor, num_kept: int) -> Tensor:
    """Add columns, and return the logits of the last `num_kept`. Those of padding are zero."""
    tokens = unpad(input_ids, mask[:, cache._mask.shape[1] :])
    # To read the weights at every token would halve the speed. So a short input's KV is not shared.
    is_shared = prepared.salt is not None and input_ids.shape[1] >= prepared.engine.runner.spec.block_size
    if cache._rows is None:
        cache._state, is_shared = prepared.read_state(), True
        rows = ForcedRows.of(prepared.engine, prepared.salt_for(cache._state.values), [[] for _ in tokens])
    else:
        rows, lengths = cache._rows, cache._mask.sum(1).tolist()
        if [len(sequence.tokens) for sequence in rows.sequences] != lengths:  # a forward was interrupted
            rows.truncate(lengths)
        if cache._state is not None and (is_shared or not prepared.seems_in(cache._state)):
            state = prepared.read_state()
            cache._state = state if state == cache._state else None
        if cache._state is None:
            rows.leave_index()

    def check_state() -> PagedError | None:
        return None if cache._state is not None and cache._state == prepared.read_state() else PagedError(STALE)

    # Within `generate`, foreign code was tried before the prompt. After it, the user's callbacks may have run.
    is_tried = prepared.may_share_prefixes or (cache._in_generate is not None and cache._rows is None)
    kept = mask[:, -num_kept:]
    try:
        extended = rows.extend(prepared.batch_key, tokens, kept.sum(1).tolist(), is_shared and is_tried, check_state)
        cache._rows = rows
    finally:
        if cache._rows is not rows:  # or else a traceback would hold their blocks
            rows.close()
    cache._set_mask(mask)
    logits = torch.cat([logits for logits in extended if logits is not None])
    if kept.all():
        return logits.view(*kept.shape, -1)
    return logits.new_zeros(*kept.shape, logits.shape[1]).index_put_((kept.to(logits.device),), logits)
