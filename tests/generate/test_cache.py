"""`PagedCache` does what `DynamicCache` does, read in place or gathered."""

import copy
import gc
import pickle

import pytest
import torch
from transformers import DynamicCache

import hf_paged
from hf_paged.engine.memory.gathered import GatheredRows
from hf_paged.engine.memory.layer_group import GroupMemory
from hf_paged.patches.compat import CACHE
from tests.support.models import assert_route, assert_same, batch, check, padded, pair, prompts, tiny


class Both:
    """The same hand-written loop over both caches."""

    def __init__(self, stock, paged):
        self.models = stock, paged
        self.caches = [DynamicCache(config=stock.config), hf_paged.PagedCache(paged)]
        self.seed = 0

    @torch.no_grad()
    def feed(self, rows, length, **arguments):
        self.seed += 1
        input_ids = batch(*[length] * rows, seed=self.seed)["input_ids"]
        expected, actual = (
            m(input_ids, **{CACHE: c}, **arguments) for m, c in zip(self.models, self.caches, strict=True)
        )
        assert_same(actual, expected)
        assert actual[CACHE] is self.caches[1]
        assert self.caches[0].get_seq_length() == self.caches[1].get_seq_length()

    def do(self, method, *arguments):
        for cache in self.caches:
            getattr(cache, method)(*arguments)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [{}, {"num_blocks": 6, "preemption": "swap"}, {"num_blocks": 6, "preemption": "recompute"}, {"route": "cache"}],
    ids=str,
)
def test_a_hand_written_loop(options):
    both = Both(*pair(**options))
    both.feed(2, 9)
    both.feed(2, 1)
    both.do("batch_repeat_interleave", 2)
    both.feed(4, 3, logits_to_keep=2)
    both.do("reorder_cache", torch.tensor([3, 3, 0, 1]))
    both.feed(4, 1)
    both.do("crop", -7)
    both.feed(4, 2)
    both.do("batch_select_indices", torch.tensor([True, False, True, False]))
    originals, held = both.caches, hf_paged.stats(both.models[1]).blocks_in_use
    both.caches = copy.deepcopy(originals)
    assert hf_paged.stats(both.models[1]).blocks_in_use == held > 0
    both.feed(2, 5)
    both.caches = originals
    both.feed(2, 4)
    assert_route(both.models[1], options.get("route", "lockstep"))
    both.caches[1].reset()
    both.caches[0] = DynamicCache()
    both.feed(1, 3)
    del both.caches, originals
    gc.collect()
    assert hf_paged.stats(both.models[1]).blocks_in_use == 0


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.system)])
def test_it_is_read_in_place(backend, monkeypatch, request):
    if backend == "triton" and (torch.cuda.is_available() or not pytest.importorskip("triton")):
        pytest.skip("needs Triton's interpreter")
    if backend == "triton":
        request.getfixturevalue("skips_tritons_self_check")
    monkeypatch.setattr(GatheredRows, "read", None)
    stock, paged = pair(backend=backend)
    both = Both(stock, paged)
    both.feed(2, 9)
    both.feed(2, 1)
    assert_route(paged, "lockstep", backend)
    actual = paged.generate(**batch(9, 4), max_new_tokens=3, **{CACHE: hf_paged.PagedCache(paged)})
    assert_route(paged, "lockstep", backend)
    assert torch.equal(actual, stock.generate(**batch(9, 4), max_new_tokens=3))


@pytest.mark.parametrize("settings", [{}, {"model_type": "mistral", "sliding_window": 4}])
def test_it_starts_gathering_when_it_must(settings):
    both = Both(*pair(tiny(**settings)))
    both.feed(2, 9)
    restored = pickle.loads(pickle.dumps(both.caches[1]))
    both.feed(2, 2, output_attentions=True)
    assert_route(both.models[1], "cache")
    both.feed(2, 1)
    for expected, actual in zip(*both.caches, strict=True):
        assert_same(actual[:2], expected[:2])
    assert type(restored) is DynamicCache
    assert restored.get_seq_length() == 9


def test_cropping_back_over_a_window_recomputes():
    stock, paged = pair(tiny("mistral", sliding_window=4))
    input_ids, cache = batch(20)["input_ids"], hf_paged.PagedCache(paged)
    with torch.no_grad():
        paged(input_ids, **{CACHE: cache})
        cache.crop(-11)
        assert_same(paged(input_ids[:, 9:12], **{CACHE: cache}).logits, stock(input_ids).logits[:, 9:12])
    assert_route(paged, "lockstep")


