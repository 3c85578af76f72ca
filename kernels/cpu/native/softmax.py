"""Turns scores into weights, a chunk of keys at a time.

A *state* is a query row's weighted sum of some values, its total weight (spread over a vector) and its maximum score.
"""

from hf_paged.kernels.cpu.native.args import MAX_LANES, AttendArgs
from hf_paged.kernels.cpu.toolchain.language import kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr
from hf_paged.kernels.cpu.toolchain.settings import LANES
from hf_paged.kernels.cpu.toolchain.vectors import (
    exp,
    if_at_least,
    lane_max,
    load,
    mask_outside,
    maximum,
    multiply_add,
    splat,
    store,
)

HASH_MULTIPLIER = 0x2545F4914F6CDD1D
LOWEST = -3e38  # finite, so that a row that has seen no key yet does not compute inf - inf


@kernel
def clear_state(state: FloatPtr, width: int) -> None:
    for i in range(0, width + MAX_LANES, LANES):
        store(state + i, splat(0.0))
    store(state + (width + MAX_LANES), splat(LOWEST))


@kernel
def fold(state: FloatPtr, other: FloatPtr, width: int) -> None:
    """Add another state to this one. If either has no keys, the result has the very bits of the one that has."""
    own_max = load(state + (width + MAX_LANES))
    other_max = load(other + (width + MAX_LANES))
    smaller = exp(if_at_least(own_max, other_max, other_max - own_max, own_max - other_max))
    own_factor = if_at_least(own_max, other_max, splat(1.0), smaller)
    other_factor = if_at_least(own_max, other_max, smaller, splat(1.0))
    for i in range(0, width + LANES, LANES):
        store(state + i, multiply_add(load(state + i), own_factor, load(other + i) * other_factor))
    store(state + (width + MAX_LANES), maximum(own_max, other_max))


@kernel
def find_maximum(args: AttendArgs, scores: FloatPtr, start: int, end: int, first: int, stop: int) -> float:
    """Scale and cap one row's `scores[start:end]`, mask those outside `first:stop`, and return the largest."""
    scale = args.scale
    softcap = args.softcap
    largest = splat(LOWEST)
    for i in range(start, end, LANES):
        score = load(scores + i) * scale
        if softcap:
            growth = exp(score * (2.0 / softcap))
            score = (growth - 1.0) / (growth + 1.0) * softcap
        if i < first or i + LANES > stop:
            score = mask_outside(score, first - i, stop - i)
        store(scores + i, score)
        largest = maximum(score, largest)
    return lane_max(largest)


@kernel
def weigh(scores: FloatPtr, start: int, end: int, state: FloatPtr, width: int) -> None:
    """Turn one row's `scores[start:end]` into weights, by the maximum of its state, which gets their total."""
    largest = load(state + (width + MAX_LANES))
    total = splat(0.0)
    for i in range(start, end, LANES):
        weight = exp(load(scores + i) - largest)
        store(scores + i, weight)
        total += weight
    store(state + width, total)


@kernel
def drop_out(weights: FloatPtr, start: int, end: int, probability: float, seed: int) -> None:
    """Clear some weights and scale up the others. A draw is a hash of the seed and the key's place."""
    for place in range(start, end):
        bits = seed + place
        for _ in range(3):
            bits = (bits ^ (bits >> 32) & 0xFFFFFFFF) * HASH_MULTIPLIER
        is_kept = (bits >> 40) & 0xFFFFFF >= probability * 2**24
        weights[place] = weights[place] / (1.0 - probability) if is_kept else 0.0
