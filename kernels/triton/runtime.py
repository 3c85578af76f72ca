"""The GPU as kernels see it, and the few places where Triton's interpreter must be helped to act as a GPU does."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
EXACT = tl.constexpr("ieee")
NEARLY_EXACT = tl.constexpr("tf32x3")  # float32 products on tensor cores, in three passes
ELEMENTS_PER_PROGRAM = 2048  # for kernels that only stream through memory


class Gpu(NamedTuple):
    multiprocessors: int
    capability: tuple[int, int]
    shared_memory: int  # bytes that one program may use

    @property
    def has_tensor_cores(self) -> bool:
        """That Triton uses. It leaves a T4's idle, and has no bfloat16 there."""
        return self.capability >= (8, 0)


@cache
def describe_gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":  # the interpreter runs one program at a time, with the tiles of an A100
        return Gpu(multiprocessors=1, capability=(8, 0), shared_memory=163 * 1024)
    properties = torch.cuda.get_device_properties(device)
    shared_memory = getattr(properties, "shared_memory_per_block_optin", 64 * 1024)  # a ROCm build may not say
    return Gpu(properties.multi_processor_count, (properties.major, properties.minor), shared_memory)


def ceil_div(total: int, part: int) -> int:
    return -(-total // part)


def padded(size: int, least: int = 1) -> int:
    """The power of two that holds `size`: every side of a Triton tile is one."""
    return max(least, 1 << (size - 1).bit_length())


def _interpreted_range(start: Any, stop: Any, step: Any, num_stages: Any = None) -> Iterator[Any]:
    while start < stop:
        yield start
        start = start + step


# Under NumPy 2.4, the interpreter of Triton 3.6 cannot take a run-time bound in `range`. Writing `while` in the
# kernels would lose software pipelining on a GPU.
loop_range = _interpreted_range if INTERPRETED else tl.range


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest `dtype`. The interpreter's own cast to bfloat16 truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        result = (bits >> 16).to(tl.uint16).to(dtype, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr = EXACT) -> tl.tensor:
    """`total + a @ b`, by default with no TF32. The interpreter would multiply the bits of bfloat16 as integers."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The interpreter has no libdevice. This form cannot overflow."""
    decay = tl.exp(-2.0 * tl.abs(x))
    size = (1.0 - decay) / (1.0 + decay)
    return tl.where(x < 0, -size, size)
