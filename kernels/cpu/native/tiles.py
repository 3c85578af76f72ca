# mypy: disable-error-code="empty-body"
"""Generates the innermost loops of every matrix product, so that a tile of sums stays in registers.

While it computes, a tile prefetches one address a step, from `ahead` on: that is how memory and arithmetic overlap.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from hf_paged.kernels.cpu.native.args import MAX_PANEL_DEPTH
from hf_paged.kernels.cpu.toolchain import emit
from hf_paged.kernels.cpu.toolchain.emit import I64
from hf_paged.kernels.cpu.toolchain.language import instruction, kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, WeightPtr
from hf_paged.kernels.cpu.toolchain.settings import LANES, PAIRS, REGISTERS, WEIGHT_BYTES, WEIGHT_DTYPE

SUMS = REGISTERS * 3 // 4  # the other registers hold operands
TILE_ROWS = 6
TILE_VECTORS = SUMS // TILE_ROWS
PANEL_WIDTH = TILE_VECTORS * LANES
PANEL_DEPTH = MAX_PANEL_DEPTH if PANEL_WIDTH <= 16 else 96  # at most 24 KiB, which stays in the L1 cache
UNROLL = 4  # steps in one iteration of a panel tile's loop
DOT_COLUMNS = 4
DOT_ROWS = SUMS // DOT_COLUMNS
CACHE_LINE = 64

Sums = dict[tuple[int, int], ir.Value]  # by row and column


def _cases(builder: ir.IRBuilder, selector: ir.Value, values: Iterable[int]) -> Iterator[int]:
    """Emit a switch: the body of the caller's loop emits each case."""
    end = builder.append_basic_block()
    switch = builder.switch(selector, end)
    for value in values:
        block = builder.append_basic_block()
        switch.add_case(I64(value), block)
        builder.position_at_end(block)
        yield value
        builder.branch(end)
    builder.position_at_end(end)


class _Matrix:
    def __init__(self, builder: ir.IRBuilder, address: ir.Value, stride: ir.Value, dtype: str = "float32") -> None:
        self.builder = builder
        self.stride = stride
        self.dtype = dtype
        self.start = emit.pointer(builder, address, dtype)

    def at(self, row: ir.Value, column: ir.Value) -> ir.Value:
        return self.builder.gep(self.builder.gep(self.start, [self.builder.mul(row, self.stride)]), [column])

    def vector(self, row: ir.Value, column: ir.Value) -> ir.Value:
        return emit.load(self.builder, self.at(row, column), self.dtype)


def _prefetch(builder: ir.IRBuilder, ahead: ir.Value, stride: ir.Value, step: ir.Value, size: int) -> None:
    start = builder.add(ahead, builder.mul(step, builder.mul(stride, I64(WEIGHT_BYTES))))
    for offset in range(0, size, CACHE_LINE):
        emit.prefetch(builder, builder.add(start, I64(offset)))


@contextmanager
def _sums(builder: ir.IRBuilder, c: _Matrix, rows: int, vectors: int, add: ir.Value) -> Iterator[Sums]:
    """Hold a tile of `c` in registers. It starts from zero unless `add` is set, and is stored at the end."""
    places = [(row, column) for row in range(rows) for column in range(0, vectors * LANES, LANES)]
    # Each operand is loaded at its first use, so this order keeps the fewest of them alive.
    places.sort(key=lambda place: place[::-1] if rows < vectors else place)
    sums = {place: cgutils.alloca_once_value(builder, emit.VECTOR(None)) for place in places}
    with builder.if_then(add):
        for (row, column), total in sums.items():
            builder.store(c.vector(I64(row), I64(column)), total)
    yield sums
    for (row, column), total in sums.items():
        emit.store(builder, c.at(I64(row), I64(column)), builder.load(total), "float32")


def _add_outer_product(
    builder: ir.IRBuilder, sums: Sums, a: _Matrix, b: _Matrix, k: ir.Value, multiply_add: Callable[..., ir.Value]
) -> None:
    """Add the outer product of column `k` of `a` and row `k` of `b`."""
    left = {}
    right = {}
    for (row, column), total in sums.items():
        if column not in right:
            right[column] = b.vector(k, I64(column))
        if row not in left:
            left[row] = emit.splat(builder, builder.load(a.at(I64(row), k)))
        builder.store(multiply_add(builder, left[row], right[column], builder.load(total)), total)


def _outer_tile(builder: ir.IRBuilder, *args: ir.Value, dtype: str) -> None:
    c = _Matrix(builder, *args[0:2])
    a = _Matrix(builder, *args[2:4])
    b = _Matrix(builder, args[4], args[5], dtype)
    num_rows, num_vectors, depth, add, ahead, ahead_stride = args[6:]
    for rows in _cases(builder, num_rows, range(1, TILE_ROWS + 1)):
        for vectors in _cases(builder, num_vectors, [n for n in (1, 2, 4) if n * rows <= SUMS]):
            with _sums(builder, c, rows, vectors, add) as sums, cgutils.for_range(builder, depth) as loop:
                _prefetch(builder, ahead, ahead_stride, loop.index, vectors * LANES * emit.BYTES[dtype])
                _add_outer_product(builder, sums, a, b, loop.index, emit.multiply_add)


