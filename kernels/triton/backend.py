"""Paged attention on a GPU: from tensors to kernel launches.

Nothing here reads a device tensor's contents on the host, so every call can be captured in a CUDA graph.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_paged.kernels.interface import Backend, Batch, LayerKV, LayerSpec, Scoring, draw_seed
from hf_paged.kernels.triton.attention import attention_kernel, merge_kernel
from hf_paged.kernels.triton.pool import (
    addresses_of,
    copy_kernel,
    is_aligned,
    pool_arguments,
    states_kernel,
    write_kernel,
)
from hf_paged.kernels.triton.runtime import INTERPRETED, ceil_div, describe_gpu, launch, padded
from hf_paged.kernels.triton.tiling import (
    MAX_HEAD_SIZE,
    MAX_SPLITS,
    MIN_DOT_SIDE,
    MIN_SHARED_PREFIX,
    MIN_SPLIT_KEYS,
    Pass,
    Tiles,
    choose_tiles,
    plan_passes,
    shared_bytes,
)
from triton.runtime.errors import OutOfResources

ELEMENTS_PER_PROGRAM = 2048  # for kernels that only stream through memory
BYTES_PER_COPY = 4096
MIN_CAPABILITY = (8, 0)  # older GPUs have no bfloat16 and no asynchronous copies


class TritonBackend(Backend):
    name = "triton"
    capturable = True
    drops_out = True

    def __init__(self) -> None:
        self._tiles: dict[LayerSpec, Tiles] = {}  # for the layers whose first choice the device refused

    def supports(self, spec: LayerSpec) -> bool:
        return self.why_unsupported(spec) is None

    def why_unsupported(self, spec: LayerSpec) -> str | None:
        """The cause and its remedy, for the user. Layers with the same cause get the same words."""
        if spec.device.type != "cuda" and not (spec.device.type == "cpu" and INTERPRETED):
            return f"the Triton kernels need a CUDA GPU, and the model is on {spec.device.type}. Move it to one"
        if INTERPRETED and spec.device.type == "cuda" and torch.backends.cuda.is_built():
            return "Triton's interpreter cannot follow a pointer into a GPU's memory. Unset TRITON_INTERPRET"
        gpu = describe_gpu(spec.device)
        if gpu.capability < MIN_CAPABILITY:
            major, minor = gpu.capability
            return (
                f"this GPU has compute capability {major}.{minor}, and the Triton kernels need 8.0. "
                "Use an A100, an RTX 30 series card or a newer GPU"
            )
        if spec.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            return f"the Triton kernels do not run {spec.dtype}. Load the model in bfloat16, float16 or float32"
        if max(spec.key_dim, spec.value_dim) > MAX_HEAD_SIZE:
            return f"the Triton kernels take head sizes up to {MAX_HEAD_SIZE}. Use a model with smaller heads"
        if choose_tiles(spec, gpu) is None:
            return "the model's head size does not fit this GPU's shared memory. Use half precision or another GPU"
        return None

    def self_check_steps(self, spec: LayerSpec, block_size: int) -> list[tuple[list[tuple[int, int]], int]]:
        """Small steps that launch every form of attention that such a layer can need on its device.

        Each is the sequences' numbers of new tokens and their contexts, and the length of their shared prefix.
        """
        prompt = self.tiles(spec).small.rows * spec.num_kv_heads // spec.num_heads + 1  # too long for the decode tile
        long = ceil_div(max(2 * MIN_SPLIT_KEYS, MIN_SHARED_PREFIX), block_size) * block_size
        return [
            ([(prompt, prompt + 7), (1, 35)], 0),
            ([(1, 18)], 0),
            # Keys are split only when the grid is small, so these two have the smallest that there is.
            ([(prompt, long + 5)], 0),
            ([(1, long + 5)], 0),
            ([(1, long + 1), (1, long + 9)], long),
        ]

    def tiles(self, spec: LayerSpec) -> Tiles:
        tiles = self._tiles.get(spec) or choose_tiles(spec, describe_gpu(spec.device))
        if tiles is None:
            raise ValueError(self.why_unsupported(spec))
        return tiles

    def write(self, kv: LayerKV, key: Tensor, value: Tensor, batch: Batch) -> None:
        num_tokens, kv_heads, key_dim = key.shape
        width = padded(max(key_dim, value.shape[2]))
        tile_rows = ceil_div(ELEMENTS_PER_PROGRAM, width)
        launch(
            write_kernel,
            (ceil_div(num_tokens * kv_heads, tile_rows),),
            key.device,
            **pool_arguments(kv, key, value),
            key=key,
            value=value,
            slots=batch.slots,
            key_token_stride=key.stride(0),
            key_head_stride=key.stride(1),
            value_token_stride=value.stride(0),
            value_head_stride=value.stride(1),
            num_tokens=num_tokens,
            KV_HEADS=kv_heads,
            BLOCK_SIZE=batch.block_size,
            KEY_DIM=key_dim,
            VALUE_DIM=value.shape[2],
            WIDTH=width,
            TILE_ROWS=tile_rows,
        )

    def copy_blocks(self, kvs: Sequence[LayerKV], sources: Tensor, targets: Tensor) -> None:
        if not len(sources):
            return
        by_layout: defaultdict[tuple[int, ...], list[LayerKV]] = defaultdict(list)
        for kv in kvs:
            sizes = [math.prod(pool.shape[1:]) * pool.itemsize for pool in kv]
            strides = [pool.stride(0) * pool.itemsize for pool in kv]
            by_layout[*sizes, *strides].append(kv)
        for (key_bytes, value_bytes, key_stride, value_stride), layers in by_layout.items():
            launch(
                copy_kernel,
                (len(sources), ceil_div(max(key_bytes, value_bytes), BYTES_PER_COPY), len(layers)),
                sources.device,
                addresses=torch.cat([addresses_of(kv) for kv in layers]),
                sources=sources.contiguous(),
                targets=targets.contiguous(),
                key_block_stride=key_stride,
                value_block_stride=value_stride,
                ALIGNED=all(is_aligned(kv) for kv in layers),
                KEY_BYTES=key_bytes,
                VALUE_BYTES=value_bytes,
                TILE=BYTES_PER_COPY,
            )

    def read_states(self, kv: LayerKV, slots: Tensor) -> Tensor:
        states = kv.states.new_empty(len(slots), *kv.states.shape[1:])
        self.move_states(kv, slots, states, False)
        return states

    def write_states(self, kv: LayerKV, slots: Tensor, states: Tensor) -> None:
        self.move_states(kv, slots, states.to(kv.states.dtype).contiguous(), True)

    def move_states(self, kv: LayerKV, slots: Tensor, states: Tensor, writes: bool) -> None:
        size = math.prod(states.shape[1:])
        launch(
            states_kernel,
            (len(slots), ceil_div(size, ELEMENTS_PER_PROGRAM)),
            states.device,
            addresses=addresses_of(kv),
            slots=slots,
            states=states,
            block_stride=kv.states.stride(0),
            ALIGNED=is_aligned(kv),
            WRITES=writes,
            SIZE=size,
            TILE=ELEMENTS_PER_PROGRAM,
        )

    def attend(self, query: Tensor, kv: LayerKV, batch: Batch, scoring: Scoring) -> Tensor:
        spec = _spec_of(query, kv)
        while True:
            tiles = self.tiles(spec)
            try:
                return attend_in_tiles(tiles, query, kv, batch, scoring)
            except OutOfResources:  # another compiler may need more than `shared_bytes` allows for
                gpu = describe_gpu(spec.device)
                refused = max(shared_bytes(tile, spec, gpu) for tile in tiles)
                smaller = choose_tiles(spec, gpu._replace(shared_memory=refused - 1))
                if smaller is None:
                    raise
                self._tiles[spec] = smaller


def attend_in_tiles(tiles: Tiles, query: Tensor, kv: LayerKV, batch: Batch, scoring: Scoring) -> Tensor:
    """`TritonBackend.attend` with the given tiles. Triton raises `OutOfResources` for one that does not fit."""
    spec = _spec_of(query, kv)
    output = query.new_empty(len(query), spec.num_heads, spec.value_dim)
    for passes in plan_passes(spec, batch, len(query), scoring.window, tiles, describe_gpu(spec.device)):
        splits, short_len = [one.splits for one in passes], passes[0].short_len
        if splits == [1]:
            _run_pass(passes[0], output, None, query, kv, batch, scoring)
            continue
        num_tokens = len(batch.context_lens) * short_len or len(query)
        parts = query.new_empty(sum(splits), num_tokens, *output.shape[1:], dtype=torch.float32)
        log_sums = parts.new_empty(parts.shape[:-1])
        for one, its_parts, its_log_sums in zip(passes, parts.split(splits), log_sums.split(splits), strict=True):
            _run_pass(one, its_parts, its_log_sums, query, kv, batch, scoring)
        _merge(output, parts, log_sums, batch, short_len)
    return output


def _spec_of(query: Tensor, kv: LayerKV) -> LayerSpec:
    _, heads, key_dim = query.shape
    _, kv_heads, _, value_dim = kv.values.shape
    return LayerSpec(heads, kv_heads, key_dim, value_dim, query.dtype, query.device)


def _run_pass(
    plan: Pass, output: Tensor, log_sums: Tensor | None, query: Tensor, kv: LayerKV, batch: Batch, scoring: Scoring
) -> None:
    _, heads, key_dim = query.shape
    _, kv_heads, _, value_dim = kv.values.shape
    launch(
        attention_kernel,
        (plan.num_tiles, kv_heads, plan.splits),
        query.device,
        output=output,
        log_sums=log_sums,
        query=query,
        **pool_arguments(kv, query),
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        block_tables=batch.block_tables,
        query_token_stride=query.stride(0),
        query_head_stride=query.stride(1),
        table_stride=batch.block_tables.stride(0),
        num_seqs=len(batch.context_lens),
        num_tokens=output.shape[-3],
        prefix_len=plan.prefix_len,
        short_len=plan.short_len,
        scale=float(scoring.scale),
        window=scoring.window or None,
        softcap=float(scoring.softcap) if scoring.softcap else None,
        sinks=None if plan.mode == "prefix" else scoring.sinks,  # a sink counts once
        dropout=float(scoring.dropout) or None,
        seed=draw_seed() if scoring.dropout else None,
        HEADS=heads,
        GROUP=heads // kv_heads,
        BLOCK_SIZE=batch.block_size,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        KEY_WIDTH=padded(key_dim, MIN_DOT_SIDE),
        VALUE_WIDTH=padded(value_dim, MIN_DOT_SIDE),
        TILE_ROWS=plan.tile.rows,
        TILE_KEYS=plan.tile.keys,
        MODE=plan.mode,
        num_warps=plan.tile.warps,
        num_stages=plan.tile.stages,
    )


def _merge(output: Tensor, parts: Tensor, log_sums: Tensor, batch: Batch, short_len: int) -> None:
    num_parts, num_tokens, heads, value_dim = parts.shape
    launch(
        merge_kernel,
        (num_tokens, heads),
        output.device,
        output=output,
        parts=parts,
        log_sums=log_sums,
        query_starts=batch.query_starts,
        num_parts=num_parts,
        short_len=short_len,
        VALUE_DIM=value_dim,
        VALUE_WIDTH=padded(value_dim),
        MAX_PARTS=2 * MAX_SPLITS,  # of a sequence's own keys, and of the shared prefix
        TILE_PARTS=8,
    )
