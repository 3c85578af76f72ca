"""The paged attention kernel, and the kernel that merges its partial results.

A *row* is one query head of one token. The `GROUP` heads that share a KV head are neighbouring rows, so a tile of
rows reads its keys and values once for all of them. Scores are kept in base 2, for the GPU's `exp2` instruction.
"""

import math

import triton
import triton.language as tl
from hf_paged.kernels.triton.pool import load_pointer, slot_scales, widened
from hf_paged.kernels.triton.runtime import dot, loop_range, rounded, tanh

LOG2_E = tl.constexpr(math.log2(math.e))
# The running maximum starts finite, so that a row that has seen no key never computes inf - inf.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def _find_tile(
    query_starts: tl.tensor, num_seqs: tl.tensor, tile: tl.tensor, GROUP: tl.constexpr, TILE_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the sequence that owns a tile, and the tile's first row within it.

    Sequence `s` starts at tile `query_starts[s] * GROUP // TILE_ROWS + s`. That leaves each sequence enough tiles and
    at most one spare, and needs no table from the host.
    """
    low = tl.full((), 0, tl.int32)
    high = num_seqs
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(query_starts + middle) * GROUP // TILE_ROWS + middle <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low, (tile - tl.load(query_starts + low) * GROUP // TILE_ROWS - low) * TILE_ROWS


# Triton compiles anew when an integer becomes 1 or a multiple of 16, or a pointer's alignment changes.
@triton.jit(
    do_not_specialize=["table_stride", "num_seqs", "num_tokens", "first_part", "prefix_len", "short_len", "window"],
    do_not_specialize_on_alignment=["log_sums", "addresses", "query_starts", "context_lens", "block_tables", "sinks"],
)
def attention_kernel(
    output: tl.tensor,  # [parts, T, HEADS, VALUE_DIM]
    log_sums: tl.tensor,  # [parts, T, HEADS], or None when `output` is the final result
    query: tl.tensor,
    addresses: tl.tensor,  # of the keys and the values: [blocks, KV_HEADS, BLOCK_SIZE, dim] each
    query_starts: tl.tensor,
    context_lens: tl.tensor,
    block_tables: tl.tensor,
    sinks: tl.tensor,  # this may be None, which removes its code. So may `window`, `softcap` and `dropout`
    seed: tl.tensor,  # [1], with `dropout`
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    table_stride: tl.tensor,
    num_seqs: tl.tensor,
    num_tokens: tl.tensor,  # in each part of `output`
    first_part: tl.tensor,  # that of the first split
    prefix_len: tl.tensor,
    short_len: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    softcap: tl.tensor,
    dropout: tl.tensor,
    key_block_stride: tl.tensor,
    value_block_stride: tl.tensor,
    scale_block_stride: tl.tensor,  # None, unless the pool is int8
    ALIGNED: tl.constexpr,
    IS_LATENT: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr,  # the dimensions above, padded
    VALUE_WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    MODE: tl.constexpr,
) -> None:
    """Attend from one tile of rows to one split of its keys. The grid is (tiles, KV heads, splits).

    `MODE` says how tiles map to sequences:
    - "decode": one tile for each sequence, over its keys from `prefix_len` on.
    - "ragged": as many tiles as each sequence needs, over the same keys.
    - "prefix": all tokens together, over the first `prefix_len` keys, which every sequence shares.

    A `short_len` above 0 divides a mixed step: "decode" takes the sequences with at most that many queries, and
    "ragged" the others. The partial results of "decode" then have `short_len` tokens for each sequence, so that the
    prompts take no room in them.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    # Later tiles of a prompt see more keys. Starting them first leaves the short ones to fill the last wave.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head, split = tl.program_id(1), tl.program_id(2)
    if MODE == "prefix":
        seq, first_row = 0, tile * TILE_ROWS
        first_token, query_len = 0, num_tokens
        past_len, first_key, end_key = prefix_len, 0, prefix_len
    else:
        if MODE == "decode":
            seq, first_row = tile, 0
        else:
            seq, first_row = _find_tile(query_starts, num_seqs, tile, GROUP, TILE_ROWS)
        first_token = tl.load(query_starts + seq)
        query_len = tl.load(query_starts + seq + 1) - first_token
        past_len = tl.load(context_lens + seq) - query_len
        first_key = prefix_len
        end_key = past_len + tl.minimum((first_row + TILE_ROWS - 1) // GROUP + 1, query_len)
    idle = first_row >= query_len * GROUP
    if MODE == "decode":
        idle |= (short_len > 0) & (query_len > short_len)
    elif MODE == "ragged":
        idle |= query_len <= short_len
    if idle:
        return
    first_position = past_len + first_row // GROUP
    if window is not None:
        first_key = tl.maximum(first_key, first_position - window + 1)

    # Splits divide the true length, read here: under a CUDA graph the host knows only an upper bound.
    split_len = tl.cdiv(tl.maximum(end_key - first_key, 0), tl.num_programs(2) * TILE_KEYS) * TILE_KEYS
    first_key += split * split_len
    end_key = tl.minimum(end_key, first_key + split_len)

    rows = first_row + tl.arange(0, TILE_ROWS)
    real_rows = rows < query_len * GROUP
    positions = past_len + rows // GROUP
    tokens = (first_token + rows // GROUP).to(tl.int64)
    heads = kv_head * GROUP + rows % GROUP
    key_dims, value_dims = tl.arange(0, KEY_WIDTH)[None, :], tl.arange(0, VALUE_WIDTH)[None, :]
    query_rows = query + tokens * query_token_stride + heads.to(tl.int64) * query_head_stride
    q = tl.load(query_rows[:, None] + key_dims, real_rows[:, None] & (key_dims < KEY_DIM), 0.0)
    if IS_LATENT:
        q_latent = tl.load(
            query_rows[:, None] + KEY_DIM + value_dims, real_rows[:, None] & (value_dims < VALUE_DIM), 0.0
        )

    # Online softmax: `total` and `weighted` are sums of exp2(score - best), and of that times the value.
    best = tl.full((TILE_ROWS,), NO_SCORE, tl.float32)
    total = tl.full((TILE_ROWS,), 0.0, tl.float32)
    weighted = tl.full((TILE_ROWS, VALUE_WIDTH), 0.0, tl.float32)
    if sinks is not None:
        sink = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32) * LOG2_E, -float("inf"))
        best = tl.maximum(best, sink)
        total = tl.exp2(sink - best)

    # Keys that every row sees need no mask, and get a loop of their own. Decode waits for memory, and would not gain.
    ALWAYS_MASKED: tl.constexpr = MODE == "decode" or window is not None
    first_masked = first_key
    if not ALWAYS_MASKED:
        first_masked += tl.maximum(tl.minimum(end_key, first_position + 1) - first_key, 0) // TILE_KEYS * TILE_KEYS
    STORED: tl.constexpr = query.dtype.element_ty if scale_block_stride is None else tl.int8
    keys = load_pointer(addresses, STORED, ALIGNED) + kv_head * BLOCK_SIZE * KEY_DIM
    values = load_pointer(addresses + 1, STORED, ALIGNED) + kv_head * BLOCK_SIZE * VALUE_DIM
    table = block_tables + seq * table_stride.to(tl.int64)
    for MASKED in tl.static_range(1 if ALWAYS_MASKED else 0, 2):
        for start in loop_range(first_masked if MASKED else first_key, end_key if MASKED else first_masked, TILE_KEYS):
            # Each key looks up its own block, so a tile may span many blocks or a part of one.
            places = start + tl.arange(0, TILE_KEYS)
            live = places < end_key if MASKED else tl.full((TILE_KEYS,), True, tl.int1)
            blocks = tl.load(table + places // BLOCK_SIZE, live, 0).to(tl.int64)
            within = places % BLOCK_SIZE
            key_rows = keys + blocks * key_block_stride + within * KEY_DIM
            value_rows = values + blocks * value_block_stride + within * VALUE_DIM
            # Unused slots are never loaded: a weight of zero would not cancel a NaN.
            k = tl.load(key_rows[:, None] + key_dims, live[:, None] & (key_dims < KEY_DIM), 0)
            v = tl.load(value_rows[:, None] + value_dims, live[:, None] & (value_dims < VALUE_DIM), 0)
            if scale_block_stride is not None:
                scales = slot_scales(addresses, scale_block_stride, blocks, within, kv_head, BLOCK_SIZE)
                k, v = widened(k, scales, live, q.dtype), widened(v, scales + BLOCK_SIZE, live, q.dtype)

            scores = dot(q, tl.trans(k), tl.full((TILE_ROWS, TILE_KEYS), 0.0, tl.float32))
            if IS_LATENT:
                scores = dot(q_latent, tl.trans(v), scores)
            if softcap is not None:
                scores = tanh(scores * (scale / softcap)) * (softcap * LOG2_E)
            else:
                scores *= scale * LOG2_E
            if MASKED:
                visible = places[None, :] <= tl.minimum(positions, end_key - 1)[:, None]
                if window is not None:
                    visible &= places[None, :] > (positions - window)[:, None]
                scores = tl.where(visible, scores, -float("inf"))

            new_best = tl.maximum(best, tl.max(scores, 1))
            weights = tl.exp2(scores - new_best[:, None])
            shrink = tl.exp2(best - new_best)
            total = total * shrink + tl.sum(weights, 1)
            if dropout is not None:
                draws = tl.rand(tl.load(seed), ((tokens * HEADS + heads) << 32)[:, None] + places[None, :])
                weights = tl.where(draws >= dropout, weights / (1.0 - dropout), 0.0)
            weighted = dot(rounded(weights, v.dtype), v, weighted * shrink[:, None])
            best = new_best

    total = tl.where(total == 0.0, 1.0, total)  # padding rows and empty splits give zeros
    result = rounded(weighted * (1.0 / total)[:, None], output.dtype.element_ty)
    if MODE == "decode" and log_sums is not None:
        first_token = tl.where(short_len > 0, seq * short_len, first_token)
    output_rows = ((first_part + split) * num_tokens + first_token + rows // GROUP).to(tl.int64) * HEADS + heads
    tl.store(
        output + output_rows[:, None] * VALUE_DIM + value_dims, result, real_rows[:, None] & (value_dims < VALUE_DIM)
    )
    if log_sums is not None:
        tl.store(log_sums + output_rows, best + tl.log2(total), real_rows)


@triton.jit(do_not_specialize=["num_parts", "short_len"], do_not_specialize_on_alignment=["query_starts"])
def merge_kernel(
    output: tl.tensor,  # [T, heads, VALUE_DIM]
    parts: tl.tensor,  # [parts, tokens, heads, VALUE_DIM]: attention over disjoint sets of keys
    log_sums: tl.tensor,  # [parts, tokens, heads]: log2 of each part's softmax denominator
    query_starts: tl.tensor,
    num_parts: tl.tensor,
    short_len: tl.tensor,  # as given to the attention kernel that wrote the parts
    VALUE_DIM: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    MAX_PARTS: tl.constexpr,
    TILE_PARTS: tl.constexpr,
) -> None:
    """Average one row's parts, each weighted by its share of the whole denominator. The grid is (tokens, heads)."""
    token, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row, num_rows = token.to(tl.int64) * heads + head, tl.num_programs(0).to(tl.int64) * heads
    if short_len > 0:
        seq, offset = token // short_len, token % short_len
        first_token = tl.load(query_starts + seq)
        query_len = tl.load(query_starts + seq + 1) - first_token
        if (query_len > short_len) | (offset >= query_len):
            return
        token = first_token + offset

    every_part = tl.arange(0, MAX_PARTS)
    logs = tl.load(log_sums + every_part * num_rows + row, every_part < num_parts, -float("inf"))
    best = tl.max(logs, 0)
    total = tl.sum(tl.exp2(logs - best), 0)

    dims = tl.arange(0, VALUE_WIDTH)
    weighted = tl.full((TILE_PARTS, VALUE_WIDTH), 0.0, tl.float32)
    for start in loop_range(0, num_parts, TILE_PARTS):
        part = start + tl.arange(0, TILE_PARTS)[:, None]
        part_rows, real = part * num_rows + row, part < num_parts
        shares = tl.exp2(tl.load(log_sums + part_rows, real, -float("inf")) - best)
        weighted += shares * tl.load(parts + part_rows * VALUE_DIM + dims[None, :], real & (dims < VALUE_DIM), 0.0)
    merged = rounded(tl.sum(weighted, 0) / total, output.dtype.element_ty)
    tl.store(output + (token.to(tl.int64) * heads + head) * VALUE_DIM + dims, merged, dims < VALUE_DIM)
