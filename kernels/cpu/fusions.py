"""Runs the fused operations on the CPU. Whatever the kernels cannot read in place goes to the plain form."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hf_paged.kernels.cpu import backend as attention
from hf_paged.kernels.cpu import launch, tuning
from hf_paged.kernels.cpu.launch import Storages, UnsuitableError, Workspace, address, alias, is_plain, num_threads
from hf_paged.kernels.cpu.native import args
from hf_paged.kernels.cpu.toolchain import library
from hf_paged.kernels.cpu.toolchain.loader import Kernel
from hf_paged.kernels.cpu.toolchain.pointers import Address
from hf_paged.kernels.fused import DecoderBlock, Fusions, GatedMLP, Linear, Norm
from hf_paged.kernels.interface import Batch, LayerKV

MIN_PARALLEL_NORM = 2**14  # elements
MAX_UNTIMED_ROWS = 4  # so few rows only wait for memory, and a fused block saves more than any product could
MIN_TIMED_WEIGHT = 2**17  # elements
ROW_BUCKETS = (16, 64, 256)  # the row counts that are timed. The last stands for any more


class _DescribedBlock(NamedTuple):
    """A decoder block as the kernels see it, with what keeps its addresses valid."""

    aliases: DecoderBlock
    storages: Storages
    weights: args.BlockWeights | None  # None if the kernels cannot read them
    kind: tuple[object, ...] | None  # blocks of one kind differ only in addresses


class _DescribedPool(NamedTuple):
    """One layer's KV pool as the kernels see it, with what keeps its addresses valid."""

    aliases: LayerKV
    storages: Storages
    keys: Address
    values: Address
    kind: tuple[object, ...]


class _BlockLaunch(NamedTuple):
    """The arguments and scratch that blocks of one kind share in one step. Each only fills in its addresses."""

    block_args: args.BlockArgs
    space: Workspace
    kernel: Kernel
    heads: int
    schedule: attention.AttentionTasks  # `block_args` points into this and the slots
    slots: Tensor


