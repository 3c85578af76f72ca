"""Multiplies each token by the weights of the experts that it has chosen, with no word from the host."""

import triton
import triton.language as tl
from hf_paged.kernels.triton.runtime import dot, loop_range, rounded


@triton.jit
def experts_kernel(
    output: tl.tensor,  # [choices, OUTPUTS]
    x: tl.tensor,  # [choices / CHOICES_PER_INPUT, INPUTS]
    weight: tl.tensor,  # [experts, OUTPUTS, INPUTS], or with the last two exchanged
    bias: tl.tensor,  # [experts, OUTPUTS], or None
    order: tl.tensor,  # the choices, sorted by expert
    starts: tl.tensor,  # [experts + 1]: where in `order` each expert's choices begin
    CHOICES_PER_INPUT: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    """The grid is (tiles of columns, experts). The programs of an expert that nobody chose read none of its weights."""
    dtype: tl.constexpr = output.dtype.element_ty
    expert = tl.program_id(1).to(tl.int64)
    columns = (tl.program_id(0) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    matrix = weight + expert * OUTPUTS * INPUTS
    end = tl.load(starts + expert + 1)
    for first in loop_range(tl.load(starts + expert), end, TILE_ROWS):
        places = (first + tl.arange(0, TILE_ROWS))[:, None]
        choices = tl.load(order + places, places < end, 0)
        total = tl.zeros([TILE_ROWS, TILE_COLUMNS], tl.float32)
        for depth in range(0, INPUTS, TILE_DEPTH):
            inputs = depth + tl.arange(0, TILE_DEPTH)
            rows = x + choices // CHOICES_PER_INPUT * INPUTS + inputs[None, :]
            left = tl.load(rows, (places < end) & (inputs[None, :] < INPUTS), 0.0)
            offsets = inputs[:, None] * OUTPUTS + columns if IS_TRANSPOSED else columns * INPUTS + inputs[:, None]
            right = tl.load(matrix + offsets, (inputs[:, None] < INPUTS) & (columns < OUTPUTS), 0.0)
            total = dot(left, right if right.dtype == dtype else rounded(right.to(tl.float32), dtype), total)
        if bias is not None:
            total += tl.load(bias + expert * OUTPUTS + columns, columns < OUTPUTS, 0.0).to(tl.float32)
        tl.store(output + choices * OUTPUTS + columns, rounded(total, dtype), (places < end) & (columns < OUTPUTS))
