"""Calls with images or embeddings take route `continuous`, and share a prefix only with the same content."""

import copy
import functools

import pytest
import torch

import hf_paged
from hf_paged.patches.guard import structure
from tests import sweep
from tests.support.models import Streamer, assert_route, assert_same, batch, check, pair, tiny, with_logits
from tests.support.vision import MOST_REPEATED_IMAGES, image_batch

TYPES = ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "llava", "idefics3"]
ENDLESS = {"eos_token_id": 999, "pad_token_id": 0, "max_new_tokens": 8}
SCORED = {"return_dict_in_generate": True, "output_logits": True}
ROWS = (5, [0], 4), (0, [], 3), (5, [1, 0], 2), (5, [0], 7), (2, [2], 1)
REPEATED_ROWS = [(before, images[:MOST_REPEATED_IMAGES], after) for before, images, after in ROWS]


@functools.cache
def _shrunk(name):
    return sweep.shrink(name, images=True)[0]


def vision_pair(name="qwen3_vl", **options):
    return pair(copy.deepcopy(_shrunk(name)), **options)


def watch_tower(paged, monkeypatch):
    """The pixels that each run of the tower is given."""
    seen, kind = [], type(paged.base_model)
    real = kind.get_image_features

    @functools.wraps(real)
    def watched(self, pixel_values, *args, **kwargs):
        seen.extend([pixel_values] if self is paged.base_model else [])
        return real(self, pixel_values, *args, **kwargs)

    monkeypatch.setattr(kind, "get_image_features", watched)
    return seen


@pytest.mark.sweep
@pytest.mark.parametrize("name", TYPES)
def test_tokens_and_logits_in_a_roomy_pool_and_in_tight_ones(name):
    stock = _shrunk(name)
    arguments = image_batch(stock, *ROWS) | ENDLESS
    expected = stock.generate(**arguments, **SCORED)
    tight = {"num_blocks": expected.sequences.shape[1] // 4 + 3, "max_batch_tokens": 5}
    for options in ({}, tight | {"preemption": "swap"}, tight | {"preemption": "recompute"}):
        _, paged = vision_pair(name, **options)
        tokens, logits = with_logits(paged, **arguments)
        assert_route(paged, "continuous")
        assert_same((tokens, *logits), (expected.sequences, *expected.logits))
        assert hf_paged.stats(paged).peak_blocks <= options.get("num_blocks", 999)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["qwen2_5_vl", "llava", "idefics3"])
def test_beams_samples_and_text_alone(name):
    stock, paged = vision_pair(name)
    arguments = image_batch(stock, *REPEATED_ROWS) | ENDLESS
    check(stock, paged, **arguments, num_beams=3, num_return_sequences=2)
    check(stock, paged, **arguments, do_sample=True, top_k=1, num_return_sequences=2)
    text = image_batch(stock, (3, [], 9), (0, [], 2)) | ENDLESS
    check(stock, paged, **text)
    check(stock, paged, "lockstep", **text, **SCORED)


@pytest.mark.parametrize("name", ["qwen3_vl", "llava"])
def test_the_tower_runs_once_for_each_distinct_image_and_on_one_at_a_time(name, monkeypatch):
    stock, paged = vision_pair(name)
    arguments, seen = image_batch(stock, *REPEATED_ROWS) | ENDLESS, watch_tower(paged, monkeypatch)
    check(stock, paged, **arguments, num_beams=2)
    assert len(seen) == 3 and sum(map(len, seen)) < len(arguments["pixel_values"])


def test_the_same_image_hits_and_another_never_does():
    stock, paged = vision_pair("llava")

    def hits(image):
        before = hf_paged.stats(paged).cached_tokens
        check(stock, paged, **image_batch(stock, (9, [image], 6)), **ENDLESS)
        return hf_paged.stats(paged).cached_tokens - before

    assert [hits(0), hits(0), hits(2), hits(0)] == [0, 32, 8, 32]
    check(stock, paged, **image_batch(stock, (9, [4], 6)) | ENDLESS)
    same_text = [image_batch(stock, (9, [image], 6)) for image in (0, 6)]
    output = check(stock, paged, **{name: torch.cat([x[name] for x in same_text]) for name in same_text[0]}, **ENDLESS)
    assert not torch.equal(*output)


