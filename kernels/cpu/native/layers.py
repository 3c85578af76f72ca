"""Computes linear layers, with their epilogues, and those of experts. A task is some columns of a block of rows."""

from hf_paged.kernels.cpu.native.args import (
    MAX_LANES,
    MAX_PANEL_WIDTH,
    PANEL_FLOATS,
    PRODUCT_SCRATCH,
    ROW_BLOCK,
    STRIP_FLOATS,
    ExpertsArgs,
    LinearArgs,
    LinearWeights,
)
from hf_paged.kernels.cpu.native.elementwise import activate
from hf_paged.kernels.cpu.native.products import pack_row, packing_of, product, stream_transposed, strip_stride
from hf_paged.kernels.cpu.native.rows import copy_scaled, padded
from hf_paged.kernels.cpu.native.team import end_task, first_task, own_scratch, take, thread_index, wait
from hf_paged.kernels.cpu.native.tiles import PANEL_DEPTH, PANEL_WIDTH
from hf_paged.kernels.cpu.toolchain.language import kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, WeightPtr
from hf_paged.kernels.cpu.toolchain.settings import LANES
from hf_paged.kernels.cpu.toolchain.vectors import load, load_some, nowhere, splat, store, store_some

TASK_COLUMNS = max(PANEL_WIDTH, MAX_LANES)


