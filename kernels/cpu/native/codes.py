# mypy: disable-error-code="empty-body"
"""Multiplies rows by a weight of 4-bit codes that lie row by row, as bitsandbytes loads them.

A code is looked up in registers that hold its 16 numbers. Few rows meet those at once, and more meet a panel
of them. Both ways add the same products in the same order.
"""

from collections.abc import Iterator

from llvmlite import ir
from numba.core import cgutils

from hf_paged.kernels.cpu.native.args import (
    CODE_GROUP,
    FEW_ROWS,
    PANEL_WORDS,
    SCALE_FLOATS,
    SCALE_GROUP,
    LinearWeights,
    Team,
)
from hf_paged.kernels.cpu.native.products import MAX_STEPS, STREAMED_OUTPUTS, packed_stride, strip_stride
from hf_paged.kernels.cpu.native.rows import WORD_VECTOR
from hf_paged.kernels.cpu.native.team import own_scratch
from hf_paged.kernels.cpu.native.tiles import (
    DOT_COLUMNS,
    DOT_ROWS,
    Matrix,
    accumulate,
    cases,
    dot_sums,
    multiply_transposed,
    prefetch_step,
)
from hf_paged.kernels.cpu.toolchain import emit
from hf_paged.kernels.cpu.toolchain.emit import I32, I64
from hf_paged.kernels.cpu.toolchain.language import instruction, kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, WeightPtr
from hf_paged.kernels.cpu.toolchain.settings import LANES, PAIRS
from hf_paged.kernels.cpu.toolchain.vectors import (
    CODE_ORDER,
    address_of,
    byte_at,
    load_some,
    multiply_add,
    splat,
    store_some,
)

GROUP_BYTES = CODE_GROUP // 2
GROUP_STEPS = CODE_GROUP // WORD_VECTOR
MAX_GROUPS = MAX_STEPS // GROUP_STEPS
DIRECT_ROWS = DOT_ROWS * 2 // 3  # the other registers hold the table
INDICES = ir.VectorType(I32, LANES)
SHIFTS = INDICES([4 * (place % 8 ^ 1) for place in CODE_ORDER])  # the first code of a byte is in its high bits
# AVX2 holds only half of the table in a vector of floats, but all of it in four vectors of bytes.
BY_BYTES = LANES == 8
RUN = 4 if BY_BYTES else 1  # the vectors that one lookup gives


def _words_by_bytes(
    builder: ir.IRBuilder, planes: list[ir.Value], address: ir.Value, scale: ir.Value
) -> Iterator[ir.Value]:
    """Yield the vectors of words that the codes of one group stand for."""
    for offset in range(0, GROUP_BYTES, 16):
        source = builder.inttoptr(builder.add(address, I64(offset)), ir.VectorType(I32, 4).as_pointer())
        bits = builder.load(source, align=1)
        bits = builder.lshr(emit.shuffle(builder, bits, bits, [0, 1, 2, 3] * 2), INDICES([4] * 4 + [0] * 4))
        for numbers in emit.look_up_bytes(builder, planes, builder.and_(bits, emit.constant(bits, 0x0F0F0F0F))):
            yield builder.fmul(numbers, emit.splat(builder, scale))


