"""The Triton fusions against the PyTorch forms that define them."""

from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from hf_paged.kernels.fused import FUNCTIONS
from hf_paged.kernels.interface import LayerSpec
from hf_paged.kernels.triton import checks
from hf_paged.kernels.triton.backend import TritonBackend
from hf_paged.kernels.triton.fusions import TritonFusions
from tests.kernels import operations
from tests.kernels.launches import intercept, launch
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


@pytest.mark.parametrize("scale", [1.0, 0.0], ids=["trained", "a new adapter's zeros"])
def test_a_wrong_kernel_for_products_is_found_and_leaves_them_to_pytorch(scale, monkeypatch):
    def faulty(kernel, grid, **arguments):
        launch(kernel, grid, **arguments)
        arguments["outputs"][0].mul_(2)

    intercept(monkeypatch, faulty)
    monkeypatch.setattr(checks, "_passed", set())
    monkeypatch.setattr("hf_paged.kernels.selection.reported", set())
    make = operations.Maker(torch.float16, 3, DEVICE)
    output = make.linear(x := make.rows(32), 48)
    weight, trained = make.weights[0], make.weights[0].clone()
    weight.mul_(scale)
    with pytest.warns(RuntimeWarning, match="the kernel for products failed its self-check"):
        run = make.compile(TritonFusions(TritonBackend(), torch.float16), output)
    weight.copy_(trained)
    torch.testing.assert_close(run()[0], make.inputs[x] @ trained.T)
