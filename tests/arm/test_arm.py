"""The CPU kernels on 64-bit Arm, under qemu. `./dev arm` unpacks what that needs, and names its folder."""

import os
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

from hf_paged.kernels.cpu.toolchain import library

ROOT = Path(__file__).parents[2]
TARGET = library.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", 4, 32)


@pytest.mark.sweep
@pytest.mark.skipif("HF_PAGED_TEST_ARM" not in os.environ, reason="run ./dev arm")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_kernels_hold(dtype, tmp_path):
    folder, code = Path(os.environ["HF_PAGED_TEST_ARM"]), tmp_path / "kernels.o"
    code.write_bytes(library.build(TARGET, getattr(torch, dtype), foreign=True))
    qemu = [folder / "amd64/usr/bin/qemu-aarch64-static", "-cpu", TARGET.cpu, "-L", folder / "arm64"]
    packages = f"{folder / 'packages'}:{sysconfig.get_path('purelib')}"  # those that are pure Python are this one's
    command = [*qemu, folder / "arm64/usr/bin/python3.11", "-m", "tests.arm.checks", dtype, code]
    environment = {"PYTHONPATH": packages, "OMP_WAIT_POLICY": "passive"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stderr
