"""Chooses among our matrix products and torch's by timing them, once for each machine.

The instruction that multiplies bfloat16 in pairs is faster than float32 on some CPUs and slower on others. Torch has
AMX where the CPU does. A choice is kept on disk because it changes the rounding: results then repeat from one process
to the next.
"""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hf_paged.kernels.cpu import cache, launch, library
from hf_paged.kernels.cpu.tensors import alias
from hf_paged.kernels.fused import Linear

MAX_UNTIMED_ROWS = 4  # so few rows only wait for memory, and a fused block saves more than any product could
MIN_TIMED_WEIGHT = 2**17  # elements
SAMPLE_WEIGHT = 2**20  # elements: a larger weight is timed on its first outputs
ROW_BUCKETS = (16, 64, 256)  # the last stands for any more
MARGIN = 1.25  # how much faster torch must be, to make up for noise and for the fusions that are lost
PAIRS_MARGIN = 1.1
ROUNDS = 5

NativeProduct = Callable[..., Tensor]  # of the input, the layer, the number of threads, and perhaps whether in pairs


def torch_linear(x: Tensor, layer: Linear) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return torch.nn.functional.linear(x, *layer)


class Tuner:
    def __init__(self, target: library.Target) -> None:
        self.target = target
        self.choices: dict[tuple[object, ...], bytes | None] = {}

    def prefers_pairs(self, native: NativeProduct) -> bool:
        return self._winner(("pairs",), lambda: race_pairs(native)) == b"pairs"

    def prefers_torch(self, layer: Linear, rows: int, native: NativeProduct) -> bool:
        weight, threads = layer.weight, torch.get_num_threads()
        if rows <= MAX_UNTIMED_ROWS or weight.numel() < MIN_TIMED_WEIGHT:
            return False
        if launch.forked and threads > 1:  # torch would wait for threads that were left in the parent
            return False
        rows = next((bucket for bucket in ROW_BUCKETS if rows <= bucket), ROW_BUCKETS[-1])
        key = weight.dtype, weight.is_contiguous(), weight.shape[1].bit_length(), rows, threads
        return self._winner(key, lambda: race(weight, rows, native)) == b"torch"

    def _winner(self, key: tuple[object, ...], run_race: Callable[[], bytes | None]) -> bytes | None:
        if key not in self.choices:
            name = "-".join(map(str, ("choice", library.fingerprint(self.target), torch.__version__, *key)))
            if (winner := cache.read(name)) is None and (winner := run_race()):
                cache.write(name, winner)
            self.choices[key] = winner
        return self.choices[key]


def race_pairs(native: NativeProduct) -> bytes:
    """On one thread, so that a busy machine slows both alike. To win, pairs must also give the same result."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 1024, generator=generator, device="cpu").bfloat16() for rows in (64, 256))
    wide, paired = (partial(native, x, Linear(weight, None), 1, pairs) for pairs in (False, True))
    if not torch.allclose(paired().float(), wide().float(), rtol=2**-7, atol=1e-2):
        return b"wide"
    wide_seconds, paired_seconds = map(min, *[(_seconds(wide), _seconds(paired)) for _ in range(2 * ROUNDS)])
    return b"pairs" if paired_seconds * PAIRS_MARGIN < wide_seconds else b"wide"


def race(weight: Tensor, rows: int, native: NativeProduct) -> bytes | None:
    """The winner, or `None` if the machine is too busy to tell: a wrong choice would be kept for good."""
    weight = alias(weight)
    sample = weight[: max(256, SAMPLE_WEIGHT // weight.shape[1] // 64 * 64)]
    layer = Linear(sample if weight.is_contiguous() else sample.T.contiguous().T, None)
    x, threads = sample.new_ones(rows, sample.shape[1]), launch.num_threads()
    ours = theirs = float("inf")
    for attempt in range(ROUNDS):
        ours, theirs = min(ours, _seconds(native, x, layer, threads)), min(theirs, _seconds(torch_linear, x, layer))
        if attempt and theirs > 2 * ours:  # the first attempt includes one-off set-up
            return b"native"
    if threads > 1 and min(_seconds(native, x, layer, 1) for _ in range(2)) < MARGIN * ours:
        return None
    return b"torch" if theirs * MARGIN < ours else b"native"


def _seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start
