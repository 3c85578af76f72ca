"""The routes on which Transformers' own decoding loop runs: `lockstep`, `cache` and `stock`."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from transformers import Cache, StoppingCriteriaList

from hf_paged.patches.cache.access import run_in_generate
from hf_paged.patches.cache.paged_cache import PagedCache
from hf_paged.patches.compat import CACHE, LOOPS, shallow_copy
from hf_paged.patches.generate.call import GenerateCall, generation_setting
from hf_paged.patches.generate.progress import Progress, cancel_check, observer
from hf_paged.patches.model.view import uncompiled
from hf_paged.patches.route import Route
from hf_paged.patches.runtime import Runtime
from hf_paged.patches.sharding import SharedCriteria, shared_randomness


def run_stock_loop(runtime: Runtime, call: GenerateCall, route: Route) -> Any:
    """Run a prepared call. The routes differ only in the cache, and in who reads it."""
    with Progress(runtime, call.config.max_length - call.input_ids.shape[1], "step") as progress:
        progress.is_shown &= "streamer" not in call.loop_arguments
        criteria = _CountingCriteria(call, runtime, progress)
        if route.name == "stock":
            output = _loop(runtime, call, call.cache, criteria)
        else:
            output = _loop_over_paged_cache(runtime, call, route, criteria)
    runtime.counters.prompt_tokens += int(call.mask[:: call.repeats].sum())
    runtime.counters.generated_tokens += criteria.count_tokens(getattr(output, "sequences", output).shape[1])
    return output


def run_stock_generate(
    runtime: Runtime, generate: Callable[..., Any], kwargs: dict[str, Any], arguments: dict[str, Any], is_custom: bool
) -> Any:
    """Run a call that Transformers keeps from start to end. `arguments` also has those that came by position."""
    # A user's own `generate` may take no stopping criteria, so it gets one only to be cancelled.
    on_step = observer.get()
    if on_step is not None and (not is_custom or cancel_check.get() is not None):
        num_tokens = 0

        def tell_observer(input_ids: Tensor, *_: object, **__: object) -> bool:
            nonlocal num_tokens
            num_tokens += len(input_ids)
            on_step(lambda: num_tokens)
            return False

        criteria = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), tell_observer])
        kwargs = kwargs | {"stopping_criteria": criteria}
    with shared_randomness(runtime.world, runtime.model):
        output = generate(**kwargs)
    _count_from_output(runtime, arguments, getattr(output, "sequences", output))
    return output


def _loop_over_paged_cache(runtime: Runtime, call: GenerateCall, route: Route, criteria: StoppingCriteriaList) -> Any:
    cache = PagedCache(runtime) if call.owns_cache else cast(PagedCache, call.cache)
    try:
        loop = functools.partial(_loop, runtime, call, cache, criteria)
        output = run_in_generate(cache, route.prepared, route.hooked is not None, route.reason, loop)
        if call.owns_cache and isinstance(output, Tensor):
            cache.reset()
        elif route.prepared is not None:
            route.prepared.engine.trim_if_idle()
    except BaseException:  # whose traceback may keep the cache alive
        if call.owns_cache:
            cache.reset()
        raise
    return output


def _loop(runtime: Runtime, call: GenerateCall, cache: Cache | None, criteria: StoppingCriteriaList) -> Any:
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


class _CountingCriteria(StoppingCriteriaList):
    """A call's stopping criteria, which also count the tokens of the rows that are still running."""

    def __init__(self, call: GenerateCall, runtime: Runtime, progress: Progress) -> None:
        super().__init__(call.criteria)
        self._criteria = call.criteria if runtime.world.size == 1 else SharedCriteria(call.criteria, runtime.world)
        self._progress = progress
        self._num_rows, self._width = call.input_ids.shape[:2]
        # Beams and assisted decoding also ask about candidates, and all their rows run to the end.
        self._follows_rows = call.loop == LOOPS["sample"]
        self._stopped = torch.zeros(self._num_rows, dtype=torch.bool, device=call.input_ids.device)
        self._lengths = torch.zeros_like(self._stopped, dtype=torch.long)

    def __call__(self, input_ids: Tensor, scores: object, **kwargs: Any) -> Tensor:
        stops = self._criteria(input_ids, scores, **kwargs)
        if self._follows_rows:
            self._lengths += ~self._stopped
            self._stopped |= stops
        self._progress.update(input_ids.shape[1] - self._width, lambda: self.count_tokens(input_ids.shape[1]))
        return stops

    def count_tokens(self, width: int) -> int:
        if not self._follows_rows:
            return self._num_rows * (width - self._width)
        return int(self._lengths.sum())


def _count_from_output(runtime: Runtime, arguments: dict[str, Any], sequences: Any) -> None:
    """Count up to each row's first EOS. A custom `generate` may take and return anything, and is then not counted."""
    model, input_ids = runtime.model, cast(Tensor, arguments.get("input_ids", arguments.get("inputs")))
    if not all(
        isinstance(ids, Tensor) and ids.ndim == 2 and not ids.is_floating_point() for ids in (input_ids, sequences)
    ):
        return
    if generation_setting(model, arguments, "is_assistant"):  # a draft, within a call that is counted
        return
    mask = arguments.get("attention_mask")
    runtime.counters.prompt_tokens += int(mask.count_nonzero() if isinstance(mask, Tensor) else input_ids.numel())
    new = sequences[:, 1 if model.config.is_encoder_decoder else input_ids.shape[1] :].cpu()
    if (num_beams := generation_setting(model, arguments, "num_beams", 1)) > 1:
        runtime.counters.generated_tokens += len(input_ids) * num_beams * new.shape[1]
        return
    eos = generation_setting(model, arguments, "eos_token_id", [])
    ends = torch.isin(new, torch.as_tensor(eos, dtype=torch.long, device="cpu")).long()
    runtime.counters.generated_tokens += int((ends.cumsum(1) == ends).sum())
