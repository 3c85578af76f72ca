"""Hands memory to a kernel and runs it: aliases of tensors, their addresses, scratch and threads.

Kernels run without the GIL, so meanwhile another thread can give a tensor new storage or a new shape. Each entry point
therefore takes an alias of each tensor, and uses only that: for its checks, for the address, and until the launch ends.
"""

import ctypes
import functools
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from hf_paged.kernels.cpu import threads
from hf_paged.kernels.cpu.native import args
from hf_paged.kernels.cpu.toolchain.loader import Kernel
from hf_paged.kernels.cpu.toolchain.pointers import Address
from hf_paged.kernels.interface import LayerKV


class Workspace:
    """The threads of a launch, the scratch of each, and the float32 buffers that they share. Sizes count floats."""

    def __init__(self, count: int, per_thread: int, *shared: int) -> None:
        counters = count * args.COUNTER_STRIDE
        per_thread = padded(per_thread)
        sizes = [*map(padded, shared), counters, counters, counters, count * per_thread]
        self.memory = np.empty(sum(sizes) + args.MAX_LANES, np.float32)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory.data))
        start += -start % (4 * args.MAX_LANES)  # to the next cache line
        addresses = list(accumulate([4 * size for size in sizes[:-1]], initial=start))
        self.buffers: list[Address] = [*addresses[:-4]]
        self._counters, self._count = (addresses[-4], 3 * 4 * counters), count
        self._team = args.Team(0, 0, 0, count, *addresses[-4:], per_thread)
        self.team = ctypes.addressof(self._team)

    def run(self, kernel: Kernel, kernel_args: Address) -> None:
        """Run one kernel on every thread, once, without the GIL. Its arguments point to `self.team`."""
        team, count, (start, size) = self._team, threads.cores.usable(self._count), self._counters
        ctypes.memset(start, 0, size)
        team.get_index, team.key, team.yield_core = threads.runtime.team_fields if count > 1 else (0, 0, 0)
        threads.run_on(count, kernel, kernel_args)


def padded(size: int) -> int:
    return size + -size % args.MAX_LANES


def in_memory(tensor: Tensor) -> bool:
    """Whether the tensor is a view of host memory: not sparse, on another device, or a wrapper of other tensors."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.is_cpu and tensor.layout == torch.strided and not is_wrapper


def alias(tensor: Tensor) -> Tensor:
    """Return a view of the tensor as it is now, which shares its storage and which nobody else can reassign.

    Raises if the storage is too short for it. Torch cannot take over in that case: most of its kernels do not check.
    """
    own = tensor.data  # unlike `detach()`, this keeps the GIL, and so cannot overlap another thread's `tensor.data = x`
    if in_memory(own):
        _check_size(own, own.untyped_storage().nbytes())
    return own


def _check_size(tensor: Tensor, stored: int) -> None:
    span = tensor.nbytes
    if span and not tensor.is_contiguous():
        span = _elements_spanned(tensor.shape, tensor.stride()) * tensor.itemsize
    if span and stored < (needed := tensor.storage_offset() * tensor.itemsize + span):
        shape = tuple(tensor.shape)
        raise RuntimeError(
            f"A tensor of shape {shape} needs {needed} bytes, but its storage was freed or cut to {stored}."
        )


@functools.lru_cache(64)
def _elements_spanned(shape: torch.Size, strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def address(tensor: Tensor | None) -> Address:
    """Return the value for a pointer field. The caller keeps the tensor, an alias or a new one, alive."""
    if tensor is None:
        return None
    start = tensor.data_ptr()
    if not start and tensor.numel():
        raise RuntimeError(f"A tensor of shape {tuple(tensor.shape)} has no memory behind it.")
    return start


class Storages:
    """Holds the storages of tensors whose addresses are kept from one launch to the next."""

    def __init__(self, aliases: Sequence[Tensor]) -> None:
        """Take aliases that are `in_memory`, and raise as `alias` does if a storage is too short."""
        own = list(map(Tensor.untyped_storage, aliases))
        self._storages = list(dict(zip(map(id, own), own, strict=True)).values())
        self._addresses, self._sizes = self._locate()
        # Checked against the sizes as they were recorded, since another thread may cut a storage at any time.
        sizes = dict(zip(map(id, self._storages), self._sizes, strict=True))
        for tensor, storage in zip(aliases, own, strict=True):
            _check_size(tensor, sizes[id(storage)])

    def unmoved(self) -> bool:
        """Whether every storage kept its address and size: `resize_` and `share_memory_` change them in place."""
        return self._locate() == (self._addresses, self._sizes)

    def _locate(self) -> tuple[list[int], list[int]]:
        return list(map(UntypedStorage.data_ptr, self._storages)), list(map(UntypedStorage.nbytes, self._storages))


def alias_pool(kv: LayerKV) -> LayerKV:
    return LayerKV(*map(alias, kv))
