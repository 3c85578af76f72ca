"""Every private name of Transformers that we use, and where its supported versions differ.

No name has a default. `missing_internals` tries them all, and calls take route `stock` if one has gone. Differences
are found by looking, not by version number.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import (
    GenerationConfig,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    generation,
)
from transformers.cache_utils import DynamicSlidingWindowLayer
from transformers.utils import output_capturing

from hf_paged.kernels.draws import OwnGenerator
from hf_paged.kernels.fused import FLOATS, PLAIN_TENSORS

M = TypeVar("M", bound=nn.Module)

CACHE_NAMES = ("cache", "past_key_values")
_OUTPUT_FIELDS = [field.name for field in dataclasses.fields(generation.GenerateDecoderOnlyOutput)]
# The name of the cache among a forward's arguments and an output's fields.
CACHE = next((name for name in _OUTPUT_FIELDS if name in CACHE_NAMES), CACHE_NAMES[0])
LOOPS = {
    "greedy_search": "_sample",
    "sample": "_sample",
    "beam_search": "_beam_search",
    "beam_sample": "_beam_search",
    "assisted_generation": "_assisted_decoding",
}
MODEL_NAMES = (
    *dict.fromkeys(LOOPS.values()),
    *("_prepare_generation_config", "_extract_generation_mode_kwargs", "_get_top_k_continuations"),
    *("_supports_logits_to_keep", "_supports_default_dynamic_cache", "_tp_size", "_device_mesh"),
    *("_prepare_position_ids_for_generation", "_expand_inputs_for_generation"),
)
KV_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
STATE_LAYERS = (
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)
# What `PagedLayer` provides in place of a `DynamicLayer`'s own fields.
LAYER_FIELDS = {"keys", "values", "is_initialized", "sliding_window", "cumulative_length", "record_past"}
STATE_LENGTH = "cumulative_length_linear"  # which 5.17 lacks
# The fields of a recurrent layer that decoding leaves as they are, or that we bring up to date.
STATE_FIELDS = LAYER_FIELDS | {STATE_LENGTH, "number_of_states", "conv_kernel_size", "device", "dtype"}
STATE_CONTENT = {"conv_states", "recurrent_states", "has_previous_state", "keys", "values"}
STATE_CONTENT |= {"is_conv_states_initialized", "is_recurrent_states_initialized"}
WINDOW_TENSOR = "_sliding_window_tensor"
ROPE_LENGTH = "max_seq_len_cached"  # to which a dynamic RoPE has grown
HAS_CAPTURING_HOOKS = "_output_capturing_hooks_installed"
# On a GPU, the loop of Transformers 5.17 puts one in place of the other while it decodes. Only rounding differs.
SAME_SETTINGS = {"batched_mm": "grouped_mm"} if hasattr(GenerationMixin, "_optimize_model_for_decode") else {}
# To miss one of these after a renaming costs only another probe, a fusion or a cache hit.
BOOKKEEPING = {  # attributes that Transformers leaves on modules
    ROPE_LENGTH,  # which shows in the rotary embedding's buffers
    "rope_deltas",  # of the last call with images, for forwards that are given no positions
    "_is_hf_initialized",
    "_gradient_checkpointing_func",
    "_require_grads_hook",
    "_require_grads_hooks",
    HAS_CAPTURING_HOOKS,
}
QUANTIZER_STATE = {  # what bitsandbytes' products read, beside the weight. Its other fields change at every forward
    "QuantState": ("absmax", "code", "offset", "blocksize", "state2"),
    "MatmulLtState": ("threshold", "CB", "SCB"),
}
PASSIVE_HOOKS = {"output_capturing_hook", "make_inputs_require_grads"}  # they change no value
ADAPTER_NAMES_HOOK = "_adapter_names_pre_forward_hook"  # of PEFT
CONFIG_HASH = "_original_object_hash"  # which differs between processes


def shallow_copy(module: M) -> M:
    """Copy a module but share its dicts of parameters, buffers and hooks, so that the copy sees them replaced."""
    clone = object.__new__(type(module))
    vars(clone).update(vars(module), _modules=dict(module._modules), _compiled_call_impl=None)
    if isinstance(module, PreTrainedModel) and HAS_CAPTURING_HOOKS not in vars(module):
        vars(clone)[HAS_CAPTURING_HOOKS] = _InstalledOnDemand(module)
    return clone


class _InstalledOnDemand:
    """Transformers adds the hooks that collect hidden states at their first use, and notes that on the model. A copy
    shares the tables of hooks but not the note, so it has the original add them, or there would be two of each."""

    def __init__(self, original: PreTrainedModel) -> None:
        self.original = original

    def __bool__(self) -> bool:
        output_capturing.maybe_install_capturing_hooks(self.original)
        return True


def detach_capturing(clone: nn.Module) -> None:
    """For a copy that no longer shares its original's tables of hooks."""
    if isinstance(note := vars(clone).get(HAS_CAPTURING_HOOKS), _InstalledOnDemand):
        del vars(clone)[HAS_CAPTURING_HOOKS]
        if vars(note.original).get(HAS_CAPTURING_HOOKS) is True:
            vars(clone)[HAS_CAPTURING_HOOKS] = True


