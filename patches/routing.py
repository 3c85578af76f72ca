"""Chooses the fastest route on which a `generate` call is exact."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin

from hf_paged.patches import compat
from hf_paged.patches.cache import PagedCache
from hf_paged.patches.compat import LOOPS
from hf_paged.patches.foreign import is_foreign, is_foreign_class
from hf_paged.patches.forward import why_wrapped
from hf_paged.patches.inputs import token_mask, why_not_packable
from hf_paged.patches.processors import why_not_row_by_row
from hf_paged.patches.runtime import Runtime, Snapshot
from hf_paged.patches.survey import NO_REMEDY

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
        bos_token_id eos_token_id""",
    "read in this file": """
        use_cache cache_implementation token_healing is_assistant use_mtp speculation_type low_memory output_scores
        output_logits output_attentions output_hidden_states""",
    "selects or tunes a mode that Transformers' own loop runs": """
        num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold prompt_lookup_num_tokens
        max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind assistant_ensemble_weight
        penalty_alpha dola_layers diversity_penalty num_beam_groups constraints force_words_ids""",
    "cannot change the result of a decoder on a dynamic cache": """
        cache_config max_cache_len compile_config disable_compile continuous_batching_config prefill_chunk_size
        decoder_start_token_id transformers_version""",
}
KNOWN_FIELDS = {name for names in FIELDS.values() for name in names.split()}
TURN_OFF = "Turn it off if you do not need it"
LOOP_ARGUMENTS = {"streamer", "tokenizer", "assistant_model", "assistant_tokenizer", "synced_gpus", "inputs_tensor"}


@dataclass(frozen=True)
class Prepared:
    """A call as Transformers hands it to a decoding loop. Rows are already repeated for beams and samples."""

    input_ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    loop: str
    loop_arguments: dict[str, Any]
    model_arguments: dict[str, Any]  # without the cache
    cache: Any
    owns_cache: bool  # False if the user gave it

    @cached_property
    def host_ids(self) -> Tensor:
        return self.input_ids.cpu()

    @cached_property
    def mask(self) -> Tensor:
        return token_mask(self.model_arguments.get("attention_mask"), *self.input_ids.shape)

    @property
    def has_foreign_streamer(self) -> bool:
        streamer = self.loop_arguments.get("streamer")
        return streamer is not None and (is_foreign_class(type(streamer)) or is_foreign(streamer.put))

    @property
    def repeats(self) -> int:
        return int(max(self.config.num_beams, self.config.num_return_sequences))


class Route(NamedTuple):
    name: str
    reason: str | None = None
    snapshot: Snapshot | None = None


def why_stock(model: Any, config: Any, arguments: dict[str, Any]) -> str | None:
    """What can be told before Transformers prepares the call."""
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


def choose_route(runtime: Runtime, call: Prepared, snapshot: Snapshot | str) -> Route:
    if call.loop_arguments.get("synced_gpus"):
        return Route("stock", f"synced_gpus is on. {TURN_OFF}")
    if not call.owns_cache and not (isinstance(call.cache, PagedCache) and call.cache._runtime.model is runtime.model):
        kind = type(call.cache).__name__
        return Route("stock", f"it is given a {kind} that is not its own PagedCache. Pass hf_paged.PagedCache(model)")
    reason = snapshot if isinstance(snapshot, str) else _why_cache(runtime, call, snapshot)
    if isinstance(snapshot, str) or reason:
        route = Route("cache", reason)
    elif reason := _why_lockstep(runtime, call):
        wrapped = why_wrapped(runtime.model)
        route = Route("cache", wrapped) if wrapped else Route("lockstep", reason, snapshot)
    else:
        return Route("continuous", None, snapshot)
    # These two routes are Transformers' loop over a PagedCache, so that loop must want a dynamic cache.
    if not call.config.use_cache:
        return Route("stock", f"use_cache is off and {reason}")
    if call.owns_cache and not _is_replaceable(call.cache):
        return Route("stock", f"the model keeps no keys and values in a DynamicCache. {NO_REMEDY}")
    if call.owns_cache and route.name == "cache" and runtime.has_compiled_parts:
        return Route("stock", f"the model is compiled and {route.reason}")
    return route


def slowest_route(runtime: Runtime, own: Route) -> Route:
    """Of those that the ranks have chosen. They differ if, say, only one of them has a streamer."""
    order = ["continuous", "lockstep", "cache", "stock"]
    name, reason = max(runtime.world.gather((own.name, own.reason)), key=lambda route: order.index(route[0]))
    return own if name == own.name else Route(name, reason, own.snapshot if name == "lockstep" else None)


def _is_replaceable(cache: Any) -> bool:
    plain = ("DynamicLayer", "DynamicSlidingWindowLayer")
    return type(cache) is DynamicCache and any(type(layer).__name__ in plain for layer in cache.layers)


def _why_cache(runtime: Runtime, call: Prepared, snapshot: Snapshot) -> str | None:
    config, model = call.config, runtime.model
    if call.loop == LOOPS["assisted_generation"]:
        return "decoding is assisted. Leave out assistant_model and prompt_lookup_num_tokens"
    if call.model_arguments.get("inputs_embeds") is not None:
        return "the model is given inputs_embeds. Pass input_ids where you can"
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name) or getattr(model.config, name, False):
            return f"{name} is set. {TURN_OFF}"
    if config.num_beams > 1 and compat.reorders_its_cache(model):
        return f"the model reorders its cache itself for beams. {NO_REMEDY}"
    if call.input_ids.ndim != 2 or call.input_ids.dtype not in (torch.int64, torch.int32) or not len(call.input_ids):
        return "the input is not a batch of token ids. Pass integers of shape [rows, tokens]"
    if not call.owns_cache and (reason := call.cache._why_gathered()):
        return reason
    mask = call.mask
    if mask.shape != call.input_ids.shape:
        return None if not call.owns_cache else "attention_mask and input_ids differ in shape. Pass both whole"
    if not mask.any(dim=1).all():
        row = int(mask.any(dim=1).byte().argmin()) // call.repeats
        raise ValueError(f"row {row} is empty: give every row at least one token that is not masked, such as BOS")
    if not mask[:, -1].all():
        return "the batch is padded on the right. Load the tokenizer with padding_side='left'"
    return why_not_packable(snapshot.packed, call.model_arguments, mask, mask.shape[1], config.max_length)


def _why_lockstep(runtime: Runtime, call: Prepared) -> str | None:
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
