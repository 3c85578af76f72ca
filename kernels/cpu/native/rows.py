"""Pads and copies rows of any length, and packs them into the words that `tiles` multiplies."""

from hf_paged.kernels.cpu.native.args import MAX_LANES
from hf_paged.kernels.cpu.toolchain.language import Vector, kernel
from hf_paged.kernels.cpu.toolchain.pointers import FloatPtr, ModelDtypePtr, WeightPtr
from hf_paged.kernels.cpu.toolchain.settings import FORMAT, LANES, PAIRS, PER_WORD
from hf_paged.kernels.cpu.toolchain.vectors import (
    in_code_order,
    load_some,
    narrow_pairs,
    pair,
    splat,
    store,
    store_some,
)

WORD_VECTOR = PER_WORD * LANES  # the numbers in a vector of words
IS_REORDERED = FORMAT == "codes"


@kernel
def padded(size: int) -> int:
    return (size + MAX_LANES - 1) & -MAX_LANES


@kernel
def words_in(size: int) -> int:
    return (size + PER_WORD - 1) // PER_WORD


@kernel
def copy_scaled(target: FloatPtr | ModelDtypePtr | WeightPtr, source: FloatPtr, size: int, factor: float) -> None:
    """Compute `target = source * factor`."""
    for i in range(0, size, LANES):
        store_some(target + i, load_some(source + i, size - i) * factor, size - i)


@kernel
def _load_in_order(source: FloatPtr | WeightPtr, count: int) -> Vector:
    """In the order in which the weight's numbers reach the lanes."""
    numbers = load_some(source, count)
    return in_code_order(numbers) if IS_REORDERED else numbers


@kernel
def pack_row(target: FloatPtr, source: FloatPtr | WeightPtr, size: int) -> None:
    """Write whole vectors of words, padded with zeros. A pair is two neighbours. `target` may be `source`."""
    for i in range(0, size, WORD_VECTOR):
        words = _load_in_order(source + i, size - i)
        if PAIRS:
            words = narrow_pairs(words, _load_in_order(source + (i + LANES), size - i - LANES))
        store(target + i // PER_WORD, words)


@kernel
def pack_across(
    target: FloatPtr, first: WeightPtr, second: WeightPtr, size: int, has_first: bool, has_second: bool
) -> None:
    """Write a word for each column: that of the first row, or a pair of both. A row that is absent counts as zeros."""
    for i in range(0, size, LANES):
        words = load_some(first + i, size - i) if has_first else splat(0.0)
        if PAIRS:
            words = pair(words, load_some(second + i, size - i) if has_second else splat(0.0))
        store_some(target + i, words, size - i)
