"""Runs a kernel on torch's own OpenMP threads. A second pool would compete with them, as they spin after each job."""

import ctypes
import functools
import logging
import os
from typing import Any

import numpy as np
import torch

from hf_paged.kernels.cpu.native.jobs import MAX_LANES, PRODUCT_SCRATCH, Team
from hf_paged.kernels.cpu.native.loader import Kernel

COUNTERS = 2 * MAX_LANES

logger = logging.getLogger("hf_paged")


class _OpenMP:
    def __init__(self) -> None:
        # A lookup in torch's extension also searches the libraries that it links. LLVM's and Intel's have GNU's names.
        runtime = ctypes.CDLL(torch._C.__file__)
        self.parallel = runtime.GOMP_parallel
        self.parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        self.parallel.restype = None
        functions = runtime.omp_get_thread_num, runtime.omp_get_num_threads, runtime.sched_yield
        self.team_functions = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]


def _find_openmp() -> tuple[_OpenMP | None, str]:
    """The runtime, or else what the lookup said."""
    try:
        return _OpenMP(), ""
    except (OSError, AttributeError) as error:
        return None, str(error)


def _forget_openmp() -> None:
    """A forked child has the runtime's record of its threads but not the threads, and would wait for them for ever."""
    global _openmp, forked
    _openmp, forked = None, True


_openmp, _lookup_error = _find_openmp()
forked = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_openmp)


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


def padded(size: int) -> int:
    return -(-size // MAX_LANES) * MAX_LANES


class Workspace:
    """The threads of one job, the scratch of each, and the float32 buffers that they share."""

    def __init__(self, threads: int, per_thread: int, *shared: int, pair_room: int = 0) -> None:
        if pair_room:
            per_thread = max(per_thread, PRODUCT_SCRATCH + -(-pair_room // 2))
        sizes = [padded(size) for size in (*shared, COUNTERS, threads * padded(per_thread))]
        self.memory = np.empty(sum(sizes) + MAX_LANES, np.float32)
        start = self.memory.ctypes.data
        start += -start % (4 * MAX_LANES)
        self.buffers: list[Any] = []
        for size in sizes:
            self.buffers.append(start)
            start += 4 * size
        self.threads = threads
        functions = _openmp.team_functions if _openmp and threads > 1 else (0, 0, 0)
        scratch, self.counters = self.buffers.pop(), self.buffers.pop()
        self.team = Team(*functions, self.counters, scratch, padded(per_thread), pair_room)

    def run(self, kernel: Kernel, job: ctypes.Structure) -> None:
        """`job` holds a copy of `self.team`. The GIL is released meanwhile."""
        ctypes.memset(self.counters, 0, 4 * COUNTERS)
        if _openmp and self.threads > 1:
            _openmp.parallel(kernel.address, ctypes.addressof(job), self.threads, 0)
        else:
            kernel.call(ctypes.addressof(job))
