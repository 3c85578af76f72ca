"""Stock's answers on a GPU, from the Triton backend with graphs and planning ahead."""

import copy
import functools

import accelerate
import pytest
import torch
from transformers import pipeline

import hf_paged
from hf_paged.kernels.conformance import check_backend
from hf_paged.kernels.interface import LayerSpec, Scoring
from hf_paged.kernels.selection import load_backend
from tests import differential, hooked
from tests.gpu.support import ENDLESS, SCORED, check, graphs_of, on_gpu, pair, samples
from tests.models.test_latent import deepseek
from tests.pretend import machine as pretend
from tests.support import models
from tests.support.models import FAMILIES, assert_route, byte_tokenizer, text_model, tiny


@pytest.mark.skipif(pretend.installed, reason="too large for the interpreter")
def test_the_kernel_on_a_large_layer():
    spec = LayerSpec(32, 8, 128, 128, torch.bfloat16, torch.device("cuda", 0))
    for lengths in ([(1, 3000), (1, 17)], [(70, 200), (1, 500), (33, 33)]):
        check_backend(load_backend("triton"), spec, 16, lengths, Scoring(128**-0.5))


def test_end_to_end_on_the_kernels_themselves(monkeypatch, fresh_selection):
    monkeypatch.setattr(pretend.machine, "interprets", True)
    stock, paged = pair(tiny(num_hidden_layers=1), max_batch_tokens=8)
    check(stock, paged, **on_gpu(9, 3), eos_token_id=999, max_new_tokens=5)
    check(stock, paged, **on_gpu(6), num_beams=2, max_new_tokens=3)
    assert graphs_of(paged)


@pytest.mark.parametrize("family", FAMILIES)
def test_families(family):
    stock, paged = pair(tiny(family, **FAMILIES[family]), max_batch_tokens=9)
    check(stock, paged, **on_gpu(2, 13, 6))
    check(stock, paged, "lockstep", **on_gpu(2, 13, 6), **SCORED)


@pytest.mark.skipif(pretend.installed, reason="they need CUDA's own libraries")
@pytest.mark.parametrize("backend", ["flex", "virtual"])
def test_the_other_backends(backend):
    if backend == "virtual":
        pytest.importorskip("cuda.bindings.driver")
    stock, paged = pair(tiny(head_dim=16), backend=backend, block_size=16)
    check(stock, paged, "continuous", backend, **on_gpu(9, 3, 40), **ENDLESS)
    check(stock, paged, "continuous", backend, **on_gpu(9, 20), num_beams=2)


def test_latents():
    stock, paged = pair(deepseek(), max_batch_tokens=9)
    check(stock, paged, **on_gpu(9, 3, 14), **ENDLESS)
    check(stock, paged, **on_gpu(9, 3), num_beams=2)
    assert graphs_of(paged)


@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_int8_kv_gives_the_tokens_that_it_does_on_a_cpu(preemption):
    expected = models.pair(kv_dtype="int8", backend="reference")[1].generate(
        **models.batch(9, 3, 14), num_beams=2, **ENDLESS
    )
    _, paged = pair(kv_dtype="int8", num_blocks=15, preemption=preemption)
    assert torch.equal(paged.generate(**on_gpu(9, 3, 14), num_beams=2, **ENDLESS).cpu(), expected)
    assert_route(paged, "continuous", "triton")
    assert graphs_of(paged) and hf_paged.stats(paged).preemptions


def test_every_route():
    stock, paged = pair()
    check(stock, paged, **on_gpu(9, 3, 14), **ENDLESS)
    assert graphs_of(paged)
    check(stock, paged, **on_gpu(9, 3), num_beams=3, num_return_sequences=2, return_dict_in_generate=True)
    check(stock, paged, "lockstep", **on_gpu(9, 3), num_beams=2, output_scores=True, return_dict_in_generate=True)
    check(stock, paged, "lockstep", **on_gpu(9, 3), return_dict_in_generate=True, output_hidden_states=True)
    check(stock, paged, "cache", **on_gpu(9, 3), return_dict_in_generate=True, output_attentions=True)