def is_made_dense(layer: Any) -> bool:
    """Whether compressed-tensors has unpacked a layer's weight where it runs, and quantizes nothing else."""
    scheme, table = vars(layer).get("quantization_scheme"), layer._parameters
    if type(layer) is not nn.Linear or scheme is None or scheme.input_activations or scheme.output_activations:
        return False
    weight, status = stored(table).get("weight"), getattr(vars(layer).get("quantization_status"), "value", None)
    is_resident = weight is not None and weight.device == torch.device(getattr(table, "onload_device", weight.device))
    return status == "decompressed" and is_resident


def is_quantized_linear(layer: nn.Module) -> bool:
    """torchao, quanto and bitsandbytes have their own kinds of weight, compressed-tensors a scheme, others integers."""
    if not isinstance(layer, nn.Linear):
        return isinstance(layer, torch.ao.nn.quantized.dynamic.Linear)
    weight = getattr(layer, "weight", None)
    if weight is None or type(weight).__module__.startswith("torch.distributed"):
        return False
    is_plain = type(weight) in PLAIN_TENSORS and weight.is_floating_point() and weight.itemsize > 1
    return not is_plain or hasattr(layer, "quantization_scheme")


def stored(table: Any) -> dict[str, Any]:
    """A module's parameters or buffers where they lie. compressed-tensors wraps those dicts, to move them on use."""
    return getattr(table, "offloaded_values", table)


def offloaded_tensors(module: nn.Module) -> Iterator[Tensor]:
    """Load, one at a time, the tensors that Accelerate's hook brings in for a forward of this module."""
    hook = vars(module).get("_hf_hook")
    for each in getattr(hook, "hooks", [hook]) if hook is not None else ():
        if getattr(each, "offload", False):
            own = (
                *module.named_parameters(recurse=each.place_submodules),
                *module.named_buffers(recurse=each.place_submodules),
            )
            yield from (each.weights_map[name] for name, tensor in own if tensor.is_meta)


def finish_loading(model: PreTrainedModel) -> None:
    """compressed-tensors unpacks a checkpoint at its first forward, in a hook that then removes itself."""
    if handle := vars(model).get("ct_decompress_hook"):
        model._forward_pre_hooks[handle.id](model, ())


def resolve_config(model: PreTrainedModel, config: GenerationConfig, fields: dict[str, Any]) -> GenerationConfig:
    return model._prepare_generation_config(config, **fields)[0]


def keep_loop_arguments(stand_in: PreTrainedModel, model: PreTrainedModel) -> None:
    """Transformers withholds the streamer and the tokenizer from a custom loop. This makes it hand them over."""
    stand_in._extract_generation_mode_kwargs = lambda _, *rest: model._extract_generation_mode_kwargs(None, *rest)


