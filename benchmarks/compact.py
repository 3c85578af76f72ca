"""hf_paged against itself: with latents in place of their expansion, with int8 KV, and with 4-bit weights."""

import argparse
import copy
import math
import statistics
import time
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import hf_paged
from benchmarks import report, workloads
from benchmarks.decoding import decode_rate, forward
from benchmarks.engines import run_paged
from benchmarks.eviction import load_texts, losses
from hf_paged.patches.probe import assembly

ROWS, LENGTH, STEPS = 32, 2000, 8
# DeepSeek-V2-Lite's attention, beside so small an MLP and a vocabulary that those hardly count.
V2_LITE = {
    **{"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None},
    **{"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
    **{"num_hidden_layers": 2, "first_k_dense_replace": 2, "intermediate_size": 512, "vocab_size": 1024},
}


def long_rows(models: dict[str, Any], rounds: int) -> dict[str, dict[str, float]]:
    """Fill a cache of each model with the same random rows, and then let them decode in turns."""
    tokens = torch.randint(1024, (ROWS, LENGTH + rounds * STEPS), generator=torch.Generator().manual_seed(0))
    caches, results = {name: hf_paged.PagedCache(model) for name, model in models.items()}, {}
    for name, model in models.items():
        start = time.perf_counter()
        forward(model, tokens[:, :LENGTH], caches[name])
        results[name] = {"prefill, tokens/s": ROWS * LENGTH / (time.perf_counter() - start)}
        hf_paged.release(model)
        results[name]["bytes for a token"] = hf_paged.stats(model).committed_bytes / (ROWS * LENGTH)
    parts = tokens[:, LENGTH:].split(STEPS, 1)
    rates = [[decode_rate(model, part, caches[name]) for name, model in models.items()] for part in parts]
    for (name, model), own in zip(models.items(), zip(*rates, strict=True), strict=True):
        assert (hf_paged.stats(model).route, hf_paged.stats(model).fused > 0.99) == ("lockstep", True)
        results[name]["decode, tokens/s"] = statistics.median(own)
    return results


def latent(arguments: argparse.Namespace) -> dict[str, dict[str, float]]:
    config = AutoConfig.for_model("deepseek_v2", **V2_LITE)
    model = AutoModelForCausalLM.from_config(config, dtype=arguments.dtype).eval()
    with mock.patch.object(assembly, "MAX_SIZE_BESIDE_STOCK", math.inf):
        expanded = report.enable(copy.deepcopy(model))
    return long_rows({"expanded": expanded, "latents": report.enable(model)}, arguments.rounds)


def int8_kv(arguments: argparse.Namespace) -> dict[str, dict[str, float]]:
    """The rates are of the model's first eight layers, so that the prefill takes minutes and not more."""
    model, tokenizer = report.load(arguments)
    texts = torch.tensor(list(load_texts(arguments.data, tokenizer, 2, LENGTH).values()))
    short = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype, num_hidden_layers=8)
    options = {"exact KV": None, "int8 KV": "int8"}
    results = long_rows(
        {name: report.enable(copy.deepcopy(short), kv_dtype=kind) for name, kind in options.items()}, arguments.rounds
    )
    for name, kind in options.items():
        cache = hf_paged.PagedCache(report.enable(model, kv_dtype=kind))
        results[name]["perplexity"] = float(losses(model, texts, cache, 0).mean().exp())
    return results


def nf4(arguments: argparse.Namespace) -> dict[str, dict[str, float]]:
    models, tokenizer = {}, AutoTokenizer.from_pretrained(arguments.shape_1b)
    for name, is_nested in {"dense": None, "NF4": False, "NF4, nested scales": True}.items():
        settings = {"bnb_4bit_use_double_quant": bool(is_nested), "bnb_4bit_compute_dtype": arguments.dtype}
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
        more = {} if is_nested is None else {"quantization_config": config}
        model = AutoModelForCausalLM.from_pretrained(arguments.shape_1b, dtype=arguments.dtype, **more)
        models[name] = report.enable(copy.deepcopy(model) if is_nested is None else model)
        assert hf_paged.stats(models[name]).probes == 1
    results = {name: {"MiB of weights": model.get_memory_footprint() / 2**20} for name, model in models.items()}
    for workload in (workloads.build(name, tokenizer, None) for name in ("1-row", "32-rows")):
        for model in models.values():
            run_paged(model, replace(workload, prompts=workload.prompts[:1], max_new_tokens=2))
            assert hf_paged.stats(model).fused > 0.99
        rates = [[run_paged(model, workload).rate for model in models.values()] for _ in range(arguments.rounds)]
        for name, own in zip(models, zip(*rates, strict=True), strict=True):
            results[name][f"{workload.name}, tokens/s"] = statistics.median(own)
    return results


def main() -> None:
    parts = {"latent": latent, "int8-kv": int8_kv, "nf4": nf4}
    parser = report.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--shape-1b", metavar="FOLDER", help="for nf4: what benchmarks.shape_1b has saved")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if "nf4" in arguments.only and not arguments.shape_1b:
        parser.error("nf4 needs --shape-1b")
    results = {}
    for name in arguments.only:
        own = results[name] = parts[name](arguments)
        rows = [[model, *(f"{figure:,.3f}" for figure in figures.values())] for model, figures in own.items()]
        print(report.table([name, *next(iter(own.values()))], rows), end="\n\n", flush=True)
        report.save(arguments, results)


if __name__ == "__main__":
    main()
