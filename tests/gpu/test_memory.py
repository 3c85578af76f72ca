"""The pool leaves room for activations, and running out of memory costs no call its result."""

import gc
import itertools

import pytest
import torch

import hf_paged
from hf_paged.engine.decoding import sample
from hf_paged.engine.forward_batch import BatchKey
from hf_paged.engine.memory import layer_group
from hf_paged.engine.memory.arena import TensorArena
from tests.gpu.support import ENDLESS, SCORED, check, on_gpu, pair, samples
from tests.pretend import machine as pretend
from tests.support.models import assert_route, tiny
from tests.support.ties import is_rounding_tie


def test_a_pool_under_demand_leaves_the_headroom(machine, monkeypatch):
    monkeypatch.setattr(layer_group, "MIN_GROWTH", 1)
    model = tiny(num_hidden_layers=8, num_key_value_heads=4, head_dim=64)
    stock, paged = pair(model, block_size=16, max_batch_tokens=16, max_running=16)
    arguments = on_gpu(*[30] * 12) | {"eos_token_id": 999, "max_new_tokens": 12}
    expected = stock.generate(**arguments).tolist()
    gc.collect()
    machine.memory = int((torch.cuda.memory_allocated() + (3 << 20)) / 0.9)
    run, free = BatchKey.run, []
    monkeypatch.setattr(BatchKey, "run", lambda *a: free.append(torch.cuda.mem_get_info()[0]) or run(*a))
    monkeypatch.setattr("hf_paged.engine.cuda.graphs.MAX_FAILURES", 0)  # whose memory would come out of the headroom
    assert paged.generate(**arguments).tolist() == expected
    stats = hf_paged.stats(paged)
    assert stats.preemptions
    assert stats.backend == "triton"
    assert 0.95 * machine.memory / 10 <= min(free) <= 1.5 * machine.memory / 10


def test_the_headroom_allows_for_large_activations(machine):
    _, paged = pair(tiny(vocab_size=20_000), max_running=256)
    paged.generate(**on_gpu(3), max_new_tokens=1)
    machine.memory = 200 << 20
    free = torch.cuda.mem_get_info()[0]
    assert paged._hf_paged.runtime.account.room(torch.device("cuda", 0)) <= free - 4 * 256 * 20_000 * 4


@pytest.mark.skipif(pretend.installed, reason="it needs CUDA's own allocator")
def test_a_limit_on_the_allocator_costs_no_result(request):
    """The card has room that the process may not take, so the pool finds its limit only by running out."""
    stock, paged = pair(tiny(num_hidden_layers=8, num_key_value_heads=4, head_dim=128), block_size=16)
    arguments = on_gpu(*[200] * 64) | {"eos_token_id": 999, "max_new_tokens": 24}  # 448 MiB of KV
    expected = stock.generate(**arguments)
    check(stock, paged, **on_gpu(9), **ENDLESS)
    gc.collect()
    torch.cuda.empty_cache()
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    limit = torch.cuda.memory_reserved() + (256 << 20)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    actual = paged.generate(**arguments)
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert_route(paged, "continuous", "triton")
    assert hf_paged.stats(paged).peak_blocks < 64 * 14
    assert torch.equal(actual, expected) or is_rounding_tie(lambda: stock.generate(**arguments), actual, False)


def failing_once_in(period, count):
    calls = itertools.count(1)

    def before_operator(name):
        if (call := next(calls)) % period == 0 and call <= period * count:
            raise torch.OutOfMemoryError("CUDA out of memory")

    return before_operator


@pytest.mark.parametrize("mode", [{"repetition_penalty": 1.3}, {"num_beams": 2}, SCORED], ids=str)
@pytest.mark.parametrize("period", [7, 61, 149, 401])
def test_running_out_at_any_operator_of_a_step(period, mode, machine, monkeypatch):
    stock, paged = pair(max_batch_tokens=16)
    engine = paged._hf_paged.runtime._engine
    step, fail = engine._step, failing_once_in(period, 2)

    def failing_step():
        machine.before_operator = fail
        try:
            step()
        finally:
            machine.before_operator = None

    monkeypatch.setattr(engine, "_step", failing_step)
    check(stock, paged, "lockstep" if mode is SCORED else "continuous", **on_gpu(9, 3, 14), **ENDLESS, **mode)
    assert hf_paged.stats(paged).blocks_in_use == 0


@pytest.mark.parametrize("where", ["forward", "sampler"])
def test_work_that_does_not_fit_is_split_and_nothing_is_recomputed(where, monkeypatch):
    arguments = on_gpu(9, 3, 14, 5, 6) | ENDLESS | {"top_p": 0.9, "num_return_sequences": 2}
    _, roomy = pair()
    expected, (_, paged) = samples(roomy, **arguments), pair()
    owner, name = (BatchKey, "run") if where == "forward" else (sample, "sample")
    real, failures = getattr(owner, name), []

    def limited(*given):
        if (given[1].input_ids.numel() if where == "forward" else len(given[0])) > 4:
            failures.append(1)
            raise torch.OutOfMemoryError
        return real(*given)

    monkeypatch.setattr(owner, name, limited)
    monkeypatch.setattr("hf_paged.engine.cuda.graphs.MAX_FAILURES", 0)
    assert samples(paged, **arguments) == expected
    assert 0 < len(failures) <= 6
    assert hf_paged.stats(paged).computed_tokens == hf_paged.stats(roomy).computed_tokens


def test_a_pool_that_has_no_room_to_shrink_costs_no_result(monkeypatch):
    monkeypatch.setattr("hf_paged.engine.memory.kv_cache.SLACK_BYTES", 0)
    resize = TensorArena.resize

    def only_growing(arena, count):
        if 0 < count < len(arena.rows):
            raise torch.OutOfMemoryError
        resize(arena, count)

    stock, paged = pair()
    monkeypatch.setattr(TensorArena, "resize", only_growing)
    for _ in range(2):
        check(stock, paged, **on_gpu(9, 3), max_new_tokens=3)
    assert hf_paged.stats(paged).committed_bytes == 0


def test_an_outgrown_pool_goes_back_to_the_system(monkeypatch):
    emptied = []
    monkeypatch.setattr(layer_group, "MIN_GROWTH", 1)
    stock, paged = pair()
    monkeypatch.setattr(layer_group, "MAX_CACHED", 4096)
    monkeypatch.setattr(layer_group, "empty_cache", lambda: emptied.append(1))
    check(stock, paged, **on_gpu(9, 9), **ENDLESS)
    assert emptied


def test_release_returns_the_memory():
    _, paged = pair()
    paged.generate(**on_gpu(40), **ENDLESS)
    held = torch.cuda.memory_allocated()
    hf_paged.release(paged)
    assert torch.cuda.memory_allocated() < held
    assert hf_paged.stats(paged).committed_bytes == 0


def test_release_returns_pinned_swap_space(machine):
    stock, paged = pair(num_blocks=14, preemption="swap")
    check(stock, paged, **on_gpu(9, 3, 14), **ENDLESS)
    assert hf_paged.stats(paged).swapped_blocks
    assert machine.pinned
    hf_paged.release(paged)
    assert not machine.pinned
