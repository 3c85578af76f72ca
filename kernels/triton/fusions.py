"""A decoder block in few launches. Matrix products stay with PyTorch."""

import torch
from torch import Tensor

from hf_paged.kernels.fused import DecoderBlock, Fusions, GatedMLP, Norm
from hf_paged.kernels.interface import Batch, LayerKV
from hf_paged.kernels.triton.backend import ELEMENTS_PER_PROGRAM
from hf_paged.kernels.triton.elementwise import gated_activation_kernel, rms_norm_kernel, rotate_and_write_kernel
from hf_paged.kernels.triton.pool import pool_arguments
from hf_paged.kernels.triton.runtime import ceil_div, launch, padded


class TritonFusions(Fusions):
    """Needs a `TritonBackend`: `decoder_block` writes keys and values in that backend's layout."""

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return _rms_norm(x, norm, residual=None)

    def gated_mlp(self, x: Tensor, mlp: GatedMLP) -> Tensor:
        gate, up = self.linear(x, mlp.gate), self.linear(x, mlp.up)
        num_tokens, dim = gate.shape
        hidden = torch.empty_like(gate)
        launch(
            gated_activation_kernel,
            (num_tokens, ceil_div(dim, ELEMENTS_PER_PROGRAM)),
            x.device,
            output=hidden,
            gate=gate,
            up=up,
            ACTIVATION=mlp.activation,
            DIM=dim,
            TILE=min(padded(dim), ELEMENTS_PER_PROGRAM),
        )
        return self.linear(hidden, mlp.down)

    def decoder_block(
        self, x: Tensor, block: DecoderBlock, cos: Tensor, sin: Tensor, kv: LayerKV, batch: Batch
    ) -> Tensor:
        query, key, value = self.project_heads(x, block)
        query = _rotate_and_write(query, key, value, block, cos, sin, kv, batch)
        attended = self.backend.attend(query, kv, batch, block.scoring)
        hidden = self.linear(attended.flatten(1), block.output)
        normed = _rms_norm(hidden, block.mlp_norm, residual=x)
        return hidden.add_(self.gated_mlp(normed, block.mlp))


def _rms_norm(x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
    """Normalize `x`, after adding `residual` to it in place."""
    num_rows, dim = x.shape
    width = padded(dim)
    tile_rows = ceil_div(ELEMENTS_PER_PROGRAM, width)
    output = torch.empty_like(x)
    launch(
        rms_norm_kernel,
        (ceil_div(num_rows, tile_rows),),
        x.device,
        output=output,
        x=x,
        residual=residual,
        weight=norm.weight,
        eps=float(norm.eps),
        num_rows=num_rows,
        WEIGHT_OFFSET=norm.weight_offset,
        DIM=dim,
        WIDTH=width,
        TILE_ROWS=tile_rows,
        num_warps=min(max(width // 512, 4), 16),
    )
    return output


def _rotate_and_write(
    query: Tensor, key: Tensor, value: Tensor, block: DecoderBlock, cos: Tensor, sin: Tensor, kv: LayerKV, batch: Batch
) -> Tensor:
    """Store the rotated keys and the values, and return the rotated queries."""
    num_tokens, heads, dim = query.shape
    kv_heads = key.shape[1]
    tile_rows = ceil_div(ELEMENTS_PER_PROGRAM, padded(dim))
    query_norm, key_norm = block.query_norm, block.key_norm
    rotated = torch.empty_like(query)
    launch(
        rotate_and_write_kernel,
        (ceil_div(num_tokens * heads, tile_rows) + ceil_div(num_tokens * kv_heads, tile_rows),),
        query.device,
        rotated_query=rotated,
        **pool_arguments(kv, key, value),
        query=query,
        key=key,
        value=value,
        cos=cos.contiguous(),
        sin=sin.contiguous(),
        slots=batch.slots,
        query_weight=query_norm.weight if query_norm else None,
        key_weight=key_norm.weight if key_norm else None,
        query_eps=float(query_norm.eps) if query_norm else None,
        key_eps=float(key_norm.eps) if key_norm else None,
        num_tokens=num_tokens,
        QUERY_WEIGHT_OFFSET=bool(query_norm and query_norm.weight_offset),
        KEY_WEIGHT_OFFSET=bool(key_norm and key_norm.weight_offset),
        HEADS=heads,
        KV_HEADS=kv_heads,
        BLOCK_SIZE=batch.block_size,
        DIM=dim,
        WIDTH=padded(dim),
        TILE_ROWS=tile_rows,
        enable_fp_fusion=False,  # a fused multiply-add would skip a rounding that the model makes
    )
    return rotated
