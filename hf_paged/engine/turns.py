"""Callers take turns at driving an engine, so there is no background thread to start or stop.

Ctrl-C can strike on entry to any Python function, a context manager's exit included. So the lock is let go by a plain
`finally`, and a waiter that is never woken looks again by itself.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from types import MethodType
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import torch

from hf_paged.engine.cuda.transfer import run_on_engine_streams
from hf_paged.errors import PagedError

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

POLL_SECONDS = 0.1

_parent = os.getpid()
_after_fork: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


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

    def edit(self, work: Callable[[], object], wait: bool = True) -> None:
        """Run `work` between two steps. Without `wait`, skip it if the engine is taken."""
        self._take(work, is_edit=True, give_up=lambda: not wait)

    def drive(self, step: Callable[[], object], done: Callable[[], bool]) -> None:
        """Run one step, unless another thread's steps get the work `done` first."""
        if self.is_mine:
            raise PagedError("generate was called from within a step of the same model: call it afterwards")
        self._take(lambda: done() or step(), is_edit=False, give_up=done)

    def _may_go(self, is_edit: bool) -> bool:
        """A step gives way to the edits that are waiting."""
        return is_edit or not any(self._waiters.values())

    def _take(self, work: Callable[[], object], is_edit: bool, give_up: Callable[[], bool]) -> None:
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


def run_on_pools(devices: Iterable[torch.device], work: Callable[[], T]) -> T:
    """Run work that touches KV pools. They outlive a caller's inference mode, so they must be made outside it."""
    if gpus := [device for device in devices if device.type == "cuda"]:
        work = functools.partial(run_on_engine_streams, gpus, work)
    if torch.is_inference_mode_enabled() or torch.is_grad_enabled():
        return _without_autograd(work)
    return work()


@torch.inference_mode(False)
@torch.no_grad()
def _without_autograd(work: Callable[[], T]) -> T:
    return work()


# A forked child, such as a `datasets.map` worker, must not wait for threads that only its parent has.


def go_serial_if_forked() -> None:
    """OpenMP waits forever for its parent's team, so a child that is about to use us gets one thread."""
    if os.getpid() != _parent:
        torch.set_num_threads(1)


def call_after_fork(method: Callable[[], None]) -> None:
    """Call an object's method in each forked child, to replace locks that other threads held. It is held weakly."""
    bound = cast(MethodType, method)
    _after_fork[bound.__self__] = bound.__func__


def _in_child() -> None:
    for owner, function in list(_after_fork.items()):
        function(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
