"""Block tables under a lossy KV budget. Evictions happen at fixed positions, so a recomputation replays them."""

from hf_paged.core.blocks import FULL, BlockPool, CacheSpec
from hf_paged.core.tables import BlockTables
from hf_paged.core.types import Evict, Move, MoveKind, Prune, Sequence


class EvictingTables(BlockTables):
    def __init__(self, spec: CacheSpec, pools: list[BlockPool], swap_pools: list[BlockPool]) -> None:
        super().__init__(spec, pools, swap_pools)
        assert spec.kv_budget is not None
        self.budget = spec.kv_budget
        self.full_group = spec.kinds.index(FULL)  # a window keeps within the budget by itself

    def place(self, sequence: Sequence, layer_group: int, position: int) -> int:
        return position - sequence.num_evicted if layer_group == self.full_group else position

    def prepare_chunk(self, sequence: Sequence) -> int | None:
        if sequence.num_computed == self.next_eviction(sequence):
            cut = self._prune if self._is_pruning(sequence) else self._evict
            if not cut(sequence, self.pools[self.full_group], sequence.tables[self.full_group]):
                return None
        return min(len(sequence.tokens), self.next_eviction(sequence))

    def _max_hit(self, sequence: Sequence) -> int:
        # An eviction comes before the step's forward, so it must not meet blocks that the step has yet to write.
        return min(super()._max_hit(sequence), max(0, sequence.num_prompt_tokens - 1), self.next_eviction(sequence) - 1)

    def _max_held(self, sequence: Sequence) -> int:
        most = max(sequence.num_computed, self.spec.held_of_prompt(sequence.num_prompt_tokens), self.budget)
        return min(len(sequence.tokens), most + 1)

    def next_eviction(self, sequence: Sequence) -> int:
        """The position that a chunk must not run past."""
        if self._is_pruning(sequence):
            return sequence.num_evicted + self.spec.held_of_prompt(sequence.num_prompt_tokens - sequence.num_evicted)
        return sequence.num_evicted + (self.budget // self.spec.block_size + 1) * self.spec.block_size

    def _is_pruning(self, sequence: Sequence) -> bool:
        return sequence.num_prompt_tokens - sequence.num_evicted > self.budget

    def _prune(self, sequence: Sequence, pool: BlockPool, table: list[int]) -> bool:
        """Cut what is held of a prompt down to the budget. Returns False if that needs blocks which are not there."""
        count, held = self.spec.blocks_for(self.budget), sequence.num_computed - sequence.num_evicted
        # The tail is overwritten, so that the head stays in the prefix index.
        own = [block for block in table if pool.references[block] == 1][-count:]
        if not self._reserve_full(count - len(own)):
            return False
        targets = [self._writable(pool, block) for block in own] + [pool.allocate() for _ in range(count - len(own))]
        self.moves.append(Prune(self.full_group, tuple(table), tuple(targets), held, self.budget))
        for block in reversed(table):
            if block not in own:
                pool.release(block)
        table[:] = targets
        sequence.num_evicted += held - self.budget
        return True

    def _evict(self, sequence: Sequence, pool: BlockPool, table: list[int]) -> bool:
        """Give up the last block but one. Any of those before it may be written, so they must be the sequence's own."""
        written = range(1, len(table) - 2)
        if not self._reserve_full(sum(pool.references[table[index]] > 1 for index in written)):
            return False
        for index in written:
            shared, table[index] = table[index], self._writable(pool, table[index])
            if table[index] != shared:
                self.moves.append(Move(MoveKind.COPY, self.full_group, shared, table[index]))
        self.moves.append(Evict(self.full_group, tuple(table), sequence.block_scores))
        pool.release(table.pop(-2))
        sequence.num_evicted += self.spec.block_size
        return True

    def _reserve_full(self, count: int) -> bool:
        return self.reserve([count if group == self.full_group else 0 for group in range(len(self.pools))])
