"""Requests and handles: events, fair shares, and errors that stay with their own request."""

from concurrent.futures import CancelledError

import pytest
import torch

import hf_paged
from hf_paged.engine import model_runner
from hf_paged.engine.decoding import sample
from hf_paged.engine.forward_batch import BatchKey
from tests.support.models import batch, check, padded, pair, prompts, submit, tiny

ENDLESS = {"eos_token_id": 999}


def steps_until(handle, is_reached):
    steps = 0
    while not is_reached():
        handle.engine.advance(lambda: False)
        steps += 1
    return steps


@pytest.mark.parametrize("num_beams", [1, 2])
def test_events_carry_each_token_and_the_reason_for_the_end(num_beams):
    stock, paged = pair()
    arguments = batch(5, 9) | {"max_new_tokens": 6, "num_beams": num_beams}
    first, second = stock.generate(**arguments, **ENDLESS)[:, 9:].tolist()
    eos = next(token for token in first[1:] if token not in second)
    expected = stock.generate(**arguments, eos_token_id=eos)[:, 9:].tolist()
    events = list(submit(paged, **arguments, eos_token_id=eos).handle.events())
    for row, tokens in enumerate(expected):
        tokens, reason = (tokens[: tokens.index(eos) + 1], "stop") if eos in tokens else (tokens, "length")
        reasons = [None] * (len(tokens) - 1) + [reason]
        assert [event[1:] for event in events if event.row == row] == list(zip(tokens, reasons, strict=True))


def test_an_aborted_or_dropped_request_frees_its_blocks():
    _, paged = pair()
    aborted, dropped = (submit(paged, **batch(9, seed=seed), max_new_tokens=99, **ENDLESS).handle for seed in range(2))
    assert not aborted.wait(timeout=0)
    aborted.step()
    aborted.abort()
    assert aborted.done and len(aborted.poll()) == 1
    with pytest.raises(CancelledError):
        aborted.result()
    assert hf_paged.stats(paged).blocks_in_use
    del dropped
    assert hf_paged.stats(paged).blocks_in_use == 0


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"num_blocks": 40}, {"max_running": 1}, {"max_batch_tokens": 8}], ids=str)
@pytest.mark.parametrize("many", [{}, {"do_sample": True, "num_return_sequences": 50}, {"num_beams": 2}], ids=str)
def test_a_short_call_starts_within_a_few_steps_beside_thousands_of_rows(many, options):
    stock, paged = pair(**{"max_running": 16} | options)
    count = 100 if "do_sample" in many else 2000
    long = submit(paged, **batch(*[6] * count), max_new_tokens=50, **many, **ENDLESS).handle
    for _ in range(5):
        long.step()
    arguments = batch(4, seed=1) | {"max_new_tokens": 4} | ENDLESS
    short = submit(paged, **arguments)
    if options.get("max_running") == 1:  # the one place changes hands only when a row ends
        assert steps_until(long, lambda: short.handle.done) <= 2 * 50 * many.get("num_beams", 1) + 4
    else:
        assert steps_until(long, lambda: short.handle.request.num_generated) <= 3
        assert steps_until(long, lambda: short.handle.done) <= 5
    assert torch.equal(short.output(), stock.generate(**arguments))


def test_a_large_call_is_not_starved_by_a_stream_of_short_ones_and_keeps_its_order():
    stock, paged = pair(max_running=4)
    arguments = batch(*[5] * 12) | {"max_new_tokens": 4} | ENDLESS
    large, others, finished = submit(paged, **arguments), [], []
    for step in range(200):
        others.append(submit(paged, **batch(3, seed=step), max_new_tokens=4, **ENDLESS))
        large.handle.engine.advance(lambda: False)
        finished += [event.row for event in large.handle.poll() if event.finish_reason]
        if large.handle.done:
            break
    assert finished == list(range(12))
    assert torch.equal(large.output(), stock.generate(**arguments))
    assert sum(other.handle.done for other in others) > 4


