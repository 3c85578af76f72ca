"""How kernels find the pool, and the kernels that store tokens and states in it and copy its blocks.

No kernel takes the pool as an argument, because a CUDA graph would keep that pointer. Each reads it from
`LayerKV.addresses` as it runs.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from hf_paged.kernels.interface import LayerKV
from hf_paged.kernels.triton.runtime import rounded

VECTOR_BYTES = tl.constexpr(16)  # the widest load


def addresses_of(kv: LayerKV) -> Tensor:
    """The pool's table of addresses. One that is missing is made by fills, which a CUDA graph can capture."""
    if kv.addresses is not None:
        return kv.addresses
    first, *others = kv
    addresses = first.new_full((1 + len(others),), first.data_ptr(), dtype=torch.int64)
    for index, pool in enumerate(others, 1):
        addresses[index:].fill_(pool.data_ptr())
    return addresses


def is_aligned(kv: LayerKV) -> bool:
    """Whether vector loads are safe. A pool that moves under a CUDA graph must stay as aligned as it was."""
    return all(pool.data_ptr() % VECTOR_BYTES.value == 0 for pool in kv)


class Layout(NamedTuple):
    """How a layer's keys and values lie in the pool."""

    dtype: torch.dtype  # of the queries, the keys and the values that it is used with
    device: torch.device
    kv_heads: int
    block_size: int
    key_dim: int
    value_dim: int
    key_block_stride: int
    value_block_stride: int
    is_aligned: bool
    scale_block_stride: int | None  # of an int8 pool

    @classmethod
    def of(cls, kv: LayerKV, *states: Tensor) -> "Layout":
        """Kernels take the pool's dtype from `states`: queries, keys or values."""
        if (layout := kv.plans.get(cls)) is None:
            keys, values, scales = kv.keys, kv.values, kv.scales
            if keys.dtype is not values.dtype or (keys.dtype is torch.int8) != (scales is not None):
                raise ValueError(f"keys of {keys.dtype} cannot be used with values of {values.dtype}, or their scales")
            sizes = keys.shape[1], keys.shape[2], keys.shape[3], values.shape[3], keys.stride(0), values.stride(0)
            dtype, scale_stride = (keys.dtype, None) if scales is None else (states[0].dtype, scales.stride(0))
            layout = cls(dtype, keys.device, *sizes, is_aligned(kv), scale_stride)
        for tensor in states:
            if tensor.dtype is not layout.dtype or tensor.device != layout.device:
                given = f"{tensor.dtype} on {tensor.device}"
                raise ValueError(f"a pool of {layout.dtype} on {layout.device} cannot be used with {given}")
        return kv.plans.setdefault(cls, layout)

    @property
    def constants(self) -> dict[str, Any]:
        return {
            "key_block_stride": self.key_block_stride,
            "value_block_stride": self.value_block_stride,
            "scale_block_stride": self.scale_block_stride,
            "ALIGNED": self.is_aligned,
            "KV_HEADS": self.kv_heads,
            "BLOCK_SIZE": self.block_size,
            "KEY_DIM": self.key_dim,
            "VALUE_DIM": self.value_dim,
        }


@triton.jit
def load_pointer(address: tl.tensor, dtype: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """The pointer stored at `address`. Unless told its alignment, Triton neither vectorizes nor pipelines loads."""
    pointer = tl.load(address).to(tl.pointer_type(dtype))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, VECTOR_BYTES)
    return pointer


