import gc
import os
from collections import defaultdict

import pytest
import torch
import transformers

from tests.support.sweeps import share

# Triton reads this when a kernel is defined.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    sweeps = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep"):
            sweeps[item.path.name, item.originalname].append(item)
    kept = {item for name, cases in sweeps.items() for item in share(cases, repr(name))}
    left_out = {item for cases in sweeps.values() for item in cases} - kept
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # or else each collection would walk all of torch and Transformers


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def progress_bars():
    """The commands and the benchmarks turn them off for the whole process."""
    transformers.logging.enable_progress_bar()


@pytest.fixture
def skips_tritons_self_check(monkeypatch):
    """It has tests of its own, and takes the interpreter long."""
    backend = pytest.importorskip("hf_paged.kernels.triton.backend")
    monkeypatch.setattr(backend.TritonBackend, "self_check_steps", lambda *_: [])
