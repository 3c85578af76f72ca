"""Replays decode steps from CUDA graphs: one launch in place of hundreds.

A graph fixes every shape and address. So steps are padded into buckets, and their inputs go through a static buffer.
The kernels find the pool through a table of addresses, so graphs last while it grows and shrinks.
"""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hf_paged.core.blocks import ceil_div
from hf_paged.core.types import Chunk
from hf_paged.engine.cuda.capture import HostSyncError, capture
from hf_paged.engine.forward_batch import BatchKey, Model, make_batch, pack
from hf_paged.engine.memory.kv_cache import KVCache
from hf_paged.errors import is_out_of_memory

logger = logging.getLogger("hf_paged")
MIN_TOKENS = 1024
MAX_FAILURES = 3  # one may be a router that rounding has flipped
TOLERANCE = {torch.float16: 0.02, torch.bfloat16: 0.1}  # sums by atomics round differently at each run


def bucket(rows: int, width: int, block_size: int) -> tuple[int, int]:
    """Rows cost arithmetic, so their steps are fine. A wide table costs next to nothing, so those are coarse."""
    rows = 1 << (rows - 1).bit_length() if rows <= 16 else ceil_div(rows, 16) * 16
    return rows, max(MIN_TOKENS // block_size, 1 << (width - 1).bit_length())


def _as_rows(chunk: Chunk) -> list[Chunk]:
    """A layer writes all its KV before it attends, so each draft can be verified as a decoding row of its own."""
    if not chunk.has_drafts:
        return [chunk]
    return [chunk._replace(start=place, end=place + 1, num_logits=1) for place in range(chunk.start, chunk.end)]


@dataclass
class Graph:
    buffer: Tensor
    output: Tensor
    replay: Callable[[], object]


@dataclass
class ModelGraphs:
    addresses: list[int]  # of the weights that they read
    by_shape: dict[tuple[int, int], Graph | None] = field(default_factory=dict)  # None where steps run eagerly
    deferred: list[tuple[int, int]] = field(default_factory=list)  # shapes whose capture ran out of memory
    output: Tensor | None = None  # of the largest graph; the smaller ones use its first rows

    def find(self, rows: int, width: int) -> tuple[int, int] | None:
        return min((shape for shape in self.by_shape if shape[0] == rows and shape[1] >= width), default=None)


class DecodeGraphs:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._failures: WeakKeyDictionary[Model, int] = WeakKeyDictionary()
        self._has_told_of_syncs = False
        self.clear()

    def clear(self) -> None:
        self.graphs: WeakKeyDictionary[Model, ModelGraphs] = WeakKeyDictionary()

    def retry_deferred(self) -> None:
        for graphs in self.graphs.values():
            while graphs.deferred:
                del graphs.by_shape[graphs.deferred.pop()]

    def replay(
        self, batch_key: BatchKey, chunks: tuple[Chunk, ...], kv_cache: KVCache, pending: Tensor | None, num_queued: int
    ) -> Tensor | None:
        """Return the step's logits, or None if it has no graph. `num_queued` rows may come to share a step."""
        chunks = tuple(row for chunk in chunks for row in _as_rows(chunk))
        # Autocast would keep casts of the weights from one capture to the next.
        is_decode = all(c.end - c.start == c.num_logits == 1 for c in chunks)
        if kv_cache.tables.spec.recurrent:  # a graph reads each row's state
            is_decode &= all(chunk.start for chunk in chunks)
        is_decode &= not any(c.sequence.media and c.start < c.sequence.num_prompt_tokens for c in chunks)
        if batch_key.autocast or batch_key.model.has_dropout or not is_decode:
            return None
        if self._failures.get(batch_key.model, 0) >= MAX_FAILURES:
            return None
        addresses, size = batch_key.model.addresses(), kv_cache.tables.spec.block_size
        if (graphs := self.graphs.get(batch_key.model)) is None or graphs.addresses is not addresses:
            graphs = self.graphs[batch_key.model] = ModelGraphs(addresses)
        rows, width = bucket(len(chunks), max(len(t) for chunk in chunks for t in chunk.sequence.tables), size)
        if graphs.find(rows, width) is None:
            # A batch passes through all the smaller buckets as it drains. The largest goes first, so that the others
            # fit in its memory.
            counts = {bucket(count, width, size)[0] for count in range(1, max(rows, num_queued) + 1)}
            for count in sorted(counts, reverse=True):
                if graphs.find(count, width) is None:
                    try:
                        graphs.by_shape[count, width] = self._capture(
                            batch_key, chunks, kv_cache, pending, (count, width)
                        )
                    except Exception as error:
                        if not self._excuse(error, graphs, (count, width)):
                            self._count_failure(batch_key.model, error)
                            return None
        shape = graphs.find(rows, width)
        if shape is None or (graph := graphs.by_shape[shape]) is None:
            return None
        pack(chunks, kv_cache.tables, batch_key.model, shape).upload(self._device, graph.buffer, pending)
        graph.replay()
        return graph.output[: len(chunks)].clone()

    def _capture(
        self,
        batch_key: BatchKey,
        chunks: tuple[Chunk, ...],
        kv_cache: KVCache,
        pending: Tensor | None,
        shape: tuple[int, int],
    ) -> Graph:
        """Capture on padding alone, and check on the step's own rows, so that anything the graph has frozen shows."""
        graphs, padding = self.graphs[batch_key.model], pack((), kv_cache.tables, batch_key.model, shape)
        buffer = padding.upload(self._device)

        def forward() -> Tensor:
            return batch_key.run(make_batch(padding, {self._device: padding.split(buffer)}, kv_cache, {}, static=True))

        if graphs.output is None or len(graphs.output) < shape[0]:
            graphs.output = torch.empty_like(forward())
        output = graphs.output[: shape[0]]
        replay = capture(lambda: output.copy_(forward()), self._device)

        chunks = chunks[: shape[0]]
        pack(chunks, kv_cache.tables, batch_key.model, shape).upload(self._device, buffer, pending)
        with kv_cache.keeping_states(chunks):
            replay()
        with kv_cache.keeping_states(chunks):
            actual, expected = output[: len(chunks)].float(), forward()[: len(chunks)].float()
        errors = torch.where(actual == expected, 0.0, actual - expected).norm(dim=-1)
        if not (errors / expected.nan_to_num(0, 0, 0).norm(dim=-1)).median() <= TOLERANCE.get(output.dtype, 1e-3):
            raise RuntimeError("a replay differs from the eager step")
        return Graph(buffer, output, replay)

    def _excuse(self, error: Exception, graphs: ModelGraphs, shape: tuple[int, int]) -> bool:
        """Let steps of this shape run eagerly, if the error says nothing of other shapes."""
        if is_out_of_memory(error):
            graphs.deferred.append(shape)
        elif not isinstance(error, HostSyncError):
            return False
        elif not self._has_told_of_syncs:
            self._has_told_of_syncs = True
            logger.warning(
                "hf_paged: decoding %d rows without CUDA graphs, as the model's forward waits for the GPU (%s). "
                "Results are the same; larger batches hide the cost",
                *(shape[0], error),
            )
        graphs.by_shape[shape] = None
        return True

    def _count_failure(self, model: Model, error: Exception) -> None:
        self._failures[model] = self._failures.get(model, 0) + 1
        if self._failures[model] == MAX_FAILURES:
            del self.graphs[model]
            message = f"hf_paged: decoding without CUDA graphs, as capturing one failed: {error}"
            warnings.warn(message.splitlines()[0], RuntimeWarning, stacklevel=2)
