"""Launches the passes of one layer's attention. A step's layers share one plan, and all steps share its launchers."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from hf_paged.kernels.interface import Batch, LayerKV, LayerSpec, Scoring
from hf_paged.kernels.triton.attention import attention_kernel, merge_kernel
from hf_paged.kernels.triton.launcher import Launcher
from hf_paged.kernels.triton.pool import Layout, addresses_of
from hf_paged.kernels.triton.runtime import Gpu, padded
from hf_paged.kernels.triton.tiling import MAX_SPLITS, MIN_DOT_SIDE, Pass, Tile, Tiles, plan_passes


class Form(NamedTuple):
    """What is the same in every step of a layer."""

    pool: Layout
    heads: int
    is_latent: bool
    scale: float
    window: int | None
    softcap: float | None
    dropout: float | None

    @classmethod
    def of(cls, query: Tensor, kv: LayerKV, scoring: Scoring) -> "Form":
        options = scoring.window or None, scoring.softcap or None, scoring.dropout or None
        pool = Layout.of(kv, query)
        return cls(pool, query.shape[1], query.shape[2] > pool.key_dim, scoring.scale, *options)

    @property
    def spec(self) -> LayerSpec:
        pool = self.pool
        return LayerSpec(
            self.heads,
            pool.kv_heads,
            pool.key_dim,
            pool.value_dim,
            pool.dtype,
            pool.device,
            self.is_latent,
            pool.scale_block_stride is not None,
        )


class Plan:
    def __init__(self, form: Form, batch: Batch, num_tokens: int, tiles: Tiles, gpu: Gpu) -> None:
        self.form, self.tiles = form, tiles
        self._groups = [
            [(one, _attention(form, one.tile, one.mode)) for one in passes]
            for passes in plan_passes(form.spec, batch, num_tokens, form.window, tiles, gpu)
        ]

    def attend(self, query: Tensor, kv: LayerKV, batch: Batch, sinks: Tensor | None) -> Tensor:
        """Triton raises `OutOfResources` for a tile that does not fit."""
        num_tokens, num_seqs, pool = query.shape[0], batch.context_lens.shape[0], self.form.pool
        row = self.form.heads, pool.value_dim
        output = query.new_empty((num_tokens, *row))
        # Drawn on the device, so that each replay of a CUDA graph has its own.
        seed = torch.randint(1 << 62, (1,), device=query.device) if self.form.dropout else None

        def run(one: Pass, launcher: Launcher, into: Tensor, log_sums: Tensor | None, first_part: int) -> None:
            launcher(
                (one.num_tiles, pool.kv_heads, one.splits),
                output=into,
                log_sums=log_sums,
                query=query,
                addresses=addresses_of(kv),
                query_starts=batch.query_starts,
                context_lens=batch.context_lens,
                block_tables=batch.block_tables,
                sinks=None if one.mode == "prefix" else sinks,  # a sink counts once
                seed=seed,
                query_token_stride=query.stride(0),
                query_head_stride=query.stride(1),
                table_stride=batch.block_tables.stride(0),
                num_seqs=num_seqs,
                num_tokens=into.shape[-3],
                first_part=first_part,
                prefix_len=one.prefix_len,
                short_len=one.short_len,
            )

        for group in self._groups:
            num_parts, short_len = sum([one.splits for one, _ in group]), group[0][0].short_len
            if num_parts == 1:
                run(*group[0], output, None, 0)
                continue
            shape = num_parts, num_seqs * short_len or num_tokens, *row
            parts = query.new_empty(shape, dtype=torch.float32)
            log_sums, first_part = parts.new_empty(shape[:-1]), 0
            for one, launcher in group:
                run(one, launcher, parts, log_sums, first_part)
                first_part += one.splits
            _merge(pool.value_dim, pool.device)(
                (shape[1], self.form.heads, 1),
                output=output,
                parts=parts,
                log_sums=log_sums,
                query_starts=batch.query_starts,
                num_parts=num_parts,
                short_len=short_len,
            )
        return output


@functools.cache
def _attention(form: Form, tile: Tile, mode: str) -> Launcher:
    pool = form.pool
    return Launcher(
        attention_kernel,
        pool.device,
        scale=float(form.scale),
        window=form.window,
        softcap=form.softcap and float(form.softcap),
        dropout=form.dropout and float(form.dropout),
        **pool.constants,
        IS_LATENT=form.is_latent,
        HEADS=form.heads,
        KEY_WIDTH=padded(pool.key_dim, MIN_DOT_SIDE),
        VALUE_WIDTH=padded(pool.value_dim, MIN_DOT_SIDE),
        TILE_ROWS=tile.rows,
        TILE_KEYS=tile.keys,
        MODE=mode,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@functools.cache
def _merge(value_dim: int, device: torch.device) -> Launcher:
    most = 2 * MAX_SPLITS  # of a sequence's own keys, and of the shared prefix
    return Launcher(
        merge_kernel, device, VALUE_DIM=value_dim, VALUE_WIDTH=padded(value_dim), MAX_PARTS=most, TILE_PARTS=8
    )
