"""Decides which requests share KV with other calls: those for which all the weights have just been read.

A request's salt begins with a *tag*: the number of the weights' values, or random bytes if it goes without a pass over
them. So KV from other weights, or from weights that nobody has read, is never found.
"""

import os
from typing import NamedTuple, Protocol

from hf_paged.core.scheduler import Scheduler
from hf_paged.core.types import Sequence, StepPlan
from hf_paged.engine.request import Request
from hf_paged.engine.request_table import RequestTable
from hf_paged.engine.turns import has_other_threads

TAG_BYTES = 16
# A pass takes about as long as computing so many tokens, whatever the model's size.
PASS_TOKENS = {"cpu": 32}
PASS_TOKENS_ELSEWHERE = 256
TOKENS_PER_PASS = 16  # times that. So a busy engine spends at most a sixteenth of its time on passes that save nothing
FREE_BYTES = 1 << 23  # a pass over fewer costs less than a step's Python


class Values(NamedTuple):
    """What a pass over the weights has found."""

    number: int  # which rises at each change
    checksum: object  # which is as before once a change is undone


class Guard(Protocol):
    values: int  # their number, as last seen

    @property
    def pass_bytes(self) -> int: ...

    def read_values(self) -> Values: ...


def tagged(values: int, salt: bytes) -> bytes:
    return values.to_bytes(TAG_BYTES) + salt


class Sharing:
    """Works within the engine's turn, so all the requests that arrive between two steps share one pass."""

    def __init__(self, requests: RequestTable, guard: Guard | None, device_type: str) -> None:
        self._requests, self._guard = requests, guard
        self._scheduler: Scheduler = requests.scheduler
        self._pass_tokens = PASS_TOKENS.get(device_type, PASS_TOKENS_ELSEWHERE)
        self._arrivals: list[Request] = []
        self._exposed: list[Request] = []  # to the user's code, from their first token on
        self._values = -1  # that the prefix index is for
        self._computed_at_pass = self._published_when_idle = 0
        self._has_fresh_pass = False  # in this step

    def note_arrival(self, request: Request) -> None:
        """Call this before the request starts."""
        if self._guard is None:
            return
        self._forget_if_changed(values := self._guard.values)
        if request.salt is not None:
            self._arrivals.append(request)
            request.salt = tagged(values, request.salt)
            if request.is_streamed or request.is_read_ahead:
                self._exposed.append(request)

    def before_planning(self) -> None:
        self._has_fresh_pass = False
        if self._exposed:
            self._stop_exposed()
        if arrivals := [request for request in self._arrivals if not request.is_done]:
            tag = tagged(self._take_pass(), b"") if self._is_worth_a_pass(arrivals) else None
            for request in arrivals:
                self._retag(request, tag or os.urandom(TAG_BYTES))
        self._arrivals.clear()

    def before_forward(self, plan: StepPlan) -> None:
        """The user's code has run since a prompt was read ahead. If it has edited the weights, this pass shows it."""
        if self._exposed and not self._has_fresh_pass:
            size, request_of = self._scheduler.tables.spec.block_size, self._requests.request_of
            filling = (chunk for chunk in plan.chunks if chunk.sequence.publishes and chunk.end >= size)
            if any(request_of[chunk.group].is_read_ahead and self._is_found(chunk.sequence) for chunk in filling):
                self._take_pass()

    def on_idle(self) -> None:
        """Another thread may have edited the weights under the new blocks, and could undo that before the next pass."""
        published = sum(pool.num_published for pool in self._scheduler.tables.pools)
        is_due = self._guard is not None and published != self._published_when_idle
        if is_due and self._requests.world.any(has_other_threads()):
            self._take_pass()
        self._published_when_idle = published

    def _is_found(self, sequence: Sequence) -> bool:
        return (sequence.salt or b"").startswith(tagged(self._values, b""))

    def _stop_exposed(self) -> None:
        """The user's code could edit the weights and restore them unseen, so what follows a token is not shared."""
        for request in self._exposed:
            if request.num_generated:
                request.publishes = False
                for sequence in _sequences(request):
                    sequence.publishes = False
        self._exposed = [request for request in self._exposed if request.publishes and not request.is_done]

    def _is_worth_a_pass(self, arrivals: list[Request]) -> bool:
        assert self._guard is not None
        scheduler, tables = self._scheduler, self._scheduler.tables
        lengths = [len(prompt) for request in arrivals for prompt in request.prompts]
        if not (num_tokens := sum(length for length in lengths if length >= tables.spec.block_size)):
            return not self._guard.pass_bytes
        if not scheduler.running or self._guard.pass_bytes < FREE_BYTES or self._requests.world.size > 1:
            return True
        if (
            num_tokens + scheduler.counters.computed_tokens - self._computed_at_pass
            >= TOKENS_PER_PASS * self._pass_tokens
        ):
            return True
        hits = (tables.count_indexed(sequence) for request in arrivals for sequence in _sequences(request))
        return sum(hits) >= self._pass_tokens

    def _take_pass(self) -> int:
        assert self._guard is not None
        self._forget_if_changed(values := self._guard.read_values().number)
        self._has_fresh_pass, self._computed_at_pass = True, self._scheduler.counters.computed_tokens
        return values

    def _retag(self, request: Request, tag: bytes) -> None:
        assert request.salt is not None
        request.salt = tag + request.salt[TAG_BYTES:]
        for sequence in _sequences(request):
            if sequence.salt is not None and not sequence.salt.startswith(tag):
                sequence.hashes, sequence.salt = [], tag + sequence.salt[TAG_BYTES:]
                self._scheduler.tables.expect(sequence)

    def _forget_if_changed(self, values: int) -> None:
        """Only to free their memory."""
        if values != self._values:
            for pool in self._scheduler.tables.pools:
                for block in list(pool.cached):
                    pool.forget(block)
            self._values = values


def _sequences(request: Request) -> list[Sequence]:
    return [sequence for group in request.groups for sequence in group.sequences]
