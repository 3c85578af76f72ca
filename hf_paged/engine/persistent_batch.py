"""Keeps the batch of a decode step, so that the next step of the same rows only writes what has changed."""

import weakref
from dataclasses import replace
from typing import Any, cast

from hf_paged.core.types import Chunk
from hf_paged.engine.forward_batch import BatchKey, make_batch, pack
from hf_paged.engine.memory.kv_cache import KVCache
from hf_paged.engine.memory.layer_group import HOST
from hf_paged.kernels.interface import LayerKV


def can_persist(kv_cache: KVCache) -> bool:
    """Eviction gives a token another place than its position."""
    return not kv_cache.tables.spec.kv_budget and all(layer.backend.advances for layer in kv_cache.layers)


def is_decode(chunks: tuple[Chunk, ...]) -> bool:
    """Whether each chunk is the last token of its sequence, and no part of an image."""
    return all(
        start + 1 == end == len(sequence.tokens)
        and num_logits
        and (not sequence.media or end > sequence.num_prompt_tokens)
        for _, sequence, start, end, num_logits in chunks
    )


class PersistentBatch:
    """The batch of a decode step on the CPU. Its tensors, and the kernels' plans for it, move on in place."""

    def __init__(self, chunks: tuple[Chunk, ...], kv_cache: KVCache, scratch: dict[Any, Any]) -> None:
        self._key, self._block_size = cast(BatchKey, chunks[0].group.batch_key), kv_cache.tables.spec.block_size
        packing = pack(chunks, kv_cache.tables, self._key.model)
        _, self._positions, _, _, _, *rest = packing.arrays  # the batch's tensors are views of the rest
        self._lengths, self._blocks, self._slots = rest[::3], rest[1::3], rest[2::3]  # by layer group
        packing = replace(packing, groups=[(blocks.shape[1] * self._block_size, 0) for blocks in self._blocks])
        self.batch = make_batch(packing, {HOST: packing.tensors(HOST)}, kv_cache, scratch)
        self._inputs = self.batch.input_ids.numpy(), self.batch.position_ids.numpy()
        self._rows = [(chunk.sequence, chunk.end) for chunk in chunks]
        self._tables = [[table[:] for table in chunk.sequence.tables] for chunk in chunks]
        self._pools: list[weakref.ref[LayerKV]] = []  # as the batch's plans know them

    def advance(self, chunks: tuple[Chunk, ...]) -> bool:
        """Become the batch of a decode step that follows this one. After a False, it is of no further use."""
        kv_cache = self.batch.kv_cache
        if self._rows != [(chunk.sequence, chunk.start) for chunk in chunks] or chunks[0].group.batch_key != self._key:
            return False
        if not all(map(self._advance_row, range(len(chunks)), chunks)):
            return False
        self._rows = [(chunk.sequence, chunk.end) for chunk in chunks]
        self._positions += 1
        input_ids, position_ids = self._inputs
        input_ids[0], position_ids[..., 0, :] = [chunk.sequence.tokens[-1] for chunk in chunks], self._positions
        for lengths in self._lengths:
            lengths += 1
        if (pools := [weakref.ref(memory.kv[0]) for memory in kv_cache.groups]) != self._pools:
            self._pools = pools
            self.batch.plans.clear()
        return all(map(kv_cache.layers[0].backend.advance, self.batch.batches.values()))

    def _advance_row(self, row: int, chunk: Chunk) -> bool:
        """A row's tables may gain a block, and must otherwise be as they were."""
        column, offset = divmod(chunk.start, self._block_size)
        tables, held = chunk.sequence.tables, self._tables[row]
        for group in range(len(self.batch.kv_cache.tables.kv_pools)):
            block = tables[group][column]
            if column == len(held[group]):
                if column == self._blocks[group].shape[1]:
                    return False
                held[group].append(block)
                self._blocks[group][row, column] = block
            self._slots[group][row] = block * self._block_size + offset
        return held == tables
