"""Draws models, options and batches, and compares each row's logits to the bit with those of the row run alone.

python -m tests.invariance SETUPS [FIRST_SEED]
"""

import contextlib
import copy
import functools
import importlib.util
import logging
import random
import sys
import tempfile
import warnings
from collections import Counter

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import hf_paged
from tests import sweep
from tests.support.models import VOCAB, always_drafting, assert_route, count_fallbacks, padded, tiny, with_logits

CASES_PER_SETUP = 10
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SHRUNK = "phi3 olmo2 gpt_neox gemma3_text qwen3_moe mixtral deepseek_v3 qwen3_5_text qwen3_5_moe_text qwen3_next lfm2"
WIDE = {"hidden_size": 96, "intermediate_size": 160, "head_dim": 32, "initializer_range": 0.15}
LONGROPE = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 512,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.1] * 4, "long_factor": [2.0] * 4},
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}


def with_lora(dtype):
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(tiny(**WIDE).to(dtype), config).eval()


def with_int8(dtype):
    from torchao import quantization

    quantization.quantize_(model := tiny(**WIDE).to(dtype), quantization.Int8WeightOnlyConfig())
    return model


def in_4_bits(model, kind="nf4", is_nested=True):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=is_nested)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def with_tied_router(dtype):
    """Two experts tie for every token, but only some choose them. It is fused only in float32."""
    model = tiny("mixtral", num_local_experts=6, num_experts_per_tok=1)
    for layer in model.model.layers:
        layer.mlp.gate.weight.data[1] = layer.mlp.gate.weight.data[0]
    return model


MODELS = {
    "llama": lambda dtype: tiny(**WIDE).to(dtype),
    "ragged llama": lambda dtype: tiny(hidden_size=20, intermediate_size=37, head_dim=6).to(dtype),
    "gpt2": lambda dtype: tiny("gpt2", hidden_size=64).to(dtype),
    "mistral": lambda dtype: tiny("mistral", sliding_window=141, **WIDE).to(dtype),
    "gemma2": lambda dtype: tiny("gemma2", sliding_window=21, attention="eager", **WIDE).to(dtype),
    "gpt_oss": lambda dtype: tiny("gpt_oss", sliding_window=5, **EXPERTS, **WIDE).to(dtype),
    "longrope": lambda dtype: tiny("phi3", **LONGROPE).to(dtype),
    "dynamic rope": lambda dtype: tiny(
        rope_parameters={"rope_type": "dynamic", "factor": 2.0}, max_position_embeddings=512
    ).to(dtype),
    "tied router": with_tied_router,
    "lora": with_lora,
    **{name: lambda dtype, name=name: sweep.shrink(name)[0].to(dtype) for name in SHRUNK.split()},
}
if importlib.util.find_spec("torchao"):
    MODELS["int8"] = with_int8
if importlib.util.find_spec("bitsandbytes"):
    MODELS["nf4"] = lambda dtype: in_4_bits(tiny(**WIDE | {"hidden_size": 64, "intermediate_size": 192}).to(dtype))


@functools.lru_cache(4)
def plain_and_alone(name, dtype):
    model = MODELS[name](dtype)
    return model, hf_paged.enable(copy.deepcopy(model), speculate=False, prefix_cache=False)


@contextlib.contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def logits_of(model, rows, **settings):
    """`[rows, steps, vocabulary]`, from a greedy call that must promise the same bits."""
    _, steps = with_logits(model, **padded(rows), **settings, do_sample=False, eos_token_id=10**6, pad_token_id=0)
    assert_route(model, "continuous")
    assert hf_paged.stats(model).invariant and not count_fallbacks(model)
    return torch.stack(steps, 1)


def draw_rows(rng, stem):
    """Some start alike, for a part of a chunk of keys or for more than one."""
    rows = []
    for _ in range(rng.choice([1, 2, 3, 6, 14])):
        start = stem[: rng.choice([0, 0, 9, 70, 128, 150, len(stem)])]
        rows.append(start + [rng.randrange(3, VOCAB) for _ in range(rng.choice([1, 2, 7, 30]))])
    return rows


def run_setup(seed, name=None, dtype=None, cases=CASES_PER_SETUP):
    """Return how many cases reached each mechanism."""
    rng = random.Random(seed)
    name, dtype = name or rng.choice(list(MODELS)), dtype or rng.choice(DTYPES)
    model, alone = plain_and_alone(name, dtype)
    block_size = rng.choice([1, 4, 16, 16, 64])
    options = {"block_size": block_size, "max_batch_tokens": rng.choice([None, None, 13, 100])}
    if rng.random() < 0.4:
        kinds = len(set(getattr(model.config, "layer_types", None) or [0]) - {"linear_attention", "conv"})
        options |= {"num_blocks": kinds * (256 // block_size + 2), "preemption": rng.choice(["swap", "recompute"])}
    paged, counts = hf_paged.enable(copy.deepcopy(model), **options), Counter()
    stem = [rng.randrange(3, VOCAB) for _ in range(210)]
    for case in range(cases):
        rows, before = draw_rows(rng, stem), hf_paged.stats(paged)
        settings = {
            "max_new_tokens": rng.choice([1, 4, 14]),
            "suppress_tokens": rng.choice([None, [*range(VOCAB - 3)]]),
        }
        with on_threads(rng.choice([1, 2, 3])), always_drafting() if rng.random() < 0.5 else contextlib.nullcontext():
            together = logits_of(paged, rows, **settings)
        for index in rng.sample(range(len(rows)), min(2, len(rows))):
            with on_threads(1):
                is_same = torch.equal(together[index], logits_of(alone, [rows[index]], **settings)[0])
            assert is_same, f"seed {seed}, case {case}, row {index}: {name} in {dtype} with {options}"
        after, fields = hf_paged.stats(paged), ("cached_tokens", "drafted_tokens", "preemptions", "swapped_blocks")
        counts.update(["cases", *(field for field in fields if getattr(after, field) > getattr(before, field))])
    return counts


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    totals, first = Counter(), int(sys.argv[2]) if len(sys.argv) > 2 else 0
    for seed in range(first, first + int(sys.argv[1])):
        try:
            totals += run_setup(seed)
        except AssertionError as difference:
            totals["DIFFERENT"] += 1
            print(seed, difference, flush=True)
    print(dict(totals))
    sys.exit(bool(totals["DIFFERENT"]))
