"""Finds the weights that the kernels read in place: torchao's int8, and bitsandbytes' 4-bit codes."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hf_paged.kernels.fused import CODE_GROUP, CODE_TILE, FLOATS, SCALE_GROUP, FormatKind, Weight
from hf_paged.kernels.plain import quantized_linear
from hf_paged.patches.program.recording import Recorder

ROW_UNIT, MAX_INPUTS = 4, 2**17  # rows of codes that are multiplied together, and the longest whose scales have room
Part = tuple[Any, torch.dtype, int]  # a tensor, with the dtype and the size that it must have


class Found(NamedTuple):
    kind: FormatKind
    sizes: tuple[int, int]
    tensors: dict[str, Tensor]  # as `plain.dequantize` takes them


def find_format(layer: nn.Module) -> Found | None:
    """Describe a layer's weight as it is now, if nothing but that weight is quantized, in a way that we know."""
    weight: Any = layer._parameters.get("weight")
    library, name = type(weight).__module__.partition(".")[0], type(weight).__name__
    kind: FormatKind
    if (library, name, type(layer)) == ("torchao", "Int8Tensor", nn.Linear):
        kind, sizes, parts = "int8", tuple(weight.shape), _int8_parts(weight)
    elif (library, name) == ("bitsandbytes", "Params4bit") and type(layer).__module__ == "bitsandbytes.nn.modules":
        if (state := weight.quant_state) is None or tuple(state.shape) != (layer.out_features, layer.in_features):
            return None
        is_tiled = getattr(state, "packing_format_for_cpu", False)
        kind, sizes = "tiled_codes" if is_tiled else "codes", tuple(state.shape)
        parts = _code_parts(weight.data, state, is_tiled)
    else:
        return None
    is_sound = all(
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.is_contiguous()
        and (tensor.dtype, tensor.numel()) == (dtype, size)
        for tensor, dtype, size in parts.values()
    )
    return Found(kind, sizes, {name: part[0] for name, part in parts.items()}) if parts and is_sound else None


def _int8_parts(weight: Any) -> dict[str, Part]:
    has_plain_input = weight.act_quant_kwargs is None and getattr(weight, "act_pre_scale", None) is None
    if not has_plain_input or list(weight.block_size) != [1, weight.shape[-1]]:
        return {}
    return {
        "data": (weight.qdata, torch.int8, weight.numel()),
        "scales": (weight.scale, torch.float32, weight.shape[0]),
    }


def _code_parts(data: Tensor, state: Any, is_tiled: bool) -> dict[str, Part]:
    outputs, inputs = state.shape
    is_ragged = inputs % CODE_GROUP or outputs % (CODE_TILE if is_tiled else ROW_UNIT)
    if state.blocksize != CODE_GROUP or is_ragged or inputs > MAX_INPUTS:
        return {}
    groups = outputs * inputs // CODE_GROUP
    parts: dict[str, Part] = {
        "data": (data, torch.uint8, outputs * inputs // 2),
        "scales": (state.absmax, torch.bfloat16 if is_tiled else torch.float32, groups),
        "code": (state.code, torch.float32, 16),
    }
    if not state.nested:
        return parts
    if is_tiled or state.state2.blocksize != SCALE_GROUP:
        return {}
    return parts | {
        "scales": (state.state2.absmax, torch.float32, -(-groups // SCALE_GROUP)),
        "scale_places": (state.absmax, torch.uint8, groups),
        "scale_code": (state.state2.code, torch.float32, 256),
        "scale_offset": (state.offset, torch.float32, 1),
    }


class QuantizedParts(Mapping[str, Any]):
    """The tensors inside a layer's weight. There are none once it is stored in another way than at first."""

    def __init__(self, layer: nn.Module, first: Found) -> None:
        self.layer, self.kind, self.sizes, self._names = layer, first.kind, first.sizes, list(first.tensors)

    def __getitem__(self, name: str) -> Any:
        return self._read()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())

    def _read(self) -> dict[str, Tensor]:
        found = find_format(self.layer)
        is_alike = found and (found.kind, found.sizes, list(found.tensors)) == (self.kind, self.sizes, self._names)
        return found.tensors if found and is_alike else {}


def is_readable(module: nn.Module) -> bool:
    if not isinstance(module, nn.Linear) or "forward" in vars(module) or module._buffers:
        return False
    has_plain_bias = module.bias is None or (type(module.bias) is nn.Parameter and module.bias.dtype in FLOATS)
    return has_plain_bias and find_format(module) is not None


def quantized_weights(layer: nn.Module) -> dict[str, Weight]:
    found = find_format(layer)
    parts = QuantizedParts(layer, found) if found else {}
    return {name: Weight.at(parts, name) for name in parts}


class RecordedQuantized:
    """The forward of a layer's `clone`, with the product as one node."""

    def __init__(self, recorder: Recorder, clone: nn.Module, weights: dict[str, Weight]) -> None:
        self.recorder, self.clone = recorder, clone
        own = [weight for weight in weights.values() if isinstance(weight.table, QuantizedParts)]
        self.table: Any = own[0].table
        self.parts = [weight.read() for weight in own]
        for weight, part in zip(own, self.parts, strict=True):
            recorder.declare(part, weight)

    def __call__(self, x: Tensor) -> Tensor:
        rows, sizes = x.reshape(-1, x.shape[-1]), self.table.sizes
        args: tuple[Any, ...] = rows, self.table.kind, sizes, *self.parts
        if self.recorder.is_recording:  # which takes no notice of values
            product = self.recorder.as_one_node(quantized_linear, args, lambda: rows.new_zeros(len(rows), sizes[0]))
        else:
            product = quantized_linear(*args)
        bias = self.clone._parameters["bias"]
        return (product if bias is None else product + bias).to(x.dtype).view(*x.shape[:-1], sizes[0])
