"""The Triton fusions against the PyTorch forms that define them."""

import pytest
import torch
from torch import Tensor

pytest.importorskip("triton")

from hf_paged.kernels.conformance import TOLERANCE, make_problem, with_addresses
from hf_paged.kernels.fused import Activation, DecoderBlock, Fusions, GatedMLP, Linear, Norm
from hf_paged.kernels.interface import LayerKV, LayerSpec, Scoring
from hf_paged.kernels.reference import ReferenceBackend
from hf_paged.kernels.triton.backend import TritonBackend
from hf_paged.kernels.triton.fusions import TritonFusions

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FUSED, PLAIN = TritonFusions(TritonBackend()), Fusions(ReferenceBackend())

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def seed() -> None:
    torch.manual_seed(0)


def normal(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape).to(DEVICE, dtype)


def linear(dtype: torch.dtype, outputs: int, inputs: int) -> Linear:
    return Linear(normal(dtype, outputs, inputs) * inputs**-0.5, normal(dtype, outputs) * 0.1)


def assert_rounds_alike(actual: Tensor, expected: Tensor) -> None:
    """In half precision nearly every element is identical: only the float32 arithmetic in between may differ."""
    tolerance = TOLERANCE.get(expected.dtype, 1e-5)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)
    if expected.dtype != torch.float32:
        assert (actual != expected)[~expected.isnan()].float().mean() < 0.02


@pytest.mark.parametrize("weight_offset", [False, True])
@pytest.mark.parametrize("shape", [(70, 24), (2, 2500)], ids=str)
def test_rms_norm(dtype: torch.dtype, shape: tuple[int, int], weight_offset: bool) -> None:
    x = normal(dtype, *shape) * 300  # the squares overflow float16
    norm = Norm(torch.nn.Parameter(normal(dtype, shape[1])), 1e-5, weight_offset)
    assert_rounds_alike(FUSED.rms_norm(x, norm), PLAIN.rms_norm(x, norm))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated_activation(dtype: torch.dtype, activation: Activation) -> None:
    identity = Linear(torch.eye(2100, dtype=dtype, device=DEVICE), None)
    mlp = GatedMLP(linear(dtype, 2100, 8), linear(dtype, 2100, 8), identity, activation)
    x = normal(dtype, 2, 8)
    x[1] *= 30
    assert_rounds_alike(FUSED.gated_mlp(x, mlp), PLAIN.gated_mlp(x, mlp))


@pytest.mark.parametrize(("head_dim", "head_norms"), [(64, None), (12, "plain"), (80, "weight_offset")])
def test_decoder_block(dtype: torch.dtype, head_dim: int, head_norms: str | None) -> None:
    def norm(size: int) -> Norm:
        return Norm(normal(dtype, size) * 0.5, 1e-6, head_norms == "weight_offset")

    hidden, heads, kv_heads = 40, 4, 2
    block = DecoderBlock(
        attention_norm=norm(hidden),
        query=linear(dtype, heads * head_dim, hidden),
        key=linear(dtype, kv_heads * head_dim, hidden),
        value=linear(dtype, kv_heads * head_dim, hidden),
        query_norm=norm(head_dim) if head_norms else None,
        key_norm=norm(head_dim) if head_norms else None,
        output=linear(dtype, hidden, heads * head_dim),
        mlp_norm=norm(hidden),
        mlp=GatedMLP(linear(dtype, 56, hidden), linear(dtype, 56, hidden), linear(dtype, hidden, 56), "silu"),
        head_dim=head_dim,
        scoring=Scoring(head_dim**-0.5),
    )
    spec = LayerSpec(heads, kv_heads, head_dim, head_dim, dtype, DEVICE)
    problem = make_problem(FUSED.backend, spec, 4, [(9, 11), (1, 6), (1, 1)])
    problem.batch.slots[-1] = -1  # a padding row; the reference reads NaN for it
    expected_kv = LayerKV(*(pool.clone() for pool in problem.kv))
    x, angles = normal(dtype, 11, hidden), normal(dtype, 11, head_dim)
    original = x.clone()

    expected = PLAIN.decoder_block(x, block, angles.cos(), angles.sin(), expected_kv, problem.batch)
    problem.batch.context_lens[-1] = 0
    moved = with_addresses(*(pool.new_empty_strided(pool.shape, pool.stride()).copy_(pool) for pool in problem.kv))
    problem.kv.addresses.copy_(moved.addresses)  # the kernels must go by the table, and not by the tensors
    actual = FUSED.decoder_block(x, block, angles.cos(), angles.sin(), problem.kv, problem.batch)

    tolerance = TOLERANCE.get(dtype, 5e-5)
    torch.testing.assert_close(actual[:-1], expected[:-1], atol=tolerance, rtol=tolerance)
    assert actual[-1].isfinite().all()
    assert torch.equal(x, original)
    for actual_pool, expected_pool in zip(moved, expected_kv, strict=True):
        assert_rounds_alike(actual_pool, expected_pool)
