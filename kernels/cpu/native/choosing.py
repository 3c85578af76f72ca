"""Chooses a token from each row of scores, with no sort: top-k and top-p each come down to a lowest score.

A row is taken in segments. One whose maximum is below that score is passed by, and a draw searches only one.
"""

import math

from hf_paged.kernels.cpu.native.args import DRAW_BITS, LOW_BITS, SEGMENT, ChooseArgs
from hf_paged.kernels.cpu.native.team import end_task, first_task, own_scratch, put, take
from hf_paged.kernels.cpu.toolchain.language import kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr
from hf_paged.kernels.cpu.toolchain.settings import LANES
from hf_paged.kernels.cpu.toolchain.vectors import (
    exp,
    if_at_least,
    lane_max,
    lane_sum,
    load,
    load_some,
    mask_outside,
    maximum,
    nowhere,
    splat,
    store,
)

LEAST_ABOVE, GREATEST_BELOW = range(2)  # the neighbours of a bar, among a row's scores


@kernel
def read_row(args: ChooseArgs, row: int, scores: FloatPtr, maxima: FloatPtr) -> int:
    """Widen a row into whole segments, with their maxima. Return the first with the top score or a NaN."""
    wide = args.wide_scores
    narrow = args.scores
    width = args.width
    start = row * args.stride
    best = 0
    for segment in range(args.segments):
        largest = splat(-math.inf)
        positive = splat(0.0)  # a maximum would lose a NaN again, but a sum keeps it
        for i in range(segment * SEGMENT, (segment + 1) * SEGMENT, LANES):
            score = load_some(wide + (start + i), width - i) if wide else load_some(narrow + (start + i), width - i)
            if width - i < LANES:
                score = mask_outside(score, 0, width - i)
            store(scores + i, score)
            largest = maximum(score, largest)
            positive += maximum(splat(0.0), score)
        if math.isnan(lane_sum(positive)):
            maxima[segment] = math.nan
            return segment
        maxima[segment] = lane_max(largest)
        if maxima[segment] > maxima[best]:
            best = segment
    return best


@kernel
def find_score(scores: FloatPtr, segment: int, score: float) -> int:
    """Return the first place in a segment that has this score, or a NaN."""
    place = segment * SEGMENT
    while scores[place] != score and not math.isnan(scores[place]):
        place += 1
    return place


@kernel
def measure(args: ChooseArgs, scores: FloatPtr, maxima: FloatPtr, weights: FloatPtr, bar: float) -> float:
    """Count the scores that reach a bar, or sum their `weights`. The bar's neighbours go after the maxima."""
    absent = splat(-math.inf)
    below = minus_above = absent
    bars = splat(bar)
    total = 0.0
    for segment in range(args.segments):
        if maxima[segment] < bar:
            below = maximum(splat(maxima[segment]), below)
            continue
        sums = splat(0.0)
        for i in range(segment * SEGMENT, (segment + 1) * SEGMENT, LANES):
            score = load(scores + i)
            sums += if_at_least(score, bars, load(weights + i) if weights else splat(1.0), splat(0.0))
            minus_above = maximum(if_at_least(score, bars, score * -1.0, absent), minus_above)
            below = maximum(if_at_least(score, bars, absent, score), below)
        total += lane_sum(sums)
    maxima[args.segments + LEAST_ABOVE] = -lane_max(minus_above)
    maxima[args.segments + GREATEST_BELOW] = lane_max(below)
    return total


@kernel
def next_bar(low: float, high: float, reach: float) -> float:
    """Return the middle, but no more than `reach` below `high`, as `low` may be minus infinity."""
    return max(low / 2 + high / 2, high - reach)


@kernel
def find_bar(
    args: ChooseArgs, scores: FloatPtr, maxima: FloatPtr, weights: FloatPtr, low: float, high: float, wanted: float
) -> float:
    """Bisect for the highest score whose `measure` is enough. It starts near the top, where few segments count."""
    reach = 2.0
    while low < high:
        bar = next_bar(low, high, reach)
        if measure(args, scores, maxima, weights, bar if low < bar < high else high) >= wanted:
            low = maxima[args.segments + LEAST_ABOVE]
        else:
            high = maxima[args.segments + GREATEST_BELOW]
            reach *= 2
    return low


