"""Block tables under a lossy KV budget. Evictions happen at fixed positions, so a recomputation replays them."""

from hf_paged.core.blocks import FULL, BlockPool, BlockTables, CacheSpec
from hf_paged.core.types import Prune, Sequence


class EvictingTables(BlockTables):
    def __init__(self, spec: CacheSpec, pools: list[BlockPool], swap_pools: list[BlockPool]) -> None:
        super().__init__(spec, pools, swap_pools)
        assert spec.kv_budget is not None
        self.budget = spec.kv_budget
        self.full_group = spec.kinds.index(FULL)  # a window keeps within the budget by itself

    def place(self, sequence: Sequence, layer_group: int, position: int) -> int:
        return position - sequence.num_evicted if layer_group == self.full_group else position

    def prepare_chunk(self, sequence: Sequence) -> int | None:
        if not self._prune_prompt(sequence):
            return None
        return min(len(sequence.tokens), self.next_eviction(sequence))

    def _max_hit(self, sequence: Sequence) -> int:
        # Pruning comes before the step's forward, so it must not meet blocks that the step has yet to write.
        return min(super()._max_hit(sequence), max(0, sequence.num_prompt_tokens - 1))

    def _max_held(self, sequence: Sequence) -> int:
        return min(len(sequence.tokens), max(sequence.num_computed, sequence.num_prompt_tokens, self.budget) + 1)

    def next_eviction(self, sequence: Sequence) -> int:
        """The position that a chunk must not run past."""
        if sequence.num_prompt_tokens > max(sequence.num_computed, self.budget):
            return sequence.num_prompt_tokens
        return sequence.num_evicted + (self.budget // self.spec.block_size + 1) * self.spec.block_size

    def _prune_prompt(self, sequence: Sequence) -> bool:
        """Cut a just computed prompt down to the budget. Returns False if that needs blocks which are not there."""
        budget, length = self.budget, sequence.num_prompt_tokens
        if length <= budget or sequence.num_computed != length or sequence.num_evicted:
            return True
        layer_group = self.full_group
        pool, table, count = self.pools[layer_group], sequence.tables[layer_group], self.spec.blocks_for(budget)
        # The tail is overwritten, so that the head stays in the prefix index.
        own = [block for block in table if pool.references[block] == 1][-count:]
        if not self.reserve([count - len(own) if other is pool else 0 for other in self.pools]):
            return False
        targets = [self._writable(pool, block) for block in own] + [pool.allocate() for _ in range(count - len(own))]
        self.moves.append(Prune(layer_group, tuple(table), tuple(targets), length, budget))
        for block in reversed(table):
            if block not in own:
                pool.release(block)
        sequence.tables[layer_group], sequence.num_evicted = targets, length - budget
        return True

    def evict_block(self, sequence: Sequence, index: int) -> None:
        layer_group = self.full_group
        self.pools[layer_group].release(sequence.tables[layer_group].pop(index))
        del sequence.block_scores[index]
        sequence.num_evicted += self.spec.block_size
