"""Building the CPU kernels for other machines, and keeping what was built."""

import dataclasses
import functools
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

from hf_paged.kernels import selection
from hf_paged.kernels.conformance import check_backend
from hf_paged.kernels.cpu.backend import CpuBackend
from hf_paged.kernels.cpu.toolchain import cache, library
from hf_paged.kernels.cpu.toolchain.library import Target
from hf_paged.kernels.interface import Scoring
from hf_paged.patches.probe import assembly
from tests import invariance
from tests.kernels.cpu_support import (
    MIXED,
    check_codes,
    check_compact_layouts,
    check_linear,
    check_same_attention,
    check_same_products,
    native,
    spec_for,
)
from tests.kernels.operations import both_projections_of_experts, check, check_blocks, every_combination
from tests.support.sweeps import share

pytestmark = pytest.mark.xdist_group("builds")  # one worker sets up the module's fixture
HOST = library.host()
RUNNABLE = {
    "16 lanes": (dataclasses.replace(HOST, lanes=16, registers=32, pairs=True), torch.bfloat16),
    "4 lanes": (Target(HOST.triple, "generic", "", 4, 32), torch.float32),
}
if "+avx2" in HOST.features.split(","):
    RUNNABLE["avx2"] = Target(HOST.triple, "haswell", "+avx2", 8, 16), torch.bfloat16
