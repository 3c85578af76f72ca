"""Runs a kernel on several threads.

They are torch's own OpenMP team: a second team would compete with it, as its threads spin after each operation. Where
torch's runtime lacks GNU's functions, as on Windows, they are Python's.
"""

import ctypes
import math
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch

from hf_paged.kernels.cpu.toolchain.loader import Kernel
from hf_paged.kernels.cpu.toolchain.pointers import Address

# In seconds: a launch that says something about the cores, enough such launches, and how long their result stands.
LONG_LAUNCH, SAMPLE, LIMIT_SECONDS = 0.002, 0.1, 1.5
TOLERATED_LOSS = 0.35  # cores
SOFT_PAUSE = 1  # OpenMP's `omp_pause_soft`


class Cores:
    """Starts fewer threads for a while if they have had fewer cores: one without a core keeps the others waiting."""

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


class OpenMP:
    def __init__(self) -> None:
        # A lookup in torch's extension also searches the libraries that it links. LLVM's and Intel's have GNU's names.
        runtime = ctypes.CDLL(torch._C.__file__)
        self._parallel = runtime.GOMP_parallel
        self._parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        self._parallel.restype = None
        self.team_fields = _address(runtime.omp_get_thread_num), 0, _address(runtime.sched_yield)
        # Only in GNU's runtime does this concern the calling thread alone.
        self.pause = None if hasattr(runtime, "kmp_get_blocktime") else getattr(runtime, "omp_pause_resource_all", None)

    def run(self, kernel: Kernel, kernel_args: Address, count: int) -> None:
        self._parallel(kernel.address, kernel_args, count, 0)


class PythonThreads:
    """The caller and some helpers. A kernel finds its thread's index in thread-local storage, which needs no GIL."""

    pause = None

    def __init__(self) -> None:
        api, pointer = ctypes.pythonapi, ctypes.c_void_p
        self._key = ctypes.PYFUNCTYPE(pointer)(("PyThread_tss_alloc", api))()
        ctypes.PYFUNCTYPE(ctypes.c_int, pointer)(("PyThread_tss_create", api))(self._key)
        self._set_index = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, pointer)(("PyThread_tss_set", api))
        if sys.platform == "win32":
            yield_core = ctypes.windll.kernel32.SwitchToThread
        else:
            yield_core = api.sched_yield
        self.team_fields = _address(api.PyThread_tss_get), self._key, _address(yield_core)
        self._helpers = ThreadPoolExecutor(os.cpu_count(), "hf_paged kernels")

    def run(self, kernel: Kernel, kernel_args: Address, count: int) -> None:
        """A helper that comes late stays out. None is left in the kernel, as the caller then frees its memory."""
        is_open, inside = True, [threading.Lock() for _ in range(1, count)]

        def help_out(index: int) -> None:
            with inside[index - 1]:
                if is_open:
                    self._set_index(self._key, index)
                    kernel.call(kernel_args)

        def close() -> None:
            nonlocal is_open
            is_open = False
            for lock in inside:
                with lock:
                    pass

        try:
            with suppress(RuntimeError):  # no thread can be started, as when Python is exiting
                for index in range(1, count):
                    self._helpers.submit(help_out, index)
            kernel.call(kernel_args)
            close()
        except BaseException:  # Ctrl-C, which may also have cut the first wait short
            close()
            raise


def _address(function: Any) -> Address:
    return ctypes.cast(function, ctypes.c_void_p).value


def _find_runtime() -> OpenMP | PythonThreads:
    try:
        return OpenMP()
    except (OSError, AttributeError):
        return PythonThreads()


def _note_fork() -> None:
    """A forked child runs on one thread, or it would wait for ever for those that stayed in its parent."""
    global forked
    forked = True


runtime = _find_runtime()
cores = Cores()
forked = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def num_threads() -> int:
    return 1 if forked else torch.get_num_threads()


def run_on(count: int, kernel: Kernel, kernel_args: Address) -> None:
    """Run a kernel once on each of so many threads, without the GIL."""
    if count == 1:
        kernel.call(kernel_args)
        return
    start, used = time.monotonic(), time.process_time()
    runtime.run(kernel, kernel_args, count)
    cores.note(count, time.monotonic() - start, time.process_time() - used)


def dismiss_team() -> None:
    """End this thread's OpenMP workers, as another thread may run the steps. They come back when they are needed.

    With more workers than cores, even idle ones, GNU's runtime sleeps between any two launches.
    """
    if runtime.pause and not forked:
        runtime.pause(SOFT_PAUSE)
