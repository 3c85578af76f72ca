"""The convolution and the delta rule against their plain forms in float64, on states that lie apart in a pool."""

from itertools import accumulate

import pytest
import torch

from hf_paged.kernels.fused import Convolution, DeltaRule, Rows, Step, Weight
from hf_paged.kernels.interface import Batch, LayerKV
from tests.kernels.cpu_support import native
from tests.kernels.operations import DTYPES, PLAIN
from tests.kernels.test_cpu_fusions import threads  # noqa: F401

LENGTHS = [(1, 9), (21, 21), (1, 1), (2, 7), (5, 40)]  # the new tokens of each sequence, and all of them
SLOTS = [5, 0, 2, 6, 3]
GPU = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CONVOLUTIONS = [(64, 4, False), (5, 3, True), (2100, 2, True), (19, 1, False)]
DELTA_RULES = [(2, 4, 128, 128), (3, 3, 12, 21), (1, 1, 4, 2)]


def convolution(width, taps, has_bias, dtype, device):
    table = {"weight": torch.randn(width, 1, taps).to(device, dtype), "bias": torch.randn(width).to(device, dtype)}
    weights = Weight.at(table, "weight"), Weight.at(table, "bias") if has_bias else None
    return Convolution(Rows(width, torch.float32), Rows(width, torch.float32), *weights, 0)


def delta_rule(key_heads, heads, key_dim, value_dim):
    widths = heads * value_dim, key_heads * key_dim, key_heads * key_dim, heads * value_dim, heads, heads
    return DeltaRule(*(Rows(width, torch.float32) for width in widths), (heads, key_dim, value_dim), 0)


def run(fusions, operation, inputs, states, slots=SLOTS):
    starts, lengths = [0, *accumulate(new for new, _ in LENGTHS)], [length for _, length in LENGTHS]
    starts, lengths, slots = (
        torch.tensor(each, dtype=torch.int32).to(states.device) for each in (starts, lengths, slots)
    )
    step = Step(lambda _: (LayerKV(states, states), Batch(starts, lengths, slots[:, None], slots, 16, 21, 0)), {})
    segment = fusions.compile([operation], [operation.output], states.device)
    return segment([inputs[rows] for rows in segment.inputs], 30, step)[0]


def check(fusions, operation, device="cpu"):
    """A sequence that starts finds NaN in its block, and the blocks of no sequence must stay as they are."""
    inputs = {rows: torch.randn(30, rows.width, device=device) for rows in operation.sources}
    if isinstance(operation, DeltaRule):
        inputs[operation.log_decay], inputs[operation.beta] = (
            -inputs[operation.log_decay].abs(),
            inputs[operation.beta].sigmoid(),
        )
    pool = torch.randn(7, 3, *operation.state_shape, device=device)
    pool[[0, 2], 1] = torch.nan
    exact = pool.double()
    actual, expected = run(fusions, operation, inputs, pool[:, 1]), run(PLAIN, operation, inputs, exact[:, 1])
    torch.testing.assert_close((actual, pool), (expected.float(), exact.float()), atol=2e-5, rtol=1e-5)
    return inputs, pool


def check_on_cpu(operation, dtype):
    inputs, pool = check(native(dtype), operation)
    with pytest.raises(ValueError, match="does not suit"):
        run(native(dtype), operation, inputs, pool[:, 1], [7, *SLOTS[1:]])


def check_on_triton(operation, dtype):
    """Rows of padding, which have no block, write no state."""
    module = pytest.importorskip("hf_paged.kernels.triton.fusions")
    fusions = module.TritonFusions(module.TritonBackend(), dtype)
    inputs, pool = check(fusions, operation, GPU)
    before = pool.clone()
    assert run(fusions, operation, inputs, pool[1:, 1], [-1] * len(SLOTS)).isfinite().all()
    assert torch.equal(pool, before)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", CONVOLUTIONS, ids=str)
def test_convolution(dtype, sizes, threads):  # noqa: F811
    check_on_cpu(convolution(*sizes, dtype, "cpu"), dtype)


@pytest.mark.parametrize("sizes", DELTA_RULES, ids=str)
def test_delta_rule(sizes, threads):  # noqa: F811
    check_on_cpu(delta_rule(*sizes), torch.float32)


@pytest.mark.parametrize("sizes", [(130, 8, True), *CONVOLUTIONS[::3], CONVOLUTIONS[1]], ids=str)
def test_tritons_convolution(sizes):
    check_on_triton(convolution(*sizes, torch.bfloat16, GPU), torch.bfloat16)


@pytest.mark.parametrize("sizes", [(1, 2, 16, 8), *DELTA_RULES[GPU.type == "cpu" :]], ids=str)
def test_tritons_delta_rule(sizes):
    check_on_triton(delta_rule(*sizes), torch.float32)
