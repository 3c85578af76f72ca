"""Libraries built on `generate`, unchanged, on an enabled model. They need `pip install -e .[dev,clients]`."""

import copy

import pytest
import torch

import hf_paged
from benchmarks import clients
from tests.support.models import assert_route, byte_tokenizer, pair, text_model

PROBLEMS = [(f"What is {n} and {n}?", f"It is {2 * n}.") for n in range(8)]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_lm_eval(batch_size, tmp_path):
    pytest.importorskip("lm_eval")
    stock, paged = pair(text_model())
    expected, actual = (
        clients.evaluate(model, byte_tokenizer(pad=True), PROBLEMS, tmp_path, batch_size, shots=2, max_new_tokens=8)
        for model in (stock, paged)
    )
    assert actual == expected
    assert any(expected)
    assert_route(paged, "lockstep")
    assert hf_paged.stats(paged).cached_tokens > 0


def test_grpo(tmp_path):
    pytest.importorskip("trl")
    questions = [question for question, _ in PROBLEMS]

    def train(model):
        rollouts = clients.train_grpo(model, byte_tokenizer(pad=True), questions, tmp_path, steps=3, max_new_tokens=8)
        return [rollout.tokens for rollout in rollouts]

    stock, exact = pair(text_model(), route="lockstep")
    fast, before = hf_paged.enable(copy.deepcopy(stock), block_size=4), copy.deepcopy(stock)
    assert train(exact) == train(stock)
    assert_route(exact, "lockstep")
    torch.testing.assert_close(exact.state_dict(), stock.state_dict())
    assert not torch.equal(stock.lm_head.weight, before.lm_head.weight)

    assert len(train(fast)) == 3
    assert_route(fast, "continuous")
    stats = hf_paged.stats(fast)
    assert stats.computed_tokens < stats.prompt_tokens + stats.generated_tokens - 3 * 7 * 10  # each prompt once


def test_grpo_with_lora_under_autocast_stays_fused(tmp_path):
    pytest.importorskip("trl")
    paged, questions = hf_paged.enable(text_model()), [question for question, _ in PROBLEMS]
    rollouts = clients.train_grpo(paged, byte_tokenizer(pad=True), questions, tmp_path, 3, 8, has_lora=True)
    assert len(rollouts) == 3
    assert_route(paged, "continuous")
    assert hf_paged.stats(paged).fused == 1
    assert any("lora_B" in name and weight.any() for name, weight in paged.named_parameters())


def test_xgrammar():
    xgrammar = pytest.importorskip("xgrammar")
    stock, paged = pair(text_model(), num_blocks=10)
    tokenizer = byte_tokenizer(pad=True)
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=259))
    grammar = compiler.compile_regex(r"[0-9]{3}-[a-z]{2,6}")
    inputs = tokenizer(["a code:", "another code, please:", "x"], return_tensors="pt", padding=True)
    expected, actual = (
        model.generate(**inputs, max_new_tokens=12, logits_processor=[xgrammar.contrib.hf.LogitsProcessor(grammar)])
        for model in (stock, paged)
    )
    assert torch.equal(actual, expected)
    assert tokenizer.decode(actual[0, 21:24]).isdigit()
    assert_route(paged, "lockstep")
    assert hf_paged.stats(paged).preemptions
