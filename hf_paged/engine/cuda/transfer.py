"""Moves data between the host and a GPU without stalling either, and keeps the engine's work in order on the GPU."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy host values to a device. From pinned memory, the host need not wait for the work that is queued there."""
    host = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type != "cuda":
        return host.to(device)
    pinned = torch.empty(host.shape, dtype=host.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(host).to(device, non_blocking=True)


class Download:
    """Tensors on their way from one device to the host."""

    def __init__(self, *tensors: Tensor) -> None:
        on_gpu = tensors[0].is_cuda
        self._copies = [tensor.to("cpu", non_blocking=on_gpu) for tensor in tensors]
        self._copied = torch.cuda.current_stream(tensors[0].device).record_event() if on_gpu else None

    def wait(self) -> list[Tensor]:
        """One host sync. It waits for the copies alone, not for what was launched after them."""
        if self._copied is not None:
            self._copied.synchronize()
        return self._copies


@functools.cache
def _engine_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device)  # at first use, which is nearly always the default stream


def hand_over(tensor: Tensor) -> Tensor:
    """Tell the allocator that the caller's stream will use a tensor that was made on the engine's."""
    if tensor.is_cuda and (caller := torch.cuda.current_stream(tensor.device)) != _engine_stream(tensor.device):
        tensor.record_stream(caller)
    return tensor


def run_on_engine_streams(gpus: list[torch.device], work: Callable[[], T]) -> T:
    """Run `work` on the engine's one stream of each GPU, whichever thread and stream call.

    It goes after all that the caller has queued, and before all that it queues next.
    """
    with ExitStack() as stack:
        for device in gpus:
            if (caller := torch.cuda.current_stream(device)) != _engine_stream(device):
                _engine_stream(device).wait_stream(caller)
                stack.callback(caller.wait_stream, _engine_stream(device))
                stack.enter_context(torch.cuda.stream(_engine_stream(device)))
        return work()
