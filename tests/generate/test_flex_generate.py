"""`backend="flex"` through `generate`. Compiling is slow, so the default tests compile one model."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config

import hf_paged
from hf_paged.kernels import flex
from tests.support.marks import compiles
from tests.support.models import batch, check, pair, tiny
from tests.support.sweeps import slow

pytestmark = compiles
GEMMA = {"model_type": "gemma2", "sliding_window": 6, "attn_logit_softcapping": 2.0, "attention": "eager"}


@pytest.mark.system
@pytest.mark.parametrize(
    "settings", [GEMMA, pytest.param({"model_type": "llama"}, marks=slow)], ids=["gemma2", "llama"]
)
def test_it_gives_stocks_tokens_and_compiles_twice(settings):
    before = counters["stats"]["unique_graphs"]
    stock, paged = pair(tiny(**settings), backend="flex")
    for options in ({}, {"num_blocks": 45, "max_batch_tokens": 9, "preemption": "swap"}):
        hf_paged.enable(paged, block_size=4, backend="flex", **options)
        for call in ({}, {"num_beams": 2}, {"do_sample": True, "top_k": 1, "num_return_sequences": 2}):
            check(stock, paged, backend="flex", **batch(9, 41, 1, 16, 30), **call)
        with torch.inference_mode():
            check(stock, paged, "lockstep", "flex", **batch(2), return_dict_in_generate=True, output_scores=True)
    assert hf_paged.stats(paged).preemptions
    hf_paged.enable(paged, block_size=4, backend="flex", kv_budget=16)
    default = pair(stock, kv_budget=16)[1]
    check(default, paged, backend="flex", **batch(30, 7), max_new_tokens=20)
    assert counters["stats"]["unique_graphs"] - before <= 2


def test_a_missing_compiler_is_an_error():
    flex._require_cpp_compiler.cache_clear()
    with (
        config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.raises(hf_paged.UnsupportedError, match=r"no C\+\+ compiler"),
    ):
        pair(backend="flex")


def test_a_failed_compilation_is_an_error(monkeypatch):
    def broken(graph, inputs):
        raise RuntimeError("the compiler crashed")

    monkeypatch.setattr(flex, "_compiled", lambda: torch.compile(lambda rows, *_: rows + 1, backend=broken))
    with pytest.raises(hf_paged.UnsupportedError, match=r"failed to compile.*crashed"):
        pair(backend="flex")
