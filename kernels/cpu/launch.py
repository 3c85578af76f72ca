"""Hands memory to a kernel and runs it: aliases of tensors, their addresses, scratch and threads.

Kernels run without the GIL, so meanwhile another thread can give a tensor new storage or a new shape. Each entry point
therefore takes an alias of each tensor, and uses only that: for its checks, for the address, and until the launch ends.

The threads are torch's own OpenMP team. A second team would compete with it, as its threads spin after each operation.
"""

import ctypes
import functools
import logging
import math
import os
import time
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from hf_paged.kernels.cpu.native import args
from hf_paged.kernels.cpu.toolchain.loader import Kernel
from hf_paged.kernels.cpu.toolchain.pointers import Address
from hf_paged.kernels.interface import LayerKV

logger = logging.getLogger("hf_paged")

# In seconds: a launch that says something about the cores, enough such launches, and how long their result stands.
LONG_LAUNCH, SAMPLE, LIMIT_SECONDS = 0.002, 0.1, 1.5
TOLERATED_LOSS = 0.35  # cores
SOFT_PAUSE = 1  # OpenMP's `omp_pause_soft`


class Workspace:
    """The threads of one launch, the scratch of each, and the float32 buffers that they share. Sizes count floats."""

    def __init__(self, threads: int, per_thread: int, *shared: int, uses_pairs: bool = False) -> None:
        counters = threads * args.COUNTER_STRIDE
        per_thread = padded(per_thread)
        sizes = [*map(padded, shared), counters, counters, counters, threads * per_thread]
        self.memory = np.empty(sum(sizes) + args.MAX_LANES, np.float32)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory.data))
        start += -start % (4 * args.MAX_LANES)  # to the next cache line
        addresses = list(accumulate([4 * size for size in sizes[:-1]], initial=start))
        self.buffers: list[Address] = [*addresses[:-4]]
        ctypes.memset(addresses[-4], 0, 3 * 4 * counters)
        self.threads = _cores.usable(threads)
        functions = _openmp.team_functions if _openmp and self.threads > 1 else (0, 0)
        self._team = args.Team(*functions, threads, *addresses[-4:], per_thread, uses_pairs, few_rows(uses_pairs))
        self.team = ctypes.addressof(self._team)

    def run(self, kernel: Kernel, kernel_args: Address) -> None:
        """Run one kernel on every thread, once, without the GIL. Its arguments point to `self.team`."""
        if _openmp and self.threads > 1:
            start, used = time.monotonic(), time.process_time()
            _openmp.parallel(kernel.address, kernel_args, self.threads, 0)
            _cores.note(self.threads, time.monotonic() - start, time.process_time() - used)
        else:
            kernel.call(kernel_args)


class Cores:
    """Starts fewer threads for a while if they have had fewer cores: one without a core keeps the others waiting.

    The work is divided as before, so the result has the same bits.
    """

    def __init__(self) -> None:
        self.limit, self.until, self.seconds, self.lost = 1, 0.0, 0.0, 0.0

    def usable(self, threads: int) -> int:
        return min(threads, self.limit) if time.monotonic() < self.until else threads

    def note(self, threads: int, seconds: float, cpu_seconds: float) -> None:
        if seconds < LONG_LAUNCH:
            return
        # No single launch decides, as the whole machine may have paused.
        weight = min(seconds, SAMPLE / 4)
        self.seconds, self.lost = self.seconds + weight, self.lost + weight * (threads - cpu_seconds / seconds)
        if (sampled := self.seconds) >= SAMPLE:
            missing = math.ceil(self.lost / sampled - TOLERATED_LOSS)
            self.seconds = self.lost = 0.0
            if missing > 0:
                self.limit, self.until = max(1, threads - missing), time.monotonic() + LIMIT_SECONDS


def few_rows(uses_pairs: bool) -> int:
    return args.FEW_PAIRED_ROWS if uses_pairs else args.FEW_ROWS


def padded(size: int) -> int:
    return size + -size % args.MAX_LANES


class _OpenMP:
    def __init__(self) -> None:
        # A lookup in torch's extension also searches the libraries that it links. LLVM's and Intel's have GNU's names.
        runtime = ctypes.CDLL(torch._C.__file__)
        self.parallel = runtime.GOMP_parallel
        self.parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        self.parallel.restype = None
        functions = runtime.omp_get_thread_num, runtime.sched_yield
        self.team_functions = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
        # Only in GNU's runtime does this concern the calling thread alone.
        self.pause = None if hasattr(runtime, "kmp_get_blocktime") else getattr(runtime, "omp_pause_resource_all", None)


def _find_openmp() -> tuple[_OpenMP | None, str]:
    """Return the runtime, or else the lookup's error."""
    try:
        return _OpenMP(), ""
    except (OSError, AttributeError) as error:
        return None, str(error)


def _forget_openmp() -> None:
    """Stop using OpenMP in a forked child, which would wait for ever for the threads that stayed in its parent."""
    global _openmp, forked
    _openmp = None
    forked = True


_openmp, _lookup_error = _find_openmp()
_cores = Cores()
forked = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_openmp)


def dismiss_team() -> None:
    """End this thread's OpenMP workers, as another thread may run the steps. They come back when they are needed.

    With more workers than cores, even idle ones, GNU's runtime sleeps between any two launches.
    """
    if _openmp and _openmp.pause:
        _openmp.pause(SOFT_PAUSE)


def num_threads() -> int:
    threads = torch.get_num_threads()
    if _openmp:
        return threads
    if threads > 1 and not forked:
        _warn_once()
    return 1


@functools.cache
def _warn_once() -> None:
    logger.warning(
        "hf_paged: the CPU kernels run on 1 thread, not torch's %d, as torch has no GNU-compatible OpenMP (%s).",
        torch.get_num_threads(),
        _lookup_error,
    )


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
    return LayerKV(alias(kv.keys), alias(kv.values))
