"""What the tests of the CPU kernels share."""

from functools import partial

import torch

from hf_paged.kernels.cpu.backend import CpuBackend
from hf_paged.kernels.cpu.fusions import CpuFusions
from hf_paged.kernels.interface import LayerSpec
from tests.kernels.operations import check

MIXED = [(1, 1), (1, 700), (150, 150), (3, 40), (70, 300), (1, 16), (2, 129)]


def native(dtype=torch.float32, backend=None):
    """Fusions that use the kernels even on a machine where torch is faster."""
    fusions = CpuFusions(backend or CpuBackend(), dtype)
    fusions.prefers_torch = lambda *args: False
    fusions.prefers_pairs = lambda *args: True  # in a build that has them
    return fusions


def check_linear(fusions, transposed=False, is_int8=False):
    sizes = [(1, 1), (12, 7), (64, 48), (72, 203), (2100, 40), (16, 5000), (1120, 144), (3, 64), (576, 1100)]

    def build(make):
        linear = make.int8_linear if is_int8 else partial(make.linear, transposed=transposed)
        return [linear(make.rows(inputs), outputs, outputs % 3 != 0) for inputs, outputs in sizes]

    for count in [*range(1, 15), 31, 64, 300]:
        check(fusions, count, build)


def spec_for(heads, kv_heads, dim, dtype):
    return LayerSpec(heads, kv_heads, dim, dim, dtype, torch.device("cpu"))
