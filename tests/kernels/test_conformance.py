"""The self-checks give the same verdict whatever PyTorch's precision settings and default device are."""

from typing import Any

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hf_paged.kernels.conformance import check_backend, check_copy, check_fusions, make_problem, product_error
from hf_paged.kernels.fused import Norm
from hf_paged.kernels.interface import LayerSpec, Scoring
from hf_paged.kernels.reference import ReferenceBackend
from hf_paged.kernels.segments import Fusions
from hf_paged.kernels.selection import load_backend

CPU = torch.device("cpu")
SPEC = LayerSpec(4, 2, 32, 32, torch.float32, CPU)
LENGTHS = [(9, 41), (1, 35)]


class TF32(TorchDispatchMode):
    """Round the factors of every float32 matrix product to 10 bits, as a GPU may."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default) and args[0].dtype == torch.float32:
            args = [((factor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for factor in args]
        return operator(*args, **(kwargs or {}))


class Inexact(ReferenceBackend):
    def attend(self, *arguments: Any) -> Tensor:
        return super().attend(*arguments) * 1.001


class Skewed(Fusions):
    def __init__(self, factor: float) -> None:
        super().__init__(ReferenceBackend(), torch.float32)
        self.factor = factor

    def form(self, operation: Any, device: torch.device) -> Any:
        form = super().form(operation, device)
        return lambda *arguments: form(*arguments) * (self.factor if isinstance(operation, Norm) else 1)


def test_the_product_error_follows_the_present_settings() -> None:
    with TF32():
        assert 1e-4 < product_error(CPU) < 1e-3
    with torch.autocast("cpu"):
        assert 0 < product_error(CPU) < 1e-6


def test_tf32_does_not_fail_an_exact_kernel() -> None:
    backend = load_backend("cpu")
    with TF32():
        check_backend(backend, SPEC, 16, LENGTHS, Scoring(0.2))
        with pytest.raises(AssertionError):
            check_backend(Inexact(), SPEC, 16, LENGTHS, Scoring(0.2))


def test_the_fusions_tolerance_follows_the_products() -> None:
    with TF32():
        check_fusions(Skewed(1.0), SPEC, 16)
        with pytest.raises(AssertionError, match="off by"):
            check_fusions(Skewed(1.01), SPEC, 16)
    with pytest.raises(AssertionError, match="off by"):
        check_fusions(Skewed(1.0002), SPEC, 16)


def test_the_default_device_is_never_used() -> None:
    with torch.device("meta"):
        check_backend(ReferenceBackend(), SPEC, 16, LENGTHS, Scoring(0.2, sinks=torch.ones(4, device=CPU)), shared=32)
        check_copy(ReferenceBackend(), SPEC, 16)
        check_fusions(Fusions(ReferenceBackend(), torch.float32), SPEC, 16)
        assert product_error(CPU) < 1e-6


def test_a_shared_prefix_is_in_the_same_blocks() -> None:
    batch = make_problem(ReferenceBackend(), SPEC, 16, LENGTHS, shared=32).batch
    assert batch.shared_prefix_len == 32
    assert (batch.block_tables[0] == batch.block_tables[1]).tolist() == [True, True, False]
