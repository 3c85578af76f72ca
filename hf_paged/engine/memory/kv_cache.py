"""An engine's KV: the pool and the swap space of each layer group, and the tensors behind them."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

from hf_paged.core.blocks import FULL, BlockPool, CacheSpec
from hf_paged.core.eviction import EvictingTables
from hf_paged.core.scheduler import Scheduler
from hf_paged.core.states import StateTables
from hf_paged.core.tables import BlockTables
from hf_paged.core.types import Chunk, Edit, Evict, Move, MoveKind, Prune
from hf_paged.engine.cuda.transfer import upload
from hf_paged.engine.memory.budget import Account, configured_budget
from hf_paged.engine.memory.eviction import evict, prune
from hf_paged.engine.memory.layer_group import GroupMemory, Layer
from hf_paged.engine.ranks import World
from hf_paged.kernels.interface import LayerKV
from hf_paged.options import Options

IDLE_BYTES = {"cpu": 256 << 20}  # cached prefixes that a model keeps while nothing refers to them
IDLE_BYTES_ELSEWHERE = 1 << 30
MIN_CHECKPOINTS = 2  # however large a state is: one for a shared prefix, and one for the end of a prompt
SLACK_BYTES = 16 << 20  # free blocks that are not worth giving back


def cache_spec(layers: Sequence[Layer], options: Options) -> CacheSpec:
    kinds = tuple(dict.fromkeys(layer.kind for layer in layers))
    kv_budget = options.kv_budget if FULL in kinds else None  # a window keeps within the budget by itself
    return CacheSpec(options.tokens_per_block, kinds, options.num_blocks, kv_budget)


class KVCache:
    group_type = GroupMemory

    def __init__(
        self, layers: Sequence[Layer], spec: CacheSpec, account: Account, world: World, keep_prefixes: bool
    ) -> None:
        self.layers = layers
        self.devices = list(dict.fromkeys(layer.spec.device for layer in layers))
        groups = [[index for index, layer in enumerate(layers) if layer.kind == kind] for kind in spec.kinds]
        self.places = {
            index: (g, index_in_group) for g, group in enumerate(groups) for index_in_group, index in enumerate(group)
        }
        members = [[layers[index] for index in group] for group in groups]
        new = self.group_type
        self.groups = [new(group, spec.block_size, account, world, spec.max_blocks) for group in members]
        self.swaps = [new(group, spec.block_size, Account(), world, spec.max_blocks, True) for group in members]
        idle_bytes = IDLE_BYTES.get(layers[0].spec.device.type, IDLE_BYTES_ELSEWHERE) if keep_prefixes else 0
        if spec.recurrent:
            self.tables: BlockTables = self._new_state_tables(spec, idle_bytes, account, world)
        else:
            self.tables = self._new_tables(spec, world.least(idle_bytes // self.block_bytes))

    def _new_tables(self, spec: CacheSpec, max_cached: int) -> BlockTables:
        pools = [BlockPool(memory.grow, max_cached) for memory in self.groups]
        kind = EvictingTables if spec.kv_budget else BlockTables
        return kind(spec, pools, [BlockPool(memory.grow) for memory in self.swaps])

    def _new_state_tables(self, spec: CacheSpec, idle_bytes: int, account: Account, world: World) -> StateTables:
        """Checkpoints have as much room as cached KV has, but leave the KV most of a small budget."""
        *others, states = self.groups
        room = min(idle_bytes, (account.max_bytes or configured_budget() or sys.maxsize) // 4)
        counts = [idle_bytes // sum(memory.block_bytes for memory in others) for _ in others]
        counts.append(max(room // states.block_bytes, MIN_CHECKPOINTS if idle_bytes else 0))
        pools = [BlockPool(memory.grow, world.least(count)) for memory, count in zip(self.groups, counts, strict=True)]
        return StateTables(spec, pools, [BlockPool(memory.grow) for memory in self.swaps])

    @property
    def block_bytes(self) -> int:
        """Of one block of every group."""
        return sum(memory.block_bytes for memory in self.groups)

    def kv(self, layer: int) -> LayerKV:
        group, index_in_group = self.places[layer]
        return self.groups[group].kv[index_in_group]

    def apply(self, moves: Iterable[Edit]) -> None:
        for kind, run in groupby(moves, key=lambda move: move.kind if isinstance(move, Move) else None):
            same_kind = list(run)
            for move in same_kind:
                if isinstance(move, Prune):
                    prune(self.groups[move.layer_group], move, self.tables.spec.block_size)
                elif isinstance(move, Evict):
                    evict(self.groups[move.layer_group], move)
            for group, (memory, swap) in enumerate(zip(self.groups, self.swaps, strict=True)):
                pairs = [(m.source, m.target) for m in same_kind if isinstance(m, Move) and m.layer_group == group]
                if pairs:
                    source = swap if kind is MoveKind.SWAP_IN else memory
                    target = swap if kind is MoveKind.SWAP_OUT else memory
                    source.copy_to(target, *zip(*pairs, strict=True))

    @contextmanager
    def keeping_states(self, chunks: Iterable[Chunk]) -> Iterator[None]:
        """Put the recurrent states of these chunks back afterwards, so that a step can be tried."""
        saved = []
        if self.tables.spec.recurrent:
            arenas, blocks = self.groups[-1].arenas, [chunk.sequence.tables[-1][0] for chunk in chunks]
            indices = upload(blocks, arenas[0].rows.device)
            saved = [(arena.rows, arena.rows.index_select(0, indices)) for arena in arenas]
        try:
            yield
        finally:
            for rows, states in saved:
                rows.index_copy_(0, indices, states)

    def shrink(self, scheduler: Scheduler, keep_prefixes: bool) -> None:
        """Give back free blocks and the cached ones past the idle cap. Without `keep_prefixes`, all that is idle."""
        for pool, memory in zip(self.tables.pools + self.tables.swap_pools, self.groups + self.swaps, strict=True):
            keep = pool.max_cached if keep_prefixes else 0
            spare = len(pool.free) + max(0, len(pool.cached) - keep)
            if spare and (not keep_prefixes or memory.world.first(spare * memory.block_bytes > SLACK_BYTES)):
                if moved := scheduler.compact(pool, keep):
                    memory.copy_to(memory, list(moved), list(moved.values()))
                memory.resize(pool.size)
