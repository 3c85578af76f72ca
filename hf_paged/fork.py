"""A forked child, such as a `datasets.map` worker, must not wait for threads that only its parent has."""

import os
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, cast

_parent = os.getpid()
_after_fork: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def go_serial_if_forked() -> None:
    """OpenMP waits forever for its parent's team, so a child that is about to use us gets one thread."""
    if os.getpid() != _parent:
        import torch  # `import hf_paged` does without it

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
