"""Runs many separate `generate` calls as one continuous batch, and returns their results in order.

Each call is made twice. The first time, it is unwound as soon as the engine has it; the second time, its `generate`
returns the finished result at once. So the code around `generate` is the caller's own, and no call is padded.
"""

import contextvars
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from hf_paged.patches.continuous import Submission
from hf_paged.patches.interception import Intercept, Submitted, intercept
from hf_paged.patches.lookup import installed
from hf_paged.patches.progress import Progress
from hf_paged.patches.runtime import Runtime

LOOK_AHEAD = 2  # times the calls that may run at once: finished ones wait for those before them


@dataclass
class Started:
    """A call that is in the engine, or that has ended because it could not be batched."""

    function: Callable[[], Any]
    submission: Submission | None = None
    value: Any = None
    error: Exception | None = None

    @property
    def done(self) -> bool:
        return self.submission is None or self.submission.done

    def finish(self) -> Any:
        if self.error is not None:
            raise self.error
        if self.submission is None:
            return self.value
        return _intercepted(self.function, Intercept(result=self.submission.result()))


def start(function: Callable[[], Any], client: Intercept) -> Started:
    try:
        return Started(function, value=_intercepted(function, client))
    except Submitted as submitted:
        return Started(function, submitted.submission)


class _Starter:
    """Leaves the inputs of calls on the host for as long as they join the batch.

    Preparing a call on a GPU takes a dozen host syncs, and each would wait for the step that is running there.
    """

    def __init__(self, model: Any) -> None:
        self.on_host = model.device.type not in ("cpu", "meta") and model.generate is installed(model)

    def __call__(self, function: Callable[..., Any], client: Intercept) -> Started:
        if self.on_host:
            client.batched_only = client.on_host = True
            started = start(functools.partial(function, on_host=True), client)
            if started.submission is not None:
                return started
            self.on_host = client.batched_only = client.on_host = False
        return start(function, client)


def in_order(
    runtime: Runtime,
    functions: Iterable[Callable[..., Any]],
    total: int | None,
    interrupted: Callable[[], bool] | None = None,
) -> Iterator[Any]:
    """Yield what each function returns. An exception comes out in its place, after the results before it.

    Each function takes `on_host=True`, to make its call without moving the inputs to the model's device.
    """
    width, begin = runtime.options.running_limit, _Starter(runtime.model)
    source: Iterator[Callable[..., Any]] | None = iter(functions)
    queue: deque[Started] = deque()
    finished = tokens = 0
    engine, closed = None, False
    try:
        with Progress(runtime, total, "prompt") as progress:
            while (source or queue) and not (interrupted and interrupted()):
                client, active = Intercept(interrupted=interrupted), sum(not item.done for item in queue)
                # Each round of new calls checks the model for changes, so they come several at a time.
                wanted = width + width // 8 if active < width else 0
                # A call on another route has run to its end by now, so its result is not held back for later ones.
                while source and active < wanted and len(queue) < LOOK_AHEAD * width and not _is_direct(queue):
                    try:
                        queue.append(begin(next(source), client))
                    except StopIteration:
                        source = None
                    except Exception as error:
                        queue.append(Started(bool, error=error))
                        source = None
                    active += 1
                if queue and (head := queue[0].submission) is not None:
                    engine = head.engine
                    head.snapshot.packed.addresses()  # our caller's code has run, and may have swapped weights
                    engine.advance(lambda: head.done)
                running = [item.submission for item in queue if item.submission is not None]
                progress.update(
                    finished + sum(s.done for s in running), tokens + sum(s.call.num_generated for s in running)
                )
                while queue and queue[0].done:
                    item = queue.popleft()
                    finished += 1
                    tokens += item.submission.call.num_generated if item.submission else 0
                    yield item.finish()
    except GeneratorExit:
        closed = True  # perhaps by a finalizer
        raise
    finally:
        for item in queue:
            if item.submission is not None:
                item.submission.engine.drop_later(item.submission.call.jobs)
        if engine is not None:
            engine.rest(wait=not closed)


def _is_direct(queue: deque[Started]) -> bool:
    return bool(queue) and queue[0].submission is None


def _intercepted(function: Callable[[], Any], client: Intercept) -> Any:
    context = contextvars.copy_context()  # so that no interrupt can leave the client set for a later call
    context.run(intercept.set, client)
    return context.run(function)
