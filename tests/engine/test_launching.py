"""What makes a GPU step launch-free, without a GPU: buckets, and planning ahead."""

import pytest
import torch

import hf_paged
from hf_paged.engine import model_runner
from hf_paged.engine.cuda.buckets import round_up
from hf_paged.engine.forward_batch import BatchKey
from hf_paged.engine.request_table import PendingTokens
from tests import differential
from tests.support.models import batch, check, pair
from tests.support.sweeps import share

ENDLESS = {"eos_token_id": 999, "max_new_tokens": 16}


@pytest.fixture
def overlapped(monkeypatch):
    settled, settle = [], PendingTokens.settle
    monkeypatch.setattr(model_runner, "OVERLAPPED_DEVICES", {"cpu"})
    monkeypatch.setattr(PendingTokens, "settle", lambda *arguments: settled.append(1) or settle(*arguments))
    return settled


@pytest.mark.parametrize(("steps", "most"), [(4, 25), (2, 16)])
def test_buckets_are_few_and_large_enough(steps, most):
    buckets = {count: round_up(count, steps) for count in range(1, 1025)}
    assert all(count <= size <= max(count + 15, count * (1 + 1 / steps)) for count, size in buckets.items())
    assert len(set(buckets.values())) <= most


def test_drawn_calls_with_planning_ahead(overlapped):
    for seed in share(range(100, 125)):
        differential.run_setup(seed)
    assert overlapped


@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_planning_ahead_keeps_samples_and_prefixes(preemption, request):
    def run():
        stock, paged = pair(num_blocks=12, preemption=preemption)
        torch.manual_seed(0)
        samples = paged.generate(**batch(9, 2, 5), max_new_tokens=20, do_sample=True, eos_token_id=list(range(2, 7)))
        assert hf_paged.stats(paged).blocks_in_use == 0
        check(stock, paged, input_ids=samples[:1, :12], attention_mask=torch.ones(1, 12))
        return samples

    expected, settled = run(), request.getfixturevalue("overlapped")
    assert torch.equal(run(), expected)
    assert settled


def test_a_failed_step_withdraws_its_placeholders(overlapped, monkeypatch):
    stock, paged = pair()
    run, steps = BatchKey.run, iter(range(99))

    def failing(*arguments):
        if next(steps) == 3:
            raise torch.OutOfMemoryError
        return run(*arguments)

    monkeypatch.setattr(BatchKey, "run", failing)
    check(stock, paged, **batch(9, 2, 5), **ENDLESS)
