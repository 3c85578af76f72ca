"""Kernels for matrix products: several at once for a few rows, and those of the experts that tokens have chosen."""

import triton
import triton.language as tl
from hf_paged.kernels.triton.runtime import EXACT, NEARLY_EXACT, dot, loop_range, rounded


@triton.jit
def _multiply(
    outputs: tl.tensor,  # [TILE_ROWS, 1]: pointers to the rows of the result
    inputs: tl.tensor,  # and to those of the input
    is_real: tl.tensor,  # [TILE_ROWS, 1]
    columns: tl.tensor,  # [1, TILE_COLUMNS]
    weight: tl.tensor,
    bias: tl.tensor,  # or None
    IS_TRANSPOSED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One tile of a product. Both factors are first rounded to the result's dtype, as a cast would."""
    dtype: tl.constexpr = outputs.dtype.element_ty
    total = tl.zeros([outputs.shape[0], columns.shape[1]], tl.float32)
    for start in range(0, INPUTS, TILE_DEPTH):
        depth = start + tl.arange(0, TILE_DEPTH)
        left = tl.load(inputs + depth[None, :], is_real & (depth[None, :] < INPUTS), 0.0)
        offsets = (
            depth[:, None].to(tl.int64) * OUTPUTS + columns if IS_TRANSPOSED else columns * INPUTS + depth[:, None]
        )
        right = tl.load(weight + offsets, (depth[:, None] < INPUTS) & (columns < OUTPUTS), 0.0)
        total = dot(_as(left, dtype), _as(right, dtype), total, PRECISION)
    if bias is not None:
        total += tl.load(bias + columns, columns < OUTPUTS, 0.0).to(tl.float32)
    tl.store(outputs + columns, rounded(total, dtype), is_real & (columns < OUTPUTS))


@triton.jit
def _as(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x if x.dtype == dtype else rounded(x.to(tl.float32), dtype)


@triton.jit(do_not_specialize=["num_rows"])
def products_kernel(
    outputs: tl.tuple,  # each tuple has an entry for each product
    inputs: tl.tuple,
    weights: tl.tuple,
    biases: tl.tuple,  # any tensor, for a product that has none
    num_rows: tl.tensor,
    HAS_BIAS: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTHS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    """Products of at most `TILE_ROWS` rows that do not wait for each other. The grid is the tiles of columns of all."""
    tile, rows = tl.program_id(0), tl.arange(0, TILE_ROWS)[:, None]
    for INDEX in tl.static_range(len(OUTPUTS)):
        if (tile >= 0) & (tile * TILE_COLUMNS < OUTPUTS[INDEX]):
            _multiply(
                outputs[INDEX] + rows * OUTPUTS[INDEX],
                inputs[INDEX] + rows * INPUTS[INDEX],
                rows < num_rows,
                tile.to(tl.int64) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :],
                weights[INDEX],
                biases[INDEX] if HAS_BIAS[INDEX] else None,
                tl.constexpr(IS_TRANSPOSED[INDEX]),
                tl.constexpr(OUTPUTS[INDEX]),
                tl.constexpr(INPUTS[INDEX]),
                tl.constexpr(TILE_DEPTHS[INDEX]),
                NEARLY_EXACT,  # for a float32 adapter in a model of half precision
            )
        tile -= (OUTPUTS[INDEX] + TILE_COLUMNS - 1) // TILE_COLUMNS


@triton.jit
def _experts_of(choices: tl.tensor, places: tl.tensor, count: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """A choice of no expert goes to one more, after the last. A place past the end goes to none."""
    experts = tl.load(choices + places, places < count, 0)
    return tl.where(places < count, tl.where((experts >= 0) & (experts < EXPERTS), experts, EXPERTS), EXPERTS + 1)


@triton.jit(do_not_specialize=["count"])
def sort_kernel(
    order: tl.tensor,  # [count]: the choices, sorted by expert
    starts: tl.tensor,  # [EXPERTS + 2]: where in `order` each expert's choices begin, and the last end
    choices: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each program counts the choices of the experts before its own, and then lists those of its own."""
    expert, before = tl.program_id(0), tl.zeros([TILE], tl.int32)
    for start in loop_range(0, count, TILE):
        before += (_experts_of(choices, start + tl.arange(0, TILE), count, EXPERTS) < expert).to(tl.int32)
    end = tl.sum(before)
    tl.store(starts + expert, end)
    for start in loop_range(0, count, TILE):
        places = start + tl.arange(0, TILE)
        is_own = (_experts_of(choices, places, count, EXPERTS) == expert) & (places < count)
        tl.store(order + end + tl.cumsum(is_own.to(tl.int32)) - 1, places, is_own)
        end += tl.sum(is_own.to(tl.int32))


@triton.jit
def experts_kernel(
    output: tl.tensor,  # [choices, OUTPUTS]
    x: tl.tensor,  # [choices / CHOICES_PER_INPUT, INPUTS]
    weight: tl.tensor,  # [EXPERTS, OUTPUTS, INPUTS], or with the last two exchanged
    bias: tl.tensor,  # [EXPERTS, OUTPUTS], or None
    order: tl.tensor,  # these two as `sort_kernel` leaves them
    starts: tl.tensor,
    CHOICES_PER_INPUT: tl.constexpr,
    IS_TRANSPOSED: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_WIDTH: tl.constexpr,  # holds one more
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    """Each program has a tile of one expert's choices and a tile of columns, so a popular expert gets many."""
    COLUMN_TILES: tl.constexpr = (OUTPUTS + TILE_COLUMNS - 1) // TILE_COLUMNS
    tile, experts = tl.program_id(0) // COLUMN_TILES, tl.arange(0, EXPERTS_WIDTH)
    firsts, ends = (
        tl.load(starts + experts, experts <= EXPERTS, 0),
        tl.load(starts + experts + 1, experts <= EXPERTS, 0),
    )
    counts = tl.cdiv(ends - firsts, TILE_ROWS)
    within = tile - (tl.cumsum(counts) - counts)
    is_own = (within >= 0) & (within < counts)
    end = tl.sum(tl.where(is_own, ends, 0))
    if end == 0:  # the grid has room for the most tiles that there can be
        return
    expert = tl.sum(tl.where(is_own, experts, 0)).to(tl.int64)
    places = tl.sum(tl.where(is_own, firsts + within * TILE_ROWS, 0)) + tl.arange(0, TILE_ROWS)[:, None]
    choices = tl.load(order + places, places < end, 0).to(tl.int64)
    columns = tl.program_id(0) % COLUMN_TILES * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    if expert == EXPERTS:
        tl.store(output + choices * OUTPUTS + columns, 0.0, (places < end) & (columns < OUTPUTS))
        return
    _multiply(
        output + choices * OUTPUTS,
        x + choices // CHOICES_PER_INPUT * INPUTS,
        places < end,
        columns,
        weight + expert * OUTPUTS * INPUTS,
        None if bias is None else bias + expert * OUTPUTS,
        IS_TRANSPOSED,
        OUTPUTS,
        INPUTS,
        TILE_DEPTH,
        EXACT,
    )
