"""Drafts change the number of steps, and no token."""

import copy
import itertools
import time
from types import SimpleNamespace

import pytest
import torch

import hf_paged
from hf_paged import TextGenerator
from hf_paged.engine import model_runner, speculation
from hf_paged.engine.ngram import NGramDrafter, _longest_match
from hf_paged.engine.speculation import Speculator, StepCost
from hf_paged.patches.runtime import require_runtime
from tests.support.models import (
    FAMILIES,
    Streamer,
    always_drafting,
    assert_route,
    batch,
    byte_tokenizer,
    check,
    padded,
    pair,
    prompts,
    text_model,
    tiny,
)

FEW_TOKENS = {"suppress_tokens": [0, 1, 2, *range(7, 97)]}  # so that n-grams come again
SAMPLED = {"do_sample": True, "temperature": 0.7}


@pytest.fixture(autouse=True)
def drafting(request):
    if "measured" in request.node.name:
        yield
    else:
        with always_drafting():
            yield


def assert_drafted(model):
    stats = hf_paged.stats(model)
    assert 0 < stats.accepted_tokens < stats.drafted_tokens and not stats.blocks_in_use


def similar(model):
    other = copy.deepcopy(model)
    with torch.no_grad():
        for weight in other.parameters():
            weight.add_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(1)), alpha=0.02)
    return other


@pytest.mark.sweep
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [{}, {"block_size": 1}, {"num_blocks": 26, "preemption": "swap"}, {"num_blocks": 26, "preemption": "recompute"}],
    ids=str,
)
def test_greedy_tokens_are_stocks(family, options):
    stock, paged = pair(tiny(family, **FAMILIES[family]), speculate="auto", **options)
    output = check(stock, paged, **batch(9, 3, 14), **FEW_TOKENS, no_repeat_ngram_size=7, max_new_tokens=40)
    assert_drafted(paged)
    stats = hf_paged.stats(paged)
    assert stats.generated_tokens == 120 and (stats.preemptions or family == "mistral" or "num_blocks" not in options)
    check(stock, paged, input_ids=output[2:, :-5], **FEW_TOKENS)  # over the blocks that drafts have filled
    assert "num_blocks" in options or hf_paged.stats(paged).cached_tokens >= stats.cached_tokens + 48


@pytest.mark.sweep
@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 5},
        {"bad_words_ids": [[3, 4, 3], [5, 5, 5, 5]], "forced_eos_token_id": 6},
        {"eos_token_id": 3, "min_new_tokens": 21},
    ],
    ids=str,
)
def test_processors_see_the_drafts(settings):
    stock, paged = pair(speculate="auto")
    check(stock, paged, **batch(9, 3, 14), **FEW_TOKENS, **settings, max_new_tokens=40)
    assert_drafted(paged)


@pytest.mark.parametrize("uses_model", [False, True])
def test_seeded_samples_and_their_details_are_those_without_drafts(uses_model):
    rows = [
        SAMPLED | {"regex": "(ab|abc|ba)*x", "logprobs": 2, "frequency_penalty": 0.1},
        {"regex": "[ab ]*", "stop_strings": ["abab", "aaaaa", "bbbbb"], "logprobs": 0, "min_new_tokens": 9},
        SAMPLED | {"json_schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 5}},
        SAMPLED | {"regex": "[abc]*", "presence_penalty": 0.5, "num_return_sequences": 1 if uses_model else 3},
    ]
    results = []
    for speculate in (False, "auto"):
        stock, paged = pair(text_model(), speculate=speculate)
        shared = {"assistant_model": similar(stock)} if uses_model and speculate else {}
        generator = TextGenerator(paged, byte_tokenizer(), max_new_tokens=50, seed=3, details=True, **shared)
        samples = generator.generate(["ab abc"] * len(rows), rows)
        results.append([each for row in samples for each in (row if isinstance(row, list) else [row])])
        assert_route(paged, "continuous")
    assert_drafted(paged)
    for plain, drafted in zip(*results, strict=True):
        assert (plain.token_ids, plain.finish_reason) == (drafted.token_ids, drafted.finish_reason)
        assert plain.logprobs == (drafted.logprobs and pytest.approx(drafted.logprobs, abs=1e-4))


def test_a_stream_gets_each_token_and_a_foreign_streamer_gets_no_drafts():
    model, drafting = pair(text_model(), speculate="auto")
    texts = [
        "".join(TextGenerator(paged, byte_tokenizer(), regex="[ab]{30}", max_new_tokens=40).stream("ab"))
        for paged in (pair(model)[1], drafting)
    ]
    assert texts[0] == texts[1] and hf_paged.stats(drafting).accepted_tokens
    stock, paged = pair(speculate="auto")
    check(stock, paged, **batch(9), **FEW_TOKENS, streamer=Streamer(), max_new_tokens=30)
    assert not hf_paged.stats(paged).drafted_tokens


def test_drafts_stop_at_the_last_position():
    stock, paged = pair(tiny("gpt2", max_position_embeddings=32), speculate="auto")
    check(stock, paged, **batch(9), **FEW_TOKENS, max_new_tokens=24)
    assert_drafted(paged)
    with pytest.raises(ValueError, match="32 positions"):
        paged.generate(**batch(9), **FEW_TOKENS, max_new_tokens=25)


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"num_blocks": 20}, {"max_kv_memory": "20KiB"}], ids=str)
@pytest.mark.parametrize("name", ["prompt_lookup_num_tokens", "assistant_model"])
def test_a_call_may_ask_for_drafts_for_any_number_of_rows(name, options):
    stock, paged = pair(**options)
    assistant, settings = similar(stock), FEW_TOKENS | {"max_new_tokens": 30}
    asked, before = {name: assistant if name == "assistant_model" else 3}, dict(vars(assistant))
    inputs = batch(9, 3, 14)
    assert torch.equal(paged.generate(**inputs, **settings, **asked), stock.generate(**inputs, **settings))
    assert_route(paged, "continuous")
    assert_drafted(paged)
    assert hf_paged.stats(paged).committed_bytes <= (20 << 10 if "max_kv_memory" in options else 1 << 30)
    assert vars(assistant).keys() == before.keys()
    if name == "assistant_model":
        assert not require_runtime(paged)._assistant[0].stats().blocks_in_use
    check(stock, paged, **batch(9), **settings, **asked)
    check(stock, paged, "cache", **batch(9), **settings, **asked, max_time=1e6)
    hf_paged.release(paged)
    assert not hf_paged.stats(paged).committed_bytes


