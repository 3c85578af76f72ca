"""The CPU kernels read torchao's int8 weights in place."""

import copy

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, TorchAoConfig

import hf_paged
from tests import invariance
from tests.support.models import assert_route, batch, check, count_fallbacks, pair, tiny, with_logits

torchao = pytest.importorskip("torchao.quantization")
pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = {"hidden_size": 80, "intermediate_size": 200, "head_dim": 16, "initializer_range": 0.15}


def quantized(model, **settings):
    torchao.quantize_(model, torchao.Int8WeightOnlyConfig(**settings))
    return model


def with_biases():
    model = tiny(attention_bias=True, mlp_bias=True, **SIZES)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.2)
    return model


def assert_fused(model):
    assert hf_paged.stats(model).fused > 0.95
    assert count_fallbacks(model) == 0


@pytest.mark.parametrize("lengths", [(1,), (7, 2), (40, 9, 130), (3,) * 20])
@pytest.mark.parametrize("build", [with_biases, lambda: tiny(tie_word_embeddings=True, **SIZES)])
def test_stock_tokens_and_logits(build, lengths):
    stock, paged = pair(quantized(build()))
    check(stock, paged, **batch(*lengths), output_logits=True, return_dict_in_generate=True, route="lockstep")
    check(stock, paged, **batch(*lengths))
    assert_fused(paged)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_same_bits_in_any_batch(dtype):
    assert invariance.run_setup(0, "int8", dtype, cases=4)["cases"] == 4


def test_bfloat16_is_no_further_from_float32_than_stock():
    stock, paged = pair(quantized(with_biases().bfloat16()))
    exact = with_biases().bfloat16().float()
    for ours, theirs in zip(exact.modules(), stock.modules(), strict=True):
        if isinstance(ours, torch.nn.Linear):
            ours.weight.data = theirs.weight.qdata * theirs.weight.scale.float().view(-1, 1)
    inputs = batch(*[30] * 8)
    tokens, logits = with_logits(paged, **inputs, max_new_tokens=6, min_new_tokens=6)
    assert_route(paged, "continuous")
    assert_fused(paged)
    with torch.no_grad():
        expected, theirs = (model(tokens).logits[:, 29:-1].float() for model in (exact, stock))
    assert (torch.stack(logits, 1) - expected).square().mean() <= (theirs - expected).square().mean()


def test_a_model_that_is_quantized_as_it_loads(tmp_path):
    tiny(**SIZES).save_pretrained(tmp_path)
    config = TorchAoConfig(torchao.Int8WeightOnlyConfig())
    stock, paged = pair(AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config))
    check(stock, paged, **batch(40, 9))
    assert_fused(paged)


def test_lora_on_int8(tmp_path):
    tiny(**SIZES).save_pretrained(tmp_path)
    config = TorchAoConfig(torchao.Int8WeightOnlyConfig())
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    lora = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    stock, paged = pair(peft.get_peft_model(model, lora).eval())
    check(stock, paged, **batch(40, 9))
    assert_fused(paged)


def test_quantizing_an_enabled_model_and_replacing_its_weights():
    stock, paged = pair(tiny(**SIZES))
    other = quantized(tiny(seed=1, **SIZES)).state_dict()
    by_groups = quantized(tiny(seed=2, **SIZES), granularity=torchao.PerGroup(8)).state_dict()
    changes = [
        quantized,
        lambda model: model.load_state_dict(other),
        lambda model: model.lm_head.weight.qdata.neg_(),
        lambda model: setattr(model.lm_head.weight, "scale", -model.lm_head.weight.scale),
        lambda model: model.load_state_dict(copy.deepcopy(by_groups), assign=True),
    ]
    before = check(stock, paged, **batch(40, 9))
    for change in changes:
        for model in (stock, paged):
            change(model)
        after = check(stock, paged, **batch(40, 9))
        assert change is quantized or not torch.equal(after, before)
        assert (hf_paged.stats(paged).fused > 0.95) == (change is not changes[-1])
        before = after
