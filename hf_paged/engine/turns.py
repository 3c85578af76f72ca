"""Callers take turns at driving an engine, so there is no background thread to start or stop.

Ctrl-C can strike on entry to any Python function, a context manager's exit included. So the lock is let go by a plain
`finally`, and a waiter that is never woken looks again by itself.
"""

import functools
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from hf_paged.fork import call_after_fork

P = ParamSpec("P")
R = TypeVar("R")

POLL_SECONDS = 0.1


def has_other_threads() -> bool:
    """That could edit a model. Any progress bar leaves a thread of tqdm's behind, which cannot."""
    own = threading.current_thread()
    return any(each is not own and type(each).__module__ != "tqdm._monitor" for each in threading.enumerate())


def exclusive(method: Callable[Concatenate[Any, P], R]) -> Callable[Concatenate[Any, P], R]:
    """Run a method through its object's `edit`, which keeps other threads out."""

    @functools.wraps(method)
    def edit(owner: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return cast(R, owner.edit(lambda: method(owner, *args, **kwargs)))

    return edit


class Turns:
    """A lock for which short edits go before the next step, and whose waiters leave as soon as their work is done."""

    def __init__(self) -> None:
        self._renew()
        call_after_fork(self._renew)

    def _renew(self) -> None:
        self._lock = threading.RLock()  # for its owner check: only the thread that holds it can release it
        self._holder: int | None = None
        self._waiters: dict[SimpleQueue[None], bool] = {}  # and whether each wants to edit

    @property
    def is_mine(self) -> bool:
        return self._holder == threading.get_ident()

    def _may_go(self, is_edit: bool) -> bool:
        """A step gives way to the edits that are waiting."""
        return is_edit or not any(self._waiters.values())

    def take(self, work: Callable[[], object], is_edit: bool, give_up: Callable[[], bool]) -> None:
        """Run a step or an edit under the lock, unless it is time to `give_up` first."""
        me, alarm = threading.get_ident(), SimpleQueue[None]()
        try:
            self._waiters[alarm] = is_edit
            while not (self._may_go(is_edit) and self._lock.acquire(blocking=False)):
                if give_up():
                    return
                try:  # noqa: SIM105
                    alarm.get(timeout=POLL_SECONDS)
                except Empty:
                    pass
            self._holder = me
            if is_edit or not give_up():
                work()
        finally:
            try:
                if self._holder == me:
                    self._holder = None
                self._lock.release()
            except RuntimeError:  # it was never taken
                pass
            finally:
                self._waiters.pop(alarm, None)
                for other in list(self._waiters):
                    other.put(None)