@kernel
def drop_ties(
    args: ChooseArgs, scores: FloatPtr, maxima: FloatPtr, weights: FloatPtr, bar: float, wanted: float
) -> None:
    """Of the tokens right at the bar, rule out the first ones while the rest still weigh enough."""
    spare = measure(args, scores, maxima, weights, bar) - wanted
    dropped = 0.0
    for segment in range(args.segments):
        if maxima[segment] < bar:
            continue
        for i in range(segment * SEGMENT, (segment + 1) * SEGMENT):
            if scores[i] == bar:
                dropped += weights[i]
                if dropped > spare:
                    return
                scores[i] = -math.inf


@kernel
def weigh(
    args: ChooseArgs,
    scores: FloatPtr,
    maxima: FloatPtr,
    weights: FloatPtr,
    top: float,
    factor: float,
    bar: float,
    least: float,
) -> float:
    """Return the row's weight, in which the `top` score has 1, and those below `bar` or lighter than `least` none.

    Each segment's weight goes after those of the tokens, which are written only in segments that reach the bar.
    """
    masses = weights + args.segments * SEGMENT
    total = 0.0
    for segment in range(args.segments):
        masses[segment] = 0.0
        if maxima[segment] < bar:
            continue
        sums = splat(0.0)
        for i in range(segment * SEGMENT, (segment + 1) * SEGMENT, LANES):
            score = load(scores + i)
            weight = if_at_least(score, splat(bar), exp((score - top) * factor), splat(0.0))
            weight = if_at_least(weight, splat(least), weight, splat(0.0))
            store(weights + i, weight)
            sums += weight
        masses[segment] = lane_sum(sums)
        total += masses[segment]
    return total


@kernel
def invert(args: ChooseArgs, row: int, weights: FloatPtr) -> int:
    """Find where the row's draw lies in its distribution, in double precision. A token of no weight is never drawn."""
    masses = weights + args.segments * SEGMENT
    total = 0.0
    for segment in range(args.segments):
        total += masses[segment]
    rest = left = ((args.bits[2 * row] << LOW_BITS) + args.bits[2 * row + 1]) / 2.0**DRAW_BITS * total
    first = 0
    for segment in range(args.segments):
        if masses[segment] > 0 and left >= 0:
            first = segment * SEGMENT
            rest = left
            left -= masses[segment]
    token = first
    for i in range(first, first + SEGMENT):
        if weights[i] > 0 and rest >= 0:
            token = i
            rest -= weights[i]
    return token


@kernel
def draw(args: ChooseArgs, row: int, scores: FloatPtr, maxima: FloatPtr, weights: FloatPtr, top: float) -> int:
    warpers = args.warpers + 4 * row
    factor, top_k, top_p, min_p = warpers[0], warpers[1], warpers[2], warpers[3]
    bar = find_bar(args, scores, maxima, nowhere(), -math.inf, top, top_k) if top_k > 0 else -math.inf
    if top_p < 1:
        wanted = top_p * weigh(args, scores, maxima, weights, top, factor, bar, 0.0)
        wanted = max(wanted, 0.5)  # a top token weighs 1, so one of them always stays
        bar = find_bar(args, scores, maxima, weights, bar, top, wanted)
        drop_ties(args, scores, maxima, weights, bar, wanted)
    weigh(args, scores, maxima, weights, top, factor, bar, min_p)
    return invert(args, row, weights)


@kernel
def choose(args: ChooseArgs) -> None:
    """Scratch holds the tokens' scores and weights, the segments' weights and maxima, and a bar's neighbours."""
    scores = own_scratch(args.team)
    weights = scores + args.segments * SEGMENT
    maxima = weights + args.segments * (SEGMENT + 1)
    while take(args.team, args.rows):
        for row in range(first_task(args.team), end_task(args.team)):
            segment = read_row(args, row, scores, maxima)
            top = maxima[segment]
            if not args.bits:
                put(args.tokens + row, find_score(scores, segment, top))
            elif math.isfinite(top * args.warpers[4 * row]):
                put(args.tokens + row, draw(args, row, scores, maxima, weights, top))
            else:
                put(args.tokens + row, -1)
