"""Runs the rows of requests: all together on the engine's thread, or one request at a time on the slower routes."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

from hf_paged.engine.decoding.logprobs import Logprob
from hf_paged.engine.decoding.penalties import History
from hf_paged.engine.decoding.sample import SampleDecoder
from hf_paged.engine.request import FinishReason
from hf_paged.errors import Refusal
from hf_paged.patches.generate.batching import Client
from hf_paged.patches.generate.continuous import ContinuousCall, Sample
from hf_paged.patches.generate.extras import Extras
from hf_paged.patches.generate.progress import Progress, cancellable
from hf_paged.patches.runtime import RouteTaken
from hf_paged.text.padded import PaddedBatches
from hf_paged.text.rows import Row
from hf_paged.text.scoring import Pair, model_for_scoring, score_by_forwards, score_on_engine
from hf_paged.text.tasks import AsyncDriver, Output, Signal, Task, exiting


class Delta(NamedTuple):
    """The new tokens of one sample of a row."""

    row: Row
    sample: int
    tokens: Sequence[int]
    logprobs: Sequence[Logprob] | None
    reason: FinishReason | None  # if they are its last


@dataclass(eq=False)
class Work:
    client: Client
    rows: list[Row]
    inputs: dict[Row, dict[str, Any]]  # until they are submitted
    eos: tuple[int, ...]
    streams: bool  # if not, each sample has one delta
    scores_prompts: int | None  # with so many of the best tokens at each place
    # Its outcome
    prompt_logprobs: dict[Row, list[Logprob]] = field(default_factory=dict)
    num_cached: int = 0
    taken: RouteTaken = field(default_factory=RouteTaken)
    first_token_at: float | None = None
    _num_sent: Counter[tuple[Row, int]] = field(default_factory=Counter)

    @property
    def adapter(self) -> str | None:
        return self.rows[0].extras.adapter if self.rows[0].extras else None

    def unscored(self) -> dict[Row, Pair]:
        rows = [] if self.scores_prompts is None or self.prompt_logprobs else self.rows
        return {row: (p[:1], p[1:]) for row in rows if len(p := cast(list[int], row.prompt)) > 1}

    def no_bar(self) -> Progress:
        progress = Progress(self.client.runtime, None, "")
        progress.is_shown = False
        return progress

    def news(self, row: Row, samples: Sequence[tuple[Sequence[int], Any, Any]]) -> list[Delta]:
        """Return what has not been sent of these samples, which have no finish reason unless they are the result."""
        deltas = []
        for number, (tokens, reason, logprobs) in enumerate(samples):
            start, end = self._num_sent[row, number], len(tokens)
            if end > start or reason:
                self._num_sent[row, number] = end
                deltas.append(Delta(row, number, tokens[start:end], logprobs and logprobs[start:end], reason))
        return deltas


class Runner:
    def __init__(self) -> None:
        self._driver = AsyncDriver()
        # Transformers' loop draws from torch's one generator, so a seed holds only while no other loop runs.
        self._loop_thread = ThreadPoolExecutor(1, "hf_paged.loop")

    async def run(self, work: Work) -> AsyncGenerator[list[Delta], None]:
        """Once this is closed or cancelled, the work ends within a step."""
        for source in (self._driver.run(_on_engine(work)), self._in_loop(work)):
            async with aclosing(source):
                async for deltas in source:
                    yield deltas

    async def _in_loop(self, work: Work) -> AsyncGenerator[list[Delta], None]:
        """It does not wait for its reader, since other requests wait for it."""
        if not work.unscored() and all(row.is_done for row in work.rows):
            return
        loop, updates, is_closed = asyncio.get_running_loop(), asyncio.Queue[list[Delta] | None](), threading.Event()

        def check() -> None:
            if is_closed.is_set() or exiting.is_set():
                raise CancelledError

        def run() -> None:
            cancellable(lambda: _by_generate(work, lambda deltas: loop.call_soon_threadsafe(put, deltas)), check)

        put, result = updates.put_nowait, loop.run_in_executor(self._loop_thread, run)
        result.add_done_callback(lambda _: put(None))
        try:
            while (deltas := await updates.get()) is not None:
                yield deltas
            await result
        finally:
            is_closed.set()
            result.cancel()


def _on_engine(work: Work) -> Task[list[Delta]]:
    """Rows that need a slower route are left as they are."""
    client, calls = work.client, dict[Row, ContinuousCall]()
    if pairs := list(work.unscored().values()):
        if isinstance(prepared := model_for_scoring(client, pairs, work.adapter), Refusal):
            return
        work.taken = client.runtime.last_call.taken
        found = yield from score_on_engine(prepared, pairs, work.adapter, work.no_bar(), work.scores_prompts or 0)
        work.prompt_logprobs = dict(zip(work.unscored(), found, strict=True))
    try:
        for row in work.rows:
            if not row.arguments["max_new_tokens"]:
                row.finish([Sample([], "length", [])] * row.num_samples)
                yield Output(work.news(row, row.samples or ()))
            elif call := client.submit(work.inputs.pop(row) | row.arguments, row.extras):
                calls[row], work.taken = call, call.taken
            yield Signal.PAUSE
        while calls:
            deltas = [delta for row in list(calls) for delta in _poll(work, row, calls)]
            yield Output(deltas) if deltas else next(iter(calls.values())).handle
    finally:
        for call in calls.values():
            call.prepared.engine.drop_later(call.handle.request.groups)
        for call in calls.values():
            call.handle.abort(wait=False)


def _poll(work: Work, row: Row, calls: dict[Row, ContinuousCall]) -> list[Delta]:
    call = calls[row]
    request, decoder = call.handle.request, cast(SampleDecoder, call.handle.request.decoder)
    if request.num_generated and work.first_token_at is None:
        work.first_token_at = time.monotonic()
    if request.is_done:
        calls.pop(row).handle.abort(wait=False)
        row.finish(call.samples())
        work.num_cached += request.num_cached
        return work.news(row, row.samples or ())
    outputs = enumerate(decoder.outputs if work.streams else ())
    return work.news(row, [(output, None, decoder.logprobs.get(number)) for number, output in outputs])


def _by_generate(work: Work, send: Callable[[list[Delta]], object]) -> None:
    work.client.recheck_model()  # it may have waited long
    if pairs := work.unscored():
        arguments = list(pairs.values()), work.adapter, work.no_bar(), work.scores_prompts or 0
        work.prompt_logprobs = dict(zip(pairs, score_by_forwards(work.client, *arguments), strict=True))
    for row in work.rows:
        if row.is_done:
            continue
        if not row.arguments["max_new_tokens"]:
            row.finish([Sample([], "length", [])] * row.num_samples)
        else:
            row.extras = replace(extras := row.extras or Extras(), stop=_Watcher(work, row, extras, send))
            PaddedBatches(work.client, [row]).complete(work.no_bar())
        work.taken = work.client.runtime.last_call.taken
        send(work.news(row, row.samples or ()))


class _Watcher:
    """A stopping criterion, by which tokens leave Transformers' loop. Log-probabilities come only at its end."""

    def __init__(self, work: Work, row: Row, extras: Extras, send: Callable[[list[Delta]], object]) -> None:
        self.work, self.row, self.extras, self.send = work, row, extras, send
        self.lengths: dict[int, int] = {}  # of the samples that have ended, after which comes padding

    def __call__(self, history: History) -> list[bool]:
        work, outputs = self.work, [row.generated for row in history.rows]
        stops = self.extras.stop(history) if self.extras.stop else [False] * len(outputs)
        work.first_token_at = work.first_token_at or time.monotonic()
        if work.streams and self.extras.logprobs is None and len(outputs) == self.row.num_samples:
            self.send(work.news(self.row, [(o[: self.lengths.get(n)], None, None) for n, o in enumerate(outputs)]))
        for number, (output, stop) in enumerate(zip(outputs, stops, strict=True)):
            if stop or output[-1] in work.eos:
                self.lengths.setdefault(number, len(output))
        return stops
