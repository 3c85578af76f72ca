"""Attention dropout clears each weight on its own, and scales up the others."""

import pytest
import torch

from hf_paged.kernels.conformance import make_problem
from hf_paged.kernels.interface import LayerSpec, Scoring
from hf_paged.kernels.selection import load_backend

KEYS, CHANCE = 192, 0.25


@pytest.mark.sweep
@pytest.mark.parametrize("new", [1, 12])
@pytest.mark.parametrize("name", ["cpu", "reference", "triton"])
def test_the_weights_that_are_left(name, new):
    """Scores are equal and each value names its key, so an output is a row of weights."""
    if name == "triton":
        pytest.importorskip("triton")
    device = torch.device("cuda" if name == "triton" and torch.cuda.is_available() else "cpu")
    backend = load_backend(name)
    problem = make_problem(backend, LayerSpec(4, 2, 16, KEYS, torch.float32, device), 16, [(new, KEYS)] * 2)
    backend.write(problem.kv, problem.key, problem.value, problem.batch)
    for table in problem.batch.block_tables:
        backend.by_token(problem.kv).values[table] = torch.eye(KEYS, device=device).view(-1, 16, 1, KEYS)

    def weights(seed):
        torch.manual_seed(seed)
        return backend.attend(problem.query * 0, problem.kv, problem.batch, Scoring(1.0, dropout=CHANCE)).cpu()

    first, seen = weights(0), torch.arange(KEYS - new + 1, KEYS + 1).repeat(2)[:, None, None]
    assert torch.equal(first, weights(0))
    is_kept = first != 0
    assert not (is_kept & (torch.arange(KEYS) >= seen)).any()
    torch.testing.assert_close(first, is_kept / (seen * (1 - CHANCE)))
    masks = torch.cat([is_kept, weights(1) != 0])[..., : KEYS - new].flatten(0, 1).float()
    assert abs(masks.mean() - (1 - CHANCE)) < 0.03
    assert (torch.corrcoef(masks) - torch.eye(len(masks))).abs().max() < 0.4
