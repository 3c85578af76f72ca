"""A progress bar that appears only once work has gone on for a while."""

import time
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Self, TypeVar

from huggingface_hub.utils import are_progress_bars_disabled
from tqdm.auto import tqdm
from transformers.utils.logging import is_progress_bar_enabled

from hf_paged.options import format_bytes
from hf_paged.patches.runtime import Runtime

DELAY_SECONDS = 5.0
INTERVAL_SECONDS = 0.25

# Set by a caller that makes `generate` calls of its own. At each of their steps it is given a function that counts
# their tokens. They show no bar of their own.
Observer = Callable[[Callable[[], int]], None]
observer: ContextVar[Observer | None] = ContextVar("hf_paged_observer", default=None)
# Set for work that may be cancelled. It is called at each step, and raises to end the work.
cancel_check: ContextVar[Callable[[], None] | None] = ContextVar("hf_paged_cancel_check", default=None)

T = TypeVar("T")


def observed(work: Callable[[], T], on_step: Observer) -> T:
    context = copy_context()  # so that no interrupt can leave the observer set for a later call
    context.run(observer.set, on_step)
    return context.run(work)


def cancellable(work: Callable[[], T], check: Callable[[], None]) -> T:
    context = copy_context()
    context.run(cancel_check.set, check)
    return context.run(work)


class Progress:
    def __init__(self, runtime: Runtime, total: int | None, unit: str, started_at: float | None = None) -> None:
        wanted = runtime.options.progress
        self.is_shown = bool(wanted) and is_progress_bar_enabled() and not are_progress_bars_disabled()
        self._runtime, self._total, self._unit = runtime, total, unit
        self._observer = observer.get()
        self._start = started_at or time.monotonic()
        self._due = self._start + (0.0 if wanted is True else DELAY_SECONDS)
        self._bar: tqdm | None = None

    def update(self, finished: int, count_tokens: Callable[[], int]) -> None:
        """`count_tokens` is called only for display, since it may wait for a GPU."""
        if (check := cancel_check.get()) is not None:
            check()
        if self._observer is not None:
            self._observer(count_tokens)
            return
        now = time.monotonic()
        if not self.is_shown or now < self._due:
            return
        self._due = now + INTERVAL_SECONDS
        if self._bar is None:
            self._bar = tqdm(total=self._total, unit=self._unit, desc="Generating", leave=False, smoothing=0)
            self._bar.start_t -= now - self._start
        load = self._runtime.glance()
        pool = f"pool {load.blocks_in_use} blocks in {format_bytes(load.pool_bytes)}"
        self._bar.n = finished
        self._bar.set_postfix_str(f"{count_tokens() / max(now - self._start, 1e-6):.0f} tokens/s, {pool}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
