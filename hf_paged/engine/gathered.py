"""Paged storage for a model's own attention, which wants each layer's KV gathered into one padded tensor."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from hf_paged.core.pool import BlockPool
from hf_paged.core.tables import BlockTables
from hf_paged.core.types import CacheSpec, Counters, Move, Sequence
from hf_paged.engine import memory
from hf_paged.engine.capacity import describe_limit
from hf_paged.engine.forking import call_after_fork
from hf_paged.engine.storage import Layer, Storage
from hf_paged.engine.transfer import hand_over, run_on_pools, upload
from hf_paged.engine.turns import exclusive
from hf_paged.engine.world import World
from hf_paged.errors import CapacityError, PagedError, is_out_of_memory
from hf_paged.kernels.interface import LayerSpec
from hf_paged.kernels.reference import ReferenceBackend
from hf_paged.options import Options

T = TypeVar("T")


class LayerPool:
    """The blocks of one layer. Layers have separate pools, since their shapes are known only as their KV arrives."""

    def __init__(self, spec: LayerSpec, window: int | None, options: Options, account: memory.Account) -> None:
        size = options.tokens_per_block
        self.storage = Storage([Layer(spec, ReferenceBackend())], size, account, World(), options.num_blocks)
        self.storage.frugal = True  # or the first layers would take the room of the last
        self.storage.backs_off = False  # there is nothing to preempt
        self.tables = BlockTables(CacheSpec(size, (window,), options.num_blocks), [BlockPool(self.storage.grow)], [])
        self.sequences: set[Sequence] = set()  # that hold blocks, even if their cache has just been collected
        self.is_whole = True  # False while its blocks move


class GatheredPool:
    """Serves all of a model's gathered caches. When it is short of room, the others move out to host memory."""

    busy = False

    def __init__(self, options: Options, account: memory.Account, counters: Counters) -> None:
        self.options = options
        self.account = account
        self.counters = counters
        self.pools: dict[tuple[int, LayerSpec, int | None], LayerPool] = {}
        self.residents: weakref.WeakSet[GatheredRows] = weakref.WeakSet()
        self.dropped: deque[tuple[LayerPool, list[Sequence]]] = deque()
        self.devices: frozenset[torch.device] = frozenset()
        self._is_torn = False
        self._renew_lock()
        call_after_fork(self._renew_lock)
        memory.register(self)

    def _renew_lock(self) -> None:
        self.lock = threading.RLock()
        self._is_editing = False

    def edit(self, work: Callable[[], T]) -> T:
        """Run `work` alone. If an interrupt or a fork cuts it short, no new cache gets the pools as they were left."""
        with self.lock:
            if self._is_editing:
                return work()
            if self._is_torn:
                self.pools = {}
            try:
                self._is_editing = self._is_torn = True
                self._collect()
                result = run_on_pools(self.devices, work)
            except Exception:
                self._is_torn = False
                raise
            finally:
                self._is_editing = False
            self._is_torn = False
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
        for pool in self.pools.values():
            pool.is_whole = False
            moved = pool.tables.pools[0].compact(0)
            if moved:
                pool.storage.copy_to(pool.storage, list(moved), list(moved.values()))
                for sequence in pool.sequences:
                    sequence.tables[0] = [moved.get(block, block) for block in sequence.tables[0]]
            pool.is_whole = True
            pool.storage.resize(pool.tables.pools[0].size)

    def vacate(self, keep: object = None) -> None:
        if self.lock.acquire(blocking=False):
            try:
                for rows in [rows for rows in self.residents if rows.owner is not keep]:
                    rows.move_out()
                self.shrink()
            finally:
                self.lock.release()


