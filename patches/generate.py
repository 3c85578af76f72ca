"""The patched `generate`. Transformers prepares the call; we take over where its decoding loop would start."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, StoppingCriteriaList

from hf_paged.patches import compat
from hf_paged.patches.compat import CACHE, LOOPS
from hf_paged.patches.continuous import Submission
from hf_paged.patches.forward import ASKED_FOR_CACHE
from hf_paged.patches.interception import Intercept, Submitted, intercept
from hf_paged.patches.loops import run_loop, run_over_cache
from hf_paged.patches.progress import Progress
from hf_paged.patches.routing import LOOP_ARGUMENTS, Prepared, choose_route, slowest_route, why_stock
from hf_paged.patches.runtime import Runtime, Snapshot
from hf_paged.patches.sharding import run_together, shared_randomness
from hf_paged.patches.view import shallow_copy

PARAMETERS = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]  # those that may come by position


def generate(
    runtime: Runtime, previous: Callable[..., Any] | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    client = intercept.get()
    if client is not None:
        intercept.set(None)
        if client.result is not None:
            return client.result
    run = functools.partial(_generate, runtime, previous, args, kwargs, client)
    if runtime.world.size == 1:
        return run()
    return run_together(runtime.world, runtime.model, _by_name(args, kwargs), run)


def _by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(PARAMETERS, args, strict=False)) | kwargs


def _generate(
    runtime: Runtime,
    previous: Callable[..., Any] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    client: Intercept | None,
) -> Any:
    model, arguments = runtime.model, _by_name(args, kwargs)
    reason: str | None
    if client is not None and client.on_host and arguments.get("streamer") is not None:
        raise Submitted(None)
    if previous is not None or arguments.get("custom_generate") is not None or len(args) >= len(PARAMETERS):
        reason = "a custom generate function is in use. Remove it to use the kernels"
    elif not (reason := runtime.why_not_ours()):
        fields = {
            name: value for name, value in kwargs.items() if name not in PARAMETERS and name not in LOOP_ARGUMENTS
        }
        config = compat.resolve_config(model, arguments.get("generation_config"), fields)
        reason = why_stock(model, config, arguments)
    if reason:
        runtime.record("stock", reason, None)
        if client is not None and client.batched_only:
            raise Submitted(None)
        if client is not None and client.interrupted is not None:
            criteria = [*(kwargs.get("stopping_criteria") or ()), client.stop_if_interrupted]
            kwargs = kwargs | {"stopping_criteria": StoppingCriteriaList(criteria)}
        with shared_randomness(runtime.world, model):
            return previous(*args, **kwargs) if previous else type(model).generate(model, *args, **kwargs)

    def decode(
        _: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        inputs_tensor: Tensor | None = None,
        **rest: Any,
    ) -> Any:
        loop = LOOPS[generation_config.get_generation_mode(rest.get("assistant_model")).value]
        for_loop = {name: rest.pop(name) for name in LOOP_ARGUMENTS & set(rest)}
        if "inputs_tensor" in inspect.signature(getattr(model, loop)).parameters:
            for_loop["inputs_tensor"] = inputs_tensor
        cache = rest.pop(CACHE, None)
        owns_cache = cache is None or all(cache is not value for value in kwargs.values())
        callbacks = logits_processor, stopping_criteria
        call = Prepared(input_ids, *callbacks, generation_config, loop, for_loop, rest, cache, owns_cache)
        return _run(runtime, call, client)

    stand_in = shallow_copy(model)
    compat.keep_loop_arguments(stand_in, model)
    if client is not None and client.on_host:  # the device of a model is that of its first parameter
        stand_in._parameters = {"first": torch.empty(0, dtype=model.dtype, device="cpu"), **model._parameters}
    return GenerationMixin.generate(stand_in, *args, **kwargs | {"custom_generate": decode})


def _run(runtime: Runtime, call: Prepared, client: Intercept | None) -> Any:
    if runtime.options.route == "cache":
        snapshot: Snapshot | str = ASKED_FOR_CACHE
    else:
        snapshot = (client and client.snapshot) or runtime.snapshot_of_ours()
    if client is not None:
        client.snapshot = snapshot
    route = slowest_route(runtime, choose_route(runtime, call, snapshot))
    runtime.record(route.name, route.reason, route.snapshot.packed.backend if route.snapshot else None)
    if route.name != "continuous" and client is not None and client.batched_only:
        raise Submitted(None)
    if route.name != "continuous" and client is not None and client.interrupted is not None:
        call = replace(call, criteria=StoppingCriteriaList([*call.criteria, client.stop_if_interrupted]))
    if route.name == "stock":
        return run_loop(runtime, call, call.cache, call.criteria)
    if route.name != "continuous" or route.snapshot is None:
        return run_over_cache(runtime, call, route)
    submission = Submission(runtime, route.snapshot, call)
    streamer = call.loop_arguments.get("streamer")
    if client is not None and streamer is None:
        raise Submitted(submission)
    try:
        if streamer is None:
            _wait(runtime, submission)
        else:
            is_foreign = call.has_foreign_streamer
            for token in submission.tokens(trusts_reader=not is_foreign):
                streamer.put(torch.tensor([token], device="cpu"))
                if is_foreign and not submission.done and runtime.world.size == 1:
                    submission.follow_model()
    finally:
        submission.close()
    result = submission.result()
    if streamer is not None:
        streamer.end()
    return result


def _wait(runtime: Runtime, submission: Submission) -> None:
    call = submission.call
    with Progress(runtime, submission.num_rows) as progress:
        while not submission.done:
            submission.engine.advance(lambda: submission.done)
            progress.update(call.num_finished, call.num_generated)
