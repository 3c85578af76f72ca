"""The child processes that compile and try the CPU kernels, and the cache's permissions."""

import importlib.metadata
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from llvmlite import binding as llvm

from hf_paged.kernels import selection
from hf_paged.kernels.cpu.toolchain import cache, library
from hf_paged.kernels.cpu.toolchain.library import BuildError
from tests.kernels.children import in_child
from tests.kernels.cpu_support import spec_for

HOST = library.host()
ENTRY_POINTS = (
    "write",
    "attend",
    "linear",
    "experts",
    "norm",
    "combine",
    "ranking",
    "lookup",
    "choose",
    "convolution",
    "delta_rule",
    "run_table",
)
RUN_FIRST_STAGE = """
    %table = inttoptr i64 %args to ptr
    %field = getelementptr i64, ptr %table, i64 1
    %stages = load ptr, ptr %field
    %kernel = load ptr, ptr %stages
    call void %kernel(i64 0)
"""


@pytest.fixture
def folder(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> Path:
    """A cache directory that does not exist yet."""
    monkeypatch.setenv("HF_PAGED_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def stub_object(**calls: str) -> bytes:
    """An object file whose entry points do nothing, or call the given function."""
    lines = [f"declare void @{function}()" for function in calls.values()]
    for name in ENTRY_POINTS:
        body = f"call void @{calls[name]}()" if name in calls else ""
        body += RUN_FIRST_STAGE if name == "run_table" else ""
        lines.append(f"define void @hf_paged_{name}(i64 %args) {{ {body} ret void }}")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module = llvm.parse_assembly("\n".join(lines))
    module.triple = HOST.triple
    return llvm.Target.from_triple(HOST.triple).create_target_machine(jit=True).emit_object(module)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_an_illegal_instruction_ends_only_the_child(name: str, folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(library, "_compile", lambda *args: stub_object(**{name: "llvm.trap"}))
    with pytest.raises(BuildError, match=r"trial run .* \((Illegal instruction|Trace)"):
        library.build(HOST, torch.float32)
    assert not folder.exists()


@pytest.mark.parametrize("symbol", ["absent_helper", "numba_gil_ensure"])  # the second exists beside Numba
@in_child
def test_a_missing_symbol_gives_the_reference_backend_and_is_named(symbol: str, folder: Path) -> None:
    builds = []
    library._compile = lambda *args: builds.append(args) or stub_object(linear=symbol)
    library.load.cache_clear()
    selection.select_backend.cache_clear()
    selection.reported.clear()
    with pytest.warns(RuntimeWarning, match=f"slower 'reference'.*trial run.*{symbol}"):
        for heads in (2, 4):
            assert selection.select_backend("auto", spec_for(heads, 1, 8, torch.float32), 16).name == "reference"
    assert len(builds) == 1 and not folder.exists()


@pytest.mark.skipif(not HOST.pairs or not shutil.which("objdump"), reason="needs AVX-512 BF16 and objdump")
def test_the_trial_reaches_the_products_in_pairs(tmp_path: Path) -> None:
    code = library.build(HOST, torch.bfloat16)
    (tmp_path / "kernels.o").write_bytes(code)
    command = ["objdump", "--disassemble", "--insn-width=16", tmp_path / "kernels.o"]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for encoding in set(map(bytes.fromhex, re.findall(r"\t([0-9a-f ]+)\tvdpbf16ps", listing))):
        code = code.replace(encoding, b"\x0f\x0b" + encoding[2:])  # ud2
    with pytest.raises(BuildError, match="Illegal instruction"):
        library._run_trial(code)


@in_child
def test_a_crash_is_noticed_in_a_process_that_ignores_its_children() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    library._run_trial(stub_object())
    with pytest.raises(BuildError, match="trial run"):
        library._run_trial(stub_object(attend="llvm.trap"))


def test_the_trial_imports_neither_torch_nor_numba(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    command = [sys.executable, "-P", library.TOOLCHAIN / "child.py", "trial"]
    log = subprocess.run(command, input=stub_object(), capture_output=True, check=True).stderr.decode()
    packages = {line.split("|")[-1].strip().split(".")[0] for line in log.splitlines()}
    assert "llvmlite" in packages
    assert not packages & {"torch", "numba"}


def test_a_foreign_build_is_not_run_and_never_loaded(folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    bad, good = stub_object(write="llvm.trap"), stub_object()
    monkeypatch.setattr(library, "_compile", lambda *args: bad)
    assert library.build(HOST, torch.float32, foreign=True) == bad
    monkeypatch.setattr(library, "_compile", lambda *args: good)
    assert library.build(HOST, torch.float32) == good
    assert len(list(folder.iterdir())) == 2


@pytest.fixture
def children(monkeypatch: pytest.MonkeyPatch) -> list[subprocess.Popen]:
    started = []

    class Recorded(subprocess.Popen):
        def __enter__(self) -> subprocess.Popen:
            started.append(self)
            return self

    monkeypatch.setattr(subprocess, "Popen", Recorded)
    return started


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("limit", ["COMPILE_SECONDS", "TRIAL_SECONDS"])
def test_a_child_that_takes_too_long_is_killed(limit: str, children: list, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(library, limit, 0)
    if limit == "TRIAL_SECONDS":
        monkeypatch.setattr(library, "_compile", lambda *args: stub_object(write="pause"))
    with pytest.raises(BuildError, match="did not finish within 0 seconds"):
        library.build(HOST, torch.float32)
    assert [child.returncode for child in children] == [-signal.SIGKILL]


@pytest.mark.usefixtures("folder")
def test_an_interrupt_kills_the_child(children: list, monkeypatch: pytest.MonkeyPatch) -> None:
    def interrupted(*args: object, **kwargs: object) -> None:
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess.Popen, "communicate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        library.build(HOST, torch.float32)
    assert [child.returncode for child in children] == [-signal.SIGKILL]


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("frozen", True, "frozen application"),
        ("executable", shutil.which("true"), "not Python"),
        ("executable", "/absent/python", "not Python"),
        ("executable", "", "not Python"),
        ("executable", None, "not Python"),
    ],
)
def test_without_python_nothing_is_started(
    name: str, value: object, message: str, children: list, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(sys, name, value, raising=False)
    with pytest.raises(BuildError, match=message):
        library.build(HOST, torch.float32)
    assert not children


def test_embedded_python_uses_a_filled_cache(monkeypatch: pytest.MonkeyPatch) -> None:
    code = library.build(HOST, torch.float32)
    monkeypatch.setattr(sys, "executable", "/usr/bin/uwsgi")
    assert library.build(HOST, torch.float32) == code


def test_the_fingerprint_follows_the_version_of_numba(monkeypatch: pytest.MonkeyPatch) -> None:
    before = library.fingerprint.__wrapped__(HOST)
    monkeypatch.setattr(importlib.metadata, "version", {"numba": "99"}.get)
    assert library.fingerprint.__wrapped__(HOST) != before


def test_the_cache_is_private_under_any_umask(folder: Path) -> None:
    before = os.umask(0)
    try:
        cache.write("entry", b"content")
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize("mode", [0o620, 0o602])
def test_a_file_that_others_can_write_is_replaced(mode: int, folder: Path) -> None:
    cache.write("entry", b"content")
    (folder / "entry").chmod(mode)
    assert cache.read("entry") is None
    cache.write("entry", b"content")
    assert cache.read("entry") == b"content"


@pytest.mark.parametrize("mode", [0o770, 0o1777, None])
def test_a_directory_that_is_not_private_is_not_used(
    mode: int | None, folder: Path, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    cache.write("entry", b"content")
    if mode is None:
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    else:
        folder.chmod(mode)
    assert cache.read("entry") is None
    cache.write("other", b"content")
    assert [path.name for path in folder.iterdir()] == ["entry"]
    assert [str(folder) in message for message in caplog.messages] == [True]
