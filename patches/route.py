"""Chooses a route: the fastest on which a `generate` call, or a forward over a cache, is exact."""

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

from hf_paged.errors import NO_REMEDY, BadRowError, Refusal, UnsupportedError
from hf_paged.patches import compat
from hf_paged.patches.cache.access import CacheFacts, facts_of, is_cache_of
from hf_paged.patches.cache.paged_cache import PagedCache
from hf_paged.patches.compat import LOOPS
from hf_paged.patches.generate.call import GenerateCall
from hf_paged.patches.generate.media import TOKEN_TYPES, Embedder, Prompts
from hf_paged.patches.generate.processors import why_not_row_by_row
from hf_paged.patches.guard.structure import Depth
from hf_paged.patches.model.foreign import is_foreign, is_paged_forward
from hf_paged.patches.model.packed import PackedModel
from hf_paged.patches.model.padding import padded_positions, token_mask
from hf_paged.patches.model.view import uncompiled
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
PACKABLE = {
    "input_ids",
    "attention_mask",
    "position_ids",
    "use_cache",
    "logits_to_keep",
    "return_dict",
    "cache_position",
    "tokenizer",  # which Transformers' loop hands on to a model that ignores it
}


class Route(NamedTuple):
    name: str
    reason: str | None = None  # why it is not a faster one
    prepared: PreparedModel | None = None  # on the routes that use the kernels
    prompts: Prompts | None = None  # on route `continuous`, if the call has images or embeddings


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


def choose_forward_route(cache: PagedCache, arguments: dict[str, Any], num_positional: int) -> Route:
    """Choose and announce how a forward reads a cache: in place, as on `lockstep`, or gathered, as on `cache`."""
    facts = facts_of(cache)
    model = _prepare_forward(facts, arguments, num_positional)
    route = Route("cache", model.reason) if isinstance(model, Refusal) else Route("lockstep", None, model)
    if route.prepared is None or facts.in_generate is None:  # or else `generate` has announced it, with its reason
        announce(facts.runtime, route)
    elif not route.prepared.batch_key.is_invariant:  # a callback may have changed the model since
        facts.runtime.last_call.taken = facts.runtime.last_call.taken._replace(invariant=False)
    return route


def announce(runtime: Runtime, route: Route) -> None:
    """Make a route that of this thread's last call, and log its reason once. Raise if the options rule it out."""
    options, (name, reason, prepared, prompts) = runtime.options, route
    if name in ("cache", "stock") and options.kv_budget:
        raise UnsupportedError(f"kv_budget cannot be honoured on route {name!r}, as {reason}. Or drop it")
    if name == "stock" and options.strict:
        raise UnsupportedError(f"this call needs route 'stock', as {reason}. Or pass strict=False")
    taken = RouteTaken(name, reason, prepared.packed.backend) if prepared else RouteTaken(name, reason)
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
    reason = prepared.reason if isinstance(prepared, Refusal) else _why_cache(runtime, call, prepared)
    if isinstance(prepared, Refusal) or reason:
        route = Route("cache", reason)
    elif call.images or call.embeddings is not None:
        prompts = _embed(runtime, call, prepared, embedder or Embedder())
        if isinstance(prompts, Prompts):
            return Route("continuous", None, prepared, prompts)
        route = Route("cache", reason := prompts.reason)
    elif reason := _why_lockstep(runtime, call):
        wrapped = _why_wrapped(runtime.model)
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


def _has_layers(cache: Cache, kinds: tuple[str, ...]) -> bool:
    return type(cache) is DynamicCache and any(type(layer).__name__ in kinds for layer in cache.layers)


def _why_cache(runtime: Runtime, call: GenerateCall, prepared: PreparedModel) -> str | None:
    config, model = call.config, runtime.model
    if call.loop == LOOPS["assisted_generation"] and (reason := _why_stock_assists(runtime, call, prepared)):
        return reason
    if runtime.options.route == "lockstep" and prepared.packed.has_dropout:
        return (
            "route='lockstep' repeats stock's draws, and the kernels draw dropout in another order. Call model.eval()"
        )
    if call.embeddings is not None and (call.images or call.input_ids.shape[1] not in (0, call.prompt_shape[1])):
        return "inputs_embeds come with images, or with input_ids of another length. Pass one of them alone"
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name) or getattr(model.config, name, False):
            return f"{name} is set. {TURN_OFF}"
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
    length = config.max_length + mask.shape[1] - call.input_ids.shape[1]
    if call.images or call.embeddings is not None:
        arguments = _as_for_text(call, prepared.packed)
    return _why_not_packable(prepared.packed, arguments, mask, mask.shape[1], length)


def _why_stock_assists(runtime: Runtime, call: GenerateCall, prepared: PreparedModel) -> str | None:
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


def _prepare_forward(cache: CacheFacts, arguments: dict[str, Any], num_positional: int) -> PreparedModel | Refusal:
    if reason := cache.why_gathered or _why_forward_gathers(cache, arguments, num_positional):
        return Refusal(reason)
    model = cache.runtime.prepare(Depth.STEP if cache.in_generate or cache.engine else Depth.CALL)
    if isinstance(model, Refusal):
        return model
    if cache.engine not in (None, model.engine):
        return Refusal("the model has moved since the cache was filled. Start a new cache")
    count, new = arguments["input_ids"].shape
    mask = token_mask(arguments.get("attention_mask"), count, cache.mask.shape[1] + new)
    reason = _why_not_packable(model.packed, arguments, mask, new, mask.shape[1])
    return Refusal(reason) if reason else model