@instruction(_outer_tile)
def outer_tile(
    c: FloatPtr,
    c_stride: int,
    a: FloatPtr,
    a_stride: int,
    b: FloatPtr | WeightPtr,
    b_stride: int,
    rows: int,
    vectors: int,
    depth: int,
    add: bool,
    ahead: WeightPtr,
    ahead_stride: int,
) -> None:
    """Compute `c = a @ b`, or `c += a @ b`, for up to `TILE_ROWS` rows of 1, 2 or 4 vectors."""


@kernel
def multiply(
    c: FloatPtr,
    c_stride: int,
    a: FloatPtr,
    a_stride: int,
    b: FloatPtr | WeightPtr,
    b_stride: int,
    rows: int,
    columns: int,
    depth: int,
    add: bool,
    ahead: WeightPtr,
    ahead_stride: int,
) -> None:
    """Compute `c = a @ b`, or `c += a @ b`. `columns` is rounded up to whole vectors."""
    column = 0
    while column < columns:
        vectors = 4 if 4 * rows <= SUMS else TILE_VECTORS
        while (vectors - 1) * LANES >= columns - column:
            vectors >>= 1
        row = 0
        coming = ahead + column
        while row < rows:
            left = rows - row
            # Two middling tiles beat a full one and a sliver, whose few sums would wait on each other.
            count = (left + 1) >> 1 if TILE_ROWS < left < TILE_ROWS + 4 else min(left, TILE_ROWS)
            target = c + (row * c_stride + column)
            source = a + row * a_stride
            outer_tile(
                target,
                c_stride,
                source,
                a_stride,
                b + column,
                b_stride,
                count,
                vectors,
                depth,
                add,
                coming,
                ahead_stride,
            )
            row = row + count
            coming = coming + depth * ahead_stride
        column += vectors * LANES


