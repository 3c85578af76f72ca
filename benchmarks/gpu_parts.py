"""The parts of `benchmarks.gpu`: what each runs, and its time limit."""

import importlib
import importlib.util
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import kernel, report
from benchmarks.gpu_families import run_families
from benchmarks.gpu_measuring import (
    Pairs,
    Task,
    guarded,
    measure_compiled,
    measure_each,
    measure_generate_batch,
    measure_ours,
    measure_stock,
    random_model,
)
from benchmarks.gpu_traffic import all_traffic
from hf_paged.session.pickling import portable

# The usual set-ups come first, as they say the most if time runs out.
TESTS = (
    "gpu/test_setups.py",
    "gpu/test_real_widths.py",
    "kernels/test_triton.py",
    "kernels/test_triton_fusions.py",
    "gpu",
)
# The workloads in order, each with its share of the time that is left by then.
SHARES = {"sharegpt": 2 / 3, "single": 1 / 4, "instruct": 1 / 3, "fewshot": 1 / 3, "sample": 1 / 2, "beam": 0.9}


class CannotRehearse(Exception):
    """The part needs a real GPU."""


class Tally:
    """A pytest plugin that saves each outcome as it comes."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.counts: Counter[str] = Counter()
        self.failures: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self.failures[report.nodeid] = report.longreprtext[-3000:]
            self.task.save("failures", self.failures)
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
            self.task.save("counts", dict(self.counts))

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.task.save("failures", {report.nodeid: report.longreprtext[-3000:]})


def run_tests(task: Task) -> None:
    import pytest

    paths = (Path(__file__).parents[1] / "tests" / name for name in TESTS)
    files = dict.fromkeys(file for path in paths for file in sorted(path.glob("test_*.py")) or [path])
    arguments = ["-q", "--tb=short", "-p", "no:cacheprovider", *map(str, files)]
    if task.rehearsal:
        arguments += ["-k", "test_graphs or test_supported_layers"]
    elif importlib.util.find_spec("xdist"):  # most of the time goes to compiling kernels, on one core each
        arguments += ["-n", str(min(16, os.cpu_count() or 1))]
    if code := pytest.main(arguments, plugins=[Tally(task)]):
        raise RuntimeError(f"pytest ended with code {int(code)}")


def run_ours(task: Task) -> None:
    measure_each(task, measure_ours, report.enable(random_model(task, "Llama-8B")), SHARES)


def run_kernel(task: Task) -> None:
    if task.rehearsal:
        kernel.COLD_BYTES = 2**12
    for case in kernel.GPU_CASES:
        if task.rehearsal:
            case = kernel.Case(case.name, min(case.sequences, 2), min(case.new, 32), 32, min(case.shared, 16))
        report = kernel.run(device="cuda", cases=[case], rounds=1 if task.rehearsal else 15)
        task.save(case.name, report["cases"][0] | {"copy_gb_per_s": report["copy_gb_per_s"]})


def run_stock(task: Task) -> None:
    measure_each(task, measure_stock, random_model(task, "Llama-8B"), SHARES)


def run_generate_batch(task: Task) -> None:
    measure_each(task, measure_generate_batch, random_model(task, "Llama-8B"), {"sharegpt": 0.85, "instruct": 0.8})


def run_compile(task: Task) -> None:
    if task.rehearsal:
        raise CannotRehearse("torch.compile needs a real GPU")
    measure_each(task, measure_compiled, random_model(task, "Llama-8B"), {"single": 1})


def run_tiles(task: Task) -> None:
    tiles = importlib.import_module("benchmarks.tiles")
    seconds = 0 if task.rehearsal else task.seconds_left - 8  # its last trial may start then, and must still compile
    report = tiles.run("cuda", seconds, small=task.rehearsal)
    task.save("sweep", report)
    print(tiles.table(report), flush=True)


def run_setups(task: Task) -> None:
    importlib.import_module("benchmarks.gpu_setups").run_setups(task)


def run_small(task: Task) -> None:
    """Ours and stock take turns. The ShareGPT-like workload is last, as stock needs longer for it than for the rest."""
    stock = random_model(task, "SmolLM2-135M")
    paged = report.enable(portable(stock))  # over the same weights
    longest, *others = all_traffic(task.scale).values()
    if task.rehearsal:
        others = others[:1]
    pairs = Pairs(task)
    for traffic in (*others, longest):
        share = 1 / 2 if traffic is longest else 1 / 6
        guarded(measure_ours, paged, traffic, pairs.slot(traffic.name, "ours", share))
        guarded(measure_stock, stock, traffic, pairs.slot(traffic.name, "stock", share))


class Part(NamedTuple):
    run: Callable[[Task], None]
    seconds: int  # its process's start included


PARTS = {
    "tests": Part(run_tests, 180),
    "ours": Part(run_ours, 95),
    "setups": Part(run_setups, 80),
    "kernel": Part(run_kernel, 25),
    "stock": Part(run_stock, 200),
    "generate_batch": Part(run_generate_batch, 70),
    "compile": Part(run_compile, 100),
    "tiles": Part(run_tiles, 35),
    "small": Part(run_small, 150),
    "families": Part(run_families, 200),
}
