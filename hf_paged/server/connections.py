"""uvicorn, with the two bounds that it lacks: on a connection that makes no progress, and on the time to end."""

import os
import threading
import time
from types import FrameType
from typing import Any

import uvicorn

from hf_paged.server.costs import PATIENCE_SECONDS

GRACE_SECONDS = 2.0  # for the last errors to be sent, after the time that requests have to end


class BoundedServer(uvicorn.Server):
    def __init__(self, app: Any, shutdown_seconds: int) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=shutdown_seconds))
        self._seconds_to_end = shutdown_seconds + GRACE_SECONDS
        self._idle: dict[Any, tuple[object, float]] = {}  # each connection's state, and since when it has had that

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A thread that is stuck in a step would keep the interpreter from exiting."""
        if not self.should_exit:
            timer = threading.Timer(self._seconds_to_end, os._exit, [0])
            timer.daemon = True
            timer.start()
        super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # each second
            self._drop_idle(time.monotonic())
        return await super().on_tick(counter)

    def _drop_idle(self, now: float) -> None:
        """While a request is open, the app keeps the time. Between two, a header must come, or the answer be read."""
        before, self._idle = self._idle, {}
        for connection in list(self.server_state.connections):
            cycle = getattr(connection, "cycle", None)
            if cycle is None or cycle.response_complete:
                state = id(cycle), connection.transport.get_write_buffer_size()
                self._idle[connection] = old if (old := before.get(connection)) and old[0] == state else (state, now)
                if now - self._idle[connection][1] >= PATIENCE_SECONDS - 1:
                    connection.transport.abort()