@triton.jit
def slot_rows(
    pool: tl.tensor,
    block_stride: tl.tensor,
    slots: tl.tensor,
    heads: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """A column of pointers into a pool of `[blocks, KV heads, BLOCK_SIZE, DIM]`, one for each slot and head."""
    blocks = (slots // BLOCK_SIZE).to(tl.int64)
    return (pool + blocks * block_stride + (heads * BLOCK_SIZE + slots % BLOCK_SIZE) * DIM)[:, None]


@triton.jit
def slot_scales(
    addresses: tl.tensor,
    block_stride: tl.tensor,
    blocks: tl.tensor,
    offsets: tl.tensor,
    heads: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Pointers to the scales of keys. That of a value is `BLOCK_SIZE` further on."""
    return (
        load_pointer(addresses + 2, tl.float32, False)
        + blocks.to(tl.int64) * block_stride
        + heads * 2 * BLOCK_SIZE
        + offsets
    )


@triton.jit
def widened(codes: tl.tensor, scales: tl.tensor, is_stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The numbers that rows of int8 stand for."""
    return rounded(codes.to(tl.float32) * tl.load(scales, is_stored, 0.0)[:, None], dtype)


@triton.jit
def _narrowed(rows: tl.tensor, scales: tl.tensor, is_stored: tl.tensor) -> tl.tensor:
    """Store the scale of each row, which is NaN if a number is not finite, and return the rows as int8."""
    wide = rows.to(tl.float32)
    scale = tl.max(tl.abs(wide), 1) / 127.0
    tl.store(scales, scale + tl.sum(wide * 0.0, 1), is_stored)
    return tl.floor(wide / tl.maximum(scale, 1e-37)[:, None] + 0.5).to(tl.int8)


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["addresses", "slots"])
def write_kernel(
    addresses: tl.tensor,
    key: tl.tensor,  # [T, KV_HEADS, KEY_DIM]
    value: tl.tensor,
    slots: tl.tensor,
    key_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_token_stride: tl.tensor,
    value_head_stride: tl.tensor,
    num_tokens: tl.tensor,
    key_block_stride: tl.tensor,
    value_block_stride: tl.tensor,
    scale_block_stride: tl.tensor,
    ALIGNED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,  # holds either dimension
    TILE_ROWS: tl.constexpr,
) -> None:
    """Each program stores `TILE_ROWS` of the (token, KV head) pairs."""
    STORED: tl.constexpr = key.dtype.element_ty if scale_block_stride is None else tl.int8
    keys, values = load_pointer(addresses, STORED, ALIGNED), load_pointer(addresses + 1, STORED, ALIGNED)
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    tokens, heads = rows // KV_HEADS, rows % KV_HEADS
    slot = tl.load(slots + tokens, tokens < num_tokens, -1)
    dims = tl.arange(0, WIDTH)[None, :]

    mask = (slot >= 0)[:, None] & (dims < KEY_DIM)
    new = tl.load(key + (tokens * key_token_stride + heads * key_head_stride)[:, None] + dims, mask, 0.0)
    if scale_block_stride is not None:
        scales = slot_scales(addresses, scale_block_stride, slot // BLOCK_SIZE, slot % BLOCK_SIZE, heads, BLOCK_SIZE)
        new = _narrowed(new, scales, slot >= 0)
    tl.store(slot_rows(keys, key_block_stride, slot, heads, BLOCK_SIZE, KEY_DIM) + dims, new, mask)

    mask = (slot >= 0)[:, None] & (dims < VALUE_DIM)
    new = tl.load(value + (tokens * value_token_stride + heads * value_head_stride)[:, None] + dims, mask, 0.0)
    if scale_block_stride is not None:
        new = _narrowed(new, scales + BLOCK_SIZE, slot >= 0)
    tl.store(slot_rows(values, value_block_stride, slot, heads, BLOCK_SIZE, VALUE_DIM) + dims, new, mask)


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["addresses"])
def gather_kernel(
    addresses: tl.tensor,
    key: tl.tensor,  # [rows, KV_HEADS, length, KEY_DIM]
    value: tl.tensor,
    slots: tl.tensor,  # [rows, length]: -1 gives zeros
    length: tl.tensor,
    key_block_stride: tl.tensor,
    value_block_stride: tl.tensor,
    scale_block_stride: tl.tensor,
    ALIGNED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,  # holds either dimension
    TILE_KEYS: tl.constexpr,
) -> None:
    """Copy tokens out of the pool. The grid is (tiles of a row, KV heads, rows)."""
    STORED: tl.constexpr = key.dtype.element_ty if scale_block_stride is None else tl.int8
    keys, values = load_pointer(addresses, STORED, ALIGNED), load_pointer(addresses + 1, STORED, ALIGNED)
    head, row = tl.program_id(1), tl.program_id(2).to(tl.int64)
    places, dims = tl.program_id(0) * TILE_KEYS + tl.arange(0, TILE_KEYS), tl.arange(0, WIDTH)[None, :]
    slot = tl.load(slots + row * length + places, places < length, -1)
    targets = ((row * KV_HEADS + head) * length + places)[:, None]
    is_stored, is_real = (slot >= 0)[:, None], (places < length)[:, None]

    stored = slot_rows(keys, key_block_stride, slot, head, BLOCK_SIZE, KEY_DIM) + dims
    tile = tl.load(stored, is_stored & (dims < KEY_DIM), 0)
    if scale_block_stride is not None:
        scales = slot_scales(addresses, scale_block_stride, slot // BLOCK_SIZE, slot % BLOCK_SIZE, head, BLOCK_SIZE)
        tile = widened(tile, scales, slot >= 0, key.dtype.element_ty)
    tl.store(key + targets * KEY_DIM + dims, tile, is_real & (dims < KEY_DIM))

    stored = slot_rows(values, value_block_stride, slot, head, BLOCK_SIZE, VALUE_DIM) + dims
    tile = tl.load(stored, is_stored & (dims < VALUE_DIM), 0)
    if scale_block_stride is not None:
        tile = widened(tile, scales + BLOCK_SIZE, slot >= 0, key.dtype.element_ty)
    tl.store(value + targets * VALUE_DIM + dims, tile, is_real & (dims < VALUE_DIM))


@triton.jit(do_not_specialize_on_alignment=["addresses", "slots"])
def states_kernel(
    addresses: tl.tensor,
    slots: tl.tensor,
    states: tl.tensor,  # [slots, SIZE]
    block_stride: tl.tensor,
    ALIGNED: tl.constexpr,
    WRITES: tl.constexpr,  # to the pool. Otherwise it reads from there, and zeros for padding
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Move one tile of a recurrent state. The grid is (slots, tiles of a state)."""
    row, offsets = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    slot = tl.load(slots + row).to(tl.int64)
    stored = load_pointer(addresses, states.dtype.element_ty, ALIGNED) + slot * block_stride + offsets
    given, is_real = states + row * SIZE + offsets, offsets < tl.where(slot >= 0, SIZE, 0)
    if WRITES:
        tl.store(stored, tl.load(given, is_real), is_real)
    else:
        tl.store(given, tl.load(stored, is_real, 0), offsets < SIZE)


@triton.jit(do_not_specialize_on_alignment=["addresses", "sources", "targets"])
def copy_kernel(
    addresses: tl.tensor,  # of tensors that are alike
    sources: tl.tensor,
    targets: tl.tensor,
    block_stride: tl.tensor,  # in bytes, as is everything here
    ALIGNED: tl.constexpr,
    SIZE: tl.constexpr,  # of one block
    TILE: tl.constexpr,
) -> None:
    """Copy one tile of a block. The grid is (blocks, tiles of a block, tensors)."""
    source, target = tl.load(sources + tl.program_id(0)), tl.load(targets + tl.program_id(0))
    offsets = tl.program_id(1) * TILE + tl.arange(0, TILE)
    pool = load_pointer(addresses + tl.program_id(2), tl.uint8, ALIGNED) + offsets
    tl.store(pool + target * block_stride, tl.load(pool + source * block_stride, offsets < SIZE), offsets < SIZE)
