"""Block tables for models with recurrent layers. A sequence's last table is the one block that holds its state.

A step updates a state in place, so it can be neither rewound nor written twice. Forks share it until one of them runs.
A prefix hit needs a *checkpoint*: a state that was left in the index where prompts diverge, or where one ends.
"""

import sys
from collections import OrderedDict
from typing import Any

from hf_paged.core.blocks import BlockPool, CacheSpec
from hf_paged.core.tables import BlockTables
from hf_paged.core.types import NO_BLOCK, Chunk, Move, MoveKind, Sequence, SequenceGroup

MIN_GAP = 4  # blocks between two checkpoints. Each costs a copy of the state, and ends a chunk early
MAX_REMEMBERED = 1 << 15  # hashes of the blocks of recent prompts


class StateTables(BlockTables):
    def __init__(self, spec: CacheSpec, pools: list[BlockPool], swap_pools: list[BlockPool]) -> None:
        super().__init__(spec, pools, swap_pools)
        assert spec.recurrent is not None
        self.states = pools[-1]
        self._resumes = spec.recurrent.resumes
        self._follower: OrderedDict[bytes, bytes] = OrderedDict()  # the block that came next, in the last prompt
        self._branches: OrderedDict[bytes, None] = OrderedDict()  # after which prompts have diverged

    def truncate(self, sequence: Sequence, length: int, swapped: bool = False) -> None:
        if sequence.num_computed > length:
            self.release(sequence, swapped)
        super().truncate(sequence, length, swapped)

    def roll_back(self, chunks: tuple[Chunk, ...]) -> None:
        """Their states may be half updated, so the sequences start over."""
        super().roll_back(chunks)
        for chunk in chunks:
            self.release(chunk.sequence)

    # Checkpoints

    def expect(self, sequence: Sequence) -> None:
        hashes = self._prompt_hashes(sequence)
        for digest, following in zip(hashes, [*hashes[1:], None], strict=False):
            if self._follower.get(digest, following) != following:
                _remember(self._branches, digest, None)
            if following is not None:
                _remember(self._follower, digest, following)

    def is_worth_waiting(self, sequence: Sequence, running: list[SequenceGroup]) -> bool:
        own = [] if sequence.tables else self._prompt_hashes(sequence)
        others = (group.sequences[0] for group in running)
        return bool(own) and any(
            own[count - 1 : count] == [other.hashes[count - 1]] and own[count - 1] not in self.states.block_of
            for other in others
            for count in self._checkpoints(other, other.num_computed)
        )

    def match_prefix(self, sequence: Sequence) -> None:
        super().match_prefix(sequence)
        last = sequence.hashes[: sequence.num_hashed][-1:]
        sequence.tables.append([self.states.share(self.states.block_of[digest]) for digest in last])

    def _can_start_after(self, digest: bytes) -> bool:
        return digest in self.states.block_of

    def _prompt_hashes(self, sequence: Sequence) -> list[bytes]:
        """Those of the blocks that the same prompt could find in the index."""
        if not (self._resumes and self.states.max_cached):
            return []
        return self._hashes(sequence, max(0, sequence.num_prompt_tokens - 1) // self.spec.block_size)

    def _checkpoints(self, sequence: Sequence, start: int) -> list[int]:
        """The numbers of blocks after which a sequence leaves a checkpoint, past this position."""
        if start >= sequence.num_prompt_tokens or not sequence.publishes:
            return []
        hashes, counts = self._prompt_hashes(sequence), [0]
        for count, digest in enumerate(hashes, 1):
            if count >= counts[-1] + MIN_GAP and (digest in self._branches or count == len(hashes)):
                counts.append(count)
        return [count for count in counts if count * self.spec.block_size > start]

    # Growth

    def prepare_chunk(self, sequence: Sequence) -> int | None:
        counts = self._checkpoints(sequence, sequence.num_computed)
        return counts[0] * self.spec.block_size if counts else len(sequence.tokens)

    def chunk_limit(self, sequence: Sequence, limit: int) -> int:
        return limit if self._resumes or sequence.num_computed else sys.maxsize

    def blocks_needed(self, sequence: Sequence, end: int) -> list[int]:
        return [*super().blocks_needed(sequence, end), int(self._needs_state(sequence))]

    def _has_own_room(self, sequence: Sequence, end: int) -> bool:
        return not self._needs_state(sequence) and super()._has_own_room(sequence, end)

    def _needs_state(self, sequence: Sequence) -> bool:
        table = sequence.tables[-1]
        return not table or self.states.references[table[0]] > 1

    def extend(self, sequence: Sequence, end: int) -> bool:
        if not super().extend(sequence, end):
            return False
        pool, table = self.states, sequence.tables[-1]
        if not table:
            table.append(pool.allocate())
        elif pool.references[table[0]] > 1 or table[0] in pool.hash_of:
            pool.reserve(1)  # with no room for a copy, `allocate` gives a checkpoint back
            pool.release(table[0])
            self._refresh_branches(sequence)
            old, table[0] = table[0], pool.allocate()
            if table[0] != old:
                self.moves.append(Move(MoveKind.COPY, len(self.kv_pools), old, table[0]))
        return True

    def _refresh_branches(self, sequence: Sequence) -> None:
        """A checkpoint that several prompts share outlasts those at their ends."""
        for digest in reversed(sequence.hashes[: sequence.num_hashed]):
            block = self.states.block_of.get(digest, NO_BLOCK)
            if digest in self._branches and block in self.states.cached:
                self.states.cached.move_to_end(block)

    def finish_chunk(self, sequence: Sequence, start: int) -> None:
        super().finish_chunk(sequence, start)
        count, rest = divmod(sequence.num_computed, self.spec.block_size)
        if not rest and count in self._checkpoints(sequence, start):
            self.states.publish(sequence.tables[-1][0], sequence.hashes[count - 1])
        # For want of a checkpoint, it may have computed KV that others hold too, as beams do after a preemption.
        for index in range(start // self.spec.block_size, min(count, sequence.num_hashed, len(sequence.hashes))):
            for pool, table in zip(self.kv_pools, sequence.tables, strict=False):
                own, known = table[index], pool.block_of.get(sequence.hashes[index])
                if known is not None and own not in (known, NO_BLOCK):
                    table[index] = pool.share(known)
                    pool.release(own)


def _remember(recent: OrderedDict[bytes, Any], digest: bytes, value: bytes | None) -> None:
    recent[digest] = value
    recent.move_to_end(digest)
    if len(recent) > MAX_REMEMBERED:
        recent.popitem(last=False)
