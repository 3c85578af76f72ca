"""Paged attention against the best SDPA call on contiguous copies of the same data.

python -m benchmarks.kernel [--backend cpu|triton|reference] [--device DEVICE] [--dtype DTYPE] [--json FILE]
"""

import argparse
import importlib
import json
import math
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from hf_paged.kernels.conformance import Problem, make_problem, with_addresses
from hf_paged.kernels.interface import Backend, LayerSpec, Scoring

BACKENDS = {
    "cpu": "cpu.backend.CpuBackend",
    "triton": "triton.backend.TritonBackend",
    "reference": "reference.ReferenceBackend",
}
BLOCK_SIZE = 16
SMOLLM2_HEADS, LLAMA_8B_HEADS = (9, 3, 64), (32, 8, 128)  # query heads, KV heads, head size
COLD_BYTES = 2**28  # more than the caches hold. A model reads each layer's KV once a step, so it is never cached.
MAX_COPIES = 64


class Case(NamedTuple):
    name: str
    sequences: int
    new: int
    context: int
    shared: int = 0  # leading tokens that all the sequences have in common


CPU_CASES = (
    Case("decode", 64, 1, 512),
    Case("decode_long", 1, 1, 8192),
    Case("decode_shared", 32, 1, 896, shared=768),
    Case("prefill", 1, 512, 512),
    Case("prefill_long", 1, 2048, 2048),
)
GPU_CASES = (
    Case("decode", 64, 1, 2048),
    Case("decode_long", 1, 1, 32768),
    Case("decode_shared", 64, 1, 2304, shared=2048),
    Case("prefill", 4, 2048, 2048),
)


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def _replayable(call: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """Warm a call up. On a GPU, capture it too: launching from Python can take longer than the kernel."""
    call()
    if device.type != "cuda":
        return call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def medians(calls: dict[str, Callable[[], object]], device: torch.device, rounds: int) -> dict[str, float]:
    """The calls take turns, so that a busy machine slows them alike."""
    ready = {name: _replayable(call, device) for name, call in calls.items()}
    samples = [{name: _seconds(call, device) for name, call in ready.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in calls}


def copy_bandwidth(device: torch.device, rounds: int) -> float:
    """Bytes read and written per second by a large copy."""
    source = torch.ones(COLD_BYTES * (4 if device.type == "cuda" else 1), dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / medians({"copy": lambda: target.copy_(source)}, device, rounds)["copy"]


def _sdpa_forms(case: Case, spec: LayerSpec, problem: Problem) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    """Each takes `[sequence, head, token, dim]` keys and values."""
    query = problem.query.unflatten(0, (case.sequences, case.new)).transpose(1, 2).contiguous()
    forms = {"grouped": lambda key, value: sdpa(query, key, value, is_causal=case.new > 1, enable_gqa=True)}
    if case.new == 1:  # a KV head's query heads become its query tokens
        folded = query.view(case.sequences, spec.num_kv_heads, -1, spec.key_dim)
        forms["folded"] = lambda key, value: sdpa(folded, key, value)
    return forms


def _measure(backend: Backend, spec: LayerSpec, case: Case, rounds: int) -> dict[str, Any]:
    problem = make_problem(backend, spec, BLOCK_SIZE, [(case.new, case.context)] * case.sequences, shared=case.shared)
    batch, scoring = problem.batch, Scoring(spec.key_dim**-0.5)
    backend.write(problem.kv, problem.key, problem.value, batch)
    key, value = (torch.stack(states).transpose(1, 2).contiguous() for states in zip(*problem.contexts, strict=True))
    forms = _sdpa_forms(case, spec, problem)
    expected = forms["grouped"](key, value).transpose(1, 2).flatten(0, 1)
    torch.testing.assert_close(
        backend.attend(problem.query, problem.kv, batch, scoring), expected, atol=0.03, rtol=0.03
    )

    size = key.nbytes + value.nbytes
    copies = min(MAX_COPIES, math.ceil(COLD_BYTES / size)) if case.new == 1 else 2
    pools = [with_addresses(*(pool.clone() for pool in problem.kv)) for _ in range(copies)]
    dense = [(key.clone(), value.clone()) for _ in range(copies)]

    def over_copies(form: Callable[[Tensor, Tensor], Tensor]) -> Callable[[], object]:
        return lambda: [form(*states) for states in dense]

    calls = {name: over_copies(form) for name, form in forms.items()}
    calls["paged"] = lambda: [backend.attend(problem.query, kv, batch, scoring) for kv in pools]
    seconds = {name: total / copies for name, total in medians(calls, spec.device, rounds).items()}
    paged = seconds.pop("paged")
    pairs = case.sequences * case.new * (case.context - (case.new - 1) / 2)
    distinct = 1 - (case.sequences - 1) * case.shared / (case.sequences * case.context)
    return case._asdict() | {
        "paged_ms": paged * 1e3,
        "sdpa_ms": {name: each * 1e3 for name, each in seconds.items()},
        "speedup": min(seconds.values()) / paged,
        "gb_per_s": size * distinct / paged / 1e9,
        "gflop_per_s": 4 * pairs * spec.num_heads * spec.key_dim / paged / 1e9,
    }


@torch.inference_mode()
def run(
    backend: str | None = None,
    device: str | None = None,
    dtype: torch.dtype = torch.bfloat16,
    cases: Sequence[Case] | None = None,
    rounds: int = 7,
) -> dict[str, Any]:
    """By default, the tuned backend on the GPU if there is one. The result can be written as JSON."""
    place = torch.device(device or ("cuda" if backend != "cpu" and torch.cuda.is_available() else "cpu"))
    on_gpu = place.type == "cuda"
    backend = backend or ("triton" if on_gpu else "cpu")
    module, _, name = f"hf_paged.kernels.{BACKENDS[backend]}".rpartition(".")
    kernels = getattr(importlib.import_module(module), name)()
    heads, kv_heads, dim = LLAMA_8B_HEADS if on_gpu else SMOLLM2_HEADS
    spec = LayerSpec(heads, kv_heads, dim, dim, dtype, place)
    copy = copy_bandwidth(place, rounds) / 1e9
    results = [_measure(kernels, spec, case, rounds) for case in cases or (GPU_CASES if on_gpu else CPU_CASES)]
    return {
        "backend": backend,
        "device": torch.cuda.get_device_name(place) if on_gpu else f"cpu, {torch.get_num_threads()} threads",
        "dtype": str(dtype),
        "heads": [heads, kv_heads, dim],
        "copy_gb_per_s": copy,
        "cases": [result | {"share_of_copy": result["gb_per_s"] / copy} for result in results],
    }


def table(report: dict[str, Any]) -> str:
    lines = [
        f"{report['backend']} on {report['device']}, {report['dtype']}; copying: {report['copy_gb_per_s']:.1f} GB/s",
        f"{'case':14}{'rows':>5}{'new':>6}{'context':>8}{'paged ms':>10}{'SDPA ms':>9}{'speedup':>9}"
        f"{'GB/s':>8}{'of copy':>9}{'GFLOP/s':>9}",
    ]
    lines += [
        f"{case['name']:14}{case['sequences']:5}{case['new']:6}{case['context']:8}{case['paged_ms']:10.3f}"
        f"{min(case['sdpa_ms'].values()):9.3f}{case['speedup']:9.2f}{case['gb_per_s']:8.1f}"
        f"{case['share_of_copy']:9.0%}{case['gflop_per_s']:9.0f}"
        for case in report["cases"]
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", choices=BACKENDS)
    parser.add_argument("--device")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    report = run(arguments.backend, arguments.device, getattr(torch, arguments.dtype))
    print(table(report))
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
