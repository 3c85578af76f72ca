"""The `hf-paged` command. It imports torch only once its arguments are read."""

import importlib
import sys

from hf_paged.cli.arguments import make_parser


def main(argv: list[str] | None = None) -> int:
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return 130


def _run(argv: list[str]) -> int:
    if argv[:1] == ["eval"]:  # whose arguments are lm-eval's
        return int(importlib.import_module("hf_paged.cli.evaluate").run(argv[1:]))
    arguments = make_parser().parse_args(argv)
    if arguments.device is None:
        arguments.device = "cuda" if importlib.import_module("torch").cuda.is_available() else "cpu"
    return int(importlib.import_module(f"hf_paged.cli.{arguments.module}").run(arguments))
