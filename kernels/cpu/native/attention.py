"""Computes paged attention with an online softmax.

A task is some tokens' queries against a range of keys, run one KV head at a time. Each query head of each token is a
row, and a row's state is its weighted sum of values, its total weight (spread over a vector) and its maximum score.
"""

from hf_paged.kernels.cpu.native.args import (
    BAND,
    CHUNK,
    END,
    END_HEAD,
    FIRST_HEAD,
    FIRST_MEMBER,
    MAX_LANES,
    MEMBERS,
    PART,
    PIECE,
    SEQUENCE,
    STAGED_KEY_STRIDE,
    START,
    STATE_EXTRA,
    TASK_FIELDS,
    AttendArgs,
    KVPool,
)
from hf_paged.kernels.cpu.native.kv_pool import key_at, read_head, stage, value_at
from hf_paged.kernels.cpu.native.rows import copy_scaled, padded
from hf_paged.kernels.cpu.native.team import end_task, first_task, own_scratch, take, take_next, wait
from hf_paged.kernels.cpu.native.tiles import multiply
from hf_paged.kernels.cpu.toolchain.language import kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, IntPtr, ModelDtypePtr
from hf_paged.kernels.cpu.toolchain.settings import LANES
from hf_paged.kernels.cpu.toolchain.vectors import (
    exp,
    lane_max,
    lane_sum,
    load,
    mask_outside,
    maximum,
    splat,
    store,
)

IN_PLACE_ROWS = 12  # with more rows than this, it pays to widen keys and values once for all of them
HASH_MULTIPLIER = 0x2545F4914F6CDD1D
LOWEST = -3e38  # finite, so that a row that has seen no key yet does not compute inf - inf


@kernel
def score_in_place(
    pool: KVPool, table: IntPtr, head: int, queries: FloatPtr, rows: int, scores: FloatPtr, start: int, end: int
) -> None:
    """Score keys straight from the pool, and prefetch their values. A key's position indexes `scores`."""
    shift = pool.block_shift
    size = pool.key_dim
    stride = PIECE * pool.value_dim // size
    for place in range(start & -PIECE, end, PIECE):
        keys = key_at(pool, table[place >> shift], head, place)
        ahead = value_at(pool, table[place >> shift], head, place)
        multiply(
            scores + place, CHUNK, queries, padded(size), keys, 1 << shift, rows, PIECE, size, False, ahead, stride
        )


@kernel
def keys_ahead(pool: KVPool, table: IntPtr, task: IntPtr, head: int, place: int) -> ModelDtypePtr:
    """Locate a piece's worth of the keys that are scored next: a chunk further on, or else the next head's first."""
    following = place + CHUNK
    if following >= task[END]:
        first = task[START] & -PIECE
        following = first + (place - first) % CHUNK
        head = min(head + 1, task[END_HEAD] - 1)
    offset = following & (1 << pool.block_shift) - 1
    return key_at(pool, table[following >> pool.block_shift], head, 0) + offset * pool.key_dim


@kernel
def add_values_in_place(
    pool: KVPool,
    table: IntPtr,
    task: IntPtr,
    head: int,
    states: FloatPtr,
    rows: int,
    weights: FloatPtr,
    start: int,
    end: int,
) -> None:
    """Add the weighted values. Only used slots are read, as a zero weight would not cancel a NaN."""
    size = pool.value_dim
    stride = padded(size) + STATE_EXTRA
    place = start
    while place < end:
        count = min(end, (place & -PIECE) + PIECE) - place
        values = value_at(pool, table[place >> pool.block_shift], head, place)
        ahead = keys_ahead(pool, table, task, head, place & -PIECE)
        multiply(states, stride, weights + place, CHUNK, values, size, rows, size, count, True, ahead, pool.key_dim)
        place += count


