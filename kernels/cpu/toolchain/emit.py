"""Emits LLVM instructions for vectors: loads that widen to float32, stores that round, and arithmetic.

Addresses are 64-bit integers. Nothing here may assume that a value is finite: NaN must reach the output.
"""

import math
from collections.abc import Sequence

from llvmlite import binding as llvm
from llvmlite import ir
from numba.core import cgutils

from hf_paged.kernels.cpu.toolchain.settings import LANES

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
VECTOR = ir.VectorType(F32, LANES)
STORED = {"float32": F32, "float16": I16, "bfloat16": I16, "int32": I32, "int8": I8, "uint8": I8}
BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int32": 4, "int8": 1, "uint8": 1}
FUSE = ("contract",)  # lets a product and a sum become one instruction
PAIRS_FUNCTION = "multiply_add_pairs"
NARROW_FUNCTION = "narrow_pairs"
PERMUTE_FUNCTION = "permute_lanes"
PERMUTE_BYTES_FUNCTION = "permute_bytes"
SETTLE_FUNCTION = "settle_vector"
PAUSE_FUNCTION = "pause_in_spin"


def shaped(element: ir.Type, like: ir.Value) -> ir.Type:
    """Return `element`, or a vector of it if `like` is a vector."""
    return ir.VectorType(element, like.type.count) if isinstance(like.type, ir.VectorType) else element


def constant(like: ir.Value, number: float) -> ir.Value:
    return ir.Constant(like.type, [number] * like.type.count if isinstance(like.type, ir.VectorType) else number)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    single = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, I32(0))
    return shuffle(builder, single, single, [0] * LANES)


def widen(builder: ir.IRBuilder, stored: ir.Value, dtype: str) -> ir.Value:
    if dtype == "bfloat16":
        bits = builder.zext(stored, shaped(I32, stored))
        return builder.bitcast(builder.shl(bits, constant(bits, 16)), shaped(F32, stored))
    if dtype == "float16":
        return builder.fpext(builder.bitcast(stored, shaped(ir.HalfType(), stored)), shaped(F32, stored))
    if dtype in ("int8", "uint8"):
        return (builder.sitofp if dtype == "int8" else builder.uitofp)(stored, shaped(F32, stored))
    return builder.sext(stored, I64) if dtype == "int32" else stored


def narrow(builder: ir.IRBuilder, value: ir.Value, dtype: str) -> ir.Value:
    """Round to nearest, ties to even."""
    if dtype == "bfloat16":
        bits = builder.bitcast(value, shaped(I32, value))
        odd = builder.and_(builder.lshr(bits, constant(bits, 16)), constant(bits, 1))
        rounded = builder.lshr(builder.add(builder.add(bits, odd), constant(bits, 0x7FFF)), constant(bits, 16))
        # The carry could turn a NaN into an infinity or a zero.
        rounded = builder.select(builder.fcmp_unordered("uno", value, value), constant(bits, 0x7FC0), rounded)
        return builder.trunc(rounded, shaped(I16, value))
    if dtype == "float16":
        return builder.bitcast(builder.fptrunc(value, shaped(ir.HalfType(), value)), shaped(I16, value))
    if dtype in ("int8", "uint8"):  # the sum has the whole number in its low bits
        bits = builder.bitcast(builder.fadd(value, constant(value, 1.5 * 2**23)), shaped(I32, value))
        return builder.trunc(bits, shaped(I8, value))
    return value


def pointer(builder: ir.IRBuilder, address: ir.Value, dtype: str) -> ir.Value:
    return builder.inttoptr(address, STORED[dtype].as_pointer())


def load(builder: ir.IRBuilder, source: ir.Value, dtype: str) -> ir.Value:
    source = builder.bitcast(source, ir.VectorType(STORED[dtype], LANES).as_pointer())
    return widen(builder, builder.load(source, align=BYTES[dtype]), dtype)


def store(builder: ir.IRBuilder, target: ir.Value, value: ir.Value, dtype: str) -> None:
    stored = narrow(builder, value, dtype)
    builder.store(stored, builder.bitcast(target, stored.type.as_pointer()), align=BYTES[dtype])


def prefetch(builder: ir.IRBuilder, address: ir.Value, to_write: bool = False) -> None:
    """Ask for a line in the L1 cache. A bad address does no harm."""
    locality, data = I32(3), I32(1)
    target = builder.inttoptr(address, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), target, I32(int(to_write)), locality, data)


def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return builder.fadd(builder.fmul(a, b, flags=FUSE), c, flags=FUSE)


