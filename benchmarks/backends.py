"""Every backend on the same model, from short contexts to long: speed, memory and compile time.

python -m benchmarks.backends

The model has SmolLM2-135M's layers, but few of them, random weights and a small vocabulary.
"""

import argparse
import copy
import os
import tempfile
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

import hf_paged
from benchmarks.decoding import MIB, decode_rate, forward, report, synchronized_clock

VOCAB = 1024
DECODE_STEPS = 16
REPEAT_TOKENS = 2048  # a shorter context is run again until it adds up to this, and its best run counts


def make_model(layers: int, dtype: torch.dtype, device: str) -> Any:
    shape: dict[str, Any] = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
    config = LlamaConfig(**shape, num_key_value_heads=3, num_hidden_layers=layers, vocab_size=VOCAB)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()


def run_once(model: Any, paged: bool, rows: int, context: int) -> tuple[float, float, float]:
    """Prefill and decode in tokens per second, and the MiB held at the end."""
    hf_paged.release(model)
    cache = hf_paged.PagedCache(model) if paged else DynamicCache()
    tokens = torch.randint(VOCAB, (rows, context + DECODE_STEPS), device=model.device)
    start = synchronized_clock()
    forward(model, tokens[:, :context], cache)
    prefill = rows * context / (synchronized_clock() - start)
    decode = decode_rate(model, tokens[:, context:], cache)
    if paged:
        return prefill, decode, hf_paged.stats(model).committed_bytes / MIB
    return prefill, decode, sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers) / MIB


def measure(model: Any, backend: Any, rows: int, contexts: list[int]) -> dict[str, Any]:
    paged, start = backend != "stock", time.perf_counter()
    if paged:
        hf_paged.enable(model, backend=backend, prefix_cache=False, speculate=False)
    run_once(model, paged, rows, 32)
    result: dict[str, Any] = {"compile_seconds": time.perf_counter() - start, "contexts": {}}
    for context in contexts:
        runs = [run_once(model, paged, rows, context) for _ in range(min(3, max(1, REPEAT_TOKENS // context)))]
        best = map(max, zip(*runs, strict=True))
        result["contexts"][context] = dict(zip(("prefill", "decode", "mib"), best, strict=True))
    if paged and (taken := hf_paged.stats(model)).backend != backend:
        raise RuntimeError(f"backend={backend!r} did not run: {taken}")
    return result


def table(results: dict[str, Any], contexts: list[int]) -> list[list[str]]:
    lines = [["Measure", "Context", *results]]
    for key, name, digits in (
        ("prefill", "Prefill, tokens/s", 0),
        ("decode", "Decode, tokens/s", 0),
        ("mib", "MiB", 1),
    ):
        for context in contexts:
            cells = [f"{result['contexts'][context][key]:,.{digits}f}" for result in results.values()]
            lines.append([name, f"{context:,}", *cells])
    return [*lines, ["Compile and warm up, s", "", *(f"{r['compile_seconds']:.1f}" for r in results.values())]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backends", nargs="+", help="by default, stock and all that run on the device")
    parser.add_argument("--contexts", nargs="+", type=int, default=[128, 512, 1024, 2048, 8000])
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--warm", action="store_true", help="use the compilers' caches, and not empty ones")
    parser.add_argument("--output", default="docs/results/backends.json")
    args = parser.parse_args()
    backends = args.backends or ["stock", "cpu" if args.device == "cpu" else "triton", "virtual", "flex", "reference"]
    with tempfile.TemporaryDirectory() as empty:
        if not args.warm:
            os.environ.update(dict.fromkeys(("HF_PAGED_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), empty))
        model = make_model(args.layers, getattr(torch, args.dtype), args.device)
        results = {name: measure(copy.deepcopy(model), name, args.rows, args.contexts) for name in backends}
    report(args, results, table(results, args.contexts))


if __name__ == "__main__":
    main()
