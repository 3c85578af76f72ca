"""`kv_dtype="int8"`. The oracle is the stock model on a cache that rounds what it is given in the same way."""

import copy
import pickle

import pytest
import torch
from transformers import DynamicCache

import hf_paged
from hf_paged import PagedCache, UnsupportedError
from hf_paged.patches.compat import CACHE
from tests.models.test_latent import deepseek
from tests.support.models import (
    FAMILIES,
    always_drafting,
    assert_route,
    batch,
    padded,
    pair,
    prompts,
    tiny,
    with_logits,
)

ENDLESS = {"eos_token_id": None, "max_new_tokens": 12}


class RoundingCache(DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        steps = [each.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127 for each in (keys, values)]
        return super().update(
            *((x / step).round() * step for x, step in zip((keys, values), steps, strict=True)), *args, **kwargs
        )


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "cpu") for name in (*FAMILIES, "deepseek")), ("llama", "reference"), ("mistral", "triton")],
)
def test_logits_are_those_of_a_cache_that_rounds(name, backend):
    model = deepseek() if name == "deepseek" else tiny(name, **FAMILIES[name])
    stock, paged = pair(model, kv_dtype="int8", backend=backend, max_batch_tokens=8)
    tokens, logits = with_logits(paged, **batch(13, 13), eos_token_id=None, max_new_tokens=4)
    assert_route(paged, "continuous", backend)
    with torch.no_grad():
        rounded, exact = (
            stock(tokens, **{CACHE: cache}).logits[:, 12:-1] for cache in (RoundingCache(), DynamicCache())
        )
    errors = [(torch.stack(logits, 1) - each).norm(dim=-1).median() for each in (rounded, exact)]
    assert errors[0] < errors[1] / 20


def test_the_same_memory_holds_nearly_twice_the_tokens():
    sizes = []
    for kv_dtype in (None, "int8"):
        _, paged = pair(tiny(head_dim=64).bfloat16(), block_size=16, num_blocks=8, kv_dtype=kv_dtype)
        paged.generate(**batch(100), max_new_tokens=1)
        sizes.append(hf_paged.stats(paged).committed_bytes)
    assert sizes[0] / sizes[1] >= 1.85


@pytest.mark.parametrize("arguments", [{}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_sharing_and_preemption_change_no_token(preemption, arguments):
    stem, *tails = prompts(17, 1, 6, 9)
    inputs, outputs = padded([stem + tail for tail in tails]), []
    for options in ({"prefix_cache": False}, {"num_blocks": 14, "preemption": preemption}):
        _, paged = pair(kv_dtype="int8", **options)
        torch.manual_seed(0)
        outputs.append(paged.generate(**inputs, **ENDLESS, **arguments))
        assert_route(paged, "continuous")
    stats = hf_paged.stats(paged)
    assert torch.equal(*outputs)
    assert stats.invariant and stats.cached_tokens and stats.preemptions
    assert bool(stats.swapped_blocks) == (preemption == "swap")


def test_drafts_change_no_token():
    inputs = padded([prompts(5)[0] * 4])
    expected = pair(kv_dtype="int8")[1].generate(**inputs, eos_token_id=None, max_new_tokens=60)
    with always_drafting():
        _, paged = pair(kv_dtype="int8", speculate="auto")
        assert torch.equal(paged.generate(**inputs, eos_token_id=None, max_new_tokens=60), expected)
    assert hf_paged.stats(paged).drafted_tokens


def test_a_copy_keeps_the_option():
    _, paged = pair(kv_dtype="int8")
    _, expected = with_logits(paged, **batch(9), **ENDLESS)
    for twin in (copy.deepcopy(paged), pickle.loads(pickle.dumps(paged))):
        assert torch.equal(torch.stack(with_logits(twin, **batch(9), **ENDLESS)[1]), torch.stack(expected))


@pytest.mark.parametrize(
    "options",
    [{"kv_dtype": "fp8"}, {"kv_dtype": torch.int8}, {"route": "cache"}, {"backend": "virtual"}, {"backend": "flex"}],
    ids=str,
)
def test_options_that_cannot_honour_it_are_refused(options):
    with pytest.raises(ValueError, match="kv_dtype"):
        pair(**{"kv_dtype": "int8"} | options)


def test_calls_that_cannot_honour_it_are_refused():
    _, paged = pair(kv_dtype="int8")
    for arguments in ({"output_hidden_states": True, "return_dict_in_generate": True}, {CACHE: DynamicCache()}):
        with pytest.raises(UnsupportedError, match="kv_dtype"):
            paged.generate(**batch(5), max_new_tokens=2, **arguments)
    cache = PagedCache(paged)
    with torch.no_grad():
        paged(**batch(5), **{CACHE: cache})
    with pytest.raises(UnsupportedError, match="kv_dtype"):
        _ = cache.layers[0].keys
