"""Shrinks every causal LM and image-text-to-text type to tiny random weights, and compares its logits with stock's.

To rewrite the support table: python -m tests.sweep docs/internals/models.md
"""

import copy
import logging
import math
import sys
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

import hf_paged
from hf_paged.kernels.interface import LayerSpec
from hf_paged.patches.compat import CACHE
from hf_paged.patches.runtime import require_runtime
from tests.support.models import VOCAB, batch, count_fallbacks, padded, prompts, with_logits
from tests.support.vision import FIRST_SPECIAL, image_batch

MAX_PARAMETERS = 30_000_000
WELL_FUSED = 0.9
SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    64: "hidden_size n_embd d_model embed_dim word_embed_proj_dim embedding_size emb_dim input_embedding_size "
    "output_embedding_size attention_hidden_size lru_width out_hidden_size projector_hidden_size "
    "vision_hidden_size text_hidden_size projector_input_dim projector_output_dim vision_output_dim projection_dim",
    48: "intermediate_size ffn_dim n_inner d_ff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff "
    "intermediate_size_mlp dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank image_size",
    16: "head_dim v_head_dim kv_channels global_head_dim swa_head_dim hidden_size_per_layer_input linear_key_head_dim "
    "linear_value_head_dim mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size index_head_dim "
    "linear_head_dim num_position_embeddings num_patches",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim laurel_rank patch_size mamba_dt_rank",
    6: "sliding_window window_size attention_window_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers zero_expert_num depth "
    "linear_num_heads mm_tokens_per_image",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts num_experts_per_token",
    1: "n_shared_experts n_group num_expert_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
SHRUNK = {name: size for size, names in SIZES.items() for name in names.split()}
NEEDED = (
    "pad_token_id",
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
)
DERIVED = ("layer_types", "mlp_layer_types", "no_rope_layers", "moe_layers", "qk_head_dim", "per_layer_config")
IMAGE_SETTINGS = {
    "deepstack_visual_indexes": [1, 2],
    "fullatt_block_indexes": [1, 3],
    "image_grid_pinpoints": [[32, 32]],
}
SPECIAL = {
    **{
        f"{name}_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
        for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "glm4v", "glm_ocr", "paddleocr_vl")
    },
    "glm4v_moe_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "llama4_vision_model": {"intermediate_size": 256},
    "qwen2_5_vl_vision": {"window_size": 32},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1, 3], "mamba_n_heads": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "mamba_n_heads": 8, "mamba_d_head": 16},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "bailing_hybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32, "num_key_value_heads": 4},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "num_key_value_heads": 4},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
}


class Result(NamedTuple):
    route: str  # or "skipped"
    backend: str | None = None
    reason: str | None = None
    error: float = 0.0  # the largest difference in logits, over their standard deviation
    same_tokens: bool = True
    fused: float = 0.0
    text_only: bool = False
    invariant: bool = False
    kv_ratio: float = 0.0  # the bytes of a token in the pool, over those in stock's cache

    @property
    def right(self):
        return self.same_tokens and self.error < 2e-3 and self.kv_ratio <= 1.05


def shrunk_settings(config, rederive):
    """With `rederive`, per-layer lists are left for the config to fill in; without, they are cut down."""
    settings, depth = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = shrunk_settings(value, rederive) | SPECIAL.get(value.model_type, {})
            settings[name] |= {"model_type": value.model_type}
        elif name in IMAGE_SETTINGS and value is not None:
            settings[name] = IMAGE_SETTINGS[name]
        elif name in ("image_size", "patch_size") and isinstance(value, list | tuple):
            settings[name] = [SHRUNK[name]] * 2
        elif name.endswith(("_token_id", "_token_index")) and name.startswith(("image", "video", "vision", "audio")):
            settings[name] = FIRST_SPECIAL + sum(key.endswith(("_token_id", "_token_index")) for key in settings)
        elif name in SHRUNK and (isinstance(value, int) or (value is None and name in NEEDED)):
            settings[name] = SHRUNK[name]
        elif name in ("initializer_range", "init_std"):
            settings[name] = 0.2
        elif name in ("eos_token_id", "is_decoder"):
            settings[name] = 2 if name == "eos_token_id" else True
        elif isinstance(value, list) and len(value) == depth and not (rederive and name in DERIVED):
            settings[name] = [SHRUNK[name]] * 4 if name in SHRUNK else varied(value)
    if "kv_lora_rank" in settings:
        settings |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in settings else {})
    return settings


