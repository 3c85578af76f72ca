"""Watches which Python functions a piece of work enters."""

import cProfile
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def watching_calls(on_call: Callable[[FrameType], None]) -> Iterator[None]:
    """On this thread only. A profiler of the user's is paused meanwhile."""

    def profile(frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            on_call(frame)

    previous: Any = sys.getprofile()
    try:
        sys.setprofile(profile)
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if isinstance(previous, cProfile.Profile):
            previous.enable()
