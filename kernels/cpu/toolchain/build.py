"""Compiles the kernels to one object file: `child.py build TRIPLE CPU FEATURES`, in LLVM's terms.

The file is printed in hexadecimal after `RESULT`: no directory need be writable, and others may print too.

Numba runs with its optimiser off, as it would optimise each function again inside every caller. The whole program
is optimised once, here, for a machine that need not be this one.
"""

import importlib
import sys

from llvmlite import binding as llvm
from llvmlite import ir

from hf_paged.kernels.cpu.toolchain import emit
from hf_paged.kernels.cpu.toolchain.loader import INT8_KERNELS, KERNELS, RESULT
from hf_paged.kernels.cpu.toolchain.settings import INT8, LANES

# Numba's functions take places for a result and an exception, and return a status. These kernels use none of them.
C_FUNCTION = """
declare i32 @"{symbol}"(ptr, ptr, i64)
define void @hf_paged_{name}(i64 %args) {{
    %result = alloca i64
    %exception = alloca i64
    call i32 @"{symbol}"(ptr %result, ptr %exception, i64 %args)
    ret void
}}
"""


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


def pairs_function(has_instruction: bool) -> str:
    """Return the IR of `vdpbf16ps`, or of a slow emulation with which any CPU can test the kernels around it."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(emit.VECTOR, [emit.VECTOR] * 3), emit.PAIRS_FUNCTION)
    function.attributes.add("alwaysinline")
    builder = ir.IRBuilder(function.append_basic_block())
    (a, b, total) = function.args
    if has_instruction:
        a, b = (builder.bitcast(pairs, ir.VectorType(_Bfloat(), 32)) for pairs in (a, b))
        total = emit.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", emit.VECTOR, total, a, b)
    else:
        for left, right in zip(emit.unpair(builder, a), emit.unpair(builder, b), strict=True):
            total = emit.multiply_add(builder, left, right, total)
    builder.ret(total)
    return str(module)


def pause_function(triple: str) -> str:
    name, kind, hint = ("x86.sse2.pause", "", "") if triple.startswith("x86") else ("aarch64.hint", "i32", "i32 1")
    body = f"call void @llvm.{name}({hint}) ret void"
    return f"declare void @llvm.{name}({kind}) define void @{emit.PAUSE_FUNCTION}() {{ {body} }}"


def link(triple: str, features: list[str]) -> llvm.ModuleRef:
    """Link a module that exports only the entry points, as C functions named `hf_paged_<name>`."""
    program = llvm.parse_assembly("")
    for name in INT8_KERNELS if INT8 else KERNELS:
        module = importlib.import_module(f"hf_paged.kernels.cpu.native.{KERNELS[name]}")  # which compiles it
        (compiled,) = getattr(module, name).overloads.values()
        program.link_in(llvm.parse_assembly(C_FUNCTION.format(symbol=compiled.fndesc.mangled_name, name=name)))
        program.link_in(llvm.parse_assembly(compiled.library.get_llvm_str()))
    program.link_in(llvm.parse_assembly(pairs_function("+avx512bf16" in features and LANES == 16)))
    program.link_in(llvm.parse_assembly(pause_function(triple)))
    for symbol in (*program.functions, *program.global_variables):
        if not symbol.is_declaration and not symbol.name.startswith("hf_paged_"):
            symbol.linkage = "internal"
    return program


def build(triple: str, cpu: str, features: str) -> bytes:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features, opt=2, jit=True)
    program = link(triple, features.split(","))
    program.triple = triple
    program.data_layout = str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # The loops that matter are written as they should run. More versions of them would only slow the build.
    options.loop_vectorization = False
    options.slp_vectorization = False
    options.loop_unrolling = False
    options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(program, passes)
    # The loader would end the process over a symbol that it cannot find, such as one of Numba's runtime.
    symbols = (*program.functions, *program.global_variables)
    if missing := [each.name for each in symbols if each.is_declaration and not each.name.startswith("llvm.")]:
        raise RuntimeError(f"The kernels must stand alone, but they use {missing}.")
    return bytes(machine.emit_object(program))


if __name__ == "__main__":
    print(f"\n{RESULT}{build(*sys.argv[1:]).hex()}")
