"""Kernels for the operations between the matrix products. They compute in float32, and round once."""

import math

import triton
import triton.language as tl
from hf_paged.kernels.triton.runtime import rounded, tanh

GELU_SCALE = tl.constexpr(math.sqrt(2 / math.pi))
ERF_SCALE = tl.constexpr(math.sqrt(0.5))


@triton.jit(do_not_specialize=["num_rows"])
def norm_kernel(
    output: tl.tensor,
    x: tl.tensor,  # [rows, SIZE]
    weight: tl.tensor,  # [WEIGHT_ROWS, SIZE], or None, and so may the bias be
    bias: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
    num_rows: tl.tensor,
    IS_CENTERED: tl.constexpr,
    WEIGHT_ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    mask = (rows < num_rows) & (columns < SIZE)
    wide = tl.load(x + rows * SIZE + columns, mask, 0.0).to(tl.float32)
    if IS_CENTERED:
        wide = tl.where(mask, wide - tl.sum(wide, 1)[:, None] / SIZE, 0.0)
    wide *= tl.rsqrt(tl.sum(wide * wide, 1) / SIZE + eps)[:, None]
    places = rows % WEIGHT_ROWS * SIZE + columns
    if weight is not None:
        wide *= tl.load(weight + places, mask, 0.0).to(tl.float32) + weight_offset
    if bias is not None:
        wide += tl.load(bias + places, mask, 0.0).to(tl.float32)
    tl.store(output + rows * SIZE + columns, rounded(wide, output.dtype.element_ty), mask)


@triton.jit
def _activate(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "silu" or FUNCTION == "sigmoid":
        decay = tl.exp(-tl.abs(x))
        gate = tl.where(x < 0, decay, 1.0) / (1.0 + decay)
        x = x * gate if FUNCTION == "silu" else gate
    elif FUNCTION == "gelu":
        x *= 0.5 * (1.0 + tl.erf(x * ERF_SCALE))
    elif FUNCTION == "gelu_tanh":
        x *= 0.5 * (1.0 + tanh((x + 0.044715 * x * x * x) * GELU_SCALE))
    elif FUNCTION == "tanh":
        x = tanh(x)
    elif FUNCTION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif FUNCTION == "reciprocal":
        x = 1.0 / x
    elif FUNCTION == "softplus":
        small = tl.exp(-tl.abs(x))
        x = tl.where(x < 0, 0.0, x) + tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1.0 + small))
    return x


@triton.jit
def combine_kernel(
    output: tl.tensor,
    sources: tl.tuple,  # this and the next five have an entry for each factor of each term
    STRIDES: tl.constexpr,
    TABLES: tl.constexpr,  # the row of `columns`, or -1 if they are in order
    FUNCTIONS: tl.constexpr,
    OFFSETS: tl.constexpr,
    SCALES: tl.constexpr,  # of the term that the factor ends, or else 0
    columns: tl.tensor,  # [tables, WIDTH], or None
    CONSTANT: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A sum of products. The grid is (rows, tiles of a row)."""
    row = tl.program_id(0).to(tl.int64)
    places = tl.program_id(1) * TILE + tl.arange(0, TILE)
    is_real = places < WIDTH
    total = tl.full([TILE], CONSTANT, tl.float32)
    product = tl.full([TILE], 1.0, tl.float32)
    for INDEX in tl.static_range(len(sources)):
        if TABLES[INDEX] < 0:
            own, is_present = places, is_real
        else:
            own = tl.load(columns + TABLES[INDEX] * WIDTH + places, is_real, -1)
            is_present = own >= 0
        x = tl.load(sources[INDEX] + row * STRIDES[INDEX] + own, is_present, 0.0).to(tl.float32)
        product *= tl.where(is_present, _activate(x, tl.constexpr(FUNCTIONS[INDEX])) + OFFSETS[INDEX], 0.0)
        if SCALES[INDEX] != 0:
            total += product * SCALES[INDEX]
            product = tl.full([TILE], 1.0, tl.float32)
    tl.store(output + row * WIDTH + places, rounded(total, output.dtype.element_ty), is_real)