def _why_forward_gathers(cache: CacheFacts, arguments: dict[str, Any], num_positional: int) -> str | None:
    runtime, input_ids, given = cache.runtime, arguments.get("input_ids"), arguments.get("attention_mask")
    if num_positional > 1:
        return "it is given several arguments by position. Pass them by name"
    if reason := _why_wrapped(runtime.model):
        return reason
    if runtime.options.route == "cache":
        return ASKED_FOR_CACHE
    if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in runtime.model.parameters()):
        return "gradients are on. Run it under torch.no_grad()"
    if input_ids is None or input_ids.ndim != 2 or not input_ids.numel() or input_ids.is_floating_point():
        return "the input is not a batch of token ids. Pass input_ids of shape [rows, tokens]"
    if getattr(runtime.model.config, "output_hidden_states", False) or runtime.model.config.output_attentions:
        return "the model's config asks for attentions or hidden states. Turn that off if you do not need it"
    past, (count, new) = cache.mask, input_ids.shape
    if past.numel() and len(past) != count:
        raise ValueError(f"this cache holds {len(past)} rows, but was given {count}: use a new cache")
    if given is not None and (not isinstance(given, torch.Tensor) or given.shape != (count, past.shape[1] + new)):
        return "attention_mask does not cover the cache and the input. Pass one with a column for each of their tokens"
    mask = token_mask(given, count, past.shape[1] + new)
    if (past.numel() and not torch.equal(mask[:, :-new], past)) or not mask[:, -1].any():
        return "attention_mask has changed for tokens in the cache, or ends in padding. Pad on the left only"
    return None


def _why_wrapped(model: PreTrainedModel) -> str | None:
    """A wrapper around our forward would act twice on a cache in place: on the model, and on its view."""
    forward = uncompiled(model.forward)
    if not is_paged_forward(forward) and is_foreign(forward):
        return "the model's forward was replaced after hf_paged.enable. Override it in a subclass instead"
    return None


def _why_not_packable(
    packed: PackedModel, arguments: dict[str, Any], mask: Tensor, new: int, length: int
) -> str | None:
    """Judge the `arguments` of a forward on the last `new` columns of `mask`, which may grow to `length` columns."""
    for name, value in arguments.items():
        if name not in PACKABLE and not _is_absent(name, value):
            return _describe_argument(name)
    for limit, reason in packed.limits.items():
        if length > limit:
            return f"the batch may grow past {limit} tokens, where {reason}. Lower max_new_tokens to stay under that"
    given, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if given is not None and not ((given == 0) | (given == 1)).all():
        return "attention_mask holds values other than 0 and 1. Pass the mask that the tokenizer gives"
    if not isinstance(arguments.get("logits_to_keep", 0), int):
        return "logits_to_keep is a tensor. Pass a number"
    if positions is not None and positions.ndim == 3 and packed.num_axes:
        if len(positions) not in (1, packed.num_axes) or (positions != positions[:1]).any():
            return "position_ids differ between their axes, as they do after an image. Leave out the cache"
        positions = positions[0]
    if positions is None:
        if not packed.counts_from_zero:
            return "the model numbers its tokens in a way of its own. Pass position_ids, as generate does"
        if packed.takes_positions and not mask.all():
            return "a padded batch comes without position_ids. Pass attention_mask.cumsum(1) - 1 as those"
    elif positions.shape not in ((len(mask), new), (1, new)):
        return "position_ids are not one number for each token. Leave them to generate"
    elif ((positions.cpu() != padded_positions(mask)[:, -new:]) & mask[:, -new:]).any():
        return "position_ids are not the count of each row's tokens. Leave them to generate"
    if packed.counts_padding and not mask.all():
        return "padding reaches this model's recurrent state, and so changes its answers. Use hf_paged.TextGenerator"
    if (packed.widest_window or packed.has_mixers) and (mask[:, :-1] & ~mask[:, 1:]).any():
        counter = "a recurrent state" if packed.has_mixers else "a sliding window"
        return f"the attention mask has holes, which count towards {counter}. Pad on the left only"
    return None


def _describe_argument(name: str) -> str:
    """Transformers has by now turned a user's images or audio into arguments with names of its own."""
    if name.startswith(("mm_", "pixel_", "image_", "video_", "audio_", "input_features")):
        return "the prompt has video, audio, or images that are not pixel_values. Give other rows their own call"
    if name in ("output_attentions", "output_hidden_states"):
        return f"{name} is set. {TURN_OFF}"
    return f"the model is given {name}. Leave that out if you do not need it"


def _is_absent(name: str, value: Any) -> bool:
    """A vision-language model gets these two for plain text as well."""
    if name == "mm_encoder_outputs" and isinstance(value, dict):
        return all(output is None for output in value.values())
    if name == "mm_token_type_ids" and isinstance(value, Tensor):
        return not value.any()
    return value is None or value is False
