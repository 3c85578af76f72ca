"""Chooses a route: the fastest on which a `generate` call is exact."""

import inspect
import logging
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import (
    Cache,
    DynamicCache,
    GenerationConfig,
    GenerationMixin,
    PreTrainedModel,
)

from hf_paged.errors import NO_REMEDY, BadRowError, NeedsStockShapes, Refusal, UnsupportedError
from hf_paged.patches import compat
from hf_paged.patches.cache.access import facts_of, is_cache_of
from hf_paged.patches.cache.paged_cache import PagedCache
from hf_paged.patches.compat import LOOPS
from hf_paged.patches.generate.call import GenerateCall
from hf_paged.patches.generate.media import TOKEN_TYPES, Embedder, Prompts
from hf_paged.patches.generate.processors import why_not_row_by_row
from hf_paged.patches.guard.structure import Depth
from hf_paged.patches.hooks.model import HookedStep
from hf_paged.patches.model.foreign import is_foreign, is_paged_forward
from hf_paged.patches.model.packed import PackedModel
from hf_paged.patches.model.padding import padded_positions
from hf_paged.patches.model.view import uncompiled
from hf_paged.patches.packable import why_not_packable
from hf_paged.patches.runtime import PreparedModel, RouteTaken, Runtime

logger = logging.getLogger("hf_paged")

ROUTES = ("continuous", "lockstep", "cache", "stock")  # from the fastest to the slowest
# Every field of GenerationConfig, by what becomes of it. Any other field lowers the route when it is set.
FIELDS = {
    "a processor or a criterion, which is judged by its type": """
        max_length max_new_tokens min_length min_new_tokens max_time stop_strings temperature top_k top_p min_p top_h
        typical_p epsilon_cutoff eta_cutoff repetition_penalty encoder_repetition_penalty no_repeat_ngram_size
        encoder_no_repeat_ngram_size bad_words_ids renormalize_logits forced_bos_token_id forced_eos_token_id
        remove_invalid_values exponential_decay_length_penalty suppress_tokens begin_suppress_tokens sequence_bias
        guidance_scale watermarking_config""",
    "read by the continuous route": """
        do_sample num_beams num_return_sequences early_stopping length_penalty return_dict_in_generate pad_token_id
        bos_token_id eos_token_id prompt_lookup_num_tokens""",
    "read in this file": """
        use_cache cache_implementation token_healing is_assistant use_mtp speculation_type low_memory output_scores
        output_logits output_attentions output_hidden_states""",
    "selects or tunes a mode that Transformers' own loop runs": """
        num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
        max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind assistant_ensemble_weight
        penalty_alpha dola_layers diversity_penalty num_beam_groups constraints force_words_ids""",
    "cannot change the result of a decoder on a dynamic cache": """
        cache_config max_cache_len compile_config disable_compile continuous_batching_config prefill_chunk_size
        decoder_start_token_id transformers_version""",
}
KNOWN_FIELDS = {name for names in FIELDS.values() for name in names.split()}
TURN_OFF = "Turn it off if you do not need it"
PARAMETERS = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]  # those that may come by position
LOOP_ARGUMENTS = {"streamer", "tokenizer", "assistant_model", "assistant_tokenizer", "synced_gpus", "inputs_tensor"}
ASKED_FOR_CACHE = "route='cache' was asked for. Leave that out to use the kernels"
HIDDEN_STATES = f"output_hidden_states asks for the whole batch at each step. {TURN_OFF}"


class Route(NamedTuple):
    name: str
    reason: str | None = None  # why it is not a faster one
    prepared: PreparedModel | None = None  # on the routes that use the kernels
    prompts: Prompts | None = None  # on route `continuous`, if the call has images or embeddings
    hooked: HookedStep | None = None  # on route `lockstep`, in place of `prepared`, if steps keep stock's shapes
    step_mask: Tensor | None = None  # for a forward that is such a step, and no prompt


def refuse_early(runtime: Runtime, arguments: dict[str, Any], is_custom: bool) -> Refusal | None:
    """Refuse a call that Transformers must run from its start to its end, on route `stock`."""
    if is_custom or arguments.get("custom_generate") is not None:
        return Refusal("a custom generate function is in use. Remove it to use the kernels")
    if refusal := runtime.check_generate():
        return refusal
    fields = {name: value for name, value in arguments.items() if name not in PARAMETERS and name not in LOOP_ARGUMENTS}
    config = compat.resolve_config(runtime.model, arguments.get("generation_config"), fields)
    reason = _why_stock(runtime.model, config, arguments)
    return Refusal(reason) if reason else None


