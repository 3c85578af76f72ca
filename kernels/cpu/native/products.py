"""Multiplies rows by a weight that is read in place, in an order that only the weight's shape decides.

The rows are first packed into words (see `tiles`), and padded with zeros to whole vectors. Where a weight is not words
already and many rows use it, or where it has a ragged edge, a panel of it is packed in the same way. That changes no
bit of a result.
"""

from hf_paged.kernels.cpu.native.args import FEW_ROWS, MAX_DEPTH, MAX_LANES, LinearWeights, Team
from hf_paged.kernels.cpu.native.rows import WORD_VECTOR, pack_across, pack_row, padded, words_in
from hf_paged.kernels.cpu.native.team import own_scratch
from hf_paged.kernels.cpu.native.tiles import (
    CACHE_LINE,
    DOT_COLUMNS,
    IS_WORDS,
    TILE_WIDTH,
    multiply,
    multiply_transposed,
)
from hf_paged.kernels.cpu.toolchain.language import kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, WeightPtr
from hf_paged.kernels.cpu.toolchain.settings import LANES, PAIRS, PER_WORD, WEIGHT_BYTES
from hf_paged.kernels.cpu.toolchain.vectors import address_of

# The vectors of a row that are summed lane by lane before the lanes are added up. A tile's rows stay in the L1 cache,
# which is larger on the CPUs that use pairs.
MAX_STEPS = (MAX_DEPTH if PAIRS else MAX_DEPTH * 3 // 4) // LANES
STREAMED_OUTPUTS = 8  # with few rows: so few that what is prefetched is still in the L1 cache at its use
# Inputs of an `[inputs, outputs]` weight that are read at a time. More rows, a large power of two apart, would crowd
# a few cache sets.
STREAMED_INPUTS, PANEL_INPUTS = 16, 96
PANEL_AHEAD = max(TILE_WIDTH, CACHE_LINE // WEIGHT_BYTES)


@kernel
def packed_stride(inputs: int) -> int:
    """An odd number of cache lines, so that neighbouring rows fall into different cache sets."""
    return padded(words_in(inputs)) | MAX_LANES


@kernel
def strip_stride(count: int) -> int:
    """Not a power of two, which would crowd a few cache sets."""
    return padded(count) + MAX_LANES


@kernel
def dot_product(
    out: FloatPtr,
    stride: int,
    x: FloatPtr,
    rows: int,
    weight: WeightPtr,
    inputs: int,
    count: int,
    panel: FloatPtr,
    ahead: int,
) -> None:
    """Multiply by `count` rows of an `[outputs, inputs]` weight, and prefetch as many from `ahead` on."""
    x_stride = packed_stride(inputs)
    vectors = (inputs + WORD_VECTOR - 1) // WORD_VECTOR
    parts = (vectors + MAX_STEPS - 1) // MAX_STEPS
    is_in_place = inputs % WORD_VECTOR == 0 and count % DOT_COLUMNS == 0 and (IS_WORDS or rows <= FEW_ROWS)
    first = 0
    for part in range(parts):
        steps = (vectors + part) // parts
        a = x + first * LANES
        b = weight + first * WORD_VECTOR
        if is_in_place:
            multiply_transposed(out, stride, a, x_stride, b, inputs, rows, count, steps, part > 0, ahead)
        else:
            size = min(steps * WORD_VECTOR, inputs - first * WORD_VECTOR)
            panel_stride = packed_stride(size)
            for column in range(count):
                pack_row(panel + column * panel_stride, b + column * inputs, size)
            multiply_transposed(out, stride, a, x_stride, panel, panel_stride, rows, count, steps, part > 0, ahead)
        first += steps
        ahead += count * steps * WORD_VECTOR * WEIGHT_BYTES


@kernel
def outer_product(
    out: FloatPtr, x: FloatPtr, rows: int, weight: WeightPtr, layer: LinearWeights, count: int, panel: FloatPtr
) -> None:
    """Multiply by `count` columns of an `[inputs, outputs]` weight, in the order of memory."""
    inputs = layer.inputs
    outputs = layer.outputs
    stride = strip_stride(count)
    x_stride = packed_stride(inputs)
    is_in_place = inputs % PER_WORD == 0 and count % LANES == 0 and rows <= FEW_ROWS
    limit = STREAMED_INPUTS if is_in_place else PANEL_INPUTS
    for k in range(0, inputs, limit):
        size = min(limit, inputs - k)
        depth = words_in(size)
        a = x + k // PER_WORD
        b = weight + k * outputs
        if is_in_place:
            multiply(out, stride, a, x_stride, b, outputs, rows, count, depth, k > 0, b + limit * outputs, outputs)
            continue
        for column in range(0, count, TILE_WIDTH):
            width = min(TILE_WIDTH, count - column)
            for i in range(0, size, PER_WORD):
                source = b + (i * outputs + column)
                pack_across(panel + i // PER_WORD * TILE_WIDTH, source, source + outputs, width, True, i + 1 < size)
            following = column + PANEL_AHEAD
            ahead = b + (following if following < count else following - count + limit * outputs)
            multiply(out + column, stride, a, x_stride, panel, TILE_WIDTH, rows, width, depth, k > 0, ahead, outputs)


@kernel
def product(
    team: Team,
    out: FloatPtr,
    x: FloatPtr,
    rows: int,
    layer: LinearWeights,
    matrix: WeightPtr,
    first: int,
    count: int,
    coming: WeightPtr,
) -> None:
    """Write the layer's outputs `first:first + count`, without bias. Rows of `out` are `strip_stride` apart.

    `x` is packed, and `matrix` is the layer's weight, or an expert's. Meanwhile it prefetches the `coming` weights.
    """
    panel = own_scratch(team)
    if layer.transposed:
        outer_product(out, x, rows, matrix + first, layer, count, panel)
        return
    inputs = layer.inputs
    limit = STREAMED_OUTPUTS if rows <= FEW_ROWS else count
    for column in range(0, count, limit):
        weight = matrix + (first + column) * inputs
        ahead = address_of(weight + limit * inputs if column + limit < count else coming)
        dot_product(
            out + column, strip_stride(count), x, rows, weight, inputs, min(limit, count - column), panel, ahead
        )
