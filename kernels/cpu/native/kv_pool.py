"""Locates, writes and stages tokens in the KV pool."""

from hf_paged.kernels.cpu.native.args import CHUNK, PIECE, STAGED_KEY_STRIDE, Heads, KVPool, WriteArgs
from hf_paged.kernels.cpu.native.rows import copy_scaled, pack_across, padded
from hf_paged.kernels.cpu.native.team import end_task, first_task, own_scratch, take
from hf_paged.kernels.cpu.toolchain.language import kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, IntPtr, WeightPtr
from hf_paged.kernels.cpu.toolchain.settings import INT8, LANES, PER_WORD, WEIGHT_BYTES
from hf_paged.kernels.cpu.toolchain.vectors import (
    lane_max,
    lane_sum,
    load,
    load_some,
    maximum,
    prefetch,
    splat,
    store,
    store_some,
)

LINE = 64 // WEIGHT_BYTES  # elements in a cache line
SMALLEST = 1e-37  # to divide by


@kernel
def read_head(target: FloatPtr, heads: Heads, token: int, head: int, first: int, size: int) -> None:
    """Copy a head's features from `first` on into whole vectors."""
    offset = token * heads.token_stride + head * heads.head_stride + first
    for i in range(0, size, LANES):
        if heads.wide:
            store(target + i, load_some(heads.wide + (offset + i), size - i))
        else:
            store(target + i, load_some(heads.data + (offset + i), size - i))


@kernel
def key_at(pool: KVPool, block: int, head: int, place: int) -> WeightPtr:
    """Locate the first feature of a token's key. The next is a block size further on."""
    offset = place & ((1 << pool.block_shift) - 1)
    return pool.keys + (block * pool.key_stride + (head * pool.key_dim << pool.block_shift) + offset)


@kernel
def value_at(pool: KVPool, block: int, head: int, place: int) -> WeightPtr:
    offset = place & ((1 << pool.block_shift) - 1)
    return pool.values + (block * pool.value_stride + ((head << pool.block_shift) + offset) * pool.value_dim)


@kernel
def scale_at(pool: KVPool, block: int, head: int, place: int) -> FloatPtr:
    """Locate the scale of a token's key. That of its value is a block size further on."""
    offset = place & ((1 << pool.block_shift) - 1)
    return pool.scales + (block * pool.scale_stride + (2 * head << pool.block_shift) + offset)


@kernel
def fit_to_int8(numbers: FloatPtr, size: int) -> float:
    """Divide whole vectors by their scale, and return that. It is NaN if any of them is not finite."""
    largest, poison = splat(0.0), splat(0.0)
    for i in range(0, size, LANES):
        x = load(numbers + i)
        largest, poison = maximum(maximum(x, x * -1.0), largest), poison + x * 0.0
    scale = splat(lane_max(largest)) / 127.0
    for i in range(0, size, LANES):
        store(numbers + i, load(numbers + i) / maximum(scale, splat(SMALLEST)))
    return lane_max(scale) + lane_sum(poison)


@kernel
def write_token(pool: KVPool, slot: int, head: int, key: FloatPtr, value: FloatPtr) -> None:
    shift = pool.block_shift
    keys = key_at(pool, slot >> shift, head, slot)
    values = value_at(pool, slot >> shift, head, slot)
    if INT8:
        scales = scale_at(pool, slot >> shift, head, slot)
        scales[0] = fit_to_int8(key, pool.key_dim)
        scales[1 << shift] = fit_to_int8(value, pool.value_dim)
    for i in range(pool.key_dim):
        keys[i << shift] = key[i]
    copy_scaled(values, value, pool.value_dim, 1.0)


@kernel
def stage_scales(pool: KVPool, table: IntPtr, head: int, start: int, end: int, scales: FloatPtr) -> None:
    """Copy the scales of the keys and the values `start:end` into their places in two chunks. The others are zero."""
    shift = pool.block_shift
    for i in range(0, 2 * CHUNK, LANES):
        store(scales + i, splat(0.0))
    while start < end:
        count = min(LANES, end - start, (1 << shift) - (start & (1 << shift) - 1))
        source = scale_at(pool, table[start >> shift], head, start)
        store_some(scales + start % CHUNK, load_some(source, count), count)
        store_some(scales + (CHUNK + start % CHUNK), load_some(source + (1 << shift), count), count)
        start += count


@kernel
def prefetch_run(start: WeightPtr, size: int) -> None:
    for i in range(0, size, LINE):
        prefetch(start + i)


@kernel
def keys_from(pool: KVPool, table: IntPtr, head: int, place: int) -> WeightPtr:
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
                    read_head(key, args.key, token, head, 0, pool.key_dim)
                    read_head(value, args.value, token, head, 0, pool.value_dim)
                    write_token(pool, args.slots[token], head, key, value)
