"""The parts of `benchmarks.gpu`: their models and workloads, and how each engine is warmed up and measured."""

import gc
import importlib
import importlib.util
import math
import os
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import hf_paged
from benchmarks import gpu_shapes, kernel, report
from benchmarks.engines import Run, Unfinished, batching_manager, generate, generate_each, run_manager, timed
from benchmarks.workloads import Workload
from hf_paged.errors import is_out_of_memory
from hf_paged.session.pickling import portable

Result = dict[str, Any]

TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 512, "head_dim": 16}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
# The usual set-ups come first, as they say the most if time runs out.
TESTS = (
    "gpu/test_setups.py",
    "gpu/test_real_widths.py",
    "kernels/test_triton.py",
    "kernels/test_triton_fusions.py",
    "gpu",
)
MAX_LENGTH = 1024  # of a prompt, and of an output
STOCK_ROWS = 16, 32, 64, 128, 256
TRIAL_TOKENS = 6
# The workloads in order, each with its share of the time that is left by then.
SHARES = {"sharegpt": 2 / 3, "single": 1 / 4, "instruct": 1 / 3, "fewshot": 1 / 3, "sample": 1 / 2, "beam": 0.9}
REHEARSAL_SCALE = 64  # divides the lengths, and the numbers of rows


class CannotRehearse(Exception):
    """The part needs a real GPU."""


@dataclass(frozen=True)
class Task:
    """What a part is given."""

    deadline: float  # by `time.monotonic`; its process is killed then
    rehearsal: bool
    save: Callable[[str, Any], None]

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def scale(self) -> int:
        return REHEARSAL_SCALE if self.rehearsal else 1

    def portion(self, share: float, save: Callable[[Any], None]) -> "Slot":
        return Slot(time.monotonic() + share * self.seconds_left, 2 if self.rehearsal else 3, self.scale, save)


@dataclass(frozen=True)
class Slot:
    """The time for one engine on one workload. Its first round always runs, and later ones only if they fit."""

    deadline: float
    rounds: int
    scale: int
    save: Callable[[Result], None]

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def measure(self, run_round: Callable[[str], Run], **about: Any) -> None:
        """Save the median so far after each round. A round draws its prompts from the seed that it is given."""
        runs: list[Run] = []
        while len(runs) < self.rounds and (not runs or runs[-1].seconds < self.seconds_left):
            runs.append(run_round(f"round {len(runs)}"))
            rate = statistics.median(run.rate for run in runs)
            unfinished = any(isinstance(run, Unfinished) for run in runs)
            self.save(about | {"rate": rate, "unfinished": unfinished, "runs": list(map(asdict, runs))})


class Pairs:
    """Saves the results of hf_paged and of a peer side by side, for each case."""

    def __init__(self, task: Task) -> None:
        self.task, self.results = task, dict[str, Result]()

    def slot(self, case: str, engine: str, share: float) -> Slot:
        def save(result: Result) -> None:
            self.results.setdefault(case, {})[engine] = result
            self.task.save(case, self.results[case])

        return self.task.portion(share, save)


@dataclass(frozen=True)
class Traffic:
    """The lengths of a workload. Each round draws new tokens for them, so that every prefix cache is cold."""

    name: str
    prompt_lengths: list[int]  # in rising order
    output_lengths: list[int]
    shared: int = 0  # more tokens, which lead every prompt
    settings: dict[str, Any] = field(default_factory=lambda: {"do_sample": False})

    @property
    def rows_per_prompt(self) -> int:
        return int(self.settings.get("num_return_sequences", 1) * self.settings.get("num_beams", 1))

    @property
    def tokens(self) -> int:
        """Those that count: of beams, only the returned sequence."""
        return int(sum(self.output_lengths) * self.settings.get("num_return_sequences", 1))

    def draw(self, model: Any, seed: str) -> Workload:
        tokens = partial(random.Random(f"{self.name} {seed}").choices, range(1, model.config.vocab_size))
        stem = tokens(k=self.shared)
        prompts = [stem + tokens(k=length) for length in self.prompt_lengths]
        return Workload(self.name, prompts, max(self.output_lengths), self.settings)

    def batches(self, size: int) -> list["Traffic"]:
        """Stock's batches, from the middle length outwards.

        It may have time for only the first. That favours it, as the few longest prompts cost the most in padding.
        """
        starts = range(0, len(self.prompt_lengths), size)
        spans = [slice(start, start + size) for start in sorted(starts, key=lambda s: abs(s - starts[-1] / 2))]
        return [
            replace(self, prompt_lengths=self.prompt_lengths[s], output_lengths=self.output_lengths[s]) for s in spans
        ]


def spread(count: int, mean: int) -> list[int]:
    """Evenly spaced quantiles of an exponential distribution, capped and then stretched to this mean."""
    quantiles = [-math.log(1 - (index + 0.5) / count) for index in range(count)]
    stretch = float(mean)
    for _ in range(20):
        stretch *= mean / statistics.mean(min(MAX_LENGTH, stretch * quantile) for quantile in quantiles)
    return [max(1, min(MAX_LENGTH, round(stretch * quantile))) for quantile in quantiles]


