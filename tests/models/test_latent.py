"""A model whose cache holds latents has no more than those in the pool."""

import peft
import pytest
import torch
from transformers import DynamicCache

import hf_paged
from hf_paged.patches.compat import CACHE
from tests.support.models import assert_route, batch, check, count_fallbacks, pair, tiny, with_logits
from tests.sweep import kv_ratio

SIZES = {"kv_lora_rank": 20, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 10, "q_lora_rank": None}
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}


def deepseek(**settings):
    return tiny("deepseek_v3", **SIZES | {"num_key_value_heads": 4, "first_k_dense_replace": 2} | settings)


@torch.no_grad()
def stock_cache(model):
    return model(**batch(3), **{CACHE: DynamicCache()})[CACHE]


caches_latents = pytest.mark.skipif(
    stock_cache(deepseek()).layers[0].keys.shape[1] > 1, reason="this Transformers caches the expanded keys and values"
)


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
def test_stock_logits_from_stock_bytes(backend):
    stock, paged = pair(deepseek(), backend=backend, max_batch_tokens=16)
    check(stock, paged, "continuous", backend, **batch(21, 2), max_new_tokens=3)
    check(stock, paged, "lockstep", backend, **batch(9, 2), max_new_tokens=3, **WITH_LOGITS)
    assert kv_ratio(paged, stock_cache(stock)) == 1
    assert backend == "reference" or count_fallbacks(paged) == 0
    assert backend != "cpu" or hf_paged.stats(paged).fused > 0.99


def test_beams_swaps_and_prefixes():
    stock, paged = pair(deepseek(q_lora_rank=16), num_blocks=30, preemption="swap")
    for _ in range(2):
        check(stock, paged, **batch(40, 30, 7), num_beams=2)
    stats = hf_paged.stats(paged)
    assert stats.swapped_blocks and stats.cached_tokens and stats.invariant


def test_an_edit_of_the_expanding_weight_is_seen():
    stock, paged = pair(deepseek())
    before = check(stock, paged, **batch(9))
    for model in (stock, paged):
        model.model.layers[0].self_attn.kv_b_proj.weight.data.neg_()
    assert not torch.equal(check(stock, paged, **batch(9)), before)


def test_bfloat16_is_no_further_from_float32_than_stock():
    stock, paged = pair(deepseek(initializer_range=0.15).bfloat16())
    tokens, logits = with_logits(paged, **batch(*[30] * 8), max_new_tokens=6, min_new_tokens=6)
    assert_route(paged, "continuous")
    with torch.no_grad():
        theirs, expected = stock(tokens).logits[:, 29:-1].float(), stock.float()(tokens).logits[:, 29:-1]
    assert (torch.stack(logits, 1) - expected).square().mean() <= (theirs - expected).square().mean()


def test_autocast():
    stock, paged = pair(deepseek())
    with torch.autocast("cpu", torch.bfloat16):
        check(stock, paged, **batch(9, 2), max_new_tokens=1)
    assert count_fallbacks(paged) == 0


@caches_latents
@pytest.mark.parametrize(
    ("targets", "route"), [(["q_proj", "kv_a_proj_with_mqa"], "continuous"), (["kv_b_proj"], "cache")]
)
def test_lora_that_starts_at_zero_and_is_trained(targets, route):
    stock, paged = pair(peft.get_peft_model(deepseek(), peft.LoraConfig(r=2, target_modules=targets)).eval())
    for value in (0.0, 0.5):
        for model in (stock, paged):
            for name, parameter in model.named_parameters():
                if "lora_B" in name:
                    parameter.data.fill_(value)
        check(stock, paged, route, **batch(9, 2))
    assert route == "continuous" or "4.3 times the memory" in hf_paged.stats(paged).reason


@caches_latents
def test_a_gain_of_one_after_the_expansion_is_not_folded_away():
    class Gained(torch.nn.Sequential):
        def forward(self, x):
            return self[0](x) * self.gain

    model = deepseek()
    attention = model.model.layers[1].self_attn
    attention.kv_b_proj = Gained(attention.kv_b_proj)
    attention.kv_b_proj.gain = torch.nn.Parameter(torch.ones(88))
    check(*pair(model), "cache", **batch(9, 2))


def test_a_hook_on_the_expansion_sees_the_whole_context():
    stock, paged = pair(deepseek())
    shapes = []
    for model in (stock, paged):
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(
            lambda _, __, output: shapes.append(output.shape)
        )
    for model in (stock, paged):
        model.generate(**batch(9, 2), max_new_tokens=3, eos_token_id=None)
    assert shapes[:3] == shapes[3:]


def test_a_backend_with_no_latents_keeps_the_expansion():
    check(*pair(deepseek(), backend="virtual"), "continuous", "virtual", **batch(9, 2))
