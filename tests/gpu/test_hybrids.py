"""Recurrent states and images on a GPU: under CUDA graphs, in a pool that moves, and while the host plans ahead."""

import pytest

import hf_paged
from tests import sweep
from tests.gpu.support import ENDLESS, SCORED, check, graphs_of, on_gpu, pair
from tests.pretend import machine as pretend
from tests.support.vision import image_batch


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2", "mamba2"])
def test_states_under_graphs(name, monkeypatch):
    monkeypatch.setattr("hf_paged.engine.memory.layer_group.MIN_GROWTH", 1)
    stock, paged = pair(sweep.shrink(name)[0], max_batch_tokens=16)
    check(stock, paged, **on_gpu(21, 1, 6), **ENDLESS | {"max_new_tokens": 6})
    first = graphs_of(paged)
    assert first
    check(stock, paged, **on_gpu(5), num_beams=3, max_new_tokens=4)
    check(stock, paged, "lockstep", **on_gpu(5, 2), max_new_tokens=3, **SCORED)
    assert list(map(id, graphs_of(paged))) == list(map(id, first))


@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_preemption(preemption):
    stock, paged = pair(sweep.shrink("lfm2")[0], num_blocks=14, preemption=preemption)
    check(stock, paged, **on_gpu(9, 3, 14), **ENDLESS)
    assert hf_paged.stats(paged).preemptions


def test_states_on_the_kernels_themselves(monkeypatch, fresh_verdicts):
    monkeypatch.setattr(pretend.machine, "interprets", True)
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
