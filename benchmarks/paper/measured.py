"""The timed experiments, on the real engine. They need a quiet machine, and size themselves to a time limit."""

import copy
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks import report as common
from benchmarks.paper.policies import PAGED, SYSTEMS
from benchmarks.paper.real import RealServer
from benchmarks.paper.report import Curves, Report, Row
from benchmarks.paper.serving import Run, serve
from benchmarks.paper.simulator import UNLIMITED, Setup, simulate
from benchmarks.paper.workloads import MAX_LENGTH, Query, at_rate, closed_loop, poisson, synthetic
from hf_paged.options import BLOCK_SIZES

SHRINK = 8  # ShareGPT-like lengths are divided by this
SETUP = Setup(slots=512, longest=MAX_LENGTH // SHRINK, max_batch_tokens=512)
USERS = (1, 2, 4, 8, 16, 32)
LOADS = (0.25, 0.5, 0.75, 1.0)  # of the rate that hf_paged serves with a full queue
PREEMPTIONS = ("recompute", "swap")
ABLATION_ROWS, ABLATION_CONTEXT = 8, 256
ROUNDS = 3  # in which the settings of an ablation take turns
PERCENTILES = (50, 95, 99)


def queries(count: int) -> list[Query]:
    return synthetic("sharegpt", count, SHRINK)


class Measurements:
    def __init__(self, model: Any, deadline: float) -> None:
        self.deadline = deadline
        self.model = model
        self.setup = SETUP
        self.tables: dict[str, list[Row]] = defaultdict(list)
        self.curves: dict[str, Curves] = defaultdict(lambda: defaultdict(dict))

    def server(self, **options: Any) -> RealServer:
        """On a copy of the model, so that several can take turns."""
        return RealServer(copy.deepcopy(self.model), self.deadline, max_batch_tokens=SETUP.max_batch_tokens, **options)

    def run_all(self) -> bool:
        """Returns whether everything ended in time. Each part takes its share of the time that is left."""
        try:
            self.warm_up()
            self.concurrency(0.17)
            self.block_sizes(0.08)
            self.preemption(0.14)
            self.serving(0.8)
        except TimeoutError:
            return False
        return True

    def warm_up(self) -> None:
        """The first pass tunes the kernels. The second gives rough costs, by which the next part is sized."""
        server = self.server()
        for _ in range(2):
            for rows, length in ((1, 8), (8, 2), (32, 2), (4, 64)):
                serve(server, [Query([100 + row] * length, 4) for row in range(rows)])
            self.setup = replace(SETUP, costs=server.fit_costs())

    def affordable(self, share: float, runs: Callable[[int], list[Run]], tried: int = 32) -> int:
        """How many queries fit in a share of the time left, by simulating the runs."""
        seconds = sum(run.busy_seconds for run in runs(tried))
        return max(2, min(500, int(tried * share * (self.deadline - time.monotonic()) / seconds)))

    def concurrency(self, share: float) -> None:
        """With no cap on the KV. Its steps are what the cost model is fitted to."""

        def sessions(count: int, users: int) -> list[Query]:
            total = round(count * users**0.6)  # so that each level takes about as long
            return closed_loop(queries(max(2 * users, total)), users)

        roomy, server = replace(self.setup, slots=UNLIMITED), self.server()
        count = self.affordable(share, lambda n: [simulate(roomy, PAGED, sessions(n, users)) for users in USERS], 12)
        for users in USERS:
            run = serve(server, sessions(count, users))
            row: Row = {"Users": users, "Requests": len(run.tickets), "Tokens/s": run.tokens_per_second}
            for name, seconds in (("First token", run.first_token_seconds), ("Next token", run.next_token_seconds)):
                for rank, value in zip(PERCENTILES, np.percentile(seconds, PERCENTILES).tolist(), strict=True):
                    row[f"{name} p{rank} (ms)"] = self.curves[name][f"p{rank}"][users] = 1e3 * value
            self.tables["measured-concurrency"].append(row)
        self.setup = replace(SETUP, costs=server.fit_costs())
        costs = self.setup.costs._asdict()
        self.tables["measured-costs"].append({f"Per {name} (µs)": 1e6 * cost for name, cost in costs.items()})

    def block_sizes(self, share: float) -> None:
        """The time of a decode step, and of one that first takes every row's blocks away."""
        prefills = (1 + ROUNDS) * len(BLOCK_SIZES) * ABLATION_ROWS * self.setup.costs.token
        context = int(min(ABLATION_CONTEXT, max(4, share * (self.deadline - time.monotonic()) / max(prefills, 1e-9))))
        servers = {size: self.server(block_size=size) for size in BLOCK_SIZES}
        prompts = [Query([100 + row] * context, 128) for row in range(ABLATION_ROWS)]
        outputs = {size: [server.add(query)[0] for query in prompts] for size, server in servers.items()}
        rows: dict[int, Row] = {size: {"Block size": size, "Context": context} for size in servers}
        for name, swap, repeats in (("Decode", None, 10), ("Swap", True, 3), ("Recompute", False, 1)):
            turns = [
                {size: _time_next_token(server, outputs[size], swap) for size, server in servers.items()}
                for _ in range(repeats * ROUNDS)
            ]
            for size, row in rows.items():
                seconds = statistics.median(turn[size] for turn in turns)
                row[f"{name} (ms)"] = self.curves["Block size"][name][size] = 1e3 * seconds
        self.tables["measured-block-size"] += rows.values()

    def preemption(self, share: float) -> None:
        """All requests at once, in the capped pool."""
        runs = ROUNDS * len(PREEMPTIONS)
        count = self.affordable(share, lambda n: [simulate(self.setup, PAGED, queries(n))] * runs)
        cap = {"block_size": SETUP.block_size, "num_blocks": SETUP.num_blocks(PAGED)}
        servers = {mode: self.server(preemption=mode, **cap) for mode in PREEMPTIONS}
        turns = [{mode: serve(server, queries(count)) for mode, server in servers.items()} for _ in range(ROUNDS)]
        for mode, server in servers.items():
            rate, counters = (
                statistics.median(turn[mode].tokens_per_second for turn in turns),
                server.scheduler.counters,
            )
            totals = {
                "Preemptions": counters.preemptions,
                "Swapped blocks": counters.swapped_blocks,
                "Computed tokens": counters.computed_tokens,
            }
            row = {"preemption": mode, "Requests": count, "Tokens/s": rate}
            self.tables["measured-preemption"].append(row | {name: total // ROUNDS for name, total in totals.items()})

    def serving(self, share: float) -> None:
        """Poisson arrivals. Every run is also simulated, with costs that were fitted to other runs."""
        capacity = 200 / simulate(self.setup, PAGED, queries(200)).busy_seconds
        rates = [load * capacity for load in LOADS]

        def arrivals(count: int, rate: float) -> list[Query]:
            return at_rate(poisson(queries(count)), rate)

        count = self.affordable(
            share, lambda n: [simulate(self.setup, system, arrivals(n, rate)) for system in SYSTEMS for rate in rates]
        )
        servers = {
            system: self.server(
                block_size=SETUP.block_size, num_blocks=SETUP.num_blocks(system), preemption="recompute"
            )
            for system in reversed(SYSTEMS)
        }
        runs = {
            (system, rate): serve(server, arrivals(count, rate), SETUP.baseline(system))
            for rate in rates
            for system, server in servers.items()
        }
        for system in servers:
            row: Row = {"System": system, "Requests": count}
            busy_errors, latency_errors = [], []
            for rate in rates:
                run = runs[system, rate]
                model = simulate(self.setup, system, arrivals(count, rate))
                row[f"At {rate:.3g} requests/s (ms/token)"] = 1e3 * run.normalized_latency
                self.curves["Measured"][system][rate] = run.normalized_latency
                self.curves["Simulation, fitted costs"][system][rate] = model.normalized_latency
                busy_errors.append(100 * (model.busy_seconds / run.busy_seconds - 1))
                latency_errors.append(100 * (model.normalized_latency / run.normalized_latency - 1))
            last = {"Batch at the top rate": run.mean_batch, "Tokens/s at the top rate": run.tokens_per_second}
            self.tables["measured-serving"].append(row | last)
            errors = {"Error in busy time": _span(busy_errors), "Error in normalized latency": _span(latency_errors)}
            self.tables["measured-check"].append({"System": system} | errors)


def _time_next_token(server: RealServer, outputs: list[Sequence[int]], swap: bool | None = None) -> float:
    """Until every row has one more token. Unless `swap` is None, all are preempted first."""
    began, lengths, scheduler = time.perf_counter(), [len(output) for output in outputs], server.scheduler
    if swap is not None:
        scheduler.swaps = swap
        for group in scheduler.running[::-1]:
            scheduler.preempt(group)
    while any(len(output) == length for output, length in zip(outputs, lengths, strict=True)):
        server.step()
    return time.perf_counter() - began


def _span(percentages: list[float]) -> str:
    return f"{min(percentages):+.0f}% to {max(percentages):+.0f}%"


def measured(report: Report, model: Any, deadline: float) -> None:
    results = Measurements(model, deadline)
    complete = results.run_all()
    details = {"kind": "measured", "model": model.name_or_path, "complete": complete, "slots": SETUP.slots}
    report.save("measured", results.tables, **details, machine=common.machine(), curves=results.curves)
    plots = {
        "serving": (["Measured", "Simulation, fitted costs"], "requests/s", "normalized latency (s/token)"),
        "concurrency": (["First token", "Next token"], "users", "ms"),
        "block-size": (["Block size"], "block size", "ms until every row has its next token"),
    }
    for name, (titles, x, y) in plots.items():
        if titles[0] in results.curves:
            report.plot(f"measured-{name}", {title: results.curves[title] for title in titles}, x, y)
    if not complete:
        raise SystemExit("Time ran out, so the results are partial. Use a quieter machine, or raise --seconds.")
