"""The limits that running out of memory sets, and the retries in halves that find them."""

from collections import abc
from collections.abc import Callable
from typing import TypeVar

from hf_paged.engine.memory.budget import Account
from hf_paged.errors import is_out_of_memory

T = TypeVar("T")
R = TypeVar("R")

PATIENCE = 32  # runs without a failure, after which the limit doubles at each run
CAPPED_STEPS = 256  # after which the pool may grow again, as what took the memory may be gone
MAX_RESTARTS = 3  # with no logits in between


def halves(items: abc.Sequence[T]) -> tuple[abc.Sequence[T], abc.Sequence[T]]:
    middle = (len(items) + 1) // 2
    return items[:middle], items[middle:]


class Backoff:
    """Retries work that runs out of memory in halves, and remembers for a while what size fits."""

    def __init__(self, full: int) -> None:
        self.full = full
        self.reset()

    def reset(self) -> None:
        self.limit, self._good_runs = self.full, 0

    def run(
        self,
        work: Callable[[T], R],
        whole: T,
        on_failure: Callable[[Exception], None],
        size: Callable[[T], int],
        split: Callable[[T], tuple[T, T]],
    ) -> list[R]:
        """Return the results of `work` on consecutive parts of `whole`. It must bear being repeated."""
        results, parts = [], [whole]
        while parts:
            part = parts.pop()
            if size(part) <= self.limit:
                try:
                    results.append(work(part))
                    continue
                except Exception as error:
                    if size(part) == 1 or not is_out_of_memory(error):
                        raise
                    self.limit, self._good_runs = (size(part) + 1) // 2, 0
                    on_failure(error)
            parts += reversed(split(part))
        self._good_runs += 1
        if self._good_runs > PATIENCE:
            self.limit = min(self.full, 2 * self.limit)
        return results


class MemoryPressure:
    """The limits that running out of memory has set. They lift again as steps succeed."""

    def __init__(self, account: Account, max_tokens: int, max_rows: int) -> None:
        self.account = account
        self.forwards = Backoff(max_tokens)
        self.choices = Backoff(max_rows)  # of rows whose next tokens are chosen together
        self._capped_steps = self._restarts = 0

    def cap_pool(self, share: float = 1.0) -> None:
        self.account.stop_growing(share)
        self._capped_steps = CAPPED_STEPS

    def uncap_pool(self) -> None:
        self.account.ceilings, self._capped_steps = {}, 0

    def may_restart(self) -> bool:
        """For work that cannot be split further: whether to try it again from an empty pool."""
        self._restarts = (self._restarts + 1) % (MAX_RESTARTS + 1)
        return bool(self._restarts)

    def note_progress(self) -> None:
        self._restarts = 0
        if self.account.ceilings:
            self._capped_steps = (self._capped_steps or CAPPED_STEPS) - 1  # a failed growth caps the pool by itself
            if not self._capped_steps:
                self.uncap_pool()

    def reset(self) -> None:
        self.forwards.reset()
        self.choices.reset()
        self.uncap_pool()
