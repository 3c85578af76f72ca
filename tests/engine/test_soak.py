"""The soak's short form, a real cap on the process's memory, and the limits on prompts, rows and the queue."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

import hf_paged
from benchmarks import soak
from benchmarks.engines import stream_tokens
from hf_paged.core.blocks import BlockPool, CacheSpec
from hf_paged.core.scheduler import Scheduler
from hf_paged.core.tables import BlockTables
from hf_paged.core.types import Sequence, SequenceGroup
from hf_paged.engine import reclaim
from hf_paged.engine.forward_batch import BatchKey
from hf_paged.engine.memory.arena import MappedArena, TensorArena
from hf_paged.engine.memory.budget import Account
from hf_paged.engine.memory.layer_group import GroupMemory
from hf_paged.patches.compat import CACHE
from tests.support.models import batch, check, pair, tiny


@pytest.mark.system
def test_short_soak():
    report = soak.soak(requests=1200, rounds=3, compared=0.25)
    assert not report.problems
    assert report.requests.total() == 1200 and set(report.requests) == set(soak.KINDS)
    assert report.outcomes["agreed with stock"] > 100 and report.injected.total()
    assert all(report.engine.values())


def test_each_model_of_the_soak_runs_on_the_kernels():
    *text_models, image_model = soak.make_models(seed=0)
    for stock, paged in text_models:
        check(stock, paged, **soak.Order("greedy", 0, [[5, 6, 7]], 4, compared=True).arguments())
    prompt = [5, *[soak.IMAGE] * soak.IMAGE_TOKENS, 7]
    check(*image_model, **soak.Order("images", 0, [prompt], 4, compared=True, images=(0,)).arguments())


def test_the_soak_notices_a_wrong_token():
    stock, paged = pair()
    for kind in ("greedy", "beam", "sample"):
        order = soak.Order(kind, 0, [[5, 6, 7]], 4, compared=True)
        result = soak.serve(paged, order)
        assert soak.judge(stock, order, result)
        result[0, 3] = stock(result[:1, :3]).logits[0, -1].argmin()
        assert soak.judge(stock, order, result) is None


def test_a_failed_growth_leaves_other_caches_usable(monkeypatch):
    def fail(*_):
        raise MemoryError

    stock, paged = pair(route="cache")
    ids, cache = batch(6)["input_ids"], hf_paged.PagedCache(paged)
    with torch.no_grad():
        paged(ids[:, :5], **{CACHE: cache})
        committed = hf_paged.stats(paged).committed_bytes
        for arena in (MappedArena, TensorArena):
            monkeypatch.setattr(arena, "resize", fail)
        with pytest.raises(hf_paged.CapacityError, match="out of memory"):
            paged.generate(**batch(40), max_new_tokens=2)
        assert hf_paged.stats(paged).committed_bytes == committed
        torch.testing.assert_close(paged(ids[:, 5:], **{CACHE: cache}).logits, stock(ids).logits[:, 5:])


def test_a_request_survives_a_failed_swap():
    def fail(_):
        raise MemoryError

    tables = BlockTables(CacheSpec(4), [BlockPool(lambda size: size)], [BlockPool(fail)])
    scheduler, request = Scheduler(tables, 8, 8, True), SequenceGroup([Sequence([1, 2, 3], None)])
    scheduler.add(request)
    scheduler.commit(scheduler.schedule())
    with pytest.raises(MemoryError):
        scheduler.preempt(request)
    assert list(scheduler.groups()) == [request]  # or its caller would wait for ever


def test_swapping_goes_on_after_the_swap_space_has_once_failed_to_grow(monkeypatch):
    stock, paged = pair(num_blocks=12, preemption="swap")
    resize, failures = GroupMemory.resize, [MemoryError]

    def failing(memory, size):
        if memory.on_host and size and failures:
            raise failures.pop()
        resize(memory, size)

    monkeypatch.setattr(GroupMemory, "resize", failing)
    check(stock, paged, **batch(9, 9, 9, 9, 9), min_new_tokens=20, max_new_tokens=20)
    assert not failures and hf_paged.stats(paged).swapped_blocks


def test_an_engine_that_keeps_running_out_of_memory_does_not_cap_route_cache(monkeypatch):
    stock, paged = pair()
    capped = property(lambda _: {torch.device("cpu"): 0}, lambda *_: None)
    monkeypatch.setattr(Account, "ceilings", capped, raising=False)
    check(stock, paged, "cache", **batch(9, 4), output_attentions=True)


def test_an_unread_stream_does_not_block_another_model(monkeypatch):
    monkeypatch.setattr(reclaim, "PAUSE_SECONDS", 0.05)
    (stock, first), (_, second) = pair(), pair()
    monkeypatch.setenv("HF_PAGED_MEMORY", "16KiB")
    settings = {"min_new_tokens": 9, "max_new_tokens": 9}
    arguments = batch(30) | settings
    stream = stream_tokens(first, arguments["input_ids"][0].tolist(), settings)
    tokens = [next(stream)]
    check(stock, second, **batch(50), max_new_tokens=2)
    assert tokens + list(stream) == stock.generate(**arguments)[0, 30:].tolist()


def test_a_prompt_must_fit_the_pool():
    stock, paged = pair(num_blocks=8)
    with pytest.raises(hf_paged.CapacityError, match="row 1 has a prompt of 33 tokens"):
        paged.generate(**batch(4, 33), max_new_tokens=1)
    assert hf_paged.stats(paged).computed_tokens == 0
    with pytest.raises(hf_paged.CapacityError, match="row 0 has reached 33 tokens"):
        paged.generate(**batch(30), min_new_tokens=8, max_new_tokens=8)
    check(stock, paged, **batch(32), max_new_tokens=1)


def test_a_prompt_must_fit_a_learned_position_table():
    _, paged = pair(tiny("gpt2"))
    with pytest.raises(ValueError, match="has learned 256 positions"):
        paged.generate(**batch(257), max_new_tokens=1)


def test_rows_queue_without_limit_except_on_the_cache_route():
    stock, paged = pair(num_blocks=32, max_running=8)
    rows = batch(*[5] * 300)
    check(stock, paged, **rows, max_new_tokens=2)
    assert hf_paged.stats(paged).peak_running == 8
    with pytest.raises(hf_paged.CapacityError, match="pass fewer rows"):
        hf_paged.enable(paged, num_blocks=32, route="cache").generate(**rows, max_new_tokens=2)


@pytest.mark.system
@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce RLIMIT_AS")
def test_a_real_cap_on_memory():
    # With a fixed threshold, malloc hands large blocks back at once, so the cap means the same on every run.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "131072"}
    command = [sys.executable, "-m", "tests.engine.test_soak"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()[-3000:]


def run_under_a_cap():
    process = psutil.Process()
    process.rlimit(psutil.RLIMIT_AS, (1 << 40, psutil.RLIM_INFINITY))  # under any cap, pools reserve no address space
    # A full step of the first needs 64 MiB for one activation. The second holds 256 KiB of KV for each token.
    wide_stock, wide = pair(tiny(hidden_size=8, intermediate_size=2**15, initializer_range=0.05))
    deep_stock, deep = pair(tiny(hidden_size=64, num_attention_heads=64, num_key_value_heads=64, head_dim=256))
    many, few = batch(*[32] * 16), batch(*[24] * 10)
    expected = wide_stock.generate(**many, max_new_tokens=2), deep_stock.generate(**few, max_new_tokens=2)
    for stock, paged in ((wide_stock, wide), (deep_stock, deep)):
        check(stock, paged, **batch(3), max_new_tokens=2)  # kernels are loaded before the cap
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + (48 << 20), psutil.RLIM_INFINITY))

    sizes, run = [], BatchKey.run

    def spy(context, step):
        sizes.append(step.input_ids.numel())
        return run(context, step)

    with mock.patch.object(BatchKey, "run", spy):
        assert torch.equal(wide.generate(**many, max_new_tokens=2), expected[0])
    assert sizes[:2] == [512, 256], "the step did not shrink"
    assert torch.equal(deep.generate(**few, max_new_tokens=2), expected[1])
    with pytest.raises(hf_paged.CapacityError):
        deep.generate(**batch(250), max_new_tokens=2)
    assert hf_paged.stats(deep).blocks_in_use == 0
    assert torch.equal(deep.generate(**few, max_new_tokens=2), expected[1])


if __name__ == "__main__":
    run_under_a_cap()
