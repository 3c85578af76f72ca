"""Replays steps from CUDA graphs: one launch in place of hundreds.

A graph fixes every shape and address. So steps are padded into buckets, and their inputs go through a static buffer.
The kernels find the pool through a table of addresses, so graphs last while it grows and shrinks.
"""

import functools
import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hf_paged.core.types import Chunk
from hf_paged.engine.cuda.buckets import Buckets, as_rows
from hf_paged.engine.cuda.capture import HostSyncError, capture, fresh_casts, keeping_random_state
from hf_paged.engine.forward_batch import AutocastState, BatchKey, Bucket, Model, StaticTables, make_batch, pack
from hf_paged.engine.memory.kv_cache import KVCache
from hf_paged.errors import is_out_of_memory

logger = logging.getLogger("hf_paged")
MAX_FAILURES = 3  # one may be a router that rounding has flipped
TOLERANCE = {torch.float16: 0.02, torch.bfloat16: 0.1}  # sums by atomics round differently at each run


@dataclass
class CapturedGraph:
    buffer: Tensor
    tables: StaticTables
    output: Tensor
    replay: Callable[[], object]


@dataclass
class Family:
    """The graphs of one model under one state of autocast."""

    by_bucket: dict[Bucket, CapturedGraph | None] = field(default_factory=dict)  # None where steps run eagerly
    deferred: list[Bucket] = field(default_factory=list)  # whose capture ran out of memory
    rehearsed: set[bool] = field(default_factory=set)  # by `Bucket.is_decode`
    output: Tensor | None = None  # of the largest graph; later, smaller ones use its first rows


@dataclass
class ModelGraphs:
    addresses: int  # of the weights that they read
    families: dict[AutocastState, Family] = field(default_factory=dict)