def prepare_model(
    runtime: Runtime, after_refuse_early: bool = False, depth: Depth = Depth.CALL
) -> PreparedModel | Refusal:
    """Return the model as it runs on the kernels now, unless the options rule those out."""
    if runtime.options.route == "cache":
        return Refusal(ASKED_FOR_CACHE)
    compat.finish_loading(runtime.model)
    return runtime.prepare_after_check(depth) if after_refuse_early else runtime.prepare(depth)


def choose_route(
    runtime: Runtime, call: GenerateCall, model: PreparedModel | Refusal, embedder: Embedder | None = None
) -> Route:
    """Choose the fastest exact route. Ranks take the slowest of theirs, since only one may have a streamer."""
    own = _own_route(runtime, call, model, embedder)
    name, reason = max(runtime.world.gather((own.name, own.reason)), key=lambda route: ROUTES.index(route[0]))
    return own if name == own.name else Route(name, reason, own.prepared if name == "lockstep" else None)


def announce(runtime: Runtime, route: Route) -> None:
    """Make a route that of this thread's last call, and log its reason once. Raise if the options rule it out."""
    options, (name, reason, prepared, prompts, hooked, _) = runtime.options, route
    if name in ("cache", "stock") and options.lossy:
        raise UnsupportedError(
            f"{options.lossy} cannot be honoured on route {name!r}, as {reason}. Or drop {options.lossy}"
        )
    if name == "stock" and options.strict:
        raise UnsupportedError(f"this call needs route 'stock', as {reason}. Or pass strict=False")
    taken = RouteTaken(name, reason, prepared.packed.backend) if prepared else RouteTaken(name, reason)
    if hooked is not None:
        taken = RouteTaken(name, reason, hooked.packed.backend, hooked.packed.fuse(hooked.recorded.autocast))
    runtime.last_call.taken = taken
    if prepared and prepared.fused:
        # Eviction follows the chunks of a prompt, and torch computes the features of an image.
        invariant = prepared.batch_key.is_invariant and not options.kv_budget and not (prompts and prompts.media)
        runtime.last_call.taken = taken._replace(fused=prepared.fused, invariant=invariant)
    if reason and runtime.announces and taken not in runtime.announced:
        runtime.announced.add(taken)
        level = logging.INFO if name == options.route else logging.WARNING
        logger.log(level, "hf_paged: taking route %r, as %s", name, reason)


def _why_stock(model: PreTrainedModel, config: GenerationConfig, arguments: dict[str, Any]) -> str | None:
    mode = config.get_generation_mode(arguments.get("assistant_model")).value
    if mode not in LOOPS:
        return f"the mode {mode} is not built into Transformers. Use greedy search, sampling or beams"
    if any(getattr(type(model), name) is not getattr(GenerationMixin, name) for name in ("generate", LOOPS[mode])):
        return f"the model has a decoding loop of its own. {NO_REMEDY}"
    prepare = vars(model).get("prepare_inputs_for_generation")
    if prepare is not None and getattr(prepare, "__func__", None) is not type(model).prepare_inputs_for_generation:
        return "prepare_inputs_for_generation has been replaced, as prompt tuning does. LoRA keeps the kernels"
    if model.config.is_encoder_decoder:
        return f"the model is an encoder-decoder. {NO_REMEDY}"
    if config.cache_implementation not in (None, "dynamic"):
        return f"cache_implementation={config.cache_implementation!r} was asked for. Pass 'dynamic' instead"
    for name in ("token_healing", "is_assistant", "use_mtp", "speculation_type"):
        if getattr(config, name, None):
            return f"{name} is set. {TURN_OFF}"
    return None