@kernel
def online_softmax(
    scores: FloatPtr, start: int, end: int, first: int, stop: int, softcap: float, state: FloatPtr, width: int
) -> None:
    """Turn one row's `scores[start:end]` into weights, zero outside `first:stop`, and rescale its state to match."""
    if softcap:
        for i in range(start, end, LANES):
            growth = exp(load(scores + i) * (2.0 / softcap))
            store(scores + i, (growth - 1.0) / (growth + 1.0) * softcap)
    old_max = load(state + (width + MAX_LANES))
    new_max = old_max
    for i in range(start, end, LANES):
        score = load(scores + i)
        if i < first or i + LANES > stop:
            score = mask_outside(score, first - i, stop - i)
            store(scores + i, score)
        new_max = maximum(score, new_max)
    new_max = splat(lane_max(new_max))
    rescale = exp(old_max - new_max)
    total = load(state + width) * rescale
    for i in range(start, end, LANES):
        weight = exp(load(scores + i) - new_max)
        store(scores + i, weight)
        total += weight
    for i in range(0, width, LANES):
        store(state + i, load(state + i) * rescale)
    store(state + width, total)
    store(state + (width + MAX_LANES), new_max)


@kernel
def drop_out(weights: FloatPtr, start: int, end: int, probability: float, seed: int) -> None:
    """Clear some weights and scale up the others. A draw is a hash of the seed and the key's place."""
    for place in range(start, end):
        bits = seed + place
        for _ in range(3):
            bits = (bits ^ (bits >> 32) & 0xFFFFFFFF) * HASH_MULTIPLIER
        is_kept = (bits >> 40) & 0xFFFFFF >= probability * 2**24
        weights[place] = weights[place] / (1.0 - probability) if is_kept else 0.0


@kernel
def write_output(args: AttendArgs, token: int, head: int, state: FloatPtr) -> None:
    """Write the output of one query head."""
    size = args.pool.value_dim
    total = lane_sum(load(state + padded(size)))
    if args.sinks:
        total += lane_max(exp(splat(args.sinks[head] - state[padded(size) + MAX_LANES])))
    offset = (token * args.pool.heads * args.group + head) * size
    if args.wide_output:
        copy_scaled(args.wide_output + offset, state, size, 1.0 / total)
    else:
        copy_scaled(args.output + offset, state, size, 1.0 / total)


@kernel
def init_row(args: AttendArgs, token: int, head: int, query: FloatPtr, state: FloatPtr) -> None:
    read_head(query, args.query, token, head, args.pool.key_dim, args.scale)
    width = padded(args.pool.value_dim)
    for i in range(0, width + MAX_LANES, LANES):
        store(state + i, splat(0.0))
    store(state + (width + MAX_LANES), splat(LOWEST))


