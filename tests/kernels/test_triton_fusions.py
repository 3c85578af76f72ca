"""The Triton fusions against the PyTorch forms that define them."""

from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from hf_paged.kernels.fused import FUNCTIONS
from hf_paged.kernels.interface import LayerSpec
from hf_paged.kernels.triton.backend import TritonBackend
from hf_paged.kernels.triton.fusions import TritonFusions
from tests.kernels import operations
from tests.kernels.operations import DTYPES, check, check_blocks

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=DTYPES, ids=str)
def fusions(request):
    return TritonFusions(TritonBackend(), request.param)


@pytest.mark.sweep
@pytest.mark.parametrize("build", [operations.every_norm, operations.every_combination])
def test_norms_and_combinations(fusions, build):
    check(fusions, 3, build, DEVICE)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy meets the NaN
@pytest.mark.parametrize("function", FUNCTIONS)
def test_activations_hold_over_a_wide_range(fusions, function):
    check(fusions, 1, partial(operations.every_function, function=function), DEVICE)


@pytest.mark.sweep
@pytest.mark.parametrize("count", [1, 16, 17, 64, 65])
def test_products(fusions, count):
    check(fusions, count, operations.products_with_adapters, DEVICE)


@pytest.mark.sweep
@pytest.mark.parametrize(("count", "transposed"), [(1, False), (25, True), (400, False)])
def test_experts(fusions, count, transposed):
    check(fusions, count, partial(operations.both_projections_of_experts, transposed=transposed), DEVICE)


@pytest.mark.sweep
@pytest.mark.parametrize(("head_dim", "extras"), [(64, False), (12, True)])
def test_decoder_blocks(fusions, head_dim, extras):
    spec = LayerSpec(4, 2, head_dim, head_dim, fusions.dtype, DEVICE)
    check_blocks(fusions, spec, 40, 56, [(5, 7), (1, 6), (1, 1)], extras, slack=10)
