"""The fused operations in plain PyTorch. These forms define them, up to rounding: a backend may keep more bits."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from hf_paged.kernels import recurrent
from hf_paged.kernels.fused import (
    ABSENT,
    ANGLE_FUNCTIONS,
    CODE_GROUP,
    CODE_TILE,
    FUNCTIONS,
    SCALE_GROUP,
    Attention,
    Combine,
    Convolution,
    DeltaRule,
    Embedded,
    FormatKind,
    Linear,
    Lookup,
    Media,
    Norm,
    Operation,
    Ranking,
    Step,
    Weight,
)
from hf_paged.kernels.interface import Backend, Batch, LayerKV

Form = Callable[[list[Tensor], int, Step], Tensor]  # of an operation's sources


def plain_form(operation: Operation, backend: Backend, device: torch.device) -> Form:
    match operation:
        case Linear():
            return functools.partial(plain_linear, operation)
        case Norm():
            return functools.partial(_norm, operation)
        case Combine():
            factors = [factor for term in operation.terms for factor in term.factors]
            tables = {id(factor): torch.from_numpy(factor.columns).long().to(device) for factor in factors}
            return functools.partial(_combine, operation, tables)
        case Ranking():
            return functools.partial(_ranking, operation)
        case Attention():
            return functools.partial(_attention, operation, operation.backend or backend)
        case Convolution() | DeltaRule():
            return functools.partial(plain_recurrence, operation)
        case Lookup():
            return functools.partial(_lookup, operation)
        case Media():
            return lambda tensors, count, step: embed(tensors[0], step.embedded, operation.depth)


def expert_linear(x: Tensor, choices: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply `[tokens, 1 or k, inputs]` by the `[tokens, k]` chosen ones of `[experts, outputs, inputs]`."""
    output = x.new_zeros(*choices.shape, weight.shape[1])
    x = x.expand(*choices.shape, -1)
    for expert in set(choices.flatten().tolist()) & set(range(len(weight))):
        chosen = choices == expert
        own_bias = None if bias is None else bias[expert].to(x.dtype)
        output[chosen] = functional.linear(x[chosen], weight[expert].to(x.dtype), own_bias).to(x.dtype)
    return output


def embed(hidden: Tensor, embedded: Embedded, depth: int) -> Tensor:
    """Put images into the embeddings, at depth 0, or add their deeper features to a layer's output."""
    for places, vectors in embedded[depth : depth + 1]:
        combine = hidden.index_add if depth else hidden.index_copy
        return combine(-2, places.to(hidden.device), vectors.to(hidden).expand(*hidden.shape[:-2], -1, -1))
    return hidden


def head_linear(x: Tensor, weight: Tensor, start: int, stop: int, is_transposed: bool) -> Tensor:
    """Multiply each head of `[tokens, heads, inputs]` by the rows `start:stop` of its own group of a weight's rows."""
    own = weight.unflatten(0, (x.shape[1], -1))[:, start:stop].to(x.dtype)
    return torch.bmm(x.transpose(0, 1), own if is_transposed else own.mT).transpose(0, 1).contiguous()


def dequantize(kind: FormatKind, sizes: Sequence[int], data: Tensor, scales: Tensor, *parts: Tensor) -> Tensor:
    """Return the `[outputs, inputs]` weight in float32.

    - "int8" has a scale for each output.
    - "codes" has two places in a table of 16 numbers in each byte, the first in the high bits, and a scale for each
      `CODE_GROUP` of them. With nested scales, `scales` are those of the scales, which are 8-bit codes plus an offset.
    - "tiled_codes" is `[outputs / 32, inputs / 2, 16, 2]`, with the later 16 outputs in the high bits. Its scales are
      `[inputs / CODE_GROUP, outputs]`.
    """
    outputs, inputs = sizes
    if kind == "int8":
        return data * scales.view(-1, 1)
    code, *nested = parts
    if kind == "tiled_codes":
        tiles = data.view(-1, inputs // 2, CODE_TILE // 2, 2)
        places, scales = torch.cat([tiles & 15, tiles >> 4], 2).transpose(1, 2), scales.T
    else:
        places = torch.stack([data >> 4, data & 15], -1)
    if nested:
        scale_places, scale_code, offset = nested
        scales = scale_code[scale_places.int()] * scales.repeat_interleave(SCALE_GROUP)[: len(scale_places)] + offset
    return (code[places.reshape(-1, CODE_GROUP).int()] * scales.reshape(-1, 1)).view(outputs, inputs)


def quantized_linear(x: Tensor, kind: FormatKind, sizes: Sequence[int], *parts: Tensor) -> Tensor:
    return x @ dequantize(kind, sizes, *parts).T.to(x.dtype)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def plain_linear(operation: Linear, tensors: list[Tensor], count: int, step: Step) -> Tensor:
    dtype = operation.output.dtype
    weight = operation.weight.read().mT if operation.is_transposed else operation.weight.read()
    bias = None if operation.bias is None else operation.bias.read().to(dtype)
    if operation.format is not None:
        kind, sizes, parts = operation.format
        weight = dequantize(kind, sizes, weight, *(part.read() for part in parts))
    if heads := operation.heads:
        x = tensors[0].to(dtype).view(count, heads.count, -1)
        return head_linear(x, operation.weight.read(), heads.start, heads.stop, operation.is_transposed).flatten(1)
    if operation.choices is None:
        return functional.linear(tensors[0].to(dtype), weight.to(dtype), bias)
    x = tensors[0].to(dtype).view(count, -1, weight.shape[-1])
    return expert_linear(x, tensors[1].long(), weight, bias).flatten(1)


def _norm(operation: Norm, tensors: list[Tensor], count: int, step: Step) -> Tensor:
    x = _wide(tensors[0]).view(-1, operation.size)
    if operation.is_centered:
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + operation.eps)
    if operation.weight is not None:
        weight = _wide(operation.weight.read()).flatten()
        x = x.view(-1, len(weight)) * (weight + operation.weight_offset)
    if operation.bias is not None:
        x = x + operation.bias.read().flatten()
    return x.view(count, -1).to(operation.output.dtype)


