"""Ctrl-C, cancelling, forking and exiting, at any moment, leave everything able to go on."""

import asyncio
import itertools
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import hf_paged
from hf_paged.engine import model_runner
from hf_paged.engine.forward_batch import BatchKey
from hf_paged.engine.memory.gathered import GatheredRows
from tests.support.models import assert_route, batch, byte_tokenizer, padded, pair, prompts, submit, text_model, tiny
from tests.support.sweeps import SLOW

ENDLESS = {"eos_token_id": 999}
# Each with its route, and how many call sites the quick run passes over at a time.
CALLS = {
    "greedy": (padded(prompts(5) * 2) | {"max_new_tokens": 2}, "continuous", 1),
    "overlapped": (batch(5, 2) | {"max_new_tokens": 3, "repetition_penalty": 1.3}, "continuous", 7),
    "beams": (batch(5) | {"max_new_tokens": 2, "num_beams": 2}, "continuous", 7),
    "lockstep": (batch(5, 2) | {"max_new_tokens": 2, "max_time": 1e6}, "lockstep", 11),
    "cache": (padded(prompts(5, 2), "right") | {"max_new_tokens": 2}, "cache", 11),
}


def is_ours(frame):
    return any(each.f_globals.get("__name__", "").startswith("hf_paged") for each in (frame, frame.f_back) if each)


def first_entries(work):
    """Of the function entries that `interrupted_at` counts, the first from each call site."""
    entries, sites = itertools.count(), {}

    def trace(frame, event, _):
        if is_ours(frame):
            sites.setdefault((frame.f_code, frame.f_back.f_code, frame.f_back.f_lineno), next(entries))

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return list(sites.values())


def interrupted_at(entry, work):
    """Raise as the `entry`-th function is entered by our own code, or is our own. Say if there were as many."""
    entries, raised = itertools.count(), []

    def trace(frame, event, _):
        if is_ours(frame) and next(entries) == entry:
            raised.append(KeyboardInterrupt())  # which keeps the frames alive, as a notebook does
            raise raised[0]

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(previous)
    return raised


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("part", range(2))
@pytest.mark.parametrize("kind", CALLS)
def test_an_interrupt_at_each_function_entry(kind, part, monkeypatch):
    """Another caller's work is in the engine meanwhile, and the next call comes from another thread."""
    if kind == "overlapped":
        monkeypatch.setattr(model_runner, "OVERLAPPED_DEVICES", {"cpu"})
    stock, paged = pair(tiny(num_hidden_layers=1))
    call, route, stride = CALLS[kind]
    beside = batch(6, seed=1) | {"max_new_tokens": 3} | ({"num_beams": 2} if kind == "beams" else {})
    expected, expected_beside = stock.generate(**call), stock.generate(**beside)

    def go_on(other):
        assert torch.equal(paged.generate(**call), expected)
        assert_route(paged, route)
        assert torch.equal(other.output(), expected_beside)

    with ThreadPoolExecutor(1) as thread, torch.enable_grad():
        go_on(submit(paged, **beside))
        other = submit(paged, **beside)
        sites = first_entries(partial(paged.generate, **call))
        go_on(other)
        for entry in itertools.count(part, 2) if SLOW else sites[part * stride :: 2 * stride]:
            other = submit(paged, **beside)
            raised = interrupted_at(entry, partial(paged.generate, **call))
            assert torch.is_grad_enabled()
            thread.submit(go_on, other).result(timeout=60)
            assert hf_paged.stats(paged).blocks_in_use == 0, entry
            if not raised:
                break
    assert entry > 500
    assert torch.equal(paged(**batch(4)).logits, stock(**batch(4)).logits)


ROUTES = {
    "lockstep": {"max_time": 1e6},
    "cache": {"output_attentions": True},
    "stock": {"cache_implementation": "static"},
}


@pytest.mark.sweep
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("method", ["agenerate", "astream"])
def test_cancelling_stops_within_a_step(method, route):
    model, steps, cancelled = hf_paged.enable(text_model()), [], threading.Event()

    def processor(input_ids, scores):
        steps.append(hf_paged.stats(model).route)
        if len(steps) == 3:
            assert cancelled.wait(60)
        return scores

    generator = hf_paged.TextGenerator(model, byte_tokenizer(), max_new_tokens=200, **ENDLESS, **ROUTES[route])

    async def work():
        if method == "agenerate":
            return await generator.agenerate(["one", "two"], logits_processor=[processor])
        return [piece async for piece in generator.astream("one", logits_processor=[processor])]

    async def main():
        task = asyncio.ensure_future(work())
        while len(steps) < 3:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.sleep(0.01)
        cancelled.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert steps == [route] * len(steps)
    assert len(steps) <= 4
    assert hf_paged.stats(model).blocks_in_use == 0


def run_script(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.system
def test_the_interpreter_exits_with_endless_work_left():
    script = f"""
import asyncio, contextlib, threading, hf_paged
from tests.support.models import byte_tokenizer, text_model
from tests.support.sweeps import SLOW
generator = hf_paged.TextGenerator(text_model(), byte_tokenizer(), max_new_tokens=10**6, eos_token_id=999)
routes = [{{}}, {ROUTES["lockstep"]}, {ROUTES["cache"]}, {{"use_cache": False, "max_time": 1e6}}]
streams = [generator.stream("a", **route) for route in routes]
print([bool(next(stream)) for stream in streams])
async def endless():
    with contextlib.suppress(RuntimeError):
        await generator.agenerate("c")
threading.Thread(target=asyncio.run, args=[endless()]).start()
loop = asyncio.new_event_loop()
tasks = [loop.create_task(generator.agenerate("b", **route)) for route in routes]
loop.run_until_complete(asyncio.sleep(0.5))
"""
    assert run_script(script) == f"{[True] * 4}\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("route", ["auto", "cache"])
def test_a_child_that_is_forked_in_the_middle_of_a_step(route, monkeypatch):
    stock, paged = pair(route=route)
    ids, cache = batch(12)["input_ids"], hf_paged.PagedCache(paged)
    with torch.no_grad():
        expected = stock(ids).logits[:, -1]
        paged(ids[:, :-1], past_key_values=cache)
    inside, forked = threading.Event(), threading.Event()
    owner = BatchKey if route == "auto" else GatheredRows
    name = "run" if route == "auto" else "_write"
    real = getattr(owner, name)

    def pausing(*arguments):
        if not inside.is_set():
            inside.set()
            forked.wait(60)
        return real(*arguments)

    monkeypatch.setattr(owner, name, pausing)
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(paged.generate, **batch(5, seed=1), max_new_tokens=3)
        assert inside.wait(60)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork()
        if not child:
            try:
                threading.Timer(60, os._exit, [2]).start()
                with torch.no_grad():
                    logits = paged(ids[:, -1:], past_key_values=cache).logits[:, -1]
                same = torch.equal(paged.generate(ids, max_new_tokens=3), stock.generate(ids, max_new_tokens=3))
                os._exit(int(not (same and torch.allclose(logits, expected, atol=3e-4))))
            finally:
                os._exit(3)
        forked.set()
        assert torch.equal(other.result(), stock.generate(**batch(5, seed=1), max_new_tokens=3))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
