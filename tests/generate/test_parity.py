"""Stock's tokens and logits, on every backend; and proof that these checks notice broken attention."""

import dataclasses

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_paged
from hf_paged.engine import model_runner
from hf_paged.kernels import selection
from hf_paged.kernels.cpu import table
from hf_paged.kernels.reference import ReferenceBackend
from tests import changing, differential
from tests.support import ties
from tests.support.models import EOS, FAMILIES, assert_route, batch, check, padded, pair, prompts, tiny

SCORED = {"return_dict_in_generate": True, "output_logits": True}
BACKENDS = [
    "cpu",
    "reference",
    pytest.param("triton", marks=[pytest.mark.skipif(torch.cuda.is_available(), reason="CPU"), pytest.mark.system]),
]


@pytest.mark.sweep
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_logits(family, backend, request):
    if backend == "triton":
        request.getfixturevalue("skips_tritons_self_check")
    stock, paged = pair(tiny(family, **FAMILIES[family]), backend=backend, max_batch_tokens=9)
    arguments = batch(2, 13, 6) | {"max_new_tokens": 4 if backend == "triton" else 12}
    check(stock, paged, "continuous", backend, **arguments)
    check(stock, paged, "lockstep", backend, **arguments, **SCORED)


@pytest.mark.sweep
@pytest.mark.parametrize("block_size", [1, 16, 256])
def test_block_sizes(block_size):
    check(*pair(block_size=block_size), **batch(40, 3), max_new_tokens=20)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(40))
def test_drawn_calls(seed):
    assert ties.TIE not in differential.run_setup(seed)


def test_drawn_calls_notice_a_call_that_leaves_the_kernels(monkeypatch):
    monkeypatch.setattr("hf_paged.patches.route._why_cache", lambda *_: "it is tired. Let it rest")
    for run in (differential.run_setup, changing.run_sequence):
        with pytest.raises(AssertionError) as failure:
            run(1)
        assert "it is tired" in str(failure.value.__cause__)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(60))
def test_drawn_changes(seed):
    assert ties.TIE not in changing.run_sequence(seed)


@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_tie_is_told_from_a_wrong_token(num_beams):
    model, call = tiny(), batch(9) | {"max_new_tokens": 2, "num_beams": num_beams}
    other = model.generate(**call)
    chosen, other[0, 9] = int(other[0, 9]), 96
    assert not ties.is_rounding_tie(lambda: model.generate(**call), other, num_beams > 1)
    model.lm_head.weight.data[96] = model.lm_head.weight.data[chosen] * (1 - 1e-6)
    assert ties.is_rounding_tie(lambda: model.generate(**call), other, num_beams > 1)


def test_rows_keep_their_order():
    first, second = prompts(12, 7)
    check(*pair(), **padded([[*first, 5], second, [*first, 9, 9]]))


def test_penalties_on_uneven_rows_padded_with_eos():
    stock, paged = pair()
    inputs = padded(prompts(2, 11, 5), pad=EOS) | {"pad_token_id": EOS}
    check(stock, paged, **inputs, repetition_penalty=0.5)
    check(stock, paged, **inputs, no_repeat_ngram_size=2)


def test_only_real_tokens_are_computed():
    stock, paged = pair()
    inputs = batch(3, 20, 8)
    eos = int(stock.generate(**inputs, max_new_tokens=3)[0, -1])
    new = check(stock, paged, **inputs, eos_token_id=[EOS, eos])[:, 20:]
    stats = hf_paged.stats(paged)
    assert stats.generated_tokens == int((new != 0).sum()) < new.numel()
    assert (stats.prompt_tokens, stats.computed_tokens) == (31, 31 + stats.generated_tokens - 3)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = [
        "The capital of France is",
        "Long ago, in a village at the foot of a mountain, there lived a clockmaker who",
        "1",
    ]
    inputs = tokenizer(texts, return_tensors="pt", padding=True)
    expected = model.generate(**inputs, max_new_tokens=24)
    assert torch.equal(hf_paged.enable(model).generate(**inputs, max_new_tokens=24), expected)
    assert_route(model, "continuous")


def zero_the_keys(monkeypatch):
    write = ReferenceBackend.write
    monkeypatch.setattr(ReferenceBackend, "write", lambda self, kv, key, *rest: write(self, kv, key * 0, *rest))


def read_a_wrong_block(monkeypatch):
    attend = ReferenceBackend.attend

    def broken(self, query, kv, batch, scoring):
        tables = batch.block_tables.clone()
        tables[:, 0] = tables[:, 0].roll(1)
        return attend(self, query, kv, dataclasses.replace(batch, block_tables=tables), scoring)

    monkeypatch.setattr(ReferenceBackend, "attend", broken)


def shift_positions(monkeypatch):
    build = model_runner.build_batch

    def broken(chunks, *rest):
        step = build(chunks, *rest)
        return dataclasses.replace(step, position_ids=step.position_ids + (chunks[0].start > 0))

    monkeypatch.setattr(model_runner, "build_batch", broken)


@pytest.mark.sweep
@pytest.mark.parametrize("sabotage", [zero_the_keys, read_a_wrong_block, shift_positions])
def test_broken_attention_fails_the_parity_check_and_the_probe(sabotage, monkeypatch):
    stock, paged = pair(backend="reference", prefix_cache=False)
    check(stock, paged, "continuous", "reference", **batch(13, 6))
    sabotage(monkeypatch)
    for route, arguments in (("continuous", {}), ("lockstep", SCORED)):
        with pytest.raises(AssertionError, match=r"Tensor-likes|shape"):
            check(stock, paged, route, "reference", **batch(13, 6), **arguments)
    check(*pair(backend="reference"), "cache", **batch(13, 6))


def test_a_backend_that_fails_its_self_check_steps_aside(monkeypatch):
    backend = type(selection.load_backend("cpu"))
    attend = backend.attend
    monkeypatch.setattr(backend, "attend", lambda *arguments: attend(*arguments) * 1.1)
    selection.select_backend.cache_clear()
    try:
        with pytest.warns(RuntimeWarning, match="self-check"):
            stock, paged = pair()
    finally:
        selection.select_backend.cache_clear()
    check(stock, paged, "continuous", "reference", **batch(9, 4))


def test_fusions_that_fail_their_self_check_are_left_out(monkeypatch):
    monkeypatch.setitem(table.FUNCTIONS, "silu", table.FUNCTIONS["tanh"])
    selection.select_fusions.cache_clear()
    try:
        with pytest.warns(RuntimeWarning, match="self-check"):
            stock, paged = pair()
    finally:
        selection.select_fusions.cache_clear()
    check(stock, paged, **batch(9, 4))


def test_other_dtypes_get_the_reference_backend():
    check(*pair(tiny().double()), "continuous", "reference", **batch(9, 4))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_errs_little_more_than_stock(dtype):
    stock, paged = pair(tiny(initializer_range=0.1).to(dtype))
    input_ids = batch(60, 60, 60)["input_ids"]
    with torch.no_grad():
        ours = paged(input_ids, past_key_values=hf_paged.PagedCache(paged)).logits
        theirs, exact = stock(input_ids).logits, stock.float()(input_ids).logits
    assert_route(paged, "lockstep")
    assert ours.dtype == dtype
    assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()
