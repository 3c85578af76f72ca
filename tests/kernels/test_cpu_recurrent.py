"""The CPU's convolution and delta rule against their plain forms in float64, on states that lie apart in a pool."""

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


def run(fusions, operation, inputs, states, slots=SLOTS):
    starts, lengths = [0, *accumulate(new for new, _ in LENGTHS)], [length for _, length in LENGTHS]
    starts, lengths, slots = (torch.tensor(each, dtype=torch.int32) for each in (starts, lengths, slots))
    step = Step(lambda _: (LayerKV(states, states), Batch(starts, lengths, slots[:, None], slots, 16, 21, 0)), {})
    segment = fusions.compile([operation], [operation.output], states.device)
    return segment([inputs[rows] for rows in segment.inputs], int(starts[-1]), step)[0]


def check(operation, dtype):
    """A sequence that starts finds NaN in its block, and the blocks of no sequence must stay as they are."""
    inputs = {rows: torch.randn(30, rows.width) for rows in operation.sources}
    if isinstance(operation, DeltaRule):
        inputs[operation.log_decay], inputs[operation.beta] = (
            -inputs[operation.log_decay].abs(),
            inputs[operation.beta].sigmoid(),
        )
    pool = torch.randn(7, 3, *operation.state_shape)
    pool[[0, 2], 1] = torch.nan
    exact = pool.double()
    actual, expected = run(native(dtype), operation, inputs, pool[:, 1]), run(PLAIN, operation, inputs, exact[:, 1])
    torch.testing.assert_close((actual, pool), (expected.float(), exact.float()), atol=2e-5, rtol=1e-5)
    with pytest.raises(ValueError, match="does not suit"):
        run(native(dtype), operation, inputs, pool[:, 1], [7, *SLOTS[1:]])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "taps", "has_bias"), [(64, 4, False), (5, 3, True), (2100, 2, True), (19, 1, False)])
def test_convolution(dtype, width, taps, has_bias, threads):  # noqa: F811
    table = {"weight": torch.randn(width, 1, taps).to(dtype), "bias": torch.randn(width).to(dtype)}
    weights = Weight.at(table, "weight"), Weight.at(table, "bias") if has_bias else None
    check(Convolution(Rows(width, torch.float32), Rows(width, torch.float32), *weights, 0), dtype)


@pytest.mark.parametrize(
    ("key_heads", "heads", "key_dim", "value_dim"), [(2, 4, 128, 128), (3, 3, 12, 21), (1, 1, 4, 2)]
)
def test_delta_rule(key_heads, heads, key_dim, value_dim, threads):  # noqa: F811
    widths = heads * value_dim, key_heads * key_dim, key_heads * key_dim, heads * value_dim, heads, heads
    check(DeltaRule(*(Rows(width, torch.float32) for width in widths), (heads, key_dim, value_dim), 0), torch.float32)