def break_the_forward(monkeypatch):
    run = BatchKey.run

    def failing(batch_key, step):
        if (step.position_ids == 38).any():
            raise ZeroDivisionError
        return run(batch_key, step)

    monkeypatch.setattr(BatchKey, "run", failing)
    return ZeroDivisionError


def break_the_decision(monkeypatch):
    choose = sample._choose

    def failing(logits, choices):
        if any(len(choice.group.sequences[0].tokens) == 38 for choice in choices):
            raise ZeroDivisionError
        return choose(logits, choices)

    monkeypatch.setattr(sample, "_choose", failing)
    return ZeroDivisionError


@pytest.mark.sweep
@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("fault", [lambda _: ValueError, break_the_forward, break_the_decision], ids=range(3))
def test_an_error_costs_the_others_nothing(fault, overlaps, monkeypatch):
    """With no other fault, the long row passes the positions that the model has learned."""
    if overlaps:
        monkeypatch.setattr(model_runner, "OVERLAPPED_DEVICES", {"cpu"})
    stock, paged = pair(tiny("gpt2", max_position_embeddings=40))
    earlier = batch(17, seed=9) | {"max_new_tokens": 1}
    check(stock, paged, **earlier)
    error, before = fault(monkeypatch), hf_paged.stats(paged).computed_tokens
    calls = [batch(length, seed=length) | ENDLESS | {"max_new_tokens": 20} for length in (5, 35, 6)]
    first, bad, last = (submit(paged, **call) for call in calls)
    with pytest.raises(error):
        bad.output()
    for call, submitted in ((calls[0], first), (calls[2], last)):
        assert torch.equal(submitted.output(), stock.generate(**call))
    assert hf_paged.stats(paged).computed_tokens - before <= (5 + 19) + 40 + (6 + 19)
    check(stock, paged, **earlier)
    assert hf_paged.stats(paged).cached_tokens == 16


def test_the_token_budget_recovers_from_scattered_lacks_of_memory(monkeypatch):
    _, paged = pair(max_batch_tokens=64)
    handle = submit(paged, **batch(*[5] * 16), max_new_tokens=240, **ENDLESS).handle
    run, failures = BatchKey.run, [0]

    def failing(batch_key, step):
        if failures[0] and step.input_ids.numel() > 1:
            failures[0] -= 1
            raise torch.OutOfMemoryError
        return run(batch_key, step)

    monkeypatch.setattr(BatchKey, "run", failing)
    for _ in range(6):
        failures[0] = 1
        handle.step()
        handle.step()
    failures[0] = 0
    assert handle.engine.scheduler.max_batch_tokens == 1
    assert steps_until(handle, lambda: handle.engine.scheduler.max_batch_tokens == 64) < 50
    assert not handle.done


@pytest.mark.parametrize("kind", ["rows", "samples"])
def test_identical_rows_obey_max_running_in_linear_work(kind, monkeypatch):
    stock, paged = pair(max_running=32)
    choose, sizes, (prompt,) = sample._choose, [], prompts(9)
    monkeypatch.setattr(sample, "_choose", lambda logits, rows: sizes.append(len(rows)) or choose(logits, rows))
    count, settings = 2000, {"max_new_tokens": 2} | ENDLESS
    if kind == "rows":
        call = submit(paged, **padded([prompt] * count), **settings)
    else:
        call = submit(paged, **padded([prompt]), **settings, do_sample=True, top_k=1, num_return_sequences=count)
    scheduler = call.handle.engine.scheduler
    while not call.handle.done:
        call.handle.step()
        assert sum(len(group.rows) for group in scheduler.running) <= 32
    assert torch.equal(call.output(), stock.generate(**padded([prompt]), **settings).expand(count, -1))
    assert max(sizes) <= 32 and sum(sizes) == 2 * count
    stats = hf_paged.stats(paged)
    assert stats.peak_blocks <= 2 + 32 + 8
    assert stats.computed_tokens <= 9 + count + count // 4
