"""Watches which functions a piece of work enters."""

import cProfile
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")


def watch_calls(work: Callable[[], T], on_event: Callable[[FrameType, str, Any], None]) -> T:
    """Run `work` with `on_event` as this thread's profile function. A profiler of the user's is paused meanwhile."""
    previous: Any = sys.getprofile()
    try:
        sys.setprofile(on_event)
        return work()
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if isinstance(previous, cProfile.Profile):
            previous.enable()
