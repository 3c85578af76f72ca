"""Runs tasks for asyncio: on one thread that all of a session's calls share, with one step of the engine for all."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from hf_paged.engine.engine import Engine, Handle
from hf_paged.fork import call_after_fork
from hf_paged.kernels.cpu.threads import dismiss_team
from hf_paged.patches.generate.progress import cancellable
from hf_paged.patches.generate.tasks import Result, Signal, Task, next_result

T = TypeVar("T")

SLICE_SECONDS = 0.02  # for which one async call may prepare its prompts between two steps

# Python waits for an executor's threads before it runs `atexit` functions. This hook comes before that wait.
exiting = threading.Event()
threading._register_atexit(exiting.set)  # type: ignore[attr-defined]


@dataclass(eq=False)
class _AsyncCall:
    task: Task[Any]
    is_cancelled: bool = False
    handle: Handle | None = None  # that it waits for
    num_generated: int = 0  # of that handle, when it began to wait

    @property
    def can_go_on(self) -> bool:
        if self.handle is None or self.is_cancelled:
            return True
        return self.handle.done or self.handle.request.num_generated != self.num_generated

    def check(self, *_: object) -> None:
        if self.is_cancelled or exiting.is_set():
            raise CancelledError

    def run_blocking(self) -> Result[Any] | Signal:
        return cancellable(lambda: next_result(self.task, self.check), self.check)


class AsyncDriver:
    def __init__(self) -> None:
        self._renew()
        call_after_fork(self._renew)

    def _renew(self) -> None:
        self._executor = ThreadPoolExecutor(1, "hf_paged")
        # Transformers' loop draws from torch's one generator, so a seed holds only while no other loop runs.
        self.loop_thread = ThreadPoolExecutor(1, "hf_paged.loop")
        self._lock = threading.Lock()
        self._awaited: dict[_AsyncCall, Future[Result[Any] | Signal]] = {}  # calls whose next output is awaited
        self._is_driving = False
        self._progress: dict[int, float] = {}  # when each thread that is at work last ended a step

    def stalled_seconds(self) -> float:
        now = time.monotonic()
        return now - min(self._progress.copy().values(), default=now)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Within this, the thread counts as stalled since it last noted progress."""
        self.note_progress()
        try:
            yield
        finally:
            self._progress.pop(threading.get_ident(), None)

    def note_progress(self) -> None:
        self._progress[threading.get_ident()] = time.monotonic()

    async def run(self, task: Task[T]) -> AsyncGenerator[T, None]:
        """Yield a task's outputs. Once this is closed or cancelled, the task has let go of its blocks."""
        dismiss_team()
        call, own_thread = _AsyncCall(task), None
        output: Result[T] | Signal = Signal.PAUSE
        try:
            while output is not Signal.END:
                output = await asyncio.wrap_future(
                    own_thread.submit(call.run_blocking) if own_thread else self._request_output(call)
                )
                if isinstance(output, Result):
                    yield output.receive()
                elif output is Signal.WILL_BLOCK:
                    own_thread = ThreadPoolExecutor(1, "hf_paged.blocking")
        finally:
            call.is_cancelled = True
            if output is not Signal.END and not exiting.is_set():
                closed: Future[Any] = own_thread.submit(task.close) if own_thread else self._request_output(call)
                await asyncio.shield(asyncio.wrap_future(closed))
            if own_thread:
                own_thread.shutdown(wait=False)

    def _request_output(self, call: _AsyncCall) -> Future[Result[Any] | Signal]:
        future: Future[Result[Any] | Signal] = Future()
        future.set_running_or_notify_cancel()  # so that only `is_cancelled` ends a call
        with self._lock:
            self._awaited[call] = future
            if not self._is_driving:
                self._executor.submit(self.watched()(self._drive))
                self._is_driving = True
        return future

    def _drive(self) -> None:
        while True:
            self.note_progress()
            with self._lock:
                awaited = list(self._awaited.items())
                self._is_driving = bool(awaited)
            if not awaited:
                return
            waiting: dict[Engine, tuple[Handle, _AsyncCall, Future[Any]]] = {}
            for call, future in awaited:
                if exiting.is_set():
                    self._answer(call, future).set_exception(RuntimeError("the interpreter is exiting"))
                    continue
                if call.can_go_on:
                    self._resume(call, future)
                if call.handle is not None:
                    waiting.setdefault(call.handle.engine, (call.handle, call, future))
            for handle, call, future in waiting.values():
                try:
                    handle.step()
                except BaseException as error:
                    self._answer(call, future).set_exception(error)

    def _resume(self, call: _AsyncCall, future: Future[Result[Any] | Signal]) -> None:
        """Run a task until it needs a step, has something for its caller, or has had its share of time."""
        call.handle, deadline = None, time.monotonic() + SLICE_SECONDS
        try:
            if call.is_cancelled:
                call.task.close()
            while (item := next(call.task, Signal.END)) is Signal.PAUSE:
                if time.monotonic() > deadline:
                    return
        except BaseException as error:
            self._answer(call, future).set_exception(error)
            return
        if isinstance(item, Handle):
            call.handle, call.num_generated = item, item.request.num_generated
        else:
            self._answer(call, future).set_result(item)

    def _answer(self, call: _AsyncCall, future: Future[T]) -> Future[T]:
        with self._lock:
            if self._awaited.get(call) is future:  # or else it has been cancelled, and waits to be closed
                del self._awaited[call]
        return future
