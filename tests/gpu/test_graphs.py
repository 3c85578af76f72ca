"""CUDA graphs are captured once, only where that is safe, and never change a token."""

import gc
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model

import hf_paged
from hf_paged.engine.cuda import capture, graphs
from hf_paged.engine.memory import kv_cache
from hf_paged.patches.runtime import unwrap
from tests.gpu.support import ENDLESS, SCORED, check, graphs_of, on_gpu, pair
from tests.support import models
from tests.support.models import tiny


@pytest.mark.parametrize("mode", [{}, {"num_beams": 3}, SCORED], ids=str)
def test_a_repeated_call_captures_nothing_though_the_pool_moves(mode, monkeypatch):
    monkeypatch.setattr(kv_cache, "SLACK_BYTES", 0)
    monkeypatch.setattr(kv_cache, "IDLE_BYTES_ELSEWHERE", 4096)
    monkeypatch.setattr("hf_paged.engine.memory.layer_group.MIN_GROWTH", 1)
    stock, paged = pair(max_batch_tokens=16)
    arguments = on_gpu(9, 3, 14, 20, 5) | mode | {"eos_token_id": list(range(2, 9)), "max_new_tokens": 20}
    route = "lockstep" if mode is SCORED else "continuous"
    check(stock, paged, route, **arguments)
    first, stats = graphs_of(paged), hf_paged.stats(paged)
    assert first
    assert mode is SCORED or stats.committed_bytes <= 4096 < stats.peak_blocks * 1024
    check(stock, paged, route, **arguments)
    assert all(graphs_of(paged)[bucket] is graph for bucket, graph in first.items())
    assert {bucket for bucket in graphs_of(paged) if bucket.is_decode} <= first.keys()


def test_steps_are_replayed(machine):
    stock, paged = pair()
    check(stock, paged, **on_gpu(9, 3, 14), **ENDLESS)
    machine.counts.clear()
    check(stock, paged, **on_gpu(4, 7, 12, seed=1), **ENDLESS)
    assert (machine.counts["captures"], machine.counts["replays"]) == (0, 16)


def test_only_the_buckets_that_steps_need_are_captured_and_rehearsed_once(machine, monkeypatch):
    rehearsals, rehearse = [], capture._find_sync
    monkeypatch.setattr(capture, "_find_sync", lambda forward: rehearsals.append(1) or rehearse(forward))
    stock, paged = pair(tiny(max_position_embeddings=2048))
    for lengths in ([3] * 40, [3] * 2, [1100, 3]):  # the longer row fits the tables that there are
        check(stock, paged, **on_gpu(*lengths), **ENDLESS | {"max_new_tokens": 3})
    assert [bucket.tokens for bucket in graphs_of(paged) if bucket.is_decode] == [48, 2]
    assert (machine.counts["captures"], len(rehearsals)) == (4, 2)


@pytest.mark.parametrize("uses_model", [False, True])
def test_drafts_are_verified_in_replayed_steps(machine, uses_model):
    stock, paged = pair(speculate="auto")
    arguments = on_gpu(9, 3) | ENDLESS | {"suppress_tokens": [0, 1, 2, *range(6, 97)], "max_new_tokens": 24}
    asked, expected = {"assistant_model": tiny(seed=3).cuda()} if uses_model else {}, stock.generate(**arguments)
    with models.always_drafting():
        assert torch.equal(paged.generate(**arguments, **asked), expected)
        before = hf_paged.stats(paged)
        machine.counts.clear()
        assert torch.equal(paged.generate(**arguments, **asked), expected)
    stats = hf_paged.stats(paged)
    assert (stats.route, stats.backend) == ("continuous", "triton") and stats.accepted_tokens > before.accepted_tokens
    assert machine.counts["replays"] >= stats.steps - before.steps - 1 and not machine.counts["captures"]


def test_graphs_follow_the_weights():
    stock, paged = pair()
    check(stock, paged, **on_gpu(9, 3), **ENDLESS)
    for model in (stock, paged):
        model.lm_head.weight.data = model.lm_head.weight.data.flip(0)
    check(stock, paged, **on_gpu(9, 3), **ENDLESS)
    assert graphs_of(paged)