def test_gradients_flow_through_it():
    stock, paged = pair()
    for model, cache in ((stock, DynamicCache()), (paged, hf_paged.PagedCache(paged))):
        model(batch(6)["input_ids"], **{CACHE: cache})
        model(batch(2)["input_ids"], **{CACHE: cache}).logits.sum().backward()
    assert_same(paged.model.embed_tokens.weight.grad, stock.model.embed_tokens.weight.grad)
    assert_route(paged, "cache")


@pytest.mark.parametrize("route", ["auto", "lockstep", "cache"])
def test_the_cache_of_an_output_can_be_passed_back_and_does_not_starve_the_pool(route):
    stock, paged = pair(route=route, num_blocks=16)
    inputs, name = batch(9, 4), "continuous" if route == "auto" else route
    outputs = [model.generate(**inputs, max_new_tokens=6, return_dict_in_generate=True) for model in (stock, paged)]
    check(stock, paged, name, **batch(50, seed=4))
    input_ids = torch.cat([outputs[0].sequences, batch(3, 3)["input_ids"]], dim=1)
    mask = torch.cat([inputs["attention_mask"], torch.ones(2, 9, dtype=torch.long)], dim=1)
    expected, actual = (
        model.generate(input_ids, attention_mask=mask, max_new_tokens=6, **{CACHE: output[CACHE]})
        for model, output in zip((stock, paged), outputs, strict=True)
    )
    assert torch.equal(actual, expected)
    assert_route(paged, "cache" if route == "cache" else "lockstep")


def test_a_prompt_cache_is_reused_through_deepcopy():
    stock, paged = pair(prefix_cache=False)
    stem, cache = prompts(21)[0], hf_paged.PagedCache(paged)
    with torch.no_grad():
        paged(**padded([stem]), **{CACHE: cache})
    for ending in prompts(3, 3, seed=1):
        inputs = padded([stem + ending]) | {"max_new_tokens": 1}
        assert torch.equal(paged.generate(**inputs, **{CACHE: copy.deepcopy(cache)}), stock.generate(**inputs))
    assert hf_paged.stats(paged).computed_tokens == 21 + 3 + 3
    assert_route(paged, "lockstep")


def test_old_kv_is_kept_across_a_weight_change_and_never_silently_recomputed():
    stock, paged = pair(num_blocks=8, preemption="recompute")
    both = Both(stock, paged)
    both.feed(1, 9)
    for model in both.models:
        model.load_state_dict(tiny(seed=5).state_dict())
    both.feed(1, 4)
    assert_route(paged, "lockstep")
    check(stock, paged, **batch(20, seed=9), eos_token_id=999)  # takes its blocks
    with pytest.raises(hf_paged.PagedError, match="have changed"):
        both.feed(1, 1)


@torch.no_grad()
def test_the_last_logits_of_a_batch_that_is_padded_on_the_right():
    stock, paged = pair()
    inputs = padded(prompts(7, 3), side="right") | {"position_ids": torch.arange(7)[None], "logits_to_keep": 1}
    actual = paged(**inputs, **{CACHE: hf_paged.PagedCache(paged)}).logits
    assert_route(paged, "lockstep")
    assert_same(actual[0], stock(**inputs).logits[0])
    assert not actual[1].any()


def test_a_layer_that_outlives_its_cache_says_so():
    layer = pair()[1].generate(**batch(5), max_new_tokens=2, return_dict_in_generate=True)[CACHE].layers[0]
    gc.collect()
    with pytest.raises(hf_paged.PagedError, match="keep the cache"):
        _ = layer.keys


def test_a_cache_that_is_collected_while_the_pool_shrinks_leaks_nothing(monkeypatch):
    stock, paged = pair(route="cache")
    held = [paged.generate(**batch(9), max_new_tokens=2, return_dict_in_generate=True) for _ in range(2)]
    copy_to = GroupMemory.copy_to
    monkeypatch.setattr(GroupMemory, "copy_to", lambda *arguments: held.clear() or copy_to(*arguments))
    del held[0]
    hf_paged.release(paged)
    assert not held
    assert hf_paged.stats(paged).blocks_in_use == 0
    check(stock, paged, "cache", **batch(9))


def test_bad_use():
    with pytest.raises(hf_paged.PagedError, match="enable"):
        hf_paged.PagedCache(tiny())
    stock, paged = pair()
    both = Both(stock, paged)
    both.feed(2, 5)
    with torch.no_grad():
        with pytest.raises(ValueError, match="holds 2 rows"):
            paged(batch(1)["input_ids"], **{CACHE: both.caches[1]})
        with pytest.raises(ValueError, match="vocabulary"):
            paged(torch.tensor([[3], [500]]), **{CACHE: both.caches[1]})
    both.feed(2, 1)