@pytest.mark.parametrize("count", [3.5, "3", 0, -1])
def test_a_bad_number_of_drafts_fails_only_its_own_row(count):
    _, paged = pair(text_model())
    with pytest.raises(ValueError, match="prompt_lookup_num_tokens"):
        paged.generate(**batch(9), prompt_lookup_num_tokens=count)
    generator = TextGenerator(paged, byte_tokenizer(), max_new_tokens=9, details=True, on_error="record")
    good, bad = generator.generate(["ababab", "ababab"], [{}, {"prompt_lookup_num_tokens": count}])
    assert good.finish_reason != "error" and "prompt_lookup_num_tokens" in bad.error


def test_a_compiled_assistant():
    stock, paged = pair()
    assistant, settings = torch.compile(similar(stock), backend="eager"), FEW_TOKENS | {"max_new_tokens": 30}
    check(stock, paged, **batch(9), **settings, assistant_model=assistant)
    assert_drafted(paged)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["prompt_lookup_num_tokens", "assistant_model", "generation_config"])
def test_a_cache_that_goes_on_gives_the_tokens_without_drafts(name):
    stock, paged = pair()
    asked = {"prompt_lookup_num_tokens": {name: 4}, "assistant_model": {name: similar(stock)}}.get(name, {})
    paged.generation_config.prompt_lookup_num_tokens = None if asked else 4
    ids, cache = torch.tensor([[5, 6, 7] * 4]), hf_paged.PagedCache(paged)
    for _ in range(3):
        output = paged.generate(ids, past_key_values=cache, max_new_tokens=12, **asked)
        assert torch.equal(output, stock.generate(ids, max_new_tokens=12))
        assert cache.get_seq_length() == output.shape[1] - 1
        ids = torch.cat([output, ids[:, :5]], 1)
    assert_route(paged, "cache")


def test_the_model_itself_as_its_assistant_is_always_right_even_when_sampling():
    _, paged = pair()
    paged.generate(**batch(9, 4), **SAMPLED, assistant_model=paged, min_new_tokens=24, max_new_tokens=24)
    stats = hf_paged.stats(paged)
    assert stats.accepted_tokens == stats.drafted_tokens == 40 and stats.steps == 4


def test_an_assistant_that_fails_or_is_off_the_kernels_changes_no_token(caplog):
    stock, paged = pair()
    short, expected = tiny("gpt2", max_position_embeddings=16), stock.generate(**batch(9), max_new_tokens=30)
    assert torch.equal(paged.generate(**batch(9), max_new_tokens=30, assistant_model=short), expected)
    assert "without the assistant_model" in caplog.text
    (hooked := tiny(seed=3)).model.norm.register_forward_hook(lambda *_: None)
    check(stock, paged, "cache", **batch(9), assistant_model=hooked)