@pytest.mark.parametrize("family", ["llama", "mistral", "mixtral", "qwen3_5_text"])
def test_drawn_hooks(family):
    hooked.run_setup(hooked.FAMILIES.index(family), "cuda")


@pytest.mark.parametrize("seed", range(6))
def test_drawn_calls(seed):
    differential.run_setup(seed, "cuda")


@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_preemption_changes_nothing(preemption):
    stock, paged = pair(num_blocks=14, preemption=preemption)
    inputs = on_gpu(9, 3, 14) | ENDLESS
    check(stock, paged, **inputs)
    stats = hf_paged.stats(paged)
    assert stats.preemptions
    assert bool(stats.swapped_blocks) == (preemption == "swap")
    assert samples(paged, **inputs, top_p=0.9) == samples(pair()[1], **inputs, top_p=0.9)


@pytest.mark.parametrize("warpers", [{"top_k": 0, "top_p": 0.8}, {"top_k": 10, "top_p": 0.7, "min_p": 0.05}], ids=str)
def test_samples_are_those_of_a_cpu(warpers):
    on_cpu = samples(models.pair()[1], **models.batch(9, 3), **ENDLESS, **warpers)
    assert samples(pair()[1], **on_gpu(9, 3), **ENDLESS, **warpers) == on_cpu


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("head", [0, 1])
def test_a_device_map_over_two_devices(head):
    first = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
    device_map = first | {"model.layers.1": 1, "model.norm": 1, "lm_head": head}
    places = {name: f"cuda:{index}" for name, index in device_map.items()}
    stock, paged = (accelerate.dispatch_model(tiny(), places) for _ in range(2))
    hf_paged.enable(paged, block_size=4, num_blocks=16, preemption="swap", max_batch_tokens=9)
    check(stock, paged, **on_gpu(9, 14, 5, 11), **ENDLESS, repetition_penalty=1.3)
    check(stock, paged, **on_gpu(9, 3), num_beams=2)
    check(stock, paged, "lockstep", **on_gpu(9, 3), **SCORED)
    assert hf_paged.stats(paged).swapped_blocks


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_on_a_device_other_than_the_current_one():
    stock, paged = models.pair(tiny().to("cuda:1"))
    check(stock, paged, **{name: tensor.to("cuda:1") for name, tensor in on_gpu(9, 3).items()})
    assert graphs_of(paged)


def test_a_model_that_moves_there_and_back():
    stock, paged = models.pair()
    check(stock.cuda(), paged.cuda(), **on_gpu(9, 3))
    check(stock.cpu(), paged.cpu(), "continuous", "cpu", **models.batch(9, 3))


@pytest.mark.filterwarnings("error:You are calling .generate")
@pytest.mark.parametrize(("more", "route"), [({}, "continuous"), ({"max_time": 1e6}, "lockstep")], ids=str)
def test_pipelines_and_text(more, route):
    texts, settings = ["one", "a longer prompt", "two"], {"do_sample": False, "max_new_tokens": 6} | more
    stock, paged = (
        pipeline("text-generation", m, tokenizer=byte_tokenizer(), device="cuda:0") for m in pair(text_model())
    )
    expected = stock(texts, **settings, return_full_text=False)
    assert paged(texts, **settings, return_full_text=False) == expected
    assert_route(paged, route, "triton")
    on_cpu = hf_paged.TextGenerator(copy.deepcopy(stock.model).cpu(), byte_tokenizer(), **settings).generate(texts)
    assert hf_paged.TextGenerator(paged.model, byte_tokenizer(), **settings).generate(texts) == on_cpu
    assert hf_paged.stats(paged).backend == "triton"


def test_tf32_fails_no_check(request, fresh_selection):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    _, paged = pair(tiny(hidden_size=64, head_dim=16))
    paged.generate(**on_gpu(9, 3), **ENDLESS)
    assert_route(paged, "continuous", "triton")
    assert graphs_of(paged)
