"""Loads the model that a command's arguments name."""

import argparse
import importlib.util
from pathlib import Path
from typing import Any

from transformers import BitsAndBytesConfig, PreTrainedConfig, TorchAoConfig

from hf_paged.session import Session, loading


def dtype_of(arguments: argparse.Namespace) -> str:
    return arguments.dtype or ("float32" if arguments.device == "cpu" else "auto")


def adapters_of(arguments: argparse.Namespace) -> dict[str, str]:
    """Their paths by their names. One with no name is "default"."""
    pairs = [
        each.split("=", 1) if "=" in each and not Path(each).exists() else ("default", each)
        for each in arguments.adapter
    ]
    if len(adapters := dict(pairs)) < len(pairs):
        raise ValueError("two adapters have the same name: pass each as --adapter NAME=PATH")
    return adapters


def load_session(arguments: argparse.Namespace, progress: bool, prefix_cache: bool = True) -> Session:
    options: dict[str, Any] = {"dtype": dtype_of(arguments), "device_map": arguments.device}
    options["trust_remote_code"] = arguments.trust_remote_code
    if arguments.quantize:
        options["quantization_config"] = _quantization(arguments)
    model = loading.load_model(arguments.model, options, None)
    for name, path in adapters_of(arguments).items():
        model.load_adapter(path, adapter_name=name)
    tokenizer = loading.load_beside("tokenizer", None, arguments.model, options)
    processor = None if loading.has_text_form(model) else arguments.model
    paged_options = {"max_kv_memory": arguments.max_kv_memory, "progress": progress, "prefix_cache": prefix_cache}
    paged_options["speculate"] = False if arguments.no_speculation else "auto"
    paged_options["kv_dtype"] = arguments.kv_dtype
    session = Session(model.eval(), tokenizer, processor, paged_options=paged_options, is_private=True)
    session.load()
    return session


def _quantization(arguments: argparse.Namespace) -> Any:
    library = "torchao" if arguments.quantize == "int8" else "bitsandbytes"
    if importlib.util.find_spec(library) is None:
        raise ValueError(f"--quantize {arguments.quantize} needs {library}: pip install {library}")
    config = PreTrainedConfig.get_config_dict(arguments.model)[0]
    if config.get("quantization_config"):  # which Transformers would prefer, with only a warning
        raise ValueError(f"{arguments.model} is quantized already: leave out --quantize")
    if library == "torchao":
        return TorchAoConfig(importlib.import_module("torchao.quantization").Int8WeightOnlyConfig(version=2))
    dtype = dtype_of(arguments)
    dtype = config.get("dtype") or config.get("torch_dtype") if dtype == "auto" else dtype
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def in_commands_words(error: Exception) -> str:
    if "Repo id must" in str(error):
        return f"there is no such folder, and it is no name on the Hub either ({error})"
    return str(error).replace("the argument `trust_remote_code=True`", "--trust-remote-code")
