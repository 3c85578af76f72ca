"""`backend="virtual"`: the kernel, the layout, and `generate` on top of them."""

import copy
import sys

import pytest
import torch

import hf_paged
from hf_paged.engine.memory import pages, virtual
from hf_paged.kernels import virtual as kernel
from hf_paged.kernels.conformance import check_backend
from hf_paged.kernels.interface import LayerSpec, Scoring
from tests.support.models import batch, check, pair, prompts, tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's virtual memory calls")
CALLS = [{}, {"num_beams": 3}, {"do_sample": True, "top_k": 1, "num_return_sequences": 3}]
ROWS = batch(9, 21, 1, 16, 4)


def models(model=None, **options):
    return pair(model, backend="virtual", **options)


@pytest.fixture(autouse=True)
def reads_in_place(request, monkeypatch):
    """Within the engine, no sequence is ever gathered."""
    plan = kernel._plan

    def checked(*arguments):
        spans = plan(*arguments)
        assert "conforms" in request.node.name or all(isinstance(span.blocks, slice) for span in spans)
        return spans

    monkeypatch.setattr(kernel, "_plan", checked)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("shape", "block_size"), [((6, 2, 32, 32), 16), ((4, 4, 24, 8), 1), ((4, 1, 8, 8), 256)])
def test_it_conforms(shape, block_size, dtype):
    spec = LayerSpec(*shape, dtype, torch.device("cpu"))
    for window in (None, 1, 20):
        for extra in ({}, {"softcap": 2.0}, {"sinks": torch.linspace(-1, 1, spec.num_heads)}):
            lengths = [(1, 70), (45, 45), (1, 1), (9, 75), (1, 32), (5, 5)]
            check_backend(kernel.VirtualBackend(), spec, block_size, lengths, Scoring(0.25, window, **extra))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("mistral", {"sliding_window": 5}),
        ("gemma2", {"sliding_window": 6, "attn_logit_softcapping": 2.0, "attention": "eager"}),
    ],
)
def test_it_gives_stocks_tokens(name, settings):
    stock, paged = models(tiny(name, **settings), max_batch_tokens=13)
    for call in CALLS:
        check(stock, paged, backend="virtual", **ROWS, **call)
    check(stock, paged, "lockstep", "virtual", **ROWS, num_beams=2, return_dict_in_generate=True, output_scores=True)


@pytest.mark.sweep
@pytest.mark.parametrize("preemption", ["swap", "recompute"])
@pytest.mark.parametrize("cap", [{"num_blocks": 28}, {"max_kv_memory": 28 * 4 * 256}], ids=str)
def test_preemption_changes_no_token(preemption, cap):
    stock, paged = models(preemption=preemption, **cap)
    for call in CALLS:
        check(stock, paged, backend="virtual", **ROWS, **call)
    stats = hf_paged.stats(paged)
    assert stats.preemptions and bool(stats.swapped_blocks) == (preemption == "swap")
    assert stats.peak_blocks <= 28 and stats.committed_bytes <= 28 * 4 * 256 and not stats.blocks_in_use


@pytest.mark.parametrize("settings", [{}, {"sliding_window": 5}], ids=str)
def test_sequences_may_outgrow_their_ranges_and_outnumber_them(settings, monkeypatch):
    monkeypatch.setattr(virtual, "RANGE_TOKENS", 16)
    monkeypatch.setattr(virtual, "MAX_RANGES", 16)
    monkeypatch.setattr(virtual, "MAX_IDLE_BYTES", 0)
    stock, paged = models(tiny("mistral", **settings))
    for call in CALLS:
        check(stock, paged, backend="virtual", **ROWS, **call)


@torch.no_grad()
def test_a_cache_forks_and_crops():
    stock, paged = models()
    tokens, cache = torch.tensor(prompts(20, 20)), hf_paged.PagedCache(paged)
    paged(tokens[:, :14], past_key_values=cache)
    twin = copy.deepcopy(cache)
    twin.crop(-4)
    other = torch.cat([tokens[:, :10], tokens[:, :8]], dim=1)
    hf_paged.release(paged)
    for ids, past in ((other, twin), (tokens, cache)):
        start = past.get_seq_length()
        actual = paged(ids[:, start:], past_key_values=past).logits
        torch.testing.assert_close(actual, stock(ids).logits[:, start:], atol=3e-4, rtol=1e-4)


def test_pages_are_mapped_ahead_and_kept_for_the_next_call(monkeypatch):
    _, paged = models()
    calls = []
    monkeypatch.setattr(pages.HostReservation, "commit", lambda *_: calls.append("commit"))
    monkeypatch.setattr(pages.HostReservation, "decommit", lambda *_: calls.append("decommit"))
    for seed in range(2):
        paged.generate(**batch(5, seed=seed), max_new_tokens=40, eos_token_id=None)
    assert calls == ["commit"]
    hf_paged.release(paged)
    assert calls == ["commit", "decommit"] and hf_paged.stats(paged).committed_bytes == 0


def test_a_platform_without_the_calls_refuses_it_and_runs_the_default(monkeypatch):
    monkeypatch.setattr(pages, "sys", type("sys", (), {"platform": "win32"}))
    with pytest.raises(hf_paged.UnsupportedError, match=r"virtual.*Linux.*backend='auto'"):
        models()
    check(*pair(), **ROWS)
