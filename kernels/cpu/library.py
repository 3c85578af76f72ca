"""Machine code for one dtype and CPU: built once in a process of its own, cached, and loaded without Numba.

Numba and what it imports take over 100 MB, and compiling takes more. This way the model's process pays for neither.
"""

import ctypes
import functools
import hashlib
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import llvmlite
import torch
from llvmlite import binding as llvm

from hf_paged.kernels.cpu import cache

SOURCES = Path(__file__).parent / "native"


@dataclass(frozen=True)
class Target:
    """A CPU, in LLVM's terms, and the vectors to use on it. LLVM splits vectors that are too wide for the CPU."""

    triple: str
    cpu: str
    features: str
    lanes: int  # floats in a vector: 4, 8 or 16
    registers: int  # 16 or 32
    pairs: bool = False  # build products that take bfloat16 two at a time

    def supports(self, dtype: torch.dtype) -> bool:
        arm = self.triple.startswith(("aarch64", "arm64"))
        if not arm and not self.triple.startswith("x86_64"):
            return False
        if dtype == torch.float16:  # without conversion instructions, the code would call a library that may be absent
            return arm or "+f16c" in self.features.split(",")
        return dtype in (torch.float32, torch.bfloat16)


@functools.cache
def host() -> Target:
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on some systems
        features = ""
    flags = features.split(",")
    if "+avx512f" in flags:
        lanes, registers = 16, 32
    elif triple.startswith("x86_64"):
        lanes, registers = 8 if "+avx" in flags else 4, 16
    else:
        lanes, registers = 4, 32
    return Target(triple, llvm.get_host_cpu_name(), features, lanes, registers, "+avx512bf16" in flags)


@functools.cache
def fingerprint(target: Target) -> str:
    """Changes with anything that changes the machine code."""
    digest = hashlib.sha256(repr((target, llvmlite.__version__)).encode())
    for path in (Path(__file__), *sorted(SOURCES.glob("*.py"))):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:20]


def build(target: Target, dtype: torch.dtype) -> bytes:
    """An object file, from the cache if it is there."""
    dtype_name = str(dtype).removeprefix("torch.")
    name = f"cpu-{fingerprint(target)}-{dtype_name}.o"
    if code := cache.read(name):
        return code
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")} | {
        "PYTHONPATH": os.pathsep.join([str(SOURCES.parent), *filter(None, sys.path)]),
        "NUMBA_OPT": "0",
        "HF_PAGED_BUILD_DTYPE": dtype_name,
        "HF_PAGED_BUILD_LANES": str(target.lanes),
        "HF_PAGED_BUILD_REGISTERS": str(target.registers),
        "HF_PAGED_BUILD_PAIRS": str(int(target.pairs)),
    }
    command = [sys.executable, "-P", "-m", "native.build", target.triple, target.cpu, target.features]
    result = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if result.returncode:
        raise RuntimeError(f"The CPU kernels did not compile:\n{result.stderr.decode(errors='replace')[-4000:]}")
    code = bytes.fromhex(result.stdout.splitlines()[-1].decode())
    cache.write(name, code)
    return code


class Kernel:
    """A C function that takes the address of a job."""

    def __init__(self, engine: llvm.ExecutionEngine, name: str) -> None:
        self.engine = engine  # owns the code
        self.address = engine.get_function_address(f"hf_paged_{name}")
        self.call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)


class Library:
    def __init__(self, code: bytes) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        self.write = Kernel(engine, "write")
        self.attend = Kernel(engine, "attend")
        self.linear = Kernel(engine, "linear")
        self.rms_norm = Kernel(engine, "rms_norm")
        self.gated_mlp = Kernel(engine, "gated_mlp")
        self.decoder_block = Kernel(engine, "decoder_block")


@functools.cache
def load(target: Target, dtype: torch.dtype) -> Library:
    """Threads that race here each get a library that works, so there is no lock for a fork to catch held."""
    if not target.supports(dtype):
        raise ValueError(f"The CPU kernels do not support {dtype} on {target.triple} ({target.cpu}).")
    return Library(build(target, dtype))
