"""Computes short convolutions and the gated delta rule, on their states where those lie in the pool."""

from hf_paged.kernels.cpu.native.args import KEY_UNIT, MAX_LANES, TAP_COLUMNS, ConvolutionArgs, DeltaRuleArgs, States
from hf_paged.kernels.cpu.native.rows import copy_scaled, padded
from hf_paged.kernels.cpu.native.team import end_task, first_task, own_scratch, take
from hf_paged.kernels.cpu.toolchain.language import kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr
from hf_paged.kernels.cpu.toolchain.settings import LANES
from hf_paged.kernels.cpu.toolchain.vectors import (
    exp,
    lane_max,
    lane_sum,
    load,
    load_some,
    splat,
    sqrt,
    store,
    store_some,
)

TASK_COLUMNS = 8 * MAX_LANES


@kernel
def is_fresh(states: States, sequence: int) -> bool:
    return states.lengths[sequence] == states.starts[sequence + 1] - states.starts[sequence]


@kernel
def clear(target: FloatPtr, size: int) -> None:
    for i in range(0, size, LANES):
        store_some(target + i, splat(0.0), size - i)


@kernel
def convolve_columns(args: ConvolutionArgs, sequence: int, first: int, count: int, weights: FloatPtr) -> None:
    states = args.states
    taps = args.taps
    width = args.width
    rows = states.starts[sequence + 1] - states.starts[sequence]
    x = args.x + (states.starts[sequence] * width + first)
    output = args.output + (states.starts[sequence] * width + first)
    state = states.data + (states.slots[sequence] * states.stride + first)
    for tap in range(taps if is_fresh(states, sequence) else 0):
        clear(state + tap * width, count)
    for row in range(rows):
        for i in range(0, count, LANES):
            total = load(weights + (taps * TAP_COLUMNS + i))
            for tap in range(taps):
                place = row + 1 - taps + tap
                source = x + place * width if place >= 0 else state + (taps + place) * width
                total += load_some(source + i, count - i) * load(weights + (tap * TAP_COLUMNS + i))
            store_some(output + (row * width + i), total, count - i)
    for tap in range(taps):
        place = rows - taps + tap
        copy_scaled(
            state + tap * width, x + place * width if place >= 0 else state + (taps + place) * width, count, 1.0
        )


@kernel
def lay_out_taps(args: ConvolutionArgs, first: int, count: int, weights: FloatPtr) -> None:
    """Copy some columns' weights tap by tap, with the bias after them."""
    taps = args.taps
    weight = args.weight + first * taps
    for i in range(count):
        for tap in range(taps):
            weights[tap * TAP_COLUMNS + i] = weight[i * taps + tap]
    for i in range(0, count, LANES):
        bias = load_some(args.bias + (first + i), count - i) if args.bias else splat(0.0)
        store(weights + (taps * TAP_COLUMNS + i), bias)


@kernel
def convolution(args: ConvolutionArgs) -> None:
    """Threads divide the columns."""
    team = args.team
    weights = own_scratch(team)
    while take(team, (args.width + TASK_COLUMNS - 1) // TASK_COLUMNS):
        end = min(args.width, end_task(team) * TASK_COLUMNS)
        for first in range(first_task(team) * TASK_COLUMNS, end, TAP_COLUMNS):
            count = min(TAP_COLUMNS, end - first)
            lay_out_taps(args, first, count, weights)
            for sequence in range(args.states.sequences):
                convolve_columns(args, sequence, first, count, weights)


@kernel
def to_unit_length(target: FloatPtr, source: FloatPtr, size: int, eps: float, factor: float) -> None:
    squares = splat(0.0)
    for i in range(0, size, LANES):
        squares += load_some(source + i, size - i) * load_some(source + i, size - i)
    copy_scaled(target, source, size, factor / sqrt(lane_sum(squares) + eps))


@kernel
def recall(out: FloatPtr, state: FloatPtr, key: FloatPtr, key_dim: int, size: int) -> None:
    """Compute `out = key @ state`, which has `size` columns."""
    clear(out, padded(size))
    for row in range(0, key_dim, KEY_UNIT):
        first = state + row * size
        k0, k1, k2, k3 = splat(key[row]), splat(key[row + 1]), splat(key[row + 2]), splat(key[row + 3])
        for i in range(0, size, LANES):
            total = load(out + i) + load_some(first + i, size - i) * k0
            total += load_some(first + (size + i), size - i) * k1
            total += load_some(first + (2 * size + i), size - i) * k2
            store(out + i, total + load_some(first + (3 * size + i), size - i) * k3)


@kernel
def update(out: FloatPtr, state: FloatPtr, vectors: FloatPtr, decay: float, key_dim: int, size: int) -> None:
    """Compute `state = decay * state + outer(key, change)`, and `out = query @ state`. `vectors` has those three."""
    query = vectors
    key = query + padded(key_dim)
    change = key + padded(key_dim)
    clear(out, padded(size))
    for row in range(0, key_dim, 2):
        first = state + row * size
        k0, k1, q0, q1 = splat(key[row]), splat(key[row + 1]), splat(query[row]), splat(query[row + 1])
        for i in range(0, size, LANES):
            upper = load_some(first + i, size - i) * decay + load(change + i) * k0
            lower = load_some(first + (size + i), size - i) * decay + load(change + i) * k1
            store_some(first + i, upper, size - i)
            store_some(first + (size + i), lower, size - i)
            store(out + i, load(out + i) + upper * q0 + lower * q1)


@kernel
def delta_rule(args: DeltaRuleArgs) -> None:
    """Threads divide the heads, and each takes a head's tokens in turn, while its state stays in the cache."""
    states = args.states
    key_dim = args.key_dim
    size = args.value_dim
    query = own_scratch(args.team)
    key = query + padded(key_dim)
    change = key + padded(key_dim)
    out = change + padded(size)
    tasks = args.heads * states.sequences
    while take(args.team, tasks):
        for task in range(first_task(args.team), end_task(args.team)):
            head, sequence = task // states.sequences, task % states.sequences
            state = states.data + (states.slots[sequence] * states.stride + head * key_dim * size)
            if is_fresh(states, sequence):
                clear(state, key_dim * size)
            for row in range(states.starts[sequence], states.starts[sequence + 1]):
                place = row * args.heads + head
                shared = (row * args.key_heads + head * args.key_heads // args.heads) * key_dim
                to_unit_length(query, args.query + shared, key_dim, args.eps, 1.0 / sqrt(key_dim))
                to_unit_length(key, args.key + shared, key_dim, args.eps, 1.0)
                decay = lane_max(exp(splat(args.log_decay[place])))
                recall(out, state, key, key_dim, size)
                for i in range(0, size, LANES):
                    value = load_some(args.value + (place * size + i), size - i)
                    store(change + i, (value - load(out + i) * decay) * args.beta[place])
                update(out, state, query, decay, key_dim, size)
                copy_scaled(args.output + place * size, out, size, 1.0)
