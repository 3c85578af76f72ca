"""Any edit of any byte is seen, and the weights are read only where that pays."""

import logging
from unittest import mock

import pytest
import torch
from accelerate import cpu_offload
from peft import LoraConfig, get_peft_model
from transformers import pipeline

import hf_paged
from hf_paged.engine import sharing
from hf_paged.kernels import checksum
from hf_paged.patches.compat import CACHE
from hf_paged.patches.probe import probe
from hf_paged.patches.runtime import require_runtime
from tests.models.test_changes import ENDLESS, SCORED, both, check_logits
from tests.support.models import (
    another_thread,
    assert_route,
    batch,
    byte_tokenizer,
    check,
    padded,
    pair,
    prompts,
    submit,
    text_model,
    tiny,
)


@pytest.fixture
def alone(monkeypatch):
    """Other tests leave idle threads behind, for which an engine takes one more pass."""
    monkeypatch.setattr(sharing, "has_other_threads", lambda: False)


def passes(model):
    return require_runtime(model).guard.num_passes


def values(model):
    return model.model.layers[0].self_attn.v_proj.weight.data


def negate_largest(model):
    flat = values(model).view(-1)
    flat[flat.abs().argmax()] *= -1


def sum_in_triton(tensors):
    pytest.importorskip("triton")
    return checksum.sum_in_triton(tensors)


@pytest.mark.parametrize("summer", [None, checksum.sum_in_torch, sum_in_triton], ids=["host", "torch", "triton"])
def test_a_checksum_sees_bits_swaps_and_pairs_of_signs(summer, monkeypatch):
    if summer is not None:
        monkeypatch.setattr(checksum, "_summer", lambda _: summer)
        monkeypatch.setattr(checksum, "_sum_on_host", checksum._sum_on_device)
    device = "cuda" if summer is sum_in_triton and torch.cuda.is_available() else "cpu"
    weight = torch.randn(4101, generator=torch.Generator().manual_seed(0)).bfloat16().to(device)
    edited = [weight.clone() for _ in range(20)]
    for bit in range(16):
        edited[bit].view(torch.int16)[-1 - 273 * bit] ^= 1 << bit if bit < 15 else -(1 << 15)
    edited[16][[3, 7]] *= -1
    edited[17][[0, 1, 2, 3]] = weight[[2, 3, 0, 1]]
    edited[18][[5, 4100]] = weight[[4100, 5]]
    sums = checksum.checksums([*edited, weight, weight[1:], weight[1:].clone(), weight[:0]])
    assert len(set(sums[:20])) == 20 and sums[19] == sums[20] != sums[21] == sums[22]


def test_a_checksum_reads_large_tensors_in_pieces_on_several_threads(monkeypatch):
    monkeypatch.setattr(checksum, "PIECE_BYTES", 64)
    weight = torch.randn(33, 17)
    alone = checksum.checksums([weight, weight.T])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert checksum.checksums([weight, weight.T]) == alone and len(set(alone[0])) == 36
    weight.untyped_storage().resize_(0)  # as FSDP does, which reading must not have forbidden
    with pytest.raises(RuntimeError, match="freed"):
        checksum.checksums([weight])


@pytest.mark.parametrize("middle", [21, 3])
def test_an_edit_that_is_undone_after_a_call(middle):
    models = pair()
    tokens = check(*models, **batch(21))
    both(models, negate_largest)
    longer = check(*models, **padded([prompts(21)[0][:middle]]), **ENDLESS, max_new_tokens=20)
    both(models, negate_largest)
    check_logits(*models, **padded(longer.tolist()))
    assert torch.equal(check(*models, **batch(21)), tokens)


def test_another_threads_edit_within_a_call_that_is_undone_after_it():
    stock, paged = pair()
    with another_thread():
        call = submit(paged, **batch(9), **ENDLESS, max_new_tokens=30)
        call.handle.step()
        values(paged).neg_()
        tokens = call.run()
        values(paged).neg_()
        for num_cached in (0, 36):
            check_logits(stock, paged, **padded(tokens.tolist()))
            assert hf_paged.stats(paged).cached_tokens >= num_cached
        before = passes(paged)
        check(stock, paged, **batch(2), max_new_tokens=1)
    assert passes(paged) == before


def test_an_offloaded_weight_that_is_replaced():
    models = [cpu_offload(tiny(), torch.device("cpu")) for _ in range(2)]
    hf_paged.enable(models[1], block_size=4)
    first = check(*models, **batch(21))
    check(*models, **batch(21))
    assert hf_paged.stats(models[1]).cached_tokens == 20
    for model in models:
        stored = model.model.layers[0].self_attn.v_proj._hf_hook.weights_map
        stored.dataset[f"{stored.prefix}weight"] = -stored["weight"]
    assert not torch.equal(check(*models, **batch(21)), first)


def test_only_a_call_with_a_whole_block_reads_the_weights_and_only_once(alone):
    stock, paged = pair(max_batch_tokens=8)
    check(stock, paged, **batch(3, 2))
    assert passes(paged) == 0
    check(stock, paged, **batch(30, 4), return_dict_in_generate=True)
    assert passes(paged) == 1
    check(stock, paged, "lockstep", **batch(30, 4), **SCORED)
    assert passes(paged) == 2
    check(stock, hf_paged.enable(paged, prefix_cache=False), **batch(30))
    assert passes(paged) == 0


def test_a_model_that_nobody_else_holds_is_never_read(tmp_path):
    text_model().save_pretrained(tmp_path)
    generator = hf_paged.TextGenerator(tmp_path, byte_tokenizer(), max_new_tokens=2)
    assert generator.generate("a prompt of over a block") == generator.generate("a prompt of over a block")
    assert hf_paged.stats(generator._session.base).cached_tokens == 16 and passes(generator._session.base) == 0


