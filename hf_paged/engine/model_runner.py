"""Runs the steps that the scheduler plans: it owns the KV cache, and retries in halves when memory runs out."""

import sys
from collections import abc
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from hf_paged.core.blocks import ceil_div
from hf_paged.core.scheduler import Scheduler
from hf_paged.core.types import Chunk
from hf_paged.engine.cuda.graphs import make_graphs
from hf_paged.engine.forward_batch import BatchKey, build_batch, input_tokens
from hf_paged.engine.memory.budget import Account
from hf_paged.engine.memory.capacity import Capacity
from hf_paged.engine.memory.kv_cache import KVCache, cache_spec
from hf_paged.engine.memory.layer_group import Layer
from hf_paged.engine.memory.pressure import MemoryPressure, halves
from hf_paged.engine.memory.virtual import VirtualKVCache
from hf_paged.engine.persistent_batch import PersistentBatch, can_persist, is_decode
from hf_paged.engine.ranks import World
from hf_paged.errors import StateLostError
from hf_paged.options import Options

T = TypeVar("T")
R = TypeVar("R")
Chunks = tuple[Chunk, ...]

MAX_BATCH_TOKENS = {"cpu": 512}
MAX_BATCH_TOKENS_ELSEWHERE = 4096
OVERLAPPED_DEVICES = {"cuda"}  # where the host plans the next step while this one still runs


class ModelRunner:
    def __init__(
        self, layers: abc.Sequence[Layer], options: Options, account: Account, world: World, use_graphs: bool = True
    ) -> None:
        self.layers, self.options, self.account, self.world = layers, options, account, world
        self.spec = cache_spec(layers, options)
        self.kv_cache = self._new_kv_cache()
        self.devices = self.kv_cache.devices
        device, is_alone = self.devices[0], len(self.devices) == world.size == 1
        self.max_batch_tokens = options.max_batch_tokens or MAX_BATCH_TOKENS.get(
            device.type, MAX_BATCH_TOKENS_ELSEWHERE
        )
        takes_whole_prompts = self.spec.recurrent is not None and not self.spec.recurrent.resumes
        max_tokens = sys.maxsize if takes_whole_prompts else self.max_batch_tokens
        self.pressure = MemoryPressure(account, max_tokens, options.running_limit)
        self.overlaps = is_alone and device.type in OVERLAPPED_DEVICES
        self.graphs = make_graphs(self.kv_cache, is_alone) if use_graphs and device.type == "cuda" else None
        self._scratch: dict[object, Any] = {}
        self._persists = can_persist(self.kv_cache)
        self._last_batch: PersistentBatch | None = None

    @property
    def capacity(self) -> Capacity:
        return Capacity(self.spec, self.options, [memory.allocation.unit for memory in self.kv_cache.groups])

    def run(self, chunks: Chunks, pending: Tensor | None = None) -> Tensor:
        """Compute the chunks, and return the wanted logits. `pending` has the tokens that placeholders stand for."""
        batch_key = cast(BatchKey, chunks[0].group.batch_key)

        def forward(part: Chunks) -> Tensor:
            self.world.agree("the tokens of a step", lambda: [(input_tokens(chunk), chunk.start) for chunk in part])
            with self.world.bounded():
                if self.graphs is not None:
                    logits = self.graphs.replay(batch_key, part, self.kv_cache, pending)
                    if logits is not None:
                        return logits
                kept, self._last_batch = self._last_batch, None
                if not (self._persists and pending is None and is_decode(part)):
                    return batch_key.run(build_batch(part, self.kv_cache, self._scratch, pending))
                if kept is None or not kept.advance(part):
                    kept = PersistentBatch(part, self.kv_cache, self._scratch)
                logits = batch_key.run(kept.batch)
                self._last_batch = kept
                return logits

        # A chunk reads only what earlier ones have written, and writing its KV again does no harm.
        parts = self.pressure.forwards.run(forward, chunks, self._note_out_of_memory, _num_tokens, _split_chunks)
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def in_parts(self, choose: Callable[[abc.Sequence[T]], R], rows: abc.Sequence[T]) -> list[R]:
        """Work on the logits of some rows, a part of them at a time if memory is short."""
        return self.pressure.choices.run(choose, rows, lambda _: self.pressure.cap_pool(), len, halves)

    def trim(self, scheduler: Scheduler) -> None:
        """Give back the memory that an idle engine has no use for, and forget that memory ran out."""
        self._scratch.clear()
        self._last_batch = None
        self.pressure.reset()
        if self.graphs is not None:
            self.graphs.retry_deferred()
        self.kv_cache.shrink(scheduler, keep_prefixes=True)
        for memory in self.kv_cache.groups:
            memory.grows_exactly = False

    def release(self, scheduler: Scheduler) -> None:
        """Give back all memory that no sequence holds."""
        self._clear()
        self.kv_cache.shrink(scheduler, keep_prefixes=False)

    def restart(self) -> None:
        """Go on with an empty KV cache."""
        self._clear()
        for memory in self.kv_cache.groups + self.kv_cache.swaps:
            memory.resize(0)
        self.kv_cache = self._new_kv_cache()

    def _clear(self) -> None:
        self._scratch.clear()
        self._last_batch = None
        if self.graphs is not None:
            self.graphs.clear()

    def _new_kv_cache(self) -> KVCache:
        kind = VirtualKVCache if self.layers[0].backend.contiguous_sequences else KVCache
        return kind(self.layers, self.spec, self.account, self.world, self.options.prefix_cache)

    def _note_out_of_memory(self, error: Exception) -> None:
        self.world.report(error)
        self.pressure.cap_pool()
        if self.spec.recurrent:
            raise StateLostError from None


def _num_tokens(chunks: Chunks) -> int:
    return sum(chunk.end - chunk.start for chunk in chunks)


def _split_chunks(chunks: Chunks) -> tuple[Chunks, Chunks]:
    """Split a step at its middle token."""
    first, second, room = [], [], ceil_div(_num_tokens(chunks), 2)
    for chunk in chunks:
        middle = min(chunk.end, chunk.start + room)
        room -= middle - chunk.start
        if middle > chunk.start:
            first.append(chunk._replace(end=middle, num_logits=max(0, chunk.num_logits - (chunk.end - middle))))
        if middle < chunk.end:
            second.append(chunk._replace(start=middle, num_logits=min(chunk.num_logits, chunk.end - middle)))
    return tuple(first), tuple(second)