INT8 = dataclasses.replace(RUNNABLE["16 lanes"][0], format="int8"), torch.bfloat16
FOREIGN = {
    "avx-512": (Target("x86_64-unknown-linux-gnu", "znver4", "+avx512bf16", 16, 32, pairs=True), torch.bfloat16),
    "arm": (Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", 4, 32), torch.float16),
}


@pytest.fixture(scope="module")
def objects() -> dict[str, bytes]:
    with ThreadPoolExecutor(2) as pool:
        builds = {
            name: pool.submit(library.build, *build, foreign=name in FOREIGN)
            for name, build in (RUNNABLE | FOREIGN | {"int8": INT8}).items()
        }
    return {name: build.result() for name, build in builds.items()}


@pytest.mark.sweep
@pytest.mark.usefixtures("objects")
@pytest.mark.parametrize("name", RUNNABLE)
def test_other_vector_units(name: str) -> None:
    target, dtype = RUNNABLE[name]
    backend = CpuBackend(target)
    for heads in [(9, 3, 64), (2, 2, 24), (5, 1, 6)]:
        for block_size in (2, 16, 64):
            check_backend(backend, spec_for(*heads, dtype), block_size, MIXED, Scoring(0.2, 300, 6.0))
        for size, hidden in [(80, 200), (128, 288)]:
            check_blocks(native(dtype, backend), spec_for(*heads, dtype), size, hidden, MIXED, extras=True)
    for transposed in (False, True):
        check_linear(native(dtype, backend), transposed)
        check(native(dtype, backend), 40, partial(both_projections_of_experts, transposed=transposed, sizes=(128, 64)))
    check(native(dtype, backend), 3, every_combination)
    check_same_products(native(dtype, backend))
    check_same_attention(backend, dtype)
    check_compact_layouts(backend, dtype, is_latent=True)


@pytest.mark.usefixtures("objects")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", RUNNABLE)
def test_other_vector_units_give_a_row_the_same_bits_in_any_batch(name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    target, dtype = RUNNABLE[name]
    monkeypatch.setattr(library, "host", lambda: target)
    for cached in (selection.load_backend, selection.select_backend, invariance.plain_and_alone):
        module = sys.modules[cached.__module__]
        monkeypatch.setattr(module, cached.__name__, functools.cache(cached.__wrapped__))
    monkeypatch.setattr(assembly, "select_backend", selection.select_backend)
    for model in share(["llama", "ragged llama", "gpt2", "mistral", "gpt_oss", "qwen3_moe", "qwen3_5_text", "lfm2"]):
        invariance.run_setup(name, model, dtype, cases=3)
    assert selection.load_backend.cache_info().currsize and selection.load_backend("cpu").target == target


@pytest.mark.usefixtures("objects")
def test_int8_with_wide_vectors() -> None:
    backend = CpuBackend(RUNNABLE["16 lanes"][0])
    check_linear(native(torch.bfloat16, backend), is_int8=True)
    check_compact_layouts(backend, torch.bfloat16, is_latent=True, is_int8=True)


@pytest.mark.sweep
@pytest.mark.parametrize("name", RUNNABLE)
@pytest.mark.parametrize("kind", ["codes", "nested", "tiled_codes"])
def test_codes_on_other_vector_units(name: str, kind: str) -> None:
    target, dtype = RUNNABLE[name]
    check_codes(native(dtype, CpuBackend(target)), kind)


@pytest.mark.skipif("avx2" not in RUNNABLE, reason="needs x86's vectors of 8 floats")
def test_codes_with_avx_alone() -> None:
    check_codes(native(torch.float32, CpuBackend(Target(HOST.triple, "sandybridge", "", 8, 16))), "codes")


@pytest.mark.parametrize("name", FOREIGN)
def test_other_machines_compile_without_runtime_helpers(objects: dict[str, bytes], name: str) -> None:
    assert objects[name].startswith(b"\x7fELF")
    assert b"hf_paged_run_table" in objects[name]
    assert not any(helper in objects[name] for helper in (b"__trunc", b"__extend", b"__gnu_", b"__aarch64_"))


@pytest.mark.skipif(not shutil.which("objdump") or not HOST.triple.startswith("x86_64"), reason="needs x86's objdump")
def test_the_loop_over_pairs_uses_the_instruction_and_spills_nothing(objects: dict[str, bytes], tmp_path: Path) -> None:
    (tmp_path / "kernels.o").write_bytes(objects["avx-512"])
    listing = subprocess.run(["objdump", "-d", tmp_path / "kernels.o"], capture_output=True, text=True, check=True)
    loops = [block for block in re.split(r"\tj[a-z]+ .*", listing.stdout) if "vdpbf16ps" in block]
    assert {loop.count("vdpbf16ps") for loop in loops} >= {rows * 4 for rows in range(1, 7)}
    assert not any(re.search(r"zmm\d+,.*\(%r[sb]p\)", loop) for loop in loops)


@pytest.mark.system
def test_a_warm_start_neither_compiles_nor_imports_numba() -> None:
    library.build(HOST, torch.float32)
    program = """
import subprocess, sys, torch
from hf_paged.kernels.cpu import fusions
from hf_paged.kernels.cpu.toolchain import library
subprocess.Popen = None
library.load(library.host(), torch.float32)
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])


def test_the_fingerprint_follows_the_sources_and_the_cpu(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setattr(library, "SOURCE_DIRECTORIES", (tmp_path,))
    fingerprint = library.fingerprint.__wrapped__
    before = fingerprint(HOST)
    assert fingerprint(dataclasses.replace(HOST, features="")) != before
    (tmp_path / "kernel.py").write_text("changed")
    assert fingerprint(HOST) != before


def test_the_fingerprint_covers_the_kernels_and_the_toolchain() -> None:
    subpackages = {path.parent for path in library.TOOLCHAIN.parent.glob("*/__init__.py")}
    assert set(library.SOURCE_DIRECTORIES) == subpackages


def test_a_damaged_or_unwritable_cache_is_a_miss(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setenv("HF_PAGED_CACHE", str(tmp_path))
    cache.write("entry", b"content")
    assert cache.read("entry") == b"content"
    (tmp_path / "entry").write_bytes((tmp_path / "entry").read_bytes()[1:])
    assert cache.read("entry") is None
    monkeypatch.setenv("HF_PAGED_CACHE", str(tmp_path / "entry" / "below a file"))
    cache.write("entry", b"content")
    assert cache.read("entry") is None


WITHOUT_EXECUTABLE_MEMORY = """
import ctypes, sys
from tests.support.models import batch, check, pair
if ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))):  # PR_SET_MDWE, which Linux has since 6.3
    sys.exit(77)
check(*pair(), backend="reference", **batch(9, 4))
"""


@pytest.mark.system
@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_a_process_that_may_not_make_memory_executable_falls_back_with_one_line() -> None:
    library.load(HOST, torch.float32)
    command = [sys.executable, "-c", WITHOUT_EXECUTABLE_MEMORY]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    if done.returncode == 77:
        pytest.skip("this kernel cannot forbid it")
    assert done.returncode == 0, done.stderr
    assert ["may not make memory executable" in line for line in done.stderr.splitlines() if "hf_paged" in line] == [
        True
    ]
