"""Packs the chunks of a step into the tensors that a model and its kernels read."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, Self, cast

import numpy as np
import torch
from torch import Tensor

from hf_paged.core.blocks import ceil_div
from hf_paged.core.tables import BlockTables
from hf_paged.core.types import NO_BLOCK, Chunk
from hf_paged.engine.cuda.transfer import upload
from hf_paged.engine.media import Media
from hf_paged.engine.memory.kv_cache import KVCache
from hf_paged.engine.memory.layer_group import HOST
from hf_paged.kernels.interface import Batch, LayerKV, Scoring

AutocastState = tuple[tuple[str, torch.dtype], ...]  # the device types that autocast, each with its dtype


@dataclass(frozen=True)
class ForwardBatch:
    """One packed forward: the new tokens of all sequences, end to end, with no padding."""

    input_ids: Tensor  # [1, T]
    position_ids: Tensor  # [1, T], or [axes, 1, T]
    logit_indices: Tensor  # the packed tokens whose logits are wanted
    host_logit_indices: list[int]
    adapters: Tensor  # [T]: each token's `Sequence.adapter`, if the model mixes them
    batches: dict[tuple[int, torch.device], Batch]  # by layer group and device
    kv_cache: KVCache
    scratch: dict[Any, Any]  # for the model's use; emptied whenever the engine idles
    embedded: tuple[tuple[Tensor, Tensor], ...] = ()  # for each depth of `Embeddings`: packed tokens, and their vectors
    plans: dict[Any, Any] = field(default_factory=dict)  # for the model's use; emptied when a pool moves

    def layer(self, index: int) -> tuple[LayerKV, Batch]:
        layer_group, _ = self.kv_cache.places[index]
        return self.kv_cache.kv(index), self.batches[layer_group, self.kv_cache.layers[index].spec.device]

    def attend(self, index: int, query: Tensor, new: tuple[Tensor, Tensor] | None, scoring: Scoring) -> Tensor:
        """Store the `new` keys and values in a layer, and attend over it. All are `[T, heads, dim]`."""
        backend = self.kv_cache.layers[index].backend
        kv, batch = self.layer(index)
        if new is not None:
            backend.write(kv, *new, batch)
        return backend.attend(query, kv, batch, scoring)


class Model(Protocol):
    """All that the engine knows of a model."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int | None:
        """The size of a learned position table."""

    @property
    def num_axes(self) -> int:
        """Of a position, or 0 if that is a plain number."""

    @property
    def mixes_adapters(self) -> bool: ...

    @property
    def has_dropout(self) -> bool:
        """If so, each row draws its own, and shares no KV with a row that has the same tokens."""

    def is_invariant(self, autocast: AutocastState) -> bool:
        """Whether a row's logits have the same bits, whatever else is in its step and however its KV came about."""

    def addresses(self) -> int:
        """A number that stays the same for as long as none of its parameters moves."""

    def __call__(self, batch: ForwardBatch) -> Tensor:
        """Return `[len(batch.logit_indices), vocabulary]`."""


@dataclass(frozen=True)
class BatchKey:
    """What requests must have in common to share a forward: the model, and the autocast state of their threads."""

    model: Model
    autocast: AutocastState = ()

    @property
    def is_invariant(self) -> bool:
        return self.model.is_invariant(self.autocast)

    def run(self, batch: ForwardBatch) -> Tensor:
        with autocast_as(self.autocast, {device.type for _, device in batch.batches}):
            return self.model(batch)


def autocast_state(kinds: Iterable[str]) -> AutocastState:
    """Read this thread's autocast state on these device types."""
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind))


def autocast_as(state: AutocastState, kinds: Iterable[str]) -> ExitStack:
    """Enter another thread's autocast state on these device types."""
    stack, dtypes = ExitStack(), dict(state)
    for kind in kinds:
        if kind in dtypes or torch.is_autocast_enabled(kind):
            stack.enter_context(torch.autocast(kind, dtypes.get(kind), enabled=kind in dtypes))
    return stack


class Bucket(NamedTuple):
    """The fixed shape that a step is padded to. Padding writes and sees nothing."""

    tokens: int
    rows: int
    width: int  # blocks in a row's table
    is_decode: bool  # each row has one token. Otherwise one row takes all the padding, and the rows after it are empty

    def padding(self, sizes: list[int]) -> list[int]:
        """The sizes of the rows that follow these."""
        spare = self.rows - len(sizes)
        return [1] * spare if self.is_decode else [self.tokens - sum(sizes), *[0] * spare][:spare]


