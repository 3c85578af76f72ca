"""Describes weights to the kernels by address.

The `describe_*` functions take what the `alias_*` functions return, and the caller keeps that for as long as it uses
the description. They raise `UnsuitableError` for what the kernels cannot read.
"""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from hf_paged.kernels.cpu.native import jobs
from hf_paged.kernels.cpu.tensors import address, alias, in_memory
from hf_paged.kernels.fused import DecoderBlock, GatedMLP, Linear, Norm

ACTIVATIONS = {"silu": jobs.SILU, "gelu_tanh": jobs.GELU_TANH}


class UnsuitableError(Exception):
    """The plain form must do this operation, or say what is wrong with its arguments."""


def alias_linear(layer: Linear) -> Linear:
    return Linear(alias(layer.weight), None if layer.bias is None else alias(layer.bias))


def alias_norm(norm: Norm) -> Norm:
    return Norm(alias(norm.weight), norm.eps, norm.centred)


def alias_mlp(mlp: GatedMLP) -> GatedMLP:
    return GatedMLP(alias_linear(mlp.gate), alias_linear(mlp.up), alias_linear(mlp.down), mlp.activation)


def alias_block(block: DecoderBlock) -> DecoderBlock:
    sinks = block.scoring.sinks
    return DecoderBlock(
        attention_norm=alias_norm(block.attention_norm),
        query=alias_linear(block.query),
        key=alias_linear(block.key),
        value=alias_linear(block.value),
        query_norm=None if block.query_norm is None else alias_norm(block.query_norm),
        key_norm=None if block.key_norm is None else alias_norm(block.key_norm),
        output=alias_linear(block.output),
        mlp_norm=alias_norm(block.mlp_norm),
        mlp=alias_mlp(block.mlp),
        head_dim=block.head_dim,
        scoring=block.scoring if sinks is None else dataclasses.replace(block.scoring, sinks=alias(sinks)),
    )


def block_tensors(block: DecoderBlock) -> Iterator[Tensor]:
    """The tensors whose addresses are in the block's description."""
    for norm in (block.attention_norm, block.query_norm, block.key_norm, block.mlp_norm):
        if norm is not None:
            yield norm.weight
    for layer in (block.query, block.key, block.value, block.output, block.mlp.gate, block.mlp.up, block.mlp.down):
        yield from (tensor for tensor in layer if tensor is not None)


def is_plain(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    return in_memory(tensor) and tensor.shape == shape and tensor.dtype == dtype and tensor.is_contiguous()


def _require(condition: object) -> None:
    if not condition:
        raise UnsuitableError


def describe_linear(layer: Linear, inputs: int, dtype: torch.dtype) -> jobs.Layer:
    weight, bias = layer
    _require(in_memory(weight) and weight.dtype == dtype and weight.dim() == 2)
    (outputs, width), transposed = weight.shape, not weight.is_contiguous()
    _require(outputs and inputs and width == inputs and (not transposed or weight.stride() == (1, outputs)))
    _require(bias is None or is_plain(bias, (outputs,), dtype))
    return jobs.Layer(address(weight), address(bias), outputs, inputs, transposed)


def describe_norm(norm: Norm | None, size: int, dtype: torch.dtype) -> jobs.Scale:
    if norm is None:
        return jobs.Scale()
    _require(size and is_plain(norm.weight, (size,), dtype))
    return jobs.Scale(address(norm.weight), size, norm.eps, norm.centred)


def describe_mlp(mlp: GatedMLP, inputs: int, dtype: torch.dtype) -> jobs.Mlp:
    gate, up = describe_linear(mlp.gate, inputs, dtype), describe_linear(mlp.up, inputs, dtype)
    _require(gate.outputs == up.outputs)
    return jobs.Mlp(gate, up, describe_linear(mlp.down, gate.outputs, dtype), ACTIVATIONS[mlp.activation])


def describe_block(block: DecoderBlock) -> jobs.Weights:
    size, dtype = block.query.weight.shape[-1], block.query.weight.dtype
    query, key, value = (describe_linear(layer, size, dtype) for layer in (block.query, block.key, block.value))
    output, mlp = describe_linear(block.output, query.outputs, dtype), describe_mlp(block.mlp, size, dtype)
    _require(key.outputs == value.outputs and output.outputs == mlp.down.outputs == size)
    _require(block.head_dim % 2 == 0 and key.outputs % block.head_dim == 0 and query.outputs % key.outputs == 0)
    head_norms = (block.query_norm, block.key_norm) if block.query_norm and block.key_norm else (None, None)
    return jobs.Weights(
        describe_norm(block.attention_norm, size, dtype),
        query,
        key,
        value,
        *(describe_norm(norm, block.head_dim, dtype) for norm in head_norms),
        output,
        describe_norm(block.mlp_norm, size, dtype),
        mlp,
    )
