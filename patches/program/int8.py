"""Finds torchao's int8 weights in linear layers, so that the kernels read them in place."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hf_paged.kernels.fused import Weight
from hf_paged.kernels.plain import int8_linear
from hf_paged.patches.program.recording import Recorder

PARTS = ("qdata", "scale")


class Int8Parts(Mapping[str, Any]):
    """The tensors inside a layer's weight as it is now. There are none unless only the weight is quantized, by rows."""

    def __init__(self, layer: nn.Module) -> None:
        self._parameters = layer._parameters

    def __getitem__(self, name: str) -> Any:
        return self._read()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())

    def _read(self) -> dict[str, Tensor]:
        weight: Any = self._parameters.get("weight")
        kind = type(weight)
        if kind.__name__ != "Int8Tensor" or not kind.__module__.startswith("torchao."):
            return {}
        has_plain_input = weight.act_quant_kwargs is None and getattr(weight, "act_pre_scale", None) is None
        is_by_rows = list(weight.block_size) == [1, weight.qdata.shape[-1]]
        return {name: getattr(weight, name) for name in PARTS} if has_plain_input and is_by_rows else {}


def is_int8_linear(module: nn.Module) -> bool:
    if type(module) is not nn.Linear or "forward" in vars(module) or module._buffers or not Int8Parts(module):
        return False
    data, scales = Int8Parts(module).values()
    is_dense = all(type(part) is Tensor and part.is_cpu and part.is_contiguous() for part in (data, scales))
    has_plain_bias = module.bias is None or type(module.bias) is nn.Parameter
    kinds = data.dtype, scales.dtype, scales.numel()
    return is_dense and has_plain_bias and kinds == (torch.int8, torch.float32, len(data))


def int8_weights(layer: nn.Module) -> dict[str, Weight]:
    parts = Int8Parts(layer)
    return {name: Weight.at(parts, name) for name in parts}


class RecordedInt8:
    """The forward of a layer's `clone`, with the product as one node."""

    def __init__(self, recorder: Recorder, clone: nn.Module, weights: dict[str, Weight]) -> None:
        self.recorder, self.clone = recorder, clone
        self.parts = [weights[name].read() for name in PARTS]
        for name, part in zip(PARTS, self.parts, strict=True):
            recorder.declare(part, weights[name])

    def __call__(self, input: Tensor) -> Tensor:
        args = input.reshape(-1, input.shape[-1]), *self.parts
        product = self.recorder.as_one_node(int8_linear, args, lambda: int8_linear(*args))
        bias = self.clone._parameters["bias"]
        return (product if bias is None else product + bias).to(input.dtype).view(*input.shape[:-1], product.shape[-1])
