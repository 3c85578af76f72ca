"""How a client that batches whole `generate` calls tells the next one to hand its work over, and not to wait."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from hf_paged.patches.continuous import Submission
from hf_paged.patches.runtime import Snapshot


@dataclass
class Intercept:
    """Lets a client submit a call and collect it later. It applies to the next `generate` on this thread."""

    snapshot: Snapshot | str | None = None  # taken a moment ago; filled in if not
    result: Any = None  # to be returned at once
    batched_only: bool = False  # unwind without running a call that takes another route
    on_host: bool = False  # its inputs have been left on the host, so Transformers prepares it there
    interrupted: Callable[[], bool] | None = None  # asked at each step of a call that takes another route

    def stop_if_interrupted(self, *_: Any, **__: Any) -> bool:
        """A stopping criterion."""
        if self.interrupted is not None and self.interrupted():
            raise CancelledError
        return False


class Submitted(BaseException):
    """Unwinds an intercepted `generate`, and whatever called it, once the engine has the call."""

    def __init__(self, submission: Submission | None) -> None:
        self.submission = submission


intercept: ContextVar[Intercept | None] = ContextVar("hf_paged_intercept", default=None)
