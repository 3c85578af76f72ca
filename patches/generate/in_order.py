"""Keeps the engine filled with a long run of calls, and gives their outcomes in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from hf_paged.patches.generate.progress import Progress
from hf_paged.patches.generate.submission import Submission
from hf_paged.patches.generate.submitter import Submitter
from hf_paged.patches.generate.tasks import Result, Signal, Task

K = TypeVar("K")

LOOK_AHEAD = 2  # times the calls that may run at once: finished ones wait for those before them
MAX_MEDIA_BYTES = 1 << 30  # of the embeddings of the calls that have been submitted, past which no more are


class Outcome(NamedTuple, Generic[K]):
    key: K
    call: Submission | None = None  # finished; None if the call was not submitted
    error: Exception | None = None  # from submitting it


def in_order(
    submitter: Submitter,
    calls: Iterable[tuple[K, Callable[[], Submission | None]]],
    progress: Progress,
    reads_lazily: bool = False,
    look_ahead: int = LOOK_AHEAD,
) -> Task[Outcome[K]]:
    """Each call is a key, and what submits it.

    With `reads_lazily`, no call is read past one that could not be submitted, until that one's outcome has been taken.
    """
    width = submitter.runtime.options.running_limit
    source: Iterator[tuple[K, Callable[[], Submission | None]]] | None = iter(calls)
    source_error, engine, is_closed = None, None, False
    queue: deque[Outcome[K]] = deque()
    active: list[Submission] = []
    media_bytes = 0  # of the calls in the queue
    try:
        while source or queue:
            active = [call for call in active if not call.handle.done]
            # Each round of new calls costs a pass over the weights, so they come several at a time.
            num_wanted = width + width // 8 - len(active) if len(active) < width else 0
            for _ in range(min(num_wanted, look_ahead * width - len(queue))):
                is_held_up = media_bytes > MAX_MEDIA_BYTES or (reads_lazily and queue and queue[0].call is None)
                if source is None or is_held_up:
                    break
                try:
                    queue.append(_submit(*next(source)))
                    if (call := queue[-1].call) is not None:
                        active.append(call)
                        media_bytes += call.media_bytes
                except StopIteration:
                    source = None
                except Exception as error:  # it comes out after the outcomes before it
                    source, source_error = None, error
                if queue and queue[-1].error is not None:
                    source = None
                yield Signal.PAUSE
            if queue and (head := queue[0].call) is not None:
                engine = head.prepared.engine
                yield head.handle
                submitter.show(progress)
            while queue and _is_done(queue[0]):
                media_bytes -= queue[0].call.media_bytes if queue[0].call else 0
                yield Result(queue.popleft())
        if source_error is not None:
            raise source_error
    except GeneratorExit:
        is_closed = True  # perhaps by a finalizer
        raise
    finally:
        for outcome in queue:
            if outcome.call is not None:
                engine = outcome.call.prepared.engine
                engine.drop_later(outcome.call.handle.request.groups)
        if engine is not None:
            engine.trim_if_idle(wait=not is_closed)


def _submit(key: K, submit: Callable[[], Submission | None]) -> Outcome[K]:
    try:
        return Outcome(key, submit())
    except Exception as error:
        return Outcome(key, error=error)


def _is_done(outcome: Outcome[K]) -> bool:
    return outcome.call is None or outcome.call.handle.done
