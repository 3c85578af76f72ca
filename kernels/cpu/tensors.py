"""Keeps the memory behind an address alive, and checks that it is there.

Kernels run without the GIL, so meanwhile another thread can give a tensor new storage or a new shape. Each entry point
therefore takes an alias of each tensor, and uses only that: for its checks, for the address, and until the launch ends.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage


def in_memory(tensor: Tensor) -> bool:
    """Whether the tensor is a view of host memory: not sparse, on another device, or a wrapper of other tensors."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.is_cpu and tensor.layout == torch.strided and not is_wrapper


def alias(tensor: Tensor) -> Tensor:
    """Return a view of the tensor as it is now, which shares its storage and which nobody else can reassign.

    Raises if the storage is too short for it. Torch cannot take over in that case: most of its kernels do not check.
    """
    own = tensor.data  # unlike `detach()`, this keeps the GIL, and so cannot overlap another thread's `tensor.data = x`
    if in_memory(own) and (stored := own.untyped_storage().nbytes()) < (needed := _bytes_needed(own)):
        raise RuntimeError(
            f"A tensor of shape {tuple(own.shape)} needs {needed} bytes, but its storage was freed or cut to {stored}."
        )
    return own


def _bytes_needed(tensor: Tensor) -> int:
    elements = tensor.numel()
    if not elements:
        return 0
    if not tensor.is_contiguous():
        elements = 1
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            elements += (size - 1) * stride
    return (int(tensor.storage_offset()) + elements) * tensor.itemsize


def address(tensor: Tensor | None) -> Any:
    """Return the value for a pointer field of a job. The caller keeps the tensor, an alias or a new one, alive."""
    if tensor is None:
        return None
    start = tensor.data_ptr()
    if not start and tensor.numel():
        raise RuntimeError(f"A tensor of shape {tuple(tensor.shape)} has no memory behind it.")
    return start


class Storages:
    """Holds the storages of tensors whose addresses are kept from one launch to the next."""

    def __init__(self, aliases: Iterable[Tensor]) -> None:
        aliases = list(filter(in_memory, aliases))
        self._storages = [tensor.untyped_storage() for tensor in aliases]
        self._addresses, self._sizes = self._locate()
        # Another thread may have cut a storage since its alias was checked, and the new size must not pass for good.
        for tensor in aliases:
            alias(tensor)

    def unmoved(self) -> bool:
        """Holding a storage does not pin its bytes: `resize_` and `share_memory_` replace them in place."""
        return self._locate() == (self._addresses, self._sizes)

    def _locate(self) -> tuple[list[int], list[int]]:
        return list(map(UntypedStorage.data_ptr, self._storages)), list(map(UntypedStorage.nbytes, self._storages))
