"""The tokens of one `generate` call as they come, on any route."""

import functools
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import closing
from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_paged.engine.forward_batch import autocast_as, autocast_state
from hf_paged.errors import UnsupportedError
from hf_paged.patches.generate.batching import Client
from hf_paged.patches.model.foreign import active_mode
from hf_paged.patches.runtime import Runtime
from hf_paged.text.padded import generate_unbatched, input_device_of
from hf_paged.text.prompts import PieceDecoder
from hf_paged.text.rows import Row
from hf_paged.text.tasks import Output, Signal, Task

JOIN_SECONDS = 10.0  # bounded, since a finalizer may be the one that waits


def stream_text(tokens: Task[int], tokenizer: PreTrainedTokenizerBase) -> Task[str]:
    pieces, last = PieceDecoder(tokenizer), None
    with closing(tokens):
        for item in tokens:
            if not isinstance(item, Output):
                yield item
                continue
            last = item
            if piece := pieces.push(item.receive()):
                yield Output(piece, item.runtime, item.taken)
            else:
                yield Signal.PAUSE
    if last is not None and (piece := pieces.rest()):
        yield Output(piece, last.runtime, last.taken)


def stream_tokens(client: Client, row: Row) -> Task[int]:
    """A task whose outputs are the tokens of one call. Closing or dropping it ends the call."""
    _refuse_modes()
    call = client.submit(row.inputs() | row.arguments, row.extras)
    if call is None:
        yield Signal.WILL_BLOCK
        arguments = row.inputs(input_device_of(client.model)) | row.arguments
        generate = functools.partial(generate_unbatched, client, row.extras, **arguments)
        yield from _stream_from_thread(generate, client.runtime)
        return
    handle = call.handle
    try:
        while True:
            was_done = handle.done
            for event in handle.poll():
                handle.stop_sharing()  # a reader may edit the weights and restore them unseen
                yield Output(event.token, client.runtime, call.taken)
                _refuse_modes()
                call.prepared.packed.note_moved_weights()
            if was_done:
                break
            yield handle
    except BaseException:  # such as being closed, perhaps by a finalizer
        handle.abort(wait=False)
        raise
    handle.abort()
    row.finish(call.samples())  # raises the call's error, if it has one


def _refuse_modes() -> None:
    """A mode belongs to the reader's thread. It would miss a stream's own thread, and act on others' packed tokens."""
    if mode := active_mode():
        raise UnsupportedError(f"a stream cannot be read under the torch mode {mode}: use generate with a streamer")


class _Closed(Exception):
    pass


class _Streamer:
    """Holds its call back until the reader wants another token. So a stream that nobody reads computes nothing."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.items: queue.SimpleQueue[list[Output[int]] | BaseException | None] = queue.SimpleQueue()
        self.wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def put(self, tokens: Tensor) -> None:
        self.items.put(
            [Output(token, self.runtime, self.runtime.last_call.taken) for token in tokens.flatten().tolist()]
        )
        if not self.wanted.get():
            raise _Closed

    def end(self) -> None:
        """The end is told when the call has returned, and so has freed its blocks."""


def _stream_from_thread(generate: Callable[..., Any], runtime: Runtime) -> Task[int]:
    """The other routes are Transformers' own loop, which pushes its tokens."""
    streamer = _Streamer(runtime)
    autocast = autocast_state(("cpu", "cuda"))

    def run() -> None:
        try:
            with autocast_as(autocast, dict(autocast)):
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
