"""The rows of one caller in a pool of their own. They decode together, in order, and once for each token."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_paged.core import types
from hf_paged.core.types import NO_BLOCK, Chunk, Counters, SequenceGroup
from hf_paged.engine.context import run_on_pools
from hf_paged.engine.cuda.transfer import upload
from hf_paged.engine.forward_batch import BatchKey, ForwardBatch, build_batch
from hf_paged.engine.memory import budget
from hf_paged.engine.memory.capacity import describe_limit
from hf_paged.engine.memory.kv_cache import KVCache, cache_spec
from hf_paged.engine.memory.layer_group import Layer
from hf_paged.engine.persistent_batch import PersistentBatch, can_persist
from hf_paged.engine.ranks import World
from hf_paged.errors import CapacityError, PagedError
from hf_paged.kernels.interface import Batch
from hf_paged.options import Options


class OwnRows:
    """No scheduler is involved, so their KV is never shared or computed again. To make room, it moves to the host.

    Its owner reads and writes it within `in_pool`.
    """

    busy = False

    def __init__(
        self, layers: Sequence[Layer], options: Options, account: budget.Account, counters: Counters, lengths: list[int]
    ) -> None:
        """The rows have so many tokens, whose KV and states are yet to be written."""
        self.layers, self._options, self._counters = layers, options, counters
        self._kv_cache = run_on_pools((), lambda: KVCache(layers, cache_spec(layers, options), account, World(), False))
        self._tables, self._group = self._kv_cache.tables, SequenceGroup([])
        self._scratch: dict[Any, Any] = {}
        self._last_batch: PersistentBatch | None = None
        self._lock = threading.Lock()
        for memory in self._kv_cache.groups:
            memory.backs_off = False  # there is nothing to preempt
        run_on_pools((), lambda: self._allocate(lengths))
        budget.register(self)

    @property
    def num_blocks(self) -> int:
        return self._tables.num_in_use

    @contextmanager
    def in_pool(self) -> Iterator[None]:
        if not self._lock.acquire(timeout=0 if self.busy else -1):
            raise PagedError("the cache was read or changed in the middle of a step. Use route='cache' for this")
        try:
            self.busy = True
            if self._group.swapped:
                run_on_pools((), lambda: self._with_room(lambda: self._tables.swap(self._group)))
            yield
        finally:
            self.busy = False
            self._lock.release()

    @contextmanager
    def step(self, batch_key: BatchKey) -> Iterator[ForwardBatch]:
        """Yield the batch for one more token of each row. It counts unless the step raises."""
        with self.in_pool():
            group, self._group.batch_key = self._group, batch_key
            chunks = tuple(Chunk(group, each, each.num_computed, each.num_computed + 1, 1) for each in group.sequences)
            yield run_on_pools((), lambda: self._plan(chunks))
            for _, sequence, start, end, _ in chunks:
                sequence.num_computed = end
                self._tables.finish_chunk(sequence, start)
            self._counters.steps += 1
            self._counters.computed_tokens += len(chunks)

    def select(self, indices: list[int]) -> None:
        """Keep these rows, in this order. Repeats share their blocks until they are written."""
        with self.in_pool():
            unused = dict(enumerate(old := self._group.sequences))
            self._group.sequences = [unused.pop(i) if i in unused else self._tables.fork(old[i]) for i in indices]
            for sequence in unused.values():
                self._tables.release(sequence)

    def write(self, layer: int, counts: list[int], keys: Tensor, values: Tensor) -> None:
        """Store the last `counts` tokens of the rows, given end to end as `[tokens, heads, dim]`."""
        spec, backend, _ = self.layers[layer]
        batch = self._batch_of(layer, counts)
        backend.write(self._kv_cache.kv(layer), keys.to(spec.dtype), values.to(spec.dtype), batch)

    def read(self, layer: int, counts: list[int]) -> tuple[Tensor, Tensor]:
        """The opposite of `write`."""
        return self.layers[layer].backend.read(self._kv_cache.kv(layer), self._batch_of(layer, counts))

    def write_states(self, layer: int, states: Tensor) -> None:
        self.layers[layer].backend.write_states(self._kv_cache.kv(layer), self._state_slots(layer), states)

    def read_states(self, layer: int) -> Tensor:
        return self.layers[layer].backend.read_states(self._kv_cache.kv(layer), self._state_slots(layer))

    def reclaim(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if not self._group.swapped and self._tables.swap(self._group):
                    run_on_pools((), self._give_back)
            finally:
                self._lock.release()

    def _give_back(self) -> None:
        self._apply_moves()
        self._last_batch = None
        for pool, memory in zip(self._tables.pools, self._kv_cache.groups, strict=True):
            pool.compact(0)
            memory.resize(0)

    def _allocate(self, lengths: list[int]) -> None:
        spec, pools = self._tables.spec, self._tables.pools
        rows = [
            [range(spec.first_visible_block(group, length), spec.blocks_for(length)) for group in range(len(pools))]
            for length in lengths
        ]
        for spans in rows if spec.recurrent else ():
            spans[-1] = range(1)
        self._with_room(lambda: self._tables.reserve([sum(map(len, spans)) for spans in zip(*rows, strict=True)]))
        for length, spans in zip(lengths, rows, strict=True):
            pairs = zip(pools, spans, strict=True)
            tables = [[NO_BLOCK] * span.start + [pool.allocate() for _ in span] for pool, span in pairs]
            self._group.sequences.append(types.Sequence([0] * length, None, num_computed=length, tables=tables))

    def _plan(self, chunks: tuple[Chunk, ...]) -> ForwardBatch:
        def extend() -> bool:
            return all(self._tables.extend(chunk.sequence, chunk.end) for chunk in chunks)

        for _, sequence, start, _, _ in chunks:
            sequence.tokens[start:] = [0]  # the model is given the ids by its caller
        self._with_room(extend)
        self._counters.peak_blocks = max(self._counters.peak_blocks, self.num_blocks)
        self._counters.peak_running = max(self._counters.peak_running, len(chunks))
        if not can_persist(self._kv_cache):
            return build_batch(chunks, self._kv_cache, self._scratch)
        kept, self._last_batch = self._last_batch, None
        if kept is None or not kept.advance(chunks):
            kept = PersistentBatch(chunks, self._kv_cache, self._scratch)
        self._last_batch = kept
        return kept.batch

    def _with_room(self, take: Callable[[], bool]) -> None:
        try:
            if take():
                return
            for other in budget.other_owners(self):
                other.reclaim()
            if not take():
                limit = describe_limit(self._options)
                raise CapacityError(f"with hooks or hidden states, all rows decode at once, but {limit}, or pass fewer")
        finally:
            self._apply_moves()

    def _apply_moves(self) -> None:
        if moves := self._tables.moves:
            self._tables.moves = []
            self._kv_cache.apply(moves)

    def _batch_of(self, layer: int, counts: list[int]) -> Batch:
        """Only its slots are of use."""
        group, size, slots = self._kv_cache.places[layer][0], self._tables.spec.block_size, []
        for sequence, count in zip(self._group.sequences, counts, strict=True):
            places = np.arange(sequence.num_computed - count, sequence.num_computed)
            slots.append(np.array(sequence.tables[group], np.int32)[places // size] * size + places % size)
        on_host = torch.from_numpy(np.concatenate(slots).astype(np.int32))
        on_device, total = upload(on_host, self.layers[layer].spec.device), len(on_host)
        host = Batch(on_host[:0], on_host[:0], on_host[:0], on_host, size, total, total)
        return Batch(on_device[:0], on_device[:0], on_device[:0], on_device, size, total, total, host=host)

    def _state_slots(self, layer: int) -> Tensor:
        blocks = [sequence.tables[-1][0] for sequence in self._group.sequences]
        return upload(blocks, self.layers[layer].spec.device, torch.int32)