def varied(values):
    """Four entries of a per-layer list, with each kind among them."""
    kinds = [value for index, value in enumerate(values) if value not in values[:index]]
    return (kinds * 4)[:4]


def shrink(model_type, images=False, text_only=False, device="cpu"):
    """A tiny model on which stock `generate` works, with its output."""
    failure, auto = None, AutoModelForImageTextToText if images else AutoModelForCausalLM
    for rederive in (False, True):
        try:
            default = AutoConfig.for_model(model_type)
            settings = shrunk_settings(default, rederive) | SPECIAL.get(model_type, {})
            config = AutoConfig.for_model(model_type, **settings)
            with torch.device("meta"):
                if auto.from_config(copy.deepcopy(config)).num_parameters() > MAX_PARAMETERS:
                    raise ValueError("it stays too large")
            torch.manual_seed(0)
            softcap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
            model = auto.from_config(config, attn_implementation="eager" if softcap else None)
            model = model.float().eval()
            for weight in model.parameters():
                if weight.ndim > 1 and not weight.any():  # such as a router, whose every choice would be a tie
                    weight.data.normal_(0, 0.2)
            output = model.to(device).generate(
                **call(images and not text_only and model, device), return_dict_in_generate=True, output_logits=True
            )
            if not all(logits.isfinite().all() and logits.std() > 0 for logits in output.logits):
                raise ValueError("its random weights give no usable logits")
            return model, output
        except Exception as error:
            failure = error
    raise LookupError(f"{type(failure).__name__}: {failure}")


def call(with_images_for=None, device="cpu"):
    """Uneven rows that cross several blocks and any window."""
    rows = (5, [0], 4), (0, [], 3), (5, [1, 0], 2), (5, [0], 7)
    inputs = image_batch(with_images_for, *rows) if with_images_for else batch(15, 3, 9)
    inputs = {name: value.to(device) for name, value in inputs.items()}
    return inputs | {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0, "eos_token_id": VOCAB + 1}


def examine(model_type, images=False, text_only=False, device="cpu"):
    """With `images`, it is the image-text-to-text class. If no layout of an image fits that, it gets text."""
    try:
        model, expected = shrink(model_type, images, text_only, device)
    except LookupError as error:
        if images and not text_only:
            return examine(model_type, True, True, device)
        return Result("skipped", reason=str(error))
    images &= not text_only
    arguments = call(images and model, device)
    hf_paged.enable(model, block_size=4, max_batch_tokens=11)
    tokens, continuous = with_logits(model, **arguments)
    stats = hf_paged.stats(model)
    hf_paged.release(model)
    if stats.invariant:
        _, alone = with_logits(model, **arguments | padded(prompts(15, 3, 9)[2:]))
        assert torch.equal(torch.stack(alone)[:, 0], torch.stack(continuous)[:, 2]), "a row has other bits alone"
        hf_paged.release(model)
    logits = model.generate(**arguments, return_dict_in_generate=True, output_logits=True).logits
    if not images and "comes without position_ids" not in (hf_paged.stats(model).reason or ""):
        assert hf_paged.stats(model).backend == stats.backend
        assert hf_paged.stats(model).route == stats.route.replace("continuous", "lockstep")
    assert stats.route != "continuous" or (count_fallbacks(model) == 0 and continuous)
    pairs = [*zip(logits, expected.logits, strict=True), *zip(continuous, expected.logits, strict=bool(continuous))]
    error = max(float((a - b).abs().max() / b.std()) for a, b in pairs)
    is_same = torch.equal(tokens, expected.sequences)
    ratio = kv_ratio(model, expected[CACHE]) if stats.route == "continuous" else 0.0
    return Result(
        stats.route, stats.backend, stats.reason, error, is_same, stats.fused, text_only, stats.invariant, ratio
    )


