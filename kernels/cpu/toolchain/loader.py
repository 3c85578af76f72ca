"""Loads an object file of kernels into this process, without Numba."""

import ctypes

from llvmlite import binding as llvm

RESULT = "hf_paged result: "  # starts the line with which `build` or `trial` reports its success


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
        self.experts = Kernel(engine, "experts")
        self.norm = Kernel(engine, "norm")
        self.combine = Kernel(engine, "combine")
        self.ranking = Kernel(engine, "ranking")
        self.convolution = Kernel(engine, "convolution")
        self.delta_rule = Kernel(engine, "delta_rule")
        self.run_table = Kernel(engine, "run_table")
