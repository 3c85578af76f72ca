"""Samples, beams, the prefix cache, preemption and sliding windows."""

import contextlib
import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

import hf_paged
from hf_paged.engine.memory import arena, kv_cache, layer_group
from tests.support.models import assert_route, batch, check, padded, pair, prompts, tiny

ENDLESS = {"eos_token_id": 999}
MIXED = {"model_type": "gemma2", "sliding_window": 5, "attention": "eager"}
MODES = {
    "greedy": {},
    "sample": {"do_sample": True, "num_return_sequences": 3, "top_k": 0},
    "beam": {"num_beams": 3, "num_return_sequences": 2},
    "sampled beam": {"num_beams": 2, "do_sample": True},
    "lockstep": {"do_sample": True, "logits_processor": [lambda ids, scores: scores]},
}


def seeded(model, **arguments):
    torch.manual_seed(1)
    return model.generate(**arguments)


@pytest.mark.sweep
@pytest.mark.parametrize("preemption", ["recompute", "swap", "auto"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("settings", [{}, MIXED], ids=["full", "mixed"])
def test_a_tight_pool_gives_the_same_tokens(settings, mode, preemption):
    stock, roomy = pair(tiny(**settings))
    limit = 30 if settings else 22
    tight = hf_paged.enable(copy.deepcopy(stock), block_size=4, num_blocks=limit, preemption=preemption)
    arguments = batch(9, 3, 10, 6, 7, 10) | MODES[mode] | ENDLESS | {"max_new_tokens": 15}
    expected = seeded(roomy, **arguments)
    assert torch.equal(seeded(tight, **arguments), expected)
    if "sample" not in mode:
        assert torch.equal(seeded(stock, **arguments), expected)
    assert_route(tight, "lockstep" if mode == "lockstep" else "continuous")
    stats = hf_paged.stats(tight)
    assert stats.preemptions > hf_paged.stats(roomy).preemptions == 0
    assert (stats.swapped_blocks > 0) == (preemption != "recompute")
    assert stats.peak_blocks <= limit
    assert stats.blocks_in_use == 0


def test_swapping_between_ordinary_tensors_as_on_a_gpu(monkeypatch):
    for module in (arena, layer_group):
        monkeypatch.setattr(module, "can_map", lambda device: False)
    stock, paged = pair(num_blocks=22, preemption="swap")
    check(stock, paged, **batch(9, 3, 10, 6, 7), num_beams=3, **ENDLESS)
    assert hf_paged.stats(paged).swapped_blocks
    assert len(paged._hf_paged.runtime._engine.runner.kv_cache.groups[0].arenas) == 4


def test_two_short_prompts_in_a_pool_of_32_tokens():
    stock, paged = pair(num_blocks=8)
    check(stock, paged, **batch(3, 3), max_new_tokens=20, **ENDLESS)
    assert hf_paged.stats(paged).preemptions


@pytest.mark.parametrize(("preemption", "swaps"), [("auto", True), ("recompute", False)])
def test_preemption_swaps_unless_told_not_to(preemption, swaps):
    stock, paged = pair(num_blocks=8, preemption=preemption)
    check(stock, paged, **batch(3, 3), max_new_tokens=20, **ENDLESS)
    assert bool(hf_paged.stats(paged).swapped_blocks) == swaps


@pytest.mark.sweep
@pytest.mark.parametrize("route", ["auto", "lockstep"])
@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("as_rows", [True, False])
def test_samples_compute_their_prompt_once(as_rows, prefix_cache, route):
    _, paged = pair(block_size=16, prefix_cache=prefix_cache, route=route)
    arguments = padded(prompts(64) * 8) if as_rows else batch(64) | {"num_return_sequences": 8}
    arguments |= ENDLESS | {"do_sample": True, "max_new_tokens": 5, "temperature": 2.0}
    samples = seeded(paged, **arguments)
    stats = hf_paged.stats(paged)
    assert (stats.computed_tokens, stats.peak_blocks) == (64 + 8 * 4, 4 + 8)
    assert len(set(map(tuple, samples.tolist()))) == 8
    assert torch.equal(seeded(paged, **arguments), samples)
    assert not torch.equal(paged.generate(**arguments), samples)


@pytest.mark.parametrize("max_batch_tokens", [None, 24])
def test_rows_of_one_cold_call_compute_a_common_prefix_once(max_batch_tokens):
    stock, paged = pair(block_size=16, max_batch_tokens=max_batch_tokens)
    check(stock, paged, **padded([prompts(64)[0] + [row + 3, 7] for row in range(8)]), max_new_tokens=1)
    stats = hf_paged.stats(paged)
    assert (stats.computed_tokens, stats.cached_tokens) == (64 + 8 * 2, 7 * 64)


@pytest.mark.sweep
@pytest.mark.parametrize("early_stopping", [True, False, "never"])
@pytest.mark.parametrize("length_penalty", [2.0, 0.0, -1.0])
def test_beams(length_penalty, early_stopping):
    stock, paged = pair()
    arguments = batch(40, 9) | {"num_beams": 3, "num_return_sequences": 3, "eos_token_id": list(range(10, 20))}
    arguments |= {"length_penalty": length_penalty, "early_stopping": early_stopping, "return_dict_in_generate": True}
    assert check(stock, paged, **arguments).beam_indices is not None
    assert check(stock, paged, "lockstep", **arguments, output_scores=True).sequences_scores is not None


def test_beams_share_their_prompt():
    stock, paged = pair()
    check(stock, paged, **batch(40), num_beams=4, max_new_tokens=4, **ENDLESS)
    assert hf_paged.stats(paged).peak_blocks <= 10 + 4


@pytest.mark.parametrize("settings", [{}, MIXED], ids=["full", "mixed"])
def test_a_chat_turn_reuses_the_generated_blocks(settings):
    stock, paged = pair(tiny(**settings))
    first = check(stock, paged, **batch(10), max_new_tokens=11, **ENDLESS)
    check(stock, paged, **padded([first[0].tolist() + prompts(5)[0]]))
    assert hf_paged.stats(paged).cached_tokens == 20


@pytest.mark.parametrize("forget", ["off", "release"])
def test_the_prefix_cache_can_be_off_or_released(forget):
    stock, paged = pair(prefix_cache=forget != "off")
    for _ in range(2):
        check(stock, paged, **batch(20))
        if forget == "release":
            hf_paged.release(paged)
            assert hf_paged.stats(paged).committed_bytes == 0
    assert hf_paged.stats(paged).cached_tokens == 0


def optimizer_step(model):
    model(**batch(8), labels=batch(8)["input_ids"]).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()


def new_rope(model):
    model.model.rotary_emb.inv_freq.data.mul_(0.3)


CHANGES = {
    "optimizer": optimizer_step,
    "data": lambda model: model.model.layers[0].self_attn.k_proj.weight.data.mul_(-1.0),
    "new data": lambda model: setattr((w := model.model.layers[0].self_attn.v_proj.weight), "data", w.data.flip(0)),
    "state dict": lambda model: model.load_state_dict(tiny(seed=5).state_dict()),
    "assigned": lambda model: model.load_state_dict(tiny(seed=5).state_dict(), assign=True),
    "rounded": lambda model: model.to(torch.bfloat16).to(torch.float32),
    "buffer": new_rope,
    "attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.01),
    "module": lambda model: model.model.layers.__setitem__(0, tiny(seed=5).model.layers[0]),
}


@pytest.mark.sweep
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_starts_cold(change):
    stock, paged = pair()
    check(stock, paged, **batch(21))
    for model in (stock, paged):
        CHANGES[change](model)
    check(stock, paged, **batch(21))
    assert hf_paged.stats(paged).cached_tokens == 0
    check(stock, paged, **batch(21))
    assert hf_paged.stats(paged).cached_tokens == 20


def test_autocast_has_its_own_prefixes():
    stock, paged = pair()
    with torch.autocast("cpu", torch.bfloat16):
        paged.generate(**batch(21), max_new_tokens=2)
    assert_route(paged, "continuous")
    check(stock, paged, **batch(21))
    assert hf_paged.stats(paged).cached_tokens == 0


def test_switching_or_replacing_an_adapter_starts_cold():
    def config():
        return LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)

    stock = get_peft_model(tiny(), config()).eval()
    stock.add_adapter("other", config())
    stock, paged = pair(stock.eval())
    outputs = [check(stock, paged, **batch(21))]
    with contextlib.ExitStack() as stack:
        for model in (stock, paged):
            stack.enter_context(model.disable_adapter())
        outputs.append(check(stock, paged, **batch(21)))
    for seed in (1, 2):
        for model in (stock, paged):
            torch.manual_seed(seed)
            model.set_adapter("default")
            model.delete_adapter("other")
            model.add_adapter("other", config())
            model.set_adapter("other")
            model.eval()
        outputs.append(check(stock, paged, **batch(21)))
    assert len({str(output.tolist()) for output in outputs}) == 4
    assert hf_paged.stats(paged).cached_tokens == 0


def test_idle_prefixes_are_capped(monkeypatch):
    monkeypatch.setitem(kv_cache.IDLE_BYTES, "cpu", 10 * 1024)
    monkeypatch.setattr(kv_cache, "SLACK_BYTES", 0)
    stock, paged = pair()
    check(stock, paged, **batch(*[30] * 8))
    assert 0 < hf_paged.stats(paged).committed_bytes <= 10 * 1024
    check(stock, paged, **batch(*[30] * 8))  # the blocks that were kept have moved, and are still right
    assert hf_paged.stats(paged).cached_tokens > 0


@pytest.mark.parametrize(("settings", "most"), [({"model_type": "mistral", "sliding_window": 5}, 3), (MIXED, 28 + 3)])
def test_sliding_layers_free_expired_blocks(settings, most):
    stock, paged = pair(tiny(**settings), num_blocks=most)
    check(stock, paged, **batch(30), max_new_tokens=80, **ENDLESS)
    assert hf_paged.stats(paged).preemptions == 0