def pad_token(config: GenerationConfig) -> Tensor | None:
    return config._pad_token_tensor


def eos_tokens(config: GenerationConfig) -> Tensor | None:
    return config._eos_token_tensor


def attention_name(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def set_attention_name(config: PreTrainedConfig, name: str) -> None:
    """For this config alone: the setter would also switch those within it, which the model itself still uses."""
    config._attn_implementation_internal = name


def cache_argument(model: PreTrainedModel) -> str:
    """The name by which a forward takes the cache. On 5.17, models with no attention have one of their own."""
    return "cache_params" if "cache_params" in forward_parameters(model) and CACHE != "cache" else CACHE


def forward_parameters(model: PreTrainedModel) -> set[str]:
    return set(inspect.signature(type(model).forward).parameters)


def position_axes(model: PreTrainedModel, input_ids: Tensor) -> int:
    """How many axes the positions have that `generate` gives a model, or 0 if they are plain numbers."""
    positions = model._prepare_position_ids_for_generation(input_ids, {"attention_mask": torch.ones_like(input_ids)})
    return len(positions) if positions.ndim == 3 else 0


def deepstack_depth(model: PreTrainedModel) -> int:
    """How many of the first decoder layers get features of an image added to their output."""
    return len(getattr(getattr(model.config, "vision_config", None), "deepstack_visual_indexes", None) or ())


def withhold_from_generate(stand_in: PreTrainedModel, names: set[str], withheld: dict[str, Any]) -> None:
    """Take these arguments aside once the positions are made, before Transformers encodes and repeats them."""
    expand = stand_in._expand_inputs_for_generation

    def expand_the_others(**arguments: Any) -> Any:
        withheld.update({name: arguments.pop(name) for name in names & arguments.keys()})
        return expand(**arguments)

    stand_in._supports_mm_encoder_outputs, stand_in._expand_inputs_for_generation = lambda: False, expand_the_others


def is_wrapped_function(module: nn.Module) -> bool:
    """Transformers calls a function that a hub's kernel may replace as a module, which is no part of the model."""
    return type(module).__name__ == "Func" and type(module).__module__.startswith(("transformers.", "kernels."))


def adapter_layers(modules: list[nn.Module]) -> list[Any]:
    """PEFT's layers, and its wrappers of modules that an adapter replaces."""
    return [m for m in modules if type(m).__module__.startswith("peft.") and hasattr(m, "_disable_adapters")]


def detach_tables(clone: nn.Module) -> None:
    """Give a copy of a module hooks and parameter objects of its own, over the same memory."""
    state = vars(clone)
    state.update({name: table.copy() for name, table in state.items() if "_hooks" in name and isinstance(table, dict)})
    if type(table := state["_parameters"]) is dict and table:
        state["_parameters"] = {
            name: nn.Parameter(each.data, False) if type(each) is nn.Parameter else each for name, each in table.items()
        }


def lora_outputs(modules: list[nn.Module]) -> list[Tensor]:
    """The matrices of plain LoRA that start as zeros."""
    plain = (
        m
        for m in adapter_layers(modules)
        if type(m).__module__.startswith("peft.tuners.lora.") and not getattr(m, "lora_variant", True)
    )
    return [parameter for layer in plain for parameter in layer.lora_B.parameters()]


def activate_adapters(layer: Any, names: list[str]) -> None:
    """For a copy of one of those. PEFT's own setters would change the parameters that it shares too."""
    vars(layer).update(_active_adapter=names, _disable_adapters=not names)


def selects_logits(model: PreTrainedModel) -> bool:
    return bool(model._supports_logits_to_keep())


def uses_dynamic_cache(model: PreTrainedModel) -> bool:
    return bool(model._supports_default_dynamic_cache())


def reorders_its_cache(model: PreTrainedModel) -> bool:
    return hasattr(model, "_reorder_cache")


def sharding(model: PreTrainedModel) -> tuple[int, Any]:
    """The number of tensor-parallel ranks, and the device mesh if there is one."""
    return model._tp_size or 1, model._device_mesh


def other_sharding(model: PreTrainedModel) -> str | None:
    """A way of sharding under which a rank cannot choose its own forwards, or does not hold every layer."""
    config = getattr(model.config, "distributed_config", None)
    if sharding(model)[1] is not None:
        for size, name in (("fsdp_size", "FSDP"), ("dp_replicate_size", "FSDP"), ("pp_size", "pipeline parallelism")):
            if (getattr(config, size, None) or 1) > 1:
                return name
    return None


def has_pipeline_forward(kind: type, stock: type) -> bool:
    """Whether a pipeline class runs the model as `stock` does. If the name has gone, pipelines do not batch."""
    return hasattr(stock, "_forward") and kind._forward is stock._forward  # type: ignore[attr-defined]


def missing_names(model: PreTrainedModel) -> str | None:
    return next((name for name in MODEL_NAMES if not hasattr(type(model), name)), None)


def missing_internals(model: PreTrainedModel) -> str | None:
    """Name a private part of Transformers that we rely on, and that has gone or now works in another way."""
    if name := missing_names(model):
        return name
    if CACHE not in _OUTPUT_FIELDS:
        return "the cache's field in the output of generate"
    if unknown := set(vars(DynamicSlidingWindowLayer(2))) - LAYER_FIELDS - {WINDOW_TENSOR}:
        return f"DynamicLayer without the field {min(unknown)}"
    config = PreTrainedConfig(num_hidden_layers=1, vocab_size=2)
    set_attention_name(config, "eager")
    if getattr(config, "_attn_implementation", None) != "eager":
        return "_attn_implementation_internal"
    try:
        arguments = _prepare_dummy_call(config)
        pad_token(arguments["generation_config"]), eos_tokens(arguments["generation_config"])
        ranks_sampled_beams()
    except (AttributeError, TypeError, KeyError) as error:
        return getattr(error, "name", None) or f"a way of calling generate ({error})"
    return None if "streamer" in arguments else "_extract_generation_mode_kwargs"


def _prepare_dummy_call(config: PreTrainedConfig) -> dict[str, Any]:
    """What Transformers hands to a custom loop, for a call with a streamer."""
    model, ids = _Dummy(config), torch.ones(1, 1, dtype=torch.long, device="cpu")
    model.generation_config = GenerationConfig(max_new_tokens=1, pad_token_id=0, eos_token_id=0, use_cache=False)
    extract = functools.partial(GenerationMixin._extract_generation_mode_kwargs, model)
    keep_loop_arguments(model, SimpleNamespace(_extract_generation_mode_kwargs=extract))
    loop: Callable[..., Any] = lambda *_, **arguments: arguments  # noqa: E731
    return model.generate(ids, attention_mask=ids, streamer=SimpleNamespace(put=id, end=bool), custom_generate=loop)


class _Dummy(PreTrainedModel, GenerationMixin):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.weight = nn.Parameter(torch.zeros(1, device="cpu"))

    def forward(self, input_ids: Any = None, attention_mask: Any = None) -> None:
        raise NotImplementedError


@functools.cache
def ranks_sampled_beams() -> bool:
    """Whether beam sampling orders its candidates by score, rather than as they were drawn."""
    step = GenerationMixin._get_top_k_continuations
    size = 64
    arguments: dict[str, Any] = {
        "accumulated_log_probs": torch.linspace(-1, 0, size, device="cpu")[None],
        "running_sequences": torch.zeros(1, 1, 1, dtype=torch.long, device="cpu"),
        "running_beam_indices": torch.zeros(1, 1, 1, dtype=torch.int32, device="cpu"),
        **{"cur_len": 0, "decoder_prompt_len": 0, "do_sample": True, "beams_to_keep": size},
        **{"num_beams": 1, "batch_size": 1, "vocab_size": size},
    }
    known = inspect.signature(step).parameters
    with OwnGenerator(), torch.device("cpu"):
        scores = step(GenerationMixin(), **{name: value for name, value in arguments.items() if name in known})[0]
    return bool((scores.diff() <= 0).all())


@functools.cache
def penalises_every_sample() -> bool:
    """Whether `encoder_repetition_penalty` follows a prompt to its samples and beams, or goes by row number alone."""
    ids = torch.zeros(1, 1, dtype=torch.long, device="cpu")
    scores = generation.EncoderRepetitionPenaltyLogitsProcessor(2.0, ids)(ids, torch.ones(2, 1, device="cpu"))
    return bool(scores[0] == scores[1])


@functools.cache
def bias_matches_whole_row() -> bool:
    """Whether a biased sequence counts when all but its last token are the whole row."""
    ids = torch.ones(1, 1, dtype=torch.long, device="cpu")
    return bool(generation.SequenceBiasLogitsProcessor({(1, 0): 1.0})(ids, torch.zeros(1, 2, device="cpu")).any())


def configs_that_switch_experts(model: PreTrainedModel, view: nn.Module) -> list[Any]:
    """Transformers 5.17 decodes on a GPU with `batched_mm` in place of `grouped_mm`, which may sync at each layer."""
    if not hasattr(model, "_optimize_model_for_decode") or model.device.type == "cpu":
        return []
    configs = {id(config): config for module in view.modules() if (config := vars(module).get("config")) is not None}
    for module in model.modules():  # a view shares some of these, whose configs are the user's
        configs.pop(id(vars(module).get("config")), None)
    return [config for config in configs.values() if getattr(config, "_experts_implementation", None) == "grouped_mm"]


def switch_experts(configs: list[Any], is_small_step: bool) -> None:
    for config in configs:
        config._experts_implementation_internal = "batched_mm" if is_small_step else "grouped_mm"


def is_standard_experts(module: Any) -> bool:
    """Whether a module holds its experts as Transformers' interface says, and runs one of that's own forms."""
    if not (hasattr(module, "_apply_gate") and {"has_gate", "has_bias", "is_transposed"} <= vars(module).keys()):
        return False
    is_own = getattr(module.config, "_experts_implementation", "") in ("auto", "eager", "batched_mm", "grouped_mm")
    is_float = all(weight.dtype in FLOATS for weight in module.parameters())
    return is_own and is_float and "forward" not in vars(module)


def apply_gate(experts: Any, hidden: Tensor) -> Tensor:
    return experts._apply_gate(hidden) if experts.has_gate else experts.act_fn(hidden)


def apply_post_expert_norm(experts: Any, outputs: Tensor, choices: Tensor) -> Tensor:
    if not getattr(experts, "has_post_expert_norm", False):  # which Transformers 5.17 lacks
        return outputs
    return experts._apply_post_expert_norm(outputs.flatten(0, 1), choices.flatten()).view_as(outputs)


def response_template(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> Any:
    """The tokenizer's own, or the one that `transformers serve` has for this kind of model, or None."""
    try:
        from transformers.cli.serving.utils import get_response_template
    except ImportError:
        return getattr(tokenizer, "response_template", None)
    return get_response_template(tokenizer, SimpleNamespace(config=config, model_type=config.model_type))


def response_parser(tokenizer: Any, template: dict[str, Any], prefix: list[int], tools: list[Any]) -> tuple[Any, bool]:
    """Also return whether it takes token ids. Earlier ones take text, and so a spelled control token for a real one."""
    if tokenizer.is_fast and "token_ids" in inspect.signature(tokenizer.get_response_parser).parameters:
        return tokenizer.get_response_parser(template, prefix=prefix, tools=tools, token_ids=True), True
    return tokenizer.get_response_parser(template, prefix=tokenizer.decode(prefix), tools=tools), False