class StaticTables:
    """The block tables of a bucket. From one step to the next, few of their rows change, and only those are written."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self._groups: dict[int, tuple[np.ndarray, list[list[int]]]] = {}

    def update(self, group: int, tables: list[list[int]]) -> np.ndarray:
        """Rows past the given ones keep what they held, which padding does not read."""
        _, rows, width, _ = self.bucket
        if group not in self._groups:
            self._groups[group] = np.full((rows, width), NO_BLOCK, np.int32), [[]] * rows
        blocks, held = self._groups[group]
        for row, table in enumerate(tables):
            if table != held[row]:
                blocks[row] = NO_BLOCK
                blocks[row, : len(table)] = held[row] = table[:]
        return blocks


@dataclass(frozen=True)
class Packing:
    # Token ids, positions, logit indices, query starts and adapters; then each group's lengths, tables and slots.
    arrays: list[np.ndarray]
    max_query_len: int
    groups: list[tuple[int, int]]  # the longest context of each, and the prefix that all rows share

    @property
    def offsets(self) -> list[int]:
        """Each array starts on a 16-byte boundary, as kernels like it."""
        return [0, *accumulate(ceil_div(array.size, 4) * 4 for array in self.arrays)]

    def upload(self, device: torch.device, into: Tensor | None = None, pending: Tensor | None = None) -> Tensor:
        """Copy the arrays to a device in one transfer.

        A token id of `-1 - i` stands for `pending[i]`, which is on the device and not yet known to the host.
        """
        on_gpu, offsets = device.type == "cuda", self.offsets
        staged = torch.zeros(offsets[-1], dtype=torch.int32, device="cpu", pin_memory=on_gpu)
        memory = staged.numpy()
        for array, offset in zip(self.arrays, offsets, strict=False):
            memory[offset : offset + array.size] = array.ravel()
        buffer = staged.to(device, non_blocking=on_gpu) if into is None else into.copy_(staged, non_blocking=on_gpu)
        if pending is not None:
            ids = buffer[: self.arrays[0].size]
            # A row that is about to fail has no valid token, and any will do for it.
            ids.copy_(torch.where(ids < 0, pending.clamp_min(0)[(-1 - ids).clamp_min(0)], ids))
        return buffer

    def tensors(self, device: torch.device, pending: Tensor | None = None) -> "PackedTensors":
        if device.type == "cpu" and pending is None:
            return PackedTensors.of(list(map(torch.from_numpy, self.arrays)))
        return self.split(self.upload(device, pending=pending))

    def split(self, buffer: Tensor) -> "PackedTensors":
        pairs = zip(self.arrays, self.offsets, strict=False)
        return PackedTensors.of([buffer[start : start + array.size].view(array.shape) for array, start in pairs])


class PackedTensors(NamedTuple):
    input_ids: Tensor
    position_ids: Tensor
    logit_indices: Tensor
    query_starts: Tensor
    adapters: Tensor
    layer_groups: list[tuple[Tensor, ...]]  # the context lengths, block tables and slots of each

    @classmethod
    def of(cls, tensors: list[Tensor]) -> Self:
        input_ids, position_ids, logit_indices, query_starts, adapters, *rest = tensors
        layer_groups = [tuple(rest[start : start + 3]) for start in range(0, len(rest), 3)]
        return cls(input_ids, position_ids, logit_indices, query_starts, adapters, layer_groups)


def pack(chunks: tuple[Chunk, ...], tables: BlockTables, model: Model, static: StaticTables | None = None) -> Packing:
    """Lay chunks end to end, as integer arrays that go to a device in one transfer. `static` pads to its bucket."""
    sizes = [chunk.end - chunk.start for chunk in chunks]
    padding = static.bucket.padding(sizes) if static else []
    starts = [0, *accumulate(sizes + padding)]
    wanted = [index for c, end in zip(chunks, starts[1:], strict=False) for index in range(end - c.num_logits, end)]
    spare_tokens, spare_rows = sum(padding), [0] * len(padding)
    adapters = [chunk.sequence.adapter for chunk in chunks] + spare_rows if model.mixes_adapters else None
    arrays: list[list[int] | np.ndarray] = [
        [token for chunk in chunks for token in input_tokens(chunk)] + [0] * spare_tokens,
        [position for _, _, start, end, _ in chunks for position in range(start, end)] + [0] * spare_tokens,
        wanted + [0] * (static.bucket.rows - len(wanted) if static else 0),
        starts,
        np.repeat(adapters, sizes + padding) if adapters else [],
    ]
    if model.num_axes:
        positions = arrays[1] = np.tile(arrays[1], (model.num_axes, 1))
        for (_, sequence, start, end, _), offset in zip(chunks, starts, strict=False):
            if sequence.media is not None:
                positions[:, offset : offset + end - start] += cast(Media, sequence.media).shifts(start, end)
    groups, size = [], tables.spec.block_size
    for group in range(len(tables.kv_pools)):
        own = [chunk.sequence.tables[group] for chunk in chunks]
        pasts = [tables.place(sequence, group, start) for _, sequence, start, _, _ in chunks]
        lengths = [past + new for past, new in zip(pasts, sizes, strict=True)]
        spans = zip(own, pasts, lengths, strict=True)
        slots = [
            table[place // size] * size + place % size for table, first, end in spans for place in range(first, end)
        ]
        if static:
            blocks = static.update(group, own)
            groups.append((static.bucket.width * size, 0))
        else:
            blocks = _side_by_side(own)
            groups.append((max(lengths), _shared_blocks(blocks[:, : min(pasts) // size]) * size))
        arrays += [lengths + spare_rows, blocks, slots + [-1] * spare_tokens]
    if tables.spec.recurrent:
        slots = [chunk.sequence.tables[-1][0] for chunk in chunks] + [NO_BLOCK] * len(padding)
        arrays += [[chunk.end for chunk in chunks] + spare_rows, np.array(slots)[:, None], slots]
        groups.append((0, 0))
    longest = (1 if static.bucket.is_decode else static.bucket.tokens) if static else max(sizes)
    return Packing([np.asarray(array, dtype=np.int32) for array in arrays], longest, groups)


def _side_by_side(tables: list[list[int]]) -> np.ndarray:
    blocks = np.full((len(tables), max(map(len, tables))), NO_BLOCK, np.int32)
    for row, table in enumerate(tables):
        blocks[row, : len(table)] = table
    return blocks


def input_tokens(chunk: Chunk) -> list[int]:
    """What the model reads: the chunk's known tokens, and then its drafts."""
    _, sequence, start, end, _ = chunk
    known = sequence.tokens
    if end <= len(known):
        return known[start:end]
    return [*known[start:], *sequence.drafts[max(0, start - len(known)) : end - len(known)]]


