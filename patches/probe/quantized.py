"""Tries each quantized linear layer alone, to learn what it does to its input."""

from collections.abc import Iterator

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_paged.errors import NotPageable
from hf_paged.patches import compat

OUTLIER = 1000.0
ROUNDING = 1e-3  # of a sum of two outputs against the output of the sum. Float32 is far below, and int8 above


def check_per_token(model: PreTrainedModel) -> None:
    """A scale, or a choice of outliers, that is taken over the whole batch makes a token depend on its neighbours."""
    for name, layer, x in _trials(model):
        calm = _run(layer, x)[0]
        x[0, 1:, ::2] *= OUTLIER
        if not torch.equal(calm.nan_to_num(), _run(layer, x)[0].nan_to_num()):
            raise NotPageable(
                f"{name} quantizes each token by what the others in its batch hold",
                "To use the kernels, quantize only weights or each token alone, as with llm_int8_threshold=0",
            )


def rounds_activations(model: PreTrainedModel) -> bool:
    """If so, the least difference in a sum's order can flip a rounding, and then spreads as in half precision."""
    for _, layer, x in _trials(model):
        x[0, 2], x[0, 3] = x[0, 0] + x[0, 1], 0
        first, second, both, neither = _run(layer, x)
        if (first + second - both - neither).norm() > ROUNDING * both.norm():
            return True
    return False


def _trials(model: PreTrainedModel) -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
    """Yield each quantized layer, with four tokens for it."""
    generator = torch.Generator().manual_seed(0)
    for name, layer in model.named_modules():
        if compat.is_quantized_linear(layer):
            x = torch.rand(1, 4, layer.in_features, generator=generator, device="cpu") - 0.5
            device = next(layer.parameters(), x).device
            yield name, layer, x.to("cpu" if device.type == "meta" else device, model.dtype)


def _run(layer: nn.Module, x: torch.Tensor) -> torch.Tensor:
    output = layer(x)
    return (output if type(output) is torch.Tensor else output.dequantize())[0].float()
