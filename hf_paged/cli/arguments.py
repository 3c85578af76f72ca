"""The arguments of each command."""

import argparse
import codecs
import importlib.metadata
import re
from pathlib import Path

import hf_paged
from hf_paged.jobs.reading import FORMATS
from hf_paged.server import MAX_QUEUE
from hf_paged.server.startup import KEY_VARIABLE

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS: dict[str, tuple[type, str]] = {
    "max_new_tokens": (int, "the most tokens in a completion (default: 256)"),
    "temperature": (float, "above 0 it samples; without it, or at 0, decoding is greedy"),
    "top_k": (int, "sample from this many of the likeliest tokens"),
    "top_p": (float, "sample from the likeliest tokens that have this much of the probability"),
    "min_p": (float, "sample from the tokens with at least this share of the best one's probability"),
    "seed": (int, "fixes each row's samples, also across interruptions"),
    "num_return_sequences": (int, "completions for each row; above 1, each output field is a list"),
    "repetition_penalty": (float, "as in Transformers"),
    "presence_penalty": (float, "lowers the score of a token that has been generated"),
    "frequency_penalty": (float, "lowers it for each time that it has been"),
    "logprobs": (int, "0 for the log-probability of each token, or N for those of the N best too"),
    "regex": (str, "each completion matches it"),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hf-paged", description=hf_paged.__doc__)
    parser.add_argument("--version", action="version", version=f"hf-paged {_version()}")
    commands = parser.add_subparsers(required=True, dest="command", metavar="command")
    demo = commands.add_parser("demo", help="run stock and paged generate side by side")
    demo.add_argument("--model", default=DEMO_MODEL, help="a name on the Hub or a folder (default: %(default)s)")
    demo.add_argument("--max-new-tokens", type=_positive, default=64, metavar="N")
    check = commands.add_parser("check", help="show a model's route and backend, and compare it with stock")
    check.add_argument("model", help="a name on the Hub or a folder")
    for command in (demo, check):
        command.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
        command.add_argument("--device", help="by default, cuda if there is a GPU")
        command.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the model")
        command.set_defaults(module="compare")
    generate = commands.add_parser("generate", help="complete the prompts of a file, in a job that can resume")
    generate.set_defaults(module="generate")
    _add_job_arguments(generate)
    serve = commands.add_parser("serve", help="serve a model over OpenAI's protocol")
    serve.set_defaults(module="serve")
    _add_server_arguments(serve)
    commands.add_parser("eval", help="run lm-eval's command line, with hf-paged as its default model")
    return parser


def _add_model_arguments(parser: argparse.ArgumentParser, adapter_help: str) -> None:
    parser.add_argument("model", help="a name on the Hub or a folder")
    group = parser.add_argument_group("model")
    dtypes = "auto", "float32", "bfloat16", "float16"
    group.add_argument("--dtype", choices=dtypes, help="by default, float32 on a CPU, else auto")
    group.add_argument("--device", help="by default, cuda if there is a GPU")
    group.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    group.add_argument("--max-kv-memory", metavar="SIZE", help="a cap on the KV cache, such as 4GiB")
    text = "the linear layers but the head, as the model loads: with torchao, or with bitsandbytes. This is lossy"
    group.add_argument("--quantize", choices=("int8", "nf4"), help=text)
    group.add_argument("--kv-dtype", choices=("int8",), help="store the KV cache in fewer bytes. This is lossy")
    group.add_argument("--no-speculation", action="store_true", help="verify no guessed tokens")
    group.add_argument("--adapter", action="append", default=[], metavar="[NAME=]PATH", help=adapter_help)


def _add_job_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a PEFT adapter for all rows, or with a name for those whose settings name it; may be repeated"
    _add_model_arguments(parser, text)
    parser.add_argument(
        "input", type=Path, help="JSON, JSON Lines, CSV, TSV, .xlsx, Parquet, a saved dataset, or a prompt on each line"
    )
    parser.add_argument("output", type=Path, help="JSON Lines. Run the same command again to go on with it")
    text = "start afresh, unless OUTPUT is this very job's and unfinished. What it held goes to OUTPUT.overwritten"
    parser.add_argument("--overwrite", action="store_true", help=text)
    parser.add_argument("--retry-errors", action="store_true", help="do the rows again that failed in an earlier run")
    text = "do every Nth row from row I, counted from 0. Give each shard an OUTPUT of its own"
    parser.add_argument("--shard", type=_shard, default=(0, 1), metavar="I/N", help=text)
    parser.add_argument("--on-error", choices=("record", "raise"), default="record", help="what a bad row does")
    files = parser.add_argument_group("input and output")
    files.add_argument("--format", choices=FORMATS, help="by default, the suffix says")
    files.add_argument(
        "--encoding", type=_encoding, help="of the input, if that is not UTF-8 and has no byte-order mark"
    )
    files.add_argument(
        "--input-column", metavar="NAME", help="of the prompts (default: prompt, messages or conversations)"
    )
    files.add_argument("--template", metavar="TEXT", help="builds the prompts from columns, as in 'Translate: {text}'")
    files.add_argument("--settings-column", metavar="NAME", help="of each row's own settings, as a JSON object")
    files.add_argument("--image-column", metavar="NAME", help="of each row's images")
    files.add_argument("--output-prefix", default="", metavar="TEXT", help="for the names of the new fields")
    files.add_argument("--chat", action="store_true", help="take a string as a user's message")
    files.add_argument("--system", metavar="TEXT", help="a system message for each row; it implies --chat")
    text = "for a chat that ends with an assistant's message: write a new one in its place, or go on with it"
    files.add_argument("--final-answer", choices=("replace", "continue"), help=text)
    settings = parser.add_argument_group("settings")
    for name, (kind, text) in SETTINGS.items():
        settings.add_argument(
            f"--{name.replace('_', '-')}", type=kind, metavar="TEXT" if kind is str else "N", help=text
        )
    settings.add_argument("--stop", action="append", metavar="TEXT", help="ends a completion; may be repeated")
    settings.add_argument(
        "--json-schema", metavar="FILE", help="each completion is JSON of this schema: a file, or its text"
    )


def _add_server_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser, "a PEFT adapter for all requests, or with a name to ask for it by; may be repeated")
    parser.add_argument("--host", default="127.0.0.1", help="(default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    parser.add_argument("--name", help="by which requests ask for the model (default: MODEL)")
    parser.add_argument("--api-key", metavar="KEY", help=f"other users of a machine can see it: prefer {KEY_VARIABLE}")
    text = "a Jinja chat template, in place of the model's own or for a model that has none"
    parser.add_argument("--chat-template", type=Path, metavar="FILE", help=text)
    parser.add_argument("--no-prefix-cache", action="store_true", help="let no two requests share any KV")
    text = "sequences that may run or wait, past which a request gets 429 (default: %(default)s)"
    parser.add_argument("--max-queue", type=int, default=MAX_QUEUE, metavar="N", help=text)
    text = "for running requests to end after SIGTERM or Ctrl-C (default: %(default)s)"
    parser.add_argument("--shutdown-seconds", type=int, default=30, metavar="N", help=text)


def _version() -> str:
    try:
        return importlib.metadata.version("hf-paged")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]+)/([0-9]+)", text)) or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I below N: four shards are 0/4 to 3/4")
    return int(match[1]), int(match[2])


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
