"""Everything for a GPU machine in one command, with no network and no install: the GPU tests, the kernel benchmark,
and the workloads on random-weight models. It stops by itself within 8 minutes, and keeps what it has by then."""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
import unittest
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import hf_paged
from benchmarks import kernel, report
from benchmarks.engines import run_stock
from benchmarks.throughput import compare
from benchmarks.workloads import Workload
from hf_paged.patches.pickling import portable

SHAPES = {  # hidden, MLP, layers, heads, KV heads, vocabulary
    "llama-8b": (4096, 14336, 32, 32, 8, 128256),
    "smollm2-135m": (576, 1536, 30, 9, 3, 49152),
    "rehearsal": (64, 96, 2, 4, 2, 512),
}
LIMITS = {"tests": 90, "kernel": 50, "llama-8b": 200, "smollm2-135m": 120}  # seconds for each part


def random_workloads(vocabulary: int, scale: int) -> list[Workload]:
    """The lengths of the standard workloads, and ShareGPT's means. Random weights never end early."""
    rng = random.Random(0)

    def prompts(count: int, mean: int, stem: int = 0) -> list[list[int]]:
        start = [rng.randrange(3, vocabulary) for _ in range(stem // scale)]
        lengths = [min(1024, int(rng.expovariate(scale / mean))) + 1 for _ in range(max(1, count // scale))]
        return [start + [rng.randrange(3, vocabulary) for _ in range(length)] for length in lengths]

    sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": 8}
    return [
        Workload("sharegpt", prompts(256, 161), 338 // scale),
        Workload("instruct", prompts(64, 84), 128 // scale),
        Workload("fewshot", prompts(32, 64, stem=805), 32 // scale),
        Workload("sample", prompts(8, 84), 64 // scale, sampling),
        Workload("beam", prompts(8, 84), 48 // scale, {"do_sample": False, "num_beams": 4}),
        Workload("single", prompts(1, 84), 128 // scale),
    ]


def run_model(shape: str, device: str, emit: Any) -> None:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    config = LlamaConfig(**dict(zip(names.split(), SHAPES[shape], strict=True)), max_position_embeddings=4096)
    with torch.device(device):
        stock = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    paged = hf_paged.enable(portable(stock), progress=False)  # over the same weights
    workloads = random_workloads(config.vocab_size, 16 if shape == "rehearsal" else 1)
    for workload in workloads:
        peers = ("stock", "generate_batch") if workload.name in ("sharegpt", "instruct") else ("stock",)
        runs = compare(stock, paged, workload, [64, 256], rounds=2, seconds=24, others={}, peers=peers)
        rates = {name: statistics.median(run.rate for run in own) for name, own in runs.items()}
        emit(workload.name, {"rates": rates, "runs": {name: list(map(asdict, own)) for name, own in runs.items()}})
    compiled = partial(run_stock, stock, workloads[-1], 1, 0, cache_implementation="static")
    emit("single, stock with a static cache and compile", [compiled().rate for _ in range(3)][-1])


def run_part(part: str, device: str) -> None:
    def emit(name: str, value: Any) -> None:
        print("RESULT", json.dumps({name: value}), flush=True)

    if part == "tests":  # unittest, since such a machine may have no pytest
        result = unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromName("tests.test_gpu"))
        problems = [text for _, text in result.failures + result.errors]
        emit("summary", {"run": result.testsRun, "skipped": len(result.skipped), "problems": problems})
    elif part == "kernel":
        emit("summary", kernel.run(device=device))
    else:
        run_model(part, device, emit)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("gpu-results.json"))
    parser.add_argument("--rehearse", action="store_true", help="try this script on the CPU, with a tiny model")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("there is no CUDA device. To try the script itself, pass --rehearse")
    if arguments.part:
        run_part(arguments.part, "cpu" if arguments.rehearse else "cuda")
        return 0

    results: dict[str, Any] = {"machine": report.machine()}
    failed = False
    for part, limit in ({"tests": 200, "rehearsal": 200} if arguments.rehearse else LIMITS).items():
        command, start = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--part", part], time.monotonic()
        try:
            finished = subprocess.run(command, stdout=subprocess.PIPE, timeout=limit, check=False)
            output, status = finished.stdout, "failed" if finished.returncode else "done"
        except subprocess.TimeoutExpired as late:
            output, status = late.stdout or b"", "out of time"
        results[part] = {"status": status, "seconds": round(time.monotonic() - start)}
        for line in output.decode().splitlines():
            if line.startswith("RESULT "):
                results[part] |= json.loads(line.removeprefix("RESULT "))
        failed |= status == "failed" or (part == "tests" and results[part].get("summary", {}).get("problems") != [])
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
        print(part, status, flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
