"""Paged attention on a GPU: from tensors to kernel launches.

Nothing here reads a tensor's contents on the host, so every call can be captured in a CUDA graph.
"""

import torch
from torch import Tensor

from hf_paged.kernels.interface import Backend, Batch, LayerKV, LayerSpec, Scoring
from hf_paged.kernels.triton.attention import attention_kernel, merge_kernel
from hf_paged.kernels.triton.runtime import INTERPRETED, ceil_div, describe_gpu, launch, padded
from hf_paged.kernels.triton.tiling import MAX_SPLITS, MIN_DOT_SIDE, Pass, plan_passes
from hf_paged.kernels.triton.write import write_kernel

ELEMENTS_PER_PROGRAM = 2048  # for kernels that only stream through memory


class TritonBackend(Backend):
    name = "triton"
    capturable = True

    def supports(self, spec: LayerSpec) -> bool:
        runs_there = spec.device.type == "cuda" or (spec.device.type == "cpu" and bool(INTERPRETED))
        return runs_there and spec.dtype in (torch.float32, torch.float16, torch.bfloat16)

    def write(self, kv: LayerKV, key: Tensor, value: Tensor, batch: Batch) -> None:
        num_tokens, kv_heads, key_dim = key.shape
        width = padded(max(key_dim, value.shape[2]))
        tile_rows = ceil_div(ELEMENTS_PER_PROGRAM, width)
        launch(
            write_kernel,
            (ceil_div(num_tokens * kv_heads, tile_rows),),
            key.device,
            keys=kv.keys,
            values=kv.values,
            key=key,
            value=value,
            slots=batch.slots,
            key_block_stride=kv.keys.stride(0),
            value_block_stride=kv.values.stride(0),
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

    def attend(self, query: Tensor, kv: LayerKV, batch: Batch, scoring: Scoring) -> Tensor:
        num_tokens, heads, key_dim = query.shape
        _, kv_heads, _, value_dim = kv.values.shape
        spec = LayerSpec(heads, kv_heads, key_dim, value_dim, query.dtype, query.device)
        passes = plan_passes(spec, batch, num_tokens, scoring.window, describe_gpu(query.device))
        output = query.new_empty(num_tokens, heads, value_dim)
        splits = [one.splits for one in passes]
        if splits == [1]:
            _run_pass(passes[0], output, None, query, kv, batch, scoring)
            return output
        parts = query.new_empty(sum(splits), *output.shape, dtype=torch.float32)
        log_sums = parts.new_empty(parts.shape[:-1])
        for one, its_parts, its_log_sums in zip(passes, parts.split(splits), log_sums.split(splits), strict=True):
            _run_pass(one, its_parts, its_log_sums, query, kv, batch, scoring)
        _merge(output, parts, log_sums)
        return output


def _run_pass(
    plan: Pass, output: Tensor, log_sums: Tensor | None, query: Tensor, kv: LayerKV, batch: Batch, scoring: Scoring
) -> None:
    num_tokens, heads, key_dim = query.shape
    _, kv_heads, _, value_dim = kv.values.shape
    launch(
        attention_kernel,
        (plan.num_tiles, kv_heads, plan.splits),
        query.device,
        output=output,
        log_sums=log_sums,
        query=query,
        keys=kv.keys,
        values=kv.values,
        query_starts=batch.query_starts,
        context_lens=batch.context_lens,
        block_tables=batch.block_tables,
        query_token_stride=query.stride(0),
        query_head_stride=query.stride(1),
        key_block_stride=kv.keys.stride(0),
        value_block_stride=kv.values.stride(0),
        table_stride=batch.block_tables.stride(0),
        num_seqs=len(batch.context_lens),
        num_tokens=num_tokens,
        prefix_len=plan.prefix_len,
        scale=float(scoring.scale),
        window=scoring.window or None,
        softcap=float(scoring.softcap) if scoring.softcap else None,
        sinks=None if plan.mode == "prefix" else scoring.sinks,  # a sink counts once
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


def _merge(output: Tensor, parts: Tensor, log_sums: Tensor) -> None:
    num_tokens, heads, value_dim = output.shape
    launch(
        merge_kernel,
        (num_tokens * heads,),
        output.device,
        output=output,
        parts=parts,
        log_sums=log_sums,
        num_rows=num_tokens * heads,
        num_parts=len(parts),
        VALUE_DIM=value_dim,
        VALUE_WIDTH=padded(value_dim),
        TILE_PARTS=8 if len(parts) <= 8 else 2 * MAX_SPLITS,  # two sizes, so two compilations at most
    )
