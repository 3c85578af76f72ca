"""Sampling draws from stock's distribution."""

import functools
from collections import Counter

import pytest
import torch
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from hf_paged.engine.decoding.sampler import INVALID, draw, sample
from hf_paged.kernels.interface import Draws, Warpers
from tests.support.models import VOCAB, assert_route, batch, check, pair, tiny

WARPERS = [
    {"top_k": 0},
    {"top_k": 7, "temperature": 1.7},
    {"top_k": 0, "top_p": 0.8, "temperature": 1.5},
    {"top_k": 20, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.5},
    {"typical_p": 0.7, "eta_cutoff": 0.01, "epsilon_cutoff": 0.01},
]


@pytest.mark.sweep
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


SCORES = {
    "distinct": lambda normal: normal * 3,
    "a few ties": lambda normal: (normal * 3).bfloat16(),
    "many ties": lambda normal: normal.round(),
    "a plateau": lambda normal: normal.clamp_max(0.5),
    "few allowed": lambda normal: normal.masked_fill(normal < 2.5, -torch.inf),
}


@pytest.mark.sweep
@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize("top_k", [None, 1, 50])
@pytest.mark.parametrize(("top_p", "min_p"), [(None, None), (0.9137, 1e-3), (0.3137, None), (None, 0.3), (0.0, None)])
def test_a_draw_inverts_the_distribution_that_the_warpers_leave(kind, top_k, top_p, min_p, monkeypatch):
    monkeypatch.setattr(torch, "sort", functools.partial(torch.sort, stable=True))  # stock leaves ties' order open
    scores = SCORES[kind](torch.randn(1, 1500, generator=torch.Generator().manual_seed(0)))
    warpers = [TemperatureLogitsWarper(0.8), TopKLogitsWarper(top_k or 1500)]
    warpers += [TopPLogitsWarper(top_p)] if top_p is not None else []
    warpers += [MinPLogitsWarper(min_p)] if min_p else []
    chances = LogitsProcessorList(warpers)(None, scores.double()).softmax(-1)[0]
    tokens = (chances > 1e-5).nonzero()[:, 0]
    places = (chances.cumsum(0) - chances / 2)[tokens]
    own = [Warpers(0.8, top_k or 0, 1.0 if top_p is None else top_p, min_p or 0.0)] * len(tokens)
    bits = [int(place * 2**53) for place in places.tolist()]
    for others in ([], [Warpers(3.0, 70, 0.5), Warpers(0.1, min_p=0.5)]):  # which change nothing for these rows
        drawn = sample(scores.expand(len(others + own), -1), Draws([0] * len(others) + bits, others + own))
        assert drawn.tolist()[len(others) :] == tokens.tolist()


@pytest.mark.parametrize("warpers", [Warpers(), Warpers(0.7, 5), Warpers(0.7, 5, 0.9, 0.1)], ids=str)
def test_scores_with_no_distribution_give_no_token(warpers):
    scores = torch.arange(300.0).repeat(4, 1)
    scores[0, 7], scores[1, 7], scores[2], scores[3, 7] = torch.nan, torch.inf, -torch.inf, 999
    assert sample(scores, Draws([1 << 52] * 4, [warpers] * 4)).tolist() == [INVALID, INVALID, INVALID, 7]


def test_with_top_k_only_the_search_and_the_count_of_ties_read_all_scores():
    scores, passes = torch.randn(4, 64 * 128), []

    class Passes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not func.is_view and any(torch.is_tensor(x) and x.nbytes >= scores.nbytes for x in args):
                passes.append(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    with Passes():
        sample(scores, Draws([1 << 52] * 4, [Warpers(0.7, 50, 0.9, 0.01)] * 4))
    assert passes == ["topk", "eq"]


def test_a_token_of_no_weight_is_never_drawn():
    weights = torch.zeros(4, 1000)
    weights[:3, [300, 700]] = 1.0
    assert draw(weights, torch.tensor([0.0, 0.5, 1.0, 0.3]).double()).tolist() == [300, 700, 700, INVALID]


def test_nan_scores_are_an_error():
    _, paged = pair()
    with pytest.raises(RuntimeError, match="row 0"):
        paged.generate(**batch(4), do_sample=True, max_new_tokens=2, suppress_tokens=list(range(VOCAB)))
