"""Log-probabilities, grammars, scores and adapters on a GPU, while the host plans ahead."""

import pytest

from hf_paged import TextGenerator
from tests.gpu.support import check, graphs_of, on_gpu, pair
from tests.support import models
from tests.support.models import assert_route, byte_tokenizer, text_model
from tests.text.test_adapters import adapted


def test_settings_and_scores_are_those_of_the_cpu():
    paged = pair(text_model())[1]
    generators = [
        TextGenerator(model, byte_tokenizer(), max_new_tokens=6) for model in (paged, models.pair(text_model())[1])
    ]
    settings = [{"logprobs": 2}, {"regex": "[0-9]{3}", "logprobs": 0}, {"frequency_penalty": 2, "logprobs": 1}]
    for ours, theirs in zip(*(each.generate(["one", "two", "three"], settings) for each in generators), strict=True):
        assert ours.token_ids == theirs.token_ids and ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)
    for ours, theirs in zip(*(each.score("one", ["a", "bc", "def"]) for each in generators), strict=True):
        assert ours.token_logprobs == pytest.approx(theirs.token_logprobs, abs=1e-3)
    assert_route(paged, "continuous", "triton")


def test_adapters_under_graphs():
    stock, paged = pair(adapted())
    for names in (["a", "b", "__base__"], ["c", "__base__", "a"]):
        check(stock, paged, **on_gpu(9, 3, 5), adapter_names=names, max_new_tokens=5)
    assert graphs_of(paged.get_base_model())
