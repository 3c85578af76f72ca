"""hf_paged against itself: with torchao's int8 weights, and with one of the cores taken by another process."""

import contextlib
import copy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import hf_paged
from benchmarks import report, workloads
from benchmarks.engines import Run, run_paged
from benchmarks.workloads import Workload
from hf_paged.kernels.cpu.threads import LIMIT_SECONDS

USUAL = "as usual"


def quantized(model: Any) -> Any:
    """Every linear layer, the head included."""
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = copy.deepcopy(model)
    quantize_(model, Int8WeightOnlyConfig())
    return model


def run_on_fewer_threads(model: Any, workload: Workload) -> Run:
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads - 1))
    try:
        return run_paged(model, workload)
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def core_taken() -> Iterator[None]:
    command = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout is not None
            process.stdout.readline()
            yield
        finally:
            process.kill()


def after_a_rest(run: Callable[[Workload], Run], workload: Workload) -> float:
    time.sleep(LIMIT_SECONDS)  # of the run before, on how many cores there are
    return run(workload).rate


def main() -> None:
    parser = report.parser(__doc__)
    names = workloads.STANDARD + workloads.EXTRA
    parser.add_argument("--workloads", nargs="+", choices=names, default=["single-128", "sample"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    model, tokenizer = report.load(arguments)
    narrow, model = report.enable(quantized(model)), report.enable(model)
    conditions: dict[str, Callable[[Workload], Run]] = {
        USUAL: partial(run_paged, model),
        "int8": partial(run_paged, narrow),
        "one thread fewer": partial(run_on_fewer_threads, model),
        "one core taken": core_taken()(partial(run_paged, model)),
    }
    results, rows = {}, []
    for name in arguments.workloads:
        workload = workloads.build(name, tokenizer, arguments.data)
        for run in list(conditions.values())[:-1]:  # the kernels' choices are timed on a quiet machine
            run(replace(workload, max_new_tokens=2))
        rounds = [
            {each: after_a_rest(run, workload) for each, run in conditions.items()} for _ in range(arguments.rounds)
        ]
        ratios = [statistics.median(rates[each] / rates[USUAL] for rates in rounds) for each in conditions]
        results[name] = rounds
        rows.append([name, *(f"{ratio:.2f}" for ratio in ratios[1:])])
    assert hf_paged.stats(narrow).fused > 0.9, hf_paged.stats(narrow)
    print(report.table(["Times the usual rate", *list(conditions)[1:]], rows))
    report.save(arguments, results)


if __name__ == "__main__":
    main()
