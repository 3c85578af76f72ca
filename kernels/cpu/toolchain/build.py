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
from hf_paged.kernels.cpu.toolchain.loader import KERNELS, RESULT, kernels_of
from hf_paged.kernels.cpu.toolchain.settings import FORMAT, LANES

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


def _define(module: ir.Module, name: str, arguments: int) -> tuple[ir.IRBuilder, tuple[ir.Value, ...]]:
    function = ir.Function(module, ir.FunctionType(emit.VECTOR, [emit.VECTOR] * arguments), name)
    function.attributes.add("alwaysinline")
    return ir.IRBuilder(function.append_basic_block()), function.args


def pairs_functions(has_instructions: bool) -> str:
    """Return the IR of AVX-512's instructions for bfloat16, or of slow emulations with which any CPU can test."""
    module, pairs = ir.Module(), ir.VectorType(_Bfloat(), 32)
    builder, (a, b, total) = _define(module, emit.PAIRS_FUNCTION, 3)
    if has_instructions:
        a, b = (builder.bitcast(each, pairs) for each in (a, b))
        total = emit.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", emit.VECTOR, total, a, b)
    else:
        for left, right in zip(emit.unpair(builder, a), emit.unpair(builder, b), strict=True):
            total = emit.multiply_add(builder, left, right, total)
    builder.ret(total)

    builder, (first, second) = _define(module, emit.NARROW_FUNCTION, 2)
    if has_instructions:
        both = emit.call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", pairs, second, first)
    else:
        first, second = (emit.narrow(builder, each, "bfloat16") for each in (first, second))
        both = emit.shuffle(builder, first, second, range(2 * LANES))
    builder.ret(builder.bitcast(both, emit.VECTOR))
    return str(module)


def permute_function(features: list[str]) -> str:
    """Return the IR that gives each lane the one that the low bits of its index name."""
    module = ir.Module()
    builder, (table, bits) = _define(module, emit.PERMUTE_FUNCTION, 2)
    indices = builder.bitcast(bits, emit.shaped(emit.I32, bits))
    feature, name = {16: ("+avx512f", "avx512.permvar.sf.512"), 8: ("+avx2", "avx2.permps")}.get(LANES, ("", ""))
    if name and feature in features:
        result = emit.call(builder, f"llvm.x86.{name}", emit.VECTOR, table, indices)
    else:
        result = table
        for lane in map(emit.I32, range(LANES)):
            index = builder.and_(builder.extract_element(indices, lane), emit.I32(LANES - 1))
            result = builder.insert_element(result, builder.extract_element(table, index), lane)
    builder.ret(result)
    return str(module)


def byte_lookup_functions(features: list[str]) -> str:
    """Return the IR that permutes the bytes within each half of an x86 vector of 8 floats, and that settles one."""
    module = ir.Module()
    builder, arguments = _define(module, emit.PERMUTE_BYTES_FUNCTION, 2)
    table, indices = (builder.bitcast(each, ir.VectorType(emit.I8, 32)) for each in arguments)
    if "+avx2" in features:
        result = emit.call(builder, "llvm.x86.avx2.pshuf.b", table.type, table, indices)
    else:
        halves = ([emit.shuffle(builder, x, x, range(i, i + 16)) for x in (table, indices)] for i in (0, 16))
        low, high = (emit.call(builder, "llvm.x86.ssse3.pshuf.b.128", half[0].type, *half) for half in halves)
        result = emit.shuffle(builder, low, high, range(32))
    builder.ret(builder.bitcast(result, emit.VECTOR))

    builder, arguments = _define(module, emit.SETTLE_FUNCTION, 1)
    builder.ret(builder.asm(builder.function.ftype, "", "=x,0,~{memory}", arguments, side_effect=True))
    return str(module)


def pause_function(triple: str) -> str:
    name, kind, hint = ("x86.sse2.pause", "", "") if triple.startswith("x86") else ("aarch64.hint", "i32", "i32 1")
    body = f"call void @llvm.{name}({hint}) ret void"
    return f"declare void @llvm.{name}({kind}) define void @{emit.PAUSE_FUNCTION}() {{ {body} }}"


def link(triple: str, features: list[str]) -> llvm.ModuleRef:
    """Link a module that exports only the entry points, as C functions named `hf_paged_<name>`."""
    program = llvm.parse_assembly("")
    for name in kernels_of(FORMAT):
        module = importlib.import_module(f"hf_paged.kernels.cpu.native.{KERNELS[name]}")  # which compiles it
        (compiled,) = getattr(module, name).overloads.values()
        program.link_in(llvm.parse_assembly(C_FUNCTION.format(symbol=compiled.fndesc.mangled_name, name=name)))
        program.link_in(llvm.parse_assembly(compiled.library.get_llvm_str()))
    program.link_in(llvm.parse_assembly(pairs_functions("+avx512bf16" in features and LANES == 16)))
    program.link_in(llvm.parse_assembly(permute_function(features)))
    if LANES == 8:
        program.link_in(llvm.parse_assembly(byte_lookup_functions(features)))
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
