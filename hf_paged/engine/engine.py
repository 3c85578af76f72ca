"""One long-lived engine for each model. A client submits a request and gets a handle; whoever waits runs the steps."""

import functools
import math
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import NamedTuple, TypeVar, cast

from torch import Tensor

from hf_paged.core.scheduler import Scheduler
from hf_paged.core.types import Counters, SequenceGroup, StepPlan
from hf_paged.engine.context import run_on_pools
from hf_paged.engine.decoding.updates import Decision
from hf_paged.engine.forward_batch import BatchKey, Model
from hf_paged.engine.model_runner import ModelRunner
from hf_paged.engine.reclaim import Reclaimer
from hf_paged.engine.recovery import Recovery
from hf_paged.engine.request import Decoder, FinishReason, LogitsSlice, Request
from hf_paged.engine.request_table import RequestTable
from hf_paged.engine.sharing import Guard, Sharing
from hf_paged.engine.speculation import Speculator
from hf_paged.engine.turns import Turns, exclusive
from hf_paged.errors import BadRowError, PagedError, RowTooLongError, is_out_of_memory
from hf_paged.fork import go_serial_if_forked

R = TypeVar("R")


class Engine:
    """Schedules and runs the requests of one model."""

    def __init__(self, runner: ModelRunner, counters: Counters, guard: Guard | None = None) -> None:
        """Without a `guard`, the weights are taken never to change."""
        self.runner = runner
        self.world = runner.world
        limits = runner.max_batch_tokens, runner.options.running_limit
        self.scheduler = Scheduler(runner.kv_cache.tables, *limits, runner.options.preemption != "recompute", counters)
        self.requests = RequestTable(self.scheduler, self.world)
        self.sharing = Sharing(self.requests, guard, runner.devices[0].type)
        self.recovery = Recovery(runner, self.requests)
        self.reclaimer = Reclaimer(runner, self.requests, self.recovery, self.edit)
        self.speculator = Speculator(self.requests, runner.devices[0].type, runner.overlaps)
        self._turns = Turns()
        self._needs_restart = False
        self._started_at = 0.0  # of the step's forward

    # For clients, on any thread

    def submit(self, request: Request) -> "Handle":
        """Queue a request, or raise if one of its rows can never run."""
        self.check_rows(request.batch_key.model, request.prompts, request.decoder.past_lengths)
        handle = Handle(self, request)
        try:
            self._start(request)
        except BaseException:
            handle.abort()
            raise
        return handle

    def check_rows(self, model: Model, prompts: list[list[int]], past_lengths: list[int] | None = None) -> None:
        for row, prompt in enumerate(prompts):
            if prompt and not 0 <= min(prompt) <= max(prompt) < model.vocab_size:
                token = min(prompt) if min(prompt) < 0 else max(prompt)
                raise BadRowError(
                    row,
                    f"holds the token id {token}, but the model's vocabulary is 0 to {model.vocab_size - 1}: use the "
                    "model's own tokenizer, or call resize_token_embeddings",
                )
        pasts = past_lengths or [0] * len(prompts)
        lengths = [past + len(prompt) for past, prompt in zip(pasts, prompts, strict=True)]
        longest, limit = max(lengths, default=0), model.max_positions
        if limit is not None and longest > limit:
            detail = f"has {longest} tokens, but this model has learned {limit} positions: shorten it"
            raise RowTooLongError(lengths.index(longest), detail)
        if kv_budget := self.runner.spec.kv_budget:  # only a first prompt goes far past it
            held = zip(pasts, map(self.runner.spec.held_of_prompt, lengths), strict=True)
            lengths = [min(length, kv_budget) if past else length for past, length in held]
            longest = max(lengths, default=0)
        error = None
        if not self.scheduler.tables.could_hold(longest):
            error = self.runner.capacity.refusal(lengths.index(longest), longest)
        if error := self.world.any(error):  # each rank has its own budget
            raise error

    def advance(self, is_served: Callable[[], bool]) -> None:
        """Run one step for everybody, or wait while other threads do, until the caller `is_served`."""
        if self._turns.is_mine:
            raise PagedError("generate was called from within a step of the same model: call it afterwards")
        self._turns.take(functools.partial(self._take_turn, self._step), is_edit=False, give_up=is_served)

    def edit(self, work: Callable[[], R], wait: bool = True) -> R:
        """Run `work` between two steps. Without `wait`, it is skipped if the engine is taken, also by this thread."""
        results: list[R | None] = [None]

        def collect_and_work() -> None:
            if self.world.size == 1:  # one rank may look in on its own, as `stats` does
                self.requests.free_dropped()
            results[0] = work()

        if not self._turns.is_mine:
            self._turns.take(lambda: self._take_turn(collect_and_work), is_edit=True, give_up=lambda: not wait)
        elif wait:
            return work()
        return cast(R, results[0])

    def drop_later(self, groups: Iterable[SequenceGroup]) -> None:
        """Have groups freed by the next turn. This is safe in a finalizer, which may run in the middle of a step."""
        self.requests.dropped.append(groups)

    def trim_if_idle(self, wait: bool = True) -> None:
        """Give back memory if there is no work. A finalizer must not `wait`, for a step or for other ranks."""
        if wait or self.world.size == 1:
            self.edit(self._trim_if_idle, wait)

    @exclusive
    def count_blocks(self) -> int:
        return self.scheduler.tables.num_in_use

    @exclusive
    def release(self) -> None:
        """Forget cached prefixes, and give back all memory that no sequence holds."""
        self.runner.release(self.scheduler)

    # Within a turn

    def _take_turn(self, work: Callable[[], None]) -> None:
        """Run `work` under the lock, after a restart if the last turn was cut short."""
        go_serial_if_forked()
        if self._needs_restart:
            run_on_pools(self.runner.devices, self.recovery.restart)
        self._needs_restart = True
        run_on_pools(self.runner.devices, work)
        self._needs_restart = False

    @exclusive
    def _start(self, request: Request) -> None:
        self.sharing.note_arrival(request)
        self.requests.start(request)
        if request.decoder.past_lengths is None:
            self.scheduler.counters.prompt_tokens += sum(map(len, request.prompts))

    def _step(self) -> None:
        """Schedule a batch, run its forward, and apply the new tokens."""
        plan = None
        try:
            plan = self._schedule()
            logits = self._run(plan)
            self._update(plan, logits)
        except BaseException as error:
            self.recovery.recover_from(error, plan)
        self.reclaimer.stepped_at = time.monotonic()

    def _schedule(self) -> StepPlan:
        self.reclaimer.is_paused = False
        self.requests.free_dropped()
        self.sharing.before_planning()
        self.scheduler.max_batch_tokens = min(self.runner.max_batch_tokens, self.runner.pressure.forwards.limit)
        return self.speculator.add_drafts(self.scheduler.schedule())

    def _run(self, plan: StepPlan) -> Tensor | None:
        """Return the logits of the plan's chunks, unless it has none or is withdrawn."""
        self.runner.kv_cache.apply(plan.moves)
        if not plan.chunks:
            return None
        if failures := self.requests.invalid_chunks(plan.chunks):
            self.recovery.withdraw(plan, failures)
            return None
        self.sharing.before_forward(plan)
        self._started_at = time.perf_counter()
        try:
            logits = self.runner.run(plan.chunks, self.requests.pending_tokens)
        except Exception as error:
            self.recovery.isolate_forward(error, plan)
            return None
        self.scheduler.commit(plan)
        self.reclaimer.has_reclaimed = False
        return logits

    def _update(self, plan: StepPlan, logits: Tensor | None) -> None:
        has_settled = self.requests.settle()  # the last step's tokens, which may end a group that is stuck
        if logits is not None:
            for decoder_type, items in self.requests.logits_by_decoder(plan.chunks).items():
                for decision in self._decide(decoder_type, items, logits):
                    self.requests.accept(decision, self.runner.overlaps and not self.speculator.needs_tokens)
            self.speculator.record_time(plan.chunks, time.perf_counter() - self._started_at)
        elif plan.stuck is not None and not has_settled:
            self.reclaimer.make_room_for(plan.stuck)
        if has_settled or (logits is not None and len(logits) and self.requests.pending is None):
            self.runner.pressure.note_progress()

    def _decide(self, decoder_type: type[Decoder], items: list[LogitsSlice], logits: Tensor) -> list[Decision]:
        try:
            return [decoder_type.decide(items, logits, self.runner.in_parts)]
        except Exception as error:
            return self.recovery.isolate_decision(error, decoder_type, items, logits)

    def _trim_if_idle(self) -> None:
        self.requests.free_dropped()
        self.speculator.forget_ended()
        if self.scheduler.has_work and not self.reclaimer.is_paused:
            return
        self.sharing.on_idle()
        try:
            self.runner.trim(self.scheduler)
        except Exception as error:
            if not is_out_of_memory(error) or self.world.size > 1:
                raise
            self.recovery.restart()  # a smaller pool is a copy, for which there is no room


