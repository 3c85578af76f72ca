"""Multiplies query rows by a chunk of keys, and their weights by its values.

Few rows read the pool in place. For more, the chunk is first *staged*: packed into words, once for all of them. Both
ways add the same products in the same order. Those of an int8 pool are of its integers: the scales are applied to the
scores and to the weights.
"""

from hf_paged.kernels.cpu.native.args import (
    CHUNK,
    CHUNK_SCALES,
    END,
    END_HEAD,
    LATENT_SCORES,
    PIECE,
    SEQUENCE,
    STAGED_KEY_STRIDE,
    STAGED_KEYS,
    START,
    STATE_EXTRA,
    AttendArgs,
)
from hf_paged.kernels.cpu.native.kv_pool import (
    key_at,
    keys_from,
    prefetch_run,
    scale_at,
    stage_keys,
    stage_scales,
    stage_values,
    value_at,
)
from hf_paged.kernels.cpu.native.rows import WORD_VECTOR, pack_row, padded, words_in
from hf_paged.kernels.cpu.native.team import own_scratch
from hf_paged.kernels.cpu.native.tiles import DOT_COLUMNS, IS_WORDS, multiply, multiply_transposed
from hf_paged.kernels.cpu.toolchain.language import kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, IntPtr, WeightPtr
from hf_paged.kernels.cpu.toolchain.settings import INT8, LANES, PER_WORD
from hf_paged.kernels.cpu.toolchain.vectors import address_of, load, multiply_add, prefetch, splat, store

IN_PLACE_ROWS = 12


@kernel
def staged_keys(args: AttendArgs) -> FloatPtr:
    return own_scratch(args.team) + STAGED_KEYS


@kernel
def staged_values(args: AttendArgs) -> FloatPtr:
    return staged_keys(args) + args.pool.key_dim * STAGED_KEY_STRIDE


