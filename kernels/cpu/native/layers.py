"""Linear layers, norms and the gated MLP. Everything between a job's input and its output stays in float32."""

import math

from .jobs import (
    MAX_LANES,
    PANEL_FLOATS,
    ROW_BLOCK,
    SILU,
    STRIP_FLOATS,
    Floats,
    Items,
    Layer,
    LinearJob,
    Mlp,
    MlpJob,
    NormJob,
    Scale,
    Team,
)
from .language import Vector, kernel
from .products import FEW_ROWS, product, round_rows, stream_transposed
from .settings import LANES
from .team import barrier, own_scratch, share_end, share_start, team_size
from .tiles import PANEL_WIDTH
from .vectors import exp, lane_sum, load, load_some, padded, put, splat, sqrt, store, store_some, widen

STRIP_UNIT = max(PANEL_WIDTH, MAX_LANES)
GELU_SCALE = 2 * math.sqrt(2 / math.pi)


@kernel
def normalise(out: Floats, x: Floats, norm: Scale) -> None:
    size = norm.size
    squares = splat(0.0)
    for i in range(0, size, LANES):
        value = load_some(x + i, size - i)
        squares += value * value
    factor, offset = splat(1.0 / sqrt(lane_sum(squares) / size + norm.eps)), splat(norm.centred)
    for i in range(0, size, LANES):
        weight = load_some(norm.weight + i, size - i) + offset
        store_some(out + i, load_some(x + i, size - i) * factor * weight, size - i)


@kernel
def biased(strip: Floats, layer: Layer, column: int) -> Vector:
    return load(strip) + load_some(layer.bias + column, layer.outputs - column) if layer.bias else load(strip)


@kernel
def first_column(team: Team, layer: Layer) -> int:
    """Each thread takes one run of a layer's outputs, which is one run of memory for the prefetcher."""
    return share_start(team, (layer.outputs + PANEL_WIDTH - 1) // PANEL_WIDTH) * PANEL_WIDTH


@kernel
def end_column(team: Team, layer: Layer) -> int:
    return min(layer.outputs, share_end(team, (layer.outputs + PANEL_WIDTH - 1) // PANEL_WIDTH) * PANEL_WIDTH)


@kernel
def divide_inputs(team: Team, x: Floats, rows: int, layer: Layer) -> bool:
    """Leave the product of this thread's columns in its strip, if the threads had better divide the inputs.

    Those of an `[inputs, outputs]` weight are runs of memory. Divided by columns, each would fetch the other's too.
    """
    inputs, outputs, size = layer.inputs, layer.outputs, team_size(team)
    fits = rows * outputs <= STRIP_FLOATS and outputs % MAX_LANES == 0 and inputs >= size
    if not (layer.transposed and 0 < rows <= FEW_ROWS and size > 1 and fits):
        return False
    strip, start, end = own_scratch(team) + PANEL_FLOATS, first_column(team, layer), end_column(team, layer)
    stream_transposed(
        strip + STRIP_FLOATS, outputs, x, rows, layer, 0, outputs, share_start(team, inputs), share_end(team, inputs)
    )
    barrier(team)
    for row in range(rows):
        for column in range(start, end, LANES):
            part, total = team.scratch + (PANEL_FLOATS + STRIP_FLOATS + row * outputs + column), splat(0.0)
            for thread in range(size):
                total += load(part + thread * team.scratch_stride)
            store(strip + (row * padded(end - start) + column - start), total)
    barrier(team)
    return True


@kernel
def project(team: Team, out: Floats | Items, x: Floats, rows: int, layer: Layer, residual: Floats, add: bool) -> None:
    """This thread's columns of `out = layer(x)`, or of `out = residual + layer(x)`."""
    panel = own_scratch(team)
    strip, start, end = panel + PANEL_FLOATS, first_column(team, layer), end_column(team, layer)
    done = divide_inputs(team, x, rows, layer)
    for top in range(0, rows, ROW_BLOCK):
        height, source = min(ROW_BLOCK, rows - top), x + top * layer.inputs
        first, rounded = start, round_rows(team, source, height, layer.inputs)
        while first < end:
            count = end - first if done else min(STRIP_FLOATS // height & -STRIP_UNIT, end - first)
            if not done:
                product(strip, padded(count), source, height, layer, first, count, panel, rounded)
            for row in range(height):
                sums, offset = strip + row * padded(count), (top + row) * layer.outputs + first
                for i in range(0, count, LANES):
                    value = biased(sums + i, layer, first + i)
                    if add:
                        value += load_some(residual + (offset + i), count - i)
                    store_some(out + (offset + i), value, count - i)
            first += count


@kernel
def project_gated(team: Team, out: Floats, x: Floats, rows: int, mlp: Mlp) -> None:
    """This thread's columns of `out = activation(gate(x)) * up(x)`."""
    panel, gate, up = own_scratch(team), mlp.gate, mlp.up
    gates, start, end = panel + PANEL_FLOATS, first_column(team, gate), end_column(team, gate)
    ups = gates + STRIP_FLOATS
    for top in range(0, rows, ROW_BLOCK):
        height, source = min(ROW_BLOCK, rows - top), x + top * gate.inputs
        first, rounded = start, round_rows(team, source, height, gate.inputs)
        while first < end:
            count = min(STRIP_FLOATS // height & -STRIP_UNIT, end - first)
            stride = padded(count)
            product(gates, stride, source, height, gate, first, count, panel, rounded)
            product(ups, stride, source, height, up, first, count, panel, rounded)
            for row in range(height):
                target = out + ((top + row) * gate.outputs + first)
                for i in range(0, count, LANES):
                    value = biased(gates + (row * stride + i), gate, first + i)
                    # Both activations are the value times a sigmoid, as (1 + tanh(u)) / 2 = sigmoid(2u).
                    logit = value if mlp.activation == SILU else value * (value * value * 0.044715 + 1.0) * GELU_SCALE
                    value = value / (exp(logit * -1.0) + 1.0)
                    store_some(target + i, value * biased(ups + (row * stride + i), up, first + i), count - i)
            first += count


@kernel
def widen_rows(team: Team, target: Floats, source: Items, rows: int, size: int) -> None:
    start = share_start(team, rows) * size
    widen(target + start, source + start, share_end(team, rows) * size - start)
    barrier(team)


@kernel
def linear(job: LinearJob) -> None:
    widen_rows(job.team, job.wide, job.x, job.rows, job.layer.inputs)
    project(job.team, job.output, job.wide, job.rows, job.layer, job.wide, False)


@kernel
def rms_norm(job: NormJob) -> None:
    wide, size = own_scratch(job.team), job.norm.size
    for row in range(share_start(job.team, job.rows), share_end(job.team, job.rows)):
        widen(wide, job.x + row * size, size)
        normalise(wide, wide, job.norm)
        put(job.output + row * size, wide, size, 1.0)


@kernel
def gated_mlp(job: MlpJob) -> None:
    widen_rows(job.team, job.wide, job.x, job.rows, job.mlp.gate.inputs)
    project_gated(job.team, job.hidden, job.wide, job.rows, job.mlp)
    barrier(job.team)
    project(job.team, job.output, job.hidden, job.rows, job.mlp.down, job.wide, False)
