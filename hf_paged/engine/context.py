"""The state of autograd and of CUDA's streams in which all work on a KV pool runs."""

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from hf_paged.engine.cuda.transfer import run_on_engine_streams

T = TypeVar("T")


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
