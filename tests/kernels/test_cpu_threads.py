"""The threads of the CPU kernels: OpenMP's, or else Python's."""

import asyncio
import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from hf_paged import TextGenerator
from hf_paged.kernels.cpu import threads
from hf_paged.kernels.cpu.backend import CpuBackend
from tests import invariance
from tests.kernels.children import in_child
from tests.kernels.cpu_support import check_same_attention, check_same_products, native
from tests.support.models import byte_tokenizer, text_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names a Linux library, and counts threads in /proc")


def hide_openmp():
    other_library = ctypes.CDLL("libm.so.6")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ctypes, "CDLL", lambda path: other_library)
        threads.runtime = threads._find_runtime()
    return threads.runtime


def test_without_openmp_the_results_are_the_same(monkeypatch):
    monkeypatch.setattr(threads, "runtime", threads.runtime)  # to be put back
    monkeypatch.setattr(threads.Cores, "usable", lambda self, count: count)
    with hide_openmp()._helpers:
        check_same_products(native())
        check_same_attention(CpuBackend(), torch.float32)
        invariance.run_setup(0, "llama", torch.float32, cases=4)
        assert any("hf_paged kernels" in thread.name for thread in threading.enumerate())


@pytest.mark.parametrize("is_interrupted", [False, True])
@in_child
def test_without_openmp_each_thread_has_its_index_and_none_outlasts_the_launch(is_interrupted):
    get_index, key, _ = hide_openmp().team_fields
    together, ended = threading.Barrier(2, timeout=30), []

    def call(_):
        together.wait()
        if index := ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(get_index)(key):
            time.sleep(0.05)
        ended.append(index)
        if is_interrupted and not index:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) if is_interrupted else contextlib.nullcontext():
        threads.run_on(2, SimpleNamespace(call=call), None)
    assert sorted(ended) == [0, 1]


@pytest.mark.parametrize(
    ("launches", "usable"),
    [
        ([(0.01, 7.9)] * 30, 8),
        ([(0.01, 7.5)] * 11, 7),
        ([(0.01, 3.0)] * 11, 3),
        ([(0.01, 0.2)] * 11, 1),
        ([(0.001, 1.0)] * 300, 8),  # a thread takes a while to wake
        ([(5.0, 1.0)], 8),
    ],
)
def test_threads_step_back_while_cores_are_taken(monkeypatch, launches, usable):
    cores = threads.Cores()
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: 10.0))
    for seconds, had in launches:
        cores.note(8, seconds, had * seconds)
    assert cores.usable(8) == usable
    threads.time.monotonic = lambda: 10.0 + threads.LIMIT_SECONDS
    assert cores.usable(8) == 8


def test_an_event_loop_keeps_no_idle_team_beside_the_drivers(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    generator = TextGenerator(text_model(), byte_tokenizer(), max_new_tokens=2)
    torch.set_num_threads(3)
    threads.dismiss_team()
    before = set(os.listdir("/proc/self/task"))
    assert torch.ones(1 << 20).sum() == 1 << 20
    team = set(os.listdir("/proc/self/task")) - before
    text = asyncio.run(generator.agenerate("one"))
    assert len(team) == 2 and team.isdisjoint(os.listdir("/proc/self/task"))
    assert generator.generate("one") == text and torch.get_num_threads() == 3
