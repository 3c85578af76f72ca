"""Runs a decoder block in one parallel region. Threads divide rows or columns, with a barrier after each stage."""

from hf_paged.kernels.cpu.native.args import BlockArgs, RmsNormWeights
from hf_paged.kernels.cpu.native.attention import attend
from hf_paged.kernels.cpu.native.kv_pool import head_at, write_token
from hf_paged.kernels.cpu.native.layers import normalise, project, project_gated
from hf_paged.kernels.cpu.native.rows import copy_scaled, widen
from hf_paged.kernels.cpu.native.team import barrier, share_end, share_start
from hf_paged.kernels.cpu.toolchain.language import kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, ModelDtypePtr
from hf_paged.kernels.cpu.toolchain.settings import LANES
from hf_paged.kernels.cpu.toolchain.vectors import load_some, store_some


@kernel
def norm_and_rotate(head: FloatPtr, norm: RmsNormWeights, cos: ModelDtypePtr, sin: ModelDtypePtr, size: int) -> None:
    """Apply the head's norm, if there is one, and rotate it in place."""
    if norm.weight:
        normalise(head, head, norm)
    half = size >> 1
    for i in range(0, half, LANES):
        j = i + half
        count = half - i
        low = load_some(head + i, count)
        high = load_some(head + j, count)
        store_some(head + i, low * load_some(cos + i, count) - high * load_some(sin + i, count), count)
        store_some(head + j, high * load_some(cos + j, count) + low * load_some(sin + j, count), count)


@kernel
def rotate_and_store(args: BlockArgs, row: int, query: FloatPtr, key: FloatPtr, value: FloatPtr) -> None:
    """Rotate one token's queries and keys, and store them and its values for attention."""
    attention = args.attention
    pool = args.attention.pool
    size = args.attention.pool.key_dim
    cos = args.cos + row * size
    sin = args.sin + row * size
    for head in range(pool.heads * attention.group):
        norm_and_rotate(query + head * size, args.weights.query_norm, cos, sin, size)
        copy_scaled(head_at(attention.query, row, head), query + head * size, size, 1.0)
    if args.slots[row] >= 0:
        for head in range(pool.heads):
            norm_and_rotate(key + head * size, args.weights.key_norm, cos, sin, size)
            write_token(pool, args.slots[row], head, key + head * size, value + head * size)


@kernel
def decoder_block(args: BlockArgs) -> None:
    team = args.attention.team
    weights = args.weights
    rows = args.rows
    residual = args.residual
    normed = args.normed
    size = weights.attention_norm.size
    first = share_start(team, rows)
    end = share_end(team, rows)
    for row in range(first, end):
        widen(residual + row * size, args.x + row * size, size)
        normalise(normed + row * size, residual + row * size, weights.attention_norm)
    barrier(team)

    query_size = weights.query.outputs
    key_size = weights.key.outputs
    queries = args.attention.wide_output  # attention reads a rounded copy, so it can overwrite these
    keys = args.hidden
    values = args.hidden + rows * key_size
    project(team, queries, normed, rows, weights.query, residual, False)
    project(team, keys, normed, rows, weights.key, residual, False)
    project(team, values, normed, rows, weights.value, residual, False)
    barrier(team)

    for row in range(first, end):
        rotate_and_store(args, row, queries + row * query_size, keys + row * key_size, values + row * key_size)
    barrier(team)

    attend(args.attention)
    barrier(team)

    project(team, residual, args.attention.wide_output, rows, weights.output, residual, True)
    barrier(team)

    for row in range(first, end):
        normalise(normed + row * size, residual + row * size, weights.mlp_norm)
    barrier(team)

    project_gated(team, args.hidden, normed, rows, weights.mlp)
    barrier(team)

    project(team, args.output, args.hidden, rows, weights.mlp.down, residual, True)