def test_on_a_busy_engine_calls_share_passes_or_go_without(monkeypatch, alone):
    monkeypatch.setattr(sharing, "FREE_BYTES", 0)
    stock, paged = pair()
    calls = [submit(paged, **batch(50, seed=seed), **ENDLESS, max_new_tokens=99) for seed in range(3)]
    calls[0].handle.step()
    assert passes(paged) == 1
    check(stock, paged, **padded([prompts(50)[0][:9]]), max_new_tokens=2)  # which would save two blocks
    assert (passes(paged), hf_paged.stats(paged).cached_tokens) == (1, 0)
    check(stock, paged, **batch(50), max_new_tokens=2)
    assert (passes(paged), hf_paged.stats(paged).cached_tokens) == (2, 48)
    both((stock, paged), negate_largest)
    for length in (9, 50):
        check(stock, paged, "continuous", **padded([prompts(50)[0][:length]]), max_new_tokens=9)
    assert hf_paged.stats(paged).cached_tokens == 48


def test_a_pipelines_reader_that_edits_the_weights_and_restores_them():
    stock, paged = pair(text_model(), max_batch_tokens=16)
    texts = [f"{number} is a prompt of several blocks" for number in range(6)]
    pipe = pipeline("text-generation", paged, tokenizer=byte_tokenizer())
    results = iter(pipe((text for text in texts), max_new_tokens=1, do_sample=False))
    next(results)
    values(paged).neg_()
    assert len([next(results) for _ in texts[1:]]) == 5
    values(paged).neg_()
    check_logits(stock, paged, **padded([byte_tokenizer()(text).input_ids for text in texts]))


def test_a_stream_runs_the_model_as_it_is_when_first_read():
    stock, paged = pair(text_model())
    pieces = hf_paged.TextGenerator(paged, byte_tokenizer(), max_new_tokens=9).stream("one")
    for model in (stock, paged):
        model.model.layers[0].mlp = model.model.layers[1].mlp
    assert "".join(pieces) == hf_paged.TextGenerator(stock, byte_tokenizer(), max_new_tokens=9).generate("one")


@pytest.mark.parametrize("length", [2, 21])
def test_a_cache_does_not_compute_its_kv_again_on_other_weights(length):
    _, paged = pair()
    output = paged.generate(**batch(length), max_new_tokens=2, return_dict_in_generate=True)
    negate_largest(paged)
    with pytest.raises(hf_paged.PagedError, match="have changed since"), torch.no_grad():
        paged(output.sequences[:, -1:], **{CACHE: output[CACHE]})


def test_a_cache_goes_on_once_the_model_is_as_it_was():
    stock, paged = pair()
    output = paged.generate(**batch(9), max_new_tokens=2, return_dict_in_generate=True)
    for _ in range(2):
        both([paged], lambda model: model.lm_head.weight.neg_())
        paged.train(not paged.training).generate(**batch(9), max_new_tokens=1)
    hf_paged.release(paged)
    tokens = paged.generate(output.sequences, max_new_tokens=4, **{CACHE: output[CACHE]})
    assert_route(paged, "lockstep")
    assert torch.equal(tokens, stock.generate(**batch(9), max_new_tokens=6))


def test_a_new_lora_is_probed_once():
    models = pair(get_peft_model(tiny(), LoraConfig(target_modules="all-linear")).eval())
    check(*models, **batch(9))
    both(models, lambda model: [each.normal_() for name, each in model.named_parameters() if "lora_B" in name])
    check_logits(*models)
    assert hf_paged.stats(models[1]).probes == 1


def test_probes_that_keep_recurring_are_told_of_once(caplog):
    stock, paged = pair(tiny(num_hidden_layers=1))
    with caplog.at_level(logging.WARNING, "hf_paged"):
        for number in range(7):
            for model in (stock, paged):
                model.model.layers[0].self_attn.scaling = 1 / (2 + number)
            check(stock, paged, **batch(3), max_new_tokens=1)
    assert hf_paged.stats(paged).probes == 8
    assert ["was probed in 6 of its last 6 calls" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("change", ["weights", "weights, and back", "a setting"])
def test_a_probe_that_another_thread_disturbs_leaves_no_result(change):
    stock, paged = tiny("gpt2"), tiny("gpt2")
    compare, sizes = probe._compare, iter(range(1, 99))

    def disturbed(*arguments):
        if change == "a setting":
            paged.transformer.drop.p += 0.01
        else:
            paged.transformer.ln_f.weight.data += next(sizes)
        try:
            compare(*arguments)
        finally:
            if change == "weights, and back":
                paged.transformer.ln_f.weight.data.fill_(1)

    with another_thread(), mock.patch.object(probe, "_compare", disturbed):
        hf_paged.enable(paged).generate(**batch(3), max_new_tokens=1)
    assert_route(paged, "cache")
    assert "another thread changed the model" in hf_paged.stats(paged).reason
    paged.transformer.ln_f.weight.data.fill_(1)
    check(stock, paged, **batch(9))


def test_gradient_checkpointing_that_breaks_a_models_own_cache_is_named_and_probed_once():
    models = tiny("gpt2").train(), tiny("gpt2").train()
    both(models, lambda model: model.gradient_checkpointing_enable())
    paged = hf_paged.enable(models[1])
    for _ in range(3):
        both(models, lambda model: model.transformer.ln_f.weight.data.mul_(1.1))
        check(*models, "cache", **batch(9), max_new_tokens=3)
    assert hf_paged.stats(paged).probes == 1 and "gradient checkpointing" in hf_paged.stats(paged).reason
