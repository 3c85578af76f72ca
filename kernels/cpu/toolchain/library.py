"""Provides the machine code for one dtype and CPU: built and tried in child processes, cached, then loaded.

Numba and what it imports take over 100 MB, and compiling takes more. This way the model's process pays for neither.
"""

import functools
import hashlib
import importlib.metadata
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import llvmlite
import torch
from llvmlite import binding as llvm

from hf_paged.kernels.cpu.toolchain import cache
from hf_paged.kernels.cpu.toolchain.loader import RESULT, Library

TOOLCHAIN = Path(__file__).parent
SOURCE_DIRECTORIES = (TOOLCHAIN.parent / "native", TOOLCHAIN)
COMPILE_SECONDS = 600  # time limits, with room for a slow machine on which every worker builds at once
TRIAL_SECONDS = 120


class BuildError(RuntimeError):
    """The kernels cannot be built here, or did not survive their trial run."""


@dataclass(frozen=True)
class Target:
    """A CPU, in LLVM's terms, and the vectors to use on it. LLVM splits vectors that are too wide for the CPU."""

    triple: str
    cpu: str
    features: str
    lanes: int  # floats in a vector: 4, 8 or 16
    registers: int  # 16 or 32
    pairs: bool = False  # build products that take bfloat16 two at a time
    format: str = ""  # build only the kernels for weights, or KV, that are quantized in this way

    def supports(self, dtype: torch.dtype) -> bool:
        arm = self.triple.startswith(("aarch64", "arm64"))
        if not arm and not self.triple.startswith("x86_64"):
            return False
        if dtype == torch.float16:  # without conversion instructions, the code would call a library that may be absent
            return arm or "+f16c" in self.features.split(",")
        return dtype in (torch.float32, torch.bfloat16)


# Without these, each kind of layer would wait for a failing build again. They are messages, as an exception's
# traceback would keep the caller's tensors alive.
_failures: dict[tuple[Target, torch.dtype], str] = {}


@functools.cache
def host() -> Target:
    """Describe this machine's CPU."""
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on some systems
        features = ""
    flags = features.split(",")
    if "+avx512f" in flags:
        lanes, registers = 16, 32
    elif triple.startswith("x86_64"):
        lanes = 8 if "+avx" in flags else 4
        registers = 16
    else:
        lanes, registers = 4, 32
    # Intel's cores multiply pairs no faster than float32. Only AMD's have SSE4a.
    pairs = lanes == 16 and "+avx512bf16" in flags and "+sse4a" in flags
    return Target(triple, llvm.get_host_cpu_name(), features, lanes, registers, pairs)


@functools.cache
def fingerprint(target: Target) -> str:
    """Return the cache key, which changes with anything that changes the machine code."""
    digest = hashlib.sha256(repr((target, llvmlite.__version__, importlib.metadata.version("numba"))).encode())
    for directory in SOURCE_DIRECTORIES:
        for path in sorted(directory.glob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:20]


def build(target: Target, dtype: torch.dtype, foreign: bool = False) -> bytes:
    """Return an object file, from the cache if it is there. A new one must survive a trial run before it is cached.

    A `foreign` build is for another machine. It is not run, and is cached apart so that `load` never finds it.
    """
    if getattr(sys, "frozen", False):
        raise BuildError("The CPU kernels cannot be compiled in a frozen application: it has no Python to start.")
    dtype_name = str(dtype).removeprefix("torch.")
    name = f"{'foreign' if foreign else 'cpu'}-{fingerprint(target)}-{dtype_name}.o"
    if code := cache.read(name):
        return code
    if not foreign:
        subject = (
            f"{dtype_name} with {'int8' if target.format == 'int8' else '4 bits'}" if target.format else dtype_name
        )
        notice = f"hf_paged: compiling the CPU kernels for {subject}. It takes up to a minute, once on each machine"
        print(notice, file=sys.stderr, flush=True)
    code = _compile(target, dtype_name)
    if not foreign:
        _run_trial(code, target.format)
    cache.write(name, code)
    return code


def _compile(target: Target, dtype_name: str) -> bytes:
    settings = {
        "NUMBA_OPT": "0",
        "HF_PAGED_BUILD_DTYPE": dtype_name,
        "HF_PAGED_BUILD_LANES": str(target.lanes),
        "HF_PAGED_BUILD_REGISTERS": str(target.registers),
        "HF_PAGED_BUILD_PAIRS": str(int(target.pairs)),
        "HF_PAGED_BUILD_FORMAT": target.format,
    }
    arguments = ["build", target.triple, target.cpu, target.features]
    return bytes.fromhex(_run_child("Compiling the CPU kernels", arguments, COMPILE_SECONDS, settings))


def _run_trial(code: bytes, kind: str = "") -> None:
    settings = {"HF_PAGED_BUILD_FORMAT": kind}
    _run_child("The trial run of the CPU kernels", ["trial"], TRIAL_SECONDS, settings, code)


def _run_child(task: str, arguments: list[str], seconds: float, settings: dict[str, str], stdin: bytes = b"") -> str:
    """Run a module of the toolchain, and return what it printed after `RESULT`. The child never outlives this call."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")} | settings
    environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, sys.path)))
    command = [_interpreter(), "-P", str(TOOLCHAIN / "child.py"), *arguments]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe) as child:
        try:
            output, errors = child.communicate(stdin, timeout=seconds)
        except subprocess.TimeoutExpired:
            raise BuildError(f"{task} did not finish within {seconds} seconds.") from None
        finally:
            child.kill()
            child.wait()
    # The status alone would not do: it is always zero in a process that ignores SIGCHLD.
    results = [line for line in output.decode(errors="replace").splitlines() if line.startswith(RESULT)]
    if child.returncode or not results:
        status = child.returncode
        cause = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
        raise BuildError(f"{task} failed with {cause}.\n{errors.decode(errors='replace')[-4000:]}".strip())
    return results[-1].removeprefix(RESULT)


def _interpreter() -> str:
    """Return `sys.executable` if it is Python. Where Python is embedded, as in uWSGI, it is the whole application."""
    path = Path(sys.executable or "")
    if not any("python" in name.lower() for name in (path.name, path.resolve().name)) or not path.is_file():
        raise BuildError(
            f"The CPU kernels cannot be compiled, as sys.executable is {sys.executable!r} and not Python. "
            "Set it to this environment's Python, or run the model once from there to fill the cache."
        )
    return str(path)


@functools.cache
def load(target: Target, dtype: torch.dtype) -> Library:
    """Return the kernels, built if need be. Both a library and a failure to build are remembered.

    Threads that race here each get a library that works, so there is no lock for a fork to catch held.
    """
    if not target.supports(dtype):
        raise ValueError(f"The CPU kernels do not support {dtype} on {target.triple} ({target.cpu}).")
    if (target, dtype) not in _failures:
        try:
            return Library(build(target, dtype), target.format)
        except BuildError as error:
            _failures[target, dtype] = str(error)
    raise BuildError(_failures[target, dtype])
