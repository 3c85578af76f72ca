"""Kernels for the operations between the matrix products. They compute in float32, and round once."""

import math

import triton
import triton.language as tl
from hf_paged.kernels.triton.pool import load_pointer
from hf_paged.kernels.triton.runtime import rounded, tanh

GELU_SCALE = tl.constexpr(math.sqrt(2 / math.pi))
ERF_SCALE = tl.constexpr(math.sqrt(0.5))


@triton.jit(do_not_specialize=["num_rows"])
def norm_kernel(
    output: tl.tensor,
    x: tl.tensor,  # [rows, SIZE]
    addend: tl.tensor,  # or None. It is added to `x` first, and the sum goes to `total`
    total: tl.tensor,
    weight: tl.tensor,  # [WEIGHT_ROWS, SIZE], or None, and so may the bias be
    bias: tl.tensor,
    num_rows: tl.tensor,
    eps: tl.tensor,
    weight_offset: tl.tensor,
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
    if addend is not None:
        wide += tl.load(addend + rows * SIZE + columns, mask, 0.0).to(tl.float32)
        narrow = rounded(wide, total.dtype.element_ty)
        tl.store(total + rows * SIZE + columns, narrow, mask)
        wide = narrow.to(tl.float32)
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
def _combine(
    row: tl.tensor,
    places: tl.tensor,
    sources: tl.tuple,
    columns: tl.tensor,
    SOURCES: tl.constexpr,
    STRIDES: tl.constexpr,
    TABLES: tl.constexpr,
    FUNCTIONS: tl.constexpr,
    OFFSETS: tl.constexpr,
    SCALES: tl.constexpr,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    CONSTANT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """One tile of a sum of products, whose factors are those from `FIRST` to `END`."""
    is_real = places < WIDTH
    total = tl.full(places.shape, CONSTANT, tl.float32)
    product = tl.full(places.shape, 1.0, tl.float32)
    for INDEX in tl.static_range(FIRST, END):
        if TABLES[INDEX] < 0:
            own, is_present = places, is_real
        else:
            own = tl.load(columns + TABLES[INDEX] + places, is_real, -1)
            is_present = own >= 0
        x = tl.load(sources[SOURCES[INDEX]] + row * STRIDES[INDEX] + own, is_present, 0.0).to(tl.float32)
        # Triton 3.6 hands an entry of a tuple on as a plain value.
        product *= tl.where(is_present, _activate(x, tl.constexpr(FUNCTIONS[INDEX])) + OFFSETS[INDEX], 0.0)
        if SCALES[INDEX] != 0:
            total += product * SCALES[INDEX]
            product = tl.full(places.shape, 1.0, tl.float32)
    return total


@triton.jit
def combine_kernel(
    output: tl.tensor,
    sources: tl.tuple,
    columns: tl.tensor,  # tables of columns, end to end, or None
    SOURCES: tl.constexpr,  # this and the next five have an entry for each factor of each term
    STRIDES: tl.constexpr,
    TABLES: tl.constexpr,  # where its table starts, or -1 if its columns are in order
    FUNCTIONS: tl.constexpr,
    OFFSETS: tl.constexpr,
    SCALES: tl.constexpr,  # of the term that the factor ends, or else 0
    BOUNDS: tl.constexpr,  # the factors with which each sum begins, and the last ends
    CONSTANTS: tl.constexpr,  # of each sum
    WIDTHS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A sum of products. The grid is (rows, tiles of a row)."""
    row, places = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    END: tl.constexpr = BOUNDS[1]
    CONSTANT: tl.constexpr = CONSTANTS[0]
    WIDTH: tl.constexpr = WIDTHS[0]
    x = _combine(
        row, places, sources, columns, SOURCES, STRIDES, TABLES, FUNCTIONS, OFFSETS, SCALES, 0, END, CONSTANT, WIDTH
    )
    tl.store(output + row * WIDTH + places, rounded(x, output.dtype.element_ty), places < WIDTH)


@triton.jit(do_not_specialize_on_alignment=["addresses", "slots"])
def store_kernel(
    query: tl.tensor,
    addresses: tl.tensor,
    slots: tl.tensor,
    sources: tl.tuple,  # from here to `TILE`, as for `combine_kernel`
    columns: tl.tensor,
    SOURCES: tl.constexpr,
    STRIDES: tl.constexpr,
    TABLES: tl.constexpr,
    FUNCTIONS: tl.constexpr,
    OFFSETS: tl.constexpr,
    SCALES: tl.constexpr,
    BOUNDS: tl.constexpr,
    CONSTANTS: tl.constexpr,
    WIDTHS: tl.constexpr,
    TILE: tl.constexpr,
    key_block_stride: tl.tensor,
    value_block_stride: tl.tensor,
    scale_block_stride: tl.tensor,  # None
    ALIGNED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> None:
    """Three sums of products: the queries, and the keys and values, which go straight into the pool.

    The grid is (tokens, the tiles of all three).
    """
    dtype: tl.constexpr = query.dtype.element_ty
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + row)
    for SUM in tl.static_range(3):
        places = tile * TILE + tl.arange(0, TILE)
        if (tile >= 0) & (tile * TILE < WIDTHS[SUM]):
            total = _combine(
                row,
                places,
                sources,
                columns,
                SOURCES,
                STRIDES,
                TABLES,
                FUNCTIONS,
                OFFSETS,
                SCALES,
                tl.constexpr(BOUNDS[SUM]),
                tl.constexpr(BOUNDS[SUM + 1]),
                tl.constexpr(CONSTANTS[SUM]),
                tl.constexpr(WIDTHS[SUM]),
            )
            if SUM == 0:
                tl.store(query + row * WIDTHS[SUM] + places, rounded(total, dtype), places < WIDTHS[SUM])
            else:
                pool = load_pointer(addresses + SUM - 1, dtype, ALIGNED)
                if SUM == 1:
                    targets = _slot_places(pool, key_block_stride, slot, places, BLOCK_SIZE, KEY_DIM)
                else:
                    targets = _slot_places(pool, value_block_stride, slot, places, BLOCK_SIZE, VALUE_DIM)
                tl.store(targets, rounded(total, dtype), places < tl.where(slot >= 0, WIDTHS[SUM], 0))
        tile -= (WIDTHS[SUM] + TILE - 1) // TILE


@triton.jit
def _slot_places(
    pool: tl.tensor,
    block_stride: tl.tensor,
    slot: tl.tensor,
    places: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Pointers into a pool of `[blocks, KV heads, BLOCK_SIZE, DIM]`, for places in one token's `[KV heads * DIM]`."""
    block = pool + (slot // BLOCK_SIZE).to(tl.int64) * block_stride
    return block + (places // DIM * BLOCK_SIZE + slot % BLOCK_SIZE) * DIM + places % DIM
