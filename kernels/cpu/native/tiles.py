# mypy: disable-error-code="empty-body"
"""Generates the innermost loops of every matrix product, so that a tile of sums stays in registers.

A tile multiplies *words*: a word is one float32, or two bfloat16 where the CPU multiplies those in pairs. Floats
that a tile is given are words already, and a weight is turned into words as it is read.

The order of a sum is the same in a tile of any height, so a row's result does not depend on the other rows.

While it computes, a tile prefetches from `ahead` on: that is how memory and arithmetic overlap.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from hf_paged.kernels.cpu.toolchain import emit
from hf_paged.kernels.cpu.toolchain.emit import I64
from hf_paged.kernels.cpu.toolchain.language import instruction, kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, WeightPtr
from hf_paged.kernels.cpu.toolchain.settings import LANES, PAIRS, PER_BYTE, PER_WORD, REGISTERS, WEIGHT_BYTES

SUMS = REGISTERS * 3 // 4  # the other registers hold operands
TILE_ROWS = 6
TILE_VECTORS = SUMS // TILE_ROWS
TILE_WIDTH = TILE_VECTORS * LANES
DOT_COLUMNS = 4
DOT_ROWS = SUMS // DOT_COLUMNS
CACHE_LINE = 64
DOT_STEP_BYTES = DOT_COLUMNS * LANES * PER_WORD * WEIGHT_BYTES // PER_BYTE  # of a weight, in one step of a dot tile
IS_WORDS = WEIGHT_BYTES * PER_WORD == 4  # whether a weight is, as it lies

Sums = dict[tuple[int, int], ir.Value]  # by row and column


def accumulate(builder: ir.IRBuilder, total: ir.Value, left: ir.Value, right: ir.Value) -> None:
    multiply_add = emit.multiply_add_pairs if PAIRS else emit.multiply_add
    builder.store(multiply_add(builder, left, right, builder.load(total)), total)


def cases(builder: ir.IRBuilder, selector: ir.Value, values: Iterable[int]) -> Iterator[int]:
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


class Matrix:
    def __init__(self, builder: ir.IRBuilder, address: ir.Value, stride: ir.Value, dtype: str = "float32") -> None:
        self.builder = builder
        self.stride = stride
        self.dtype = dtype
        self.start = emit.pointer(builder, address, dtype)
        self.makes_pairs = PAIRS and dtype != "float32"

    def at(self, row: ir.Value, column: ir.Value) -> ir.Value:
        return self.builder.gep(self.builder.gep(self.start, [self.builder.mul(row, self.stride)]), [column])

    def vector(self, row: ir.Value, column: ir.Value) -> ir.Value:
        return emit.load(self.builder, self.at(row, column), self.dtype)

    def words_down(self, step: ir.Value, column: ir.Value) -> ir.Value:
        """The words of neighbouring columns. A pair is from two rows."""
        builder = self.builder
        if not self.makes_pairs:
            return self.vector(step, column)
        row = builder.mul(step, I64(2))
        return emit.pair(builder, self.vector(row, column), self.vector(builder.add(row, I64(1)), column))

    def words_along(self, row: ir.Value, step: ir.Value) -> ir.Value:
        """The consecutive words of a row."""
        builder = self.builder
        column = builder.mul(step, I64(2 * LANES if self.makes_pairs else LANES))
        if not self.makes_pairs:
            return self.vector(row, column)
        if self.dtype == "bfloat16":
            return builder.load(builder.bitcast(self.at(row, column), emit.VECTOR.as_pointer()), align=2)
        return emit.narrow_pairs(builder, self.vector(row, column), self.vector(row, builder.add(column, I64(LANES))))


def prefetch_step(builder: ir.IRBuilder, ahead: ir.Value, step: ir.Value, step_bytes: ir.Value, size: int) -> None:
    start = builder.add(ahead, builder.mul(step, step_bytes))
    for offset in range(0, size, CACHE_LINE):
        emit.prefetch(builder, builder.add(start, I64(offset)))


@contextmanager
def outer_sums(builder: ir.IRBuilder, c: Matrix, rows: int, vectors: int, add: ir.Value) -> Iterator[Sums]:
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


def _add_outer_product(builder: ir.IRBuilder, sums: Sums, a: Matrix, b: Matrix, step: ir.Value) -> None:
    left = {}
    right = {}
    for (row, column), total in sums.items():
        if column not in right:
            right[column] = b.words_down(step, I64(column))
        if row not in left:
            left[row] = emit.splat(builder, builder.load(a.at(I64(row), step)))
        accumulate(builder, total, left[row], right[column])


def _outer_tile(builder: ir.IRBuilder, *args: ir.Value, dtype: str) -> None:
    c = Matrix(builder, *args[0:2])
    a = Matrix(builder, *args[2:4])
    b = Matrix(builder, args[4], args[5], dtype)
    num_rows, num_vectors, depth, add, ahead, ahead_stride = args[6:]
    row_bytes, per_step = builder.mul(ahead_stride, I64(WEIGHT_BYTES)), 2 if b.makes_pairs else 1
    for rows in cases(builder, num_rows, range(1, TILE_ROWS + 1)):
        for vectors in cases(builder, num_vectors, [n for n in (1, 2, 4) if n * rows <= SUMS]):
            with outer_sums(builder, c, rows, vectors, add) as sums, cgutils.for_range(builder, depth) as loop:
                with builder.if_then(builder.icmp_unsigned("!=", ahead_stride, I64(0))):
                    for offset in range(per_step):
                        row = builder.add(builder.mul(loop.index, I64(per_step)), I64(offset))
                        prefetch_step(builder, ahead, row, row_bytes, vectors * LANES * WEIGHT_BYTES)
                _add_outer_product(builder, sums, a, b, loop.index)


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
    """Compute `c = a @ b`, or `c += a @ b`, for up to `TILE_ROWS` rows of 1, 2 or 4 vectors.

    For each row of `b` that it reads, it prefetches as many columns of one row of `ahead`, unless that has no stride.
    """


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
    """Compute `c = a @ b`, or `c += a @ b`, adding one word after another. `columns` is rounded up to whole vectors."""
    column = 0
    while column < columns:
        vectors = 4 if 4 * rows <= SUMS else TILE_VECTORS
        while (vectors - 1) * LANES >= columns - column:
            vectors >>= 1
        row = 0
        tile = 0
        while row < rows:
            left = rows - row
            # Two middling tiles beat a full one and a sliver, whose few sums would wait on each other.
            count = (left + 1) >> 1 if TILE_ROWS < left < TILE_ROWS + 4 else min(left, TILE_ROWS)
            target = c + (row * c_stride + column)
            coming = ahead + (tile * depth * ahead_stride + column)
            stride = ahead_stride if tile < PER_WORD else 0
            source = a + row * a_stride
            outer_tile(
                target, c_stride, source, a_stride, b + column, b_stride, count, vectors, depth, add, coming, stride
            )
            row += count
            tile += 1
        column += vectors * LANES


def _pair_sums(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Add neighbouring lanes. They stay within their group of four, where shuffles are cheap."""
    even = [group + lane for group in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]
    odd = [lane + 1 for lane in even]
    return builder.fadd(emit.shuffle(builder, first, second, even), emit.shuffle(builder, first, second, odd))