@kernel
def latent_size(args: AttendArgs) -> int:
    """The room for a query's latent features, or for a value that is packed to meet them."""
    return 2 * padded((args.pool.value_dim + 1) // 2) if args.is_latent else 0


@kernel
def query_size(args: AttendArgs) -> int:
    return padded(args.pool.key_dim) + latent_size(args)


@kernel
def latent_panel(args: AttendArgs) -> FloatPtr:
    return staged_values(args) + CHUNK * padded(args.pool.value_dim)


@kernel
def table_of(args: AttendArgs, span: IntPtr) -> IntPtr:
    return args.plan.tables + span[SEQUENCE] * args.plan.table_stride


@kernel
def needs_staging(args: AttendArgs, rows: int) -> bool:
    pool = args.pool
    is_ragged = 1 << pool.block_shift < PIECE or pool.key_dim % PER_WORD != 0 or pool.value_dim % LANES != 0
    return rows > IN_PLACE_ROWS or is_ragged


@kernel
def prefetch_first_keys(args: AttendArgs, span: IntPtr, head: int) -> None:
    """To ask for all of a chunk at once is faster than to wait for one block after another."""
    pool = args.pool
    step = min(PIECE, 1 << pool.block_shift)
    for place in range(span[START] & -step, min(span[END], (span[START] & -CHUNK) + CHUNK), step):
        prefetch_run(keys_from(pool, table_of(args, span), head, place), step * pool.key_dim)


@kernel
def keys_ahead(args: AttendArgs, task: IntPtr, span: IntPtr, head: int, place: int) -> WeightPtr:
    """Locate keys that are scored next: a chunk further on, or else in the next head's first chunk."""
    table = table_of(args, span)
    if place + CHUNK < span[END]:
        return keys_from(args.pool, table, head, place + CHUNK)
    following = max(span[START], (span[START] & -CHUNK) + place % CHUNK)
    return keys_from(args.pool, table, min(head + 1, task[END_HEAD] - 1), following)


@kernel
def stage(args: AttendArgs, task: IntPtr, span: IntPtr, head: int, start: int, end: int) -> None:
    """Pack the keys `start:end` while their values are prefetched, and those while the next keys are."""
    pool = args.pool
    table = table_of(args, span)
    step = min(PIECE, 1 << pool.block_shift)
    for place in range(start & -step, end, step):
        prefetch_run(value_at(pool, table[place >> pool.block_shift], head, place), step * pool.value_dim)
        stage_keys(pool, table, head, place, step, staged_keys(args))
    step = max(step, PER_WORD)
    for place in range(start & -step, end, step):
        prefetch_run(keys_ahead(args, task, span, head, place), step * pool.key_dim)
        stage_values(pool, table, head, max(place, start), min(place + step, end), staged_values(args))


@kernel
def score(
    args: AttendArgs, span: IntPtr, head: int, queries: FloatPtr, rows: int, start: int, end: int, is_staged: bool
) -> None:
    """Write the scores of the keys `start:end` to their places in the chunk. Those beside them may be anything."""
    pool = args.pool
    scores = own_scratch(args.team)
    size = query_size(args)
    depth = words_in(pool.key_dim)
    if is_staged:
        left = start % CHUNK & -LANES
        keys, columns = staged_keys(args) + left, end - (start & -LANES)
        multiply(
            scores + left, CHUNK, queries, size, keys, STAGED_KEY_STRIDE, rows, columns, depth, False, pool.keys, 0
        )
        return
    table = table_of(args, span)
    shift = pool.block_shift
    pace = PIECE * pool.value_dim // pool.key_dim
    for place in range(start & -PIECE, end, PIECE):
        piece = key_at(pool, table[place >> shift], head, place)
        ahead = value_at(pool, table[place >> shift], head, place)
        multiply(
            scores + place % CHUNK, CHUNK, queries, size, piece, 1 << shift, rows, PIECE, depth, False, ahead, pace
        )


@kernel
def score_latents(
    args: AttendArgs, span: IntPtr, head: int, queries: FloatPtr, rows: int, start: int, end: int
) -> None:
    """Write what the values `start:end` add to the scores, apart from those."""
    pool = args.pool
    table = table_of(args, span)
    size, stride = pool.value_dim, query_size(args)
    step = min(PIECE, 1 << pool.block_shift)
    steps = (size + WORD_VECTOR - 1) // WORD_VECTOR
    is_in_place = size % WORD_VECTOR == 0 and step >= DOT_COLUMNS and (IS_WORDS or rows <= IN_PLACE_ROWS)
    panel, width = latent_panel(args), latent_size(args)
    for place in range(start & -step, end, step):
        values = value_at(pool, table[place >> pool.block_shift], head, place)
        later = place + CHUNK if place + CHUNK < span[END] else place
        ahead = address_of(value_at(pool, table[later >> pool.block_shift], head, later))
        out = own_scratch(args.team) + (LATENT_SCORES + place % CHUNK)
        if is_in_place:
            multiply_transposed(out, STAGED_KEY_STRIDE, queries, stride, values, size, rows, step, steps, False, ahead)
        else:
            for i in range(step):
                pack_row(panel + i * width, values + i * size, size)
            multiply_transposed(out, STAGED_KEY_STRIDE, queries, stride, panel, width, rows, step, steps, False, ahead)


@kernel
def read_scales(args: AttendArgs, task: IntPtr, span: IntPtr, head: int, start: int, end: int) -> None:
    """Stage a chunk's scales, and prefetch those of the next."""
    pool = args.pool
    table = table_of(args, span)
    stage_scales(pool, table, head, start, end, own_scratch(args.team) + CHUNK_SCALES)
    first, head = (end, head) if end < span[END] else (span[START], min(head + 1, task[END_HEAD] - 1))
    for place in range(first, min(first + CHUNK, span[END]), PIECE):
        scales = scale_at(pool, table[place >> pool.block_shift], head, place)
        prefetch(scales)
        prefetch(scales + (1 << pool.block_shift))


@kernel
def complete_scores(args: AttendArgs, rows: int, start: int, end: int) -> None:
    """Apply the scales of the keys `start:end`, and add the latent parts."""
    scratch = own_scratch(args.team)
    for i in range(start % CHUNK & -LANES, (end - 1) % CHUNK + 1, LANES):
        key_scales = load(scratch + (CHUNK_SCALES + i)) if INT8 else splat(1.0)
        value_scales = load(scratch + (CHUNK_SCALES + CHUNK + i)) if INT8 else splat(1.0)
        for row in range(rows):
            scores = load(scratch + (row * CHUNK + i)) * key_scales
            if args.is_latent:
                scores = multiply_add(
                    load(scratch + (LATENT_SCORES + row * STAGED_KEY_STRIDE + i)), value_scales, scores
                )
            store(scratch + (row * CHUNK + i), scores)


@kernel
def add_staged_values(args: AttendArgs, states: FloatPtr, rows: int, start: int, end: int, add: bool) -> None:
    width = padded(args.pool.value_dim)
    word = start % CHUNK // PER_WORD
    weights, values = own_scratch(args.team) + word, staged_values(args) + word * width
    depth = words_in(end) - start // PER_WORD
    multiply(states, width + STATE_EXTRA, weights, CHUNK, values, width, rows, width, depth, add, args.pool.keys, 0)


@kernel
def sum_values(
    args: AttendArgs,
    task: IntPtr,
    span: IntPtr,
    head: int,
    states: FloatPtr,
    rows: int,
    start: int,
    end: int,
    is_staged: bool,
) -> None:
    """Write the weighted sums of the values `start:end`. The weights are words, where the scores were."""
    if is_staged:
        add_staged_values(args, states, rows, start, end, False)
        return
    pool = args.pool
    table = table_of(args, span)
    size = pool.value_dim
    stride = padded(size) + STATE_EXTRA
    for place in range(start & -PIECE, end, PIECE):
        first, stop = max(place, start), min(place + PIECE, end)
        if first % PER_WORD or stop % PER_WORD:  # half of a word is not in use
            stage_values(pool, table, head, first, stop, staged_values(args))
            add_staged_values(args, states, rows, first, stop, first > start)
        else:
            weights = own_scratch(args.team) + first % CHUNK // PER_WORD
            values = value_at(pool, table[place >> pool.block_shift], head, first)
            ahead, depth = keys_ahead(args, task, span, head, place), words_in(stop - first)
            multiply(
                states, stride, weights, CHUNK, values, size, rows, size, depth, first > start, ahead, pool.key_dim
            )
