"""Runs the work of the text API: on the caller's thread, or for asyncio on one thread that all its calls share.

A *task* is a generator. It yields a `Handle` when it needs a step of the engine, and an `Output` for its caller. It
yields `WILL_BLOCK` before it calls Transformers' own loop, which no other task can share a thread with.
"""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, NamedTuple, TypeVar, cast

from hf_paged.engine.engine import Engine, Handle
from hf_paged.engine.turns import call_after_fork
from hf_paged.patches.generate.progress import cancellable
from hf_paged.patches.runtime import RouteTaken, Runtime

T = TypeVar("T")

SLICE_SECONDS = 0.02  # for which one async call may prepare its prompts between two steps

# Python waits for an executor's threads before it runs `atexit` functions. This hook comes before that wait.
exiting = threading.Event()
threading._register_atexit(exiting.set)  # type: ignore[attr-defined]


class Signal(Enum):
    WILL_BLOCK = auto()
    PAUSE = auto()  # nothing to tell yet, but the task may be cancelled here, or give way to others
    END = auto()


class Output(NamedTuple, Generic[T]):
    value: T
    runtime: Runtime | None = None
    taken: RouteTaken = RouteTaken()

    def receive(self) -> T:
        """Return the value, and let `stats` on this thread show the route that made it."""
        if self.runtime is not None:
            self.runtime.last_call.taken = self.taken
        return self.value


Task = Generator[Handle | Signal | Output[T], None, None]


def run(task: Task[T]) -> Generator[T, None, None]:
    """Yield a task's outputs. The reader's thread runs the steps."""
    with closing(task):
        while isinstance(output := _next_output(task), Output):
            yield output.receive()


def result_of(work: Generator[Handle, None, T]) -> T:
    """Run the steps that a part of a task asks for, and return what it returns."""
    with closing(work):
        try:
            while True:
                next(work).step()
        except StopIteration as end:
            return cast(T, end.value)


def _next_output(task: Task[T], check: Callable[[], None] = lambda: None) -> Output[T] | Signal:
    for item in task:
        check()
        if isinstance(item, Output):
            return item
        if isinstance(item, Handle):
            item.step()
    return Signal.END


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

    def run_blocking(self) -> Output[Any] | Signal:
        return cancellable(lambda: _next_output(self.task, self.check), self.check)


class AsyncDriver:
    """Runs one `TextGenerator`'s async calls on a worker thread, with one engine step for all of them."""

    def __init__(self) -> None:
        self._renew()
        call_after_fork(self._renew)

    def _renew(self) -> None:
        self._executor = ThreadPoolExecutor(1, "hf_paged")
        self._lock = threading.Lock()
        self._awaited: dict[_AsyncCall, Future[Output[Any] | Signal]] = {}  # calls whose next output is awaited
        self._is_driving = False

    async def run(self, task: Task[T]) -> AsyncGenerator[T, None]:
        """Yield a task's outputs. Once this is closed or cancelled, the task has let go of its blocks."""
        call, own_thread = _AsyncCall(task), None
        output: Output[T] | Signal = Signal.PAUSE
        try:
            while output is not Signal.END:
                output = await asyncio.wrap_future(
                    own_thread.submit(call.run_blocking) if own_thread else self._request_output(call)
                )
                if isinstance(output, Output):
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

    def _request_output(self, call: _AsyncCall) -> Future[Output[Any] | Signal]:
        future: Future[Output[Any] | Signal] = Future()
        future.set_running_or_notify_cancel()  # so that only `is_cancelled` ends a call
        with self._lock:
            self._awaited[call] = future
            if not self._is_driving:
                self._executor.submit(self._drive)
                self._is_driving = True
        return future

    def _drive(self) -> None:
        while True:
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

    def _resume(self, call: _AsyncCall, future: Future[Output[Any] | Signal]) -> None:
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