def _lane_sums(builder: ir.IRBuilder, totals: list[ir.Value]) -> ir.Value:
    """Add up the lanes of each of four vectors, all by the same tree."""
    four = _pair_sums(builder, _pair_sums(builder, *totals[:2]), _pair_sums(builder, *totals[2:]))
    while (half := four.type.count // 2) >= DOT_COLUMNS:
        four = builder.fadd(*(emit.shuffle(builder, four, four, range(i, i + half)) for i in (0, half)))
    return four


@contextmanager
def dot_sums(builder: ir.IRBuilder, c: Matrix, rows: int, add: ir.Value) -> Iterator[Sums]:
    """Hold a vector in registers for each number of a tile of `c`. Its lanes are added up at the end."""
    places = [(row, column) for row in range(rows) for column in range(DOT_COLUMNS)]
    sums = {place: cgutils.alloca_once_value(builder, emit.VECTOR(None)) for place in places}
    yield sums
    for row in range(rows):
        four = _lane_sums(builder, [builder.load(sums[row, column]) for column in range(DOT_COLUMNS)])
        target = builder.bitcast(c.at(I64(row), I64(0)), four.type.as_pointer())
        builder.store(builder.select(add, builder.fadd(builder.load(target, align=4), four), four), target, align=4)


def _dot_tile(builder: ir.IRBuilder, *args: ir.Value, dtype: str) -> None:
    c = Matrix(builder, *args[0:2])
    a = Matrix(builder, *args[2:4])
    b = Matrix(builder, args[4], args[5], dtype)
    num_rows, steps, add, ahead, pace = args[6:]
    for rows in cases(builder, num_rows, range(1, DOT_ROWS + 1)):
        with dot_sums(builder, c, rows, add) as sums, cgutils.for_range(builder, steps) as loop:
            prefetch_step(builder, ahead, loop.index, pace, 1)
            for offset in range(CACHE_LINE, DOT_STEP_BYTES, CACHE_LINE):
                with builder.if_then(builder.icmp_signed(">", pace, I64(offset))):
                    prefetch_step(builder, builder.add(ahead, I64(offset)), loop.index, pace, 1)
            left = [a.words_along(I64(row), loop.index) for row in range(rows)]
            for column in range(DOT_COLUMNS):
                right = b.words_along(I64(column), loop.index)
                for row in range(rows):
                    accumulate(builder, sums[row, column], left[row], right)


@instruction(_dot_tile)
def dot_tile(
    c: FloatPtr,
    c_stride: int,
    a: FloatPtr,
    a_stride: int,
    b: FloatPtr | WeightPtr,
    b_stride: int,
    rows: int,
    steps: int,
    add: bool,
    ahead: int,
    pace: int,
) -> None:
    """Compute `c = a @ b.T`, or `c += a @ b.T`, for up to `DOT_ROWS` rows of `a` and `DOT_COLUMNS` rows of `b`.

    Each step takes one vector of words from each row, and prefetches `pace` bytes from the address `ahead` on.
    """


@kernel
def multiply_transposed(
    c: FloatPtr,
    c_stride: int,
    a: FloatPtr,
    a_stride: int,
    b: FloatPtr | WeightPtr,
    b_stride: int,
    rows: int,
    columns: int,
    steps: int,
    add: bool,
    ahead: int,
) -> None:
    """Compute `c = a @ b.T`, or `c += a @ b.T`. A tile's rows of `a` stay in the L1 cache while all of `b` passes.

    `columns` is rounded up to whole tiles. Meanwhile it prefetches as much of a weight as `b` is, at an even pace.
    """
    tiles = (rows + DOT_ROWS - 1) // DOT_ROWS
    low = rows // tiles  # tiles of like height
    taller = rows - low * tiles
    pace = (DOT_STEP_BYTES + tiles - 1) // tiles
    for tile in range(tiles):
        height = low + (tile < taller)
        for column in range(0, columns, DOT_COLUMNS):
            dot_tile(
                c + column, c_stride, a, a_stride, b + column * b_stride, b_stride, height, steps, add, ahead, pace
            )
            ahead += steps * pace
        c = c + height * c_stride
        a = a + height * a_stride
