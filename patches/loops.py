"""The routes on which Transformers' own decoding loop runs."""

from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from hf_paged.patches.cache import PagedCache
from hf_paged.patches.compat import CACHE, eos_tokens
from hf_paged.patches.progress import Progress
from hf_paged.patches.routing import Prepared, Route
from hf_paged.patches.runtime import Runtime
from hf_paged.patches.sharding import SharedCriteria, shared_randomness
from hf_paged.patches.view import shallow_copy, uncompiled


def run_over_cache(runtime: Runtime, call: Prepared, route: Route) -> Any:
    """`lockstep` and `cache` are both Transformers' own loop. They differ in who reads the cache."""
    cache = PagedCache(runtime) if call.owns_cache else call.cache
    count, width = call.input_ids.shape[:2]
    with Progress(runtime, call.config.max_length - width, "step", "streamer" in call.loop_arguments) as progress:

        def tick(input_ids: Tensor, *_: Any, **__: Any) -> bool:
            progress.update(input_ids.shape[1] - width, count * (input_ids.shape[1] - width))
            return False

        criteria = StoppingCriteriaList([*call.criteria, tick]) if progress.enabled else call.criteria
        cache._weights = route.snapshot.weights if route.snapshot else None
        cache._gathers_for = None if route.snapshot else route.reason
        try:
            result = run_loop(runtime, call, cache, criteria)
        except BaseException:
            if call.owns_cache:
                cache.reset()
            raise
        finally:
            cache._weights = None
    _count_tokens(runtime, call, getattr(result, "sequences", result))
    if call.owns_cache and isinstance(result, Tensor):
        cache.reset()
    elif route.snapshot is not None:
        route.snapshot.engine.rest()
    return result


def run_loop(runtime: Runtime, call: Prepared, cache: Any, criteria: Any) -> Any:
    if runtime.world.size > 1:
        criteria = SharedCriteria(criteria, runtime.world)
    model = runtime.model
    if isinstance(cache, PagedCache) and runtime.has_compiled_parts:
        model = shallow_copy(model)
        model.forward = uncompiled(model.forward)
    with shared_randomness(runtime.world, model):
        return getattr(type(model), call.loop)(
            model,
            call.input_ids,
            logits_processor=call.processors,
            stopping_criteria=criteria,
            generation_config=call.config,
            **call.loop_arguments,
            **call.model_arguments,
            **({} if cache is None else {CACHE: cache}),
        )


def _count_tokens(runtime: Runtime, call: Prepared, sequences: Tensor) -> None:
    new, eos = sequences[:, call.input_ids.shape[1] :], eos_tokens(call.config)
    ends = torch.zeros_like(new) if eos is None else torch.isin(new, eos.to(new.device)).long()
    runtime.counters.prompt_tokens += int(call.mask[:: call.repeats].sum())
    runtime.counters.generated_tokens += int((ends.cumsum(1) == ends).sum())
