"""Locates, writes and stages tokens in the KV pool."""

from hf_paged.kernels.cpu.native.args import CHUNK, PIECE, STAGED_KEY_STRIDE, Heads, KVPool, WriteArgs
from hf_paged.kernels.cpu.native.rows import copy_scaled, pack_across, padded
from hf_paged.kernels.cpu.native.team import end_task, first_task, own_scratch, take
from hf_paged.kernels.cpu.toolchain.language import kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, IntPtr, ModelDtypePtr
from hf_paged.kernels.cpu.toolchain.settings import DTYPE_BYTES, LANES, PER_WORD
from hf_paged.kernels.cpu.toolchain.vectors import load_some, prefetch, store

LINE = 64 // DTYPE_BYTES  # elements in a cache line


@kernel
def read_head(target: FloatPtr, heads: Heads, token: int, head: int, size: int) -> None:
    """Copy a head into whole vectors."""
    offset = token * heads.token_stride + head * heads.head_stride
    for i in range(0, size, LANES):
        if heads.wide:
            store(target + i, load_some(heads.wide + (offset + i), size - i))
        else:
            store(target + i, load_some(heads.data + (offset + i), size - i))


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
def prefetch_run(start: ModelDtypePtr, size: int) -> None:
    for i in range(0, size, LINE):
        prefetch(start + i)


@kernel
def keys_from(pool: KVPool, table: IntPtr, head: int, place: int) -> ModelDtypePtr:
    """Locate a token's share of its block's keys, to prefetch: the token comes last, so its key is spread over all."""
    offset = place & (1 << pool.block_shift) - 1
    return key_at(pool, table[place >> pool.block_shift], head, 0) + offset * pool.key_dim


@kernel
def stage_keys(pool: KVPool, table: IntPtr, head: int, place: int, count: int, keys: FloatPtr) -> None:
    """Pack `count` keys of one block into their place in a chunk of words, which is `[dim, token]`."""
    shift = pool.block_shift
    size = pool.key_dim
    source = key_at(pool, table[place >> shift], head, place)
    target = keys + place % CHUNK
    is_usual = count == PIECE and size % PER_WORD == 0  # which is compiled with no test in it
    for i in range(0, size, PER_WORD):
        first = source + (i << shift)
        if is_usual:
            pack_across(target, first, first + (1 << shift), PIECE, True, True)
        else:
            pack_across(target, first, first + (1 << shift), count, True, i + 1 < size)
        target = target + STAGED_KEY_STRIDE


@kernel
def stage_values(pool: KVPool, table: IntPtr, head: int, start: int, end: int, values: FloatPtr) -> None:
    """Pack the values `start:end` into their place in a chunk of words, which is `[token, dim]`.

    They are of one block, or else one word. Only used slots are read, as a zero weight would not cancel a NaN.
    """
    size = pool.value_dim
    first = start & -PER_WORD
    partner = min(first + 1, end - 1)
    upper = value_at(pool, table[first >> pool.block_shift], head, first)
    lower = value_at(pool, table[partner >> pool.block_shift], head, partner)
    target = values + first % CHUNK // PER_WORD * padded(size)
    for place in range(first, end, PER_WORD):
        if size % LANES == 0 and start <= place <= end - PER_WORD:
            for i in range(0, size, LANES):
                pack_across(target + i, upper + i, lower + i, LANES, True, True)
        else:
            pack_across(target, upper, lower, size, place >= start, place + 1 < end)
        upper = upper + PER_WORD * size
        lower = lower + PER_WORD * size
        target = target + padded(size)


@kernel
def write(args: WriteArgs) -> None:
    pool = args.pool
    key = own_scratch(args.team)
    value = key + padded(pool.key_dim)
    while take(args.team, args.tokens):
        for token in range(first_task(args.team), end_task(args.team)):
            if args.slots[token] >= 0:
                for head in range(pool.heads):
                    read_head(key, args.key, token, head, pool.key_dim)
                    read_head(value, args.value, token, head, pool.value_dim)
                    write_token(pool, args.slots[token], head, key, value)
