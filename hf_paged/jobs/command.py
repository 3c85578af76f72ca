"""The arguments of `hf-paged generate`, and what it prints."""

import argparse
import codecs
import json
import sys
import time
from pathlib import Path
from typing import Any

from hf_paged.errors import PagedError, RowError
from hf_paged.jobs.job import Job, with_sampling
from hf_paged.jobs.output import Output
from hf_paged.jobs.reading import FORMATS, Input, JobError
from hf_paged.text import TextGenerator
from hf_paged.text.arguments import adapters_of, add_model_arguments, dtype_of, in_commands_words, load_generator
from hf_paged.text.settings import of_row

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
OPTIONS = ("format", "encoding", "input_column", "settings_column", "image_column", "output_prefix", "chat", "system")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a PEFT adapter for all rows, or with a name for those whose settings name it; may be repeated"
    add_model_arguments(parser, text)
    parser.add_argument("input", type=Path, help="JSON Lines, Parquet, CSV, TSV, or a prompt on each line")
    parser.add_argument("output", type=Path, help="JSON Lines. Run the same command again to go on with it")
    parser.add_argument("--overwrite", action="store_true", help="start afresh, whatever OUTPUT holds")
    parser.add_argument("--on-error", choices=("record", "raise"), default="record", help="what a bad row does")
    files = parser.add_argument_group("input and output")
    files.add_argument("--format", choices=sorted(set(FORMATS.values())), help="by default, the suffix says")
    files.add_argument(
        "--encoding", type=_encoding, help="of the input, if that is not UTF-8 and has no byte-order mark"
    )
    files.add_argument("--input-column", metavar="NAME", help="of the prompts (default: prompt, or else messages)")
    files.add_argument("--settings-column", metavar="NAME", help="of each row's own settings, as a JSON object")
    files.add_argument("--image-column", metavar="NAME", help="of each row's images")
    files.add_argument("--output-prefix", default="", metavar="TEXT", help="for the names of the new fields")
    files.add_argument("--chat", action="store_true", help="take a string as a user's message")
    files.add_argument("--system", metavar="TEXT", help="a system message for each row; it implies --chat")
    settings = parser.add_argument_group("settings")
    for name, (kind, text) in SETTINGS.items():
        settings.add_argument(
            f"--{name.replace('_', '-')}", type=kind, metavar="TEXT" if kind is str else "N", help=text
        )
    settings.add_argument("--stop", action="append", metavar="TEXT", help="ends a completion; may be repeated")
    settings.add_argument(
        "--json-schema", metavar="FILE", help="each completion is JSON of this schema: a file, or its text"
    )


def run(arguments: argparse.Namespace) -> int:
    """Exits with 0 if every row has its line, with 2 if the job cannot go on, and with 130 at Ctrl-C."""
    output, started_at = Output(arguments.output, arguments.output_prefix), time.monotonic()
    before: int | None = None  # the tokens of earlier runs, if this one has work

    def load() -> TextGenerator:
        nonlocal before, started_at
        generator = load_generator(arguments, progress=True)
        before, started_at = output.counts["tokens"], time.monotonic()
        return generator

    try:
        _job(arguments, output).run(load, arguments.overwrite, _tell)
    except KeyboardInterrupt:
        _tell(f"interrupted after {output.counts['rows']:,} rows. Run the same command again to go on")
        return 130
    except (JobError, PagedError, RowError, OSError, ImportError, ValueError, TypeError) as error:
        _tell(in_commands_words(error))
        return 2
    counts, seconds = output.counts, time.monotonic() - started_at
    reasons = f"{counts['stop']:,} stopped, {counts['length']:,} reached the length, {counts['error']:,} errors"
    _tell(f"{counts['rows']:,} rows in {output.path}: {reasons}")
    if before is not None:
        tokens = counts["tokens"] - before
        _tell(f"{tokens:,} tokens in {seconds:.1f} s, {tokens / seconds:,.0f} tokens/s")
    return 0


def _job(arguments: argparse.Namespace, output: Output) -> Job:
    arguments.format = arguments.format or FORMATS.get(arguments.input.suffix.lower())
    if arguments.format is None:
        raise JobError(
            f"the suffix of {arguments.input} names no format that can be read: convert it, or pass --format"
        )
    arguments.dtype = dtype_of(arguments)
    given = {name: getattr(arguments, name) for name in SETTINGS} | {"stop_strings": arguments.stop}
    if name := next((name for name, value in given.items() if value != value), None):
        raise JobError(f"--{name.replace('_', '-')} is not a number")
    given["json_schema"] = _schema(arguments.json_schema)
    settings = {"max_new_tokens": 256} | of_row(given, is_from_column=False)
    settings = {"do_sample": False} | with_sampling(settings)
    adapters = adapters_of(arguments)
    if adapters:
        settings["adapter"] = "default" if "default" in adapters else "__base__"
    options = {name: getattr(arguments, name) for name in (*OPTIONS, "dtype")} | {"adapters": list(adapters)}
    source = Input(arguments.input, arguments.format, arguments.encoding, arguments.input_column)
    return Job(source, output, [arguments.model, *adapters.values()], settings, options, arguments.on_error)


def _schema(given: str | None) -> Any:
    if given is None:
        return None
    try:
        return json.loads(given if given.lstrip().startswith("{") else Path(given).read_bytes())
    except (OSError, ValueError) as error:
        raise JobError(f"--json-schema cannot be read: {error}") from None


def _encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _tell(message: str) -> None:
    print(f"hf-paged: {message}", file=sys.stderr)