def test_graphs_outlast_training_and_switches_of_mode():
    models = stock, paged = pair()
    held = []
    for _ in range(2):
        for is_training in (True, False):
            check(stock.train(is_training), paged.train(is_training), **on_gpu(9), max_new_tokens=3)
        for parameter in (parameter for model in models for parameter in model.parameters()):
            parameter.data.mul_(0.9)
        held.append(graphs_of(paged).values())
    assert list(map(id, held[0])) == list(map(id, held[1])) != []


def test_a_capture_that_runs_out_of_memory_is_tried_again_at_the_next_call(monkeypatch):
    stock, paged = pair()
    real, attempts = capture.capture, []

    def short_of_memory(*arguments):
        attempts.append(1)
        if len(attempts) == 2:
            raise torch.OutOfMemoryError
        return real(*arguments)

    monkeypatch.setattr(graphs, "capture", short_of_memory)
    for count in (1, 2):
        check(stock, paged, **on_gpu(9, 3, 5, seed=count), **ENDLESS)
        assert len(graphs_of(paged)) == count
    assert len(attempts) == 3


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_experts_are_replayed_for_any_number_of_rows(implementation):
    stock, paged = pair(experts(implementation))
    check(stock, paged, **on_gpu(*range(2, 14)), max_new_tokens=3, eos_token_id=999)
    assert graphs_of(paged)
    assert hf_paged.stats(paged).fused == 1
    assert models.count_fallbacks(paged) == 0


def test_large_and_small_steps_of_experts_are_no_change_of_the_model(monkeypatch):
    monkeypatch.setattr("hf_paged.engine.cuda.buckets.MAX_MIXED_TOKENS", 0)
    stock, paged = pair(experts("grouped_mm"))
    for seed in range(4):
        check(stock, paged, **on_gpu(90, 80, seed=seed), max_new_tokens=2, eos_token_id=999)
    assert hf_paged.stats(paged).probes == 1 and paged.config._experts_implementation == "grouped_mm"


def test_the_experts_kernel_itself_is_captured(interpret):
    stock, paged = pair(
        tiny("qwen3_moe", num_hidden_layers=1, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=16)
    )
    interpret()
    check(stock, paged, **on_gpu(3, 2), max_new_tokens=4, eos_token_id=999)
    assert graphs_of(paged)
    assert models.count_fallbacks(paged) == 0


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "gpt_neox", "lora"])
def test_each_familys_program_is_replayed(family):
    model = (
        get_peft_model(tiny(), LoraConfig(r=4, init_lora_weights=False)).eval() if family == "lora" else tiny(family)
    )
    stock, paged = pair(model)
    check(stock, paged, **on_gpu(9, 3), max_new_tokens=4)
    assert graphs_of(unwrap(paged))
    assert hf_paged.stats(paged).fused == 1
    assert models.count_fallbacks(paged) == 0


@pytest.mark.parametrize("interprets", [False, True])
def test_each_replay_draws_its_own_dropout_from_the_users_seed(interprets, interpret):
    _, paged = pair(tiny(attention_dropout=0.3, num_hidden_layers=1).train())
    interpret(interprets)
    prompts, results = on_gpu(5)["input_ids"].repeat(3, 1), []
    for seed in (0, 1, 1, 2):
        torch.manual_seed(seed)
        results.append(torch.stack(models.with_logits(paged, input_ids=prompts, eos_token_id=999, max_new_tokens=2)[1]))
    models.assert_route(paged, "continuous", "triton")
    assert {bucket.is_decode for bucket in graphs_of(paged)} == {True, False}
    assert torch.equal(results[1], results[2]) and not torch.equal(results[2], results[3])
    assert not torch.equal(results[1][0, 0], results[1][0, 1])


class Waiting(torch.nn.Module):
    def __init__(self, inner, wait):
        super().__init__()
        self.inner, self.wait = inner, wait

    def forward(self, x):
        self.wait(x)
        return self.inner(x) * 1.5


def waiting(wait):
    model = tiny()
    model.model.norm = Waiting(model.model.norm, wait)
    return model


def experts(implementation):
    model = tiny("mixtral", num_local_experts=2, num_experts_per_tok=1)
    model.set_experts_implementation(implementation)
    return model


