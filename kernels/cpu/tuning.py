"""Chooses among our matrix products and torch's by timing them, once for each machine.

The instruction that multiplies bfloat16 in pairs is faster than float32 on some CPUs and slower on others. Torch has
AMX where the CPU does. A choice is kept on disk because it changes the rounding: results then repeat from one process
to the next.

Our products are timed on float32 rows, as a table has them. Torch would widen others on all its threads, and on a busy
machine the wait for one of those would decide the result.
"""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hf_paged.kernels.cpu import launch
from hf_paged.kernels.cpu.toolchain import cache, library
from hf_paged.kernels.fused import Linear, Rows, Weight

SAMPLE_WEIGHT = 2**20  # elements: a larger weight is timed on its first outputs
# How much faster torch must be. A product in a table needs no launch of its own, and a wrong choice would be kept.
MARGIN = 1.6
MIN_PARALLEL_GAIN = 1.25  # on a machine that is not too busy
PAIRS_MARGIN = 1.1
ROUNDS = 5

# Given a layer, the number of threads and perhaps whether to use pairs, it returns a function of the input.
NativeProduct = Callable[..., Callable[[Tensor], Tensor]]


def torch_may_lead(target: library.Target) -> bool:
    """Whether torch may have instructions that the kernels lack. If not, it wins mostly by a busy moment."""
    return not target.triple.startswith("x86_64") or "+amx-tile" in target.features.split(",")


def stored_winner(
    target: library.Target, key: tuple[object, ...], run_race: Callable[[], bytes | None]
) -> bytes | None:
    """Read the faster form from disk, or else time both and store the winner, if there is one."""
    name = "-".join(map(str, ("choice", library.fingerprint(target), torch.__version__, *key)))
    winner = cache.read(name)
    if winner is None:
        winner = run_race()
        if winner:
            cache.write(name, winner)
    return winner


def time_pairs(native: NativeProduct) -> bytes:
    """Time bfloat16 pairs against float32. To win, pairs must also give the same result.

    Both run on one thread, so that a busy machine slows them alike.
    """
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 1024, generator=generator, device="cpu").bfloat16() for rows in (64, 256))
    wide, paired = (partial(native(linear_of(weight), 1, pairs), x.float()) for pairs in (False, True))
    if not torch.allclose(paired().float(), wide().float(), rtol=2**-7, atol=1e-2):
        return b"wide"
    wide_seconds, paired_seconds = map(min, *[(_seconds(wide), _seconds(paired)) for _ in range(2 * ROUNDS)])
    return b"pairs" if paired_seconds * PAIRS_MARGIN < wide_seconds else b"wide"


def time_product(linear: Linear, rows: int, native: NativeProduct) -> bytes | None:
    """Time our product against torch's. Return `None` if the machine is too busy to tell, as a winner is kept."""
    weight = launch.alias(linear.weight.read())
    outputs = max(256, SAMPLE_WEIGHT // linear.sizes[1] // 64 * 64)
    sample = weight[:, :outputs].contiguous() if linear.is_transposed else weight[:outputs]
    linear, threads = linear_of(sample, linear.is_transposed), launch.num_threads()
    x = sample.new_ones(rows, linear.x.width)
    parallel, serial, wide_x = native(linear, threads), native(linear, 1), x.float()
    ours = theirs = float("inf")
    for attempt in range(ROUNDS):
        ours = min(ours, _seconds(parallel, wide_x))
        theirs = min(theirs, _seconds(torch.mm, x, sample if linear.is_transposed else sample.T))
        if attempt and theirs > 2 * ours:  # the first attempt includes one-off set-up
            return b"native"
    if threads > 1 and min(_seconds(serial, wide_x) for _ in range(2)) < MIN_PARALLEL_GAIN * ours:
        return None
    return b"torch" if theirs * MARGIN < ours else b"native"


def linear_of(weight: Tensor, is_transposed: bool = False) -> Linear:
    output, x = (Rows(width, weight.dtype) for width in (weight.T if is_transposed else weight).shape)
    return Linear(output, x, Weight.at({"weight": weight}, "weight"), None, is_transposed)


def _seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start
