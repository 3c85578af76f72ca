"""Loads the model that a command's arguments name."""

import argparse
from pathlib import Path
from typing import Any

from hf_paged.cli import quantizing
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
        options["quantization_config"] = quantizing.config_for(arguments.quantize, arguments.model, options["dtype"])
    model = loading.load_model(arguments.model, options, None)
    if arguments.quantize:
        quantizing.check(arguments.quantize, model)
        quantizing.keep_untiled(model)
    for name, path in adapters_of(arguments).items():
        model.load_adapter(path, adapter_name=name)
    tokenizer = loading.load_beside("tokenizer", None, arguments.model, options)
    processor = None if loading.has_text_form(model) else arguments.model
    paged_options = {"max_kv_memory": arguments.max_kv_memory, "progress": progress, "prefix_cache": prefix_cache}
    paged_options["speculate"] = False if arguments.no_speculation else "auto"
    paged_options["kv_dtype"] = arguments.kv_dtype
    session = Session(model.eval(), tokenizer, processor, paged_options=paged_options, is_private=True)
    session.load()
    if arguments.kv_dtype:  # which the model may rule out
        session.warm_up()
    return session


def in_commands_words(error: Exception) -> str:
    if "Repo id must" in str(error):
        return f"there is no such folder, and it is no name on the Hub either ({error})"
    return str(error).replace("the argument `trust_remote_code=True`", "--trust-remote-code")