SYNCING = {
    "dynamic RoPE": lambda: tiny(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}),
    "a loop over experts": lambda: tiny("jetmoe", kv_channels=8, num_local_experts=2, num_experts_per_tok=1),
    "a sync within an operator": lambda: waiting(torch.nonzero),
    "synchronize": lambda: waiting(lambda x: torch.cuda.synchronize()),
    "an upload": lambda: waiting(lambda x: torch.ones(2).to(x.device, non_blocking=True)),
    "a new tensor": lambda: waiting(lambda x: torch.tensor([1.0], device=x.device)),
}


@pytest.mark.parametrize("cause", SYNCING)
def test_a_forward_that_syncs_never_begins_a_capture(cause, monkeypatch, caplog):
    begun = []
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: begun.append(1))
    stock, paged = pair(SYNCING[cause]())
    with caplog.at_level(logging.WARNING, "hf_paged"):
        for _ in range(2):
            check(stock, paged, **on_gpu(9, 3, 5), max_new_tokens=4)
    assert not begun
    assert ["without CUDA graphs" in message for message in caplog.messages] == [True]
    assert torch.cuda.get_sync_debug_mode() == 0


@pytest.mark.parametrize("dropout", [0.0, 1e-9])
def test_a_capture_that_fails_leaves_random_draws_working(dropout, machine, monkeypatch):
    monkeypatch.setattr(capture, "_find_sync", lambda forward: None)
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    stock, paged = pair(tiny(rope_parameters=rope, attention_dropout=dropout).train())
    with pytest.warns(RuntimeWarning, match="capturing one failed") as warned:
        models.check(stock, paged, "continuous", "triton", **on_gpu(9, 3), **ENDLESS)
    assert len(warned) == 1
    assert machine.counts["failed captures"]
    assert torch.rand(3, device="cuda").shape == (3,)


@pytest.mark.parametrize(("bad_graphs", "kept"), [(1, True), (99, False)])
def test_a_replay_that_differs_is_not_used(bad_graphs, kept, monkeypatch, recwarn):
    real, count = capture.capture, iter(range(999))
    monkeypatch.setattr(graphs, "capture", lambda *a: [bool, real(*a)][next(count) >= bad_graphs])
    stock, paged = pair()
    models.check(stock, paged, "continuous", "triton", **on_gpu(9, 3), **ENDLESS)
    assert bool(graphs_of(paged)) == kept
    assert sum("a replay differs" in str(warning.message) for warning in recwarn) == (not kept)


def test_a_row_of_nan_is_no_fault_of_a_graph():
    model = tiny(tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[5] = torch.nan
    stock, paged = pair(model)
    inputs = on_gpu(4, 4, 4)
    inputs["input_ids"][0, -1] = 5
    check(stock, paged, **inputs, **ENDLESS)
    assert {bucket.is_decode for bucket in graphs_of(paged)} == {True, False}


def test_another_thread_may_draw_during_a_capture(machine):
    stock, paged = pair()
    draws = []

    def draw_elsewhere(name):
        if name == "embedding" and torch.cuda.is_current_stream_capturing():
            assert not gc.isenabled()  # a collection may destroy an old graph, which would break the capture
            with ThreadPoolExecutor(1) as other:
                draws.append(other.submit(torch.rand, 3, device="cuda").result())

    machine.before_operator = draw_elsewhere
    check(stock, paged, **on_gpu(9), **ENDLESS)
    assert draws


@pytest.mark.parametrize("route", ["continuous", "lockstep", "cache"])
def test_threads_with_streams_of_their_own(route):
    """Two models capture at once, and each is driven from two streams. The pretend device raises on a race."""
    pairs = [pair(tiny(seed=seed), route="auto" if route == "continuous" else route) for seed in range(2)]
    ready = threading.Barrier(4)

    def work(index):
        stock, paged = pairs[index % 2]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            arguments = on_gpu(9, 3 + index, seed=index) | {"eos_token_id": 999, "max_new_tokens": 8}
            expected = stock.generate(**arguments).tolist()
            ready.wait()
            assert paged.generate(**arguments).tolist() == expected
            models.assert_route(paged, route, "triton")

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_weights_written_on_the_callers_stream_are_waited_for():
    stock, paged = pair()
    check(stock, paged, **on_gpu(9, 3), **ENDLESS)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.no_grad():
        for _ in range(2):
            for parameter in (*stock.parameters(), *paged.parameters()):
                parameter.mul_(0.9)
            check(stock, paged, **on_gpu(9, 3), **ENDLESS)
    torch.cuda.synchronize()
