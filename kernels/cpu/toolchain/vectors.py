# mypy: disable-error-code="empty-body"
"""Defines the vector operations that kernels call. Each is a stub, and a function that emits its instructions."""

import math
from collections.abc import Callable
from functools import partial

from llvmlite import ir
from numba.core import cgutils

from hf_paged.kernels.cpu.toolchain import emit
from hf_paged.kernels.cpu.toolchain.language import Vector, instruction
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, IntPtr, ModelDtypePtr, WeightPtr
from hf_paged.kernels.cpu.toolchain.settings import LANES

LANE_NUMBERS = ir.VectorType(emit.I32, LANES)(list(range(LANES)))
# Which of consecutive 4-bit codes each lane gets. With 16 lanes, a broadcast of 64 bits gives their two halves to lanes
# in turn. With 8, the first codes of four bytes come before their second ones.
CODE_ORDER = {
    16: [lane % 2 * 8 + lane // 2 for lane in range(16)],
    8: [lane % 4 * 2 + lane // 4 for lane in range(8)],
    4: list(range(4)),
}[LANES]


def _load(builder: ir.IRBuilder, address: ir.Value, dtype: str) -> ir.Value:
    return emit.load(builder, emit.pointer(builder, address, dtype), dtype)


def _store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value, dtype: str) -> None:
    emit.store(builder, emit.pointer(builder, address, dtype), value, dtype)


def _masked(builder: ir.IRBuilder, address: ir.Value, count: ir.Value, dtype: str) -> tuple[str, ir.Value, ir.Value]:
    """Return what LLVM's masked loads and stores take: the end of their name, a pointer and the first `count` lanes."""
    kind = ir.VectorType(emit.STORED[dtype], LANES)
    mask = builder.icmp_signed("<", LANE_NUMBERS, emit.splat(builder, builder.trunc(count, emit.I32)))
    return f"v{LANES}{kind.element.intrinsic_name}.p0", builder.inttoptr(address, kind.as_pointer()), mask


def _load_some(builder: ir.IRBuilder, address: ir.Value, count: ir.Value, dtype: str) -> ir.Value:
    """A mask is slow on some CPUs, so a whole vector does without."""
    kind, result = ir.VectorType(emit.STORED[dtype], LANES), cgutils.alloca_once(builder, emit.VECTOR)
    with builder.if_else(builder.icmp_signed("<", count, emit.I64(LANES)), likely=False) as (short, whole):
        with short:
            suffix, source, mask = _masked(builder, address, count, dtype)
            stored = emit.call(builder, f"llvm.masked.load.{suffix}", kind, source, emit.I32(1), mask, kind(None))
            builder.store(emit.widen(builder, stored, dtype), result)
        with whole:
            builder.store(_load(builder, address, dtype), result)
    return builder.load(result)


def _store_some(builder: ir.IRBuilder, address: ir.Value, value: ir.Value, count: ir.Value, dtype: str) -> None:
    with builder.if_else(builder.icmp_signed("<", count, emit.I64(LANES)), likely=False) as (short, whole):
        with short:
            suffix, target, mask = _masked(builder, address, count, dtype)
            stored = emit.narrow(builder, value, dtype)
            emit.call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), stored, target, emit.I32(1), mask)
        with whole:
            _store(builder, address, value, dtype)


