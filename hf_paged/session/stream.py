"""The tokens of some rows as they come, on any route."""

import asyncio
import queue
import sys
import threading
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from contextlib import aclosing, closing
from typing import NamedTuple, cast

from torch import Tensor

from hf_paged.engine.decoding.logprobs import Logprob
from hf_paged.engine.forward_batch import autocast_as, autocast_state
from hf_paged.engine.request import FinishReason
from hf_paged.errors import Refusal, UnsupportedError
from hf_paged.patches.generate.progress import Progress, cancellable
from hf_paged.patches.generate.submission import Owner, Sample, Submission
from hf_paged.patches.generate.submitter import Submitter
from hf_paged.patches.generate.tasks import Result, Signal, Task
from hf_paged.patches.model.foreign import active_mode
from hf_paged.patches.runtime import RouteTaken, cache_salt
from hf_paged.session.async_driver import AsyncDriver, exiting
from hf_paged.session.fallback import PaddedBatches
from hf_paged.session.row import Row
from hf_paged.session.scoring import Pair, model_for_scoring, score_by_forwards, score_on_engine

JOIN_SECONDS = 10.0  # bounded, since a finalizer may be the one that waits
# Each delta costs a server and its client time that a busy engine could use. So they come less often in a large batch.
SECONDS_PER_SEQUENCE, MAX_INTERVAL = 0.004, 0.25


class Delta(NamedTuple):
    """The new tokens of one sample of a row."""

    row: Row
    sample: int
    tokens: Sequence[int]
    logprobs: Sequence[Logprob] | None
    reason: FinishReason | None  # if they are its last


Send = Callable[[list[Delta]], object]


