"""`hf-paged generate`: runs a job, and says how it went."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

from hf_paged.cli.arguments import SETTINGS
from hf_paged.cli.loading import adapters_of, dtype_of, in_commands_words, load_session
from hf_paged.errors import PagedError, RowError
from hf_paged.jobs.job import Job, with_sampling
from hf_paged.jobs.output import Output
from hf_paged.jobs.reading import FORMATS, Input, JobError
from hf_paged.session import Session
from hf_paged.session.settings import of_row

OPTIONS = ("format", "encoding", "input_column", "settings_column", "image_column", "output_prefix", "chat", "system")


def run(arguments: argparse.Namespace) -> int:
    """Exits with 0 if every row has its line, with 2 if the job cannot go on, and with 130 at Ctrl-C."""
    output, started_at = Output(arguments.output, arguments.output_prefix), time.monotonic()
    before: int | None = None  # the tokens of earlier runs, if this one has work

    def load() -> Session:
        nonlocal before, started_at
        session = load_session(arguments, progress=True)
        before, started_at = output.counts["tokens"], time.monotonic()
        return session

    try:
        _job(arguments, output).run(load, arguments.overwrite, _tell)
    except KeyboardInterrupt:
        _tell(f"interrupted after {_count(output.counts['rows'], 'row')}. Run the same command again to go on")
        return 130
    except (JobError, PagedError, RowError, OSError, ImportError, ValueError, TypeError) as error:
        _tell(in_commands_words(error))
        return 2
    counts, seconds = output.counts, time.monotonic() - started_at
    reasons = f"{counts['stop']:,} stopped, {counts['length']:,} reached the length, {_count(counts['error'], 'error')}"
    _tell(f"{_count(counts['rows'], 'row')} in {output.path}: {reasons}")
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


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _tell(message: str) -> None:
    print(f"hf-paged: {message}", file=sys.stderr)
