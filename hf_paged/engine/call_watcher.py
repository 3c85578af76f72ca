"""Watches which functions a piece of work enters."""

import cProfile
import gc
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")


def watch_calls(work: Callable[[], T], on_event: Callable[[FrameType, str, Any], None]) -> T:
    """Run `work` with `on_event` as this thread's profile function. A profiler of the user's is paused meanwhile.

    So is the garbage collector, whose finalizers and callbacks would look like a part of the work.
    """
    previous: Any = sys.getprofile()

    def watched() -> T:
        try:
            sys.setprofile(on_event)
            return work()
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if isinstance(previous, cProfile.Profile):
                previous.enable()

    return without_collection(watched)


def without_collection(work: Callable[[], T]) -> T:
    collects = gc.isenabled()
    try:
        gc.disable()
        return work()
    finally:
        if collects:
            gc.enable()