class Stream:
    """Closing or cancelling what reads it ends its rows within a step."""

    def __init__(
        self,
        submitter: Submitter,
        driver: AsyncDriver,
        rows: list[Row],
        is_incremental: bool,
        scores_prompts: int | None,
    ) -> None:
        """Unless it `is_incremental`, each sample has one delta. `scores_prompts` asks for so many best tokens."""
        self._submitter, self._driver, self._runtime = submitter, driver, submitter.runtime
        self.rows, self._is_incremental, self.scores_prompts = rows, is_incremental, scores_prompts
        self._num_sent = Counter[tuple[Row, int]]()
        self.prompt_logprobs: dict[Row, list[Logprob]] = {}
        self.num_cached, self.taken = 0, RouteTaken()
        self.first_token_at: float | None = None
        self._due_at = 0.0  # of the next deltas
        self._early: dict[Row, Submission | None] = {}

    def embed_images(self) -> None:
        """Run the vision tower on this thread, so that it holds up no step of other callers."""
        self._early = {row: row.submit(self._submitter) for row in self.rows if not isinstance(row.prompt, list)}

    def paced(self) -> Task[list[Delta]]:
        """For a reader who has the model too. Nothing is computed until it asks, and it may edit the weights."""
        _refuse_modes()
        self._submitter = Submitter(self._submitter.model, owner=Owner(is_streamed=True))  # on the model as it is now
        yield from self._on_engine(is_paced=True)
        if not self._is_done:
            yield Signal.WILL_BLOCK
            yield from self._on_own_thread()

    def texts(self) -> Task[str]:
        """As `paced`, the text of its one sample."""
        cursor = self.rows[0].cursor()
        with closing(self.paced()) as items:
            for item in items:
                if not isinstance(item, Result):
                    yield item
                    continue
                for delta in item.value:
                    singles = [([token], None) for token in delta.tokens[:-1]] + [
                        (list(delta.tokens[-1:]), delta.reason)
                    ]
                    for tokens, reason in singles:
                        text = cursor.push(tokens, None, reason).text
                        yield Result(text, self._runtime, self.taken) if text else Signal.PAUSE

    async def __aiter__(self) -> AsyncGenerator[list[Delta], None]:
        """For a server. It does not wait for its reader, since other requests wait for it."""
        for source in (self._driver.run(self._on_engine(is_paced=False)), self._on_shared_thread()):
            async with aclosing(source):
                async for deltas in source:
                    yield deltas

    # In the continuous batch

    def _on_engine(self, is_paced: bool) -> Task[list[Delta]]:
        """Rows that need a slower route are left as they are."""
        running: dict[Row, Submission] = {}
        if pairs := self._unscored():
            adapter = self.rows[0].params.adapter
            if isinstance(prepared := model_for_scoring(self._submitter, list(pairs.values()), adapter), Refusal):
                return
            self.taken = self._runtime.last_call.taken
            found = yield from score_on_engine(prepared, list(pairs.values()), adapter, *self._scoring_options())
            self.prompt_logprobs = dict(zip(pairs, found, strict=True))
        try:
            for row in self.rows:
                if row.max_new_tokens == 0:
                    yield Result(self._finish(row, [Sample([], "length", [])] * row.params.num_samples))
                elif submission := self._early.pop(row) if row in self._early else row.submit(self._submitter):
                    running[row], self.taken = submission, submission.taken
                yield Signal.PAUSE
            while running:
                if not (deltas := [delta for row in list(running) for delta in self._poll(row, running, is_paced)]):
                    yield next(iter(running.values())).handle
                    continue
                self._due_at = time.monotonic() + min(
                    MAX_INTERVAL, SECONDS_PER_SEQUENCE * self._runtime.glance().running
                )
                yield Result(deltas, self._runtime, self.taken)
                if running and is_paced:
                    _refuse_modes()
        finally:  # perhaps in a finalizer
            for submission in running.values():
                submission.prepared.engine.drop_later(submission.handle.request.groups)
            for submission in running.values():
                submission.handle.abort(wait=False)

    def _poll(self, row: Row, running: dict[Row, Submission], is_paced: bool) -> list[Delta]:
        submission, request = running[row], running[row].handle.request
        if request.num_generated and self.first_token_at is None:
            self.first_token_at = time.monotonic()
        is_done = request.is_done
        if not is_done and not is_paced and time.monotonic() < self._due_at:
            return []
        if self._is_incremental and (not is_done or request.error):  # tokens come before an error that follows them
            deltas = self._unsent(row, ((tokens, None, logprobs) for tokens, logprobs in submission.so_far()))
            if deltas:
                return deltas
        if not is_done:
            return []
        running.pop(row).handle.abort(wait=is_paced)
        self.num_cached += request.num_cached
        return self._finish(row, submission.samples())

    # In Transformers' loop, which pushes its tokens

    def _by_generate(self, send: Send) -> None:
        if pairs := self._unscored():
            adapter = self.rows[0].params.adapter
            found = score_by_forwards(self._submitter, list(pairs.values()), adapter, *self._scoring_options())
            self.prompt_logprobs = dict(zip(pairs, found, strict=True))
        for row in (row for row in self.rows if not row.is_done):
            if row.max_new_tokens == 0:
                row.finish([Sample([], "length", [])] * row.params.num_samples)
            else:
                batches = PaddedBatches(self._submitter, [row])
                batches.complete(self._no_bar(), _Streamer(self, row, {batches.pad, batches.given_pad}, send))
            self.taken = self._runtime.last_call.taken
            send(self._unsent(row, row.samples or ()))

    def _on_own_thread(self) -> Task[list[Delta]]:
        items, wanted = queue.SimpleQueue[list[Delta] | BaseException | None](), queue.SimpleQueue[bool]()
        autocast = autocast_state(("cpu", "cuda"))

        def send(deltas: list[Delta]) -> None:
            items.put(deltas)
            if not wanted.get():
                raise CancelledError

        def run() -> None:
            try:
                with autocast_as(autocast, dict(autocast)):
                    self._by_generate(send)
                items.put(None)
            except BaseException as error:
                items.put(error)

        # It runs only while its reader waits for it, so at the interpreter's exit it is asleep and can be left so.
        thread = threading.Thread(target=run, name="hf_paged.stream", daemon=True)
        try:
            thread.start()
            for item in iter(items.get, None):
                if isinstance(item, BaseException):
                    raise item
                yield Result(item, self._runtime, self.taken)
                wanted.put(True)
        finally:
            if not sys.is_finalizing():
                wanted.put(False)
                if thread.is_alive() and thread is not threading.current_thread():
                    thread.join(JOIN_SECONDS)

    async def _on_shared_thread(self) -> AsyncGenerator[list[Delta], None]:
        if self._is_done:
            return
        loop, updates, is_closed = asyncio.get_running_loop(), asyncio.Queue[list[Delta] | None](), threading.Event()

        def check() -> None:
            if is_closed.is_set() or exiting.is_set():
                raise CancelledError
            self._driver.note_progress()

        def generate() -> None:
            cache_salt.set(self._submitter.cache_salt)
            self._by_generate(lambda deltas: loop.call_soon_threadsafe(updates.put_nowait, deltas))

        def run() -> None:
            with self._driver.watched():
                cancellable(generate, check)

        result = loop.run_in_executor(self._driver.loop_thread, run)
        result.add_done_callback(lambda _: updates.put_nowait(None))
        try:
            while (deltas := await updates.get()) is not None:
                if deltas:
                    yield deltas
            await result
        finally:
            is_closed.set()
            result.cancel()

    def note_tokens(self, row: Row, outputs: list[list[int]]) -> list[Delta]:
        """Log-probabilities leave Transformers' loop only at its end."""
        self.first_token_at, self.taken = self.first_token_at or time.monotonic(), self._runtime.last_call.taken
        is_sent = self._is_incremental and row.params.settings.logprobs is None
        return self._unsent(row, ((tokens, None, None) for tokens in outputs)) if is_sent else []

    # On any route

    @property
    def _is_done(self) -> bool:
        return not self._unscored() and all(row.is_done for row in self.rows)

    def _unscored(self) -> dict[Row, Pair]:
        rows = [] if self.scores_prompts is None or self.prompt_logprobs else self.rows
        return {row: (tokens[:1], tokens[1:]) for row in rows if len(tokens := cast(list[int], row.prompt)) > 1}

    def _scoring_options(self) -> tuple[Progress, int]:
        return self._no_bar(), self.scores_prompts or 0

    def _no_bar(self) -> Progress:
        progress = Progress(self._runtime, None, "")
        progress.is_shown = False
        return progress

    def _finish(self, row: Row, samples: list[Sample]) -> list[Delta]:
        row.finish(samples)
        return self._unsent(row, row.samples or ())

    def _unsent(
        self, row: Row, samples: Iterable[tuple[Sequence[int], FinishReason | None, Sequence[Logprob] | None]]
    ) -> list[Delta]:
        """Under a grammar, a sample's EOS is held back until its finish reason is known."""
        deltas = []
        for number, (tokens, reason, logprobs) in enumerate(samples):
            start, end = self._num_sent[row, number], len(tokens)
            end -= row.grammar is not None and not reason and end > start and tokens[end - 1] in row.params.eos
            if end > start or reason:
                self._num_sent[row, number] = end
                deltas.append(Delta(row, number, tokens[start:end], logprobs and logprobs[start:end], reason))
        return deltas


