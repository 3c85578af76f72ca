"""The fused operations on the CPU. Whatever the kernels cannot read in place goes to the plain form."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hf_paged.kernels.cpu import backend as attention
from hf_paged.kernels.cpu import library
from hf_paged.kernels.cpu.launch import Workspace, num_threads
from hf_paged.kernels.cpu.native import jobs
from hf_paged.kernels.cpu.native.loader import Kernel
from hf_paged.kernels.cpu.planning import Schedule
from hf_paged.kernels.cpu.tensors import Storages, address, alias, in_memory
from hf_paged.kernels.cpu.tuning import Tuner, torch_linear
from hf_paged.kernels.cpu.weights import (
    UnsuitableError,
    alias_block,
    alias_linear,
    alias_mlp,
    alias_norm,
    block_tensors,
    describe_block,
    describe_linear,
    describe_mlp,
    describe_norm,
    is_plain,
)
from hf_paged.kernels.fused import DecoderBlock, Fusions, GatedMLP, Linear, Norm
from hf_paged.kernels.interface import Batch, LayerKV

MIN_PARALLEL_NORM = 2**14  # elements


class _Block(NamedTuple):
    """A decoder block as the kernels see it, with what keeps its addresses valid."""

    aliases: DecoderBlock
    storages: Storages
    weights: jobs.Weights | None  # None if the kernels cannot read them
    kind: tuple[object, ...] | None  # blocks of one kind differ only in addresses


class _Pool(NamedTuple):
    """The same for one layer's pool."""

    aliases: LayerKV
    storages: Storages
    addresses: tuple[int, ...]  # of the keys and the values
    kind: tuple[object, ...]


class _Step(NamedTuple):
    """What the blocks of one kind share in one forward, so that each only has to fill in its addresses."""

    job: jobs.BlockJob
    space: Workspace
    kernel: Kernel
    heads: int
    schedule: Schedule  # the job points into this and the slots
    slots: Tensor


