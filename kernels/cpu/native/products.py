"""Multiplies float32 activations by a weight that is read in place.

With few rows the time goes in reading the weight, so it is streamed once, straight from where it is. With many, a
panel of it is first widened into scratch, in the order that the register tile wants, and then used by all the rows.
On a CPU that multiplies bfloat16 in pairs, the panel stays narrow, and the activations are rounded to match.
"""

from hf_paged.kernels.cpu.native.args import PANEL_FLOATS, PRODUCT_SCRATCH, LinearWeights, Team
from hf_paged.kernels.cpu.native.rows import copy_scaled
from hf_paged.kernels.cpu.native.team import own_scratch
from hf_paged.kernels.cpu.native.tiles import (
    CACHE_LINE,
    DOT_COLUMNS,
    DOT_ROWS,
    PANEL_WIDTH,
    TILE_ROWS,
    TRANSPOSE_DEPTH,
    UNROLL,
    dot_tile,
    multiply,
    panel_tile,
    transpose,
)
from hf_paged.kernels.cpu.toolchain.language import kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, ModelDtypePtr
from hf_paged.kernels.cpu.toolchain.settings import DTYPE_BYTES, LANES, PAIRS
from hf_paged.kernels.cpu.toolchain.vectors import as_model_dtype, load, load_some, pair, splat, store

