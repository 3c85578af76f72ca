"""Checks a build of the CPU kernels within an emulated Arm process: `python -m tests.arm.checks DTYPE OBJECT_FILE`."""

import platform
import sys
from pathlib import Path

import torch

from hf_paged.kernels import conformance
from hf_paged.kernels.cpu import threads
from hf_paged.kernels.cpu.backend import CpuBackend
from hf_paged.kernels.cpu.toolchain import library
from hf_paged.kernels.interface import Scoring
from tests.kernels import operations
from tests.kernels.cpu_support import check_lookups, check_same_attention, check_same_products, native, spec_for


def main(dtype, code):
    assert platform.machine() == "aarch64" and library.host().lanes == 4 and isinstance(threads.runtime, threads.OpenMP)
    library.build = lambda target, wanted: {dtype: code}[wanted]
    torch.set_num_threads(2)
    backend, fusions, spec = CpuBackend(), native(dtype), spec_for(6, 2, 32, dtype)
    conformance.check_backend(backend, spec, 16, [(1, 1), (1, 200), (40, 40), (3, 40)], Scoring(0.2, 100, 6.0))
    conformance.check_sampling_kernel(backend, spec)
    conformance.check_fusions(fusions, spec, 16)
    for build in (operations.every_norm, operations.every_combination, operations.every_ranking):
        operations.check(fusions, 3, build)
    check_lookups(fusions)
    check_same_products(fusions, rows=22, sizes=[(64, 80), (800, 6), (37, 7)])
    check_same_attention(backend, dtype, length=150, dim=8)


if __name__ == "__main__":
    main(getattr(torch, sys.argv[1]), Path(sys.argv[2]).read_bytes())
