"""The operations around attention that a backend may fuse, in plain PyTorch.

These forms define the operations, rounding included. A module is replaced only if it equals one of them bit for bit,
and a backend overrides those that it can do faster.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hf_paged.kernels.interface import Backend, Batch, LayerKV, Scoring

Activation = Literal["silu", "gelu_tanh"]


class Linear(NamedTuple):
    weight: Tensor  # [out, in]: contiguous, or the transpose of a contiguous [in, out]. Read in place, never copied.
    bias: Tensor | None


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    weight_offset: bool = False  # scale by 1 + weight before rounding, rather than by weight after it


class GatedMLP(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear
    activation: Activation


@dataclass(frozen=True, eq=False)
class DecoderBlock:
    """A pre-norm block with rotary attention and a gated MLP.

    It is built anew whenever a weight moves, so a backend may keep addresses for as long as the object lives. The
    weights' values can change at any time.
    """

    attention_norm: Norm
    query: Linear
    key: Linear
    value: Linear
    query_norm: Norm | None  # over each head, before the rotation
    key_norm: Norm | None
    output: Linear
    mlp_norm: Norm
    mlp: GatedMLP
    head_dim: int
    scoring: Scoring


class Fusions:
    """Activations are `[T, features]`, contiguous, in the weights' dtype. No input is changed."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return functional.linear(x, layer.weight, layer.bias)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + norm.eps)
        return (
            (wide * (1.0 + norm.weight.float())).to(x.dtype) if norm.weight_offset else norm.weight * wide.to(x.dtype)
        )

    def gated_mlp(self, x: Tensor, mlp: GatedMLP) -> Tensor:
        gate = self.linear(x, mlp.gate)
        gate = functional.silu(gate) if mlp.activation == "silu" else functional.gelu(gate, approximate="tanh")
        return self.linear(gate * self.linear(x, mlp.up), mlp.down)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate `[T, heads, dim]` by `[T, dim]`, pairing each feature of a head's first half with its second."""
        low, high = x.chunk(2, dim=-1)
        return x * cos[:, None] + torch.cat((-high, low), dim=-1) * sin[:, None]

    def project_heads(self, x: Tensor, block: DecoderBlock) -> list[Tensor]:
        """A block's queries, keys and values as `[T, heads, dim]`, before their own norms and the rotation."""
        normed, layers = self.rms_norm(x, block.attention_norm), (block.query, block.key, block.value)
        return [self.linear(normed, layer).view(len(x), -1, block.head_dim) for layer in layers]

    def decoder_block(
        self, x: Tensor, block: DecoderBlock, cos: Tensor, sin: Tensor, kv: LayerKV, batch: Batch
    ) -> Tensor:
        query, key, value = self.project_heads(x, block)
        if block.query_norm and block.key_norm:
            query = self.rms_norm(query.flatten(0, 1), block.query_norm).view_as(query)
            key = self.rms_norm(key.flatten(0, 1), block.key_norm).view_as(key)
        self.backend.write(kv, self.rotate(key, cos, sin), value, batch)
        attended = self.backend.attend(self.rotate(query, cos, sin), kv, batch, block.scoring)
        x = x + self.linear(attended.flatten(1), block.output)
        return x + self.gated_mlp(self.rms_norm(x, block.mlp_norm), block.mlp)

    def decoder_blocks(
        self, x: Tensor, blocks: Sequence[DecoderBlock], cos: Tensor, sin: Tensor, kvs: Sequence[LayerKV], batch: Batch
    ) -> Tensor:
        """One block after another, each on its own layer of one pool."""
        for block, kv in zip(blocks, kvs, strict=True):
            x = self.decoder_block(x, block, cos, sin, kv, batch)
        return x
