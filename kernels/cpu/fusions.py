"""The fused operations on the CPU. Whatever the kernels cannot read in place goes to the plain form."""

import threading
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hf_paged.kernels.cpu import backend as attention
from hf_paged.kernels.cpu import library
from hf_paged.kernels.cpu.launch import Workspace, address, num_threads
from hf_paged.kernels.cpu.native import jobs
from hf_paged.kernels.cpu.tuning import Tuner, torch_linear
from hf_paged.kernels.cpu.weights import (
    UnsuitableError,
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
    weights: jobs.Weights
    size: int
    dtype: torch.dtype
    kind: tuple[object, ...]  # blocks of one kind differ only in addresses


class _Step(NamedTuple):
    """What the blocks of one kind share in one forward, so that each only has to fill in its addresses."""

    job: jobs.BlockJob
    space: Workspace
    kernel: library.Kernel
    heads: int


class CpuFusions(Fusions):
    def __init__(self, backend: attention.CpuBackend) -> None:
        super().__init__(backend)
        self.target = backend.target
        self.dtypes = set(filter(self.target.supports, (torch.float32, torch.float16, torch.bfloat16)))
        self.tuner = Tuner(self.target)
        self.blocks: WeakKeyDictionary[DecoderBlock, _Block] = WeakKeyDictionary()

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        try:
            rows, _ = self._shape(x)
            if layer.weight.dtype == x.dtype and not self._prefers_torch(layer, rows):
                return self._native_linear(x, layer, num_threads())
        except UnsuitableError:
            pass
        return torch_linear(x, layer)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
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
        step = self._find_step(x, block, cos, sin, kv, batch)
        if step is None:
            return super().decoder_block(x, block, cos, sin, kv, batch)
        return self._run_blocks(step, x, [block], cos, sin, [kv])

    def decoder_blocks(
        self, x: Tensor, blocks: Sequence[DecoderBlock], cos: Tensor, sin: Tensor, kvs: Sequence[LayerKV], batch: Batch
    ) -> Tensor:
        step = self._find_step(x, blocks[0], cos, sin, kvs[0], batch)
        kinds = {(self._kind(block), _pool_kind(kv)) for block, kv in zip(blocks, kvs, strict=True)}
        if step is None or len(kinds) > 1:
            return super().decoder_blocks(x, blocks, cos, sin, kvs, batch)
        return self._run_blocks(step, x, blocks, cos, sin, kvs)

    def _find_step(
        self, x: Tensor, block: DecoderBlock, cos: Tensor, sin: Tensor, kv: LayerKV, batch: Batch
    ) -> _Step | None:
        known = self.blocks.get(block) or self._describe(block)
        rows = x.shape[0]
        if not (
            known
            and is_plain(x, (rows, known.size), known.dtype)
            and is_plain(cos, (rows, block.head_dim), known.dtype)
            and is_plain(sin, (rows, block.head_dim), known.dtype)
        ):
            return None
        key = "cpu step", threading.get_ident(), self.target.lanes, rows, known.kind, _pool_kind(kv)
        if key not in batch.plans and rows and not self._prefers_torch(block.mlp.gate, rows):
            batch.plans[key] = self._prepare(block, known, rows, kv, batch)
        return batch.plans.get(key)

    def _run_blocks(
        self, step: _Step, x: Tensor, blocks: Sequence[DecoderBlock], cos: Tensor, sin: Tensor, kvs: Sequence[LayerKV]
    ) -> Tensor:
        """A block's weights push everything else out of the caches, so next to no Python runs between two blocks."""
        sinks = [attention.wide_sinks(block.scoring, step.heads) for block in blocks]
        layers = [
            (self.blocks[block].weights, address(own), address(kv.keys), address(kv.values))
            for block, own, kv in zip(blocks, sinks, kvs, strict=True)
        ]
        output, job, run = torch.empty_like(x), step.job, step.space.run
        job.x, job.output, job.cos, job.sin = address(x), address(output), address(cos), address(sin)
        attend, pool = job.attention, job.attention.pool
        for job.weights, attend.sinks, pool.keys, pool.values in layers:
            run(step.kernel, job)
            job.x = job.output  # a block has read all of its input before it writes
        return output

    def _kind(self, block: DecoderBlock) -> tuple[object, ...] | None:
        known = self.blocks.get(block) or self._describe(block)
        return known.kind if known else None

    def _shape(self, x: Tensor) -> torch.Size:
        if not (x.dtype in self.dtypes and x.is_cpu and x.dim() == 2 and x.is_contiguous()):
            raise UnsuitableError
        return x.shape

    def _prefers_torch(self, layer: Linear, rows: int) -> bool:
        return self.tuner.prefers_torch(layer, rows, self._native_linear)

    def _pair_room(self, dtype: torch.dtype, rows: int, inputs: int, pairs: bool | None = None) -> int:
        if pairs is None:
            pairs = self.target.pairs and dtype == torch.bfloat16 and self.tuner.prefers_pairs(self._native_linear)
        return min(rows, jobs.ROW_BLOCK) * inputs if pairs else 0

    def _native_linear(self, x: Tensor, layer: Linear, threads: int, pairs: bool | None = None) -> Tensor:
        rows, size = x.shape
        described = describe_linear(layer, size, x.dtype)
        output = x.new_empty(rows, described.outputs)
        space = Workspace(
            threads, jobs.PRODUCT_SCRATCH, rows * size, pair_room=self._pair_room(x.dtype, rows, size, pairs)
        )
        job = jobs.LinearJob(space.team, described, rows, address(x), address(output), *space.buffers)
        space.run(library.load(self.target, x.dtype).linear, job)
        return output

    def _describe(self, block: DecoderBlock) -> _Block | None:
        dtype, scoring = block.query.weight.dtype, block.scoring
        if dtype not in self.dtypes:
            return None
        try:
            weights = describe_block(block)
        except UnsuitableError:
            return None
        sizes = weights.query.inputs, weights.query.outputs, weights.key.outputs, weights.mlp.gate.outputs
        kind = *sizes, dtype, block.head_dim, scoring.scale, scoring.window, scoring.softcap
        known = self.blocks[block] = _Block(weights, weights.query.inputs, dtype, kind)
        return known

    def _prepare(self, block: DecoderBlock, known: _Block, rows: int, kv: LayerKV, batch: Batch) -> _Step:
        pool, slots = attention.describe_pool(kv, batch, known.dtype), attention.checked_slots(kv, batch)
        query_size, key_size = known.weights.query.outputs, known.weights.key.outputs
        expected = key_size // block.head_dim, block.head_dim, block.head_dim, rows
        if (pool.heads, pool.key_dim, pool.value_dim, len(slots)) != expected:
            raise ValueError(
                f"A pool of {kv.keys.shape} and {len(slots)} slots do not suit this block and {rows} rows."
            )
        threads, group = num_threads(), query_size // key_size
        schedule = attention.find_schedule(kv, batch, block.scoring, rows, group, threads)
        per_thread, parts = attention.attention_scratch(pool, schedule, group)
        # The norms' outputs and the rounded queries take turns in one buffer.
        widths = known.size, max(known.size, query_size), max(2 * key_size, known.weights.mlp.gate.outputs), query_size
        buffers, room = [rows * width for width in widths], self._pair_room(known.dtype, rows, max(widths))
        space = Workspace(threads, max(per_thread, jobs.PRODUCT_SCRATCH), parts, *buffers, pair_room=room)
        _, residual, normed, hidden, attended = space.buffers
        attend = attention.attention_job(space, pool, schedule, group, block.scoring)
        attend.query, attend.wide_output = jobs.Heads(normed, query_size, block.head_dim), attended
        job = jobs.BlockJob(attend, rows=rows, slots=address(slots), residual=residual, normed=normed, hidden=hidden)
        return _Step(job, space, library.load(self.target, known.dtype).decoder_block, group * pool.heads)


def _pool_kind(kv: LayerKV) -> tuple[object, ...]:
    keys, values = kv
    return keys.shape, values.shape, keys.stride(0), values.stride(0), keys.dtype, values.dtype