def _reduce(combine: Callable[..., ir.Value], builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    while (half := x.type.count // 2) > 0:
        x = combine(builder, *(emit.shuffle(builder, x, x, range(start, start + half)) for start in (0, half)))
    return builder.extract_element(x, emit.I32(0))


def _mask_outside(builder: ir.IRBuilder, x: ir.Value, start: ir.Value, end: ir.Value) -> ir.Value:
    start, end = (emit.splat(builder, builder.trunc(limit, emit.I32)) for limit in (start, end))
    inside = builder.and_(builder.icmp_signed(">=", LANE_NUMBERS, start), builder.icmp_signed("<", LANE_NUMBERS, end))
    return builder.select(inside, x, emit.constant(x, -math.inf))


def _gather(builder: ir.IRBuilder, address: ir.Value, columns: ir.Value) -> ir.Value:
    source, table = emit.pointer(builder, address, "float32"), emit.pointer(builder, columns, "int32")
    result = emit.VECTOR(ir.Undefined)
    for lane in map(emit.I64, range(LANES)):
        column = builder.load(builder.gep(table, [lane]))
        column = builder.select(builder.icmp_signed("<", column, emit.I32(0)), emit.I32(0), column)
        result = builder.insert_element(result, builder.load(builder.gep(source, [column])), lane)
    return result


def _zero_absent(builder: ir.IRBuilder, x: ir.Value, columns: ir.Value) -> ir.Value:
    kind = ir.VectorType(emit.I32, LANES)
    table = builder.load(builder.inttoptr(columns, kind.as_pointer()), align=4)
    return builder.select(builder.icmp_signed("<", table, kind(None)), emit.constant(x, 0.0), x)


@instruction(_load)
def load(source: FloatPtr | ModelDtypePtr | WeightPtr) -> Vector: ...


@instruction(_store)
def store(target: FloatPtr | ModelDtypePtr, value: Vector) -> None: ...


@instruction(_load_some)
def load_some(source: FloatPtr | ModelDtypePtr | WeightPtr, count: int) -> Vector:
    """Read at most `count` elements. The other lanes are zero."""


@instruction(_store_some)
def store_some(target: FloatPtr | ModelDtypePtr | WeightPtr, value: Vector, count: int) -> None:
    """Write at most `count` elements."""


@instruction(_gather)
def gather(source: FloatPtr, columns: IntPtr) -> Vector:
    """Read `source[columns]`, taking a negative column as the first."""


@instruction(_zero_absent)
def zero_absent(x: Vector, columns: IntPtr) -> Vector:
    """Clear the lanes whose column is negative."""


@instruction(emit.pair)
def pair(first: Vector, second: Vector) -> Vector:
    """Put two widened bfloat16 into each lane."""


@instruction(emit.narrow_pairs)
def narrow_pairs(first: Vector, second: Vector) -> Vector: ...


@instruction(lambda builder, x: emit.shuffle(builder, x, x, CODE_ORDER))
def in_code_order(x: Vector) -> Vector: ...


@instruction(emit.fused_multiply_add)
def multiply_add(a: Vector, b: Vector, c: Vector) -> Vector: ...


@instruction(emit.splat)
def splat(value: float) -> Vector: ...


@instruction(emit.exp)
def exp(x: Vector) -> Vector: ...


@instruction(emit.sine)
def sine(x: Vector, quarters: Vector) -> Vector: ...


@instruction(emit.maximum)
def maximum(a: Vector, b: Vector) -> Vector: ...


@instruction(
    lambda builder, x, bar, then, otherwise: builder.select(builder.fcmp_ordered(">=", x, bar), then, otherwise)
)
def if_at_least(x: Vector, bar: Vector, then: Vector, otherwise: Vector) -> Vector: ...


@instruction(partial(_reduce, ir.IRBuilder.fadd))
def lane_sum(x: Vector) -> float: ...


@instruction(partial(_reduce, emit.maximum))
def lane_max(x: Vector) -> float: ...


@instruction(_mask_outside)
def mask_outside(x: Vector, start: int, end: int) -> Vector:
    """Set the lanes outside `start:end` to minus infinity."""


@instruction(lambda builder, x: emit.call(builder, "llvm.sqrt.f32", emit.F32, x))
def sqrt(x: float) -> float: ...


@instruction(lambda builder, address: address)
def address_of(memory: WeightPtr) -> int: ...


@instruction(lambda builder, address: builder.zext(builder.load(emit.pointer(builder, address, "uint8")), emit.I64))
def byte_at(memory: WeightPtr) -> int: ...


@instruction(lambda builder: emit.I64(0))
def nowhere() -> FloatPtr:
    """Return a null pointer."""


@instruction(lambda builder, address, dtype: emit.prefetch(builder, address))
def prefetch(source: FloatPtr | WeightPtr) -> None: ...


@instruction(partial(emit.prefetch, to_write=True))
def prefetch_to_write(target: FloatPtr) -> None: ...
