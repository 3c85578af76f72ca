"""`--quantize`: has Transformers quantize a model as it loads, and sees that it has."""

import importlib
import importlib.util
import sys
from typing import Any

from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel, TorchAoConfig

LIBRARIES = {"int8": "torchao", "nf4": "bitsandbytes"}
MOST = 0.9  # of the weights


def config_for(kind: str, model: str, dtype: str) -> Any:
    if importlib.util.find_spec(library := LIBRARIES[kind]) is None:
        raise ValueError(f"--quantize {kind} needs {library}: pip install {library}")
    config = PreTrainedConfig.get_config_dict(model)[0]
    if not config:
        raise ValueError(f"--quantize needs a whole model. If {model} is an adapter, pass it as --adapter")
    if config.get("quantization_config"):  # which Transformers would prefer, with only a warning
        raise ValueError(f"{model} is quantized already: leave out --quantize")
    # Latent attention reads its expanding layer by heads. A list replaces Transformers' own, which names the head.
    spared = ["lm_head", ".*kv_b_proj"] if config.get("text_config", config).get("kv_lora_rank") else None
    if kind == "int8":
        return TorchAoConfig(importlib.import_module("torchao.quantization").Int8WeightOnlyConfig(version=2), spared)
    dtype = config.get("dtype") or config.get("torch_dtype") if dtype == "auto" else dtype
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype, "llm_int8_skip_modules": spared}
    return BitsAndBytesConfig(load_in_4bit=True, **settings)


def keep_untiled(model: PreTrainedModel) -> None:
    """On a CPU with BF16, bitsandbytes tiles each weight at its first forward, and fails if the tiles do not fit."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu") and (layer.out_features % 32 or layer.in_features % 64):
            layer.support_avx512bf16_for_cpu = False


def check(kind: str, model: PreTrainedModel) -> None:
    """A library passes over the layers that it does not know, such as experts, in silence."""
    head = model.get_output_embeddings()
    layers = [layer for layer in model.modules() if layer is not head and not isinstance(layer, nn.Embedding)]
    weights = [weight for layer in layers for weight in layer.parameters(recurse=False) if weight.ndim > 1]
    dense = sum(weight.numel() for weight in weights if type(weight) is nn.Parameter)
    quantized = sum(weight.numel() for weight in weights if type(weight) is not nn.Parameter) * (1 + (kind == "nf4"))
    if not quantized:
        raise ValueError(f"{LIBRARIES[kind]} quantizes none of this model's layers: leave out --quantize {kind}")
    if (share := quantized / (quantized + dense)) < MOST:
        print(f"hf-paged: {LIBRARIES[kind]} has quantized only {share:.0%} of the layers' weights", file=sys.stderr)
