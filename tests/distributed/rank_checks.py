"""What each of two ranks runs under `torchrun`. The checks share one launch, and each leaves its outcome in a file."""

import contextlib
import dataclasses
import gc
import io
import os
import sys
import time
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from transformers import AutoModelForCausalLM, pipeline
from transformers.distributed import DistributedConfig

import hf_paged
from hf_paged.engine.memory import budget
from hf_paged.patches import sharding
from hf_paged.patches.compat import CACHE
from tests.distributed.launching import WORDS, recipe, stock_completions
from tests.support.models import assert_route, assert_same, batch, check, padded, prompts, tiny

RANK = int(os.environ.get("RANK", 0))
INPUTS = batch(9, 14, 5, 11)
BLOCK_BYTES = 2 * 2 * 4 * 8 * 4  # of one rank: layers, K and V, tokens, one head's width, fp32
SHORT_TIMEOUT = 4
CHECKS = []


def registered(function):
    CHECKS.append(function.__name__)
    return function


def whole():
    return AutoModelForCausalLM.from_pretrained("model")


def sharded(name="model", **options):
    model = AutoModelForCausalLM.from_pretrained(name, distributed_config=DistributedConfig(tp_size=2))
    return hf_paged.enable(model, **{"block_size": 4} | options)


def from_both(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def assert_same_stats(model):
    first, second = from_both(dataclasses.asdict(hf_paged.stats(model)))
    assert first == second, (first, second)


def check_sampling(model, alone, route, **arguments):
    """Whatever the second rank's seed, both return what one process does with the first rank's."""
    arguments = INPUTS | {"do_sample": True, "max_new_tokens": 12} | arguments
    torch.manual_seed(0)
    expected = alone.generate(**arguments)
    torch.manual_seed(RANK)
    assert_same(model.generate(**arguments), expected)
    assert_route(model, route)


class Streamer:
    def __init__(self, action=bool):
        self.action, self.count = action, 0

    def put(self, tokens):
        self.count += 1
        if self.count == 3:
            self.action()

    def end(self):
        pass


@registered
def the_recipe():
    with contextlib.redirect_stdout(io.StringIO()):
        exec(recipe("Tensor parallelism"), names := {})
    assert_same(names["output"], whole().generate(**names["inputs"], max_new_tokens=8))
    assert_route(names["model"], "continuous")


@registered
def tokens_under_preemption():
    stock, alone = whole(), hf_paged.enable(whole())
    for preemption in ("recompute", "swap", "auto"):
        model = sharded(num_blocks=16, preemption=preemption)
        for run in (
            lambda model: check(stock, model, **INPUTS),
            lambda model: check(stock, model, **INPUTS, num_beams=3),
            lambda model: check_sampling(model, alone, "continuous", num_return_sequences=2),
            lambda model: check_sampling(model, alone, "continuous", num_beams=2),
        ):
            before = hf_paged.stats(model).preemptions
            # The second rank's clock runs a million times too fast.
            with mock.patch("time.perf_counter", lambda: time.monotonic() * (1e6 if RANK else 1)):
                run(model)
            assert hf_paged.stats(model).preemptions > before
        assert_same_stats(model)
        assert bool(hf_paged.stats(model).swapped_blocks) == (preemption != "recompute")


@registered
def each_rank_holds_half_the_kv():
    models = sharded(num_blocks=16), hf_paged.enable(whole(), block_size=4, num_blocks=16)
    for model in models:
        model.generate(**INPUTS, max_new_tokens=12)
    assert [hf_paged.stats(model).committed_bytes for model in models] == [16 * BLOCK_BYTES, 32 * BLOCK_BYTES]


@registered
def the_smallest_pool_holds():
    stock, model = whole(), sharded()
    with mock.patch.object(budget, "spare_bytes", lambda _: (1000 if RANK == 0 else 3) * BLOCK_BYTES):
        check(stock, model, **INPUTS)
    assert_same_stats(model)

    model = sharded(max_kv_memory=(1000 if RANK == 0 else 12) * BLOCK_BYTES)
    with pytest.raises(hf_paged.CapacityError, match="prompt of 60 tokens"):
        model.generate(**batch(60), max_new_tokens=1)
    with pytest.raises(hf_paged.CapacityError, match="has reached"):
        model.generate(**batch(40), min_new_tokens=30, max_new_tokens=30)
    check(stock, model, **INPUTS)
    assert hf_paged.stats(model).preemptions and hf_paged.stats(model).peak_blocks <= 12
    assert_same_stats(model)


@registered
def prefix_hits_and_a_release_on_one_rank():
    stock, model, inputs = whole(), sharded(), batch(17)
    for releases, cached in ((False, 0), (False, 16), (True, 16), (False, 32)):
        if releases and RANK == 1:
            hf_paged.stats(model)
            hf_paged.release(model)
        check(stock, model, **inputs)
        assert hf_paged.stats(model).cached_tokens == cached
        assert_same_stats(model)


@registered
def sampling_in_the_loops_of_transformers():
    stock = whole()
    for route in ("lockstep", "cache"):
        model = sharded(route=route)
        check(stock, model, route, **INPUTS, num_beams=2)
        check_sampling(model, stock, route)
        check_sampling(model, stock, route, num_beams=2)
    check_sampling(model, stock, "stock", cache_implementation="static")
    assert len(set(from_both(torch.rand(()).item()))) == 2  # each has its own generator back


@registered
def one_rank_lowers_the_route():
    stock, model = whole(), sharded()
    expected = stock.generate(**INPUTS, max_new_tokens=6)
    assert_same(model.generate(**INPUTS, max_new_tokens=6, streamer=None if RANK else Streamer()), expected)
    assert_route(model, "lockstep")
    if RANK == 1:
        model.model.norm.register_forward_hook(lambda *_: None)
    check(stock, model, "cache", **INPUTS)


@registered
def max_time_stops_both():
    model, streamer = sharded(), Streamer(lambda: time.sleep(1.0 * RANK))
    output = model.generate(**batch(5), min_new_tokens=40, max_new_tokens=40, max_time=1.0, streamer=streamer)
    assert output.shape[1] < 10


@registered
def a_cache_is_dropped_at_different_times():
    stock, model = whole(), sharded(num_blocks=16)
    caches = [hf_paged.PagedCache(model)]
    with torch.no_grad():
        model(**batch(20), **{CACHE: caches[0]})
    for rank, blocks in ((0, 5), (1, 0)):
        if rank == RANK:
            caches.clear()
            gc.collect()
        check(stock, model, **batch(6, 3))
        assert hf_paged.stats(model).blocks_in_use == blocks


@registered
def text_and_pipelines():
    texts, model = ["one two", "three", "four five six"], sharded(max_running=2)
    expected = stock_completions(Path(), texts)
    generator = hf_paged.TextGenerator(model, max_new_tokens=8)
    assert generator.generate(texts) == expected
    assert "".join(generator.stream(texts[0])) == expected[0]
    assert_route(model, "continuous")
    ours, stock = (pipeline("text-generation", each, tokenizer="model") for each in (model, whole()))
    assert ours(texts, max_new_tokens=8, do_sample=False) == stock(texts, max_new_tokens=8, do_sample=False)
    assert_route(model, "continuous")


@registered
def different_inputs_are_refused():
    stock, model = whole(), sharded()
    for arguments in (batch(5, seed=RANK), batch(5 + RANK), batch(5) | {"num_beams": 1 + RANK}):
        with pytest.raises(hf_paged.PagedError, match="differ in the arguments"):
            model.generate(**arguments, max_new_tokens=4)
    with pytest.raises(hf_paged.PagedError, match="differ in the options"):
        hf_paged.enable(model, block_size=4 << RANK)
    with pytest.raises(hf_paged.PagedError, match="differ in the tokens of a step"), torch.no_grad():
        model(**batch(5 + RANK), **{CACHE: hf_paged.PagedCache(model)})
    with pytest.raises(hf_paged.PagedError, match="differ in the tokens that they chose"):
        model.generate(**batch(5), max_new_tokens=4, prefix_allowed_tokens_fn=lambda *_: [5 + RANK])
    with pytest.raises(ValueError, match="token id"):
        model.generate(**padded([[1000]]), max_new_tokens=4)
    check(stock, model, **INPUTS)


@registered
def a_replica_is_not_sharded():
    stock, model = whole(), hf_paged.enable(whole())
    for _ in range(1 + RANK):
        check(stock, model, **padded(prompts(4 + RANK, 7, seed=RANK)))


@registered
def experts_and_sliding_windows():
    for kind, settings in (("mixtral", {"num_local_experts": 4}), ("gemma2", {"sliding_window": 6})):
        stock = tiny(kind, vocab_size=len(WORDS), **settings)
        stock.save_pretrained(kind)  # only the first rank writes
        dist.barrier()
        check(stock, sharded(kind, num_blocks=24), **INPUTS)


@registered
def fsdp_stays_off_the_kernels():
    model = AutoModelForCausalLM.from_pretrained("model", distributed_config=DistributedConfig(fsdp_size=2))
    check(whole(), hf_paged.enable(model), "stock", **batch(5 + RANK), max_new_tokens=3)


@registered
def an_error_on_one_rank_reaches_the_other():
    model = sharded()
    with pytest.raises(ZeroDivisionError if RANK else hf_paged.PagedError, match="division by zero"):
        model.generate(**batch(5), min_new_tokens=9, max_new_tokens=9, streamer=Streamer(lambda: 1 / (1 - RANK)))
    with pytest.raises(hf_paged.PagedError, match="lost step"):
        model.generate(**batch(5), max_new_tokens=4)
    hf_paged.disable(model)


def impatient():
    """With a group of its own, as the last one may have lost step."""
    sharding._worlds.clear()
    with mock.patch.dict(os.environ, HF_PAGED_RANK_TIMEOUT=str(SHORT_TIMEOUT)):
        return sharded()


def assert_fails_in_time(model, message):
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=message):
        model.generate(**INPUTS, max_new_tokens=8)
    assert time.monotonic() - start < 3 * SHORT_TIMEOUT


