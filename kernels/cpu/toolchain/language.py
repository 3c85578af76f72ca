"""Teaches Numba the kernels' types: vectors, pointers, and argument structs."""

import ctypes
import inspect
import operator
from collections.abc import Callable, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any, TypeVar, cast, get_args, get_origin

import numba
from llvmlite import ir
from numba.core import types
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, lower_builtin, lower_getattr_generic, models, register_model, type_callable

from hf_paged.kernels.cpu.toolchain import emit
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, IntPtr, ModelDtypePtr, WeightPtr
from hf_paged.kernels.cpu.toolchain.settings import DTYPE, WEIGHT_DTYPE

F = TypeVar("F", bound=Callable[..., Any])
Typer = Callable[..., types.Type | None]  # from the types of an operation's arguments to that of its result


class Vector:
    """`LANES` float32 values in a register. In arithmetic, a number stands for a vector full of it."""

    if TYPE_CHECKING:

        def __add__(self, other: "Vector | float") -> "Vector": ...
        def __sub__(self, other: "Vector | float") -> "Vector": ...
        def __mul__(self, other: "Vector | float") -> "Vector": ...
        def __truediv__(self, other: "Vector | float") -> "Vector": ...


class VectorType(types.Type):
    pass


class PointerType(types.Type):
    def __init__(self, dtype: str) -> None:
        super().__init__(f"{dtype}_pointer")
        self.dtype = dtype


class StructType(types.Type):
    """A structure, passed by its address."""

    def __init__(self, layout: type[ctypes.Structure]) -> None:
        super().__init__(layout.__name__)
        self.layout = layout


VECTOR = VectorType("vector")
TYPES = {
    None: types.none,
    bool: types.boolean,
    int: types.int64,
    float: types.float32,
    Vector: VECTOR,
    FloatPtr: PointerType("float32"),
    ModelDtypePtr: PointerType(DTYPE),
    WeightPtr: PointerType(WEIGHT_DTYPE),
    IntPtr: PointerType("int32"),
}

register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, emit.VECTOR))
for _kind in (PointerType, StructType):
    register_model(_kind)(lambda manager, kind: models.PrimitiveModel(manager, kind, emit.I64))


def numba_type(annotation: Any) -> types.Type:
    if get_origin(annotation):  # `At[...]`
        return StructType(get_args(annotation)[0])
    return TYPES[annotation] if annotation in TYPES else StructType(annotation)


def signatures(function: Callable[..., Any]) -> list[Signature]:
    """Return one signature for each member of the unions among the function's annotations."""
    declared = inspect.signature(function)
    choices = [get_args(each.annotation) or [each.annotation] for each in declared.parameters.values()]
    result = numba_type(declared.return_annotation)
    return list(dict.fromkeys(result(*map(numba_type, args)) for args in product(*choices)))


def kernel(function: F) -> F:
    """Compile a function for its annotations. Left to infer them, Numba compiles it again for each constant passed."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(signatures(function), **options)(function))


def instruction(generate: Callable[..., ir.Value | None]) -> Callable[[F], F]:
    """Give an annotated stub its body: `generate(builder, *arguments)` emits it wherever the stub is called.

    If the stub takes `FloatPtr | ModelDtypePtr`, `generate` also gets the `dtype` of that argument.
    """

    def define(stub: F) -> F:
        declared = inspect.signature(stub)
        generic = [i for i, each in enumerate(declared.parameters.values()) if get_args(each.annotation)]

        def lower(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
        ) -> ir.Value:
            options = {"dtype": signature.args[generic[0]].dtype} if generic else {}
            result = generate(builder, *args, **options)
            return context.get_dummy_value() if result is None else result

        def choose(context: TypingContext, *args: types.Type) -> tuple[Signature, Callable[..., ir.Value]] | None:
            for signature in signatures(stub):
                if all(args[i] == signature.args[i] for i in generic):
                    return signature, lower
            return None

        first = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        cast(Any, choose).__signature__ = inspect.Signature([first, *declared.parameters.values()])
        choose.__name__ = stub.__name__
        return cast(F, intrinsic(choose))

    return define


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> types.Type:
        return numba_type(struct.layout.__annotations__[name])


@lower_getattr_generic(StructType)
def _read_field(context: BaseContext, builder: ir.IRBuilder, struct: StructType, base: ir.Value, name: str) -> ir.Value:
    annotation = struct.layout.__annotations__[name]
    address = builder.add(base, emit.I64(getattr(struct.layout, name).offset))
    if not get_origin(annotation) and issubclass(annotation, ctypes.Structure):
        return address
    return builder.load(builder.inttoptr(address, context.get_value_type(numba_type(annotation)).as_pointer()))


def _define_arithmetic(operations: tuple[Callable[..., object], ...], opcode: str) -> None:
    def typer(left: types.Type, right: types.Type) -> types.Type | None:
        return VECTOR if left == VECTOR and isinstance(right, VectorType | types.Number) else None

    def lower(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        left, right = args
        if signature.args[1] != VECTOR:
            right = emit.splat(builder, context.cast(builder, right, signature.args[1], types.float32))
        return getattr(builder, opcode)(left, right, flags=emit.FUSE)

    for operation in operations:
        type_callable(operation)(lambda context: typer)
        lower_builtin(operation, VectorType, types.Any)(lower)


_define_arithmetic((operator.add, operator.iadd), "fadd")
_define_arithmetic((operator.sub,), "fsub")
_define_arithmetic((operator.mul, operator.imul), "fmul")
_define_arithmetic((operator.truediv,), "fdiv")


@type_callable(operator.add)
def _type_offset(context: TypingContext) -> Typer:
    return lambda pointer, count: pointer if isinstance(pointer, PointerType | StructType) else None


@lower_builtin(operator.add, PointerType, types.Integer)
def _offset(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
    return builder.add(args[0], builder.mul(args[1], emit.I64(emit.BYTES[signature.args[0].dtype])))


@lower_builtin(operator.add, StructType, types.Integer)
def _next(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
    return builder.add(args[0], builder.mul(args[1], emit.I64(ctypes.sizeof(signature.args[0].layout))))


@type_callable(bool)
def _type_is_set(context: TypingContext) -> Typer:
    return lambda pointer: types.boolean if isinstance(pointer, PointerType) else None


@lower_builtin(bool, PointerType)
def _is_set(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
    return builder.icmp_unsigned("!=", args[0], emit.I64(0))


@type_callable(operator.getitem)
def _type_read(context: TypingContext) -> Typer:
    def typer(pointer: types.Type, index: types.Type) -> types.Type | None:
        if isinstance(pointer, PointerType) and isinstance(index, types.Integer):
            return types.int64 if pointer.dtype == "int32" else types.float32
        return None

    return typer


@lower_builtin(operator.getitem, PointerType, types.Integer)
def _read(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
    dtype = signature.args[0].dtype
    source = emit.pointer(builder, _offset(context, builder, signature, args), dtype)
    return emit.widen(builder, builder.load(source), dtype)


@type_callable(operator.setitem)
def _type_write(context: TypingContext) -> Typer:
    return lambda pointer, index, value: types.none if isinstance(pointer, PointerType) else None


@lower_builtin(operator.setitem, PointerType, types.Integer, types.Number)
def _write(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
    dtype = signature.args[0].dtype
    value = emit.narrow(builder, context.cast(builder, args[2], signature.args[2], types.float32), dtype)
    builder.store(value, emit.pointer(builder, _offset(context, builder, signature, args), dtype))
    return context.get_dummy_value()