def _words_by_lanes(
    builder: ir.IRBuilder, table: list[ir.Value], address: ir.Value, scale: ir.Value
) -> Iterator[ir.Value]:
    """Yield the same words, from a table of floats that is scaled first."""
    scaled = [builder.fmul(part, emit.splat(builder, scale)) for part in table]

    def vector(index: int) -> ir.Value:
        source = builder.add(address, I64(index * LANES // 2))
        bits = builder.load(builder.inttoptr(source, ir.IntType(4 * LANES).as_pointer()), align=1)
        bits = builder.zext(bits, I32) if LANES < 8 else bits
        single = builder.insert_element(ir.VectorType(bits.type, 1)(ir.Undefined), bits, I32(0))
        copies = emit.shuffle(builder, single, single, [0] * (32 * LANES // bits.type.width))
        return emit.look_up(builder, scaled, builder.lshr(builder.bitcast(copies, INDICES), SHIFTS))

    for step in range(GROUP_STEPS):
        yield emit.narrow_pairs(builder, vector(2 * step), vector(2 * step + 1)) if PAIRS else vector(step)


_load_table, _group_words = (emit.load_byte_planes, _words_by_bytes) if BY_BYTES else (emit.load_table, _words_by_lanes)


def _code_tile(builder: ir.IRBuilder, *args: ir.Value) -> None:
    c, a, scales = (Matrix(builder, *args[i : i + 2]) for i in (0, 2, 4))
    b, b_stride, code, num_rows, groups, add, ahead = args[6:]
    table = _load_table(builder, code)
    for rows in cases(builder, num_rows, range(1, DIRECT_ROWS + 1)):
        with dot_sums(builder, c, rows, add) as sums, cgutils.for_range(builder, groups) as loop:
            prefetch_step(builder, ahead, loop.index, I64(DOT_COLUMNS * GROUP_BYTES), DOT_COLUMNS * GROUP_BYTES)
            start, first = (
                builder.add(b, builder.mul(loop.index, I64(GROUP_BYTES))),
                builder.mul(loop.index, I64(GROUP_STEPS)),
            )
            columns = [
                _group_words(
                    builder, table, builder.add(start, builder.mul(i, b_stride)), builder.load(scales.at(i, loop.index))
                )
                for i in map(I64, range(DOT_COLUMNS))
            ]
            for run in range(0, GROUP_STEPS, RUN):
                for column, words in enumerate(columns):
                    for step, right in zip(range(run, run + RUN), words, strict=False):
                        for row in range(rows):
                            left = a.words_along(I64(row), builder.add(first, I64(step)))
                            accumulate(builder, sums[row, column], left, right)
                    if BY_BYTES:  # or the compiler looks up all the columns first, and runs out of registers
                        for row in range(rows):
                            emit.settle(builder, sums[row, column])


@instruction(_code_tile)
def code_tile(
    c: FloatPtr,
    c_stride: int,
    a: FloatPtr,
    a_stride: int,
    scales: FloatPtr,
    scale_stride: int,
    b: WeightPtr,
    b_stride: int,
    code: FloatPtr,
    rows: int,
    groups: int,
    add: bool,
    ahead: int,
) -> None:
    """As `dot_tile`, for up to `DIRECT_ROWS` rows and so many groups of codes."""


def _decode(builder: ir.IRBuilder, *args: ir.Value) -> None:
    target, scales = (
        Matrix(builder, address, I64(stride)) for address, stride in zip(args, (GROUP_STEPS * LANES, 1), strict=False)
    )
    codes, code, groups = args[2:]
    table = _load_table(builder, code)
    with cgutils.for_range(builder, groups) as loop:
        start = builder.add(codes, builder.mul(loop.index, I64(GROUP_BYTES)))
        for step, words in enumerate(_group_words(builder, table, start, builder.load(scales.at(loop.index, I64(0))))):
            emit.store(builder, target.at(loop.index, I64(step * LANES)), words, "float32")


@instruction(_decode)
def decode(target: FloatPtr, scales: FloatPtr, codes: WeightPtr, code: FloatPtr, groups: int) -> None:
    """Write the words of a row."""


@kernel
def unnest(target: FloatPtr, layer: LinearWeights, first: int, count: int) -> None:
    """Write the scales of the groups from `first` on. `count` is a multiple of four."""
    places, code, offset = layer.scale_places + first, layer.scale_code, splat(layer.scale_offset[0])
    for i in range(0, count, 4):
        target[i], target[i + 1] = code[byte_at(places + i)], code[byte_at(places + (i + 1))]
        target[i + 2], target[i + 3] = code[byte_at(places + (i + 2))], code[byte_at(places + (i + 3))]
    start = 0
    while start < count:
        end = min(count, start + SCALE_GROUP - (first + start) % SCALE_GROUP)
        scale = splat(layer.scales[(first + start) // SCALE_GROUP])
        for i in range(start, end, LANES):
            store_some(target + i, multiply_add(load_some(target + i, end - i), scale, offset), end - i)
        start = end


@kernel
def dot_product(
    out: FloatPtr,
    stride: int,
    x: FloatPtr,
    rows: int,
    layer: LinearWeights,
    first: int,
    count: int,
    panel: FloatPtr,
    ahead: int,
) -> None:
    """Multiply by the rows `first:first + count` of the weight, and prefetch as many from `ahead` on."""
    x_stride, row_bytes = packed_stride(layer.inputs), layer.inputs // 2
    all_groups = layer.inputs // CODE_GROUP
    parts = (all_groups + MAX_GROUPS - 1) // MAX_GROUPS
    all_scales, group = layer.scales + first * all_groups, 0
    if layer.scale_code:
        all_scales = panel + PANEL_WORDS
        unnest(all_scales, layer, first * all_groups, count * all_groups)
    for part in range(parts):
        groups = (all_groups + part) // parts
        a = x + group * GROUP_STEPS * LANES
        b = layer.weight + (first * row_bytes + group * GROUP_BYTES)
        scales = all_scales + group
        if rows <= DIRECT_ROWS:
            for i in range(0, count, DOT_COLUMNS):
                own, coming = scales + i * all_groups, ahead + i * groups * GROUP_BYTES
                code_tile(
                    out + i,
                    stride,
                    a,
                    x_stride,
                    own,
                    all_groups,
                    b + i * row_bytes,
                    row_bytes,
                    layer.code,
                    rows,
                    groups,
                    part > 0,
                    coming,
                )
        else:
            width = packed_stride(groups * CODE_GROUP)
            for i in range(count):
                decode(panel + i * width, scales + i * all_groups, b + i * row_bytes, layer.code, groups)
            multiply_transposed(
                out, stride, a, x_stride, panel, width, rows, count, groups * GROUP_STEPS, part > 0, ahead
            )
        group += groups
        ahead += count * groups * GROUP_BYTES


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
    """As `products.product`. The outputs are a multiple of `DOT_COLUMNS`, and the inputs are whole groups."""
    limit = STREAMED_OUTPUTS if rows <= FEW_ROWS else count
    limit = min(limit, SCALE_FLOATS * CODE_GROUP // layer.inputs & -DOT_COLUMNS)
    for column in range(0, count, limit):
        following = matrix + (first + column + limit) * (layer.inputs // 2)
        ahead = address_of(following if column + limit < count else coming)
        size = min(limit, count - column)
        dot_product(out + column, strip_stride(count), x, rows, layer, first + column, size, own_scratch(team), ahead)
