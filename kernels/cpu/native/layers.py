"""Computes linear layers, with their epilogues, and those of experts. A task is some columns of a block of rows."""

from hf_paged.kernels.cpu.native.args import (
    EXPERT_ROWS,
    FEW_ROWS,
    MAX_LANES,
    MAX_STRIP_WIDTH,
    PANEL_FLOATS,
    PRODUCT_SCRATCH,
    ROW_BLOCK,
    STRIP_FLOATS,
    ExpertsArgs,
    LinearArgs,
    LinearWeights,
)
from hf_paged.kernels.cpu.native.elementwise import activate
from hf_paged.kernels.cpu.native.products import packed_stride, strip_stride
from hf_paged.kernels.cpu.native.rows import pack_row
from hf_paged.kernels.cpu.native.team import end_task, first_task, own_scratch, take, thread_index, wait
from hf_paged.kernels.cpu.toolchain.language import kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, WeightPtr
from hf_paged.kernels.cpu.toolchain.settings import FORMAT, INT8, LANES, PER_BYTE, WEIGHT_BYTES
from hf_paged.kernels.cpu.toolchain.vectors import load, load_some, prefetch_to_write, store, store_some

if FORMAT == "codes":
    from hf_paged.kernels.cpu.native.codes import product
elif FORMAT == "tiled_codes":
    from hf_paged.kernels.cpu.native.tiled_codes import product
else:
    from hf_paged.kernels.cpu.native.products import product

# Of a weight, in use or being prefetched. Twice this stays in the L2 cache, which is smaller beside narrow vectors.
STRIP_BYTES = LANES * 16 * 1024


@kernel
def task_width(layer: LinearWeights) -> int:
    """The columns of an `[inputs, outputs]` weight are neighbours in memory, so a task takes more of them."""
    return MAX_STRIP_WIDTH if layer.transposed else MAX_LANES


@kernel
def tasks_across(layer: LinearWeights) -> int:
    return max(1, (layer.outputs + task_width(layer) - 1) // task_width(layer))


@kernel
def strip_width(layer: LinearWeights, height: int) -> int:
    """Return how many columns to compute at a time. It is a whole number of tasks."""
    if layer.transposed:
        return STRIP_FLOATS // height - MAX_LANES & -MAX_STRIP_WIDTH
    return max(2 * MAX_LANES, min(MAX_STRIP_WIDTH, STRIP_BYTES // (layer.inputs * WEIGHT_BYTES + 1) & -MAX_LANES))


@kernel
def pack_rows(args: LinearArgs) -> FloatPtr:
    """Return the packed rows. Few are packed by each thread, which spares it the wait for the others."""
    team = args.team
    inputs = args.layer.inputs
    stride = packed_stride(inputs)
    if args.rows <= FEW_ROWS:
        own = own_scratch(team) + PRODUCT_SCRATCH
        for row in range(args.rows):
            pack_row(own + row * stride, args.x + row * inputs, inputs)
        return own
    if not args.is_packed:
        wait(team)
        while take(team, args.rows):
            for row in range(first_task(team), end_task(team)):
                pack_row(args.shared + row * stride, args.x + row * inputs, inputs)
        wait(team)
    return args.shared


@kernel
def prefetch_output(args: LinearArgs, top: int, height: int, first: int, count: int) -> None:
    """The lines that a strip is stored to were last read by other cores, and are slow to take back one by one."""
    for row in range(top, top + height if args.output else top):
        for column in range(first, first + count, MAX_LANES):
            prefetch_to_write(args.output + (row * args.layer.outputs + column))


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
            if INT8:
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
    return layer.weight + task % tasks_across(layer) * task_width(layer) * layer.inputs // PER_BYTE


@kernel
def linear(args: LinearArgs) -> None:
    team = args.team
    layer = args.layer
    strip = own_scratch(team) + PANEL_FLOATS
    packed = pack_rows(args)
    width = task_width(layer)
    across = tasks_across(layer)
    blocks = (args.rows + ROW_BLOCK - 1) // ROW_BLOCK
    if across == 1:  # as of a router or an adapter: too narrow to divide
        blocks = max(blocks, min(args.rows, team.size))
    while take(team, blocks * across):
        task = first_task(team)
        while task < end_task(team):
            top = args.rows * (task // across) // blocks
            height = args.rows * (task // across + 1) // blocks - top
            first = task % across * width
            count = min(strip_width(layer, height), (end_task(team) - task) * width, layer.outputs - first)
            task += (count + width - 1) // width
            prefetch_output(args, top, height, first, count)
            x = packed + top * packed_stride(layer.inputs)
            product(team, strip, x, height, layer, layer.weight, first, count, coming_weights(args, task, blocks))
            if INT8 or layer.bias or args.function:
                activate_rows(args, strip, height, first, count)
            store_rows(args, strip, top, height, first, count)


@kernel
def chosen(args: ExpertsArgs, choice: int) -> int:
    return int(args.choices[choice]) if args.choices else choice % args.num_choices


@kernel
def next_expert(args: ExpertsArgs, expert: int) -> int:
    """Return the first chosen expert after this one, or else the number of experts."""
    following = args.num_experts
    for choice in range(args.rows * args.num_choices):
        if expert < chosen(args, choice) < following:
            following = chosen(args, choice)
    return following


@kernel
def run_expert(
    args: ExpertsArgs, expert: int, x: FloatPtr, height: int, first_choice: int, first: int, end: int
) -> None:
    """Compute the columns `first:end` for an expert's `height` gathered choices, from `first_choice` on."""
    team = args.team
    layer = args.layer
    strip = own_scratch(team) + PANEL_FLOATS
    matrix = layer.weight + (args.expert_start + expert * args.expert_stride)
    following = matrix + (next_expert(args, expert) - expert) * args.expert_stride + first * layer.inputs
    while first < end:
        count = min(strip_width(layer, height), end - first)
        stride = strip_stride(count)
        coming = matrix + (first + count) * layer.inputs if first + count < end else following
        product(team, strip, x, height, layer, matrix, first, count, coming)
        choice = first_choice
        for row in range(height):
            while chosen(args, choice) != expert:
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
    expert = next_expert(args, -1)
    while expert < args.num_experts:
        height = 0
        first_choice = 0
        for choice in range(total):
            if chosen(args, choice) == expert:
                source = args.x + choice // args.choices_per_input * layer.inputs
                pack_row(gathered + height * packed_stride(layer.inputs), source, layer.inputs)
                height += 1
            if height == EXPERT_ROWS or (height > 0 and choice == total - 1):
                run_expert(args, expert, gathered, height, first_choice, first, end)
                height = 0
                first_choice = choice + 1
        expert = next_expert(args, expert)
    for choice in range(total):
        if not 0 <= chosen(args, choice) < args.num_experts:
            for column in range(first, end):
                args.output[choice * layer.outputs + column] = 0.0


@kernel
def experts(args: ExpertsArgs) -> None:
    """Every task gathers the rows, so there are only as many as threads."""
    team = args.team
    size = team.size
    width = task_width(args.layer)
    across = tasks_across(args.layer)
    while take(team, size):
        first = across * first_task(team) // size * width
        run_experts(args, first, min(args.layer.outputs, across * end_task(team) // size * width))