def _panel_tile(builder: ir.IRBuilder, *args: ir.Value) -> None:
    c = _Matrix(builder, *args[0:2])
    a = _Matrix(builder, args[2], I64(PANEL_DEPTH))
    b = _Matrix(builder, args[3], I64(PANEL_WIDTH))
    num_rows, depth, add, ahead, ahead_stride, packing = args[4:]
    for numbers in _cases(builder, packing, (1, 2) if PAIRS else (1,)):
        runs = UNROLL * numbers // 2
        operation = emit.multiply_add if numbers == 1 else emit.multiply_add_pairs
        # Many tiles have so little to prefetch each that the runs of an iteration lie in one line.
        is_sparse = builder.icmp_signed("<=", ahead_stride, I64(CACHE_LINE // (runs * WEIGHT_BYTES)))
        for sparse in _cases(builder, builder.zext(is_sparse, I64), (0, 1)):
            size = 1 if sparse else PANEL_WIDTH * WEIGHT_BYTES
            for rows in _cases(builder, num_rows, range(TILE_ROWS - 2, TILE_ROWS + 1)):
                iterations = builder.udiv(depth, I64(UNROLL))
                with _sums(builder, c, rows, TILE_VECTORS, add) as sums, cgutils.for_range(builder, iterations) as loop:
                    first = builder.mul(loop.index, I64(UNROLL))
                    for run in range(1 if sparse else runs):
                        place = builder.add(builder.mul(loop.index, I64(runs)), I64(run))
                        _prefetch(builder, ahead, ahead_stride, place, size)
                    for offset in range(UNROLL):
                        _add_outer_product(builder, sums, a, b, builder.add(first, I64(offset)), operation)


@instruction(_panel_tile)
def panel_tile(
    c: FloatPtr,
    c_stride: int,
    a: FloatPtr,
    panel: FloatPtr,
    rows: int,
    depth: int,
    add: bool,
    ahead: WeightPtr,
    ahead_stride: int,
    packing: int,
) -> None:
    """Multiply as `outer_tile` does, for 4 to 6 packed rows, a whole panel's width and a multiple of `UNROLL` steps.

    With a `packing` of 2, each float of `a` and of the panel is a pair of bfloat16. For every two inputs it prefetches
    a run of `PANEL_WIDTH` elements, so two tiles are enough for a whole panel.
    """


def _pair_sums(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Add neighbouring lanes. They stay within their group of four, where shuffles are cheap."""
    even = [group + lane for group in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]
    odd = [lane + 1 for lane in even]
    return builder.fadd(emit.shuffle(builder, first, second, even), emit.shuffle(builder, first, second, odd))


def _dot_tile(builder: ir.IRBuilder, *args: ir.Value) -> None:
    c_address, c_stride, a_address, b_address, num_rows, depth, gap, ahead, pace = args
    c = _Matrix(builder, c_address, c_stride)
    a = _Matrix(builder, a_address, depth)
    b = _Matrix(builder, b_address, builder.mul(gap, depth), WEIGHT_DTYPE)
    coming = _Matrix(builder, ahead, b.stride, WEIGHT_DTYPE)
    for rows in _cases(builder, num_rows, range(1, DOT_ROWS + 1)):
        sums = [
            [cgutils.alloca_once_value(builder, emit.VECTOR(None)) for _ in range(DOT_COLUMNS)] for _ in range(rows)
        ]
        with cgutils.for_range(builder, builder.udiv(depth, I64(LANES))) as loop:
            place = builder.mul(loop.index, I64(LANES))
            for column in range(DOT_COLUMNS):  # asking again for a line measures faster than taking turns
                line = coming.at(I64(column), builder.mul(loop.index, pace))
                emit.prefetch(builder, builder.ptrtoint(line, I64), level=1)
            left = [a.vector(I64(row), place) for row in range(rows)]
            for column in range(DOT_COLUMNS):
                right = b.vector(I64(column), place)
                for row in range(rows):
                    total = sums[row][column]
                    builder.store(emit.multiply_add(builder, left[row], right, builder.load(total)), total)
        for row in range(rows):
            totals = [builder.load(total) for total in sums[row]]
            four = _pair_sums(builder, _pair_sums(builder, *totals[:2]), _pair_sums(builder, *totals[2:]))
            while (half := four.type.count // 2) >= DOT_COLUMNS:
                four = builder.fadd(*(emit.shuffle(builder, four, four, range(i, i + half)) for i in (0, half)))
            for column in range(DOT_COLUMNS):
                builder.store(builder.extract_element(four, I64(column)), c.at(I64(row), builder.mul(gap, I64(column))))


@instruction(_dot_tile)
def dot_tile(
    c: FloatPtr, c_stride: int, a: FloatPtr, b: WeightPtr, rows: int, depth: int, gap: int, ahead: WeightPtr, pace: int
) -> None:
    """Compute `c[:, ::gap] = a @ b[::gap].T`, for up to `DOT_ROWS` rows of `a` and `DOT_COLUMNS` of `b`.

    Each row is `depth` long. Rows that lie as those of `b` do are prefetched from `ahead` on, `pace` elements for each
    vector read.
    """


# A weight is transposed as 32-bit words, which are parted afterwards. That takes the fewest shuffles.
QUAD = ir.VectorType(emit.I32, 4)
PER_WORD = 4 // WEIGHT_BYTES
TRANSPOSE_DEPTH = 4 * PER_WORD


def _joined(builder: ir.IRBuilder, quads: list[ir.Value]) -> ir.Value:
    if len(quads) == 1:
        return quads[0]
    half = len(quads) // 2
    return emit.shuffle(builder, _joined(builder, quads[:half]), _joined(builder, quads[half:]), range(8 * half))


def _transposed_words(builder: ir.IRBuilder, source: _Matrix) -> list[ir.Value]:
    """The loads put each row into its group of four lanes, so only the cheap shuffles within those groups are left."""
    places = (builder.bitcast(source.at(I64(row), I64(0)), QUAD.as_pointer()) for row in range(LANES))
    quads = [builder.load(place, align=WEIGHT_BYTES) for place in places]
    a, b, c, d = (_joined(builder, quads[first::4]) for first in range(4))

    def mix(first: ir.Value, second: ir.Value, *lanes: int) -> ir.Value:
        return emit.shuffle(builder, first, second, [group + lane for group in range(0, LANES, 4) for lane in lanes])

    halves = [[mix(*rows, i, LANES + i, i + 1, LANES + i + 1) for rows in ((a, b), (c, d))] for i in (0, 2)]
    return [mix(*half, i, i + 1, LANES + i, LANES + i + 1) for half in halves for i in (0, 2)]


def _parted(builder: ir.IRBuilder, words: ir.Value) -> list[ir.Value]:
    if WEIGHT_DTYPE == "float32":
        return [builder.bitcast(words, emit.VECTOR)]
    kind = ir.VectorType(emit.STORED[WEIGHT_DTYPE], LANES)
    parts = (builder.lshr(words, emit.constant(words, bits)) for bits in range(0, 32, 8 * WEIGHT_BYTES))
    return [emit.widen(builder, builder.trunc(part, kind), WEIGHT_DTYPE) for part in parts]


def _transpose(builder: ir.IRBuilder, *args: ir.Value) -> None:
    target = _Matrix(builder, args[0], I64(PANEL_WIDTH))
    source, stride, packing = args[1:]
    words = _transposed_words(builder, _Matrix(builder, source, stride, WEIGHT_DTYPE))
    for numbers in _cases(builder, packing, (1, 2) if PAIRS else (1,)):
        lines = [line for each in words for line in _parted(builder, each)]
        if numbers == 2:  # any int8 is a bfloat16 too
            lines = [emit.pair(builder, *pair) for pair in zip(lines[::2], lines[1::2], strict=True)]
        for row, line in enumerate(lines):
            emit.store(builder, target.at(I64(row), I64(0)), line, "float32")


@instruction(_transpose)
def transpose(panel: FloatPtr, source: WeightPtr, stride: int, packing: int) -> None:
    """Transpose `LANES` rows of `TRANSPOSE_DEPTH` elements. With a `packing` of 2, each pair becomes one float."""