class TokenEvent(NamedTuple):
    row: int
    token: int
    finish_reason: FinishReason | None  # set on the last token of a row


class Handle:
    """A client's view of its request. Dropping it aborts what is left."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self.engine = engine
        self.request = request
        self._num_sent: Counter[int] = Counter()  # by row

    def __del__(self) -> None:
        if "request" in vars(self) and not self.request.is_done:
            self.engine.drop_later(self.request.groups)

    @property
    def done(self) -> bool:
        return self.request.is_done

    def step(self) -> None:
        """Run one step, or wait until another thread's steps have brought this request a token."""
        request, before = self.request, self.request.num_generated
        self.engine.advance(lambda: request.is_done or request.num_generated != before)

    def wait(self, timeout: float = math.inf) -> bool:
        """Run steps until the request is done or `timeout` seconds have passed. Say whether it is done."""
        request, deadline = self.request, time.monotonic() + timeout

        def is_served() -> bool:
            return request.is_done or time.monotonic() >= deadline

        while not is_served():
            self.engine.advance(is_served)
        return request.is_done

    def result(self) -> "list[array[int]]":
        """Wait for the generated tokens of each row, or raise the request's error."""
        self.wait()
        if self.request.error is not None:
            raise self.request.error
        return self.request.decoder.outputs

    def poll(self) -> list[TokenEvent]:
        """Return the tokens that have come since the last poll. It runs no step."""
        decoder, events = self.request.decoder, []
        for row, output in enumerate(decoder.outputs):
            for length, token in enumerate(output[self._num_sent[row] :], self._num_sent[row] + 1):
                end = decoder.ends.get(row)
                events.append(TokenEvent(row, token, end.reason if end and end.length == length else None))
                self._num_sent[row] = length
        return events

    def events(self) -> Iterator[TokenEvent]:
        """Yield tokens as they come, and then raise any error. Between two, the engine is free for other threads."""
        while not self.done:
            self.step()
            yield from self.poll()
        yield from self.poll()
        self.result()

    def abort(self, wait: bool = True) -> None:
        """End what is left of the request, and give back idle memory. A finalizer must not `wait`."""
        if not self.request.is_done:
            self.request.error = self.request.error or CancelledError()
            self.engine.drop_later(self.request.groups)  # queued first, so that a second Ctrl-C cannot leak blocks
        self.engine.trim_if_idle(wait)

    def switch_model(self, batch_key: BatchKey) -> None:
        """Go on with another model over the KV so far."""

        def switch() -> None:
            self.request.batch_key = batch_key
            for group in self.request.groups:
                group.batch_key = batch_key

        self.engine.edit(switch)
