"""Computes linear layers, with their epilogues, and those of experts. Threads divide the output's columns."""

from hf_paged.kernels.cpu.native.args import (
    MAX_LANES,
    PANEL_FLOATS,
    PRODUCT_SCRATCH,
    ROW_BLOCK,
    STRIP_FLOATS,
    ExpertsArgs,
    LinearArgs,
    LinearWeights,
    Team,
)
from hf_paged.kernels.cpu.native.elementwise import activate
from hf_paged.kernels.cpu.native.products import FEW_ROWS, product, round_rows, stream_transposed
from hf_paged.kernels.cpu.native.rows import copy_scaled, padded
from hf_paged.kernels.cpu.native.team import barrier, own_scratch, share_end, share_start, team_size
from hf_paged.kernels.cpu.native.tiles import PANEL_WIDTH
from hf_paged.kernels.cpu.toolchain.language import kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr
from hf_paged.kernels.cpu.toolchain.settings import LANES
from hf_paged.kernels.cpu.toolchain.vectors import load, load_some, splat, store, store_some

STRIP_UNIT = max(PANEL_WIDTH, MAX_LANES)


@kernel
def first_column(team: Team, layer: LinearWeights) -> int:
    """Return where this thread's outputs start. They are consecutive: one run of memory for the prefetcher."""
    return share_start(team, (layer.outputs + PANEL_WIDTH - 1) // PANEL_WIDTH) * PANEL_WIDTH


@kernel
def end_column(team: Team, layer: LinearWeights) -> int:
    return min(layer.outputs, share_end(team, (layer.outputs + PANEL_WIDTH - 1) // PANEL_WIDTH) * PANEL_WIDTH)


@kernel
def divide_inputs(team: Team, x: FloatPtr, rows: int, layer: LinearWeights) -> bool:
    """Multiply with the inputs divided among the threads (split-K), if that is faster. Return whether it did.

    The product of this thread's columns is left in its strip. The inputs of an `[inputs, outputs]` weight are runs of
    memory: divided by columns, each thread would fetch the others' too.
    """
    inputs = layer.inputs
    outputs = layer.outputs
    size = team_size(team)
    fits = rows * outputs <= STRIP_FLOATS and outputs % MAX_LANES == 0 and inputs >= size
    if not (layer.transposed and 0 < rows <= FEW_ROWS and size > 1 and fits):
        return False
    strip = own_scratch(team) + PANEL_FLOATS
    start = first_column(team, layer)
    end = end_column(team, layer)
    stream_transposed(
        strip + STRIP_FLOATS,
        outputs,
        x,
        rows,
        layer,
        layer.weight,
        0,
        outputs,
        share_start(team, inputs),
        share_end(team, inputs),
        own_scratch(team),
    )
    barrier(team)
    for row in range(rows):
        for column in range(start, end, LANES):
            part = team.scratch + (PANEL_FLOATS + STRIP_FLOATS + row * outputs + column)
            total = splat(0.0)
            for thread in range(size):
                total += load(part + thread * team.scratch_stride)
            store(strip + (row * padded(end - start) + column - start), total)
    barrier(team)
    return True


@kernel
def finish_row(args: LinearArgs, sums: FloatPtr, row: int, first: int, count: int) -> None:
    """Apply the epilogue to the columns `first:first + count` of one row, and store them."""
    offset = row * args.layer.outputs + first
    bias = args.layer.bias
    times = args.times
    plus = args.plus
    narrow_output = args.narrow_output
    output = args.output
    function = args.function
    scale = args.scale
    for i in range(0, count, LANES):
        value = load(sums + i)
        if bias:
            value += load_some(bias + (first + i), count - i)
        if function:
            value = activate(value, function)
        value *= scale
        if times:
            value *= load_some(times + (offset + i), count - i)
        if plus:
            value += load_some(plus + (offset + i), count - i)
        if narrow_output:
            store_some(narrow_output + (offset + i), value, count - i)
        else:
            store_some(output + (offset + i), value, count - i)


@kernel
def linear(args: LinearArgs) -> None:
    team = args.team
    layer = args.layer
    panel = own_scratch(team)
    strip = panel + PANEL_FLOATS
    start = first_column(team, layer)
    end = end_column(team, layer)
    first_row = 0
    end_row = args.rows
    done = divide_inputs(team, args.x, args.rows, layer)
    if layer.outputs <= PANEL_WIDTH and not done:  # as of a router or an adapter: too narrow to divide
        start = 0
        end = layer.outputs
        first_row = share_start(team, args.rows)
        end_row = share_end(team, args.rows)
    for top in range(first_row, end_row, ROW_BLOCK):
        height = min(ROW_BLOCK, end_row - top)
        source = args.x + top * layer.inputs
        first = start
        rounded = end - start >= PANEL_WIDTH and round_rows(team, source, height, layer.inputs)
        while first < end:
            count = end - first if done else min(STRIP_FLOATS // height & -STRIP_UNIT, end - first)
            if not done:
                product(strip, padded(count), source, height, layer, layer.weight, first, count, panel, rounded)
            for row in range(height):
                finish_row(args, strip + row * padded(count), top + row, first, count)
            first += count


@kernel
def run_expert(args: ExpertsArgs, expert: int, x: FloatPtr, height: int, first_choice: int) -> None:
    """Multiply the gathered inputs of an expert's next `height` choices, from `first_choice` on."""
    layer = args.layer
    panel = own_scratch(args.team)
    strip = panel + PANEL_FLOATS
    matrix = layer.weight + expert * layer.outputs * layer.inputs
    rounded = round_rows(args.team, x, height, layer.inputs)
    first = first_column(args.team, layer)
    end = end_column(args.team, layer)
    while first < end:
        count = min(STRIP_FLOATS // height & -STRIP_UNIT, end - first)
        product(strip, padded(count), x, height, layer, matrix, first, count, panel, rounded)
        choice = first_choice
        for row in range(height):
            while args.choices[choice] != expert:
                choice += 1
            for i in range(0, count, LANES):
                value = load(strip + (row * padded(count) + i))
                if layer.bias:
                    value += load_some(layer.bias + (expert * layer.outputs + first + i), count - i)
                store_some(args.output + (choice * layer.outputs + first + i), value, count - i)
            choice += 1
        first += count


@kernel
def experts(args: ExpertsArgs) -> None:
    """Gather the inputs of each expert in turn, so that its weights are read once for each block of rows."""
    layer = args.layer
    total = args.rows * args.num_choices
    gathered = own_scratch(args.team) + (PRODUCT_SCRATCH + padded(args.team.pair_room + 1 >> 1))
    for expert in range(args.num_experts):
        height = 0
        first_choice = 0
        for choice in range(total):
            if args.choices[choice] == expert:
                source = args.x + choice // args.choices_per_input * layer.inputs
                copy_scaled(gathered + height * layer.inputs, source, layer.inputs, 1.0)
                height += 1
            if height == ROW_BLOCK or (height > 0 and choice == total - 1):
                run_expert(args, expert, gathered, height, first_choice)
                height = 0
                first_choice = choice + 1
    for choice in range(total):
        if not 0 <= args.choices[choice] < args.num_experts:
            for column in range(first_column(args.team, layer), end_column(args.team, layer)):
                args.output[choice * layer.outputs + column] = 0.0
