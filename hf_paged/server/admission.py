"""Shares out what requests take before and beside the engine: the queue, the memory of bodies, and threads."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from hf_paged.server.protocol import ApiError

T = TypeVar("T")

SMALL_BODY = 1 << 16  # bytes
MAX_SMALL_BODIES, MAX_LARGE_BODIES = 128 << 20, 64 << 20  # bytes in all: of each body's first part, and of the rest
QUICK_THREADS = 4


class Allowance:
    """A total, of which each request holds some. Only the event loop changes it."""

    def __init__(self, limit: int, when_full: str) -> None:
        self.limit, self.used, self._when_full = limit, 0, when_full
        self._held: dict[object, int] = {}

    def hold(self, owner: object, amount: int) -> None:
        """Make this the owner's amount."""
        more = amount - self._held.get(owner, 0)
        if more > 0 and self.used + more > self.limit:
            raise ApiError(f"{self._when_full}: try again shortly", status=429, code="rate_limit_exceeded")
        self.used, self._held[owner] = self.used + more, amount
        if not amount:
            del self._held[owner]


class Admission:
    """Large requests have totals and a thread of their own, so that they hold up only each other."""

    def __init__(self, max_queue: int) -> None:
        self.queue = Allowance(max_queue, f"the queue of {max_queue:,} sequences is full")
        self._small = Allowance(MAX_SMALL_BODIES, "too many requests are open")
        self._large = Allowance(MAX_LARGE_BODIES, "too many large requests are open")
        self._quick = ThreadPoolExecutor(QUICK_THREADS, "hf_paged.quick")
        self._slow = ThreadPoolExecutor(1, "hf_paged.slow")

    def hold_body(self, owner: object, size: int) -> None:
        self._small.hold(owner, min(size, SMALL_BODY))
        self._large.hold(owner, max(0, size - SMALL_BODY))

    def hold_sequences(self, owner: object, count: int) -> None:
        if count > (limit := (self.queue.limit + 1) // 2):
            raise ApiError(f"this asks for {count:,} completions, and the limit is {limit:,}: split it", "n")
        self.queue.hold(owner, count)

    def release(self, owner: object) -> None:
        self.hold_body(owner, 0)
        self.queue.hold(owner, 0)

    async def run(self, work: Callable[[], T], is_large: bool) -> T:
        """Work that is cancelled while it waits never starts."""
        return await asyncio.wrap_future((self._slow if is_large else self._quick).submit(work))
