"""Chooses a token from each row of scores: first a segment of the row, and then a place within it."""

import math

from hf_paged.kernels.cpu.native.args import DRAW_BITS, LOW_BITS, SEGMENT, ChooseArgs
from hf_paged.kernels.cpu.native.team import end_task, first_task, own_scratch, put, take
from hf_paged.kernels.cpu.toolchain.language import Vector, kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr
from hf_paged.kernels.cpu.toolchain.settings import LANES
from hf_paged.kernels.cpu.toolchain.vectors import (
    exp,
    lane_max,
    lane_sum,
    load_some,
    mask_outside,
    maximum,
    splat,
    store,
)


@kernel
def scores_at(args: ChooseArgs, row: int, first: int) -> Vector:
    """Past the end of the row, they are minus infinity."""
    offset = row * args.stride + first
    count = args.width - first
    scores = load_some(args.wide_scores + offset, count) if args.wide_scores else load_some(args.scores + offset, count)
    return scores if count >= LANES else mask_outside(scores, 0, count)


@kernel
def find_maxima(args: ChooseArgs, row: int, maxima: FloatPtr) -> int:
    """Write the maximum of each segment. Return the first segment with the row's, or with a NaN, which then counts."""
    best = 0
    for segment in range((args.width + SEGMENT - 1) // SEGMENT):
        largest = splat(-math.inf)
        positive = splat(0.0)  # a maximum would lose a NaN again, but a sum keeps it
        for i in range(segment * SEGMENT, min(args.width, (segment + 1) * SEGMENT), LANES):
            scores = scores_at(args, row, i)
            largest = maximum(scores, largest)
            positive += maximum(splat(0.0), scores)
        if math.isnan(lane_sum(positive)):
            maxima[segment] = math.nan
            return segment
        maxima[segment] = lane_max(largest)
        if maxima[segment] > maxima[best]:
            best = segment
    return best


@kernel
def find_score(args: ChooseArgs, row: int, segment: int, score: float) -> int:
    """Return the first place in a segment that has this score, or a NaN."""
    end = min(args.width, (segment + 1) * SEGMENT)
    for place in range(segment * SEGMENT, end):
        offset = row * args.stride + place
        own = args.wide_scores[offset] if args.wide_scores else args.scores[offset]
        if own == score or math.isnan(own):
            return place
    return end - 1


@kernel
def weigh(args: ChooseArgs, row: int, segment: int, top: float, weights: FloatPtr) -> float:
    """Write the weights of a segment's tokens, and return their sum."""
    first = segment * SEGMENT
    factor = args.inverse_temperature
    total = splat(0.0)
    for i in range(0, min(SEGMENT, args.width - first), LANES):
        weight = exp((scores_at(args, row, first + i) - top) * factor)
        store(weights + i, weight)
        total += weight
    return lane_sum(total)


@kernel
def draw(args: ChooseArgs, row: int, top: float, weights: FloatPtr, masses: FloatPtr) -> int:
    """Invert the distribution function, in double precision. A token of no weight is never drawn."""
    segments = (args.width + SEGMENT - 1) // SEGMENT
    total = 0.0
    for segment in range(segments):
        masses[segment] = weigh(args, row, segment, top, weights)
        total += masses[segment]
    rest = ((args.bits[2 * row] << LOW_BITS) + args.bits[2 * row + 1]) / 2.0**DRAW_BITS * total
    chosen = 0
    left = rest
    for segment in range(segments):
        if masses[segment] > 0 and left >= 0:
            chosen = segment
            rest = left
            left -= masses[segment]
    weigh(args, row, chosen, top, weights)
    token = first = chosen * SEGMENT
    for i in range(min(SEGMENT, args.width - first)):
        if weights[i] > 0 and rest >= 0:
            token = first + i
            rest -= weights[i]
    return token


@kernel
def choose(args: ChooseArgs) -> None:
    weights = own_scratch(args.team)
    by_segment = weights + SEGMENT
    while take(args.team, args.rows):
        for row in range(first_task(args.team), end_task(args.team)):
            segment = find_maxima(args, row, by_segment)
            top = by_segment[segment]
            if not args.bits:
                put(args.tokens + row, find_score(args, row, segment, top))
            elif math.isfinite(top * args.inverse_temperature):
                put(args.tokens + row, draw(args, row, top, weights, by_segment))
            else:
                put(args.tokens + row, -1)
