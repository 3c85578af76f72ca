"""vAttention's bookkeeping: a sequence's blocks have consecutive ids, so its KV is contiguous in address space.

Ids are plentiful, since an id is only an address. What is scarce is the number of them that have memory mapped.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from hf_paged.core.blocks import BlockPool, CacheSpec, Grow, ceil_div
from hf_paged.core.tables import BlockTables
from hf_paged.core.types import NO_BLOCK, Move, MoveKind, Sequence, SequenceGroup


class RangePool(BlockPool):
    """A block is held, idle (mapped, but unused), or unmapped. Each sequence starts in an empty range of ids."""

    def __init__(self, grow: Grow, num_ranges: int, range_blocks: int, ahead: int, max_idle: int) -> None:
        super().__init__(grow)
        self.num_ranges = num_ranges
        self.range_blocks = range_blocks
        self.ahead = ahead  # blocks that are mapped before a sequence reaches them
        self.max_idle = max_idle
        self.held: Counter[int] = Counter()  # the references to each block
        self.idle: OrderedDict[int, None] = OrderedDict()  # oldest first
        self.room = 0  # how many blocks may be mapped
        self._held_in_range: Counter[int] = Counter()

    @property
    def size(self) -> int:
        return self.room

    @property
    def num_in_use(self) -> int:
        return len(self.held)

    def reserve(self, count: int) -> bool:
        if len(self.held) + count > self.room:
            self.room = self.grow(len(self.held) + count)
        return len(self.held) + count <= self.room

    def share(self, block: int) -> int:
        self.held[block] += 1
        return block

    def release(self, block: int) -> None:
        if not self.held[block]:
            raise AssertionError(f"block {block} was released twice")
        self.held[block] -= 1
        if not self.held[block]:
            del self.held[block]
            self._held_in_range[block // self.range_blocks] -= 1
            self.idle[block] = None

    def is_free(self, block: int) -> bool:
        return block < self.num_ranges * self.range_blocks and block not in self.held

    def find_starts(self, lengths: Iterable[int]) -> list[int] | None:
        """Where runs of these many blocks can start. Low ranges come first, as they are likely to be mapped still."""
        starts, index = [], 0
        for length in lengths:
            width = max(1, ceil_div(length, self.range_blocks))
            while any(self._held_in_range[other] for other in range(index, index + width)):
                index += 1
            starts.append(index * self.range_blocks)
            index += width
        return starts if index <= self.num_ranges else None

    def take(self, blocks: range) -> tuple[list[int], list[int]]:
        """Hold free blocks, for which room is reserved. Returns the blocks to unmap, and then those to map."""
        missing = [block for block in blocks if block not in self.idle]
        for block in blocks:
            self.idle.pop(block, None)
            self.held[block] = 1
            self._held_in_range[block // self.range_blocks] += 1
        if not missing:
            return [], []
        ahead = [b for b in range(blocks.stop, blocks.stop + self.ahead) if self.is_free(b) and b not in self.idle]
        self.reserve(min(len(self.idle), self.max_idle) + len(ahead))  # welcome, but not needed
        spare = self.room - len(self.held)
        unmapped = self.reclaim(min(spare, self.max_idle))
        del ahead[spare - len(self.idle) :]
        self.idle.update(dict.fromkeys(ahead))
        return unmapped, missing + ahead

    def reclaim(self, keep: int) -> list[int]:
        """Give up all but the newest `keep` idle blocks. Returns those to unmap."""
        return [self.idle.popitem(last=False)[0] for _ in range(len(self.idle) - keep)]


class RangeTables(BlockTables):
    """Forks share their blocks. One that cannot write on where it is copies all it holds to a range of its own."""

    def __init__(self, spec: CacheSpec, pools: list[RangePool], swap_pools: list[BlockPool]) -> None:
        super().__init__(spec, list(pools), swap_pools)
        self.ranges = pools

    def blocks_needed(self, sequence: Sequence, end: int) -> list[int]:
        total = self.spec.blocks_for(end)
        return [
            total - (len(table) if self._stays(sequence, layer_group, end) else table.count(NO_BLOCK))
            for layer_group, table in enumerate(sequence.tables)
        ]

    def extend(self, sequence: Sequence, end: int) -> bool:
        counts = self.blocks_needed(sequence, end)
        stays = [self._stays(sequence, layer_group, end) for layer_group in range(len(counts))]
        starts = [
            [table[-1] + 1] if stay else pool.find_starts([count])
            for pool, table, count, stay in zip(self.ranges, sequence.tables, counts, stays, strict=True)
        ]
        if None in starts or not self.reserve(counts):
            return False
        for layer_group, (table, start, count) in enumerate(zip(sequence.tables, starts, counts, strict=True)):
            assert start is not None
            if stays[layer_group]:
                table += self._take(layer_group, start[0], count)
            else:
                self._move(layer_group, table, self._take(layer_group, start[0], count), MoveKind.COPY)
        return True

    def swap(self, group: SequenceGroup) -> bool:
        """On the way back, every sequence gets a range of its own."""
        if not group.swapped:
            return super().swap(group)
        groups = list(zip(*(sequence.tables for sequence in group.sequences if sequence.tables), strict=True))
        counts = [[len(table) - table.count(NO_BLOCK) for table in tables] for tables in groups]
        starts = [pool.find_starts(lengths) for pool, lengths in zip(self.ranges, counts, strict=True)]
        if None in starts or not self.reserve([sum(lengths) for lengths in counts]):
            return False
        for layer_group, tables in enumerate(groups):
            for table, start, count in zip(tables, starts[layer_group] or (), counts[layer_group], strict=True):
                self._move(layer_group, table, self._take(layer_group, start, count), MoveKind.SWAP_IN)
        group.swapped = False
        return True

    def _hashes(self, sequence: Sequence, count: int) -> list[bytes]:
        return []  # there is no prefix index: a block has one address, so it cannot start two different sequences

    def _stays(self, sequence: Sequence, layer_group: int, end: int) -> bool:
        """Whether the tokens up to `end` can be written right after those that the sequence has."""
        pool, table = self.ranges[layer_group], sequence.tables[layer_group]
        if not table or table[-1] == NO_BLOCK:
            return False
        if sequence.num_computed % self.spec.block_size and pool.held[table[-1]] > 1:
            return False
        return all(pool.is_free(table[-1] + 1 + index) for index in range(self.spec.blocks_for(end) - len(table)))

    def _take(self, layer_group: int, start: int, count: int) -> range:
        # These are moves, and not done at once, because an earlier move may still have to read an idle block.
        blocks = range(start, start + count)
        for kind, changed in zip((MoveKind.UNMAP, MoveKind.MAP), self.ranges[layer_group].take(blocks), strict=True):
            self.moves += [Move(kind, layer_group, block, block) for block in changed]
        return blocks

    def _move(self, layer_group: int, table: list[int], targets: range, kind: MoveKind) -> None:
        """Put the blocks of a table at the head of `targets`."""
        pool = (self.swap_pools if kind is MoveKind.SWAP_IN else self.pools)[layer_group]
        first = table.count(NO_BLOCK)
        for source, target in zip(table[first:], targets, strict=False):
            self.moves.append(Move(kind, layer_group, source, target))
            pool.release(source)
        table[first:] = targets