class CpuFusions(Fusions):
    def __init__(self, backend: attention.CpuBackend) -> None:
        super().__init__(backend)
        self.target = backend.target
        self.dtypes = set(filter(self.target.supports, (torch.float32, torch.float16, torch.bfloat16)))
        self.tuner = Tuner(self.target)
        # A description lasts as long as its key, so it holds a replaced weight no longer than the caller's block lives.
        self.blocks: WeakKeyDictionary[DecoderBlock, _Block] = WeakKeyDictionary()
        self.pools: WeakKeyDictionary[LayerKV, _Pool] = WeakKeyDictionary()

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        x, layer = alias(x), alias_linear(layer)
        try:
            rows, _ = self._shape(x)
            if layer.weight.dtype == x.dtype and not self._prefers_torch(layer, rows):
                return self._native_linear(x, layer, num_threads())
        except UnsuitableError:
            pass
        return torch_linear(x, layer)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        x, norm = alias(x), alias_norm(norm)
        try:
            rows, size = self._shape(x)
            scale = describe_norm(norm, size, x.dtype)
        except UnsuitableError:
            return super().rms_norm(x, norm)
        output = torch.empty_like(x)
        space = Workspace(num_threads() if rows * size >= MIN_PARALLEL_NORM else 1, size)
        job = jobs.NormJob(space.team, scale, rows, address(x), address(output))
        space.run(library.load(self.target, x.dtype).rms_norm, job)
        return output

    def gated_mlp(self, x: Tensor, mlp: GatedMLP) -> Tensor:
        x, mlp = alias(x), alias_mlp(mlp)
        try:
            rows, size = self._shape(x)
            layers = describe_mlp(mlp, size, x.dtype)
        except UnsuitableError:
            return super().gated_mlp(x, mlp)
        if self._prefers_torch(mlp.gate, rows):
            return super().gated_mlp(x, mlp)
        output = x.new_empty(rows, layers.down.outputs)
        room = self._pair_room(x.dtype, rows, max(size, layers.gate.outputs))
        space = Workspace(num_threads(), jobs.PRODUCT_SCRATCH, rows * size, rows * layers.gate.outputs, pair_room=room)
        job = jobs.MlpJob(space.team, layers, rows, address(x), address(output), *space.buffers)
        space.run(library.load(self.target, x.dtype).gated_mlp, job)
        return output

    def decoder_block(
        self, x: Tensor, block: DecoderBlock, cos: Tensor, sin: Tensor, kv: LayerKV, batch: Batch
    ) -> Tensor:
        x, cos, sin = alias(x), alias(cos), alias(sin)
        known, pool = self._block(block), self._pool(kv)
        step = self._find_step(x, known, cos, sin, pool, batch)
        if step is None:
            return super().decoder_block(x, known.aliases, cos, sin, pool.aliases, batch)
        return self._run_blocks(step, x, [known], cos, sin, [pool])

    def decoder_blocks(
        self, x: Tensor, blocks: Sequence[DecoderBlock], cos: Tensor, sin: Tensor, kvs: Sequence[LayerKV], batch: Batch
    ) -> Tensor:
        x, cos, sin = alias(x), alias(cos), alias(sin)
        known, pools = list(map(self._block, blocks)), list(map(self._pool, kvs))
        first = known[0].kind, pools[0].kind
        alike = all((block.kind, pool.kind) == first for block, pool in zip(known, pools, strict=True))
        step = self._find_step(x, known[0], cos, sin, pools[0], batch) if alike else None
        if step is None:
            return super().decoder_blocks(x, blocks, cos, sin, kvs, batch)
        return self._run_blocks(step, x, known, cos, sin, pools)

    def _find_step(self, x: Tensor, block: _Block, cos: Tensor, sin: Tensor, pool: _Pool, batch: Batch) -> _Step | None:
        if block.weights is None:
            return None
        rows, head_dim, dtype = x.shape[0], block.aliases.head_dim, block.aliases.query.weight.dtype
        if not (
            is_plain(x, (rows, block.weights.query.inputs), dtype)
            and is_plain(cos, (rows, head_dim), dtype)
            and is_plain(sin, (rows, head_dim), dtype)
        ):
            return None
        key = "cpu step", threading.get_ident(), self.target.lanes, rows, block.kind, pool.kind
        if key not in batch.plans and rows and not self._prefers_torch(block.aliases.mlp.gate, rows):
            batch.plans[key] = self._prepare(block.aliases, block.weights, rows, pool.aliases, batch)
        return batch.plans.get(key)

    def _run_blocks(
        self, step: _Step, x: Tensor, blocks: Sequence[_Block], cos: Tensor, sin: Tensor, pools: Sequence[_Pool]
    ) -> Tensor:
        """A block's weights push everything else out of the caches, so next to no Python runs between two blocks.

        Every address that can differ is set again for each launch: an interrupted call may have left stale ones.
        """
        sinks = [attention.wide_sinks(block.aliases.scoring, step.heads) for block in blocks]
        layers: list[Any] = [
            (block.weights, address(own), *pool.addresses)
            for block, own, pool in zip(blocks, sinks, pools, strict=True)
        ]
        output, job, run = torch.empty_like(x), step.job, step.space.run
        job.x, job.output, job.cos, job.sin = address(x), address(output), address(cos), address(sin)
        attend, pool = job.attention, job.attention.pool
        for job.weights, attend.sinks, pool.keys, pool.values in layers:
            run(step.kernel, job)
            job.x = job.output  # a block has read all of its input before it writes
        return output

    def _block(self, block: DecoderBlock) -> _Block:
        known = self.blocks.get(block)
        if known is None or not known.storages.unmoved():
            known = self.blocks[block] = self._describe(alias_block(block))
        return known

    def _pool(self, kv: LayerKV) -> _Pool:
        known = self.pools.get(kv)
        if known is None or not known.storages.unmoved():
            aliases = attention.alias_pool(kv)
            if not all(map(in_memory, aliases)):
                raise ValueError(f"Expected a pool on the CPU, not on {kv.keys.device} and {kv.values.device}.")
            kind = tuple((tuple(part.shape), part.stride(), part.dtype) for part in aliases)
            known = self.pools[kv] = _Pool(aliases, Storages(aliases), tuple(map(address, aliases)), kind)
        return known

    def _shape(self, x: Tensor) -> torch.Size:
        if not (x.dtype in self.dtypes and in_memory(x) and x.dim() == 2 and x.is_contiguous()):
            raise UnsuitableError
        return x.shape

    def _prefers_torch(self, layer: Linear, rows: int) -> bool:
        return self.tuner.prefers_torch(layer, rows, self._native_linear)

    def _pair_room(self, dtype: torch.dtype, rows: int, inputs: int, pairs: bool | None = None) -> int:
        if pairs is None:
            pairs = self.target.pairs and dtype == torch.bfloat16 and self.tuner.prefers_pairs(self._native_linear)
        return min(rows, jobs.ROW_BLOCK) * inputs if pairs else 0

    def _native_linear(self, x: Tensor, layer: Linear, threads: int, pairs: bool | None = None) -> Tensor:
        """`x` and `layer` are aliases, or the tuner's own tensors."""
        rows, size = x.shape
        described = describe_linear(layer, size, x.dtype)
        output = x.new_empty(rows, described.outputs)
        space = Workspace(
            threads, jobs.PRODUCT_SCRATCH, rows * size, pair_room=self._pair_room(x.dtype, rows, size, pairs)
        )
        job = jobs.LinearJob(space.team, described, rows, address(x), address(output), *space.buffers)
        space.run(library.load(self.target, x.dtype).linear, job)
        return output

    def _describe(self, block: DecoderBlock) -> _Block:
        storages = Storages(block_tensors(block))  # before the addresses, so that a move in between is noticed later
        dtype, scoring = block.query.weight.dtype, block.scoring
        if dtype not in self.dtypes:
            return _Block(block, storages, None, None)
        try:
            weights = describe_block(block)
        except UnsuitableError:
            return _Block(block, storages, None, None)
        sizes = weights.query.inputs, weights.query.outputs, weights.key.outputs, weights.mlp.gate.outputs
        kind = *sizes, dtype, block.head_dim, scoring.scale, scoring.window, scoring.softcap
        return _Block(block, storages, weights, kind)

    def _prepare(self, block: DecoderBlock, weights: jobs.Weights, rows: int, kv: LayerKV, batch: Batch) -> _Step:
        size, dtype = weights.query.inputs, block.query.weight.dtype
        pool, slots = attention.describe_pool(kv, batch, dtype), attention.checked_slots(kv, batch)
        query_size, key_size = weights.query.outputs, weights.key.outputs
        expected = key_size // block.head_dim, block.head_dim, block.head_dim, rows
        if (pool.heads, pool.key_dim, pool.value_dim, len(slots)) != expected:
            raise ValueError(
                f"A pool of {kv.keys.shape} and {len(slots)} slots do not suit this block and {rows} rows."
            )
        threads, group = num_threads(), query_size // key_size
        schedule = attention.find_schedule(kv, batch, block.scoring, rows, group, threads)
        per_thread, parts = attention.attention_scratch(pool, schedule, group)
        # The norms' outputs and the rounded queries take turns in one buffer.
        widths = size, max(size, query_size), max(2 * key_size, weights.mlp.gate.outputs), query_size
        buffers, room = [rows * width for width in widths], self._pair_room(dtype, rows, max(widths))
        space = Workspace(threads, max(per_thread, jobs.PRODUCT_SCRATCH), parts, *buffers, pair_room=room)
        _, residual, normed, hidden, attended = space.buffers
        attend = attention.attention_job(space, pool, schedule, group, block.scoring)
        attend.query, attend.wide_output = jobs.Heads(normed, query_size, block.head_dim), attended
        job = jobs.BlockJob(attend, rows=rows, slots=address(slots), residual=residual, normed=normed, hidden=hidden)
        return _Step(job, space, library.load(self.target, dtype).decoder_block, group * pool.heads, schedule, slots)
