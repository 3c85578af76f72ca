# mypy: disable-error-code="empty-body"
"""Multiplies rows by a weight of 4-bit codes that bitsandbytes has rearranged, on a CPU with AVX512-BF16.

A *line* is 32 bytes: two inputs of a tile of 32 outputs. Few rows meet its numbers at once, and more meet a panel of
them. Both ways add the same products in the same order.
"""

from collections.abc import Iterator

from llvmlite import ir
from numba.core import cgutils

from hf_paged.kernels.cpu.native.args import CODE_GROUP, CODE_TILE, LinearWeights, Team
from hf_paged.kernels.cpu.native.products import packed_stride, strip_stride
from hf_paged.kernels.cpu.native.team import own_scratch
from hf_paged.kernels.cpu.native.tiles import SUMS, Matrix, accumulate, cases, multiply, outer_sums
from hf_paged.kernels.cpu.toolchain import emit
from hf_paged.kernels.cpu.toolchain.emit import I8, I16, I32, I64
from hf_paged.kernels.cpu.toolchain.language import instruction, kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, WeightPtr
from hf_paged.kernels.cpu.toolchain.settings import LANES, PAIRS, PER_WORD

HALF = CODE_TILE // 2
GROUP_LINES = CODE_GROUP // 2
LINE_WORDS = 2 // PER_WORD  # of each output
VECTORS = CODE_TILE // LANES
DIRECT_ROWS = max(1, SUMS // VECTORS // 2)  # the other registers hold the table and the scales
PANEL_WIDTH, PANEL_GROUPS = 2 * CODE_TILE, 2 * PER_WORD  # which stays in the L1 cache
AHEAD = 4096  # bytes


def _words(builder: ir.IRBuilder, *args: ir.Value) -> Iterator[tuple[ir.Value, int, ir.Value]]:
    """Emit the loops over a tile's lines. Yield each vector of words, after the word's number and its first column."""
    tile, scale_address, first_scale, scale_stride, code, groups = args
    table = emit.load_table(builder, code)
    all_scales = Matrix(builder, builder.add(scale_address, builder.mul(first_scale, I64(2))), scale_stride, "bfloat16")

    def numbers(line: ir.Value, offset: int, kind: ir.Type, shift: int, scales: ir.Value) -> ir.Value:
        source = builder.inttoptr(builder.add(line, I64(offset)), ir.VectorType(kind, LANES).as_pointer())
        bits = builder.zext(builder.load(source, align=1), ir.VectorType(I32, LANES))
        return builder.fmul(emit.look_up(builder, table, builder.lshr(bits, emit.constant(bits, shift))), scales)

    with cgutils.for_range(builder, groups) as group:
        scales = {column: [all_scales.vector(group.index, I64(column))] for column in range(0, CODE_TILE, LANES)}
        if PAIRS:  # the bytes of a line are in the order of its words' halves, so each scale is needed twice
            twice = [[(start + lane) // 2 for lane in range(LANES)] for start in (0, LANES)]
            scales = {
                column: [emit.shuffle(builder, x, x, lanes) for lanes in twice] for column, (x,) in scales.items()
            }
        with cgutils.for_range(builder, I64(GROUP_LINES)) as loop:
            number = builder.add(builder.mul(group.index, I64(GROUP_LINES)), loop.index)
            line = builder.add(tile, builder.mul(number, I64(CODE_TILE)))
            emit.prefetch(builder, builder.add(line, I64(AHEAD)))
            for word in range(LINE_WORDS):
                for column, own in scales.items():
                    offset, shift = 2 * (column % HALF), 4 * (column // HALF)
                    if PAIRS:
                        halves = (numbers(line, offset + i * LANES, I8, shift, own[i]) for i in range(2))
                        words = emit.narrow_pairs(builder, *halves)
                    else:
                        words = numbers(line, offset, I16, shift + 8 * word, own[0])
                    yield builder.add(builder.mul(number, I64(LINE_WORDS)), I64(word)), column, words


def _tiled_product(builder: ir.IRBuilder, *args: ir.Value) -> None:
    c, a = Matrix(builder, *args[0:2]), Matrix(builder, *args[2:4])
    for rows in cases(builder, args[4], range(1, DIRECT_ROWS + 1)):
        with outer_sums(builder, c, rows, VECTORS, cgutils.false_bit) as sums:
            for word, column, words in _words(builder, *args[5:]):
                for row in range(rows):
                    accumulate(
                        builder, sums[row, column], emit.splat(builder, builder.load(a.at(I64(row), word))), words
                    )


@instruction(_tiled_product)
def tiled_product(
    c: FloatPtr,
    c_stride: int,
    a: FloatPtr,
    a_stride: int,
    rows: int,
    tile: WeightPtr,
    scales: FloatPtr,
    first_scale: int,
    scale_stride: int,
    code: FloatPtr,
    groups: int,
) -> None:
    """Compute `c = a @ tile` for up to `DIRECT_ROWS` rows."""


def _decode(builder: ir.IRBuilder, *args: ir.Value) -> None:
    panel = Matrix(builder, args[0], I64(PANEL_WIDTH))
    for word, column, words in _words(builder, *args[1:]):
        emit.store(builder, panel.at(word, I64(column)), words, "float32")


@instruction(_decode)
def decode(
    panel: FloatPtr, tile: WeightPtr, scales: FloatPtr, first_scale: int, scale_stride: int, code: FloatPtr, groups: int
) -> None:
    """Write the words of a tile into its columns of a panel."""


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
    """As `products.product`. The outputs are whole tiles, and the inputs are whole groups."""
    stride, x_stride, panel = strip_stride(count), packed_stride(layer.inputs), own_scratch(team)
    outputs, all_groups, row_bytes = layer.outputs, layer.inputs // CODE_GROUP, layer.inputs // 2
    if rows <= DIRECT_ROWS:
        for i in range(0, count, CODE_TILE):
            tile = matrix + (first + i) * row_bytes
            tiled_product(
                out + i, stride, x, x_stride, rows, tile, layer.scales, first + i, outputs, layer.code, all_groups
            )
        return
    for column in range(0, count, PANEL_WIDTH):
        width = min(PANEL_WIDTH, count - column)
        for group in range(0, all_groups, PANEL_GROUPS):
            groups = min(PANEL_GROUPS, all_groups - group)
            for i in range(0, width, CODE_TILE):
                output = first + column + i
                tile = matrix + (output * row_bytes + group * GROUP_LINES * CODE_TILE)
                decode(panel + i, tile, layer.scales, group * outputs + output, outputs, layer.code, groups)
            a, depth = x + group * CODE_GROUP // PER_WORD, groups * CODE_GROUP // PER_WORD
            multiply(out + column, stride, a, x_stride, panel, PANEL_WIDTH, rows, width, depth, group > 0, coming, 0)