@pytest.mark.parametrize(
    ("model", "options"),
    [("lfm2", {}), ("llama", {"kv_budget": 64})],
)
def test_where_a_token_cannot_be_taken_back_there_are_no_drafts(model, options):
    settings = {"layer_types": ["conv", "full_attention"]} if model == "lfm2" else {}
    stock, paged = pair(tiny(model, **settings), speculate="auto", **options)
    check(stock, paged, **batch(9, 4), **FEW_TOKENS, max_new_tokens=30)
    assert not hf_paged.stats(paged).drafted_tokens


@pytest.mark.parametrize(("per_token", "full_batch"), [(0.001, 10**6), (0, speculation.FULL_BATCH)])
def test_measured_costs_or_the_number_of_rows_rule_out_drafts_in_a_full_batch(monkeypatch, per_token, full_batch):
    record = StepCost.record
    monkeypatch.setattr(StepCost, "record", lambda self, tokens, _: record(self, tokens, 0.01 + per_token * tokens))
    monkeypatch.setattr(speculation, "FULL_BATCH", full_batch)
    if not per_token:
        monkeypatch.setattr(StepCost, "per_token", 1e-6)
    for rows, has_drafts in ((1, True), (64, False)):
        _, paged = pair(speculate="auto")
        paged.generate(**padded(prompts(*[9] * rows)), suppress_tokens=[*range(96)], max_new_tokens=40)
        stats = hf_paged.stats(paged)
        assert stats.steps < 15 if has_drafts else not stats.drafted_tokens


@pytest.mark.sweep
@pytest.mark.parametrize(("search", "overlap", "drafts"), [(1e-5, 0, True), (0.1, 0, False), (1e-5, 10, False)])
def test_drafts_must_pay_for_the_measured_search_and_the_lost_overlap(monkeypatch, search, overlap, drafts):
    """A step takes 10 ms by a clock that only the search moves, and nearly every guess is right."""
    searches, record, chances = [], Speculator.record_time, NGramDrafter.chances
    monkeypatch.setattr(model_runner, "OVERLAPPED_DEVICES", {"cpu"})
    monkeypatch.setattr(speculation, "LOST_OVERLAP", overlap)
    monkeypatch.setattr(speculation, "time", SimpleNamespace(perf_counter=lambda: search * len(searches)))
    monkeypatch.setattr(Speculator, "record_time", lambda self, chunks, _: record(self, chunks, 0.01))
    monkeypatch.setattr(NGramDrafter, "chances", lambda *arguments: searches.append(1) or chances(*arguments))
    stock, paged = pair(speculate="auto")
    check(stock, paged, **batch(9), suppress_tokens=[*range(96)], max_new_tokens=100)
    stats = hf_paged.stats(paged)
    assert stats.steps < 30 if drafts else stats.drafted_tokens <= speculation.MAX_DRAFTS  # before any measurement
    assert search < 0.1 or len(searches) <= 4


@pytest.mark.parametrize("with_assistant", [False, True])
def test_where_a_steps_size_changes_bits_no_step_follows_the_clock(monkeypatch, with_assistant):
    def steps_of_a_call(tick):
        clock, steps, run = itertools.accumulate(map(tick, itertools.count())), [], model_runner.ModelRunner.run
        _, paged = pair(speculate="auto", backend="reference", num_blocks=24)
        more = {"assistant_model": tiny(hidden_size=8, num_hidden_layers=1)} if with_assistant else {}

        def note(runner, chunks, pending):
            steps.append([(chunk.start, chunk.end) for chunk in chunks])
            return run(runner, chunks, pending)

        with monkeypatch.context() as patch:
            patch.setattr(time, "perf_counter", lambda: next(clock))
            patch.setattr(model_runner.ModelRunner, "run", note)
            paged.generate(**batch(9, 5, 7), suppress_tokens=[*range(96)], max_new_tokens=50, **more)
        stats = hf_paged.stats(paged)
        assert_route(paged, "continuous", "reference")
        assert stats.drafted_tokens and stats.preemptions and not stats.invariant
        return steps

    assert steps_of_a_call(lambda call: 1e-6) == steps_of_a_call(lambda call: call % 7 * 0.3 + 1e-3)


def test_the_measured_line_forgets_a_step_that_was_held_up():
    cost = StepCost(8)
    for step in range(100):
        cost.record(1 + step % 9, 5.0 if step in (0, 30) else 0.01 + 0.003 * (1 + step % 9))
    assert (cost.per_token, cost.seconds(5)) == pytest.approx((0.003, 0.025), rel=0.1)


def test_the_longest_match_wins_and_a_loop_goes_round():
    assert _longest_match("abcde-xc1-abc", [], 3) == (3, "de-")
    assert _longest_match("zababab", [], 5) == (3, "ababa")
    assert _longest_match("c1-abc", ["xabcde"], 5) == (3, "de")
    assert _longest_match("abc", ["c"], 5) == (0, "")
