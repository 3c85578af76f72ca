"""How `benchmarks.gpu` shares out its time, and warms up and measures each engine."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import transformers

import hf_paged
from benchmarks import gpu_shapes
from benchmarks.engines import Run, Unfinished, batching_manager, generate, generate_each, run_manager, timed
from benchmarks.gpu_traffic import Traffic, all_traffic
from benchmarks.workloads import Workload
from hf_paged.errors import is_out_of_memory

Result = dict[str, Any]

TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 512, "head_dim": 16}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
STOCK_ROWS = 16, 32, 64, 128, 256
TRIAL_TOKENS = 6
REHEARSAL_SCALE = 64  # divides the lengths, and the numbers of rows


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
