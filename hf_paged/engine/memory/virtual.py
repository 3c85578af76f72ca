"""The memory of `backend="virtual"`: far more addresses than memory, of which only the blocks in use are mapped."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby

import torch

from hf_paged.core.blocks import BlockPool, CacheSpec, ceil_div
from hf_paged.core.ranges import RangePool, RangeTables
from hf_paged.core.scheduler import Scheduler
from hf_paged.core.types import Edit, Move, MoveKind
from hf_paged.engine.memory.arena import Arena
from hf_paged.engine.memory.kv_cache import KVCache
from hf_paged.engine.memory.layer_group import ALIGNMENT, GroupMemory, Part
from hf_paged.engine.memory.pages import reserve
from hf_paged.errors import UnsupportedError
from hf_paged.kernels.interface import LayerKV

RANGE_TOKENS = 1 << 14  # sequences start this far apart. One that grows into its neighbour is copied elsewhere
MAX_RANGES = 4096
MAX_ADDRESS_SPACE = 1 << 40  # bytes, for one layer group
AHEAD_TOKENS = 64
MAX_IDLE_BYTES = 256 << 20  # that finished sequences leave mapped for the next ones


class SparseArena:
    """All its rows have addresses, and the mapped ones have memory. A page lasts while any of its rows is mapped."""

    def __init__(self, count: int, row_bytes: int, device: torch.device) -> None:
        try:
            self._pages = reserve(count * row_bytes, device)
        except OSError as error:
            message = f"backend='virtual' cannot reserve address space on {device}: {error}. Use backend='auto'"
            raise UnsupportedError(message) from error
        self.rows = self._pages.bytes[: count * row_bytes].view(count, row_bytes)
        self._mapped: set[int] = set()

    def resize(self, count: int) -> None:
        """The addresses stay. Room for no rows at all is how a pool is emptied."""
        if not count:
            self.unmap(list(self._mapped))

    def map(self, rows: list[int]) -> None:
        self._mapped.update(rows)
        for start, end in self._page_spans(rows):
            self._pages.commit(start, end)

    def unmap(self, rows: list[int]) -> None:
        self._mapped.difference_update(rows)
        page = self._pages.page_size
        for start, end in self._page_spans(rows):
            self._pages.decommit(start + page * self._is_needed(start), end - page * self._is_needed(end - page))

    def _page_spans(self, rows: list[int]) -> Iterator[tuple[int, int]]:
        """The whole pages under each run of consecutive rows."""
        page, width = self._pages.page_size, self.rows.shape[1]
        for _, pairs in groupby(enumerate(sorted(rows)), key=lambda pair: pair[1] - pair[0]):
            run = [row for _, row in pairs]
            yield run[0] * width // page * page, ceil_div((run[-1] + 1) * width, page) * page

    def _is_needed(self, page_start: int) -> bool:
        width = self.rows.shape[1]
        last = (page_start + self._pages.page_size - 1) // width
        return not self._mapped.isdisjoint(range(page_start // width, last + 1))


class VirtualGroupMemory(GroupMemory):
    """All layers of a token lie together, so that a sequence has one partly used page, and not one for each layer.

    Its `size` is the number of blocks that may be mapped.
    """

    def _lay_out(self, block_size: int) -> tuple[list[int], list[torch.device]]:
        devices = list(dict.fromkeys(layer.spec.device for layer in self.layers))
        token_bytes = [0] * len(devices)
        for layer in self.layers:
            spec, arena = layer.spec, devices.index(layer.spec.device)
            for shape, _ in layer.layout(block_size):
                self._parts.append(Part(arena, token_bytes[arena], shape, spec.dtype))
                token_bytes[arena] += ceil_div(math.prod(shape[1:]) * spec.dtype.itemsize, ALIGNMENT) * ALIGNMENT
        self.range_blocks = max(1, RANGE_TOKENS // block_size)
        self.num_ranges = min(MAX_RANGES, MAX_ADDRESS_SPACE // (RANGE_TOKENS * sum(token_bytes)))
        return [size * block_size for size in token_bytes], devices

    def _new_arena(self, width: int, device: torch.device, on_host: bool, huge_pages: bool) -> Arena:
        if on_host:
            return super()._new_arena(width, device, on_host, huge_pages)
        return SparseArena(self.num_ranges * self.range_blocks, width, device)

    def set_mapped(self, blocks: list[int], mapped: bool) -> None:
        for arena in self.arenas:
            assert isinstance(arena, SparseArena)
            (arena.map if mapped else arena.unmap)(blocks)

    def _views(self) -> list[LayerKV]:
        views = []
        for arena, offset, (block_size, *shape), dtype in self._parts:
            tokens = self.arenas[arena].rows.unflatten(1, (block_size, -1))
            views.append(
                tokens[:, :, offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).unflatten(2, shape)
            )
        return [LayerKV(*pair) for pair in zip(views[::2], views[1::2], strict=True)]


class VirtualKVCache(KVCache):
    group_type = VirtualGroupMemory

    def _new_tables(self, spec: CacheSpec, max_cached: int) -> RangeTables:
        self._pools = []
        for memory in self.groups:
            assert isinstance(memory, VirtualGroupMemory)
            ahead, max_idle = spec.blocks_for(AHEAD_TOKENS), MAX_IDLE_BYTES // self.block_bytes
            pool = RangePool(memory.grow, memory.num_ranges, memory.range_blocks, ahead, max_idle)
            self._pools.append((pool, memory))
        return RangeTables(spec, [pool for pool, _ in self._pools], [BlockPool(swap.grow) for swap in self.swaps])

    def apply(self, moves: Iterable[Edit]) -> None:
        for (kind, group), run in groupby(moves, key=_mapping_change):
            if kind is None:
                super().apply(run)
            else:
                blocks = [move.target for move in run if isinstance(move, Move)]
                self._pools[group][1].set_mapped(blocks, kind is MoveKind.MAP)

    def shrink(self, scheduler: Scheduler, keep_prefixes: bool) -> None:
        """What is kept here is not prefixes, but mapped pages for the next call."""
        for pool, memory in self._pools:
            memory.set_mapped(pool.reclaim(pool.max_idle if keep_prefixes else 0), False)
            pool.room = len(pool.held) + len(pool.idle)
            memory.resize(pool.room)
        super().shrink(scheduler, keep_prefixes)  # the swap space


def _mapping_change(move: Edit) -> tuple[MoveKind | None, int]:
    if isinstance(move, Move) and move.kind in (MoveKind.MAP, MoveKind.UNMAP):
        return move.kind, move.layer_group
    return None, 0
