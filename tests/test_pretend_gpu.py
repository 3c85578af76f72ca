"""Runs `tests/gpu` on the pretend CUDA devices, where there is no real one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.pretend.__main__ import CANNOT_SET_UP

ROOT = Path(__file__).parents[1]
PARTS = 3  # each in a process of its own
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs on the real GPU")


def run_pretending(*arguments):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.pretend", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if result.returncode == CANNOT_SET_UP:
        pytest.skip(result.stdout.splitlines()[-1])
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-4000:]
    return result.stdout


@pytest.mark.parametrize("part", range(PARTS))
def test_gpu_tests(part):
    files = sorted((ROOT / "tests/gpu").glob("test_*.py"))[part::PARTS]
    assert " passed" in run_pretending("pytest", "-q", "-p", "no:cacheprovider", *files)


REHEARSAL = """
import sys, time, torch
from benchmarks import gpu, gpu_measuring, gpu_parts

def generate(model, workload, prompts, real=gpu_measuring.generate):
    if len(prompts) == 2 and workload.name == "sharegpt":
        raise torch.OutOfMemoryError("CUDA out of memory")
    return real(model, workload, prompts)

def stall(task):
    task.save("counts", {"passed": 1})
    time.sleep(600)

gpu_measuring.generate = generate
gpu_parts.PARTS["tests"] = gpu_parts.Part(stall, 2)
command = sys.argv[:]
for parts in (["tests"], command[1].split()):
    sys.argv = [command[0], *command[2:], "--parts", *parts]
    assert gpu.main() == 0
"""


def test_a_rehearsal_of_the_gpu_benchmarks(tmp_path, monkeypatch):
    """In two commands. The first one's part stalls, and one of stock's batch sizes runs out of memory."""
    (tmp_path / "rehearsal.py").write_text(REHEARSAL)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    done = ["ours", "setups", "kernel", "stock", "generate_batch", "small", "families"]
    done += ["tiles"] if (ROOT / "benchmarks/tiles.py").exists() else []
    path = tmp_path / "results.json"
    output = run_pretending("rehearsal", " ".join([*done, "compile"]), "--rehearse", "--json", str(path))

    saved = json.loads(path.read_text())
    assert "measure nothing" in saved["rehearsal"] and saved["rehearsal"] in output
    statuses = {name: part["status"] for name, part in saved["parts"].items()}
    assert statuses == dict.fromkeys(done, "done") | {"tests": "out of time", "compile": "not rehearsed"}
    results = {name: part.get("results") for name, part in saved["parts"].items()}
    assert results["tests"] == {"counts": {"passed": 1}}

    assert list(results["ours"]) == ["sharegpt", "single", "instruct", "fewshot", "sample", "beam"]
    for workload, ours in results["ours"].items():
        assert (ours["route"], ours["backend"], len(ours["runs"])) == ("continuous", "triton", 2)
        assert ours["cached_tokens"] == 0 or workload == "fewshot"
        peers = [results[peer][workload] for peer in ("stock", "generate_batch") if workload in results[peer]]
        assert len({run["tokens"] for result in (ours, *peers) for run in result["runs"]}) == 1
    assert list(results["setups"]) == ["grpo", "grpo with dropout", "mixed steps", "as a T4"]
    for both in (*results["setups"].values(), *results["families"].values()):
        assert both["ours"]["backend"] == "triton"
        assert len({run["tokens"] for result in both.values() for run in result["runs"]}) == 1 < len(both)
    trials = [(t["batch_size"], t["cudnn"], t.get("status")) for t in results["stock"]["sharegpt"]["trials"]]
    assert trials == [
        (size, cudnn, "out of memory" if size == 2 else None) for size in (1, 2, 4) for cudnn in (False, True)
    ]

    kernel, stock, _, compiled = saved["targets"]
    assert kernel["measured"] == results["kernel"]["decode"]["share_of_copy"]
    assert stock["measured"] == results["ours"]["sharegpt"]["rate"] / results["stock"]["sharegpt"]["rate"]
    assert compiled["measured"] is None
    assert {target["verdict"] for target in saved["targets"]} == {"rehearsal"}