class _Streamer:
    """Is given the prompt, and then each step's tokens: one for each sample, or several for the only one."""

    def __init__(self, stream: Stream, row: Row, pads: set[int | None], send: Send) -> None:
        self._stream, self._row, self._send, count = stream, row, send, row.params.num_samples
        self._outputs: list[list[int]] | None = None
        # After these, a sample among others gets padding. Should it go on after all, the rest comes at the end.
        self._ends, self._has_ended = {*row.params.eos, *(pads if count > 1 else ())}, [False] * count

    def put(self, tokens: Tensor) -> None:
        if self._outputs is None:
            self._outputs = [[] for _ in self._has_ended]
            return
        for number, own in enumerate(tokens.reshape(len(self._outputs), -1).tolist()):
            for token in own:
                if not self._has_ended[number] and (token in self._row.params.eos or token not in self._ends):
                    self._outputs[number].append(token)
                self._has_ended[number] |= token in self._ends
        self._send(self._stream.note_tokens(self._row, self._outputs))

    def end(self) -> None:
        """The end is told when the call has returned, and so has freed its blocks."""


def _refuse_modes() -> None:
    """A mode belongs to the reader's thread. It would miss a stream's own thread, and act on others' packed tokens."""
    if mode := active_mode():
        raise UnsupportedError(f"a stream cannot be read under the torch mode {mode}: use generate with a streamer")