def _shared_blocks(blocks: np.ndarray) -> int:
    """How many leading blocks all rows have in common."""
    if len(blocks) < 2 or not blocks.size or blocks[0, 0] == NO_BLOCK or blocks[0, 0] != blocks[-1, 0]:
        return 0
    return int((blocks == blocks[0]).all(axis=0).cumprod().sum())


def build_batch(
    chunks: tuple[Chunk, ...], kv_cache: KVCache, scratch: dict[Any, Any], pending: Tensor | None = None
) -> ForwardBatch:
    """Pack chunks, and upload them as a batch."""
    packing = pack(chunks, kv_cache.tables, cast(BatchKey, chunks[0].group.batch_key).model)
    tensors = {device: packing.tensors(device, pending) for device in kv_cache.devices}
    return make_batch(packing, tensors, kv_cache, scratch, embedded=_embedded(chunks))


def _embedded(chunks: tuple[Chunk, ...]) -> tuple[tuple[Tensor, Tensor], ...]:
    depths: dict[int, list[tuple[np.ndarray, Tensor]]] = {}
    offset = 0
    for _, sequence, start, end, _ in chunks:
        media = cast(Media | None, sequence.media)
        if media is not None and start <= media.places[-1]:
            span = media.span(start, end)
            for depth, vectors in enumerate(media.embeddings.vectors[:, span]):
                depths.setdefault(depth, []).append((media.places[span] + offset - start, vectors))
        offset += end - start
    parts = (zip(*pairs, strict=True) for pairs in depths.values())
    return tuple((upload(np.concatenate(places), vectors[0].device), torch.cat(vectors)) for places, vectors in parts)


def make_batch(
    packing: Packing,
    on_devices: dict[torch.device, PackedTensors],
    kv_cache: KVCache,
    scratch: dict[Any, Any],
    static: bool = False,
    embedded: tuple[tuple[Tensor, Tensor], ...] = (),
) -> ForwardBatch:
    """Build a batch from the packing as uploaded to each device. The model's input goes to the first.

    `static` tensors will hold other steps' numbers later, so their batches get no copy on the host.
    """

    def batch(tensors: PackedTensors, layer_group: int, host: Batch | None = None) -> Batch:
        context_lens, block_tables, slots = tensors.layer_groups[layer_group]
        sizes = kv_cache.tables.spec.block_size, packing.max_query_len, *packing.groups[layer_group]
        return Batch(tensors.query_starts, context_lens, block_tables, slots, *sizes, host)

    first = next(iter(on_devices.values()))
    on_host = first if first.input_ids.is_cpu else packing.tensors(HOST)
    batches = {}
    for device, tensors in on_devices.items():
        for layer_group in range(len(packing.groups)):
            host = None if static or device.type == "cpu" else batch(on_host, layer_group)
            batches[layer_group, device] = batch(tensors, layer_group, host)
    inputs = first.input_ids.long()[None], first.position_ids.long().unsqueeze(-2), first.logit_indices.long()
    return ForwardBatch(*inputs, on_host.logit_indices.tolist(), first.adapters, batches, kv_cache, scratch, embedded)