def _combine(operation: Combine, tables: dict[int, Tensor], tensors: list[Tensor], count: int, step: Step) -> Tensor:
    sources = dict(zip(operation.sources, map(_wide, tensors), strict=True))
    total = _wide(tensors[0].new_zeros(count, operation.output.width))
    for term in operation.terms:
        product: Tensor | float = term.scale
        for factor in term.factors:
            columns = tables[id(factor)]
            values = sources[factor.source].index_select(1, columns.clamp_min(0))
            values = (FUNCTIONS | ANGLE_FUNCTIONS)[factor.function](values) if factor.function else values
            product = (values + factor.offset).masked_fill(columns == ABSENT, 0.0) * product
        total = total + product
    return total.to(operation.output.dtype)


def _lookup(operation: Lookup, tensors: list[Tensor], count: int, step: Step) -> Tensor:
    table = operation.table.read() if isinstance(operation.table, Weight) else tensors[1]
    return table.index_select(0, tensors[0].long().flatten()).to(operation.output.dtype)


def _ranking(operation: Ranking, tensors: list[Tensor], count: int, step: Step) -> Tensor:
    if operation.kind == "softmax":
        return _wide(tensors[0]).softmax(1).to(operation.output.dtype)
    values, places = tensors[0].topk(operation.output.width)
    return places if operation.kind == "places" else values.to(operation.output.dtype)


def _attention(operation: Attention, backend: Backend, tensors: list[Tensor], count: int, step: Step) -> Tensor:
    kv, batch = step.layer(operation.layer)
    dtype, heads, kv_heads = operation.spec.dtype, operation.spec.num_heads, operation.spec.num_kv_heads
    if operation.new is not None:
        key, value = (tensor.to(dtype).view(count, kv_heads, -1) for tensor in tensors[1:3])
        backend.write(kv, key, value, batch)
    return attend_rows(operation, backend, tensors[0].to(dtype).view(count, heads, -1), tensors[-1], kv, batch)


def attend_rows(
    operation: Attention, backend: Backend, query: Tensor, sinks: Tensor, kv: LayerKV, batch: Batch
) -> Tensor:
    """Attend over what has been stored. `sinks` counts only if the operation has any."""
    scoring = operation.scoring if operation.sinks is None else replace(operation.scoring, sinks=sinks[0])
    return backend.attend(query, kv, batch, scoring).flatten(1)


def plain_recurrence(operation: Convolution | DeltaRule, tensors: list[Tensor], count: int, step: Step) -> Tensor:
    kv, batch = step.layer(operation.layer)
    starts, outputs = batch.query_starts.tolist(), []
    for start, end, length, slot in zip(
        starts, starts[1:], batch.context_lens.tolist(), batch.slots.tolist(), strict=False
    ):
        state = kv.states[slot].zero_() if length == end - start else kv.states[slot]
        inputs = [tensor[start:end].to(state.dtype) for tensor in tensors]
        if isinstance(operation, Convolution):
            bias = None if operation.bias is None else operation.bias.read()
            outputs.append(recurrent.convolve(state, inputs[0], operation.weight.read(), bias))
        else:
            outputs.append(recurrent.delta_rule(state, *inputs))
    return torch.cat(outputs).to(operation.output.dtype)
