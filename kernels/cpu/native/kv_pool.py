"""Locates, writes and widens tokens in the KV pool."""

from hf_paged.kernels.cpu.native.args import PIECE, STAGED_KEY_STRIDE, Heads, KVPool, WriteArgs
from hf_paged.kernels.cpu.native.rows import copy_scaled, padded
from hf_paged.kernels.cpu.native.team import end_task, first_task, own_scratch, take
from hf_paged.kernels.cpu.toolchain.language import kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, IntPtr, ModelDtypePtr
from hf_paged.kernels.cpu.toolchain.settings import LANES
from hf_paged.kernels.cpu.toolchain.vectors import load, load_some, prefetch, store


@kernel
def read_head(target: FloatPtr, heads: Heads, token: int, head: int, size: int, factor: float) -> None:
    """Copy a head into whole vectors, times `factor`."""
    offset = token * heads.token_stride + head * heads.head_stride
    for i in range(0, size, LANES):
        if heads.wide:
            store(target + i, load_some(heads.wide + (offset + i), size - i) * factor)
        else:
            store(target + i, load_some(heads.data + (offset + i), size - i) * factor)


@kernel
def key_at(pool: KVPool, block: int, head: int, place: int) -> ModelDtypePtr:
    """Locate the first feature of a token's key. The next is a block size further on."""
    offset = place & ((1 << pool.block_shift) - 1)
    return pool.keys + (block * pool.key_stride + (head * pool.key_dim << pool.block_shift) + offset)


@kernel
def value_at(pool: KVPool, block: int, head: int, place: int) -> ModelDtypePtr:
    offset = place & ((1 << pool.block_shift) - 1)
    return pool.values + (block * pool.value_stride + ((head << pool.block_shift) + offset) * pool.value_dim)


@kernel
def write_token(pool: KVPool, slot: int, head: int, key: FloatPtr, value: FloatPtr) -> None:
    shift = pool.block_shift
    keys = key_at(pool, slot >> shift, head, slot)
    values = value_at(pool, slot >> shift, head, slot)
    for i in range(pool.key_dim):
        keys[i << shift] = key[i]
    copy_scaled(values, value, pool.value_dim, 1.0)


@kernel
def stage(
    pool: KVPool, table: IntPtr, head: int, base: int, start: int, end: int, keys: FloatPtr, values: FloatPtr
) -> None:
    """Widen the tokens `start:end` into scratch, as `[dim, token]` and `[token, dim]` counted from token `base`."""
    shift = pool.block_shift
    size = pool.value_dim
    step = min(PIECE, 1 << shift)
    for place in range(start & -step, end, step):
        source = key_at(pool, table[place >> shift], head, place)
        following = min(place + step, end - 1)
        ahead = key_at(pool, table[following >> shift], head, following)
        for i in range(pool.key_dim):
            prefetch(ahead + (i << shift))
            target = keys + (i * STAGED_KEY_STRIDE + place - base)
            if step == PIECE:
                for j in range(0, PIECE, LANES):
                    store(target + j, load(source + ((i << shift) + j)))
            else:
                for j in range(step):
                    target[j] = source[(i << shift) + j]
    for place in range(start, end):
        source = value_at(pool, table[place >> shift], head, place)
        following = min(place + PIECE, end - 1)
        ahead = value_at(pool, table[following >> shift], head, following)
        target = values + (place - base) * padded(size)
        for i in range(0, size, LANES):
            prefetch(ahead + i)
            store(target + i, load_some(source + i, size - i))


@kernel
def write(args: WriteArgs) -> None:
    pool = args.pool
    key = own_scratch(args.team)
    value = key + padded(pool.key_dim)
    while take(args.team, args.tokens):
        for token in range(first_task(args.team), end_task(args.team)):
            if args.slots[token] >= 0:
                for head in range(pool.heads):
                    read_head(key, args.key, token, head, pool.key_dim, 1.0)
                    read_head(value, args.value, token, head, pool.value_dim, 1.0)
                    write_token(pool, args.slots[token], head, key, value)