def pair(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    low, high = (builder.bitcast(half, shaped(I32, half)) for half in (first, second))
    return builder.bitcast(builder.or_(builder.lshr(low, constant(low, 16)), high), first.type)


def unpair(builder: ir.IRBuilder, pairs: ir.Value) -> list[ir.Value]:
    """Widen the first and the second bfloat16 of each lane."""
    bits = builder.bitcast(pairs, shaped(I32, pairs))
    halves = builder.shl(bits, constant(bits, 16)), builder.and_(bits, constant(bits, -65536))
    return [builder.bitcast(half, pairs.type) for half in halves]


def multiply_add_pairs(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """Add both products of each lane. `build` defines it, as Numba compiles for this CPU and it may be for another."""
    llvm.add_symbol(PAIRS_FUNCTION, 1)  # for Numba's own machine code, which never runs
    return call(builder, PAIRS_FUNCTION, c.type, a, b, c)


def narrow_pairs(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Round two vectors to bfloat16, and lay them end to end in one. `build` defines this too."""
    llvm.add_symbol(NARROW_FUNCTION, 1)
    return call(builder, NARROW_FUNCTION, first.type, first, second)


def load_table(builder: ir.IRBuilder, address: ir.Value) -> list[ir.Value]:
    first = pointer(builder, address, "float32")
    return [load(builder, builder.gep(first, [I64(i)]), "float32") for i in range(0, 16, LANES)]


def look_up(builder: ir.IRBuilder, table: list[ir.Value], indices: ir.Value) -> ir.Value:
    """Read a table of 16 floats by the low four bits of each index. `build` defines the step within one vector."""
    llvm.add_symbol(PERMUTE_FUNCTION, 1)
    found, bit = (
        [call(builder, PERMUTE_FUNCTION, VECTOR, part, builder.bitcast(indices, VECTOR)) for part in table],
        LANES,
    )
    while len(found) > 1:
        is_set = builder.icmp_unsigned("!=", builder.and_(indices, constant(indices, bit)), constant(indices, 0))
        found, bit = [builder.select(is_set, *found[i : i + 2][::-1]) for i in range(0, len(found), 2)], 2 * bit
    return found[0]


def load_byte_planes(builder: ir.IRBuilder, address: ir.Value) -> list[ir.Value]:
    """Split a table of 16 floats into four vectors. The n-th has byte n of every float, in both of its halves."""
    table = builder.load(builder.inttoptr(address, ir.VectorType(I8, 64).as_pointer()), align=4)
    planes = (shuffle(builder, table, table, [4 * (i % 16) + byte for i in range(4 * LANES)]) for byte in range(4))
    return [builder.bitcast(plane, VECTOR) for plane in planes]


def _interleave(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, element: ir.IntType) -> list[ir.Value]:
    """Alternate the elements of two vectors within each 16 bytes: those of the low halves, and those of the high."""
    count, half = 32 * LANES // element.width, 64 // element.width
    first, second = (builder.bitcast(each, ir.VectorType(element, count)) for each in (first, second))
    low = [start + i + other for start in range(0, count, 2 * half) for i in range(half) for other in (0, count)]
    return [builder.bitcast(shuffle(builder, first, second, [i + skip for i in low]), VECTOR) for skip in (0, half)]


def look_up_bytes(builder: ir.IRBuilder, planes: list[ir.Value], indices: ir.Value) -> list[ir.Value]:
    """Read four vectors from a table's byte planes. Vector n is for bytes `4n:4n + 4` of each 16 bytes of indices."""
    llvm.add_symbol(PERMUTE_BYTES_FUNCTION, 1)
    found = [call(builder, PERMUTE_BYTES_FUNCTION, VECTOR, each, builder.bitcast(indices, VECTOR)) for each in planes]
    lows, highs = (_interleave(builder, found[i], found[i + 1], I8) for i in (0, 2))
    return [each for low, high in zip(lows, highs, strict=True) for each in _interleave(builder, low, high, I16)]


def fused_multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """As `multiply_add`, but if `c` is a product too, the compiler has no choice of which one to round."""
    return call(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, a, b, c)


def settle(builder: ir.IRBuilder, variable: ir.Value) -> None:
    """Make the compiler finish a vector before any later load. It costs no instruction. `build` defines it."""
    llvm.add_symbol(SETTLE_FUNCTION, 1)
    builder.store(call(builder, SETTLE_FUNCTION, VECTOR, builder.load(variable)), variable)


def pause(builder: ir.IRBuilder) -> None:
    """Leave the core to its other hardware thread for a moment. `build` defines this too."""
    llvm.add_symbol(PAUSE_FUNCTION, 1)
    call(builder, PAUSE_FUNCTION, ir.VoidType())


def maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Return the maximum in each lane, or `b` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Compute `exp(x)` as `2**n * exp(r)`, where `x = n ln 2 + r`. It is zero below -87, and stops growing at 88."""
    top = constant(x, 88.0)
    x = builder.select(builder.fcmp_ordered("<", top, x), top, x)
    # Adding this rounds to a whole number, and leaves the exponent of 2**n in the low bits.
    rounder = constant(x, 1.5 * 2**23 + 127)
    shifted = multiply_add(builder, x, constant(x, 1 / math.log(2)), rounder)
    n = builder.fsub(shifted, rounder)
    coarse = 355 / 512  # the leading bits of ln 2: its product with n is exact
    r = multiply_add(builder, n, constant(x, -coarse), x)
    r = multiply_add(builder, n, constant(x, coarse - math.log(2)), r)
    series = constant(x, 1 / math.factorial(6))
    for power in reversed(range(6)):
        series = multiply_add(builder, series, r, constant(x, 1 / math.factorial(power)))
    bits = builder.bitcast(shifted, shaped(I32, x))
    result = builder.fmul(series, builder.bitcast(builder.shl(bits, constant(bits, 23)), x.type))
    return builder.select(builder.fcmp_ordered("<", x, constant(x, -87.0)), constant(x, 0.0), result)


def sine(builder: ir.IRBuilder, x: ir.Value, quarters: ir.Value) -> ir.Value:
    """Compute `sin(x + quarters * pi / 2)` in float64, in which whole turns can be taken from any likely angle."""
    wide = shaped(ir.DoubleType(), x)
    turns, quarters = builder.fpext(x, wide), builder.fpext(quarters, wide)
    turns = builder.fadd(
        builder.fmul(turns, constant(turns, 1 / math.tau)), builder.fmul(quarters, constant(turns, 0.25))
    )
    rounder = constant(turns, 1.5 * 2**52)
    turns = builder.fsub(turns, builder.fsub(builder.fadd(turns, rounder), rounder))
    square, series = builder.fmul(turns, turns), constant(turns, 0.0)
    for power in range(21, 0, -2):
        coefficient = (-1) ** (power // 2) * math.tau**power / math.factorial(power)
        series = multiply_add(builder, series, square, constant(turns, coefficient))
    return builder.fptrunc(builder.fmul(series, turns), x.type)
