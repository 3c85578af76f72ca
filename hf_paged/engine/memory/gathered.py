"""Paged memory for a model's own attention, which wants each layer's KV gathered into one padded tensor."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from hf_paged.core.blocks import BlockPool, CacheSpec, attention_kind, ceil_div
from hf_paged.core.tables import BlockTables
from hf_paged.core.types import Counters, Move, Sequence
from hf_paged.engine.context import run_on_pools
from hf_paged.engine.cuda.transfer import hand_over, upload
from hf_paged.engine.memory import budget
from hf_paged.engine.memory.capacity import describe_limit
from hf_paged.engine.memory.layer_group import GroupMemory, Layer
from hf_paged.engine.ranks import World
from hf_paged.engine.turns import exclusive
from hf_paged.errors import CapacityError, PagedError, is_out_of_memory
from hf_paged.fork import call_after_fork
from hf_paged.kernels.interface import LayerKV, LayerSpec
from hf_paged.kernels.reference import ReferenceBackend
from hf_paged.options import Options

T = TypeVar("T")

MAX_ALLOWANCE = 16 << 20  # bytes
ALLOWANCE_SHARE = 1 / 8  # of the room that was last read


class Allowance:
    """Lets the layers' pools share one reading of the free memory, which can take as long as a layer's step."""

    def __init__(self, account: budget.Account) -> None:
        self.account = account
        self.left: dict[torch.device, int] = {}  # bytes that may be taken without a new reading

    def grow(self, memory: GroupMemory, needed: int) -> int:
        """As `GroupMemory.grow`. A cap must hold exactly, so under one every growth is checked."""
        if self.account.max_bytes is not None or budget.configured_budget() is not None:
            return memory.grow(needed)
        device, cost = memory.layers[0].spec.device, (needed - memory.size) * memory.block_bytes
        if self.left.get(device, 0) < cost <= MAX_ALLOWANCE:
            self.left[device] = min(
                int(self.account.room(device, under_ceiling=False) * ALLOWANCE_SHARE), MAX_ALLOWANCE
            )
        if not 0 < cost <= self.left.get(device, 0):
            self.left.pop(device, None)
            return memory.grow(needed)
        self.left[device] -= cost
        memory.resize(needed)
        return needed


class LayerPool:
    """The blocks of one layer. Layers have separate pools, since their shapes are known only as their KV arrives."""

    def __init__(self, spec: LayerSpec, window: int | None, options: Options, allowance: Allowance) -> None:
        size = options.tokens_per_block
        self.memory = GroupMemory(
            [Layer(spec, ReferenceBackend())], size, allowance.account, World(), options.num_blocks
        )
        self.memory.grows_exactly = True  # or the first layers would take the room of the last
        self.memory.backs_off = False  # there is nothing to preempt
        blocks = BlockPool(partial(allowance.grow, self.memory))
        self.tables = BlockTables(CacheSpec(size, (attention_kind(window),), options.num_blocks), [blocks], [])
        self.sequences: set[Sequence] = set()  # that hold blocks, even if their cache has just been collected
        self.is_whole = True  # False while its blocks move


class TileIndex:
    """Gathers the keys or the values of some blocks in one copy. It stays valid when their pool is resized.

    A tile is one head of one block. Selected by row, head and block, tiles land as `[rows, heads, tokens, dim]`.
    """

    def __init__(self, blocks: np.ndarray, pool: Tensor) -> None:
        (self.rows, width), (_, self.heads, size, self.dim) = blocks.shape, pool.shape
        tile = size * self.dim
        unit = math.gcd(pool.stride(0), tile)  # every tile starts at a multiple of this
        starts = (blocks[:, None] * pool.stride(0) + np.arange(self.heads)[:, None] * tile).ravel() // unit
        self.starts = upload(starts, pool.device)
        self.tiles_shape, self.tiles_strides = (int(starts.max(initial=-1)) + 1, tile), (unit, 1)
        self.strides = self.heads * width * tile, width * tile, self.dim, 1

    def gather(self, pool: Tensor, start: int, end: int) -> Tensor:
        """The tokens from `start` to `end` of each row's blocks."""
        tiles = pool.as_strided(self.tiles_shape, self.tiles_strides).index_select(0, self.starts)
        return tiles.as_strided((self.rows, self.heads, end - start, self.dim), self.strides, start * self.dim)


