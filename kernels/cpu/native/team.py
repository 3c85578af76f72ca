# mypy: disable-error-code="empty-body"
"""Divides a kernel's work among threads. Every thread runs the kernel from top to bottom."""

from llvmlite import ir

from hf_paged.kernels.cpu.native.args import TableArgs, Team
from hf_paged.kernels.cpu.toolchain import emit
from hf_paged.kernels.cpu.toolchain.language import instruction, kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, IntPtr

PATIENCE = 200_000  # polls before a waiting thread offers its core to others: about 0.1 ms


def _call(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    function = builder.inttoptr(address, ir.FunctionType(emit.I32, []).as_pointer())
    return builder.sext(builder.call(function, []), emit.I64)


def _run(builder: ir.IRBuilder, address: ir.Value, args: ir.Value) -> None:
    builder.call(builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [emit.I64]).as_pointer()), [args])


def _increment(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    before = builder.atomic_rmw("add", emit.pointer(builder, address, "int32"), emit.I32(1), "acq_rel")
    return builder.sext(before, emit.I64)


def _poll(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.sext(builder.load_atomic(emit.pointer(builder, address, "int32"), "acquire", 4), emit.I64)


@instruction(_call)
def call(function: int) -> int:
    """Call a C function that takes nothing and returns an int."""


@instruction(_run)
def run(entry_point: int, args: int) -> None: ...


@instruction(_increment)
def increment(counter: IntPtr) -> int:
    """Add one, atomically, and return what was there before."""


@instruction(_poll)
def poll(counter: IntPtr) -> int: ...


@kernel
def thread_index(team: Team) -> int:
    return call(team.get_index) if team.get_index else 0


@kernel
def team_size(team: Team) -> int:
    return call(team.get_size) if team.get_size else 1


@kernel
def barrier(team: Team) -> None:
    """Wait for all threads. OpenMP's barrier spins for milliseconds, even if a late thread needs this very core."""
    arrivals = team.arrivals
    size = team_size(team)
    everyone = (increment(arrivals) // size + 1) * size
    polls = 0
    while poll(arrivals) < everyone:
        polls += 1
        if polls > PATIENCE:
            call(team.yield_core)


@kernel
def own_scratch(team: Team) -> FloatPtr:
    return team.scratch + thread_index(team) * team.scratch_stride


@kernel
def share_start(team: Team, count: int) -> int:
    """Return where this thread's part of `count` things starts."""
    return count * thread_index(team) // team_size(team)


@kernel
def share_end(team: Team, count: int) -> int:
    return count * (thread_index(team) + 1) // team_size(team)


@kernel
def run_table(table: TableArgs) -> None:
    """Run one stage after another, in the one parallel region."""
    for index in range(table.num_stages):
        stage = table.stages + index
        if stage.waits:
            barrier(table.team)
        run(stage.kernel, stage.args)
