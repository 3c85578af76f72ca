"""The sizes of published models, for random weights on a GPU."""

from typing import Any

import torch
import transformers


def _sizes(width: int, inner: int, layers: int, heads: int, kv_heads: int, vocab: int, **more: Any) -> dict[str, Any]:
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocab}
    return sizes | attention | more


LATENTS = {"kv_lora_rank": 512, "q_lora_rank": None, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
DEEPSEEKS_EXPERTS = {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6}
DEEPSEEKS_EXPERTS |= {"moe_intermediate_size": 1408, "first_k_dense_replace": 1}
QWENS_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama-8B": ("llama", _sizes(4096, 14336, 32, 32, 8, 128256)),
    "Qwen2.5-1.5B": ("qwen2", _sizes(1536, 8960, 28, 12, 2, 151936)),
    "SmolLM2-135M": ("llama", _sizes(576, 1536, 30, 9, 3, 49152)),
    "Phi-3-mini": ("phi3", _sizes(3072, 8192, 32, 32, 32, 32064)),
    "Gemma-3-4B": ("gemma3_text", _sizes(2560, 10240, 34, 8, 4, 262208, head_dim=256, sliding_window=1024)),
    "gpt-oss-20b": ("gpt_oss", _sizes(2880, 2880, 24, 64, 8, 201088, head_dim=64, num_local_experts=32)),
    "Qwen3-30B-A3B": ("qwen3_moe", _sizes(2048, 6144, 48, 32, 4, 151936, head_dim=128, **QWENS_EXPERTS)),
    "DeepSeek-V2-Lite": ("deepseek_v2", _sizes(2048, 10944, 27, 16, 16, 102400, **LATENTS, **DEEPSEEKS_EXPERTS)),
    "Qwen3.5-9B": ("qwen3_5_text", _sizes(4096, 12288, 32, 16, 4, 248320, head_dim=256)),
}


def random_model(name: str, dtype: torch.dtype = torch.bfloat16, **changes: Any) -> Any:
    """It has no EOS, so every request runs to its length."""
    model_type, sizes = SHAPES[name]
    tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **sizes | tokens | changes)
    config.max_position_embeddings = max(config.max_position_embeddings, 4096)
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
