"""The tokens of one `generate` call as an iterator, on any route."""

import queue
import threading
from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from hf_paged.engine.runner import autocast_state
from hf_paged.patches.batching import start
from hf_paged.patches.interception import Intercept

JOIN_SECONDS = 10.0  # bounded, since a finalizer may be the one that waits


def stream_tokens(generate: Callable[..., Any]) -> Generator[int, None, None]:
    """`generate` makes the call, with any further arguments. Closing or dropping the iterator ends it."""
    submission = start(generate, Intercept(batched_only=True)).submission
    if submission is None:
        yield from _stream_from_thread(generate)
        return
    try:
        yield from submission.tokens()
    except BaseException:  # such as being closed, perhaps by a finalizer
        submission.engine.drop_later(submission.call.jobs)
        submission.engine.rest(wait=False)
        raise
    submission.engine.rest()
    submission.result()  # raises the call's error, if it has one


class _Closed(Exception):
    pass


class _Streamer:
    def __init__(self) -> None:
        self.items: queue.SimpleQueue[list[int] | BaseException | None] = queue.SimpleQueue()
        self.closed = False

    def put(self, tokens: Tensor) -> None:
        if self.closed:
            raise _Closed
        self.items.put(tokens.flatten().tolist())

    def end(self) -> None:
        """The end is told when the call has returned, and so has freed its blocks."""


def _stream_from_thread(generate: Callable[..., Any]) -> Generator[int, None, None]:
    """The other routes are Transformers' own loop, which pushes its tokens."""
    streamer = _Streamer()
    autocast = autocast_state(("cpu", "cuda"))

    def run() -> None:
        try:
            with ExitStack() as stack:
                for kind, dtype in autocast:
                    stack.enter_context(torch.autocast(kind, dtype))
                generate(streamer=streamer)
            streamer.items.put(None)
        except BaseException as error:
            streamer.items.put(error)

    thread = threading.Thread(target=run, name="hf_paged.stream")
    thread.start()
    try:
        for index, item in enumerate(iter(streamer.items.get, None)):
            if isinstance(item, BaseException):
                raise item
            if index and item:  # the prompt comes first
                yield from item
    finally:
        streamer.closed = True
        if thread is not threading.current_thread():
            thread.join(JOIN_SECONDS)