def all_traffic(scale: int) -> dict[str, Traffic]:
    """ShareGPT's mean lengths, and those of the standard workloads."""

    def prompts(count: int, mean: int) -> list[int]:
        return spread(max(min(count, 2), count // scale), max(2, mean // scale))

    def uniform(name: str, count: int, mean: int, output: int, **more: Any) -> Traffic:
        lengths = prompts(count, mean)
        return Traffic(name, lengths, [max(2, output // scale)] * len(lengths), **more)

    # Ordering by multiples of the golden ratio gives any run of neighbouring prompts a typical mix of outputs.
    outputs = prompts(256, 338)
    order = sorted(range(len(outputs)), key=lambda index: index * (1 + math.sqrt(5)) / 2 % 1)
    traffic = [
        Traffic("sharegpt", prompts(256, 161), [outputs[index] for index in order]),
        uniform("single", 1, 84, 128),
        uniform("instruct", 64, 84, 128),
        uniform("fewshot", 32, 64, 32, shared=805 // scale),
        uniform("sample", 8, 84, 64, settings={"do_sample": True, "top_k": 0, "num_return_sequences": 8}),
        uniform("beam", 8, 84, 48, settings={"do_sample": False, "num_beams": 4}),
    ]
    return {each.name: each for each in traffic}


def random_model(task: Task, name: str) -> Any:
    transformers.logging.set_verbosity_error()
    return gpu_shapes.random_model(name, torch.bfloat16, **TINY if task.rehearsal else {})


def fits(action: Callable[[], object]) -> bool:
    """Run it. If memory runs out, free what it held and return False."""
    try:
        action()
        return True
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    gc.collect()
    torch.cuda.empty_cache()
    return False


def measure_ours(model: Any, traffic: Traffic, slot: Slot) -> None:
    def run_round(seed: str) -> Run:
        workload = traffic.draw(model, seed)
        if len(set(traffic.output_lengths)) > 1:
            run = timed(lambda: generate_each(model, workload, traffic.output_lengths))
        else:
            run = timed(lambda: generate(model, workload, workload.prompts))
        stats = hf_paged.stats(model)
        if (stats.route, stats.backend) != ("continuous", "triton"):
            slot.save({"status": "wrong route or backend", "route": stats.route, "backend": stats.backend})
            raise RuntimeError(f"{traffic.name} took route {stats.route} on backend {stats.backend}: {stats.reason}")
        return run

    def save(result: Result) -> None:
        after = hf_paged.stats(model)
        counters = "prompt_tokens", "cached_tokens", "preemptions"
        slot.save(result | {name: getattr(after, name) - getattr(warm, name) for name in counters})

    warm_up = run_round("warm-up")  # a whole round, to meet every kernel and graph
    warm = hf_paged.stats(model)
    replace(slot, save=save).measure(run_round, route=warm.route, backend=warm.backend, warm_up=asdict(warm_up))


def check_room(model: Any, tokens: int) -> None:
    """Finding out by trying would take many seconds of prefill."""
    config = model.config
    size = tokens * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
    if size + torch.cuda.memory_allocated() > 0.95 * torch.cuda.mem_get_info()[1]:
        raise MemoryError(f"no room for a cache of {size} bytes")


def estimate_stock(model: Any, batch: Traffic) -> float:
    """A batch's tokens per second, from a few steps at the context that it has halfway. All of it may take a minute."""
    steps = max(batch.output_lengths)
    width = batch.shared + max(batch.prompt_lengths)
    check_room(model, len(batch.prompt_lengths) * batch.rows_per_prompt * (width + steps))
    halfway = replace(batch, shared=batch.shared + steps // 2, output_lengths=[min(steps, TRIAL_TOKENS)])
    workload, times = halfway.draw(model, "trial"), []

    def note_time(*_: object) -> None:
        torch.cuda.synchronize()
        times.append(time.perf_counter())

    with model.register_forward_pre_hook(note_time):
        generate(model, workload, workload.prompts)
    note_time()
    prefill, *decodes = (end - start for start, end in pairwise(times))
    seconds = prefill * width / (width + steps // 2) + (steps - 1) * statistics.median(decodes)
    return batch.tokens / seconds


def try_stock(model: Any, traffic: Traffic, scale: int) -> Iterator[Result]:
    """Each batch size from small to large, without and with cuDNN's attention, which plans anew for each shape."""
    sizes = {min(max(1, rows // scale // traffic.rows_per_prompt), len(traffic.prompt_lengths)) for rows in STOCK_ROWS}

    def estimate(trial: Result) -> None:
        torch.backends.cuda.enable_cudnn_sdp(trial["cudnn"])
        trial["estimate"] = estimate_stock(model, traffic.batches(trial["batch_size"])[0])

    for size in sorted(sizes):
        for cudnn in (False, True):
            trial: Result = {"batch_size": size, "cudnn": cudnn}
            yield trial if fits(partial(estimate, trial)) else trial | {"status": "out of memory"}


def measure_stock(model: Any, traffic: Traffic, slot: Slot) -> None:
    """At the best setting of its trials, or at the next best if a whole batch does not fit."""

    def run_round(size: int, seed: str) -> Run:
        tokens, seconds, done = 0, 0.0, 0
        for batch in traffic.batches(size):
            workload = batch.draw(model, f"{seed} {done}")
            run = timed(partial(generate, model, workload, workload.prompts))
            tokens += batch.tokens
            seconds += run.seconds
            done += len(workload.prompts)
            if run.seconds > slot.seconds_left:
                break
        return Run(tokens, seconds, done / len(traffic.prompt_lengths))

    for cudnn in (False, True):
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        generate(model, Workload("warm-up", [], 2, traffic.settings), [[5, 6], [7]])
    trials = []
    for trial in try_stock(model, traffic, slot.scale):
        trials.append(trial)
        slot.save({"status": "only trials", "trials": trials})
    for trial in sorted((trial for trial in trials if "estimate" in trial), key=lambda trial: -trial["estimate"]):
        torch.backends.cuda.enable_cudnn_sdp(trial["cudnn"])
        setting = f"batches of {trial['batch_size']}, cuDNN {'on' if trial['cudnn'] else 'off'}"
        if fits(partial(slot.measure, partial(run_round, trial["batch_size"]), setting=setting, trials=trials)):
            return
        trial["status"] = "out of memory"
    slot.save({"status": "out of memory", "trials": trials})


def measure_one_batch(model: Any, traffic: Traffic, slot: Slot) -> None:
    """Stock on all the rows at once, with cuDNN's attention if that is faster on lengths that it has not seen."""

    def run_round(seed: str, own: Traffic = traffic) -> Run:
        workload = own.draw(model, seed)
        return timed(lambda: generate(model, workload, workload.prompts))

    def try_briefly(cudnn: bool) -> float:
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        run_round("warm-up", replace(traffic, output_lengths=[2]))
        return run_round("trial", replace(traffic, output_lengths=[min(TRIAL_TOKENS, *traffic.output_lengths)])).seconds

    cudnn = min((False, True), key=try_briefly)
    torch.backends.cuda.enable_cudnn_sdp(cudnn)
    slot.measure(run_round, setting=f"stock, cuDNN {'on' if cudnn else 'off'}")


def measure_generate_batch(model: Any, traffic: Traffic, slot: Slot) -> None:
    """One manager serves the warm-up and all rounds, so that setting it up is not timed."""
    with batching_manager(model, traffic.draw(model, "sizes"), traffic.output_lengths, 4096) as manager:

        def try_briefly(cudnn: bool, prompts: slice) -> float:
            torch.backends.cuda.enable_cudnn_sdp(cudnn)
            drawn = traffic.draw(model, f"trial {cudnn} {prompts}").prompts[prompts]
            return run_manager(manager, drawn, [TRIAL_TOKENS] * len(drawn), math.inf).seconds

        def run_round(seed: str) -> Run:
            return run_manager(manager, traffic.draw(model, seed).prompts, traffic.output_lengths, slot.seconds_left)

        for cudnn in (False, True):
            try_briefly(cudnn, slice(1))  # the warm-up
        cudnn = min((False, True), key=lambda cudnn: try_briefly(cudnn, slice(None, None, 8)))
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        slot.measure(run_round, setting=f"{model.config._attn_implementation}, cuDNN {'on' if cudnn else 'off'}")


def measure_compiled(model: Any, traffic: Traffic, slot: Slot) -> None:
    def run_round(seed: str) -> Run:
        workload = traffic.draw(model, seed)
        return timed(lambda: generate(model, workload, workload.prompts, cache_implementation="static"))

    warm_ups = [asdict(run_round(f"warm-up {index}")) for index in range(2)]  # to compile, and to record graphs
    if not hasattr(model, "_compiled_call"):
        raise RuntimeError("Transformers did not compile the model")
    slot.measure(run_round, warm_ups=warm_ups)


def guarded(measure: Callable[[Any, Traffic, Slot], None], model: Any, traffic: Traffic, slot: Slot) -> bool:
    if fits(partial(measure, model, traffic, slot)):
        return True
    slot.save({"status": "out of memory"})
    return False


def measure_each(
    task: Task,
    measure: Callable[[Any, Traffic, Slot], None],
    model: Any,
    shares: dict[str, float],
) -> None:
    """Each of these workloads gets its share of the time that is left. One that runs out of memory fails the part."""
    traffic, too_large = all_traffic(task.scale), []
    for name, share in shares.items():
        if not guarded(measure, model, traffic[name], task.portion(share, partial(task.save, name))):
            too_large.append(name)
    if too_large:
        raise MemoryError(f"out of memory in {', '.join(too_large)}")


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


def run_families(task: Task) -> None:
    importlib.import_module("benchmarks.gpu_families").run_families(task)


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
