"""How attention is cut into programs. Only the host's memory is read, so planning never waits for the device.

Hopper's tiles were chosen by timing on an H100. The others are chosen to fit in registers and shared memory.
"""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Literal, NamedTuple

from hf_paged.kernels.interface import Batch, LayerSpec
from hf_paged.kernels.triton.runtime import Gpu, ceil_div, padded

MIN_DOT_SIDE = 16  # `tl.dot` takes nothing smaller
MAX_HEAD_SIZE = 512
MIN_SPLIT_KEYS = 128  # a shorter split is not worth storing and merging
MAX_SPLITS = 32
MIN_SHARED_PREFIX = 256  # a shorter one is not worth another launch
SCRATCH_BYTES = 1024  # of shared memory, for block numbers and reductions
ASYNCHRONOUS_PRODUCTS = (9, 10, 11)  # major compute capabilities whose tensor cores read shared memory themselves


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int  # of the software pipeline, shared between loading block numbers and loading keys
    resident: int  # programs wanted on each multiprocessor, so that one computes while the others wait for memory


class Tiles(NamedTuple):
    small: Tile  # for a few rows of each sequence
    large: Tile  # for prompts, and for the shared prefix


class Pass(NamedTuple):
    """One launch of the attention kernel."""

    mode: Literal["decode", "ragged", "prefix"]
    tile: Tile
    num_tiles: int
    splits: int
    prefix_len: int = 0
    short_len: int = 0  # above 0, "decode" takes the sequences with at most this many queries, and "ragged" the others