def _own_route(
    runtime: Runtime, call: GenerateCall, prepared: PreparedModel | Refusal, embedder: Embedder | None
) -> Route:
    if call.loop_arguments.get("synced_gpus"):
        return Route("stock", f"synced_gpus is on. {TURN_OFF}")
    if not call.owns_cache and not is_cache_of(call.cache, runtime.model):
        kind = type(call.cache).__name__
        return Route("stock", f"it is given a {kind} that is not its own PagedCache. Pass hf_paged.PagedCache(model)")
    hidden_states = call.config.output_hidden_states or None
    if isinstance(prepared, PreparedModel) and (why := why_hooked(runtime, call.cache, hidden_states)):
        prepared = NeedsStockShapes(why)
    reason = (
        prepared.reason
        if isinstance(prepared, Refusal)
        else _why_stock_assists(runtime, call, prepared) or _why_cache(runtime, call, prepared.packed)
    )
    if isinstance(prepared, NeedsStockShapes) and call.config.use_cache:
        route = _hooked_route(runtime, call, hidden_states, prepared.reason)
    elif isinstance(prepared, Refusal) or reason:
        route = Route("cache", reason)
    elif call.images or call.embeddings is not None:
        prompts = _embed(runtime, call, prepared, embedder or Embedder())
        if isinstance(prompts, Prompts):
            return Route("continuous", None, prepared, prompts)
        route = Route("cache", reason := prompts.reason)
    elif reason := _why_lockstep(runtime, call):
        wrapped = why_wrapped(runtime.model)
        route = Route("cache", wrapped) if wrapped else Route("lockstep", reason, prepared)
    else:
        return Route("continuous", None, prepared)
    # These two routes are Transformers' loop over a PagedCache, so that loop must want a dynamic cache.
    if not call.config.use_cache:
        return Route("stock", f"use_cache is off and {reason}")
    if call.owns_cache and not _has_layers(call.cache, compat.KV_LAYERS):
        if not _has_layers(call.cache, compat.STATE_LAYERS):
            return Route("stock", f"the model keeps no keys and values in a DynamicCache. {NO_REMEDY}")
        if route.name == "cache":  # which would gather nothing
            return Route("stock", route.reason)
    if call.owns_cache and route.name == "cache" and runtime.has_compiled_parts:
        return Route("stock", f"the model is compiled and {route.reason}")
    return route


def why_hooked(runtime: Runtime, cache: Cache | None, hidden_states: object) -> str | None:
    """Say why a call keeps stock's shapes, though the model would not ask for that."""
    if hidden_states or getattr(runtime.model.config, "output_hidden_states", False):
        return HIDDEN_STATES
    return facts_of(cache).hooked_for if isinstance(cache, PagedCache) else None


def _hooked_route(runtime: Runtime, call: GenerateCall, hidden_states: object, reason: str) -> Route:
    if call.images or call.embeddings is not None:
        return Route("cache", f"the prompt has images or embeddings, and {reason}")
    if call.loop == LOOPS["assisted_generation"]:
        return Route("cache", f"decoding is assisted, and {reason}")
    step = runtime.prepare_hooked(Depth.CALL, hidden_states, reason)
    why = (
        step.reason
        if isinstance(step, Refusal)
        else why_wrapped(runtime.model) or _why_cache(runtime, call, step.packed)
    )
    return Route("cache", why) if why or isinstance(step, Refusal) else Route("lockstep", reason, hooked=step)


def _has_layers(cache: Cache, kinds: tuple[str, ...]) -> bool:
    return type(cache) is DynamicCache and any(type(layer).__name__ in kinds for layer in cache.layers)


def _why_cache(runtime: Runtime, call: GenerateCall, packed: PackedModel) -> str | None:
    config, model = call.config, runtime.model
    if runtime.options.route == "lockstep" and packed.has_dropout:
        return (
            "route='lockstep' repeats stock's draws, and the kernels draw dropout in another order. Call model.eval()"
        )
    if call.embeddings is not None and (call.images or call.input_ids.shape[1] not in (0, call.prompt_shape[1])):
        return "inputs_embeds come with images, or with input_ids of another length. Pass one of them alone"
    if config.output_attentions or model.config.output_attentions:
        return f"output_attentions is set. {TURN_OFF}"
    if config.num_beams > 1 and compat.reorders_its_cache(model):
        return f"the model reorders its cache itself for beams. {NO_REMEDY}"
    if call.input_ids.ndim != 2 or call.input_ids.dtype not in (torch.int64, torch.int32) or not len(call.input_ids):
        return "the input is not a batch of token ids. Pass integers of shape [rows, tokens]"
    if isinstance(call.cache, PagedCache) and (reason := facts_of(call.cache).why_gathered):
        return reason
    mask = call.mask
    if mask.shape != call.prompt_shape:
        return None if not call.owns_cache else "attention_mask and input_ids differ in shape. Pass both whole"
    if not mask.any(dim=1).all():
        row = int(mask.any(dim=1).byte().argmin()) // call.repeats
        raise BadRowError(row, "is empty: give every row at least one token that is not masked, such as BOS")
    if not mask[:, -1].all():
        return "the batch is padded on the right. Load the tokenizer with padding_side='left'"
    arguments = call.model_arguments | {"labels": None}  # a `Trainer` gives those, and `generate` leaves them out
    arguments.pop("output_hidden_states", None)
    length = config.max_length + mask.shape[1] - call.input_ids.shape[1]
    if call.images or call.embeddings is not None:
        arguments = _as_for_text(call, packed)
    return why_not_packable(packed, arguments, mask, mask.shape[1], length)