class BlockIndex:
    """Equally long block tables, as indices into one layer's pool."""

    def __init__(self, tables: list[list[int]], kv: LayerKV) -> None:
        self.tables = tables
        blocks = np.array(tables, dtype=np.int64)
        self.last_blocks = upload(blocks[:, -1:].flatten(), kv.keys.device)
        self.keys = TileIndex(blocks, kv.keys)
        self.values = self.keys if kv.values.shape == kv.keys.shape else TileIndex(blocks, kv.values)


class GatheredPool:
    """Serves all of a model's gathered caches. When it is short of room, the others move out to host memory."""

    busy = False

    def __init__(self, options: Options, account: budget.Account, counters: Counters) -> None:
        self.options = options
        self.account = account
        self.counters = counters
        self.pools: dict[tuple[int, LayerSpec, int | None], LayerPool] = {}
        self.rows_in_pool: weakref.WeakSet[GatheredRows] = weakref.WeakSet()
        self.dropped: deque[tuple[LayerPool, list[Sequence]]] = deque()
        self.devices: frozenset[torch.device] = frozenset()
        self.allowance = Allowance(account)
        self._needs_restart = False
        self._renew_lock()
        call_after_fork(self._renew_lock)
        budget.register(self)

    def _renew_lock(self) -> None:
        self.lock = threading.RLock()
        self._is_editing = False

    def edit(self, work: Callable[[], T]) -> T:
        """Run `work` alone. If an interrupt or a fork cuts it short, no new cache gets the pools as they were left."""
        with self.lock:
            if self._is_editing:
                return work()
            if self._needs_restart:
                self.pools = {}
            try:
                self._is_editing = self._needs_restart = True
                self._collect()
                result = run_on_pools(self.devices, work)
            except Exception:
                self._needs_restart = False
                raise
            finally:
                self._is_editing = False
            self._needs_restart = False
            return result

    def _collect(self) -> None:
        while self.dropped:
            pool, sequences = self.dropped.popleft()
            for sequence in sequences if pool in self.pools.values() else ():
                pool.tables.release(sequence)
                pool.sequences.remove(sequence)

    @exclusive
    def blocks_in_use(self) -> int:
        """As for the engine, a block spans the layers of a group."""
        groups: dict[int | None, int] = {}
        for (_, _, window), pool in self.pools.items():
            groups[window] = max(groups.get(window, 0), pool.tables.num_in_use)
        return sum(groups.values())

    @exclusive
    def shrink(self) -> None:
        self._collect()
        self.allowance.left.clear()
        for pool in self.pools.values():
            pool.is_whole = False
            moved = pool.tables.pools[0].compact(0)
            if moved:
                pool.memory.copy_to(pool.memory, list(moved), list(moved.values()))
                for sequence in pool.sequences:
                    sequence.tables[0] = [moved.get(block, block) for block in sequence.tables[0]]
            pool.is_whole = True
            pool.memory.resize(pool.tables.pools[0].size)

    def reclaim(self, keep: object = None) -> None:
        if self.lock.acquire(blocking=False):
            try:
                for rows in [rows for rows in self.rows_in_pool if rows.owner is not keep]:
                    rows.move_out()
                self.shrink()
            finally:
                self.lock.release()