def test_a_change_to_the_tower_is_seen_even_in_its_code(monkeypatch):
    stock, paged = vision_pair("llava")
    arguments = image_batch(stock, (9, [0], 6)) | ENDLESS
    before = check(stock, paged, **arguments)
    kind = type(stock.model.multi_modal_projector)
    monkeypatch.setattr(kind, "forward", lambda self, x, real=kind.forward: -real(self, x))
    assert not torch.equal(check(stock, paged, **arguments), before)


def test_calls_with_images_do_not_probe_the_model_again(monkeypatch):
    stock, paged = vision_pair()
    monkeypatch.setattr(structure, "probe", None)
    for rows in (ROWS, ROWS[:2], ROWS[1:2]):
        check(stock, paged, **image_batch(stock, *rows), **ENDLESS)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "settings", [SCORED, {"return_dict_in_generate": True}, {"max_time": 1e6, "num_beams": 2}], ids=str
)
def test_what_needs_transformers_loop_takes_route_cache(settings):
    stock, paged = vision_pair()
    check(stock, paged, "cache", **image_batch(stock, *ROWS), **ENDLESS, **settings)


def test_a_streamer_sees_what_stocks_does_on_either_route():
    models = stock, paged = vision_pair()
    for route, settings in (("continuous", {}), ("cache", SCORED)):
        streamers = Streamer(), Streamer()
        for model, streamer in zip(models, streamers, strict=True):
            model.generate(**image_batch(stock, ROWS[0]), **ENDLESS, **settings, streamer=streamer)
        assert_route(paged, route)
        assert streamers[0].seen == streamers[1].seen


def test_image_tokens_that_attend_both_ways_take_route_cache(monkeypatch):
    stock, paged = vision_pair("gemma3")
    arguments, seen = image_batch(stock, *ROWS) | ENDLESS, watch_tower(paged, monkeypatch)
    check(stock, paged, "cache", **arguments)
    assert "attend in both directions" in hf_paged.stats(paged).reason
    seen.clear()
    check(stock, paged, "cache", **arguments)
    assert len(seen) == 1  # Transformers' own run


def test_too_few_images_raise_as_in_stock_and_spoil_no_later_call():
    stock, paged = vision_pair("llava")
    arguments = image_batch(stock, *ROWS) | ENDLESS
    with pytest.raises(ValueError, match="do not match"):
        paged.generate(**arguments | {"pixel_values": arguments["pixel_values"][1:]})
    check(stock, paged, **arguments)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3_text"])
def test_inputs_embeds(name):
    stock, paged = pair(tiny(name), max_batch_tokens=7)
    inputs = batch(11, 4, 11)
    embeddings = torch.randn(3, 11, 32, generator=torch.Generator().manual_seed(0))
    embeddings[2, :9] = embeddings[0, :9]
    arguments = {"inputs_embeds": embeddings, "attention_mask": inputs["attention_mask"]}
    check(stock, paged, **arguments, repetition_penalty=1.5, no_repeat_ngram_size=2)
    assert hf_paged.stats(paged).cached_tokens == 8
    check(stock, paged, **arguments, input_ids=inputs["input_ids"], repetition_penalty=1.5)
    check(stock, paged, **arguments, num_beams=2, max_length=16)
    check(stock, paged, inputs_embeds=embeddings[:, :1])


def test_a_model_that_reads_its_token_ids_again_keeps_inputs_embeds_on_route_cache():
    class Tagging(type(tiny())):
        def forward(self, input_ids=None, position_ids=None, attention_mask=None, inputs_embeds=None, **arguments):
            if input_ids is not None:
                inputs_embeds = 2 * self.model.embed_tokens(input_ids)
            named = {"position_ids": position_ids, "attention_mask": attention_mask, "inputs_embeds": inputs_embeds}
            return super().forward(**named, **arguments)

    stock, paged = pair(Tagging(tiny().config).eval())
    check(stock, paged, **batch(5, 3))
    check(stock, paged, "cache", inputs_embeds=torch.randn(2, 5, 32))
