"""The patched `generate`. Transformers prepares the call; we take over where its decoding loop would start."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, StoppingCriteriaList

from hf_paged.errors import Refusal
from hf_paged.patches import compat
from hf_paged.patches.cache.paged_cache import PagedCache
from hf_paged.patches.compat import CACHE, LOOPS, shallow_copy
from hf_paged.patches.generate.call import GenerateCall
from hf_paged.patches.generate.continuous import submit_call
from hf_paged.patches.generate.stock_loop import run_stock_generate, run_stock_loop
from hf_paged.patches.model.adapters import adapter_names, lifting_row_hooks
from hf_paged.patches.model.images import image_arguments
from hf_paged.patches.route import (
    LOOP_ARGUMENTS,
    PARAMETERS,
    Route,
    announce,
    choose_route,
    prepare_model,
    refuse_early,
)
from hf_paged.patches.runtime import Runtime
from hf_paged.patches.sharding import run_together

DRAFTING = ("assistant_model", "assistant_tokenizer", "assistant_early_exit", "prompt_lookup_num_tokens")


def generate(
    runtime: Runtime, stock: Callable[..., Any], is_custom: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run one `generate` call on the fastest exact route. `stock` is the `generate` that ours has replaced."""
    arguments = dict(zip(PARAMETERS, args, strict=False)) | kwargs

    def run() -> Any:
        refusal = refuse_early(runtime, arguments, is_custom or len(args) >= len(PARAMETERS))
        if refusal is None:
            return _run_call(runtime, args, kwargs)
        announce(runtime, Route("stock", refusal.reason))
        return run_stock_generate(runtime, functools.partial(stock, *args), kwargs, arguments, is_custom)

    return run() if runtime.world.size == 1 else run_together(runtime.world, runtime.model, arguments, run)


@torch.no_grad()
def _run_call(runtime: Runtime, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if any(isinstance(cache, PagedCache) and cache.get_seq_length() for cache in map(kwargs.get, compat.CACHE_NAMES)):
        # Transformers' loop for drafts would add the whole prompt to such a cache again, and so give wrong tokens.
        args, kwargs = (), dict(zip(PARAMETERS, args, strict=False)) | kwargs | dict.fromkeys(DRAFTING)
    call = prepare_call(runtime, args, kwargs)
    model = prepare_model(runtime, after_refuse_early=True)
    if isinstance(model, Refusal) and adapter_names(runtime.model):
        with lifting_row_hooks(runtime.model) as names:
            if names and (route := _route_with_adapters(runtime, call, names)):
                announce(runtime, route)
                return submit_call(runtime, route, call, adapters=names[:: call.repeats]).run()
    route = choose_route(runtime, call, model)
    announce(runtime, route)
    if route.name == "continuous":
        return submit_call(runtime, route, call).run()
    if call.images:  # Transformers' loop wants them as it prepares them. The streamer has had the prompt
        again = dict(zip(PARAMETERS, args, strict=False)) | kwargs | {"streamer": None}
        call = replace(prepare_call(runtime, (), again, keeps_images=False), loop_arguments=call.loop_arguments)
    return run_stock_loop(runtime, call, route)


def _route_with_adapters(runtime: Runtime, call: GenerateCall, names: list[str]) -> Route | None:
    """Return route `continuous`, if a call with PEFT's `adapter_names` can take it. No cache could go on with those."""
    by_prompt = [name for name in names[:: call.repeats] for _ in range(call.repeats)]
    if (
        len(names) != len(call.input_ids)
        or list(names) != by_prompt
        or call.images
        or call.config.return_dict_in_generate
    ):
        return None
    route = choose_route(runtime, call, runtime.mixing_adapters(prepare_model(runtime, after_refuse_early=True)))
    return route if route.name == "continuous" else None


def prepare_call(
    runtime: Runtime, args: tuple[Any, ...], kwargs: dict[str, Any], on_host: bool = False, keeps_images: bool = True
) -> GenerateCall:
    """Let Transformers build the config, the processors and the inputs, and return what it would hand to its loop.

    Preparing a call on a GPU takes a dozen host syncs. `on_host` avoids them, for inputs that are on the host.
    With `keeps_images`, those are set aside, since Transformers would run the vision tower on all of them at once.
    """
    model, images = runtime.model, dict[str, Any]()

    def capture(
        _: Any,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        inputs_tensor: Tensor | None = None,
        **rest: Any,
    ) -> GenerateCall:
        loop = LOOPS[generation_config.get_generation_mode(rest.get("assistant_model")).value]
        for_loop = {name: rest.pop(name) for name in LOOP_ARGUMENTS & set(rest)}
        if "inputs_tensor" in inspect.signature(getattr(model, loop)).parameters:
            for_loop["inputs_tensor"] = inputs_tensor
        cache = rest.pop(CACHE, None)
        owns_cache = cache is None or all(cache is not value for value in kwargs.values())
        callbacks = logits_processor, stopping_criteria
        return GenerateCall(input_ids, *callbacks, generation_config, loop, for_loop, rest, cache, owns_cache, images)

    stand_in = shallow_copy(model)
    compat.keep_loop_arguments(stand_in, model)
    if keeps_images and "pixel_values" in kwargs and (names := image_arguments(model, kwargs)):
        compat.withhold_from_generate(stand_in, names, images)
    if on_host:  # the device of a model is that of its first parameter
        stand_in._parameters = {"first": torch.empty(0, dtype=model.dtype, device="cpu"), **model._parameters}
    return GenerationMixin.generate(stand_in, *args, **kwargs | {"custom_generate": capture})