def during_a_forward(action):
    """On the second rank, which leaves the first inside one of the model's own collectives."""
    return (
        mock.patch("hf_paged.engine.forward_batch.BatchKey.run", lambda *_: action())
        if RANK
        else contextlib.nullcontext()
    )


@registered
def a_rank_never_calls():
    model = impatient()
    if RANK == 0:
        assert_fails_in_time(model, "has not answered")


@registered
def a_rank_fails_within_a_forward():
    """The model's process group does not survive this."""
    model = impatient()
    with during_a_forward(lambda: 1 / 0), pytest.raises(ZeroDivisionError) if RANK else contextlib.nullcontext():
        assert_fails_in_time(model, "(?i)timed out|lost step")
    if RANK == 1:  # to exit would wake the other rank
        wait_for_outcome(0, "a_rank_fails_within_a_forward")


@registered
def a_rank_dies():
    """Last, and in a new process group."""
    dist.destroy_process_group()
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=RANK, world_size=2)
    model = sharded()
    with during_a_forward(lambda: os._exit(0)):  # on any other status, torchrun itself would end the survivor
        assert_fails_in_time(model, "(?i)connection|lost step")
    assert_fails_in_time(model, "lost step")


def wait_for_outcome(rank, name):
    deadline = time.monotonic() + 10 * SHORT_TIMEOUT
    while not Path(f"{name}.{rank}").exists() and time.monotonic() < deadline:
        time.sleep(0.1)


def main(names):
    os.environ["HF_PAGED_RANK_TIMEOUT"] = "120"
    dist.init_process_group("gloo", timeout=timedelta(seconds=150))
    for name in names:
        if name != "a_rank_dies":
            dist.barrier()
        try:
            globals()[name]()
            outcome = "passed"
        except (Exception, pytest.fail.Exception):
            outcome = traceback.format_exc()
        Path(f"{name}.{RANK}").write_text(outcome)
    os._exit(0)  # a broken group cannot be shut down in order


if __name__ == "__main__":
    main(sys.argv[1:])
