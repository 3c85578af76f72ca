"""The block tables that map sequences to blocks, and every edit of them."""

import hashlib
import operator
import sys
from array import array
from collections.abc import Iterable
from dataclasses import replace

from hf_paged.core.blocks import BlockPool, CacheSpec
from hf_paged.core.types import NO_BLOCK, Chunk, Edit, Move, MoveKind, Sequence, SequenceGroup


class BlockTables:
    """Edits the block tables of sequences, and lists in `moves` what the KV cache must do to match."""

    def __init__(self, spec: CacheSpec, pools: list[BlockPool], swap_pools: list[BlockPool]) -> None:
        self.spec = spec
        self.pools = pools
        self.swap_pools = swap_pools
        self.kv_pools = pools[:-1] if spec.recurrent else pools  # those with a block for each run of tokens
        self.moves: list[Edit] = []
        self.unwritten: set[bytes] = set()  # hashes that were indexed for the step being planned

    @property
    def num_in_use(self) -> int:
        return sum(pool.num_in_use for pool in self.pools)

    def reserve(self, counts: list[int]) -> bool:
        """Say whether this many more blocks of each layer group can be allocated."""
        if self.spec.max_blocks is not None and self.num_in_use + sum(counts) > self.spec.max_blocks:
            return False
        return all(pool.reserve(count) for pool, count in zip(self.pools, counts, strict=True))

    def could_hold(self, num_tokens: int) -> bool:
        """Say whether the pools have already grown large enough for one sequence of this length."""
        counts = self.spec.min_blocks(num_tokens)
        is_allowed = sum(counts) <= (self.spec.max_blocks or sys.maxsize)
        return is_allowed and all(count <= pool.size for count, pool in zip(counts, self.pools, strict=True))

    def place(self, sequence: Sequence, layer_group: int, position: int) -> int:
        """Where in a layer group's table the token at `position` goes."""
        return position

    def fork(self, sequence: Sequence, swapped: bool = False) -> Sequence:
        """Copy a sequence. The two share their blocks until one of them writes."""
        for pool, table in zip(self.swap_pools if swapped else self.pools, sequence.tables, strict=False):
            for block in _held(table):
                pool.share(block)
        return replace(
            sequence,
            tokens=sequence.tokens[:],
            hashes=sequence.hashes[:],
            tables=[table[:] for table in sequence.tables],
            block_scores=sequence.block_scores[:],
        )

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
        self.shorten(sequence, swapped)
        if any(NO_BLOCK in t[self.spec.first_visible_block(g, length) :] for g, t in enumerate(sequence.tables)):
            self.release(sequence, swapped)  # a window has moved back over expired blocks

    def shorten(self, sequence: Sequence, swapped: bool = False) -> None:
        """Release the blocks past the computed tokens."""
        count = self.spec.blocks_for(sequence.num_computed)
        for pool, table in zip(self.swap_pools if swapped else self.pools, sequence.tables, strict=True):
            for block in _held(table[count:]):
                pool.release(block)
            del table[count:]

    def roll_back(self, chunks: tuple[Chunk, ...]) -> None:
        """Undo the planning of chunks that were not computed. What earlier steps have computed stays."""
        unwritten: list[set[int]] = [set() for _ in self.pools]
        for chunk in chunks:  # in order, since a chunk shares only with those before it
            sequence, shares_unwritten = chunk.sequence, False
            for layer_group, (pool, table) in enumerate(zip(self.kv_pools, sequence.tables, strict=False)):
                place = self.place(sequence, layer_group, chunk.start)
                first, end = place // self.spec.block_size, self.spec.blocks_for(place)
                shares_unwritten |= not unwritten[layer_group].isdisjoint(table[:first])
                unwritten[layer_group].update(table[first:])
                for block in table[first:]:
                    pool.forget(block)
                while len(table) > end:
                    pool.release(table.pop())
            sequence.num_hashed = min(sequence.num_hashed, chunk.start // self.spec.block_size)
            if shares_unwritten or not chunk.start:
                self.release(sequence)

    # The prefix index

    def expect(self, sequence: Sequence) -> None:
        """Learn of a sequence that is queued."""

    def is_worth_waiting(self, sequence: Sequence, running: list[SequenceGroup]) -> bool:
        """Say whether a later step will find a longer prefix than this one, which can read what it writes itself."""
        return False

    def match_prefix(self, sequence: Sequence) -> None:
        """Start a sequence that holds no blocks on the longest prefix that the index has."""
        size = self.spec.block_size
        hashes = self._hashes(sequence, self._max_hit(sequence) // size)
        found = [[pool.block_of.get(digest, NO_BLOCK) for digest in hashes] for pool in self.kv_pools]
        count, last_miss = 0, [-1] * len(found)
        for index in range(len(hashes)):
            last_miss = [index if row[index] == NO_BLOCK else miss for row, miss in zip(found, last_miss, strict=True)]
            firsts = (self.spec.first_visible_block(g, (index + 1) * size) for g in range(len(found)))
            if all(map(operator.lt, last_miss, firsts)) and self._can_start_after(hashes[index]):
                count = index + 1
        sequence.num_hashed, sequence.num_computed, sequence.tables = count, count * size, []
        for layer_group, pool in enumerate(self.kv_pools):
            first = self.spec.first_visible_block(layer_group, count * size)
            sequence.tables.append(
                [NO_BLOCK] * first + [pool.share(block) for block in found[layer_group][first:count]]
            )

    def count_indexed(self, sequence: Sequence) -> int:
        """About how many of a sequence's tokens `match_prefix` would find."""
        hashes = self._hashes(sequence, self._max_hit(sequence) // self.spec.block_size)
        return self.spec.block_size * sum(digest in self.pools[0].block_of for digest in hashes)

    def _can_start_after(self, digest: bytes) -> bool:
        return True

    def _max_hit(self, sequence: Sequence) -> int:
        """A token whose logits are wanted must be computed."""
        return len(sequence.tokens) - sequence.num_wanted

    def publish(self, sequence: Sequence, end: int) -> None:
        """Index the blocks that are full once `end` tokens are computed.

        This is done as the step is planned: a layer writes all its KV before it attends, so a later row of the same
        step can already read them.
        """
        known = end - (sequence.tokens[end - 1] < 0)  # a negative token is a placeholder for one being sampled
        count = known // self.spec.block_size
        if count > sequence.num_hashed and sequence.publishes and not sequence.num_evicted:
            for index, digest in enumerate(self._hashes(sequence, count)[sequence.num_hashed :], sequence.num_hashed):
                for pool, table in zip(self.kv_pools, sequence.tables, strict=False):
                    pool.publish(table[index], digest)
                self.unwritten.add(digest)
            sequence.num_hashed = count

    def _hashes(self, sequence: Sequence, count: int) -> list[bytes]:
        """A SHA-256 chain over the first `count` blocks: nobody can find a collision, by accident or on purpose."""
        if sequence.salt is None:
            return []
        size, hashes = self.spec.block_size, sequence.hashes
        for index in range(len(hashes), count):
            content = array("q", sequence.tokens[index * size : (index + 1) * size]).tobytes()
            if sequence.media is not None:
                content += sequence.media.digest(index * size, (index + 1) * size)
            hashes.append(hashlib.sha256((hashes[-1] if hashes else sequence.salt) + content).digest())
        return hashes[:count]

    # Growth and expiry

    def prepare_chunk(self, sequence: Sequence) -> int | None:
        """Return the position that the next chunk must not run past, or None if blocks are lacking to start it."""
        return len(sequence.tokens)

    def chunk_limit(self, sequence: Sequence, limit: int) -> int:
        """The most tokens in the next chunk, if the step has room for `limit`."""
        return limit

    def blocks_to_finish(self, sequence: Sequence, chunk_tokens: int) -> list[int]:
        """How many more blocks of each layer group a sequence needs to compute all its known tokens, in such chunks."""
        needed = zip(self.blocks_needed(sequence, self._max_held(sequence)), self.spec.kinds, strict=True)
        return [min(count, kind.max_blocks(chunk_tokens, self.spec.block_size)) for count, kind in needed]

    def _max_held(self, sequence: Sequence) -> int:
        return len(sequence.tokens)

    def blocks_needed(self, sequence: Sequence, end: int) -> list[int]:
        """How many blocks of each layer group `extend` allocates."""
        counts = []
        for layer_group, (pool, table) in enumerate(zip(self.kv_pools, sequence.tables, strict=False)):
            first = self.place(sequence, layer_group, sequence.num_computed) // self.spec.block_size
            shared = first < len(table) and pool.references[table[first]] > 1
            counts.append(self.spec.blocks_for(self.place(sequence, layer_group, end)) - len(table) + shared)
        return counts

    def extend(self, sequence: Sequence, end: int) -> bool:
        """Give a sequence blocks of its own for its tokens up to `end`, or change nothing and return False."""
        if self._has_own_room(sequence, end):
            return True
        counts = self.blocks_needed(sequence, end)
        if (any(counts) or self.spec.max_blocks) and not self.reserve(counts):
            return False
        for layer_group, (pool, table) in enumerate(zip(self.kv_pools, sequence.tables, strict=False)):
            first = self.place(sequence, layer_group, sequence.num_computed) // self.spec.block_size
            if first < len(table):
                last, table[first] = table[first], self._writable(pool, table[first])
                if table[first] != last:
                    self.moves.append(Move(MoveKind.COPY, layer_group, last, table[first]))
            missing = self.spec.blocks_for(self.place(sequence, layer_group, end)) - len(table)
            table.extend(pool.allocate() for _ in range(missing))
        return True

    def _has_own_room(self, sequence: Sequence, end: int) -> bool:
        """Whether the new tokens fit in last blocks that nobody else holds or can find, as in most decode steps."""
        size, start = self.spec.block_size, sequence.num_computed
        for layer_group, pool in enumerate(self.kv_pools):
            table = sequence.tables[layer_group]
            room = len(table) * size - self.place(sequence, layer_group, start)
            if not 0 < end - start <= room <= size or pool.references[table[-1]] > 1 or table[-1] in pool.hash_of:
                return False
        return True

    @property
    def takes_drafts(self) -> bool:
        """The other kinds of table cannot take a computed token back."""
        return type(self) is BlockTables

    def grow(self, sequence: Sequence, end: int) -> bool:
        """As `extend`, for a sequence that has just been extended to an earlier end."""
        counts = [self.spec.blocks_for(end) - len(table) for table in sequence.tables]
        if not self.reserve(counts):
            return False
        for pool, table, count in zip(self.pools, sequence.tables, counts, strict=True):
            table.extend(pool.allocate() for _ in range(count))
        return True

    def finish_chunk(self, sequence: Sequence, start: int) -> None:
        """The tokens from `start` on have been computed."""
        self.expire(sequence)

    def expire(self, sequence: Sequence) -> None:
        """Release the blocks that have left a sliding window."""
        for layer_group, (pool, table) in enumerate(zip(self.kv_pools, sequence.tables, strict=False)):
            index = self.spec.first_visible_block(layer_group, sequence.num_computed) - 1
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

    # Swapping

    def swap(self, group: SequenceGroup) -> bool:
        """Move a group into the swap space or back, or change nothing and return False. Shared blocks stay shared."""
        sources, targets = (self.swap_pools, self.pools) if group.swapped else (self.pools, self.swap_pools)
        held = [
            dict.fromkeys(
                block for sequence in group.sequences if sequence.tables for block in _held(sequence.tables[g])
            )
            for g in range(len(sources))
        ]
        # A block that is already there is pinned first, so that making room for the others cannot reuse it. One that
        # this step has yet to write does not count: it might be copied or pruned, and moves come before the forward.
        found: list[dict[int, int]] = []
        for source, target, blocks in zip(sources, targets, held, strict=True):
            hashes = ((block, source.hash_of.get(block, b"")) for block in blocks)
            present = ((block, target.block_of.get(digest)) for block, digest in hashes if digest not in self.unwritten)
            found.append({block: target.share(copy) for block, copy in present if copy is not None})
        counts = [len(blocks) - len(copies) for blocks, copies in zip(held, found, strict=True)]
        fits = self.reserve(counts) if group.swapped else self._reserve_swap(counts)
        for layer_group, (source, target, copies) in enumerate(zip(sources, targets, found, strict=True)):
            if fits:
                for block in [block for block in held[layer_group] if block not in copies]:
                    copies[block] = target.allocate()
                    kind = MoveKind.SWAP_IN if group.swapped else MoveKind.SWAP_OUT
                    self.moves.append(Move(kind, layer_group, block, copies[block]))
                    if block in source.hash_of:
                        target.publish(copies[block], source.hash_of[block])
                for table in (sequence.tables[layer_group] for sequence in group.sequences if sequence.tables):
                    for block in _held(reversed(table)):
                        source.release(block)
                    table[:] = [block if block == NO_BLOCK else target.share(copies[block]) for block in table]
            for copy in copies.values():
                target.release(copy)
        if fits:
            group.swapped = not group.swapped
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
