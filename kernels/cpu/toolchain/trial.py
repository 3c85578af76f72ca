"""Runs every kernel of the object file on standard input: `child.py trial`.

A missing symbol or an illegal instruction then ends this process, and not the model's. It must not import Numba, which
gives LLVM runtime helpers that the model's process lacks. The inputs are zeros, as only sizes and options choose the
code path; the backend's self-check compares the numbers.
"""

import ctypes
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from llvmlite import binding as llvm

from hf_paged.kernels.cpu.native import args
from hf_paged.kernels.cpu.toolchain.loader import RESULT, Kernel, Library
from hf_paged.kernels.cpu.toolchain.pointers import Address
from hf_paged.kernels.cpu.toolchain.settings import FORMAT, INT8, PER_BYTE

THREADS = 2
BUFFER_FLOATS = 2**18  # more than any tensor below, and than one thread's scratch
ROWS = (*range(1, 19), 50)  # every height of a tile, when the weight is read in place and when it is packed
WIDTHS = ((128, 160), (70, 83))  # inputs and outputs: whole vectors and panels, and ragged ones
PAST_TOKENS = 150  # more than a chunk of keys
KV_HEADS, GROUP = 2, 1


def _yield_core() -> int:
    time.sleep(1e-5)
    return 0


class Trial:
    """Launches kernels on small inputs, with Python threads in place of OpenMP's."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self.memory: list[ctypes.Array | ctypes.Structure] = []
        self.zeros, self.keys, self.values, self.output, self.parts = (self.floats() for _ in range(5))

        self.local = threading.local()
        self.threads = ThreadPoolExecutor(THREADS)
        functions = (lambda: self.local.index), _yield_core
        self.callbacks = [ctypes.CFUNCTYPE(ctypes.c_int)(function) for function in functions]
        addresses = [ctypes.cast(callback, ctypes.c_void_p).value for callback in self.callbacks]
        self.counters = [self.floats(THREADS * args.COUNTER_STRIDE) for _ in range(3)]
        scratch = self.floats(THREADS * BUFFER_FLOATS)
        self.team = self.keep(args.Team(addresses[0], 0, addresses[1], THREADS, *self.counters, scratch, BUFFER_FLOATS))

    def floats(self, count: int = BUFFER_FLOATS) -> Address:
        """Return the address of new zeros, on a cache line."""
        self.memory.append((ctypes.c_float * (count + args.MAX_LANES))())
        start = ctypes.addressof(self.memory[-1])
        return start + -start % (4 * args.MAX_LANES)

    def ints(self, *values: int) -> Address:
        return self.keep((ctypes.c_int32 * len(values))(*values))

    def keep(self, memory: ctypes.Array | ctypes.Structure) -> Address:
        self.memory.append(memory)
        return ctypes.addressof(self.memory[-1])

    def run(self, kernel: Kernel, kernel_args: ctypes.Structure) -> None:
        """Run a kernel as the one stage of a table."""
        together = threading.Barrier(THREADS)
        table = args.TableArgs(self.team, self.keep(args.Stage(kernel.address, self.keep(kernel_args), True)), 1)

        def work(index: int) -> None:
            self.local.index = index
            together.wait()
            self.library.run_table.call(ctypes.addressof(table))

        for counters in self.counters:
            ctypes.memset(counters, 0, 4 * THREADS * args.COUNTER_STRIDE)
        list(self.threads.map(work, range(THREADS)))

    def layer(self, inputs: int, outputs: int, bias: bool, transposed: bool = False) -> args.LinearWeights:
        optional = self.zeros if bias else None
        return args.LinearWeights(
            self.zeros, optional, self.zeros, outputs, inputs, transposed, *[self.zeros] * 2, optional, optional
        )

    def plan(self, rows: int, split: bool) -> args.AttentionPlan:
        """Plan one sequence with `rows` new tokens, or with only the last, whose two chunks are merged."""
        end = PAST_TOKENS + rows
        members = [rows - 1] if split else range(rows)
        return args.AttentionPlan(
            tables=self.ints(*range(end)),
            table_stride=end,
            positions=self.ints(*range(PAST_TOKENS, end)),
            members=self.ints(*members),
            spans=self.ints(0, 0, end, 0, len(members)),
            tasks=self.ints(0, len(members), 0, 1, 0, KV_HEADS, 0 if split else -1),
            num_tasks=1,
            merged_tokens=self.ints(*members),
            merge_starts=self.ints(0, 2),
            num_merges=int(split),
            num_parts=2 if split else 0,
        )

    def run_linear(self, rows: int, inputs: int, outputs: int, extras: bool) -> None:
        optional = self.zeros if extras else None
        for transposed in (False, True):
            sources = self.team, self.layer(inputs, outputs, extras, transposed), rows, self.zeros
            epilogue = self.output if extras else None, rows % (args.COS + 1), 1.0, optional, optional
            self.run(self.library.linear, args.LinearArgs(*sources, self.output, *epilogue, self.parts))

    def run_other_layers(self, rows: int, inputs: int, outputs: int, extras: bool) -> None:
        library, team, zeros = self.library, self.team, self.zeros
        optional = zeros if extras else None
        for transposed in (False, True):
            layer = self.layer(inputs, outputs, extras, transposed)
            self.run(library.experts, args.ExpertsArgs(team, layer, 2, rows, optional, 1, 1, zeros, self.output))
        weights = optional, optional, inputs, 1.0
        self.run(library.norm, args.NormArgs(team, rows, inputs, inputs, 1e-6, extras, *weights, zeros, self.output))
        factor = args.Factor(zeros, inputs, optional, rows % 4 != 0, rows % (args.COS + 1), 0.0)
        term = args.Term(1.0, self.keep(factor), 1)
        self.run(library.combine, args.CombineArgs(team, rows, inputs, self.keep(term), 1, self.output))
        self.run(library.ranking, args.RankingArgs(team, rows % 3, rows, inputs, 2, zeros, self.output, self.ints(0)))
        self.run(
            library.lookup, args.LookupArgs(team, rows, inputs, zeros, zeros, optional, 1, self.output, self.ints(0, 0))
        )

    def run_choices(self, extras: bool) -> None:
        optional, width = self.zeros if extras else None, args.SEGMENT + 3
        scores, warpers = (3, width, 2, self.zeros, optional, width), (ctypes.c_float * 12)(*(1.0, 5, 0.5, 0.1) * 3)
        choice = args.ChooseArgs(self.team, *scores, self.output, optional, ctypes.addressof(warpers))
        self.run(self.library.choose, choice)

    def run_recurrences(self, size: int) -> None:
        """Of a sequence that starts, and of one that goes on."""
        states = args.States(self.keys, 2 * size * size, 2, self.ints(0, 5, 6), self.ints(5, 9), self.ints(0, 1))
        zeros, output = self.zeros, self.output
        self.run(
            self.library.convolution, args.ConvolutionArgs(self.team, states, size, 4, zeros, zeros, zeros, output)
        )
        sizes = 2, 1, size, size
        self.run(self.library.delta_rule, args.DeltaRuleArgs(self.team, states, *sizes, 1e-6, *[zeros] * 5, output))

    def run_attention(self, rows: int, dim: int, block_shift: int, extras: bool) -> None:
        """Write, and attend."""
        stride = KV_HEADS * dim << block_shift
        pool = self.keep(
            args.KVPool(
                self.keys,
                self.values,
                stride,
                stride,
                block_shift,
                KV_HEADS,
                dim,
                dim,
                self.floats(),
                KV_HEADS * 2 << block_shift,
            )
        )
        heads = args.Heads(self.zeros, KV_HEADS * dim, dim, self.zeros if extras else None)
        slots = self.ints(*range(PAST_TOKENS, PAST_TOKENS + rows))
        self.run(self.library.write, args.WriteArgs(self.team, pool, heads, heads, slots, rows))

        plan = self.keep(self.plan(rows, split=extras))
        attention = args.AttendArgs(self.team, pool, plan, heads, GROUP, 1.0, window=PAST_TOKENS, parts=self.parts)
        attention.output = self.output
        if extras:
            attention.softcap, attention.sinks, attention.dropout = 5.0, self.zeros, 0.5
            attention.wide_output, attention.is_latent = self.output, True
        self.run(self.library.attend, attention)


def check_symbols(code: bytes) -> None:
    """Exit if a symbol is missing. ORC prints its name; the loader, MCJIT, is silent, and a call to it crashes."""
    linker = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol("hf_paged_linear")
    jit = llvm.create_lljit_compiler()
    try:
        linker.link(jit, "kernels")
    except RuntimeError as error:
        # Any other complaint is about ORC itself, which the model's process never uses.
        if "Failed to materialize" in str(error):
            sys.exit("The object file cannot be linked.")


def run_others(trial: Trial) -> None:
    for rows, (inputs, outputs) in product(ROWS, WIDTHS):
        trial.run_other_layers(rows, inputs, outputs, extras=rows % 2 == 0)
    for size in (64, 20):
        trial.run_recurrences(size)
    for extras in (False, True):
        trial.run_choices(extras)


def main() -> None:
    code = sys.stdin.buffer.read()
    if os.name == "posix":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is an expected result, and should leave no file
    trial = Trial(Library(code, FORMAT))
    check_symbols(code)
    for rows, (inputs, outputs) in product(ROWS, WIDTHS[:1] if PER_BYTE > 1 else WIDTHS):
        trial.run_linear(rows, inputs, outputs, extras=rows % 2 == 0)
    if INT8 or not FORMAT:
        for rows, (dim, block_shift), extras in product((1, 6, 29), ((64, 4), (22, 1)), (False, True)):
            trial.run_attention(rows, dim, block_shift, extras)
    if not FORMAT:
        run_others(trial)
    print(f"\n{RESULT}passed")


if __name__ == "__main__":
    main()
