"""A CUDA driver that does nothing, so that Triton's real compiler and launcher run on a machine with no GPU.

Kernels are given tensors on the CPU, or meta tensors, and leave their outputs as they find them. The process must have
imported Triton without `TRITON_INTERPRET`.
"""

import contextlib
import ctypes
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from hf_paged.kernels.triton import backend, checks, linears, routing, runtime

SHARED_MEMORY = {75: 64 * 1024, 80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}  # of one program
CHECKS = "check_products", "check_experts", "check_recurrence"
SILENT = """
cuCtxGetDevice cuCtxGetLimit cuCtxSetCurrent cuCtxSetLimit cuDeviceGet cuDevicePrimaryCtxRetain cuDriverGetVersion
cuFuncSetAttribute cuFuncSetCacheConfig cuGetErrorString cuModuleGetFunction cuModuleLoadData cuModuleUnload
cuPointerGetAttribute cuPointerGetAttributes cuStreamIsCapturing
""".split()  # noqa: SIM905
SOURCE = """
long launches;
int cuLaunchKernelEx(void) { launches++; return 0; }
int cuCtxGetCurrent(long *context) { *context = 1; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 227 * 1024; return 0; }
int cuFuncGetAttribute(int *value, int attribute) { *value = attribute ? 0 : 1024; return 0; }
""" + "".join(f"int {name}(void) {{ return 0; }}\n" for name in SILENT)


class NullGpu:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._launches = ctypes.c_long.in_dll(library, "launches")

    @property
    def launches(self) -> int:
        """Those that have reached the driver."""
        return self._launches.value


def _library() -> ctypes.CDLL:
    """It is built once, and kept in Triton's cache beside the launchers that link to it."""
    folder = Path(triton.knobs.cache.dir, f"null-driver-{hashlib.sha256(SOURCE.encode()).hexdigest()[:16]}")
    path = folder / "libcuda.so.1"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-xc", "-", "-o", f"{scratch}/built"]
            subprocess.run(command, input=SOURCE, text=True, check=True)
            Path(scratch, "built").replace(path)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


@contextlib.contextmanager
def null_gpu(arch: int = 90) -> Iterator[NullGpu]:
    """Compile for, and launch on, a GPU of this compute capability."""
    library = _library()
    from triton.backends.nvidia.driver import CudaDriver

    driver: Any = CudaDriver()
    driver.get_current_device = lambda: arch  # Triton keeps one cache, and one target, for each device
    driver.get_current_stream = lambda device: 0
    driver.get_current_target = lambda: GPUTarget("cuda", arch, 32)
    triton.runtime.driver.set_active(driver)
    gpu = runtime.Gpu(132, divmod(arch, 10), SHARED_MEMORY[arch])
    with (
        mock.patch.object(backend, "describe_gpu", lambda device: gpu),
        mock.patch.object(routing, "describe_gpu", lambda device: gpu),
        mock.patch.object(linears, "describe_gpu", lambda device: gpu),
        # No result could pass them.
        mock.patch.multiple(checks, **dict.fromkeys(CHECKS, mock.DEFAULT)),
    ):
        yield NullGpu(library)