def plan_passes(
    spec: LayerSpec, batch: Batch, num_tokens: int, window: int | None, tiles: Tiles, gpu: Gpu
) -> list[list[Pass]]:
    """The passes of one step. Those in one list cover different keys for the same queries, and are merged."""
    group = spec.num_heads // spec.num_kv_heads
    num_seqs = len(batch.context_lens)
    longest = min(batch.max_context_len, window or batch.max_context_len)
    small, large = tiles
    short_len = small.rows // group

    def splits(tile: Tile, num_tiles: int, num_keys: int) -> int:
        wanted = tile.resident * gpu.multiprocessors // (num_tiles * spec.num_kv_heads)
        return max(1, min(wanted, num_keys // MIN_SPLIT_KEYS, MAX_SPLITS))

    if batch.max_query_len > short_len:
        num_tiles = num_tokens * group // large.rows + num_seqs
        ragged = Pass("ragged", large, num_tiles, splits(large, num_tiles, longest))
        # A grid that has to be split leaves the GPU idle, and then a tile's unused rows cost less than another launch.
        if ragged.splits > 1 or small.rows >= large.rows or short_len == 0:
            return [[ragged]]
        num_short = _count_short(batch, num_tokens, short_len)
        if num_short == 0:
            return [[ragged]]
        # The long sequences have room in the partial results too, so a few short ones among many are split less.
        decode_splits = splits(small, max(num_short, num_seqs // 8), longest)
        decode = Pass("decode", small, num_seqs, decode_splits, short_len=short_len)
        return [[ragged._replace(short_len=short_len)], [decode]]

    # With a window, rows see different parts of the prefix, and some of its blocks may be gone.
    shared = batch.shared_prefix_len >= MIN_SHARED_PREFIX and num_seqs > 1 and not window
    prefix_len = batch.shared_prefix_len if shared else 0
    passes = [Pass("decode", small, num_seqs, splits(small, num_seqs, longest - prefix_len), prefix_len)]
    if shared:
        num_tiles = ceil_div(num_tokens * group, large.rows)
        passes.append(Pass("prefix", large, num_tiles, splits(large, num_tiles, prefix_len), prefix_len))
    return [passes]


def _count_short(batch: Batch, num_tokens: int, short_len: int) -> int:
    """How many sequences of a mixed step have at most `short_len` queries, or may have. Only speed depends on it."""
    if batch.host is None:
        others = len(batch.context_lens) - 1
        fewest_queries = num_tokens - others * batch.max_query_len
        return others if fewest_queries <= short_len else 0
    key = "short sequences", short_len
    if key not in batch.plans:
        batch.plans[key] = sum(end - start <= short_len for start, end in pairwise(batch.host.query_starts.tolist()))
    return batch.plans[key]


@cache
def choose_tiles(spec: LayerSpec, gpu: Gpu) -> Tiles | None:
    """The preferred tiles, made smaller until they fit in shared memory. None if they never do."""

    def fit(preferred: Tile) -> Tile | None:
        fitting = (tile for tile in _shrinking(preferred) if shared_bytes(tile, spec, gpu) <= gpu.shared_memory)
        return next(fitting, None)

    small, large = (fit(tile) for tile in _preferred_tiles(spec, gpu))
    return Tiles(small, large) if small and large else None


def shared_bytes(tile: Tile, spec: LayerSpec, gpu: Gpu) -> int:
    """A bound on the shared memory that Triton gives one program, which the tests hold against its compiler."""
    key_width, value_width = padded(spec.key_dim, MIN_DOT_SIDE), padded(spec.value_dim, MIN_DOT_SIDE)
    buffers = max(1, (tile.stages - 1) // 2)  # every other stage loads block numbers
    if gpu.capability[0] in ASYNCHRONOUS_PRODUCTS and tile.rows >= 64:
        buffers += 1  # one is still being multiplied
    buffers += spec.is_latent and spec.is_int8  # the widened values are laid out for each of their two products
    queries, weights = tile.rows * (key_width + spec.is_latent * value_width), tile.rows * tile.keys
    keys_and_values = buffers * tile.keys * (key_width + value_width)
    in_the_loop = (queries + keys_and_values + weights) * (spec.dtype.itemsize if gpu.has_tensor_cores else 4)
    result = tile.rows * value_width * 4  # in float32, after the loop
    return max(in_the_loop, result) + SCRATCH_BYTES


def _shrinking(tile: Tile) -> Iterator[Tile]:
    """The tile, and then ever smaller ones."""
    yield tile
    while tile.keys > MIN_DOT_SIDE:
        yield (tile := tile._replace(keys=tile.keys // 2))
    while tile.rows > MIN_DOT_SIDE:
        yield (tile := tile._replace(rows=tile.rows // 2))
    while tile.stages > 3:
        yield (tile := tile._replace(stages=tile.stages - 2))


def _preferred_tiles(spec: LayerSpec, gpu: Gpu) -> Tiles:
    """The largest tiles that stay in registers."""
    width = padded(max(spec.key_dim, spec.value_dim))
    # Products with no tensor cores need far more registers. Exact float32 never uses them.
    if spec.dtype.itemsize == 4 or not gpu.has_tensor_cores:
        tile = Tile(rows=16, keys=64 if width <= 64 else 16, warps=8, stages=3, resident=2)
        return Tiles(tile, tile)
    group = spec.num_heads // spec.num_kv_heads
    small = Tile(rows=16 if group <= 16 else 32, keys=64, warps=4, stages=3, resident=4)
    if gpu.capability[0] == 9 and not spec.is_int8 and (width <= 256 or spec.is_latent):
        return _hoppers_tiles(small, width)
    if width > 128:
        small = small._replace(keys=32, warps=8, resident=2)
    if width <= 64:
        return Tiles(small, Tile(rows=64, keys=64, warps=4, stages=3, resident=2))
    if width > 256 and spec.is_int8:
        return Tiles(small._replace(keys=16), Tile(rows=16, keys=16, warps=8, stages=3, resident=1))
    if width > 256:
        return Tiles(small, Tile(rows=32, keys=32, warps=8, stages=3, resident=1))
    rows, keys = (128, 64) if width <= 128 else (64, 32)
    if gpu.capability[0] == 9:  # Hopper multiplies straight from shared memory, which leaves registers for more keys
        return Tiles(small, Tile(rows, keys, warps=8, stages=3, resident=1))
    return Tiles(small, Tile(rows, keys // 2, warps=8, stages=5, resident=1))


def _hoppers_tiles(small: Tile, width: int) -> Tiles:
    if width <= 64:
        return Tiles(small, Tile(rows=128, keys=64, warps=4, stages=5, resident=2))
    if width <= 128:
        return Tiles(small, Tile(rows=128, keys=64, warps=8, stages=5, resident=1))
    if width <= 256:
        return Tiles(small._replace(warps=8, resident=2), Tile(rows=128, keys=32, warps=8, stages=5, resident=1))
    return Tiles(small._replace(keys=32, resident=2), Tile(rows=32, keys=64, warps=8, stages=3, resident=1))