def kv_ratio(model, cache):
    layers = [layer for layer in require_runtime(model)._engine.runner.layers if isinstance(layer.spec, LayerSpec)]
    ours = sum(math.prod(shape) * dtype.itemsize for layer in layers for shape, dtype in layer.layout(1))
    states = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    return ours and ours / sum(each[0, :, 0].nbytes for each in states if each is not None and each.numel())


def _label(name, result):
    is_partly_fused = result.route == "continuous" and result.fused < 0.995
    return f"`{name}`" + "†" * result.text_only + f" ({result.fused:.0%})" * is_partly_fused


def _paragraph(text):
    return [textwrap.fill(text, 120, break_on_hyphens=False), ""]


def _sections(results):
    routes = defaultdict(lambda: defaultdict(list))
    for name, result in results.items():
        reason = (result.reason or "").removeprefix("this model is not on the paged kernels: ").partition(". ")[0]
        for start in (
            "a forward on packed tokens fails",
            "its packed logits differ",
            "some layers keep a state of their own kind",
        ):
            reason = start if reason.startswith(start) else reason
        routes[result.route]["" if result.route == "skipped" else reason].append(_label(name, result))
    titles = {"continuous": "On the paged kernels", "cache": "Route `cache`", "stock": "Route `stock`"}
    for route, title in (titles | {"skipped": "Not examined"}).items():
        yield from [f"### {title} ({sum(map(len, routes[route].values()))})", ""]
        if route in ("continuous", "skipped"):
            yield from _paragraph(", ".join(routes[route][""]))
        else:
            rows = [f"| {reason} | {', '.join(names)} |" for reason, names in sorted(routes[route].items())]
            yield from ["| Why | Types |", "|---|---|", *rows, ""]


def render(causal, with_images):
    everything = [*causal.values(), *with_images.values()]
    on_kernels = [result for result in with_images.values() if result.route == "continuous"]
    summary = (
        f"`python -m tests.sweep docs/internals/models.md` writes this page. It shrinks each type of Transformers "
        f"{transformers.__version__} to tiny, large-valued random fp32 weights, generates from a padded batch with "
        f"blocks of 4 and chunked prefill, and compares tokens and logits with stock's. Of {len(causal)} causal LM "
        f"types, **{sum(r.route == 'continuous' for r in causal.values())} run on the tuned CPU backend, and "
        f"{sum(r.fused >= WELL_FUSED for r in causal.values())} have at least {WELL_FUSED:.0%} of their weights read "
        f"by fused kernels**. {sum(r.invariant for r in causal.values())} give a row "
        f"the same bits in any batch. "
        f"Of {len(with_images)} image-text-to-text types, "
        f"**{sum(not r.text_only for r in on_kernels)} run there with images**. In all, "
        f"**{sum(not r.right for r in everything)} are wrong**; the largest difference is "
        f"{max(r.error for r in everything):.0e} of the logits' standard deviation. A token takes at most "
        f"{max(r.kv_ratio for r in everything):.2f} times the KV that it does in stock. "
        "hf_paged does not read this list: "
        "it [probes](probe.md) the model that you give it. `hf-paged check MODEL` shows the result."
    )
    legend = (
        "The share of the weights that is fused stands beside a type if it is below 100%. A type is not examined if "
        "shrinking it gave no model on which stock `generate` works. † marks one that was tried on text alone, as "
        "none of the sweep's layouts of an image fits it."
    )
    lines = ["# Supported models", "", *_paragraph(summary), *_paragraph(legend)]
    lines += ["## Causal language models", "", *_sections(causal), "## Image-text-to-text", "", *_sections(with_images)]
    return "\n".join(lines)


def examine_all(model_types, images):
    found = {}
    for kind in sorted(set(model_types) & set(sys.argv[2:] or model_types)):
        try:
            found[kind] = examine(kind, images)
        except Exception as crash:
            found[kind] = Result("crashed", reason=repr(crash), same_tokens=False)
        print(kind, "" if found[kind].right else "WRONG", *found[kind], flush=True)
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    results = (
        examine_all(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, False),
        examine_all(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, True),
    )
    Path(sys.argv[1]).write_text(render(*results))
    sys.exit(not all(result.right for found in results for result in found.values()))
