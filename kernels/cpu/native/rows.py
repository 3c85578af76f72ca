"""Pads and copies rows of any length."""

from hf_paged.kernels.cpu.native.args import MAX_LANES
from hf_paged.kernels.cpu.toolchain.language import kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, ModelDtypePtr
from hf_paged.kernels.cpu.toolchain.settings import LANES
from hf_paged.kernels.cpu.toolchain.vectors import load_some, store_some


@kernel
def padded(size: int) -> int:
    return (size + MAX_LANES - 1) & -MAX_LANES


@kernel
def copy_scaled(target: FloatPtr | ModelDtypePtr, source: FloatPtr, size: int, factor: float) -> None:
    """Compute `target = source * factor`."""
    for i in range(0, size, LANES):
        store_some(target + i, load_some(source + i, size - i) * factor, size - i)
