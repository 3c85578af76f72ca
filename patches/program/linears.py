"""Runs the linear layers that eager code calls on the fused kernels too, with any number of rows."""

from collections.abc import Sequence
from contextlib import suppress
from typing import cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hf_paged.engine.forward_batch import autocast_as, autocast_state
from hf_paged.kernels.fused import FLOATS, PLAIN_TENSORS, Linear, MismatchError, Rows, Step, Weight
from hf_paged.kernels.segments import FusedSegment, Fusions
from hf_paged.patches.model.attention import current_handler
from hf_paged.patches.model.packed import PagedHandler


def is_plain_linear(module: nn.Module, dtypes: Sequence[torch.dtype]) -> bool:
    if type(module) not in (nn.Linear, Conv1D) or "forward" in vars(module) or module._buffers:
        return False
    tensors = [tensor for tensor in module._parameters.values() if tensor is not None]
    is_plain = all(type(t) is nn.Parameter and t.layout == torch.strided and t.is_contiguous() for t in tensors)
    kinds = {tensor.dtype for tensor in tensors}
    return is_plain and module._parameters.keys() == {"weight", "bias"} and len(kinds) == 1 and kinds <= set(dtypes)


class FusedLinear:
    """Stands in for the forward of a plain linear layer."""

    def __init__(self, module: nn.Module, fusions: Fusions) -> None:
        self.module, self.fusions = module, fusions
        table = module._parameters
        self.weight, self.bias = (
            None if table[name] is None else Weight.at(table, name) for name in ("weight", "bias")
        )
        self._segments: dict[torch.dtype, FusedSegment] = {}

    def __call__(self, input: Tensor) -> Tensor:
        return self.run(cast(PagedHandler, current_handler.get()).step, input)

    def run(self, step: Step, input: Tensor) -> Tensor:
        x = input
        weight, is_transposed = cast(Weight, self.weight), type(self.module) is Conv1D
        outputs, inputs = weight.shape[::-1] if is_transposed else weight.shape
        autocast = dict(autocast_state([weight.device.type]))
        dtype = autocast.get(weight.device.type, weight.dtype)
        is_plain = type(x) in PLAIN_TENSORS and x.numel() and x.shape[-1:] == (inputs,) and x.device == weight.device
        if is_plain and (x.dtype == dtype or (autocast and x.dtype in FLOATS)):
            if dtype not in self._segments:
                linear = Linear(Rows(outputs, dtype), Rows(inputs, dtype), weight, self.bias, is_transposed)
                self._segments[dtype] = self.fusions.compile([linear], [linear.output], weight.device)
            rows = x.reshape(-1, inputs).contiguous()
            with suppress(MismatchError), autocast_as((), [weight.device.type]):
                return self._segments[dtype]([rows], len(rows), step)[0].to(dtype).view(*x.shape[:-1], outputs)
        return type(self.module).forward(self.module, x)
