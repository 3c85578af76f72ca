"""What hf_paged costs: start-up time, peak memory, the change check, long queues, and half-precision error."""

import argparse
import copy
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import hf_paged
from benchmarks import report, workloads
from benchmarks.engines import generate, run_paged, run_stock
from benchmarks.workloads import Workload
from hf_paged.patches.runtime import require_runtime

MIB = 1 << 20


def peak_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) // MIB


def in_fresh_process(*task: object, **environment: str) -> Any:
    command = [sys.executable, "-m", "benchmarks.footprint", *sys.argv[1:], "--child", *map(str, task)]
    result = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(result.stdout.splitlines()[-1])


def child(arguments: argparse.Namespace) -> Any:
    task, *details = arguments.child
    if task == "queue":
        config = LlamaConfig(
            vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4
        )
        model = report.enable(AutoModelForCausalLM.from_config(config).eval(), prefix_cache=False)
        prompts = torch.randint(3, 256, (int(details[0]), 32)).tolist()
        run_paged(model, Workload("warm-up", prompts[:300], 16))
        before = peak_mib()
        return {"seconds": run_paged(model, Workload("queue", prompts, 16)).seconds, "added_mib": peak_mib() - before}
    model, tokenizer = report.load(arguments)
    if task == "start":
        start = time.perf_counter()
        generate(report.enable(model), Workload("first", [], 1), workloads.build("single", tokenizer, None).prompts)
        return time.perf_counter() - start
    workload = workloads.build(details[0], tokenizer, arguments.data)
    if details[1] == "paged":
        run_paged(report.enable(model), workload)
    else:  # its peak is set by the batch with the longest prompts, so that one alone gives a lower bound
        size = max(1, int(details[1]) // workload.settings.get("num_return_sequences", 1))
        longest = sorted(workload.prompts, key=len)[-size:]
        run_stock(model, Workload("", longest, workload.max_new_tokens, workload.settings), size, 0)
    return peak_mib()


def start_up(arguments: argparse.Namespace) -> Any:
    with tempfile.TemporaryDirectory() as empty:
        cold, *warm = (in_fresh_process("start", HF_PAGED_CACHE=empty) for _ in range(4))
    return {"cold_seconds": cold, "warm_seconds": statistics.median(warm)}


def memory(arguments: argparse.Namespace) -> Any:
    engines = {"hf_paged": "paged"} | {f"stock, {size} rows": size for size in arguments.batch_sizes}
    return {
        name: {engine: in_fresh_process("memory", name, setting) for engine, setting in engines.items()}
        for name in ("instruct", "sample")
    }


def queue(arguments: argparse.Namespace) -> Any:
    return {count: in_fresh_process("queue", count) for count in (1000, 3000, 10000)}


def change_check(arguments: argparse.Namespace) -> Any:
    model, tokenizer = report.load(arguments)
    workload = workloads.build("single", tokenizer, arguments.data)
    call = statistics.median(run_paged(report.enable(model), workload).seconds for _ in range(3))
    check = statistics.median(timeit.repeat(require_runtime(model).prepare, number=1, repeat=21))
    return {"check_seconds": check, "single_seconds": call, "share": check / call}


@torch.no_grad()
def precision(arguments: argparse.Namespace) -> Any:
    """The RMS error of the logits against the same weights in fp32, over a prefill and then single steps."""
    model, tokenizer = report.load(arguments)
    prompts = [
        torch.tensor([p], device=model.device) for p in workloads.build("sample", tokenizer, arguments.data).prompts
    ]
    results = {}
    for dtype in (torch.bfloat16, torch.float16):
        stock = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(model.device)
        exact, paged = copy.deepcopy(stock).float(), report.enable(copy.deepcopy(stock))
        errors: dict[str, list[torch.Tensor]] = {"stock": [], "hf_paged": []}
        for ids in prompts[:4]:
            cache, expected = hf_paged.PagedCache(paged), exact(ids).logits[0]
            parts = ids[:, :-8], *ids[:, -8:].split(1, dim=1)
            errors["hf_paged"].append(torch.cat([paged(p, past_key_values=cache).logits[0] for p in parts]) - expected)
            errors["stock"].append(stock(ids).logits[0] - expected)
        assert hf_paged.stats(paged).route == "lockstep"
        results[str(dtype)] = {name: float(torch.cat(parts).square().mean().sqrt()) for name, parts in errors.items()}
    return results


def main() -> None:
    measures = {function.__name__: function for function in (start_up, memory, queue, change_check, precision)}
    parser = report.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[32], help="rows, for stock's peak memory")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(child(arguments)))
        return
    results = {}
    for name in arguments.only:
        results[name] = measures[name](arguments)
        print(name, json.dumps(results[name]), flush=True)
    report.save(arguments, results)


if __name__ == "__main__":
    main()
