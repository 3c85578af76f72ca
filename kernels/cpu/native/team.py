# mypy: disable-error-code="empty-body"
"""Hands a kernel's tasks to threads as they become free. Every thread runs the kernel from top to bottom.

Tasks are numbered through a whole launch, so no counter is ever reset. A thread waits for tasks, never for threads:
one that has lost its core holds up only what it has taken, and on its return passes through all that is done.
"""

from llvmlite import ir

from hf_paged.kernels.cpu.native.args import COUNTER_STRIDE, TableArgs, Team
from hf_paged.kernels.cpu.toolchain import emit
from hf_paged.kernels.cpu.toolchain.language import instruction, kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, IntPtr

PATIENCE = 2_000  # polls before a waiting thread offers its core to others: about 0.1 ms

# A thread's record: how many tasks it has seen the end of, how many it has yet to report, and those it took last.
PASSED, HELD, FIRST, END = range(4)


def _call(builder: ir.IRBuilder, address: ir.Value, argument: ir.Value) -> ir.Value:
    function = builder.inttoptr(address, ir.FunctionType(emit.I32, [emit.I64]).as_pointer())
    return builder.sext(builder.call(function, [argument]), emit.I64)


def _run(builder: ir.IRBuilder, address: ir.Value, args: ir.Value) -> None:
    builder.call(builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [emit.I64]).as_pointer()), [args])


def _put(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(builder.trunc(value, emit.I32), emit.pointer(builder, address, "int32"))


def _add(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.atomic_rmw("add", emit.pointer(builder, address, "int32"), builder.trunc(value, emit.I32), "acq_rel")


def _exchange(builder: ir.IRBuilder, address: ir.Value, *values: ir.Value) -> ir.Value:
    old, new = (builder.trunc(value, emit.I32) for value in values)
    return builder.extract_value(builder.cmpxchg(emit.pointer(builder, address, "int32"), old, new, "monotonic"), 1)


def _poll(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.sext(builder.load_atomic(emit.pointer(builder, address, "int32"), "acquire", 4), emit.I64)


@instruction(_call)
def call(function: int, argument: int) -> int:
    """Call a C function that takes a pointer or nothing, and returns a small number."""


@instruction(_run)
def run(entry_point: int, args: int) -> None: ...


@instruction(_put)
def put(counter: IntPtr, value: int) -> None: ...


@instruction(_add)
def add(counter: IntPtr, value: int) -> None:
    """Add, atomically."""


@instruction(_exchange)
def exchange(counter: IntPtr, old: int, new: int) -> bool:
    """Replace `old` by `new`, atomically, and say whether it was still there."""


@instruction(_poll)
def poll(counter: IntPtr) -> int: ...


@instruction(emit.pause)
def pause() -> None: ...


@kernel
def thread_index(team: Team) -> int:
    return call(team.get_index, team.key) if team.get_index else 0


@kernel
def own_scratch(team: Team) -> FloatPtr:
    return team.scratch + thread_index(team) * team.scratch_stride


@kernel
def own_record(team: Team) -> IntPtr:
    return team.records + thread_index(team) * COUNTER_STRIDE


@kernel
def take_from(team: Team, share: int, start: int, end: int, most: int) -> bool:
    """Take half of what is left of a share, which is the tasks `start:end`, and no more than `most`."""
    record = own_record(team)
    counter = team.taken + share * COUNTER_STRIDE
    while True:
        seen = poll(counter)
        first = max(seen - record[PASSED], start)
        if first >= end:
            return False
        count = min(most, max(1, end - first >> 1) if team.get_index else end - first)
        if exchange(counter, seen, record[PASSED] + first + count):
            put(record + FIRST, first)
            put(record + END, first + count)
            put(record + HELD, record[HELD] + count)
            return True


@kernel
def report(team: Team, count: int) -> None:
    record = own_record(team)
    if record[HELD]:
        add(team.finished, record[HELD])
    put(record + HELD, 0)
    put(record + PASSED, record[PASSED] + count)


@kernel
def take(team: Team, count: int) -> bool:
    """Take some of `count` tasks: `first_task` and `end_task` then say which. Every thread calls it until it is false.

    A thread starts on a share of its own, which is one run of memory for the prefetcher, and then helps the others.
    """
    size = team.size
    share = thread_index(team)
    for _ in range(size):
        if take_from(team, share, count * share // size, count * (share + 1) // size, count):
            return True
        share = share + 1 if share + 1 < size else 0
    report(team, count)
    return False


@kernel
def take_next(team: Team, count: int) -> bool:
    """As `take`, but one at a time and in order, for tasks of unlike sizes."""
    if take_from(team, 0, 0, count, 1):
        return True
    report(team, count)
    return False


@kernel
def first_task(team: Team) -> int:
    return own_record(team)[FIRST]


@kernel
def end_task(team: Team) -> int:
    return own_record(team)[END]


@kernel
def wait(team: Team) -> None:
    """Wait until all earlier tasks are finished."""
    passed = own_record(team)[PASSED]
    polls = 0
    while poll(team.finished) < passed:
        pause()
        polls += 1
        if polls > PATIENCE:
            call(team.yield_core, 0)


@kernel
def run_table(table: TableArgs) -> None:
    """Run one stage after another, in the one parallel region."""
    for index in range(table.num_stages):
        stage = table.stages + index
        if stage.waits:
            wait(table.team)
        run(stage.kernel, stage.args)