class GatheredRows:
    """One layer of one cache. Tensors are `[rows, heads, tokens, dim]`; the tokens from `first` on are kept."""

    def __init__(self, gathered_pool: GatheredPool, owner: object, index: int, window: int | None) -> None:
        self.gathered_pool, self.owner, self.index, self.window = gathered_pool, owner, index, window
        self.first = self.length = 0
        self.pool: LayerPool | None = None
        self.sequences: list[Sequence] = []
        self.dense: tuple[Tensor, Tensor] | None = None  # while it is outside the pool
        self.device = torch.device("cpu")
        self._finalizer: weakref.finalize | None = None
        self._last_index: BlockIndex | None = None

    def edit(self, work: Callable[[], T]) -> T:
        return self.gathered_pool.edit(work)

    def read(self, first: int) -> tuple[Tensor, Tensor]:
        with self.gathered_pool.lock:
            if self.dense is not None:
                keys, values = (states[:, :, first - self.first :].to(self.device) for states in self.dense)
            else:
                keys, values = map(hand_over, self.edit(lambda: self._gather(self._index(self.length), first)))
            return keys, values

    def append(self, keys: Tensor, values: Tensor, first: int) -> tuple[Tensor, Tensor]:
        """Add tokens, and read from `first` on."""
        self.device = keys.device
        self.gathered_pool.devices |= {self.device}
        if keys.requires_grad or values.requires_grad or self.dense is not None:
            if self.length:
                past = self.read(self.first)
                keys, values = torch.cat([past[0], keys], dim=2), torch.cat([past[1], values], dim=2)
            self.replace(keys, values)
            if keys.requires_grad or values.requires_grad:
                return self.read(first)  # the pool cannot carry an autograd graph
            self.length = self.first
        gathered = self.gathered_pool.edit(lambda: self._gather(self._store(keys, values), first))
        return hand_over(gathered[0]), hand_over(gathered[1])

    def _gather(self, index: BlockIndex, first: int) -> tuple[Tensor, Tensor]:
        kv, size = self._kv(), self.gathered_pool.options.tokens_per_block
        expired = self.first // size * size
        start, end = first - expired, self.length - expired
        return index.keys.gather(kv.keys, start, end), index.values.gather(kv.values, start, end)

    def _store(self, keys: Tensor, values: Tensor) -> BlockIndex:
        try:
            index = self._write(keys, values)
        except BaseException as error:
            if self.dense is not None:
                self.replace(*self.dense)
            if is_out_of_memory(error):
                raise CapacityError("out of memory on route 'cache': free some, or pass fewer rows") from error
            raise
        self.dense = None
        return index

    @exclusive
    def replace(self, keys: Tensor, values: Tensor) -> None:
        self.close()
        self.dense, self.length = (keys, values), self.first + keys.shape[2]

    @exclusive
    def move_out(self) -> None:
        keys, values = self.read(self.first)
        self.replace(keys.cpu(), values.cpu())

    @exclusive
    def expire(self) -> None:
        """Let go of what has left the sliding window."""
        if self.window and self.pool is not None:
            for sequence in self.sequences:
                self.pool.tables.expire(sequence)
            spec = self.pool.tables.spec
            self.first = max(self.first, spec.first_visible_block(0, self.length) * spec.block_size)

    @exclusive
    def truncate(self, length: int) -> None:
        if self.dense is not None:
            self.dense = self.dense[0][:, :, : length - self.first], self.dense[1][:, :, : length - self.first]
        elif self.pool is not None:
            for sequence in self.sequences:
                self.pool.tables.truncate(sequence, length)
        self.length = length

    def fork(self, owner: object) -> "GatheredRows":
        """The same rows, sharing their blocks until they are written."""
        clone = GatheredRows(self.gathered_pool, owner, self.index, self.window)
        with self.gathered_pool.lock:
            clone.first, clone.length, clone.device, clone.dense = self.first, self.length, self.device, self.dense
            if self.dense is not None:  # a copy, as the user may edit these tensors
                clone.dense = self.dense[0].clone(), self.dense[1].clone()
            elif self.pool is not None:
                clone._settle(self.pool, [self.pool.tables.fork(sequence) for sequence in self.sequences])
        return clone

    def select(self, indices: list[int]) -> None:
        """Keep these rows, in this order. Repeats share their blocks until they are written."""
        with self.gathered_pool.lock:
            if self.dense is not None:  # outside `edit`, which would cut the autograd graph
                self.dense = self.dense[0][indices], self.dense[1][indices]
            else:
                self._select_sequences(indices)

    @exclusive
    def _select_sequences(self, indices: list[int]) -> None:
        assert self.pool is not None
        unused, chosen = dict(enumerate(self.sequences)), []
        for index in indices:
            chosen.append(unused.pop(index) if index in unused else self.pool.tables.fork(self.sequences[index]))
        self.pool.sequences.update(chosen)
        self.sequences[:] = chosen  # in place, as the finalizer holds this list
        self.gathered_pool.dropped.append((self.pool, list(unused.values())))

    @property
    def num_rows(self) -> int:
        return len(self.sequences if self.dense is None else self.dense[0])

    def close(self) -> None:
        with self.gathered_pool.lock:
            if self._finalizer is not None:
                self._finalizer()
            self.pool, self.sequences, self._last_index = None, [], None
            self.gathered_pool.rows_in_pool.discard(self)

    def _settle(self, pool: LayerPool, sequences: list[Sequence]) -> None:
        self.pool, self.sequences = pool, sequences
        pool.sequences.update(sequences)
        self.gathered_pool.rows_in_pool.add(self)
        self._finalizer = weakref.finalize(self, self.gathered_pool.dropped.append, (pool, sequences))

    def _write(self, keys: Tensor, values: Tensor) -> BlockIndex:
        gathered_pool, size = self.gathered_pool, self.gathered_pool.options.tokens_per_block
        gathered_pool._collect()
        count, heads, new, key_dim = keys.shape
        if self.pool is None:
            dtype = torch.promote_types(keys.dtype, values.dtype)
            key = self.index, LayerSpec(heads, heads, key_dim, values.shape[3], dtype, keys.device), self.window
            if key not in gathered_pool.pools:
                gathered_pool.pools[key] = LayerPool(
                    key[1], self.window, gathered_pool.options, gathered_pool.allowance
                )
            expired = [-1] * (self.first // size)
            self._settle(
                gathered_pool.pools[key],
                [Sequence([], None, num_computed=self.first, tables=[expired[:]]) for _ in keys],
            )
        assert self.pool is not None
        if count != len(self.sequences):
            raise ValueError(f"this cache holds {len(self.sequences)} rows, but was given {count}: use a new cache")
        end = self.length + new
        self._extend(end)
        if self.pool.tables.moves:
            self._copy_shared()
        index, kv, offset = self._index(end), self._kv(), self.length % size
        if 0 < new <= size - offset:  # all in the last block, as in every step of decoding
            for pool, states in ((kv.keys, keys), (kv.values, values)):
                pool.narrow(2, offset, new).index_put_((index.last_blocks,), as_dtype(states, pool.dtype))
        else:
            places = torch.arange(self.length, end, device=keys.device)
            blocks = upload(index.tables, keys.device, torch.int64)[:, places // size - self.first // size]
            for pool, states in zip(kv, (keys, values), strict=True):
                pool[blocks, :, places % size] = states.transpose(1, 2).to(pool.dtype)
        self.length = end
        for sequence in self.sequences:
            sequence.num_computed = end
        gathered_pool.counters.peak_blocks = max(gathered_pool.counters.peak_blocks, self.pool.tables.num_in_use)
        gathered_pool.counters.peak_running = max(gathered_pool.counters.peak_running, count)
        return index

    def _extend(self, end: int) -> None:
        """Give every row blocks of its own for its tokens up to `end`."""
        assert self.pool is not None
        tables, size = self.pool.tables, self.pool.tables.spec.block_size
        width, references = tables.spec.blocks_for(end), tables.pools[0].references
        written = self.length // size
        lacking = [
            sequence
            for sequence in self.sequences
            if len(table := sequence.tables[0]) < width or (written < width and references[table[written]] > 1)
        ]
        if not lacking:
            return
        tables.reserve([sum(tables.blocks_needed(sequence, end)[0] for sequence in lacking)])
        for sequence in lacking:
            if not tables.extend(sequence, end):
                self._copy_shared()
                self._make_room()
                if not tables.extend(sequence, end):
                    count = len(self.sequences)
                    raise CapacityError(
                        f"route 'cache' holds its whole padded batch, {count} rows of {end} tokens in up to "
                        f"{count * width} blocks of {size}, but {describe_limit(self.gathered_pool.options)}, "
                        "or pass fewer rows"
                    )

    def _copy_shared(self) -> None:
        assert self.pool is not None
        moves, self.pool.tables.moves = [m for m in self.pool.tables.moves if isinstance(m, Move)], []
        if moves:
            self.pool.memory.copy_to(self.pool.memory, [m.source for m in moves], [m.target for m in moves])

    def _make_room(self) -> None:
        self.gathered_pool.reclaim(keep=self.owner)
        for other in budget.other_owners(self.gathered_pool):
            other.reclaim()

    def _kv(self) -> LayerKV:
        assert self.pool is not None
        if not (self.pool.is_whole and self.pool.memory.kv):
            raise PagedError("this cache was being moved when its process was interrupted or forked: start a new one")
        return self.pool.memory.kv[0]

    def _index(self, end: int) -> BlockIndex:
        """Index the blocks that are kept up to `end`. Tables are compared, so no edit can leave a stale index."""
        size = self.gathered_pool.options.tokens_per_block
        kept = slice(self.first // size, ceil_div(end, size))  # a refused append may have left more
        tables = [sequence.tables[0][kept] for sequence in self.sequences]
        if self._last_index is None or self._last_index.tables != tables:
            self._last_index = BlockIndex(tables, self._kv())
        return self._last_index


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`Tensor.to` takes microseconds even when it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