@kernel
def attend_band(
    args: AttendArgs,
    task: IntPtr,
    head: int,
    row: int,
    base: int,
    queries: FloatPtr,
    states: FloatPtr,
    work: FloatPtr,
    staged: bool,
) -> None:
    """Attend with up to `BAND` rows, from `row` on, to the chunk of keys that begins at `base`."""
    pool = args.pool
    plan = args.plan
    group = args.group
    members = plan.members + task[FIRST_MEMBER]
    table = plan.tables + task[SEQUENCE] * plan.table_stride
    rows = min(BAND, task[MEMBERS] * group - row)
    start = max(base, task[START], plan.positions[members[row // group]] + 1 - args.window)
    end = min(base + CHUNK, task[END], plan.positions[members[(row + rows - 1) // group]] + 1)
    if start >= end:
        return
    size = pool.key_dim
    width = padded(pool.value_dim)
    stride = width + STATE_EXTRA
    aligned = start & -PIECE
    scores = work + -base  # so that a key's place indexes it
    keys = work + BAND * CHUNK
    values = keys + size * STAGED_KEY_STRIDE
    if staged:
        keys = keys + (aligned - base)
        columns = end - aligned
        multiply(
            scores + aligned,
            CHUNK,
            queries,
            padded(size),
            keys,
            STAGED_KEY_STRIDE,
            rows,
            columns,
            size,
            False,
            pool.keys,
            0,
        )
    else:
        score_in_place(pool, table, head, queries, rows, scores, start, end)
    for i in range(rows):
        stop = plan.positions[members[(row + i) // group]] + 1
        first = max(start, stop - args.window)
        online_softmax(
            scores + i * CHUNK, aligned, end, first, min(stop, end), args.softcap, states + i * stride, width
        )
        if args.dropout:
            query = (members[(row + i) // group] * pool.heads + head) * group + (row + i) % group
            drop_out(scores + i * CHUNK, start, end, args.dropout, args.seed + (query << 32))
    if staged:
        values = values + (start - base) * width
        multiply(states, stride, scores + start, CHUNK, values, width, rows, width, end - start, True, pool.keys, 0)
    else:
        add_values_in_place(pool, table, task, head, states, rows, scores, start, end)


@kernel
def part_at(args: AttendArgs, head: int, part: int) -> FloatPtr:
    return args.parts + (head * args.plan.num_parts + part) * args.group * (padded(args.pool.value_dim) + STATE_EXTRA)


@kernel
def run_task(args: AttendArgs, task: IntPtr, head: int, work: FloatPtr) -> None:
    """Run a task for one KV head. `work` holds a band's scores, staged keys and values, queries, and states."""
    pool = args.pool
    plan = args.plan
    group = args.group
    members = plan.members + task[FIRST_MEMBER]
    table = plan.tables + task[SEQUENCE] * plan.table_stride
    rows = task[MEMBERS] * group
    start = task[START]
    end = task[END]
    part = task[PART]
    query_stride = padded(pool.key_dim)
    state_stride = padded(pool.value_dim) + STATE_EXTRA
    keys = work + BAND * CHUNK
    values = keys + pool.key_dim * STAGED_KEY_STRIDE
    queries = values + CHUNK * padded(pool.value_dim)
    states = queries + rows * query_stride if part < 0 else part_at(args, head, part)
    for row in range(rows):
        query = queries + row * query_stride
        state = states + row * state_stride
        init_row(args, members[row // group], head * group + row % group, query, state)
    staged = rows > IN_PLACE_ROWS or 1 << pool.block_shift < PIECE or pool.value_dim % LANES != 0
    for base in range(start & -PIECE, end, CHUNK):
        if staged:
            stage(pool, table, head, base, max(base, start), min(base + CHUNK, end), keys, values)
        for row in range(0, rows, BAND):
            attend_band(
                args, task, head, row, base, queries + row * query_stride, states + row * state_stride, work, staged
            )
    if part < 0:
        for row in range(rows):
            write_output(args, members[row // group], head * group + row % group, states + row * state_stride)


@kernel
def merge(args: AttendArgs, index: int, head: int) -> None:
    """Merge the parts and write the output for one query head of a token whose keys were divided among tasks."""
    plan = args.plan
    width = padded(args.pool.value_dim)
    kv_head = head // args.group
    offset = head % args.group * (width + STATE_EXTRA)
    state = part_at(args, kv_head, plan.merge_parts[plan.merge_starts[index]]) + offset
    for i in range(plan.merge_starts[index] + 1, plan.merge_starts[index + 1]):
        other = part_at(args, kv_head, plan.merge_parts[i]) + offset
        own_max = load(state + (width + MAX_LANES))
        other_max = load(other + (width + MAX_LANES))
        new_max = maximum(own_max, other_max)
        own_rescale = exp(own_max - new_max)
        other_rescale = exp(other_max - new_max)
        for j in range(0, width + LANES, LANES):
            store(state + j, load(state + j) * own_rescale + load(other + j) * other_rescale)
        store(state + (width + MAX_LANES), new_max)
    write_output(args, plan.merged_tokens[index], head, state)


@kernel
def attend(args: AttendArgs) -> None:
    team = args.team
    plan = args.plan
    kv_heads = args.pool.heads
    work = own_scratch(team)
    while take_next(team, plan.num_tasks):
        task = plan.tasks + first_task(team) * TASK_FIELDS
        for head in range(task[FIRST_HEAD], task[END_HEAD]):
            run_task(args, task, head, work)
    if plan.num_merges:
        wait(team)
        heads = kv_heads * args.group
        while take(team, plan.num_merges * heads):
            for index in range(first_task(team), end_task(team)):
                merge(args, index // heads, index % heads)
