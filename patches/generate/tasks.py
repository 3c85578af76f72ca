"""Work that needs steps of the engine, written so that any thread or event loop can run it.

A *task* is a generator. It yields a `Handle` when it needs a step, and a `Result` for its caller. It yields
`WILL_BLOCK` before it calls Transformers' own loop, which no other task can share a thread with.
"""

from collections.abc import Callable, Generator
from contextlib import closing
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

from hf_paged.engine.engine import Handle
from hf_paged.patches.runtime import RouteTaken, Runtime

T = TypeVar("T")


class Signal(Enum):
    WILL_BLOCK = auto()
    PAUSE = auto()  # nothing to tell yet, but the task may be cancelled here, or give way to others
    END = auto()


class Result(NamedTuple, Generic[T]):
    value: T
    runtime: Runtime | None = None
    taken: RouteTaken = RouteTaken()

    def receive(self) -> T:
        """Return the value, and let `stats` on this thread show the route that made it."""
        if self.runtime is not None:
            self.runtime.last_call.taken = self.taken
        return self.value


Task = Generator[Handle | Signal | Result[T], None, None]


def run(task: Task[T]) -> Generator[T, None, None]:
    """Yield a task's results. The reader's thread runs the steps."""
    with closing(task):
        while isinstance(result := next_result(task), Result):
            yield result.receive()


def next_result(task: Task[T], check: Callable[[], None] = lambda: None) -> Result[T] | Signal:
    for item in task:
        check()
        if isinstance(item, Result):
            return item
        if isinstance(item, Handle):
            item.step()
    return Signal.END
