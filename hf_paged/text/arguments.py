"""The arguments by which a command is told its model."""

import argparse
from pathlib import Path

import torch

from hf_paged.text import loading
from hf_paged.text.generator import TextGenerator


def add_model_arguments(parser: argparse.ArgumentParser, adapter_help: str) -> None:
    parser.add_argument("model", help="a name on the Hub or a folder")
    group = parser.add_argument_group("model")
    dtypes = "auto", "float32", "bfloat16", "float16"
    group.add_argument("--dtype", choices=dtypes, help="by default, float32 on a CPU, else auto")
    group.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    group.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    group.add_argument("--max-kv-memory", metavar="SIZE", help="a cap on the KV cache, such as 4GiB")
    group.add_argument("--no-speculation", action="store_true", help="verify no guessed tokens")
    group.add_argument("--adapter", action="append", default=[], metavar="[NAME=]PATH", help=adapter_help)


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


def load_generator(arguments: argparse.Namespace, progress: bool) -> TextGenerator:
    options = {"dtype": dtype_of(arguments), "device_map": arguments.device}
    options["trust_remote_code"] = arguments.trust_remote_code
    model = loading.load_model(arguments.model, options, None)
    for name, path in adapters_of(arguments).items():
        model.load_adapter(path, adapter_name=name)
    tokenizer = loading.load_beside("tokenizer", None, arguments.model, options)
    processor = None if loading.has_text_form(model) else arguments.model
    paged_options = {"max_kv_memory": arguments.max_kv_memory, "progress": progress}
    paged_options["speculate"] = False if arguments.no_speculation else "auto"
    return TextGenerator(model.eval(), tokenizer, processor=processor, paged_options=paged_options)


def in_commands_words(error: Exception) -> str:
    if "Repo id must" in str(error):
        return f"there is no such folder, and it is no name on the Hub either ({error})"
    return str(error).replace("the argument `trust_remote_code=True`", "--trust-remote-code")
