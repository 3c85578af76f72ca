"""Block tables: prefix hits, growth, copy-on-write, expiry, eviction and swapping, for one sequence at a time."""

import hashlib
from array import array
from collections.abc import Iterable

from hf_paged.core.pool import BlockPool
from hf_paged.core.types import NO_BLOCK, CacheSpec, Move, MoveKind, Prune, Request, Sequence


class BlockTables:
    """Edits the tables of sequences, and lists in `moves` what the storage must do to match."""

    def __init__(self, spec: CacheSpec, pools: list[BlockPool], swap_pools: list[BlockPool]) -> None:
        self.spec = spec
        self.pools = pools
        self.swap_pools = swap_pools
        self.moves: list[Move | Prune] = []
        self.unwritten: set[bytes] = set()  # hashes that were indexed for the step being planned

    @property
    def num_in_use(self) -> int:
        return sum(pool.num_in_use for pool in self.pools)

    def reserve(self, counts: list[int]) -> bool:
        """Say whether this many more blocks of each group can be allocated."""
        if self.spec.max_blocks is not None and self.num_in_use + sum(counts) > self.spec.max_blocks:
            return False
        return all(pool.reserve(count) for pool, count in zip(self.pools, counts, strict=True))

    def place(self, sequence: Sequence, group: int, position: int) -> int:
        """Where in a group's table the token at `position` goes."""
        return position if self.spec.windows[group] else position - sequence.num_evicted

    def fork(self, sequence: Sequence, swapped: bool = False) -> Sequence:
        for pool, table in zip(self.swap_pools if swapped else self.pools, sequence.tables, strict=False):
            for block in _held(table):
                pool.share(block)
        return sequence.copy()

    def release(self, sequence: Sequence, swapped: bool = False) -> None:
        for pool, table in zip(self.swap_pools if swapped else self.pools, sequence.tables, strict=False):
            for block in _held(reversed(table)):  # a tail is of no use without its head, so it is reused first
                pool.release(block)
        forget_blocks(sequence)

    def truncate(self, sequence: Sequence, length: int, swapped: bool = False) -> None:
        """Drop the tokens from `length` on."""
        del sequence.tokens[length:], sequence.hashes[length // self.spec.block_size :]
        if sequence.num_computed <= length:
            return
        sequence.num_computed = length
        sequence.num_hashed = min(sequence.num_hashed, len(sequence.hashes))
        for group, pool in enumerate(self.swap_pools if swapped else self.pools):
            table = sequence.tables[group]
            for block in _held(table[self.spec.blocks_for(length) :]):
                pool.release(block)
            del table[self.spec.blocks_for(length) :]
        if any(NO_BLOCK in t[self.spec.first_visible_block(g, length) :] for g, t in enumerate(sequence.tables)):
            self.release(sequence, swapped)  # a window has moved back over expired blocks

    # The prefix index

    def match_prefix(self, sequence: Sequence) -> None:
        """Start a sequence that holds no blocks on the longest prefix that the index has."""
        size = self.spec.block_size
        limit = len(sequence.tokens) - sequence.num_wanted
        if self.spec.kv_budget:
            # Pruning comes before the step's forward, so it must not meet blocks that the step has yet to write.
            limit = min(limit, max(0, sequence.num_prompt_tokens - 1))
        hashes = self._hashes(sequence, limit // size)
        found = [[pool.block_of.get(digest, NO_BLOCK) for digest in hashes] for pool in self.pools]
        count, last_miss = 0, [-1] * len(found)
        for index in range(len(hashes)):
            last_miss = [index if row[index] == NO_BLOCK else miss for row, miss in zip(found, last_miss, strict=True)]
            if all(miss < self.spec.first_visible_block(g, (index + 1) * size) for g, miss in enumerate(last_miss)):
                count = index + 1
        sequence.num_hashed, sequence.num_computed, sequence.tables = count, count * size, []
        for group, pool in enumerate(self.pools):
            first = self.spec.first_visible_block(group, count * size)
            sequence.tables.append([NO_BLOCK] * first + [pool.share(block) for block in found[group][first:count]])

    def publish(self, sequence: Sequence, end: int) -> None:
        """Index the blocks that are full once `end` tokens are computed.

        This is done as the step is planned: a layer writes all its KV before it attends, so a later row of the same
        step can already read them.
        """
        known = end - (sequence.tokens[end - 1] < 0)  # a negative token stands for one that is still being chosen
        count = known // self.spec.block_size
        if count > sequence.num_hashed and sequence.publishes and not sequence.num_evicted:
            for index, digest in enumerate(self._hashes(sequence, count)[sequence.num_hashed :], sequence.num_hashed):
                for pool, table in zip(self.pools, sequence.tables, strict=True):
                    pool.publish(table[index], digest)
                self.unwritten.add(digest)
            sequence.num_hashed = count

    def _hashes(self, sequence: Sequence, count: int) -> list[bytes]:
        """A SHA-256 chain over the first `count` blocks: nobody can find a collision, by accident or on purpose."""
        if sequence.salt is None:
            return []
        size, hashes = self.spec.block_size, sequence.hashes
        for index in range(len(hashes), count):
            tokens = array("q", sequence.tokens[index * size : (index + 1) * size]).tobytes()
            hashes.append(hashlib.sha256((hashes[-1] if hashes else sequence.salt) + tokens).digest())
        return hashes[:count]

    # Growth and expiry

    def blocks_needed(self, sequence: Sequence, end: int) -> list[int]:
        """How many blocks of each group `extend` allocates."""
        counts = []
        for group, (pool, table) in enumerate(zip(self.pools, sequence.tables, strict=True)):
            first = self.place(sequence, group, sequence.num_computed) // self.spec.block_size
            shared = first < len(table) and pool.references[table[first]] > 1
            counts.append(self.spec.blocks_for(self.place(sequence, group, end)) - len(table) + shared)
        return counts

    def extend(self, sequence: Sequence, end: int) -> bool:
        """Give a sequence blocks of its own for its tokens up to `end`, or change nothing and return False."""
        counts = self.blocks_needed(sequence, end)
        if (any(counts) or self.spec.max_blocks) and not self.reserve(counts):
            return False
        for group, (pool, table) in enumerate(zip(self.pools, sequence.tables, strict=True)):
            first = self.place(sequence, group, sequence.num_computed) // self.spec.block_size
            if first < len(table):
                last, table[first] = table[first], self._writable(pool, table[first])
                if table[first] != last:
                    self.moves.append(Move(MoveKind.COPY, group, last, table[first]))
            missing = self.spec.blocks_for(self.place(sequence, group, end)) - len(table)
            table.extend(pool.allocate() for _ in range(missing))
        return True

    def expire(self, sequence: Sequence) -> None:
        """Release the blocks that have left a sliding window."""
        for group, (pool, table) in enumerate(zip(self.pools, sequence.tables, strict=True)):
            index = self.spec.first_visible_block(group, sequence.num_computed) - 1
            while index >= 0 and table[index] != NO_BLOCK:
                pool.release(table[index])
                table[index] = NO_BLOCK
                index -= 1

    @staticmethod
    def _writable(pool: BlockPool, block: int) -> int:
        if pool.references[block] == 1:
            pool.forget(block)
            return block
        pool.release(block)
        return pool.allocate()

    # Eviction under a KV budget. It happens at fixed positions, so a recomputation replays it.

    def next_eviction(self, sequence: Sequence) -> int:
        """The position that a chunk must not run past."""
        budget = self.spec.kv_budget
        if budget is None:
            return len(sequence.tokens)
        if sequence.num_computed < sequence.num_prompt_tokens > budget:
            return sequence.num_prompt_tokens
        return sequence.num_evicted + (budget // self.spec.block_size + 1) * self.spec.block_size

    def prune_prompt(self, sequence: Sequence) -> bool:
        """Cut a just computed prompt down to the budget. Returns False if that needs blocks which are not there."""
        budget, length = self.spec.kv_budget, sequence.num_prompt_tokens
        if budget is None or length <= budget or sequence.num_computed != length or sequence.num_evicted:
            return True
        group = self.spec.windows.index(None)
        pool, table, count = self.pools[group], sequence.tables[group], self.spec.blocks_for(budget)
        # The tail is overwritten, so that the head stays in the prefix index.
        own = [block for block in table if pool.references[block] == 1][-count:]
        if not self.reserve([count - len(own) if other is pool else 0 for other in self.pools]):
            return False
        targets = [self._writable(pool, block) for block in own] + [pool.allocate() for _ in range(count - len(own))]
        self.moves.append(Prune(group, tuple(table), tuple(targets), length, budget))
        for block in reversed(table):
            if block not in own:
                pool.release(block)
        sequence.tables[group], sequence.num_evicted = targets, length - budget
        return True

    def evict_block(self, sequence: Sequence, index: int) -> None:
        group = self.spec.windows.index(None)
        self.pools[group].release(sequence.tables[group].pop(index))
        del sequence.block_scores[index]
        sequence.num_evicted += self.spec.block_size

    # Swapping

    def swap(self, request: Request) -> bool:
        """Move a request into the swap space or back, or change nothing and return False. What was shared stays so."""
        sources, targets = (self.swap_pools, self.pools) if request.swapped else (self.pools, self.swap_pools)
        held = [
            dict.fromkeys(
                block for sequence in request.sequences if sequence.tables for block in _held(sequence.tables[g])
            )
            for g in range(len(sources))
        ]
        # A block that is already there is pinned first, so that making room for the others cannot reuse it. One that
        # this step has yet to write does not count: it might be copied or pruned, and moves come before the forward.
        found: list[dict[int, int]] = []
        for source, target, blocks in zip(sources, targets, held, strict=True):
            hashes = ((block, source.hash_of.get(block, b"")) for block in blocks)
            there = ((block, target.block_of.get(digest)) for block, digest in hashes if digest not in self.unwritten)
            found.append({block: target.share(twin) for block, twin in there if twin is not None})
        counts = [len(blocks) - len(twins) for blocks, twins in zip(held, found, strict=True)]
        fits = self.reserve(counts) if request.swapped else self._reserve_swap(counts)
        for group, (source, target, twins) in enumerate(zip(sources, targets, found, strict=True)):
            if fits:
                for block in [block for block in held[group] if block not in twins]:
                    twins[block] = target.allocate()
                    kind = MoveKind.SWAP_IN if request.swapped else MoveKind.SWAP_OUT
                    self.moves.append(Move(kind, group, block, twins[block]))
                    if block in source.hash_of:
                        target.publish(twins[block], source.hash_of[block])
                for table in (sequence.tables[group] for sequence in request.sequences if sequence.tables):
                    for block in _held(reversed(table)):
                        source.release(block)
                    table[:] = [block if block == NO_BLOCK else target.share(twins[block]) for block in table]
            for twin in twins.values():
                target.release(twin)
        request.swapped ^= fits
        return fits

    def _reserve_swap(self, counts: list[int]) -> bool:
        """The swap space never holds more than the pool does."""
        if (
            self.spec.max_blocks
            and sum(pool.num_in_use for pool in self.swap_pools) + sum(counts) > self.spec.max_blocks
        ):
            return False
        return all(
            swap.num_in_use + count <= pool.size and swap.reserve(count)
            for swap, pool, count in zip(self.swap_pools, self.pools, counts, strict=True)
        )


def forget_blocks(sequence: Sequence) -> None:
    """Make a sequence start over, without telling the pools."""
    sequence.tables, sequence.block_scores = [], []
    sequence.num_computed = sequence.num_hashed = sequence.num_evicted = 0


def _held(table: Iterable[int]) -> Iterable[int]:
    return (block for block in table if block != NO_BLOCK)
