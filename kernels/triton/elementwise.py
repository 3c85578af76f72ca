"""Kernels for the operations around attention.

They compute in float32 and round wherever the forms in `hf_paged.kernels.fused` do.
"""

import math

import triton
import triton.language as tl
from hf_paged.kernels.triton.pool import load_pointer, slot_rows
from hf_paged.kernels.triton.runtime import rounded, tanh

GELU_SCALE = tl.constexpr(math.sqrt(2 / math.pi))


@triton.jit
def _as_stored(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The float32 value that `x` has after a round trip through a tensor of `dtype`."""
    return rounded(x, dtype).to(tl.float32)


@triton.jit
def _weigh(normed: tl.tensor, weight: tl.tensor, WEIGHT_OFFSET: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """The second half of an RMS norm."""
    weight = weight.to(tl.float32)
    return _as_stored(normed * (1.0 + weight) if WEIGHT_OFFSET else _as_stored(normed, dtype) * weight, dtype)


@triton.jit(do_not_specialize=["num_rows"])
def rms_norm_kernel(
    output: tl.tensor,
    x: tl.tensor,  # [rows, DIM]
    residual: tl.tensor,  # or None. If given, `x` becomes `x + residual`, and that is normalized.
    weight: tl.tensor,
    eps: tl.tensor,
    num_rows: tl.tensor,
    WEIGHT_OFFSET: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = output.dtype.element_ty
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    dims = tl.arange(0, WIDTH)[None, :]
    offsets, mask = rows * DIM + dims, (rows < num_rows) & (dims < DIM)
    wide = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    if residual is not None:
        wide = _as_stored(wide + tl.load(residual + offsets, mask, 0.0).to(tl.float32), dtype)
        tl.store(x + offsets, wide.to(dtype), mask)
    wide *= tl.rsqrt(tl.sum(wide * wide, 1) / DIM + eps)[:, None]
    tl.store(
        output + offsets, _weigh(wide, tl.load(weight + dims, dims < DIM, 0.0), WEIGHT_OFFSET, dtype).to(dtype), mask
    )


@triton.jit
def gated_activation_kernel(
    output: tl.tensor,
    gate: tl.tensor,  # [rows, DIM]
    up: tl.tensor,
    ACTIVATION: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`activation(gate) * up`. The grid is (rows, tiles of a row)."""
    dtype: tl.constexpr = output.dtype.element_ty
    dims = tl.program_id(1) * TILE + tl.arange(0, TILE)
    offsets, mask = tl.program_id(0).to(tl.int64) * DIM + dims, dims < DIM
    x = tl.load(gate + offsets, mask, 0.0).to(tl.float32)
    if ACTIVATION == "silu":
        decay = tl.exp(-tl.abs(x))
        x *= tl.where(x < 0, decay, 1.0) / (1.0 + decay)
    else:
        x *= 0.5 * (1.0 + tanh((x + 0.044715 * x * x * x) * GELU_SCALE))
    product = _as_stored(x, dtype) * tl.load(up + offsets, mask, 0.0).to(tl.float32)
    tl.store(output + offsets, rounded(product, dtype), mask)


@triton.jit
def _norm_and_rotate(
    target: tl.tensor,  # this and the next three: a column of pointers, one to each row's first feature
    source: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    real: tl.tensor,
    weight: tl.tensor,  # or None, for no norm
    eps: tl.tensor,
    WEIGHT_OFFSET: tl.constexpr,
    HALF: tl.constexpr,
    HALF_WIDTH: tl.constexpr,
) -> None:
    dtype: tl.constexpr = source.dtype.element_ty
    dims = tl.arange(0, HALF_WIDTH)[None, :]
    mask = real[:, None] & (dims < HALF)
    low = tl.load(source + dims, mask, 0.0).to(tl.float32)
    high = tl.load(source + HALF + dims, mask, 0.0).to(tl.float32)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low = _weigh(low * factor, tl.load(weight + dims, dims < HALF, 0.0), WEIGHT_OFFSET, dtype)
        high = _weigh(high * factor, tl.load(weight + HALF + dims, dims < HALF, 0.0), WEIGHT_OFFSET, dtype)
    for SIDE in tl.static_range(2):
        features = SIDE * HALF + dims
        straight = (high if SIDE else low) * tl.load(cos + features, mask, 0.0).to(tl.float32)
        crossed = (low if SIDE else -high) * tl.load(sin + features, mask, 0.0).to(tl.float32)
        tl.store(target + features, rounded(_as_stored(straight, dtype) + _as_stored(crossed, dtype), dtype), mask)


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["addresses", "slots"])
def rotate_and_write_kernel(
    rotated_query: tl.tensor,
    addresses: tl.tensor,
    query: tl.tensor,  # [T, HEADS, DIM], contiguous
    key: tl.tensor,  # [T, KV_HEADS, DIM], contiguous
    value: tl.tensor,
    cos: tl.tensor,  # [T, DIM], contiguous
    sin: tl.tensor,
    slots: tl.tensor,
    query_weight: tl.tensor,  # or None, for no norm
    key_weight: tl.tensor,
    query_eps: tl.tensor,
    key_eps: tl.tensor,
    key_block_stride: tl.tensor,
    value_block_stride: tl.tensor,
    num_tokens: tl.tensor,
    ALIGNED: tl.constexpr,
    QUERY_WEIGHT_OFFSET: tl.constexpr,
    KEY_WEIGHT_OFFSET: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    """Normalize and rotate queries and keys, and store keys and values in the pool.

    A row is one head of one token. The first programs take the queries' rows, and the others those of keys and values.
    """
    program = tl.program_id(0).to(tl.int64)
    query_programs = tl.cdiv(num_tokens * HEADS, TILE_ROWS)
    if program < query_programs:
        rows = program * TILE_ROWS + tl.arange(0, TILE_ROWS)
        tokens = rows // HEADS
        starts, angles = rows[:, None] * DIM, tokens[:, None] * DIM
        _norm_and_rotate(
            rotated_query + starts,
            query + starts,
            cos + angles,
            sin + angles,
            tokens < num_tokens,
            query_weight,
            query_eps,
            QUERY_WEIGHT_OFFSET,
            DIM // 2,
            WIDTH // 2,
        )
    else:
        keys = load_pointer(addresses, key.dtype.element_ty, ALIGNED)
        values = load_pointer(addresses + 1, value.dtype.element_ty, ALIGNED)
        rows = (program - query_programs) * TILE_ROWS + tl.arange(0, TILE_ROWS)
        tokens, heads = rows // KV_HEADS, rows % KV_HEADS
        starts, angles = rows[:, None] * DIM, tokens[:, None] * DIM
        slot = tl.load(slots + tokens, tokens < num_tokens, -1)
        _norm_and_rotate(
            slot_rows(keys, key_block_stride, slot, heads, BLOCK_SIZE, DIM),
            key + starts,
            cos + angles,
            sin + angles,
            slot >= 0,
            key_weight,
            key_eps,
            KEY_WEIGHT_OFFSET,
            DIM // 2,
            WIDTH // 2,
        )
        dims = tl.arange(0, WIDTH)[None, :]
        mask = (slot >= 0)[:, None] & (dims < DIM)
        new = tl.load(value + starts + dims, mask)
        tl.store(slot_rows(values, value_block_stride, slot, heads, BLOCK_SIZE, DIM) + dims, new, mask)
