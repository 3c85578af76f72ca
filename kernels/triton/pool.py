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

VECTOR_BYTES = tl.constexpr(16)  # the widest load


def addresses_of(kv: LayerKV) -> Tensor:
    """The pool's table of addresses. One that is missing is made by fills, which a CUDA graph can capture."""
    if kv.addresses is not None:
        return kv.addresses
    addresses = kv.keys.new_full((2,), kv.keys.data_ptr(), dtype=torch.int64)
    addresses[1:].fill_(kv.values.data_ptr())
    return addresses


def is_aligned(kv: LayerKV) -> bool:
    """Whether vector loads are safe. A pool that moves under a CUDA graph must stay as aligned as it was."""
    return (kv.keys.data_ptr() | kv.values.data_ptr()) % VECTOR_BYTES.value == 0


class Layout(NamedTuple):
    """How a layer's keys and values lie in the pool."""

    dtype: torch.dtype
    device: torch.device
    kv_heads: int
    block_size: int
    key_dim: int
    value_dim: int
    key_block_stride: int
    value_block_stride: int
    is_aligned: bool

    @classmethod
    def of(cls, kv: LayerKV, *states: Tensor) -> "Layout":
        """Kernels take the pool's dtype from `states`: queries, keys or values."""
        if (layout := kv.plans.get(cls)) is None:
            (keys, values), states = kv, (*states, kv.values)
            sizes = keys.shape[1], keys.shape[2], keys.shape[3], values.shape[3]
            layout = cls(keys.dtype, keys.device, *sizes, keys.stride(0), values.stride(0), is_aligned(kv))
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
    ALIGNED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,  # holds either dimension
    TILE_ROWS: tl.constexpr,
) -> None:
    """Each program stores `TILE_ROWS` of the (token, KV head) pairs."""
    keys = load_pointer(addresses, key.dtype.element_ty, ALIGNED)
    values = load_pointer(addresses + 1, value.dtype.element_ty, ALIGNED)
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    tokens, heads = rows // KV_HEADS, rows % KV_HEADS
    slot = tl.load(slots + tokens, tokens < num_tokens, -1)
    dims = tl.arange(0, WIDTH)[None, :]

    mask = (slot >= 0)[:, None] & (dims < KEY_DIM)
    new = tl.load(key + (tokens * key_token_stride + heads * key_head_stride)[:, None] + dims, mask)
    tl.store(slot_rows(keys, key_block_stride, slot, heads, BLOCK_SIZE, KEY_DIM) + dims, new, mask)

    mask = (slot >= 0)[:, None] & (dims < VALUE_DIM)
    new = tl.load(value + (tokens * value_token_stride + heads * value_head_stride)[:, None] + dims, mask)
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
    ALIGNED: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,  # holds either dimension
    TILE_KEYS: tl.constexpr,
) -> None:
    """Copy tokens out of the pool. The grid is (tiles of a row, KV heads, rows)."""
    keys = load_pointer(addresses, key.dtype.element_ty, ALIGNED)
    values = load_pointer(addresses + 1, value.dtype.element_ty, ALIGNED)
    head, row = tl.program_id(1), tl.program_id(2).to(tl.int64)
    places, dims = tl.program_id(0) * TILE_KEYS + tl.arange(0, TILE_KEYS), tl.arange(0, WIDTH)[None, :]
    slot = tl.load(slots + row * length + places, places < length, -1)
    targets = ((row * KV_HEADS + head) * length + places)[:, None]
    is_stored, is_real = (slot >= 0)[:, None], (places < length)[:, None]

    stored = slot_rows(keys, key_block_stride, slot, head, BLOCK_SIZE, KEY_DIM) + dims
    tile = tl.load(stored, is_stored & (dims < KEY_DIM), 0.0)
    tl.store(key + targets * KEY_DIM + dims, tile, is_real & (dims < KEY_DIM))

    stored = slot_rows(values, value_block_stride, slot, head, BLOCK_SIZE, VALUE_DIM) + dims
    tile = tl.load(stored, is_stored & (dims < VALUE_DIM), 0.0)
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
    addresses: tl.tensor,  # [layers, 2]
    sources: tl.tensor,
    targets: tl.tensor,
    key_block_stride: tl.tensor,  # in bytes, as is everything here
    value_block_stride: tl.tensor,
    ALIGNED: tl.constexpr,
    KEY_BYTES: tl.constexpr,  # in one block
    VALUE_BYTES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Copy one tile of a block's keys, and one of its values. The grid is (blocks, tiles of a block, layers)."""
    source, target = tl.load(sources + tl.program_id(0)), tl.load(targets + tl.program_id(0))
    offsets = tl.program_id(1) * TILE + tl.arange(0, TILE)
    keys = load_pointer(addresses + 2 * tl.program_id(2), tl.uint8, ALIGNED) + offsets
    values = load_pointer(addresses + 2 * tl.program_id(2) + 1, tl.uint8, ALIGNED) + offsets
    key_tile = tl.load(keys + source * key_block_stride, offsets < KEY_BYTES)
    value_tile = tl.load(values + source * value_block_stride, offsets < VALUE_BYTES)
    tl.store(keys + target * key_block_stride, key_tile, offsets < KEY_BYTES)
    tl.store(values + target * value_block_stride, value_tile, offsets < VALUE_BYTES)
