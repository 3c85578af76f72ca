"""One long-lived engine per model: add, step, abort. `generate`, the text API and caches are its clients."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from hf_paged.core.scheduler import Scheduler
from hf_paged.core.types import CacheSpec, Chunk, Counters, Request, StepPlan
from hf_paged.engine import memory, overlap
from hf_paged.engine.backoff import MemoryPressure
from hf_paged.engine.capacity import Capacity
from hf_paged.engine.cost import StepCost
from hf_paged.engine.eviction import evict_if_due
from hf_paged.engine.forking import go_serial_if_forked
from hf_paged.engine.graphs import DecodeGraphs
from hf_paged.engine.jobs import Call, Job
from hf_paged.engine.runner import Context, build_step
from hf_paged.engine.storage import Layer
from hf_paged.engine.store import Store
from hf_paged.engine.transfer import run_on_pools
from hf_paged.engine.turns import Turns, exclusive
from hf_paged.engine.virtual import VirtualStore
from hf_paged.engine.world import World
from hf_paged.errors import CapacityError, is_out_of_memory
from hf_paged.options import Options

R = TypeVar("R")

MAX_BATCH_TOKENS = {"cpu": 512}
MAX_BATCH_TOKENS_ELSEWHERE = 4096
PAUSE_SECONDS = 1.0  # with no step for this long, nobody is waiting for an engine's work


class Engine:
    def __init__(
        self, layers: Sequence[Layer], options: Options, account: memory.Account, counters: Counters, world: World
    ) -> None:
        self.layers = layers
        self.options = options
        self.account = account
        self.counters = counters
        self.world = world
        windows = tuple(dict.fromkeys(layer.window for layer in layers))
        kv_budget = options.kv_budget if None in windows else None  # a window keeps within the budget by itself
        self.spec = CacheSpec(options.tokens_per_block, windows, options.num_blocks, kv_budget)
        self.store = self._new_store()
        budget = options.max_batch_tokens or MAX_BATCH_TOKENS.get(
            layers[0].spec.device.type, MAX_BATCH_TOKENS_ELSEWHERE
        )
        self._pressure = MemoryPressure(account, budget, options.running_limit)
        self.scheduler = Scheduler(self.store.tables, budget, options.running_limit, self._should_swap, counters)
        self._devices = device, *others = list(dict.fromkeys(layer.spec.device for layer in layers))
        self.overlaps = device.type in overlap.OVERLAPPED_DEVICES and not others and world.size == 1
        self.chosen: overlap.Chosen | None = None
        self.graphs = DecodeGraphs(self.store)
        self._turns = Turns()
        self._is_torn = False
        self._dropped: deque[Iterable[Job]] = deque()
        self._scratch: dict[Any, Any] = {}
        self._cost = StepCost()
        self._squeezed = False  # idle memory has been given back for a stuck request, and no step has run since
        self._stepped_at = 0.0
        self._paused = False  # it has work, such as a stream that is not being read, but has given up its blocks
        memory.register(self)

    @property
    def busy(self) -> bool:
        return self.scheduler.has_work and not self._paused

    @property
    def capacity(self) -> Capacity:
        return Capacity(self.spec, self.options, [storage.charge.unit for storage in self.store.storages])

    # For clients, on any thread

    @exclusive
    def add(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            job.call.jobs[job] = None
            self.scheduler.add(job)

    def wait(self, done: Callable[[], bool]) -> None:
        """Run steps, for everybody, until `done`."""
        while not done():
            self.advance(done)

    def advance(self, done: Callable[[], bool]) -> None:
        """Run one step, or wait while other threads' steps get the work `done`."""
        self._turns.drive(lambda: self._take_turn(self._step), done)

    def abort(self, call: Call) -> None:
        self.drop_later(call.jobs)  # queued first, so that a second Ctrl-C cannot leak the blocks
        self.rest()

    def rest(self, wait: bool = True) -> None:
        """Give back memory if the engine is now idle. A finalizer must not `wait`, for a step or for other ranks."""
        if wait or self.world.size == 1:
            self.edit(self._trim_if_idle, wait)

    def drop_later(self, jobs: Iterable[Job]) -> None:
        """Safe in a finalizer, which may run on any thread and in the middle of a step."""
        self._dropped.append(jobs)

    @exclusive
    def count_blocks(self) -> int:
        return self.store.tables.num_in_use

    @exclusive
    def forget_prefixes(self) -> None:
        for pool in self.store.tables.pools:
            for block in list(pool.cached):
                pool.forget(block)

    @exclusive
    def release(self) -> None:
        """Forget cached prefixes, and give back all memory that no sequence holds."""
        self._scratch.clear()
        self.graphs.clear()
        self.store.shrink(self.scheduler, keep_prefixes=False)

    def vacate(self) -> None:
        """Make room for another model, also at the cost of parked rows, and of running ones that nobody drives."""
        if self.world.size == 1:  # the other ranks have not been asked
            self.edit(self._vacate, wait=False)

    def edit(self, work: Callable[[], R], wait: bool = True) -> R:
        """Run `work` between two steps. Without `wait`, it is skipped if the engine is taken, also by this thread."""
        results: list[Any] = [None]

        def collect_and_work() -> None:
            if self.world.size == 1:  # one rank may look in on its own, as `stats` does
                self._collect()
            results[0] = work()

        if not self._turns.is_mine:
            self._turns.edit(lambda: self._take_turn(collect_and_work), wait)
        elif wait:
            return work()
        return cast(R, results[0])

    def _take_turn(self, work: Callable[[], None]) -> None:
        """A turn that does not end well leaves the engine marked, and the next turn starts it afresh."""

        def marked() -> None:
            if self._is_torn:
                self._restart()
            self._is_torn = True
            work()
            self._is_torn = False

        go_serial_if_forked()
        run_on_pools(self._devices, marked)

    def _trim_if_idle(self) -> None:
        self._collect()
        if not self.busy:
            self._scratch.clear()
            self._pressure.reset()
            self.graphs.retry_deferred()
            try:
                self.store.shrink(self.scheduler, keep_prefixes=True)
            except Exception as error:
                if not is_out_of_memory(error) or self.world.size > 1:
                    raise
                self._restart()  # a smaller pool is a copy, for which there is no room
            for storage in self.store.storages:
                storage.frugal = False

    def _vacate(self) -> None:
        if time.monotonic() - self._stepped_at > PAUSE_SECONDS:
            self._settle()
            while self.scheduler.running:
                self.scheduler.preempt(self.scheduler.running[-1])
                self.store.apply(self.scheduler.take_moves())
            self._paused = True
        while self.scheduler.displace_parked():
            self.store.apply(self.scheduler.take_moves())
        self.release()

    # For jobs, within a step

    def finish(self, job: Job) -> None:
        self.scheduler.remove(job)
        job.call.num_finished += 1
        job.call.jobs.pop(job, None)

    def fail(self, call: Call, error: BaseException) -> None:
        call.error = call.error or error
        for job in list(call.jobs):
            self.finish(job)

    def count_generated(self, call: Call, count: int = 1) -> None:
        call.num_generated += count
        self.counters.generated_tokens += count

    def in_parts(self, choose: Callable[[Any], R], rows: Sequence[Any]) -> list[R]:
        """Work on the logits of some rows, a part of them at a time if memory is short."""
        return self._pressure.choices.run(choose, rows, lambda _: self._pressure.cap_pool())

    @contextmanager
    def blaming(self, call: Call) -> Iterator[None]:
        """An exception in here belongs to one call, whichever thread is driving."""
        try:
            yield
        except Exception as error:
            self.fail(call, error)

    # A step

    def _step(self) -> None:
        suspects: list[Job] = []  # whose fault an error would be
        self._paused = False
        try:
            self._collect()
            self.scheduler.max_batch_tokens = self._pressure.forwards.limit
            plan = self.scheduler.schedule()
            suspects = jobs = cast(list[Job], [chunk.request for chunk in plan.chunks])
            self.store.apply(plan.moves)
            if plan.chunks:
                for job, chunk in zip(jobs, plan.chunks, strict=True):
                    suspects = [job]
                    job.check(chunk)
                suspects, start = jobs, time.perf_counter()
                logits = self._run(jobs[0].context, plan)
                self._settle()
                self._deliver(jobs, plan, logits)
                self._cost.record(plan, time.perf_counter() - start)
                if len(logits) and self.chosen is None:
                    self._pressure.note_progress()
            elif self.chosen is not None:
                self._settle()  # these tokens may end the job that is stuck
            elif isinstance(plan.stuck, Job):
                self._unstick(plan.stuck)
        except BaseException as error:
            self.world.report(error)
            if not isinstance(error, Exception):
                raise
            if is_out_of_memory(error):
                self._pressure.cap_pool(0.5)
            self._restart()
            self._recover(error, suspects)
        self._stepped_at = time.monotonic()

    def _run(self, context: Context, plan: StepPlan) -> Tensor:
        chosen = self.chosen.tokens if self.chosen else None

        def forward(chunks: tuple[Chunk, ...]) -> Tensor:
            self.world.agree("the tokens of a step", lambda: [(s.tokens[a:b], a) for _, s, a, b in chunks])
            with self.world.bounded():
                replayed = self.graphs.replay(context, chunks, self.store, chosen, self.scheduler.num_queued)
                if replayed is not None:
                    return replayed
                return context.run(build_step(chunks, self.store, self._scratch, chosen))

        def on_failure(error: Exception) -> None:
            self.world.report(error)
            self._pressure.cap_pool()

        # A chunk reads only what earlier ones have written, and writing it again does no harm.
        parts = self._pressure.forwards.run(forward, plan.chunks, on_failure, _num_tokens, _halves)
        logits = parts[0] if len(parts) == 1 else torch.cat(parts)
        self.scheduler.commit(plan)
        self._squeezed = False
        if self.spec.kv_budget:
            for chunk in plan.chunks:
                evict_if_due(self.store.storages[self.spec.windows.index(None)], self.store.tables, chunk.sequence)
        return logits

    def _settle(self) -> None:
        if self.chosen is not None:
            self.chosen.settle()
            self.chosen = None
            self._pressure.note_progress()

    def _deliver(self, jobs: list[Job], plan: StepPlan, logits: Tensor) -> None:
        kinds, counts = defaultdict(list), [chunk.num_logits for chunk in plan.chunks]
        for job, chunk, count, end in zip(jobs, plan.chunks, counts, accumulate(counts), strict=True):
            if count and job in job.call.jobs:
                kinds[type(job)].append((job, chunk, range(end - count, end)))
        for kind, items in kinds.items():
            own = _take(logits, [rows for _, _, rows in items])
            kind.consume(self, [job for job, _, _ in items], [chunk for _, chunk, _ in items], own)

    def _should_swap(self, request: Request) -> bool:
        if self.options.preemption != "auto":
            return self.options.preemption == "swap"
        return self.world.first(self._cost.favours_swapping(request, self.store))

    def _unstick(self, job: Job) -> None:
        """A job has the pool to itself and cannot go on: find it memory, wait for some, or fail it."""
        others = memory.other_tenants(self)
        if not self._squeezed:
            self._squeezed = True
            self._pressure.uncap_pool()
            for other in others:
                other.vacate()
            self.store.shrink(self.scheduler, keep_prefixes=False)
            for storage in self.store.storages:
                storage.frugal = len(self.store.storages) > 1
        elif self.world.size == 1 and any(other.busy for other in others) and self.capacity.would_fit_alone(job):
            self._restart()  # holding nothing while we wait, two models cannot block each other
            time.sleep(0.02)
        else:
            self._squeezed = False
            self.fail(job.call, self.capacity.outgrown(job.row, job))

    def _recover(self, error: Exception, jobs: list[Job]) -> None:
        """Decide whose failure a failed step was. The others recompute, and get the same tokens."""
        calls = list(dict.fromkeys(job.call for job in jobs))
        if is_out_of_memory(error) and self._pressure.may_restart():
            return
        if len(calls) > 1:
            for job in (job for call in calls for job in call.jobs):
                job.context = replace(job.context, alone=job.call)
        else:
            if is_out_of_memory(error):
                cause, error = error, CapacityError("out of memory: free some, or lower max_running or max_kv_memory")
                error.__cause__ = cause
            oldest = next(self.scheduler.requests(), None)
            for call in calls or ([oldest.call] if isinstance(oldest, Job) else []):
                self.fail(call, error)

    def _restart(self) -> None:
        """After a failure the blocks may be half written and the tables half edited, so both are thrown away."""
        self.chosen = None
        self.graphs.clear()
        for storage in self.store.storages + self.store.swaps:
            storage.resize(0)
        self._scratch.clear()
        self._squeezed = False
        self.store = self._new_store()
        known = cast(list[Job], [*self.scheduler.requests(), *self.scheduler.known])
        jobs = [job for call in dict.fromkeys(job.call for job in known) for job in call.jobs]
        self.scheduler.known.update(jobs)
        self.scheduler.restart(self.store.tables)
        for job in jobs:
            if job.recover():
                self.finish(job)
            else:
                self.scheduler.add(job)

    def _new_store(self) -> Store:
        kind = VirtualStore if self.layers[0].backend.contiguous_sequences else Store
        return kind(self.layers, self.spec, self.account, self.world, self.options.prefix_cache)

    def _collect(self) -> None:
        if self.world.size > 1:
            return self._collect_together()
        while self._dropped:
            for job in list(self._dropped[0]):
                self.finish(job)
            self._dropped.popleft()

    def _collect_together(self) -> None:
        """Finalizers run at a different time on each rank, so a job stays until all of them have dropped it."""
        dropped = {job for _ in range(len(self._dropped)) for job in list(self._dropped.popleft())}
        held = [job for job in self.scheduler.requests() if isinstance(job, Job)]
        everywhere = set.intersection(*self.world.gather({i for i, job in enumerate(held) if job in dropped}))
        for job in (*dropped.difference(held), *(held[index] for index in sorted(everywhere))):
            self.finish(job)
            dropped.discard(job)
        if dropped:
            self._dropped.append(dropped)


def _take(logits: Tensor, spans: list[range]) -> Tensor:
    """By slices, since a list of indices would have to be uploaded, and the host would wait for that."""
    if sum(map(len, spans)) == len(logits):
        return logits
    merged = spans[:1]
    for span in spans[1:]:
        merged[-1:] = [range(merged[-1].start, span.stop)] if merged[-1].stop == span.start else [merged[-1], span]
    return torch.cat([logits[span.start : span.stop] for span in merged])


def _num_tokens(chunks: tuple[Chunk, ...]) -> int:
    return sum(chunk.end - chunk.start for chunk in chunks)


def _halves(chunks: tuple[Chunk, ...]) -> tuple[tuple[Chunk, ...], tuple[Chunk, ...]]:
    first, second, room = [], [], (_num_tokens(chunks) + 1) // 2
    for chunk in chunks:
        middle = min(chunk.end, chunk.start + room)
        room -= middle - chunk.start
        if middle > chunk.start:
            first.append(chunk._replace(end=middle))
        if middle < chunk.end:
            second.append(chunk._replace(start=middle))
    return tuple(first), tuple(second)
