"""These tests need CUDA: a real GPU, or the pretend ones, on which `tests/test_pretend_gpu.py` runs them."""

import importlib

import pytest
import torch

from hf_paged.engine.cuda import graphs
from hf_paged.engine.memory import budget
from hf_paged.kernels import checksum, selection
from tests.pretend import machine as pretend

if not torch.cuda.is_available():
    collect_ignore_glob = ["test_*.py"]


def pytest_itemcollected(item):
    """The pretend device is slow, so it takes each test's cases as a sweep. A real one runs them all."""
    if pretend.installed:
        item.add_marker(pytest.mark.sweep)


@pytest.fixture
def machine():
    """The pretend machine, for what a real one cannot show or be made to do. Its settings last for one test."""
    if not pretend.installed:
        pytest.skip("needs the pretend device")
    for owner in budget.other_owners(None):
        owner.reclaim()
    state = pretend.machine
    settings = {name: getattr(state, name) for name in ("memory", "has_float64", "interprets", "before_operator")}
    state.syncs.clear()
    state.counts.clear()
    yield state
    vars(state).update(settings)


@pytest.fixture
def interpret(monkeypatch):
    """From its call on, the pretend device runs the kernels themselves. Wide graphs would take it minutes."""
    monkeypatch.setattr(importlib.import_module("hf_paged.kernels.triton.backend"), "MIN_GRAPH_CONTEXT", 256)
    return lambda enabled=True: monkeypatch.setattr(pretend.machine, "interprets", enabled)


@pytest.fixture
def fresh_selection():
    """For a test that changes which backends work."""

    from hf_paged.kernels.triton.runtime import describe_gpu

    def forget():
        selection.reported.clear()
        for value in (*vars(selection).values(), describe_gpu, graphs._tell, checksum._summer):
            getattr(value, "cache_clear", bool)()

    forget()
    yield
    forget()
