"""Sampling draws from stock's distribution."""

from collections import Counter

import pytest
import torch
from scipy import stats
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from hf_paged.engine.decoding.sampler import INVALID, Sampler, draw
from tests.support.models import VOCAB, assert_route, batch, check, pair, tiny

WARPERS = [
    {"top_k": 0},
    {"top_k": 7, "temperature": 1.7},
    {"top_k": 0, "top_p": 0.8, "temperature": 1.5},
    {"top_k": 20, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.5},
    {"typical_p": 0.7, "eta_cutoff": 0.01, "epsilon_cutoff": 0.01},
]


@pytest.mark.parametrize("warpers", WARPERS, ids=str)
def test_first_tokens_follow_stock_probabilities(warpers):
    stock, paged = pair()
    arguments, count = batch(9) | warpers | {"do_sample": True, "max_new_tokens": 1}, 4000
    expected = stock.generate(**arguments, return_dict_in_generate=True, output_scores=True).scores[0][0].softmax(-1)
    torch.manual_seed(0)
    seen = paged.generate(**arguments, num_return_sequences=count)[:, -1].bincount(minlength=VOCAB)
    assert_route(paged, "continuous")
    assert not seen[expected == 0].any()
    common = expected * count >= 5
    observed, wanted = ([*x[common].tolist(), float(x[~common].sum()) + 1] for x in (seen, expected.double() * count))
    assert stats.chisquare(observed, wanted, sum_check=False).pvalue > 1e-3


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2, "temperature": 3.0}], ids=["sample", "beam"])
def test_whole_continuations_are_distributed_as_stock(mode):
    stock, paged = pair(tiny(initializer_range=0.15))
    inputs = {name: tensor.repeat(1000, 1) for name, tensor in batch(5).items()}
    arguments = inputs | mode | {"do_sample": True, "top_k": 4 if mode else 2, "max_new_tokens": 3}
    torch.manual_seed(0)
    counts = [Counter(map(tuple, model.generate(**arguments).tolist())) for model in (stock, paged)]
    assert_route(paged, "continuous")
    common = [row for row, count in (counts[0] + counts[1]).items() if count >= 10]
    assert len(common) > 4
    assert stats.chi2_contingency([[count[row] for row in common] for count in counts]).pvalue > 1e-3


def test_lockstep_gives_stock_samples():
    check(*pair(route="lockstep"), "lockstep", **batch(9, 4), do_sample=True, num_return_sequences=2)


@pytest.mark.parametrize("top_k", [None, 50])
def test_the_picker_keeps_the_tokens_that_the_warpers_keep(top_k):
    scores = (torch.randn(6, 5000, generator=torch.Generator().manual_seed(0)) * 3).bfloat16().float()  # with ties
    expected = scores
    for warper in (
        TemperatureLogitsWarper(0.8),
        TopKLogitsWarper(top_k or 5000),
        TopPLogitsWarper(0.9),
        MinPLogitsWarper(1e-3),
    ):
        expected = warper(None, expected)
    weights = Sampler(0.8, top_k, 0.9, 1e-3).weights(scores)
    actual = weights / weights.sum(-1, keepdim=True)
    torch.testing.assert_close(actual.sort().values, expected.softmax(-1).sort().values)


def test_a_token_of_no_weight_is_never_drawn():
    weights = torch.zeros(4, 1000)
    weights[:3, [300, 700]] = 1.0
    assert draw(weights, torch.tensor([0.0, 0.5, 1.0, 0.3]).double()).tolist() == [300, 700, 700, INVALID]


def test_nan_scores_are_an_error():
    _, paged = pair()
    with pytest.raises(RuntimeError, match="row 0"):
        paged.generate(**batch(4), do_sample=True, max_new_tokens=2, suppress_tokens=list(range(VOCAB)))