class GatheredRows:
    """One layer of one cache. Tensors are `[rows, heads, tokens, dim]`; the tokens from `first` on are kept."""

    def __init__(self, home: GatheredPool, owner: object, index: int, window: int | None) -> None:
        self.home, self.owner, self.index, self.window = home, owner, index, window
        self.first = self.length = 0
        self.pool: LayerPool | None = None
        self.sequences: list[Sequence] = []
        self.dense: tuple[Tensor, Tensor] | None = None  # while it is outside the pool
        self.device = torch.device("cpu")
        self._finalizer: weakref.finalize | None = None

    def edit(self, work: Callable[[], T]) -> T:
        return self.home.edit(work)

    def read(self, first: int) -> tuple[Tensor, Tensor]:
        with self.home.lock:
            if self.dense is not None:
                keys, values = (states[:, :, first - self.first :].to(self.device) for states in self.dense)
            else:
                keys, values = map(hand_over, self._gather(first))
            return keys, values

    @exclusive
    def _gather(self, first: int) -> list[Tensor]:
        assert self.pool is not None
        if not (self.pool.is_whole and self.pool.storage.kv):
            raise PagedError("this cache was being moved when its process was interrupted or forked: start a new one")
        size = self.home.options.tokens_per_block
        blocks = self._tables()[:, first // size :]
        span = slice(first % size, self.length - first // size * size)
        return [pool[blocks].transpose(1, 2).flatten(2, 3)[:, :, span] for pool in self.pool.storage.kv[0]]

    def append(self, keys: Tensor, values: Tensor) -> None:
        self.device = keys.device
        self.home.devices |= {keys.device}
        if keys.requires_grad or values.requires_grad or self.dense is not None:
            if self.length:
                past = self.read(self.first)
                keys, values = torch.cat([past[0], keys], dim=2), torch.cat([past[1], values], dim=2)
            self.replace(keys, values)
            if keys.requires_grad or values.requires_grad:
                return  # the pool cannot carry an autograd graph
            self.length = self.first
        self._store(keys, values)

    @exclusive
    def _store(self, keys: Tensor, values: Tensor) -> None:
        try:
            self._write(keys, values)
        except BaseException as error:
            if self.dense is not None:
                self.replace(*self.dense)
            if is_out_of_memory(error):
                raise CapacityError("out of memory on route 'cache': free some, or pass fewer rows") from error
            raise
        self.dense = None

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

    def fork(self, owner: object, indices: list[int] | None = None) -> "GatheredRows":
        """These rows, or all, sharing their blocks until they are written."""
        twin = GatheredRows(self.home, owner, self.index, self.window)
        with self.home.lock:
            twin.first, twin.length, twin.device, twin.dense = self.first, self.length, self.device, self.dense
            if self.dense is not None:  # a copy, as the user may edit these tensors
                keys, values = (states.clone() if indices is None else states[indices] for states in self.dense)
                twin.dense = keys, values
            elif self.pool is not None:
                chosen = self.sequences if indices is None else [self.sequences[index] for index in indices]
                twin._settle(self.pool, [self.pool.tables.fork(sequence) for sequence in chosen])
        return twin

    @property
    def num_rows(self) -> int:
        return len(self.sequences if self.dense is None else self.dense[0])

    def close(self) -> None:
        with self.home.lock:
            if self._finalizer is not None:
                self._finalizer()
            self.pool, self.sequences = None, []
            self.home.residents.discard(self)

    def _settle(self, pool: LayerPool, sequences: list[Sequence]) -> None:
        self.pool, self.sequences = pool, sequences
        pool.sequences.update(sequences)
        self.home.residents.add(self)
        self._finalizer = weakref.finalize(self, self.home.dropped.append, (pool, sequences))

    def _write(self, keys: Tensor, values: Tensor) -> None:
        home, size = self.home, self.home.options.tokens_per_block
        home._collect()
        count, heads, new, key_dim = keys.shape
        if self.pool is None:
            dtype = torch.promote_types(keys.dtype, values.dtype)
            key = self.index, LayerSpec(heads, heads, key_dim, values.shape[3], dtype, keys.device), self.window
            if key not in home.pools:
                home.pools[key] = LayerPool(key[1], self.window, home.options, home.account)
            expired = [-1] * (self.first // size)
            self._settle(
                home.pools[key], [Sequence([], None, num_computed=self.first, tables=[expired[:]]) for _ in keys]
            )
        assert self.pool is not None
        if count != len(self.sequences):
            raise ValueError(f"this cache holds {len(self.sequences)} rows, but was given {count}: use a new cache")
        end, tables, storage = self.length + new, self.pool.tables, self.pool.storage
        tables.reserve([sum(tables.blocks_needed(sequence, end)[0] for sequence in self.sequences)])
        for sequence in self.sequences:
            if not tables.extend(sequence, end):
                self._copy_shared()
                self._make_room()
                if not tables.extend(sequence, end):
                    raise CapacityError(
                        f"route 'cache' holds its whole padded batch, {count} rows of {end} tokens in up to "
                        f"{count * tables.spec.blocks_for(end)} blocks of {size}, but {describe_limit(home.options)}, "
                        "or pass fewer rows"
                    )
        self._copy_shared()
        places = torch.arange(self.length, end, device=keys.device)
        blocks = self._tables()[:, places // size]
        for pool, states in zip(storage.kv[0], (keys, values), strict=True):
            pool[blocks, :, places % size] = states.transpose(1, 2).to(pool.dtype)
        self.length = end
        for sequence in self.sequences:
            sequence.num_computed = end
        home.counters.peak_blocks = max(home.counters.peak_blocks, tables.num_in_use)
        home.counters.peak_running = max(home.counters.peak_running, count)

    def _copy_shared(self) -> None:
        assert self.pool is not None
        moves, self.pool.tables.moves = [m for m in self.pool.tables.moves if isinstance(m, Move)], []
        if moves:
            self.pool.storage.copy_to(self.pool.storage, [m.source for m in moves], [m.target for m in moves])

    def _make_room(self) -> None:
        self.home.account.ceilings = {}  # which the engine sets for a while, after it has run out of memory
        self.home.vacate(keep=self.owner)
        for other in memory.other_tenants(self.home):
            other.vacate()

    def _tables(self) -> Tensor:
        width = min(len(sequence.tables[0]) for sequence in self.sequences)  # a refused append may leave them uneven
        rows = np.array([sequence.tables[0][:width] for sequence in self.sequences], dtype=np.int64)
        return upload(rows, self.device)