def _why_stock_assists(runtime: Runtime, call: GenerateCall, prepared: PreparedModel) -> str | None:
    if call.loop != LOOPS["assisted_generation"]:
        return None
    count = call.config.prompt_lookup_num_tokens
    if count is not None and not (isinstance(count, Integral) and int(count) > 0):
        raise ValueError(f"prompt_lookup_num_tokens is {count!r}: give a whole number of 1 or more, or None")
    if reason := _why_lockstep(runtime, call):
        return f"decoding is assisted, and {reason}"
    for name in ("assistant_early_exit", "assistant_ensemble_weight"):
        if getattr(call.config, name, None) is not None:
            return f"{name} is set. {TURN_OFF}"
    if "assistant_tokenizer" in call.loop_arguments:
        return "the assistant_model has another tokenizer. Use one with the model's own, or prompt_lookup_num_tokens"
    if call.assistant_model is not None and prepared.takes_drafts:
        assistant = runtime.assistant(call.assistant_model)
        return (
            f"the assistant_model cannot draft on the kernels: {assistant.reason}"
            if isinstance(assistant, Refusal)
            else None
        )
    return None


def _as_for_text(call: GenerateCall, packed: PackedModel) -> dict[str, Any]:
    """A call's arguments, less those that the `Media` of its prompts will stand for."""
    arguments = call.model_arguments | {"inputs_embeds": None, "labels": None}
    for name in TOKEN_TYPES if call.images else ():
        if (types := arguments.get(name)) is not None and types.shape == call.mask.shape and not types[:, -1].any():
            del arguments[name]
    positions = arguments.get("position_ids")
    if call.images and positions is not None and positions.shape[:-2] == (packed.num_axes,):
        arguments["position_ids"] = padded_positions(call.mask)
    return arguments


def _embed(runtime: Runtime, call: GenerateCall, prepared: PreparedModel, embedder: Embedder) -> Prompts | Refusal:
    """Only route `continuous` takes images and embeddings on the kernels."""
    if reason := _why_lockstep(runtime, call):
        return Refusal(f"the prompt has images or embeddings, and {reason}")
    if call.config.return_dict_in_generate and call.config.use_cache:
        return Refusal(f"return_dict_in_generate asks for a cache that holds images or embeddings. {TURN_OFF}")
    arguments = {name: call.model_arguments.get(name) for name in ("inputs_embeds", "position_ids", *TOKEN_TYPES)}
    for name, tensor in (arguments | {"input_ids": call.host_ids}).items():
        if tensor is not None:
            has_axes = name == "position_ids" and tensor.ndim == 3
            arguments[name] = tensor[:, :: call.repeats] if has_axes else tensor[:: call.repeats]
    return embedder.embed(runtime.model, prepared, call.mask[:: call.repeats], arguments, call.images)


def _why_lockstep(runtime: Runtime, call: GenerateCall) -> str | None:
    config = call.config
    if runtime.options.route == "lockstep":
        return "route='lockstep' was asked for. Leave that out for continuous batching"
    if not call.owns_cache:
        return "it is given a cache. Leave it out: the prefix cache finds earlier turns by itself"
    if config.return_dict_in_generate and (config.output_scores or config.output_logits):
        return f"output_scores or output_logits asks for the whole batch at each step. {TURN_OFF}"
    if "streamer" in call.loop_arguments and len(call.input_ids) > 1:
        return "a streamer sees the whole batch. Stream one row at a time, from several threads"
    if config.low_memory and config.num_beams > 1:
        return f"low_memory is set. {TURN_OFF}"
    for name, value in vars(config).items():
        if name not in KNOWN_FIELDS and not name.startswith("_") and value is not None:
            return f"the generation config has the unknown field {name!r}. Set it to None if nothing reads it"
    return why_not_row_by_row(call.processors, call.criteria, config, call.host_ids)


def why_wrapped(model: PreTrainedModel) -> str | None:
    """A wrapper around our forward would act twice on a cache in place: on the model, and on its view."""
    forward = uncompiled(model.forward)
    if not is_paged_forward(forward) and is_foreign(forward):
        return "the model's forward was replaced after hf_paged.enable. Override it in a subclass instead"
    return None
