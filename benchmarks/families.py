"""Each family's speed for each active weight, as a share of Llama's: the same sizes, and random weights."""

import statistics
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import hf_paged
from benchmarks import report
from benchmarks.engines import run_paged
from benchmarks.workloads import Workload

WIDTH, LAYERS, VOCABULARY = 768, 12, 16_384
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 12, "vocab_size": VOCABULARY}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "max_position_embeddings": 1024}
GATED = {"intermediate_size": 2048, "num_key_value_heads": 4, "head_dim": 64}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
# Heads of Qwen3.5's own size, which together are as wide as the model, as Llama's are here.
DELTA_RULE = {"linear_num_key_heads": 6, "linear_num_value_heads": 6}
DELTA_RULE |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama": ("llama", GATED),
    "Gemma 3": ("gemma3_text", GATED),
    "Phi-3": ("phi3", GATED),
    "OLMo 2": ("olmo2", GATED),
    "GPT-2": ("gpt2", {}),
    "GPT-NeoX": ("gpt_neox", {"intermediate_size": 4 * WIDTH}),
    "Llama with LoRA": ("llama", GATED),
    "Qwen3-MoE": ("qwen3_moe", GATED | EXPERTS),
    "Qwen3.5": ("qwen3_5_text", GATED | DELTA_RULE),
    "LFM2": ("lfm2", GATED | {"block_auto_adjust_ff_dim": False, "full_attn_idxs": [2, 5, 8, 11]}),
}
BATCHES = {"One request": 1, "24 requests": 24}
PROMPT_TOKENS, NEW_TOKENS = 32, 64


def build(name: str, dtype: str) -> Any:
    model_type, settings = FAMILIES[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | TOKENS | settings)
    model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    if "LoRA" in name:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    return model.eval().to("cuda" if torch.cuda.is_available() else "cpu")


def active_weights(model: Any) -> float:
    """Count the weights that multiply one token: the head's, but no other table's, and only its own experts'."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    tables.discard(id(model.get_output_embeddings().weight))
    chosen = EXPERTS["num_experts_per_tok"] / EXPERTS["num_experts"]
    weights = [(name, weight) for name, weight in model.named_parameters() if id(weight) not in tables]
    return sum(weight.numel() * (chosen if ".experts." in name else 1) for name, weight in weights)


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--families", nargs="+", choices=list(FAMILIES)[1:], default=list(FAMILIES)[1:])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    names = ["Llama", *arguments.families]
    models = {name: report.enable(build(name, arguments.dtype)) for name in names}
    prompts = torch.randint(3, VOCABULARY, (max(BATCHES.values()), PROMPT_TOKENS)).tolist()
    results: dict[str, dict[str, dict[str, float]]] = {}
    for batch, rows in BATCHES.items():
        run = partial(run_paged, workload=Workload(batch, prompts[:rows], NEW_TOKENS))
        _, *rounds = ({name: run(model).rate for name, model in models.items()} for _ in range(1 + arguments.rounds))
        results[batch] = {}
        for name, model in models.items():
            size = active_weights(model) / active_weights(models["Llama"])
            results[batch][name] = {
                "tokens_per_second": statistics.median(rates[name] for rates in rounds),
                "share_of_llama": statistics.median(size * rates[name] / rates["Llama"] for rates in rounds),
                "fused": hf_paged.stats(model).fused,
            }
    lines = [[batch, *(f"{each['share_of_llama']:.2f}" for each in own.values())] for batch, own in results.items()]
    lines += [
        [f"{b}, tokens/s", *(f"{e['tokens_per_second']:.0f}" for e in own.values())] for b, own in results.items()
    ]
    print(report.table(["", *names], lines))
    report.save(arguments, results)


if __name__ == "__main__":
    main()
