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

from hf_paged.kernels.cpu import launch
from hf_paged.kernels.cpu.toolchain import cache, library
from hf_paged.kernels.fused import Linear

SAMPLE_WEIGHT = 2**20  # elements: a larger weight is timed on its first outputs
MARGIN = 1.25  # how much faster torch must be, to make up for noise and for the fusions that are lost
PAIRS_MARGIN = 1.1
ROUNDS = 5

NativeProduct = Callable[..., Tensor]  # of the input, the layer, the number of threads, and perhaps whether in pairs
TorchProduct = Callable[[Tensor, Linear], Tensor]


def stored_winner(
    target: library.Target, key: tuple[object, ...], run_race: Callable[[], bytes | None]
) -> bytes | None:
    """Read a race's winner from disk, or else run the race and store its winner, if it has one."""
    name = "-".join(map(str, ("choice", library.fingerprint(target), torch.__version__, *key)))
    winner = cache.read(name)
    if winner is None:
        winner = run_race()
        if winner:
            cache.write(name, winner)
    return winner


def race_pairs(native: NativeProduct) -> bytes:
    """Time bfloat16 pairs against float32. To win, pairs must also give the same result.

    Both run on one thread, so that a busy machine slows them alike.
    """
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 1024, generator=generator, device="cpu").bfloat16() for rows in (64, 256))
    wide, paired = (partial(native, x, Linear(weight, None), 1, pairs) for pairs in (False, True))
    if not torch.allclose(paired().float(), wide().float(), rtol=2**-7, atol=1e-2):
        return b"wide"
    wide_seconds, paired_seconds = map(min, *[(_seconds(wide), _seconds(paired)) for _ in range(2 * ROUNDS)])
    return b"pairs" if paired_seconds * PAIRS_MARGIN < wide_seconds else b"wide"


def race(weight: Tensor, rows: int, native: NativeProduct, torch_linear: TorchProduct) -> bytes | None:
    """Time our product against torch's. Return `None` if the machine is too busy to tell, as a winner is kept."""
    weight = launch.alias(weight)
    sample = weight[: max(256, SAMPLE_WEIGHT // weight.shape[1] // 64 * 64)]
    layer = Linear(sample if weight.is_contiguous() else sample.T.contiguous().T, None)
    x = sample.new_ones(rows, sample.shape[1])
    threads = launch.num_threads()
    ours = theirs = float("inf")
    for attempt in range(ROUNDS):
        ours = min(ours, _seconds(native, x, layer, threads))
        theirs = min(theirs, _seconds(torch_linear, x, layer))
        if attempt and theirs > 2 * ours:  # the first attempt includes one-off set-up
            return b"native"
    if threads > 1 and min(_seconds(native, x, layer, 1) for _ in range(2)) < MARGIN * ours:
        return None
    return b"torch" if theirs * MARGIN < ours else b"native"


def _seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start