@kernel
def tasks_across(layer: LinearWeights) -> int:
    return max(1, (layer.outputs + TASK_COLUMNS - 1) // TASK_COLUMNS)


@kernel
def strip_width(height: int) -> int:
    """Return how many columns of products fit in a thread's strip."""
    return STRIP_FLOATS // height - MAX_LANES & -TASK_COLUMNS


@kernel
def divide_inputs(args: LinearArgs) -> bool:
    """Multiply with the inputs divided among the threads (split-K), if that is faster. Return whether it did.

    The partial sums are left in the shared room. The inputs of an `[inputs, outputs]` weight are runs of memory:
    divided by columns, each thread would fetch the others' too.
    """
    team = args.team
    layer = args.layer
    inputs = layer.inputs
    outputs = layer.outputs
    size = team.size
    fits = args.rows * outputs <= STRIP_FLOATS and outputs % MAX_LANES == 0 and inputs >= size
    if not (layer.transposed and 0 < args.rows <= team.few_rows and size > 1 and fits):
        return False
    wait(team)
    while take(team, size):
        for part in range(first_task(team), end_task(team)):
            sums = args.shared + part * STRIP_FLOATS
            start = inputs * part // size
            end = inputs * (part + 1) // size
            stream_transposed(
                sums, outputs, args.x, args.rows, layer, layer.weight, 0, outputs, start, end, own_scratch(team)
            )
    wait(team)
    return True


@kernel
def add_parts(args: LinearArgs, out: FloatPtr, row: int, first: int, count: int) -> None:
    parts = args.shared + (row * args.layer.outputs + first)
    size = args.team.size
    for i in range(0, count, LANES):
        total = splat(0.0)
        for part in range(size):
            total += load(parts + (part * STRIP_FLOATS + i))
        store(out + i, total)


@kernel
def pack_rows(args: LinearArgs) -> int:
    """Pack the rows into the shared room if that pays, and return their block stride, or else zero."""
    team = args.team
    inputs = args.layer.inputs
    if args.rows <= team.few_rows or args.layer.outputs < MAX_PANEL_WIDTH:
        return 0
    block_stride = args.rows * PANEL_DEPTH
    if not args.is_packed:
        packing = packing_of(team, args.layer)
        wait(team)
        while take(team, args.rows):
            for row in range(first_task(team), end_task(team)):
                pack_row(args.shared + row * PANEL_DEPTH, block_stride, args.x + row * inputs, inputs, packing)
        wait(team)
    return block_stride


@kernel
def activate_rows(args: LinearArgs, strip: FloatPtr, height: int, first: int, count: int) -> None:
    """Apply the scales, the bias and the function to a strip of the columns `first:first + count`, in place."""
    bias = args.layer.bias
    scales = args.layer.scales
    function = args.function
    for row in range(height):
        sums = strip + row * strip_stride(count)
        for i in range(0, count, LANES):
            value = load(sums + i)
            if scales:
                value *= load_some(scales + (first + i), count - i)
            if bias:
                value += load_some(bias + (first + i), count - i)
            store(sums + i, activate(value, function) if function else value)


@kernel
def store_rows(args: LinearArgs, strip: FloatPtr, top: int, height: int, first: int, count: int) -> None:
    """Apply the rest of the epilogue to a strip, and store it. This loop calls nothing, so it stays in registers."""
    outputs = args.layer.outputs
    times = args.times
    plus = args.plus
    narrow_output = args.narrow_output
    output = args.output
    scale = args.scale
    for row in range(height):
        sums = strip + row * strip_stride(count)
        offset = (top + row) * outputs + first
        for i in range(0, count, LANES):
            value = load(sums + i) * scale
            if times:
                value *= load_some(times + (offset + i), count - i)
            if plus:
                value += load_some(plus + (offset + i), count - i)
            if narrow_output:
                store_some(narrow_output + (offset + i), value, count - i)
            else:
                store_some(output + (offset + i), value, count - i)


@kernel
def coming_weights(args: LinearArgs, task: int, blocks: int) -> WeightPtr:
    """Guess which weights this thread reads next: those of `task` if that is in its share, or the following layer's."""
    index = thread_index(args.team)
    size = args.team.size
    layer = args.layer
    tasks = blocks * tasks_across(layer)
    if not tasks * index // size < task < tasks * (index + 1) // size:
        layer = args.following
        task = blocks * tasks_across(layer) * index // size
    return layer.weight + task % tasks_across(layer) * TASK_COLUMNS * layer.inputs


@kernel
def linear(args: LinearArgs) -> None:
    team = args.team
    layer = args.layer
    strip = own_scratch(team) + PANEL_FLOATS
    is_divided = divide_inputs(args)
    block_stride = pack_rows(args)
    across = tasks_across(layer)
    blocks = (args.rows + ROW_BLOCK - 1) // ROW_BLOCK
    if across == 1:  # as of a router or an adapter: too narrow to divide
        blocks = max(blocks, min(args.rows, team.size))
    while take(team, blocks * across):
        task = first_task(team)
        while task < end_task(team):
            top = args.rows * (task // across) // blocks
            height = args.rows * (task // across + 1) // blocks - top
            first = task % across * TASK_COLUMNS
            count = min(strip_width(height), (end_task(team) - task) * TASK_COLUMNS, layer.outputs - first)
            if not layer.transposed:  # so that the epilogue finds its rows in the cache, and strips are alike
                count = min(count, MAX_PANEL_WIDTH)
            stride = strip_stride(count)
            task += (count + TASK_COLUMNS - 1) // TASK_COLUMNS
            if is_divided:
                for row in range(height):
                    add_parts(args, strip + row * stride, top + row, first, count)
            else:
                x = args.x + top * layer.inputs
                packed = args.shared + top * PANEL_DEPTH
                output = args.output + top * layer.outputs if args.output else nowhere()
                coming = coming_weights(args, task, blocks)
                matrix = layer.weight
                product(team, strip, x, packed, block_stride, height, layer, matrix, first, count, output, coming)
            if layer.scales or layer.bias or args.function:
                activate_rows(args, strip, height, first, count)
            store_rows(args, strip, top, height, first, count)


@kernel
def run_expert(
    args: ExpertsArgs, expert: int, x: FloatPtr, height: int, first_choice: int, first: int, end: int
) -> None:
    """Compute the columns `first:end` for an expert's `height` gathered choices, from `first_choice` on."""
    team = args.team
    layer = args.layer
    strip = own_scratch(team) + PANEL_FLOATS
    matrix = layer.weight + expert * layer.outputs * layer.inputs
    packed = x + padded(height * layer.inputs)
    block_stride = height * PANEL_DEPTH
    for row in range(height if height > team.few_rows else 0):
        pack_row(
            packed + row * PANEL_DEPTH, block_stride, x + row * layer.inputs, layer.inputs, packing_of(team, layer)
        )
    while first < end:
        count = min(strip_width(height), end - first)
        stride = strip_stride(count)
        coming = matrix + (first + count) * layer.inputs
        product(team, strip, x, packed, block_stride, height, layer, matrix, first, count, nowhere(), coming)
        choice = first_choice
        for row in range(height):
            while args.choices[choice] != expert:
                choice += 1
            for i in range(0, count, LANES):
                value = load(strip + (row * stride + i))
                if layer.bias:
                    value += load_some(layer.bias + (expert * layer.outputs + first + i), count - i)
                store_some(args.output + (choice * layer.outputs + first + i), value, count - i)
            choice += 1
        first += count


@kernel
def run_experts(args: ExpertsArgs, first: int, end: int) -> None:
    """Gather the inputs of each expert in turn, so that its weights are read once for each block of rows."""
    layer = args.layer
    total = args.rows * args.num_choices
    gathered = own_scratch(args.team) + PRODUCT_SCRATCH
    for expert in range(args.num_experts):
        height = 0
        first_choice = 0
        for choice in range(total):
            if args.choices[choice] == expert:
                source = args.x + choice // args.choices_per_input * layer.inputs
                copy_scaled(gathered + height * layer.inputs, source, layer.inputs, 1.0)
                height += 1
            if height == ROW_BLOCK or (height > 0 and choice == total - 1):
                run_expert(args, expert, gathered, height, first_choice, first, end)
                height = 0
                first_choice = choice + 1
    for choice in range(total):
        if not 0 <= args.choices[choice] < args.num_experts:
            for column in range(first, end):
                args.output[choice * layer.outputs + column] = 0.0


@kernel
def experts(args: ExpertsArgs) -> None:
    """Every task gathers the rows, so there are only as many as threads."""
    team = args.team
    size = team.size
    across = tasks_across(args.layer)
    while take(team, size):
        first = across * first_task(team) // size * TASK_COLUMNS
        run_experts(args, first, min(args.layer.outputs, across * end_task(team) // size * TASK_COLUMNS))