PANEL_DEPTH = PANEL_FLOATS // PANEL_WIDTH
FEW_ROWS = 12
SOME_ROWS = 48  # up to here, packing takes enough of the time that a panel should stay in the L1 cache
SHALLOW_DEPTH = 288 if PANEL_WIDTH <= 16 else 128
TRANSPOSED_DEPTH = 128  # more rows of a transposed weight, a large power of two apart, would crowd a few cache sets
TRANSPOSED_AHEAD = max(PANEL_WIDTH, CACHE_LINE // DTYPE_BYTES)
STREAMS = 8  # rows of a transposed weight that are read side by side
STREAM_AHEAD = 512 // DTYPE_BYTES


@kernel
def stream(
    out: FloatPtr,
    stride: int,
    x: FloatPtr,
    rows: int,
    layer: LinearWeights,
    matrix: ModelDtypePtr,
    first: int,
    count: int,
) -> None:
    """Multiply a few rows by an `[outputs, inputs]` weight, without packing it.

    `count` is a multiple of `DOT_COLUMNS`, and the inputs are whole vectors.
    The columns of a tile lie far apart: a core gets more from memory through several streams than through one.
    """
    depth = layer.inputs
    gap = count // DOT_COLUMNS
    tiles = (rows + DOT_ROWS - 1) // DOT_ROWS
    low = rows // tiles  # tiles of like height
    taller = rows % tiles
    for column in range(gap):
        weight = matrix + (first + column) * depth
        row = 0
        for tile in range(tiles):
            height = low + (tile < taller)
            dot_tile(out + (row * stride + column), stride, x + row * depth, weight, height, depth, gap)
            row += height


@kernel
def stream_transposed(
    out: FloatPtr,
    stride: int,
    x: FloatPtr,
    rows: int,
    layer: LinearWeights,
    matrix: ModelDtypePtr,
    first: int,
    count: int,
    start: int,
    end: int,
    panel: FloatPtr,
) -> None:
    """Multiply a few rows by the inputs `start:end` of an `[inputs, outputs]` weight. `count` is whole vectors.

    As in `stream`, what is read side by side lies far apart. The inputs that go with it are gathered into `panel`.
    """
    outputs = layer.outputs
    gap = (end - start + STREAMS - 1) // STREAMS
    apart = gap * outputs
    for k in range(start, start + gap):
        depth = (end - k + gap - 1) // gap
        for row in range(rows):
            for i in range(depth):
                panel[row * STREAMS + i] = x[row * layer.inputs + k + i * gap]
        weight = matrix + (k * outputs + first)
        ahead = weight + (STREAM_AHEAD if count == outputs else outputs)
        multiply(out, stride, panel, STREAMS, weight, apart, rows, count, depth, k > start, ahead, apart)


@kernel
def pack(panel: FloatPtr, weight: ModelDtypePtr, stride: int, columns: int, depth: int, packing: int) -> None:
    """Fill a `[depth / packing, PANEL_WIDTH]` panel from a `[columns, depth]` piece of a weight."""
    for column in range(0, columns, LANES):
        target = panel + column
        source = weight + column * stride
        whole = depth & -TRANSPOSE_DEPTH if column + LANES <= columns else 0
        for k in range(0, whole, TRANSPOSE_DEPTH):
            transpose(target + (k >> packing - 1) * PANEL_WIDTH, PANEL_WIDTH, source + k, stride, packing)
        for k in range(whole, depth):
            store(target + k * PANEL_WIDTH, splat(0.0))
            for i in range(min(LANES, columns - column)):
                target[k * PANEL_WIDTH + i] = source[i * stride + k]


@kernel
def pack_transposed(
    panel: FloatPtr, weight: ModelDtypePtr, stride: int, columns: int, depth: int, packing: int
) -> None:
    if columns < PANEL_WIDTH:
        for k in range(depth):
            for column in range(0, columns, LANES):
                store(panel + (k * PANEL_WIDTH + column), load_some(weight + (k * stride + column), columns - column))
        return
    for k in range(depth >> packing - 1):
        row = weight + k * packing * stride
        for column in range(0, PANEL_WIDTH, LANES):
            value = load(row + column)
            if PAIRS and packing == 2:
                value = pair(value, load(row + (stride + column)))
            store(panel + (k * PANEL_WIDTH + column), value)


@kernel
def round_rows(team: Team, x: FloatPtr, rows: int, inputs: int) -> bool:
    """Put the rows into this thread's scratch as bfloat16, if they are to be multiplied in pairs."""
    if PAIRS and rows > FEW_ROWS and inputs % TRANSPOSE_DEPTH == 0 and rows * inputs <= team.pair_room:
        copy_scaled(as_model_dtype(own_scratch(team) + PRODUCT_SCRATCH), x, rows * inputs, 1.0)
        return True
    return False


@kernel
def by_panels(
    out: FloatPtr,
    stride: int,
    x: FloatPtr,
    rows: int,
    layer: LinearWeights,
    matrix: ModelDtypePtr,
    first: int,
    count: int,
    panel: FloatPtr,
    rounded: bool,
) -> None:
    """`count` is whole panels, or less than one. Panels go in the order of memory, and each prefetches a later one."""
    inputs = layer.inputs
    outputs = layer.outputs
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    low = rows // tiles  # tiles of like height
    taller = rows % tiles
    columns = min(PANEL_WIDTH, count)
    whole = columns == PANEL_WIDTH and rows > FEW_ROWS and inputs % UNROLL == 0
    packing = 2 if whole and rounded else 1
    source = panel + PRODUCT_SCRATCH if packing == 2 else x
    width = inputs // packing
    limit = TRANSPOSED_DEPTH if layer.transposed else packing * (SHALLOW_DEPTH if rows <= SOME_ROWS else PANEL_DEPTH)
    across = (count + PANEL_WIDTH - 1) // PANEL_WIDTH
    down = (inputs + limit - 1) // limit
    step = 0 if layer.transposed else (PANEL_WIDTH + tiles - 1) // tiles  # the tiles share the next panel's prefetch
    for index in range(across * down):
        column = PANEL_WIDTH * (index % across if layer.transposed else index // down)
        k = limit * (index // across if layer.transposed else index % down)
        depth = min(limit, inputs - k)
        if layer.transposed:
            weight = matrix + (k * outputs + first + column)
            pack_transposed(panel, weight, outputs, columns, depth, packing)
            ahead = weight + (TRANSPOSED_AHEAD + (limit * outputs - count if column + TRANSPOSED_AHEAD >= count else 0))
        else:
            pack(panel, matrix + ((first + column) * inputs + k), inputs, columns, depth, packing)
            ahead = matrix + ((first + column + PANEL_WIDTH) * inputs + k * PANEL_WIDTH)
        c = out + column
        if not whole:
            multiply(c, stride, x + k, inputs, panel, PANEL_WIDTH, rows, columns, depth, k > 0, ahead, step)
            continue
        a = source + k // packing
        for tile in range(tiles):
            height = low + (tile < taller)
            gap = outputs if layer.transposed and tile < 2 else 2 * step
            panel_tile(c, stride, a, width, panel, height, depth >> packing - 1, k > 0, ahead, gap, packing)
            c = c + height * stride
            a = a + height * width
            ahead = ahead + depth // 2 * gap


@kernel
def product(
    out: FloatPtr,
    stride: int,
    x: FloatPtr,
    rows: int,
    layer: LinearWeights,
    matrix: ModelDtypePtr,
    first: int,
    count: int,
    panel: FloatPtr,
    rounded: bool,
) -> None:
    """Write the layer's outputs `first:first + count`, without bias. Rows of `out` have room for whole vectors.

    `matrix` is the layer's weight, or an expert's. `panel` is the thread's scratch,
    and `rounded` what `round_rows` returned for `x`.
    """
    done = 0
    if rows <= FEW_ROWS:
        if layer.transposed:
            done = count & -LANES
            stream_transposed(out, stride, x, rows, layer, matrix, first, done, 0, layer.inputs, panel)
        elif layer.inputs % LANES == 0:
            done = count & -LANES if count % DOT_COLUMNS else count
            stream(out, stride, x, rows, layer, matrix, first, done)
    while done < count:
        part = (count - done) & -PANEL_WIDTH or count - done
        by_panels(out + done, stride, x, rows, layer, matrix, first + done, part, panel, rounded)
        done += part
