import os

import pytest
import torch
import transformers

# Triton reads this when a kernel is defined.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def progress_bars():
    """The commands and the benchmarks turn them off for the whole process."""
    transformers.logging.enable_progress_bar()


@pytest.fixture
def skips_tritons_self_check(monkeypatch):
    """It has tests of its own, and takes the interpreter long."""
    backend = pytest.importorskip("hf_paged.kernels.triton.backend")
    monkeypatch.setattr(backend.TritonBackend, "self_check_steps", lambda *_: [])
