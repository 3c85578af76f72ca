"""Where a workload's time goes: each stage of a call, less the stages within it, in the median of several runs."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks import report, workloads
from benchmarks.engines import run_paged
from hf_paged.core.scheduler import Scheduler
from hf_paged.engine.engine import Engine
from hf_paged.engine.forward_batch import BatchKey
from hf_paged.kernels.cpu.launch import Workspace
from hf_paged.kernels.cpu.launcher import TableLauncher
from hf_paged.patches.guard.guard import ModelGuard
from hf_paged.patches.model.addresses import AddressWatch
from hf_paged.patches.runtime import Runtime

STAGES = {
    "Native kernels": (Workspace, "run"),
    "Python that launches the tables": (TableLauncher, "__call__"),
    "The rest of the forward": (BatchKey, "run"),
    "Choosing tokens": (Engine, "_update"),
    "Scheduling, and growing the pool": (Scheduler, "schedule"),
    "The rest of a step": (Engine, "_step"),
    "The check for a changed model": (Runtime, "prepare_after_check"),
    "The check for patches of generate": (Runtime, "check_generate"),
    "The check for moved weights, at each step": (AddressWatch, "read"),
    "The pass over the weights": (ModelGuard, "read_values"),
}
REST = "The rest of the call"


class Stopwatch:
    """Timers around a few calls a step. A profiler would inflate the Python that they are meant to measure."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.reset()

    def reset(self) -> None:
        self.seconds, self.open = dict.fromkeys([*STAGES, REST], 0.0), [REST]

    def around(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            self.open.append(name)
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                seconds = time.perf_counter() - start
                self.seconds[self.open.pop()] += seconds
                self.seconds[self.open[-1]] -= seconds

        return timed


def main() -> None:
    parser = report.parser(__doc__)
    names = workloads.STANDARD + workloads.EXTRA
    parser.add_argument("--workloads", nargs="+", choices=names, default=["instruct", "sample", "single", "one-token"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model, tokenizer = report.load(arguments)
    report.enable(model)
    stopwatch = Stopwatch()
    for stage, (owner, method) in STAGES.items():
        setattr(owner, method, stopwatch.around(stage, getattr(owner, method)))
    results = {}
    for name in arguments.workloads:
        workload, runs = workloads.build(name, tokenizer, arguments.data), []
        for _ in range(arguments.rounds):
            stopwatch.reset()
            total = run_paged(model, workload).seconds
            runs.append(stopwatch.seconds | {REST: stopwatch.seconds[REST] + total, "Total": total})
        results[name] = {stage: 1e3 * statistics.median(run[stage] for run in runs) for stage in runs[0]}
    rows = [[stage, *(f"{times[stage]:,.1f}" for times in results.values())] for stage in (*STAGES, REST, "Total")]
    print(report.table(["ms", *results], rows))
    report.save(arguments, results)


if __name__ == "__main__":
    main()
