"""The `hf-paged` command. It imports torch only once its arguments are read."""

import importlib

from hf_paged.cli.arguments import make_parser


def main(argv: list[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    if arguments.device is None:
        arguments.device = "cuda" if importlib.import_module("torch").cuda.is_available() else "cpu"
    return int(importlib.import_module(f"hf_paged.cli.{arguments.module}").run(arguments))
