"""Recurrent states and images on a GPU: under CUDA graphs, in a pool that moves, and while the host plans ahead."""

from collections import Counter

import pytest

import hf_paged
from hf_paged.patches.model.mixers import MixerForward
from tests import sweep
from tests.gpu.support import ENDLESS, SCORED, check, graphs_of, on_gpu, pair
from tests.models.test_hybrids import hybrid
from tests.support.vision import image_batch


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
def test_convolutions_and_delta_rules_are_part_of_the_program(name, monkeypatch):
    stock, paged = pair(hybrid(name), max_batch_tokens=16)
    check(stock, paged, **on_gpu(3), max_new_tokens=1)
    monkeypatch.setattr(MixerForward, "run", None)
    check(stock, paged, **on_gpu(21, 1, 6), **ENDLESS)
    assert graphs_of(paged)


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2", "mamba2"])
def test_states_under_graphs(name, monkeypatch):
    monkeypatch.setattr("hf_paged.engine.memory.layer_group.MIN_GROWTH", 1)
    stock, paged = pair(hybrid(name), max_batch_tokens=16)
    check(stock, paged, **on_gpu(21, 1, 6), **ENDLESS | {"max_new_tokens": 6})
    first = graphs_of(paged)
    assert first
    check(stock, paged, **on_gpu(5), num_beams=3, max_new_tokens=4)
    check(stock, paged, "lockstep", **on_gpu(5, 2), max_new_tokens=3, **SCORED)
    assert all(graphs_of(paged)[bucket] is graph for bucket, graph in first.items())


@pytest.mark.parametrize(("name", "calls"), [("qwen3_5_text", 1), ("lfm2", 1), ("mamba2", 4)])
def test_all_prompts_go_to_a_mixer_in_one_call_if_padding_leaves_no_trace(name, calls, monkeypatch):
    monkeypatch.setattr("hf_paged.kernels.triton.fusions.TritonFusions.updates_state", lambda *_: False)
    stock, paged = pair(hybrid(name), prefix_cache=False)
    check(stock, paged, **on_gpu(3), max_new_tokens=1)
    seen, run = Counter(), MixerForward.run
    monkeypatch.setattr(MixerForward, "run", lambda forward, *rest: seen.update([forward]) or run(forward, *rest))
    check(stock, paged, **on_gpu(9, 2, 14, 5), max_new_tokens=1)
    assert set(seen.values()) == {calls}
    check(stock, paged, **on_gpu(9, 1, 2, 70, 5, 2, 3, 2, 2), **ENDLESS | {"max_new_tokens": 4})


@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_preemption(preemption):
    stock, paged = pair(sweep.shrink("lfm2")[0], num_blocks=14, preemption=preemption)
    check(stock, paged, **on_gpu(9, 3, 14), **ENDLESS)
    assert hf_paged.stats(paged).preemptions


def test_states_on_the_kernels_themselves(interpret, fresh_selection):
    interpret()
    model = sweep.shrink("lfm2")[0]
    model.config.num_hidden_layers, model.config.layer_types = 2, model.config.layer_types[:2]
    stock, paged = pair(type(model)(model.config).eval())
    check(stock, paged, **on_gpu(5, 3, 2), eos_token_id=999, max_new_tokens=3)
    assert graphs_of(paged)


@pytest.mark.parametrize("name", ["qwen3_vl", "llava"])
def test_images(name):
    model = sweep.shrink(name, images=True)[0]
    inputs = image_batch(model, (5, [0], 4), (0, [], 3), (5, [1, 0], 2))
    stock, paged = pair(model, max_batch_tokens=9)
    check(stock, paged, **{name: tensor.cuda() for name, tensor in inputs.items()}, **ENDLESS | {"max_new_tokens": 6})
    assert graphs_of(paged)
