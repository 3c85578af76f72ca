"""Shrinks every causal LM type to tiny random weights, and compares the enabled model's logits with stock's.

To rewrite the support table: python -m tests.sweep docs/models.md
"""

import copy
import logging
import sys
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hf_paged
from tests.support.models import VOCAB, batch, count_fallbacks

MAX_PARAMETERS = 30_000_000
WELL_FUSED = 0.9
SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    64: "hidden_size n_embd d_model embed_dim word_embed_proj_dim embedding_size emb_dim input_embedding_size "
    "output_embedding_size attention_hidden_size lru_width",
    48: "intermediate_size ffn_dim n_inner d_ff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff "
    "intermediate_size_mlp dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank",
    16: "head_dim v_head_dim kv_channels global_head_dim swa_head_dim hidden_size_per_layer_input linear_key_head_dim "
    "linear_value_head_dim mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size index_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim laurel_rank",
    6: "sliding_window window_size attention_window_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers zero_expert_num",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_shared_experts n_group topk_group first_k_dense_replace bos_token_id",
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
SPECIAL = {
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1, 3], "mamba_n_heads": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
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

    @property
    def right(self):
        return self.same_tokens and self.error < 2e-3


def shrunk_settings(config, rederive):
    """With `rederive`, per-layer lists are left for the config to fill in; without, they are cut down."""
    settings, depth = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = shrunk_settings(value, rederive) | {"model_type": value.model_type}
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


def shrink(model_type):
    """A tiny model on which stock `generate` works, with its output."""
    failure = None
    for rederive in (False, True):
        try:
            default = AutoConfig.for_model(model_type)
            settings = shrunk_settings(default, rederive) | SPECIAL.get(model_type, {})
            config = AutoConfig.for_model(model_type, **settings)
            with torch.device("meta"):
                if AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters() > MAX_PARAMETERS:
                    raise ValueError("it stays too large")
            torch.manual_seed(0)
            softcap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
            model = AutoModelForCausalLM.from_config(config, attn_implementation="eager" if softcap else None)
            model = model.float().eval()
            for weight in model.parameters():
                if weight.ndim > 1 and not weight.any():  # such as a router, whose every choice would be a tie
                    weight.data.normal_(0, 0.2)
            output = model.generate(**call(), return_dict_in_generate=True, output_logits=True)
            if not all(logits.isfinite().all() and logits.std() > 0 for logits in output.logits):
                raise ValueError("its random weights give no usable logits")
            return model, output
        except Exception as error:
            failure = error
    raise LookupError(f"{type(failure).__name__}: {failure}")


def call():
    """Uneven rows that cross several blocks and any window."""
    return batch(15, 3, 9) | {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0, "eos_token_id": VOCAB + 1}


def examine(model_type):
    try:
        model, expected = shrink(model_type)
    except LookupError as error:
        return Result("skipped", reason=str(error))
    hf_paged.enable(model, block_size=4, max_batch_tokens=11)
    tokens = model.generate(**call())
    stats = hf_paged.stats(model)
    hf_paged.release(model)
    logits = model.generate(**call(), return_dict_in_generate=True, output_logits=True).logits
    assert hf_paged.stats(model).backend == stats.backend
    assert hf_paged.stats(model).route == stats.route.replace("continuous", "lockstep")
    assert stats.route != "continuous" or count_fallbacks(model) == 0
    error = max(float((a - b).abs().max() / b.std()) for a, b in zip(logits, expected.logits, strict=True))
    return Result(stats.route, stats.backend, stats.reason, error, torch.equal(tokens, expected.sequences), stats.fused)


def _share(result):
    return f" ({result.fused:.0%})" if result.route == "continuous" and result.fused < 0.995 else ""


def render(results):
    routes = defaultdict(lambda: defaultdict(list))
    for name, result in results.items():
        reason = (result.reason or "").removeprefix("this model is not on the paged kernels: ").partition(". ")[0]
        for start in (
            "a forward on packed tokens fails",
            "its packed logits differ",
            "some layers keep state other than keys",
        ):
            reason = start + " and values" * start.endswith("keys") if reason.startswith(start) else reason
        routes[result.route]["" if result.route == "skipped" else reason].append(f"`{name}`" + _share(result))
    counts = {route: sum(map(len, routes[route].values())) for route in ("continuous", "cache", "stock", "skipped")}
    worst = max(result.error for result in results.values())
    num_fused = sum(result.fused >= WELL_FUSED for result in results.values())
    summary = (
        f"`python -m tests.sweep docs/models.md` writes this page. It shrinks each causal LM type of Transformers "
        f"{transformers.__version__} to tiny, large-valued random fp32 weights, generates from a padded batch with "
        f"blocks of 4 and chunked prefill, and compares tokens and logits with stock's. Of {len(results)} types, "
        f"**{counts['continuous']} run on the tuned CPU backend, {num_fused} have at least {WELL_FUSED:.0%} of their "
        f"weights read by fused kernels, and {sum(not r.right for r in results.values())} are "
        f"wrong**; the largest difference is {worst:.0e} of the logits' standard deviation. hf_paged does not read "
        "this list: it [probes](routes.md#models) the model that you give it. `hf-paged check MODEL` shows the result."
    )
    lines = ["# Supported models", "", textwrap.fill(summary, 120), ""]
    for route, title in (
        ("continuous", "On the paged kernels"),
        ("cache", "Route `cache`"),
        ("stock", "Route `stock`"),
    ):
        lines += [f"## {title} ({counts[route]})", ""]
        if route == "continuous":
            lines += ["The share of the weights that is fused stands beside a type if it is below 100%.", ""]
            lines += [textwrap.fill(", ".join(routes[route][""]), 120, break_on_hyphens=False), ""]
        else:
            rows = [f"| {reason} | {', '.join(names)} |" for reason, names in sorted(routes[route].items())]
            lines += ["| Why | Types |", "|---|---|", *rows, ""]
    lines += [
        f"## Not examined ({counts['skipped']})",
        "",
        "Shrinking these gave no model on which stock `generate` works.",
        "",
    ]
    return "\n".join([*lines, textwrap.fill(", ".join(routes["skipped"][""]), 120, break_on_hyphens=False), ""])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    found = {}
    for kind in sys.argv[2:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        try:
            found[kind] = examine(kind)
        except Exception as crash:
            found[kind] = Result("crashed", reason=repr(crash), same_tokens=False)
        print(kind, "" if found[kind].right else "WRONG", *found[kind], flush=True)
    Path(sys.argv[1]).write_text(render(found))
    sys.exit(not all(result.right for result in found.values()))
