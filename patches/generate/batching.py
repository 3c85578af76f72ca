"""Submits many separate `generate` calls to the engine as one continuous batch, with no padding."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from hf_paged.engine.engine import Handle
from hf_paged.engine.request import Request
from hf_paged.errors import Refusal
from hf_paged.patches.generate.continuous import ContinuousCall
from hf_paged.patches.generate.entry import prepare_call
from hf_paged.patches.generate.extras import Extras
from hf_paged.patches.generate.media import Embedder
from hf_paged.patches.generate.progress import Progress, observed
from hf_paged.patches.model.foreign import is_foreign
from hf_paged.patches.route import announce, choose_route, prepare_model, refuse_early
from hf_paged.patches.runtime import PreparedModel, installed, require_runtime
from hf_paged.patches.sharding import agree_on_call

K = TypeVar("K")
T = TypeVar("T")

LOOK_AHEAD = 2  # times the calls that may run at once: finished ones wait for those before them
WITH_IMAGES = "a row has both an adapter of its own and images. Make that adapter the active one"
MAX_MEDIA_BYTES = 1 << 30  # of the embeddings of the calls that have been submitted, past which no more are


class Client:
    """Submits calls without waiting for them. They have one owner, so together they get one share of the batch."""

    def __init__(self, model: Any, prepared: PreparedModel | Refusal | None = None) -> None:
        """`model` is the one whose `generate` the user would call. Give `prepared` if it has just been checked."""
        self.model = model
        self.runtime = require_runtime(model)
        self._prepared = prepared
        self.mixes_adapters = False  # so that calls with no adapter of their own share a step with those that have
        self._owner, self._embedder = object(), Embedder()
        self._running: list[Request] = []
        self._num_finished = self._finished_tokens = 0

    def recheck_model(self) -> None:
        """Have the next call check the model for changes. Calls share a check until then."""
        self._prepared = None

    def prepared(self, adapter: str | None = None, may_mix: bool = True) -> PreparedModel | Refusal:
        """Return the model for a call with this adapter."""
        self._prepared = plain = self._prepared or prepare_model(self.runtime)
        self.mixes_adapters |= adapter is not None
        if not may_mix or not self.mixes_adapters:
            return plain if adapter is None else Refusal(WITH_IMAGES)
        mixing = self.runtime.mixing_adapters(plain)
        return plain if adapter is None and isinstance(mixing, Refusal) else mixing

    @torch.no_grad()
    def submit(self, arguments: dict[str, Any], extras: Extras | None = None) -> ContinuousCall | None:
        """Submit a call with its inputs on the host, or return None if it must go through `model.generate`."""
        runtime = self.runtime
        agree_on_call(runtime.world, runtime.model, arguments)
        has_streamer = runtime.world.any(arguments.get("streamer") is not None)  # to prepare a call would feed it
        if has_streamer or not self.reaches_our_generate(arguments) or refuse_early(runtime, arguments, False):
            return None
        call = prepare_call(runtime, (), arguments, on_host=True)
        adapter = extras.adapter if extras else None
        route = choose_route(runtime, call, self.prepared(adapter, may_mix=not call.images), self._embedder)
        if route.name != "continuous" or (extras and extras.logprobs is not None and call.config.num_beams > 1):
            return None
        announce(runtime, route)
        submitted = ContinuousCall(runtime, route, call, self._owner, extras, [adapter] if adapter else ())
        self._running.append(submitted.handle.request)
        return submitted

    def run_unbatched(self, work: Callable[[], T], num_calls: int, progress: Progress) -> T:
        """Run work that goes through `model.generate` and stands for `num_calls`, under this client's progress bar."""
        counters: list[Callable[[], int]] = [lambda: 0]

        def on_step(count: Callable[[], int]) -> None:
            counters[0] = count
            self.show(progress, count)

        result = observed(work, on_step)
        self.count_finished(num_calls)
        self._finished_tokens += counters[0]()
        self.show(progress)
        return result

    def count_finished(self, num_calls: int) -> None:
        """For the progress bar: these have ended without being submitted."""
        self._num_finished += num_calls

    def show(self, progress: Progress, other_tokens: Callable[[], int] = lambda: 0) -> None:
        """Update a bar with the calls that have finished, and the tokens of all."""
        running = []
        for request in self._running:
            if request.is_done:
                self._num_finished += 1
                self._finished_tokens += request.num_generated
            else:
                running.append(request)
        self._running = running
        progress.update(
            self._num_finished,
            lambda: self._finished_tokens + sum(request.num_generated for request in running) + other_tokens(),
        )

    def reaches_our_generate(self, arguments: dict[str, Any]) -> bool:
        """Say whether `model.generate` would pass the call on to ours unchanged. A user's wrapper must see it."""
        model, base = self.model, self.runtime.model
        patch = installed(base)
        if patch is None or patch.previous is not None or base.generate is not patch:
            return False
        if model.generate is patch:
            return True
        adapter = getattr(model, "active_peft_config", None)
        is_plain_peft = (
            adapter is not None
            and not is_foreign(model.generate)
            and not adapter.is_prompt_learning
            and not hasattr(type(model.base_model), "generate")  # as the tuners of X-LoRA and Poly have
            and not getattr(adapter, "alora_invocation_tokens", None)
            and "adapter_names" not in arguments
        )
        if is_plain_peft:
            base.generation_config = model.generation_config  # which is all that PEFT's `generate` then does
        return is_plain_peft


class Outcome(NamedTuple, Generic[K]):
    key: K
    call: ContinuousCall | None = None  # finished; None if the call was not submitted
    error: Exception | None = None  # from submitting it


def in_order(
    client: Client,
    calls: Iterable[tuple[K, Callable[[], ContinuousCall | None]]],
    reads_lazily: bool = False,
    look_ahead: int = LOOK_AHEAD,
) -> Generator[Outcome[K] | Handle | None, None, None]:
    """Keep the engine filled with calls, each a key and what submits it, and yield their outcomes in order.

    In between it yields the handle that it is waiting for, and its caller then runs a step. After each submission it
    yields None, so that other work can have a turn. With `reads_lazily`, no call is read past one that could not be
    submitted, until that one's outcome has been taken.
    """
    width = client.runtime.options.running_limit
    source: Iterator[tuple[K, Callable[[], ContinuousCall | None]]] | None = iter(calls)
    source_error, engine, is_closed = None, None, False
    queue: deque[Outcome[K]] = deque()
    active: list[ContinuousCall] = []
    media_bytes = 0  # of the calls in the queue
    try:
        while source or queue:
            active = [call for call in active if not call.handle.done]
            # Each round of new calls checks the model for changes, so they come several at a time.
            num_wanted = width + width // 8 - len(active) if len(active) < width else 0
            client.recheck_model()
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
                yield None
            if queue and (head := queue[0].call) is not None:
                engine = head.prepared.engine
                head.prepared.packed.note_moved_weights()
                yield head.handle
            while queue and _is_done(queue[0]):
                media_bytes -= queue[0].call.media_bytes if queue[0].call else 0
                yield queue.popleft()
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


def _submit(key: K, submit: Callable[[], ContinuousCall | None]) -> Outcome[K]:
    try:
        return Outcome(key, submit())
    except Exception as error:
        return Outcome(key, error=error)


def _is_done(outcome: Outcome[K]) -> bool:
    return outcome.call is None or outcome.call.handle.done
