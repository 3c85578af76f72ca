"""Shares one memory budget between the engines of several models."""

import time
from collections.abc import Callable

from hf_paged.core.types import SequenceGroup
from hf_paged.engine.memory import budget
from hf_paged.engine.model_runner import ModelRunner
from hf_paged.engine.recovery import Recovery
from hf_paged.engine.request_table import RequestTable

PAUSE_SECONDS = 1.0  # with no step for this long, nobody is waiting for an engine's work
RETRY_SECONDS = 0.02


class Reclaimer:
    """An engine as a `MemoryOwner`: it gives memory to other models, and asks them for some."""

    def __init__(
        self, runner: ModelRunner, requests: RequestTable, recovery: Recovery, edit: Callable[..., object]
    ) -> None:
        self.runner, self.requests, self.recovery, self.edit = runner, requests, recovery, edit
        self.scheduler, self.world = requests.scheduler, runner.world
        self.stepped_at = 0.0
        self.may_wait = self.world.size == 1  # for the memory of other models
        self.is_paused = False  # it has work, such as a stream that is not being read, but has given up its blocks
        self.has_reclaimed = False  # for a stuck group, and no forward has run since
        self._others_were_busy = False  # when it did. One that has finished since then still holds its memory
        budget.register(self)

    @property
    def busy(self) -> bool:
        return self.scheduler.has_work and not self.is_paused

    def reclaim(self) -> None:
        """Make room for another model, also at the cost of parked groups, and of running ones that nobody drives."""
        if self.world.size == 1:  # the other ranks have not been asked
            self.edit(self._give_back, wait=False)

    def make_room_for(self, group: SequenceGroup) -> None:
        """A group has the pool to itself and cannot go on: find it memory, wait for some, or fail its request."""
        others, runner = budget.other_owners(self), self.runner
        if not self.has_reclaimed:
            self.has_reclaimed, self._others_were_busy = True, any(other.busy for other in others)
            runner.pressure.uncap_pool()
            for other in others:
                other.reclaim()
            runner.kv_cache.shrink(self.scheduler, keep_prefixes=False)
            for memory in runner.kv_cache.groups:
                memory.grows_exactly = len(runner.kv_cache.groups) > 1
            return
        self.has_reclaimed = False
        is_contended = self._others_were_busy or any(other.busy for other in others)
        if self.may_wait and is_contended and runner.capacity.would_fit_alone(group):
            self.recovery.restart()  # holding nothing while we wait, two models cannot block each other
            time.sleep(RETRY_SECONDS)
        else:
            request = self.requests.request_of[group]
            self.requests.fail(request, runner.capacity.outgrown(group.rows[0] // request.decoder.repeats, group))

    def _give_back(self) -> None:
        if time.monotonic() - self.stepped_at > PAUSE_SECONDS:
            self.requests.settle()
            while self.scheduler.running:
                self.scheduler.preempt(self.scheduler.running[-1])
                self.runner.kv_cache.apply(self.scheduler.take_moves())
            self.is_paused = True
        while self.scheduler.displace_parked():
            self.runner.kv_cache.apply(self.scheduler.take_moves())
        self.runner.release(self.scheduler)
