"""Computes norms, activations, sums of products, rankings and lookups. Threads divide the rows."""

import math

from hf_paged.kernels.cpu.native.args import (
    BAD_ID,
    COS,
    GELU,
    GELU_TANH,
    PLACES,
    RECIPROCAL,
    RELU,
    SIGMOID,
    SILU,
    SIN,
    SOFTMAX,
    SOFTPLUS,
    TIE,
    CombineArgs,
    Factor,
    LookupArgs,
    NormArgs,
    RankingArgs,
)
from hf_paged.kernels.cpu.native.team import end_task, first_task, take
from hf_paged.kernels.cpu.toolchain.language import Vector, kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr
from hf_paged.kernels.cpu.toolchain.settings import LANES
from hf_paged.kernels.cpu.toolchain.vectors import (
    exp,
    gather,
    lane_sum,
    load,
    load_some,
    mask_outside,
    maximum,
    sine,
    splat,
    sqrt,
    store_some,
    zero_absent,
)

GELU_SCALE = 2 * math.sqrt(2 / math.pi)


@kernel
def activate(x: Vector, function: int) -> Vector:
    one = splat(1.0)
    if function == SILU:
        return x / (exp(x * -1.0) + 1.0)
    if function == GELU_TANH:  # as (1 + tanh(u)) / 2 = sigmoid(2u)
        return x / (exp(x * (x * x * 0.044715 + 1.0) * -GELU_SCALE) + 1.0)
    if function == GELU:  # the normal distribution's tail is Abramowitz and Stegun's 26.2.17, within 7.5e-8
        size = maximum(x * -1.0, x)
        t = one / (size * 0.2316419 + 1.0)
        series = ((((t * 1.330274429 - 1.821255978) * t + 1.781477937) * t - 0.356563782) * t + 0.319381530) * t
        return maximum(splat(0.0), x) - exp(x * x * -0.5) * series * size * (1 / math.sqrt(2 * math.pi))
    if function == SIGMOID:
        return one / (exp(x * -1.0) + 1.0)
    if function == RELU:
        return maximum(splat(0.0), x)
    if function == RECIPROCAL:
        return one / x
    if SIN <= function <= COS:
        return sine(x, splat(function - SIN))
    if function == SOFTPLUS:  # log(1 + u) is 2 * atanh(u / (2 + u)), whose series here is within 1e-8 of that
        small = exp(maximum(x * -1.0, x) * -1.0)
        t = small / (small + 2.0)
        series = splat(0.0)
        for power in range(15, 0, -2):
            series = series * t * t + 2.0 / power
        return maximum(splat(0.0), x) + series * t
    return one - splat(2.0) / (exp(x * 2.0) + 1.0)  # tanh


@kernel
def normalise(args: NormArgs, out: FloatPtr, x: FloatPtr, first_weight: int) -> None:
    size = args.size
    if args.is_centered:
        total = splat(0.0)
        for i in range(0, size, LANES):
            total += load_some(x + i, size - i)
        mean = lane_sum(total) / size
        for i in range(0, size, LANES):
            store_some(out + i, load_some(x + i, size - i) - mean, size - i)
        x = out
    squares = splat(0.0)
    for i in range(0, size, LANES):
        value = load_some(x + i, size - i)
        squares += value * value
    factor = splat(1.0 / sqrt(lane_sum(squares) / size + args.eps))
    weight = args.weight
    bias = args.bias
    offset = args.weight_offset
    for i in range(0, size, LANES):
        value = load_some(x + i, size - i) * factor
        if weight:
            value *= load_some(weight + (first_weight + i), size - i) + offset
        if bias:
            value += load_some(bias + (first_weight + i), size - i)
        store_some(out + i, value, size - i)


@kernel
def norm(args: NormArgs) -> None:
    while take(args.team, args.rows):
        for row in range(first_task(args.team), end_task(args.team)):
            for column in range(0, args.width, args.size):
                offset = row * args.width + column
                normalise(args, args.output + offset, args.x + offset, column % args.weight_size)


@kernel
def evaluate(factor: Factor, row: int, first: int, count: int) -> Vector:
    """Compute one vector of a factor, from column `first` on."""
    source = factor.source + row * factor.stride
    columns = factor.columns + first
    if not factor.columns:
        value = load_some(source + first, count)
    elif factor.is_in_runs:
        if columns[0] < 0:
            return splat(0.0)
        value = load(source + columns[0])
    else:
        value = gather(source, columns)
    if factor.function:
        value = activate(value, factor.function)
    value += factor.offset
    return value if factor.is_in_runs else zero_absent(value, columns)


@kernel
def combine(args: CombineArgs) -> None:
    width = args.width
    while take(args.team, args.rows):
        for row in range(first_task(args.team), end_task(args.team)):
            for i in range(0, width, LANES):
                total = splat(0.0)
                for index in range(args.num_terms):
                    term = args.terms + index
                    product = splat(term.scale)
                    for place in range(term.num_factors):
                        product *= evaluate(term.factors + place, row, i, width - i)
                    total += product
                store_some(args.output + (row * width + i), total, width - i)


@kernel
def softmax(out: FloatPtr, x: FloatPtr, size: int) -> None:
    best = x[0]
    for i in range(size):
        best = max(best, x[i])
    totals = splat(0.0)
    for i in range(0, size, LANES):
        totals += exp(mask_outside(load_some(x + i, size - i) - best, 0, size - i))
    for i in range(0, size, LANES):
        store_some(out + i, exp(load_some(x + i, size - i) - best) * (1.0 / lane_sum(totals)), size - i)


@kernel
def largest(args: RankingArgs, out: FloatPtr, x: FloatPtr) -> None:
    """Each pass takes the largest number that comes after the last one taken. Of equal ones, that is the first."""
    last = -1
    for rank in range(args.output_width):
        place = -1
        for i in range(args.width):
            is_left = last < 0 or x[i] < x[last] or (x[i] == x[last] and i > last)
            if is_left and (place < 0 or x[i] > x[place]):
                place = i
        last = max(place, 0)  # there is none among NaN
        out[rank] = last
        for i in range(args.width):
            if i != last and x[i] == x[last]:
                args.flags[TIE] = 1
    if args.kind != PLACES:
        for rank in range(args.output_width):
            out[rank] = x[int(out[rank])]


@kernel
def ranking(args: RankingArgs) -> None:
    while take(args.team, args.rows):
        for row in range(first_task(args.team), end_task(args.team)):
            if args.kind == SOFTMAX:
                softmax(args.output + row * args.width, args.x + row * args.width, args.width)
            else:
                largest(args, args.output + row * args.output_width, args.x + row * args.width)


@kernel
def lookup(args: LookupArgs) -> None:
    width = args.width
    while take(args.team, args.rows):
        for row in range(first_task(args.team), end_task(args.team)):
            is_valid = 0 <= args.ids[row] < args.table_rows
            if not is_valid:
                args.flags[BAD_ID] = 1
            start = int(args.ids[row]) * width if is_valid else 0
            for i in range(0, width, LANES):
                if args.wide_table:
                    value = load_some(args.wide_table + (start + i), width - i)
                else:
                    value = load_some(args.table + (start + i), width - i)
                store_some(args.output + (row * width + i), value, width - i)
