"""Calls from several threads join one batch, and cannot harm each other."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hf_paged
from hf_paged.engine.forward_batch import BatchKey
from hf_paged.engine.reclaim import Reclaimer
from tests.support.models import Streamer, assert_route, batch, pair, tiny

ENDLESS = {"eos_token_id": 999}
KINDS = [{}, {"num_beams": 2}, {"repetition_penalty": 1.4}, {"max_time": 1e6}]


def together(*functions):
    barrier = threading.Barrier(len(functions))

    def run(function):
        barrier.wait()
        return function()

    with ThreadPoolExecutor(len(functions)) as pool:
        return [pool.submit(run, function) for function in functions]


def continuously(paged, call):
    output = paged.generate(**call)
    assert_route(paged, "continuous")
    return output


@pytest.mark.sweep
@pytest.mark.parametrize("num_blocks", [None, 40])
def test_sixteen_threads_get_their_solo_results(num_blocks):
    stock, paged = pair(num_blocks=num_blocks)
    calls = [batch(3 + i, seed=i) | KINDS[i % 4] | ENDLESS | {"max_new_tokens": 30 + i} for i in range(16)]
    futures = together(*[lambda call=call: (paged.generate(**call), hf_paged.stats(paged)) for call in calls])
    for call, future in zip(calls, futures, strict=True):
        assert torch.equal(future.result()[0], stock.generate(**call))
        own = future.result()[1]
        assert (own.route, own.backend) == ("lockstep" if "max_time" in call else "continuous", "cpu")
    stats = hf_paged.stats(paged)
    assert stats.peak_running > 2
    assert (stats.route, stats.blocks_in_use) == (None, 0)


def test_a_stalled_or_failing_callback_harms_no_other_call():
    stock, paged = pair()
    call, stalled, finished = batch(7) | ENDLESS | {"max_new_tokens": 20}, threading.Event(), threading.Event()

    class Stalling(Streamer):
        def put(self, tokens):
            self.seen.append(threading.get_ident())
            if len(self.seen) == 3:
                stalled.set()
                assert finished.wait(60)
                assert set(self.seen) == {threading.get_ident()}
                raise KeyError

    def other():
        stalled.wait(60)
        output = continuously(paged, call)
        finished.set()
        return output

    failing, fine = together(lambda: paged.generate(**call, streamer=Stalling()), other)
    assert isinstance(failing.exception(), KeyError)
    assert torch.equal(fine.result(), stock.generate(**call))
    assert hf_paged.stats(paged).blocks_in_use == 0


def test_a_row_that_breaks_the_forward_fails_only_its_own_call(monkeypatch):
    stock, paged = pair()
    run = BatchKey.run

    def failing(context, step):
        if (step.position_ids == 60).any():
            raise ZeroDivisionError
        return run(context, step)

    monkeypatch.setattr(BatchKey, "run", failing)
    calls = [batch(length) | ENDLESS | {"max_new_tokens": 45} for length in (30, 5, 6)]
    bad, *good = together(*[lambda call=call: continuously(paged, call) for call in calls])
    assert isinstance(bad.exception(), ZeroDivisionError)
    for call, future in zip(calls[1:], good, strict=True):
        assert torch.equal(future.result(), stock.generate(**call))


def test_autocast_and_ordinary_forwards_stay_with_their_own_thread():
    stock, paged = pair()
    call = batch(9) | ENDLESS | {"max_new_tokens": 60}

    def with_autocast():
        with torch.autocast("cpu", torch.bfloat16):
            return paged.generate(**call)

    def forwards():
        return all(torch.equal(paged(**batch(9, 4)).logits, stock(**batch(9, 4)).logits) for _ in range(20))

    solo = with_autocast()
    assert_route(paged, "continuous")
    hf_paged.release(paged)
    rounded, exact, ordinary = together(with_autocast, lambda: paged.generate(**call), forwards)
    assert torch.equal(rounded.result(), solo)
    assert torch.equal(exact.result(), stock.generate(**call))
    assert ordinary.result()


def test_two_busy_models_take_turns_at_a_budget_that_fits_one(monkeypatch):
    models = [pair(tiny(seed=seed)) for seed in range(2)]
    monkeypatch.setenv("HF_PAGED_MEMORY", "20KiB")
    call = batch(10) | ENDLESS | {"max_new_tokens": 50}
    futures = together(*[lambda paged=paged: continuously(paged, call) for _, paged in models])
    for (stock, _), future in zip(models, futures, strict=True):
        assert torch.equal(future.result(), stock.generate(**call))


def test_two_models_that_both_outgrow_the_budget_do_not_wait_for_each_other(monkeypatch):
    models = [pair(tiny(seed=seed))[1] for seed in range(2)]
    monkeypatch.setenv("HF_PAGED_MEMORY", "20KiB")
    monkeypatch.setattr(Reclaimer, "busy", True)  # as each is while the other recomputes
    for future in together(*[lambda m=m: m.generate(**batch(10), max_new_tokens=200, **ENDLESS) for m in models]):
        assert isinstance(future.exception(), hf_paged.CapacityError)
