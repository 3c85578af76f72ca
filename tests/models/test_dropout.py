"""Dropout that is active in train mode stays on the kernels. Each row draws its own, as in stock."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from scipy import stats

import hf_paged
from tests.support.models import assert_route, batch, check, count_fallbacks, padded, pair, prompts, tiny

NONE = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
LORA = LoraConfig(r=4, lora_dropout=0.3, target_modules="all-linear", init_lora_weights=False)
MODELS = {
    "modules": lambda: tiny("gpt2", **NONE | {"resid_pdrop": 0.1}),
    "attention": lambda: tiny(attention_dropout=0.2),
    "eager attention": lambda: tiny("gpt2", attention="eager", **NONE | {"attn_pdrop": 0.2}),
    "lora": lambda: get_peft_model(tiny(), LORA),
}
SAME_ROWS = padded(prompts(11) * 400)


@pytest.mark.sweep
@pytest.mark.parametrize(("kind", "backend"), [*((kind, "cpu") for kind in MODELS), ("attention", "reference")])
def test_logits_are_distributed_as_stocks(kind, backend):
    stock, paged = pair(MODELS[kind]().train(), backend=backend)
    torch.manual_seed(0)
    call = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    expected, actual = (model.generate(**SAME_ROWS, **call).logits[0] for model in (stock, paged))
    assert_route(paged, "lockstep", backend)
    assert len(actual.unique(dim=0)) == len(actual)
    assert stats.ks_2samp(actual.numpy(), expected.numpy()).pvalue.min() > 1e-5
    assert 0.9 < actual.std(0).mean() / expected.std(0).mean() < 1.1
    if backend == "cpu":
        assert hf_paged.stats(paged).fused > 0.98
        assert count_fallbacks(paged) == 0


@pytest.mark.sweep
@pytest.mark.parametrize("kind", MODELS)
def test_no_row_shares_kv_and_eval_mode_is_exact_again(kind):
    stock, paged = pair(MODELS[kind]().eval())
    inputs = padded(prompts(21) * 8)
    check(stock, paged, **inputs)
    before = hf_paged.stats(paged).cached_tokens
    outputs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        outputs.append(paged.train().generate(**inputs, max_new_tokens=12, min_new_tokens=12))
        assert_route(paged, "continuous")
    assert hf_paged.stats(paged).cached_tokens == before
    assert len(outputs[0].unique(dim=0)) > 4
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])
    check(stock, paged.eval(), **inputs)


def test_the_lockstep_option_still_repeats_stocks_draws():
    check(*pair(tiny("gpt2").train(), route="lockstep"), "cache", **batch(9, 4), do_sample=True)


def test_a_backend_without_attention_dropout_steps_down():
    stock, paged = pair(tiny(attention_dropout=0.2).train(), backend="flex", block_size=16)
    check(stock, paged, "cache", **batch(9, 4))
    assert "attention dropout" in hf_paged.stats(paged).reason


def test_other_random_numbers_step_down():
    stock, paged = pair(tiny("mixtral", router_jitter_noise=0.3, num_local_experts=2).train())
    check(stock, paged, "cache", **batch(9, 4))
    assert "other than by dropout" in hf_paged.stats(paged).reason
