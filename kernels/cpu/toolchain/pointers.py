"""Defines the pointer types and the C structs that both Python and the kernels can read."""

import ctypes
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias, TypeVar, get_origin

# What Python puts in a pointer field: an `int`, or `None` for null. The field's annotation is the kernels' view of it.
Address: TypeAlias = Any


class Pointer(ctypes.c_void_p):
    """In a kernel, `pointer + n` moves by elements, `pointer[n]` reads or writes one, and null is false."""

    if TYPE_CHECKING:

        def __add__(self, elements: int) -> Self: ...


class RealPtr(Pointer):
    """Points to floating-point numbers."""

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> float: ...
        def __setitem__(self, index: int, value: float) -> None: ...


class FloatPtr(RealPtr):
    """Points to float32."""


class WeightPtr(RealPtr):
    """Points to a matrix or a pool: of the model's dtype, or of bytes in the build for a format. Reading widens."""


class ModelDtypePtr(WeightPtr):
    """Points to the model's dtype, which is fixed for each build. Reading widens to float32 and writing rounds."""


class IntPtr(Pointer):
    """Points to int32."""

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> int: ...


class Struct(ctypes.Structure):
    """A kernel holds a struct by its address, and `struct + n` moves along an array of them."""

    if TYPE_CHECKING:

        def __add__(self, elements: int) -> Self: ...


S = TypeVar("S", bound=Struct)
At = Annotated[S, "by address"]  # a field that points to a struct, which others may share


def struct(cls: type[S]) -> type[S]:
    """Lay out a structure from its annotations."""
    scalars: dict[type, type] = {int: ctypes.c_int64, float: ctypes.c_float}
    cls._fields_ = [
        (name, ctypes.c_void_p if get_origin(kind) else scalars.get(kind) or kind)
        for name, kind in cls.__annotations__.items()
    ]
    return cls