class CpuFusions(Fusions):
    """Launches a kernel for each operation, unless its tensors are unsuitable or torch was timed to be faster."""

    def __init__(self, backend: attention.CpuBackend) -> None:
        super().__init__(backend)
        self.target = backend.target
        self.dtypes = set(filter(self.target.supports, (torch.float32, torch.float16, torch.bfloat16)))
        self.winners: dict[tuple[object, ...], bytes | None] = {}  # of the races in `tuning`
        # A description lasts as long as its key, so it holds a replaced weight no longer than the caller's block lives.
        self.blocks: WeakKeyDictionary[DecoderBlock, _DescribedBlock] = WeakKeyDictionary()
        self.pools: WeakKeyDictionary[LayerKV, _DescribedPool] = WeakKeyDictionary()

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        x = alias(x)
        layer = launch.alias_linear(layer)
        try:
            rows, _ = self._shape(x)
            if layer.weight.dtype == x.dtype and not self.prefers_torch(layer, rows):
                return self._native_linear(x, layer, num_threads())
        except UnsuitableError:
            pass
        return torch_linear(x, layer)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        x = alias(x)
        norm = launch.alias_norm(norm)
        try:
            rows, size = self._shape(x)
            weights = launch.describe_norm(norm, size, x.dtype)
        except UnsuitableError:
            return super().rms_norm(x, norm)
        output = torch.empty_like(x)
        space = Workspace(num_threads() if rows * size >= MIN_PARALLEL_NORM else 1, size)
        norm_args = args.NormArgs(space.team, weights, rows, address(x), address(output))
        space.run(library.load(self.target, x.dtype).rms_norm, norm_args)
        return output

    def gated_mlp(self, x: Tensor, mlp: GatedMLP) -> Tensor:
        x = alias(x)
        mlp = launch.alias_mlp(mlp)
        try:
            rows, size = self._shape(x)
            layers = launch.describe_mlp(mlp, size, x.dtype)
        except UnsuitableError:
            return super().gated_mlp(x, mlp)
        if self.prefers_torch(mlp.gate, rows):
            return super().gated_mlp(x, mlp)
        output = x.new_empty(rows, layers.down.outputs)
        room = self._pair_room(x.dtype, rows, max(size, layers.gate.outputs))
        space = Workspace(num_threads(), args.PRODUCT_SCRATCH, rows * size, rows * layers.gate.outputs, pair_room=room)
        mlp_args = args.MlpArgs(space.team, layers, rows, address(x), address(output), *space.buffers)
        space.run(library.load(self.target, x.dtype).gated_mlp, mlp_args)
        return output

    def decoder_block(
        self, x: Tensor, block: DecoderBlock, cos: Tensor, sin: Tensor, kv: LayerKV, batch: Batch
    ) -> Tensor:
        x = alias(x)
        cos = alias(cos)
        sin = alias(sin)
        known = self._block(block)
        pool = self._pool(kv)
        step = self._find_step(x, known, cos, sin, pool, batch)
        if step is None:
            return super().decoder_block(x, known.aliases, cos, sin, pool.aliases, batch)
        return self._run_blocks(step, x, [known], cos, sin, [pool])

    def decoder_blocks(
        self, x: Tensor, blocks: Sequence[DecoderBlock], cos: Tensor, sin: Tensor, kvs: Sequence[LayerKV], batch: Batch
    ) -> Tensor:
        x = alias(x)
        cos = alias(cos)
        sin = alias(sin)
        known = list(map(self._block, blocks))
        pools = list(map(self._pool, kvs))
        first = known[0].kind, pools[0].kind
        alike = all((block.kind, pool.kind) == first for block, pool in zip(known, pools, strict=True))
        step = self._find_step(x, known[0], cos, sin, pools[0], batch) if alike else None
        if step is None:
            return super().decoder_blocks(x, blocks, cos, sin, kvs, batch)
        return self._run_blocks(step, x, known, cos, sin, pools)

    def prefers_torch(self, layer: Linear, rows: int) -> bool:
        """Whether torch multiplies this many rows by such a weight faster than the kernels do."""
        weight = layer.weight
        if rows <= MAX_UNTIMED_ROWS or weight.numel() < MIN_TIMED_WEIGHT:
            return False
        threads = torch.get_num_threads()
        if launch.forked and threads > 1:  # torch would wait for threads that were left in the parent
            return False
        bucket = next((size for size in ROW_BUCKETS if rows <= size), ROW_BUCKETS[-1])
        key = weight.dtype, weight.is_contiguous(), weight.shape[1].bit_length(), bucket, threads
        return self._winner(key, lambda: tuning.race(weight, bucket, self._native_linear, torch_linear)) == b"torch"

    def prefers_pairs(self) -> bool:
        """Whether this CPU multiplies bfloat16 in pairs faster than in float32."""
        return self._winner(("pairs",), lambda: tuning.race_pairs(self._native_linear)) == b"pairs"

    def _winner(self, key: tuple[object, ...], run_race: Callable[[], bytes | None]) -> bytes | None:
        if key not in self.winners:
            self.winners[key] = tuning.stored_winner(self.target, key, run_race)
        return self.winners[key]

    def _find_step(
        self, x: Tensor, block: _DescribedBlock, cos: Tensor, sin: Tensor, pool: _DescribedPool, batch: Batch
    ) -> _BlockLaunch | None:
        """Return the step for the block's kind, or `None` if the plain form must run it."""
        if block.weights is None:
            return None
        rows = x.shape[0]
        head_dim = block.aliases.head_dim
        dtype = block.aliases.query.weight.dtype
        if not (
            is_plain(x, (rows, block.weights.query.inputs), dtype)
            and is_plain(cos, (rows, head_dim), dtype)
            and is_plain(sin, (rows, head_dim), dtype)
        ):
            return None
        key = "cpu step", threading.get_ident(), self.target.lanes, rows, block.kind, pool.kind
        if key not in batch.plans and rows and not self.prefers_torch(block.aliases.mlp.gate, rows):
            batch.plans[key] = self._prepare_launch(block.aliases, block.weights, rows, pool.aliases, batch)
        return batch.plans.get(key)

    def _run_blocks(
        self,
        step: _BlockLaunch,
        x: Tensor,
        blocks: Sequence[_DescribedBlock],
        cos: Tensor,
        sin: Tensor,
        pools: Sequence[_DescribedPool],
    ) -> Tensor:
        """Launch one block after another.

        A block's weights push everything else out of the CPU's caches, so next to no Python runs between two blocks.
        Every address that can differ is set again for each launch: an interrupted call may have left stale ones.
        """
        sinks = [attention.float32_sinks(block.aliases.scoring, step.heads) for block in blocks]
        layers = [
            (block.weights, address(block_sinks), pool.keys, pool.values)
            for block, block_sinks, pool in zip(blocks, sinks, pools, strict=True)
        ]
        output = torch.empty_like(x)
        block_args = step.block_args
        block_args.x = address(x)
        block_args.output = address(output)
        block_args.cos = address(cos)
        block_args.sin = address(sin)
        attend_args = block_args.attention  # views into `block_args`, not copies
        pool_args = attend_args.pool
        run = step.space.run
        for weights, sinks_address, keys, values in layers:
            assert weights is not None  # a step is prepared only for a kind that the kernels can read
            block_args.weights = weights
            attend_args.sinks = sinks_address
            pool_args.keys = keys
            pool_args.values = values
            run(step.kernel, block_args)
            block_args.x = block_args.output  # a block has read all of its input before it writes
        return output

    def _block(self, block: DecoderBlock) -> _DescribedBlock:
        known = self.blocks.get(block)
        if known is None or not known.storages.unmoved():
            known = self._describe_block(launch.alias_block(block))
            self.blocks[block] = known
        return known

    def _pool(self, kv: LayerKV) -> _DescribedPool:
        known = self.pools.get(kv)
        if known is None or not known.storages.unmoved():
            aliases = launch.alias_pool(kv)
            parts = aliases.keys, aliases.values
            if not all(map(launch.in_memory, parts)):
                raise ValueError(f"Expected a pool on the CPU, not on {kv.keys.device} and {kv.values.device}.")
            kind = tuple((tuple(part.shape), part.stride(), part.dtype) for part in parts)
            known = _DescribedPool(aliases, Storages(parts), address(aliases.keys), address(aliases.values), kind)
            self.pools[kv] = known
        return known

    def _shape(self, x: Tensor) -> torch.Size:
        if not (x.dtype in self.dtypes and launch.in_memory(x) and x.dim() == 2 and x.is_contiguous()):
            raise UnsuitableError
        return x.shape

    def _pair_room(self, dtype: torch.dtype, rows: int, inputs: int, pairs: bool | None = None) -> int:
        """Count the bfloat16 activations that a thread holds to multiply in pairs. Zero turns pairs off."""
        if pairs is None:
            pairs = self.target.pairs and dtype == torch.bfloat16 and self.prefers_pairs()
        return min(rows, args.ROW_BLOCK) * inputs if pairs else 0

    def _native_linear(self, x: Tensor, layer: Linear, threads: int, pairs: bool | None = None) -> Tensor:
        """Launch the linear kernel. `x` and `layer` are aliases, or a race's own tensors."""
        rows, size = x.shape
        described = launch.describe_linear(layer, size, x.dtype)
        output = x.new_empty(rows, described.outputs)
        room = self._pair_room(x.dtype, rows, size, pairs)
        space = Workspace(threads, args.PRODUCT_SCRATCH, rows * size, pair_room=room)
        linear_args = args.LinearArgs(space.team, described, rows, address(x), address(output), *space.buffers)
        space.run(library.load(self.target, x.dtype).linear, linear_args)
        return output

    def _describe_block(self, block: DecoderBlock) -> _DescribedBlock:
        # The storages are recorded before the addresses, so that a move in between is noticed later.
        storages = Storages(launch.block_tensors(block))
        dtype = block.query.weight.dtype
        scoring = block.scoring
        if dtype not in self.dtypes:
            return _DescribedBlock(block, storages, None, None)
        try:
            weights = launch.describe_block(block)
        except UnsuitableError:
            return _DescribedBlock(block, storages, None, None)
        sizes = weights.query.inputs, weights.query.outputs, weights.key.outputs, weights.mlp.gate.outputs
        kind = *sizes, dtype, block.head_dim, scoring.scale, scoring.window, scoring.softcap
        return _DescribedBlock(block, storages, weights, kind)

    def _prepare_launch(
        self, block: DecoderBlock, weights: args.BlockWeights, rows: int, kv: LayerKV, batch: Batch
    ) -> _BlockLaunch:
        size = weights.query.inputs
        dtype = block.query.weight.dtype
        pool = attention.describe_pool(kv, batch, dtype)
        slots = attention.checked_slots(kv, batch)
        query_size = weights.query.outputs
        key_size = weights.key.outputs
        expected = key_size // block.head_dim, block.head_dim, block.head_dim, rows
        if (pool.heads, pool.key_dim, pool.value_dim, len(slots)) != expected:
            raise ValueError(
                f"A pool of {kv.keys.shape} and {len(slots)} slots do not suit this block and {rows} rows."
            )
        threads = num_threads()
        group = query_size // key_size
        schedule = attention.find_schedule(kv, batch, block.scoring, rows, group, threads)
        per_thread, parts = attention.attention_scratch(pool, schedule, group)
        # The norms' outputs and the rounded queries take turns in one buffer.
        widths = size, max(size, query_size), max(2 * key_size, weights.mlp.gate.outputs), query_size
        buffers = [rows * width for width in widths]
        room = self._pair_room(dtype, rows, max(widths))
        space = Workspace(threads, max(per_thread, args.PRODUCT_SCRATCH), parts, *buffers, pair_room=room)
        _, residual, normed, hidden, attended = space.buffers
        attend = attention.attention_args(space, pool, schedule, group, block.scoring)
        attend.query = args.Heads(normed, query_size, block.head_dim)
        attend.wide_output = attended
        block_args = args.BlockArgs(
            attend, rows=rows, slots=address(slots), residual=residual, normed=normed, hidden=hidden
        )
        kernel = library.load(self.target, dtype).decoder_block
        return _BlockLaunch(block_args, space, kernel, group * pool.heads, schedule, slots)


def torch_linear(x: Tensor, layer: Linear) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return torch.nn.functional.linear(x, *layer)
