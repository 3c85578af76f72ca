"""Multiplies float32 activations by a weight that is read in place.

With few rows the time goes in reading the weight, so it is streamed once, straight from where it is. With many, a
panel of it is first widened into scratch, in the order that the register tile wants, and then used by all the rows.
Those are packed as `[inputs / PANEL_DEPTH, rows, PANEL_DEPTH]`, so that what a panel meets is one run of memory. On a
CPU that multiplies bfloat16 in pairs, the panel stays narrow, and the rows are rounded to match.
"""

from hf_paged.kernels.cpu.native.args import MAX_LANES, LinearWeights, Team
from hf_paged.kernels.cpu.native.rows import copy_scaled, padded
from hf_paged.kernels.cpu.native.team import own_scratch
from hf_paged.kernels.cpu.native.tiles import (
    CACHE_LINE,
    DOT_COLUMNS,
    DOT_ROWS,
    PANEL_DEPTH,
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
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, WeightPtr
from hf_paged.kernels.cpu.toolchain.settings import LANES, PAIRS, WEIGHT_BYTES
from hf_paged.kernels.cpu.toolchain.vectors import (
    as_model_dtype,
    load,
    load_some,
    pair,
    prefetch_to_write,
    splat,
    store,
)

TRANSPOSED_DEPTH = 96  # divides a panel's. More rows, a large power of two apart, would crowd a few cache sets
TRANSPOSED_AHEAD = max(PANEL_WIDTH, CACHE_LINE // WEIGHT_BYTES)
STREAMS = 8  # rows of a transposed weight that are read side by side
STREAM_AHEAD = 512 // WEIGHT_BYTES
DOT_AHEAD = 2048 // WEIGHT_BYTES


@kernel
def stream(
    out: FloatPtr,
    stride: int,
    x: FloatPtr,
    rows: int,
    layer: LinearWeights,
    matrix: WeightPtr,
    first: int,
    count: int,
    coming: WeightPtr,
) -> None:
    """Multiply a few rows by an `[outputs, inputs]` weight, without packing it.

    `count` is a multiple of `DOT_COLUMNS`, and the inputs are whole vectors.
    The columns of a tile lie far apart: a core gets more from memory through several streams than through one.
    Near their ends it prefetches the starts of the next ones, which it takes to be as far apart, from `coming` on.
    """
    depth = layer.inputs
    gap = count // DOT_COLUMNS
    tiles = (rows + DOT_ROWS - 1) // DOT_ROWS
    low = rows // tiles  # tiles of like height
    taller = rows % tiles
    pace = (LANES + tiles - 1) // tiles  # the tiles share the prefetch, so that memory is busy during all of them
    share = depth // LANES * pace
    lead = min(gap, (DOT_AHEAD + depth - 1) // depth)  # columns
    for column in range(gap):
        weight = matrix + (first + column) * depth
        ahead = weight + lead * depth if column + lead < gap else coming + (column + lead - gap) * depth
        row = 0
        for tile in range(tiles):
            height = low + (tile < taller)
            dot_tile(out + (row * stride + column), stride, x + row * depth, weight, height, depth, gap, ahead, pace)
            ahead = ahead + share
            row += height


@kernel
def stream_transposed(
    out: FloatPtr,
    stride: int,
    x: FloatPtr,
    rows: int,
    layer: LinearWeights,
    matrix: WeightPtr,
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
    gap = (end - start + STREAMS - 1) // STREAMS | 1  # odd, or the streams would often meet in the same cache sets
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
def pack(panel: FloatPtr, weight: WeightPtr, stride: int, columns: int, depth: int, packing: int) -> None:
    """Fill a `[depth / packing, PANEL_WIDTH]` panel from a `[columns, depth]` piece of a weight."""
    for column in range(0, columns, LANES):
        target = panel + column
        source = weight + column * stride
        whole = depth & -TRANSPOSE_DEPTH if column + LANES <= columns else 0
        for k in range(0, whole, TRANSPOSE_DEPTH):
            transpose(target + (k >> packing - 1) * PANEL_WIDTH, source + k, stride, packing)
        for k in range(whole, depth):
            store(target + k * PANEL_WIDTH, splat(0.0))
            for i in range(min(LANES, columns - column)):
                target[k * PANEL_WIDTH + i] = source[i * stride + k]


@kernel
def pack_transposed(panel: FloatPtr, weight: WeightPtr, stride: int, columns: int, depth: int, packing: int) -> None:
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
def packing_of(team: Team, layer: LinearWeights) -> int:
    """Return how many inputs a float of the packed rows holds."""
    return 2 if PAIRS and team.uses_pairs and layer.inputs % TRANSPOSE_DEPTH == 0 else 1


@kernel
def pack_row(target: FloatPtr, block_stride: int, x: FloatPtr, inputs: int, packing: int) -> None:
    for k in range(0, inputs, packing * PANEL_DEPTH):
        size = min(packing * PANEL_DEPTH, inputs - k)
        if PAIRS and packing == 2:
            copy_scaled(as_model_dtype(target), x + k, size, 1.0)
        else:
            copy_scaled(target, x + k, size, 1.0)
        target = target + block_stride


@kernel
def by_panels(
    team: Team,
    out: FloatPtr,
    stride: int,
    x: FloatPtr,
    packed: FloatPtr,
    block_stride: int,
    rows: int,
    layer: LinearWeights,
    matrix: WeightPtr,
    first: int,
    count: int,
    output: FloatPtr,
    coming: WeightPtr,
) -> None:
    """`count` is whole panels, or less than one. Panels go in the order of memory, and each prefetches a later one."""
    panel = own_scratch(team)
    inputs = layer.inputs
    outputs = layer.outputs
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    low = rows // tiles  # tiles of like height
    taller = rows % tiles
    columns = min(PANEL_WIDTH, count)
    whole = columns == PANEL_WIDTH and rows > team.few_rows and inputs % UNROLL == 0 and block_stride > 0
    packing = packing_of(team, layer) if whole else 1
    limit = TRANSPOSED_DEPTH if layer.transposed else packing * PANEL_DEPTH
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
            ahead = matrix + (first + column + PANEL_WIDTH) * inputs if column + PANEL_WIDTH < count else coming
            ahead = ahead + k * PANEL_WIDTH
        c = out + column
        if not whole:
            multiply(c, stride, x + k, inputs, panel, PANEL_WIDTH, rows, columns, depth, k > 0, ahead, step)
            continue
        place = k >> packing - 1
        a = packed + (place // PANEL_DEPTH * block_stride + place % PANEL_DEPTH)
        prefetched = (inputs - 1 - k) // limit  # a row of the output. The panels of a column take turns at those
        for tile in range(tiles):
            height = low + (tile < taller)
            while output and prefetched < min(rows, (tile + 1) * TILE_ROWS):
                for i in range(0, PANEL_WIDTH, MAX_LANES):
                    prefetch_to_write(output + (prefetched * outputs + first + column + i))
                prefetched += down
            gap = outputs if layer.transposed and tile < 2 else 2 * step
            panel_tile(c, stride, a, panel, height, depth >> packing - 1, k > 0, ahead, gap, packing)
            c = c + height * stride
            a = a + height * PANEL_DEPTH
            ahead = ahead + depth // 2 * gap


@kernel
def strip_stride(count: int) -> int:
    """Not a power of two, which would crowd a few cache sets."""
    return padded(count) + MAX_LANES


@kernel
def product(
    team: Team,
    out: FloatPtr,
    x: FloatPtr,
    packed: FloatPtr,
    block_stride: int,
    rows: int,
    layer: LinearWeights,
    matrix: WeightPtr,
    first: int,
    count: int,
    output: FloatPtr,
    coming: WeightPtr,
) -> None:
    """Write the layer's outputs `first:first + count`, without bias. Rows of `out` are `strip_stride` apart.

    `matrix` is the layer's weight, or an expert's. `block_stride` is that of `pack_row`, or zero if `x` is not packed.
    Meanwhile it prefetches the `coming` weights, and the places of these products in `output`, unless that is null.
    """
    stride = strip_stride(count)
    done = 0
    if rows <= team.few_rows:
        if layer.transposed:
            done = count & -LANES
            stream_transposed(out, stride, x, rows, layer, matrix, first, done, 0, layer.inputs, own_scratch(team))
        elif layer.inputs % LANES == 0:
            done = count & -DOT_COLUMNS
            stream(out, stride, x, rows, layer, matrix, first, done, coming)
    while done < count:
        part = (count - done) & -PANEL_WIDTH or count - done
        by_panels(
            team, out + done, stride, x, packed, block_stride, rows, layer, matrix, first + done, part, output, coming
        )
        done += part
