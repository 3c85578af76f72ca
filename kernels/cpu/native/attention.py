"""Computes paged attention, in an order that only a key's position decides.

Each query head of each token is a row. Each chunk of keys gives a row a state of its own (see `softmax`), and those are
folded together from the first to the last. So it makes no difference which task takes a chunk, or with which rows.
"""

from hf_paged.kernels.cpu.native.args import (
    BAND,
    CHUNK,
    CHUNK_SCALES,
    END,
    END_HEAD,
    END_READER,
    END_SPAN,
    FIRST_HEAD,
    FIRST_MEMBER,
    FIRST_READER,
    FIRST_SPAN,
    MAX_LANES,
    MEMBERS,
    PART,
    PIECE,
    SPAN_FIELDS,
    START,
    STATE_EXTRA,
    TASK_FIELDS,
    AttendArgs,
)
from hf_paged.kernels.cpu.native.chunks import (
    complete_scores,
    latent_panel,
    latent_size,
    needs_staging,
    prefetch_first_keys,
    query_size,
    read_scales,
    score,
    score_latents,
    stage,
    sum_values,
)
from hf_paged.kernels.cpu.native.kv_pool import read_head
from hf_paged.kernels.cpu.native.rows import WORD_VECTOR, copy_scaled, pack_row, padded
from hf_paged.kernels.cpu.native.softmax import clear_state, drop_out, find_maximum, fold, weigh
from hf_paged.kernels.cpu.native.team import end_task, first_task, own_scratch, take, take_next, wait
from hf_paged.kernels.cpu.toolchain.language import kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, IntPtr
from hf_paged.kernels.cpu.toolchain.settings import INT8, LANES, PAIRS, PER_WORD
from hf_paged.kernels.cpu.toolchain.vectors import (
    exp,
    lane_max,
    lane_sum,
    load,
    splat,
    store,
)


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
def weigh_band(
    args: AttendArgs, members: IntPtr, head: int, row: int, rows: int, start: int, end: int, states: FloatPtr
) -> None:
    """Turn the scores of the keys `start:end` into words of weights, for some rows of these members from `row` on."""
    group = args.group
    width = padded(args.pool.value_dim)
    stride = width + STATE_EXTRA
    scores = own_scratch(args.team)
    base = start & -CHUNK
    left = start - base & -WORD_VECTOR
    right = end - base + WORD_VECTOR - 1 & -WORD_VECTOR
    member, offset = row // group, row % group
    for i in range(rows):  # a loop of its own, as each maximum takes long to arrive
        stop = args.plan.positions[members[member]] + 1
        first = max(start, stop - args.window)
        largest = find_maximum(args, scores + i * CHUNK, left, right, first - base, min(stop, end) - base)
        store(states + (i * stride + width + MAX_LANES), splat(largest))
        member, offset = (member, offset + 1) if offset + 1 < group else (member + 1, 0)
    for i in range(rows):
        weights = scores + i * CHUNK
        weigh(weights, left, right, states + i * stride, width)
        if args.dropout:
            query = (members[(row + i) // group] * args.pool.heads + head) * group + (row + i) % group
            drop_out(weights, start - base, end - base, args.dropout, args.seed + (query << 32) + base)
        if INT8:
            for column in range(left, right, LANES):
                store(weights + column, load(weights + column) * load(scores + (CHUNK_SCALES + CHUNK + column)))
        if PAIRS:
            pack_row(weights + left // PER_WORD, weights + left, right - left)


@kernel
def part_at(args: AttendArgs, head: int, part: int) -> FloatPtr:
    return args.parts + (head * args.plan.num_parts + part) * args.group * (padded(args.pool.value_dim) + STATE_EXTRA)


@kernel
def run_span(
    args: AttendArgs, task: IntPtr, span: IntPtr, head: int, queries: FloatPtr, states: FloatPtr, new: FloatPtr
) -> None:
    """Fold each chunk of a span into its readers' states, or else leave it as a part. `new` has room for a band."""
    plan = args.plan
    group = args.group
    members = plan.members + task[FIRST_MEMBER]
    width = padded(args.pool.value_dim)
    stride = width + STATE_EXTRA
    part = task[PART]
    first_row, end_row = span[FIRST_READER] * group, span[END_READER] * group
    is_staged = needs_staging(args, end_row - first_row)
    for base in range(span[START] & -CHUNK, span[END], CHUNK):
        if INT8:
            read_scales(args, task, span, head, max(base, span[START]), min(base + CHUNK, span[END]))
        if is_staged:
            stage(args, task, span, head, max(base, span[START]), min(base + CHUNK, span[END]))
        for row in range(first_row, end_row, BAND):
            rows = min(BAND, end_row - row)
            start = max(base, span[START], plan.positions[members[row // group]] + 1 - args.window)
            end = min(base + CHUNK, span[END], plan.positions[members[(row + rows - 1) // group]] + 1)
            if start >= end:
                continue
            band = new if part < 0 else part_at(args, head, part) + row * stride
            own = queries + row * query_size(args)
            score(args, span, head, own, rows, start, end, is_staged)
            if args.is_latent:
                score_latents(args, span, head, own + padded(args.pool.key_dim), rows, start, end)
            if INT8 or args.is_latent:
                complete_scores(args, rows, start, end)
            weigh_band(args, members, head, row, rows, start, end, band)
            sum_values(args, task, span, head, band, rows, start, end, is_staged)
            for i in range(rows if part < 0 else 0):
                fold(states + (row + i) * stride, band + i * stride, width)
        part += part >= 0


@kernel
def read_query(args: AttendArgs, words: FloatPtr, token: int, head: int, first: int, size: int) -> None:
    read_head(words, args.query, token, head, first, size)
    if PAIRS:
        pack_row(words, words, size)


@kernel
def run_task(args: AttendArgs, task: IntPtr, head: int) -> None:
    """Run a task for one KV head. In scratch, the staged chunk is followed by a panel, states and queries."""
    pool = args.pool
    group = args.group
    members = args.plan.members + task[FIRST_MEMBER]
    rows = task[MEMBERS] * group
    size = query_size(args)
    width = padded(pool.value_dim)
    stride = width + STATE_EXTRA
    new = latent_panel(args) + PIECE * latent_size(args)
    states = new + BAND * stride
    queries = states + rows * stride
    for row in range(rows):
        query, token, own_head = queries + row * size, members[row // group], head * group + row % group
        read_query(args, query, token, own_head, 0, pool.key_dim)
        if args.is_latent:
            read_query(args, query + padded(pool.key_dim), token, own_head, pool.key_dim, pool.value_dim)
        clear_state(states + row * stride, width)
    for span in range(task[FIRST_SPAN], task[END_SPAN]):
        run_span(args, task, args.plan.spans + span * SPAN_FIELDS, head, queries, states, new)
    for row in range(rows if task[PART] < 0 else 0):
        write_output(args, members[row // group], head * group + row % group, states + row * stride)


@kernel
def merge(args: AttendArgs, index: int, head: int) -> None:
    """Fold the parts and write the output for one query head of a token whose keys were divided among tasks."""
    plan = args.plan
    width = padded(args.pool.value_dim)
    offset = head % args.group * (width + STATE_EXTRA)
    state = own_scratch(args.team)
    clear_state(state, width)
    for part in range(plan.merge_starts[index], plan.merge_starts[index + 1]):
        fold(state, part_at(args, head // args.group, part) + offset, width)
    write_output(args, plan.merged_tokens[index], head, state)


@kernel
def attend(args: AttendArgs) -> None:
    team = args.team
    plan = args.plan
    kv_heads = args.pool.heads
    while take_next(team, plan.num_tasks):
        task = plan.tasks + first_task(team) * TASK_FIELDS
        prefetch_first_keys(args, plan.spans + task[FIRST_SPAN] * SPAN_FIELDS, task[FIRST_HEAD])
        for head in range(task[FIRST_HEAD], task[END_HEAD]):
            run_task(args, task, head)
    if plan.num_merges:
        wait(team)
        heads = kv_heads * args.group
        while take(team, plan.num_merges * heads):
            for index in range(first_task(team), end_task(team)):
                merge(args, index // heads, index % heads)
