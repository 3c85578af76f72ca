"""The tokens of one `generate` call as an iterator, on any route."""

import queue
import sys
import threading
from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from hf_paged.engine.runner import autocast_state
from hf_paged.errors import UnsupportedError
from hf_paged.patches.batching import start
from hf_paged.patches.foreign import active_mode
from hf_paged.patches.interception import Intercept

JOIN_SECONDS = 10.0  # bounded, since a finalizer may be the one that waits


def stream_tokens(generate: Callable[..., Any]) -> Generator[int, None, None]:
    """`generate` makes the call, with any further arguments. Closing or dropping the iterator ends it."""
    _refuse_modes()
    submission = start(generate, Intercept(batched_only=True)).submission
    if submission is None:
        yield from _stream_from_thread(generate)
        return
    try:
        for token in submission.tokens():
            yield token
            _refuse_modes()
    except BaseException:  # such as being closed, perhaps by a finalizer
        submission.engine.drop_later(submission.call.jobs)
        submission.engine.rest(wait=False)
        raise
    submission.engine.rest()
    submission.result()  # raises the call's error, if it has one


def _refuse_modes() -> None:
    """A mode belongs to the reader's thread. It would miss a stream's own thread, and act on others' packed tokens."""
    if mode := active_mode():
        raise UnsupportedError(f"a stream cannot be read under the torch mode {mode}: use generate with a streamer")


class _Closed(Exception):
    pass


class _Streamer:
    """Holds its call back until the reader wants another token. So a stream that nobody reads computes nothing."""

    def __init__(self) -> None:
        self.items: queue.SimpleQueue[list[int] | BaseException | None] = queue.SimpleQueue()
        self.wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def put(self, tokens: Tensor) -> None:
        self.items.put(tokens.flatten().tolist())
        if not self.wanted.get():
            raise _Closed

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

    # It runs only while its reader waits for it, so at the interpreter's exit it is asleep and can be left so.
    thread = threading.Thread(target=run, name="hf_paged.stream", daemon=True)
    try:
        thread.start()
        for index, item in enumerate(iter(streamer.items.get, None)):
            if isinstance(item, BaseException):
                raise item
            if index and item:  # the prompt comes first
                yield from item
            streamer.wanted.put(True)
    finally:
        if not sys.is_finalizing():
            streamer.wanted.put(False)
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(JOIN_SECONDS)
