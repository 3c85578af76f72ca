"""Loads an object file of kernels into this process, without Numba."""

import ctypes
from typing import TYPE_CHECKING

from llvmlite import binding as llvm

RESULT = "hf_paged result: "  # starts the line with which `build` or `trial` reports its success

KERNELS = {  # the entry points, each with its module in `native`
    "write": "kv_pool",
    "attend": "attention",
    "linear": "layers",
    "experts": "layers",
    "norm": "elementwise",
    "combine": "elementwise",
    "ranking": "elementwise",
    "lookup": "elementwise",
    "choose": "choosing",
    "convolution": "recurrent",
    "delta_rule": "recurrent",
    "run_table": "team",
}


def kernels_of(kind: str) -> list[str]:
    """The entry points of the build for a format of weights or KV. The ordinary build has no format."""
    return ["linear", "run_table", *(["write", "attend"] if kind == "int8" else [])] if kind else list(KERNELS)


class Kernel:
    """A C function that takes the address of its argument struct."""

    def __init__(self, engine: llvm.ExecutionEngine, name: str) -> None:
        self.engine = engine  # owns the code
        self.address = engine.get_function_address(f"hf_paged_{name}")
        if not self.address:
            raise RuntimeError(f"The object file has no function hf_paged_{name}.")
        self.call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)


class Library:
    """The kernels of one object file."""

    def __init__(self, code: bytes, kind: str = "") -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        vars(self).update({name: Kernel(engine, name) for name in kernels_of(kind)})

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Kernel: ...
