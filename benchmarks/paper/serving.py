"""Feeds queries to a server, real or simulated, and keeps the clock.

The clock advances by the seconds that the server reports, and jumps over idle time. Nothing sleeps.
"""

import heapq
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

import numpy as np

from benchmarks.paper.policies import Baseline
from benchmarks.paper.workloads import Query
from hf_paged.core.scheduler import Scheduler


class Server(Protocol):
    scheduler: Scheduler

    def add(self, query: Query) -> tuple[Sequence[int], float]:
        """Returns the list that the query's output will grow in, and the seconds taken."""

    def step(self) -> float:
        """Returns the seconds taken."""


@dataclass
class Ticket:
    query: Query
    arrival: float
    output: Sequence[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # of each output token


@dataclass
class Run:
    tickets: list[Ticket] = field(default_factory=list)
    busy_seconds: float = 0.0
    batch_seconds: float = 0.0  # the integral of the requests that decode, over busy time
    # Summed over the steps at which a request waits, so that memory is what limits the batch
    full_steps: int = 0
    full_batches: int = 0
    filled_slots: int = 0
    allocated_slots: int = 0

    @property
    def normalized_latency(self) -> float:
        return float(np.mean([(t.times[-1] - t.arrival) / len(t.times) for t in self.tickets]))

    @property
    def mean_batch(self) -> float:
        return self.batch_seconds / self.busy_seconds

    @property
    def tokens_per_second(self) -> float:
        return sum(len(ticket.times) for ticket in self.tickets) / self.busy_seconds

    @property
    def first_token_seconds(self) -> list[float]:
        return [ticket.times[0] - ticket.arrival for ticket in self.tickets]

    @property
    def next_token_seconds(self) -> list[float]:
        return [gap for ticket in self.tickets for gap in np.diff(ticket.times)]


def serve(server: Server, queries: list[Query], baseline: Baseline | None = None) -> Run:
    """First come, first served. With no `baseline`, the scheduler alone decides what runs."""
    run, now, order = Run(), 0.0, count()
    future = sorted((query.time, next(order), query) for query in queries)
    queue: deque[Ticket] = deque()
    active: list[Ticket] = []
    while future or queue or active:
        if not queue and not active:
            now = max(now, future[0][0])
        while future and future[0][0] <= now:
            time, _, query = heapq.heappop(future)
            queue.append(Ticket(query, time))
            run.tickets.append(queue[-1])
        seconds, was_running = 0.0, bool(active)
        while queue and (baseline is None or baseline.admit(queue[0].query, was_running)):
            active.append(queue.popleft())
            active[-1].output, taken = server.add(active[-1].query)
            seconds += taken
        seconds += server.step()
        now += seconds

        advanced = [ticket for ticket in active if len(ticket.output) > len(ticket.times)]
        for ticket in advanced:
            ticket.times.append(now)
            if len(ticket.times) == ticket.query.output_length:
                active[:] = [other for other in active if other is not ticket]
                if baseline is not None:
                    baseline.release(ticket.query)
                if follow_up := ticket.query.follow_up:
                    heapq.heappush(future, (now + follow_up.time, next(order), follow_up))
        run.busy_seconds += seconds
        run.batch_seconds += seconds * len(advanced)
        if queue or server.scheduler.waiting:
            _count_memory(run, server.scheduler, baseline)
    return run


def _count_memory(run: Run, scheduler: Scheduler, baseline: Baseline | None) -> None:
    run.full_steps += 1
    run.full_batches += len(scheduler.running)
    run.filled_slots += sum(group.sequences[0].num_computed for group in scheduler.running)
    tables = scheduler.tables
    run.allocated_slots += baseline.reserved if baseline else tables.num_in_use * tables.spec.block_size


def crossing(curve: dict[float, float], limit: float) -> float | None:
    """The rate at which latency first passes `limit`, interpolated. None if the curve does not show it."""
    points = sorted(curve.items())
    first = next((index for index, (_, latency) in enumerate(points) if latency > limit), 0)
    if not first:
        return None
    (low, below), (high, above) = points[first - 1 : first + 1]
    return low + (high - low) * (limit - below) / (above - below)
