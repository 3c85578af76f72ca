"""Computes linear layers, RMS norms and the gated MLP, in float32 between a kernel's input and its output."""

import math

from hf_paged.kernels.cpu.native.args import (
    MAX_LANES,
    PANEL_FLOATS,
    ROW_BLOCK,
    SILU,
    STRIP_FLOATS,
    LinearArgs,
    LinearWeights,
    MlpArgs,
    MlpWeights,
    NormArgs,
    RmsNormWeights,
    Team,
)
from hf_paged.kernels.cpu.native.products import FEW_ROWS, product, round_rows, stream_transposed
from hf_paged.kernels.cpu.native.rows import copy_scaled, padded, widen
from hf_paged.kernels.cpu.native.team import barrier, own_scratch, share_end, share_start, team_size
from hf_paged.kernels.cpu.native.tiles import PANEL_WIDTH
from hf_paged.kernels.cpu.toolchain.language import Vector, kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, ModelDtypePtr
from hf_paged.kernels.cpu.toolchain.settings import LANES
from hf_paged.kernels.cpu.toolchain.vectors import exp, lane_sum, load, load_some, splat, sqrt, store, store_some

STRIP_UNIT = max(PANEL_WIDTH, MAX_LANES)
GELU_SCALE = 2 * math.sqrt(2 / math.pi)


@kernel
def normalise(out: FloatPtr, x: FloatPtr, norm: RmsNormWeights) -> None:
    size = norm.size
    squares = splat(0.0)
    for i in range(0, size, LANES):
        value = load_some(x + i, size - i)
        squares += value * value
    factor = splat(1.0 / sqrt(lane_sum(squares) / size + norm.eps))
    offset = splat(norm.weight_offset)
    for i in range(0, size, LANES):
        weight = load_some(norm.weight + i, size - i) + offset
        store_some(out + i, load_some(x + i, size - i) * factor * weight, size - i)


@kernel
def load_with_bias(strip: FloatPtr, layer: LinearWeights, column: int) -> Vector:
    return load(strip) + load_some(layer.bias + column, layer.outputs - column) if layer.bias else load(strip)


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
        strip + STRIP_FLOATS, outputs, x, rows, layer, 0, outputs, share_start(team, inputs), share_end(team, inputs)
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
def project(
    team: Team,
    out: FloatPtr | ModelDtypePtr,
    x: FloatPtr,
    rows: int,
    layer: LinearWeights,
    residual: FloatPtr,
    add: bool,
) -> None:
    """Compute this thread's columns of `out = layer(x)`, or of `out = residual + layer(x)`."""
    panel = own_scratch(team)
    strip = panel + PANEL_FLOATS
    start = first_column(team, layer)
    end = end_column(team, layer)
    done = divide_inputs(team, x, rows, layer)
    for top in range(0, rows, ROW_BLOCK):
        height = min(ROW_BLOCK, rows - top)
        source = x + top * layer.inputs
        first = start
        rounded = round_rows(team, source, height, layer.inputs)
        while first < end:
            count = end - first if done else min(STRIP_FLOATS // height & -STRIP_UNIT, end - first)
            if not done:
                product(strip, padded(count), source, height, layer, first, count, panel, rounded)
            for row in range(height):
                sums = strip + row * padded(count)
                offset = (top + row) * layer.outputs + first
                for i in range(0, count, LANES):
                    value = load_with_bias(sums + i, layer, first + i)
                    if add:
                        value += load_some(residual + (offset + i), count - i)
                    store_some(out + (offset + i), value, count - i)
            first += count


@kernel
def project_gated(team: Team, out: FloatPtr, x: FloatPtr, rows: int, mlp: MlpWeights) -> None:
    """Compute this thread's columns of `out = activation(gate(x)) * up(x)`."""
    panel = own_scratch(team)
    gate = mlp.gate
    up = mlp.up
    gates = panel + PANEL_FLOATS
    start = first_column(team, gate)
    end = end_column(team, gate)
    ups = gates + STRIP_FLOATS
    for top in range(0, rows, ROW_BLOCK):
        height = min(ROW_BLOCK, rows - top)
        source = x + top * gate.inputs
        first = start
        rounded = round_rows(team, source, height, gate.inputs)
        while first < end:
            count = min(STRIP_FLOATS // height & -STRIP_UNIT, end - first)
            stride = padded(count)
            product(gates, stride, source, height, gate, first, count, panel, rounded)
            product(ups, stride, source, height, up, first, count, panel, rounded)
            for row in range(height):
                target = out + ((top + row) * gate.outputs + first)
                for i in range(0, count, LANES):
                    value = load_with_bias(gates + (row * stride + i), gate, first + i)
                    # Both activations are the value times a sigmoid, as (1 + tanh(u)) / 2 = sigmoid(2u).
                    logit = value if mlp.activation == SILU else value * (value * value * 0.044715 + 1.0) * GELU_SCALE
                    value = value / (exp(logit * -1.0) + 1.0)
                    store_some(target + i, value * load_with_bias(ups + (row * stride + i), up, first + i), count - i)
            first += count


@kernel
def widen_rows(team: Team, target: FloatPtr, source: ModelDtypePtr, rows: int, size: int) -> None:
    start = share_start(team, rows) * size
    widen(target + start, source + start, share_end(team, rows) * size - start)
    barrier(team)


@kernel
def linear(args: LinearArgs) -> None:
    widen_rows(args.team, args.wide, args.x, args.rows, args.layer.inputs)
    project(args.team, args.output, args.wide, args.rows, args.layer, args.wide, False)


@kernel
def rms_norm(args: NormArgs) -> None:
    wide = own_scratch(args.team)
    size = args.norm.size
    for row in range(share_start(args.team, args.rows), share_end(args.team, args.rows)):
        widen(wide, args.x + row * size, size)
        normalise(wide, wide, args.norm)
        copy_scaled(args.output + row * size, wide, size, 1.0)


@kernel
def gated_mlp(args: MlpArgs) -> None:
    widen_rows(args.team, args.wide, args.x, args.rows, args.mlp.gate.inputs)
    project_gated(args.team, args.hidden, args.wide, args.rows, args.mlp)
    barrier(args.team)
    project(args.team, args.output, args.hidden, args.rows, args.mlp.down, args.wide, False)