class StepGraphs:
    def __init__(self, device: torch.device, buckets: Buckets) -> None:
        self._device, self._buckets = device, buckets
        self._failures: WeakKeyDictionary[Model, int] = WeakKeyDictionary()
        self._has_told_of_syncs = False
        self.clear()

    def clear(self) -> None:
        self.graphs: WeakKeyDictionary[Model, ModelGraphs] = WeakKeyDictionary()

    def retry_deferred(self) -> None:
        for family in (family for graphs in self.graphs.values() for family in graphs.families.values()):
            while family.deferred:
                del family.by_bucket[family.deferred.pop()]

    def replay(
        self, batch_key: BatchKey, chunks: tuple[Chunk, ...], kv_cache: KVCache, pending: Tensor | None
    ) -> Tensor | None:
        """Return the step's logits, or None if it has no graph. A bucket is captured when a step first needs it."""
        rows = as_rows(chunks)
        if self._failures.get(batch_key.model, 0) >= MAX_FAILURES or (bucket := self._buckets.find(rows)) is None:
            return None
        family = self._family(batch_key)
        if bucket not in family.by_bucket:
            try:
                with keeping_random_state(self._device, batch_key.model.has_dropout):
                    family.by_bucket[bucket] = self._capture(batch_key, rows, kv_cache, pending, bucket, family)
            except Exception as error:
                if not self._excuse(error, family, bucket):
                    self._count_failure(batch_key.model, error)
                return None
        if (graph := family.by_bucket[bucket]) is None:
            return None
        pack(rows, kv_cache.tables, batch_key.model, graph.tables).upload(self._device, graph.buffer, pending)
        graph.replay()
        return graph.output[: sum([row.num_logits for row in rows])].clone()

    def _family(self, batch_key: BatchKey) -> Family:
        addresses = batch_key.model.addresses()
        if (graphs := self.graphs.get(batch_key.model)) is None or graphs.addresses != addresses:
            graphs = self.graphs[batch_key.model] = ModelGraphs(addresses)
        return graphs.families.get(batch_key.autocast) or graphs.families.setdefault(batch_key.autocast, Family())

    def _capture(
        self,
        batch_key: BatchKey,
        rows: tuple[Chunk, ...],
        kv_cache: KVCache,
        pending: Tensor | None,
        bucket: Bucket,
        family: Family,
    ) -> CapturedGraph:
        """Capture on padding alone, and check on the step's own rows, so that anything the graph has frozen shows."""
        model, device, tables = batch_key.model, self._device, StaticTables(bucket)
        padding = pack((), kv_cache.tables, model, tables)
        buffer = padding.upload(device)

        def forward() -> Tensor:
            batch = make_batch(padding, {device: padding.split(buffer)}, kv_cache, {}, static=True)
            with fresh_casts():
                return batch_key.run(batch)

        def forward_into_output() -> None:
            logits = forward()
            if family.output is None or len(family.output) < len(logits):  # in the run before the capture
                family.output = logits.new_empty(1 << (len(logits) - 1).bit_length(), logits.shape[1])
            family.output[: len(logits)].copy_(logits)

        replay = capture(forward_into_output, device, bucket.is_decode in family.rehearsed, model.has_dropout)
        family.rehearsed.add(bucket.is_decode)
        assert family.output is not None

        checked = tuple(row._replace(num_logits=1) for row in rows)
        pack(checked, kv_cache.tables, model, tables).upload(device, buffer, pending)
        with kv_cache.keeping_states(rows), keeping_random_state(device, model.has_dropout):
            replay()
        with kv_cache.keeping_states(rows):
            _check_replay(family.output[: len(rows)], forward()[: len(rows)])
        return CapturedGraph(buffer, tables, family.output, replay)

    def _excuse(self, error: Exception, family: Family, bucket: Bucket) -> bool:
        """Let the steps of this bucket run eagerly, if the error says nothing of other buckets."""
        if is_out_of_memory(error):
            family.deferred.append(bucket)
        elif not isinstance(error, HostSyncError):
            return False
        elif not self._has_told_of_syncs:
            self._has_told_of_syncs = True
            logger.warning(
                "hf_paged: steps of %d tokens run without CUDA graphs, as the model's forward waits for the GPU (%s). "
                "Results are the same; larger batches hide the cost",
                *(bucket.tokens, error),
            )
        family.by_bucket[bucket] = None
        return True

    def _count_failure(self, model: Model, error: Exception) -> None:
        self._failures[model] = self._failures.get(model, 0) + 1
        if model.has_dropout or self._failures[model] == MAX_FAILURES:  # a failure locks the state that they draw from
            del self.graphs[model]
        if self._failures[model] == MAX_FAILURES:
            message = f"hf_paged: decoding without CUDA graphs, as capturing one failed: {error}"
            warnings.warn(message.splitlines()[0], RuntimeWarning, stacklevel=2)


def make_graphs(kv_cache: KVCache, is_alone: bool) -> StepGraphs | None:
    """For a model on a GPU. If it can have none, its user learns why."""
    eager = [layer.backend.name for layer in kv_cache.layers if not layer.backend.capturable]
    if is_alone and not eager:
        return StepGraphs(kv_cache.devices[0], Buckets(kv_cache))
    _tell(f"backend {eager[0]!r} plans each step on the host" if eager else "the model lies on several devices")
    return None


@functools.cache
def _tell(cause: str) -> None:
    logger.warning(
        "hf_paged: steps run without CUDA graphs, as %s. Results are the same; larger batches hide the cost", cause
    )


def _check_replay(replayed: Tensor, eager: Tensor) -> None:
    actual, expected = replayed.float(), eager.float()
    errors = torch.where((actual == expected) | (actual.isnan() & expected.isnan()), 0.0, actual - expected).norm(
        dim=-1
    )
    sizes = expected.nan_to_num(0, 0, 0).norm(dim=-1).clamp_min(1e-30)
    if not (errors / sizes).median() <= TOLERANCE.get(replayed.dtype, 1e-3):
        raise RuntimeError("a replay differs from the eager step")
