"""Runs `tests/gpu` on the pretend CUDA devices, where there is no real one. Each file gets a process."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.pretend.__main__ import CANNOT_SET_UP

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs on the real GPU")


def run_pretending(*arguments):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.pretend", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if result.returncode == CANNOT_SET_UP:
        pytest.skip(result.stdout.splitlines()[-1])
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-4000:]
    return result.stdout


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "tests/gpu").glob("test_*.py")))
def test_gpu_tests(name):
    assert " passed" in run_pretending("pytest", "-q", "-p", "no:cacheprovider", f"tests/gpu/{name}")
