"""Without Triton's kernels, a GPU gets stock's answers in about stock's number of operations, and one line on why."""

import logging
import sys

import pytest
import torch

import hf_paged
from hf_paged.errors import is_out_of_memory
from tests.gpu.support import ENDLESS, SCORED, check, on_gpu, pair, syncs_by_step
from tests.support.models import FAMILIES, tiny


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_stock_answers(family):
    stock, paged = pair(tiny(family, **FAMILIES[family]), backend="reference", max_batch_tokens=9)
    check(stock, paged, "lockstep", "reference", **on_gpu(2, 13, 6), **SCORED, max_new_tokens=5)
    check(stock, paged, "continuous", "reference", **on_gpu(9, 3), num_beams=2, max_new_tokens=4)


@pytest.mark.parametrize("rows", [4, 64])
def test_about_as_many_operators_as_stock_and_few_syncs(rows, machine):
    stock, paged = pair(tiny(num_hidden_layers=6), backend="reference", prefix_cache=False)
    arguments, counts = on_gpu(*[3 + row % 9 for row in range(rows)]) | ENDLESS | {"max_new_tokens": 6}, []
    for model in (stock, paged):
        machine.counts.clear()
        model.generate(**arguments)
        counts.append(machine.counts["operators"])
    assert counts[1] <= 1.1 * counts[0]
    with syncs_by_step() as steps:
        check(stock, paged, "continuous", "reference", **arguments)
    assert max(step.total() for step in steps) <= 2


@pytest.mark.parametrize("cause", ["Triton", "7.0"])
def test_one_line_says_why_for_each_loss(cause, machine, monkeypatch, caplog, fresh_selection):
    if cause == "Triton":
        for name in [name for name in sys.modules if name.startswith("hf_paged.kernels.triton")]:
            monkeypatch.delitem(sys.modules, name)
        monkeypatch.delattr("hf_paged.kernels.triton", raising=False)  # so that it comes back too
        monkeypatch.setitem(sys.modules, "triton", None)
    else:
        monkeypatch.setattr(machine, "capability", (7, 0))
    with caplog.at_level(logging.WARNING, "hf_paged"):
        for model in (tiny(), tiny(head_dim=16)):
            check(*pair(model), "continuous", "reference", **on_gpu(9, 3), max_new_tokens=3)
    attention, graphs = caplog.messages
    assert cause in attention and "without CUDA graphs" in graphs
    assert "\n" not in attention + graphs


def test_a_device_with_no_float64(machine, fresh_selection):
    machine.has_float64 = False
    with torch.device("cuda"):
        stock, paged = pair(tiny("gpt2"), backend="reference")
    check(stock, paged, "continuous", "reference", **on_gpu(9, 3), max_new_tokens=3)
    assert hf_paged.stats(paged).reason is None


@pytest.mark.parametrize(
    "message",
    [
        "MPS backend out of memory (MPS allocated: 17.02 GB)",
        "[enforce fail at alloc_cpu.cpp:116] DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)",
    ],
)
def test_other_devices_run_out_of_memory_in_their_own_words(message):
    assert is_out_of_memory(RuntimeError(message))
    assert not is_out_of_memory(ValueError(message))
