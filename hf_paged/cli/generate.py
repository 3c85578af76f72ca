"""`hf-paged generate`: runs a job, and says how it went."""

import argparse
import dataclasses
import json
import sys
import time
from pathlib import Path
from typing import Any

from hf_paged.cli.arguments import SETTINGS
from hf_paged.cli.loading import adapters_of, dtype_of, in_commands_words, load_session
from hf_paged.errors import PagedError, RowError
from hf_paged.jobs.job import Job
from hf_paged.jobs.output import GO_ON, Output
from hf_paged.jobs.prompts import Prompts, lacks_temperature, with_sampling
from hf_paged.jobs.reading import Input
from hf_paged.jobs.records import JobError
from hf_paged.session import Session
from hf_paged.session.settings import of_row

# These change the output, beside the prompts' options and the settings.
OPTIONS = ("output_prefix", "dtype", "trust_remote_code", "quantize", "kv_dtype")


def run(arguments: argparse.Namespace) -> int:
    """Exits with 0 if every row has its line, with 2 if the job cannot go on or every row fails, and 130 at Ctrl-C."""
    loaded_at = None

    def load() -> Session:
        nonlocal loaded_at
        session, loaded_at = load_session(arguments, progress=True), time.monotonic()
        return session

    try:
        job = _job(arguments)
        contents = job.run(load, _tell)
    except KeyboardInterrupt:
        _tell(f"interrupted. {GO_ON}")
        return 130
    except (JobError, PagedError, RowError, OSError, ImportError, ValueError, TypeError, RecursionError) as error:
        _tell(in_commands_words(error))
        return 2
    counts = contents.counts
    reasons = f"{counts['stop']:,} stopped, {counts['length']:,} reached the length, {_count(counts['error'], 'error')}"
    _tell(f"{_count(counts['rows'], 'row')} in {arguments.output}: {reasons}")
    if loaded_at is not None:
        seconds = time.monotonic() - loaded_at
        _tell(f"{job.num_generated:,} tokens in {seconds:.1f} s, {job.num_generated / seconds:,.0f} tokens/s")
    have_all_failed = 0 < len(contents.failed) == contents.num_rows
    if contents.failed:
        _tell(f"{'every row has failed. ' * have_all_failed}The first error: {contents.first_error}")
        _tell("once the cause is mended, add --retry-errors to do the failed rows again")
    return 2 if have_all_failed else 0


def _job(arguments: argparse.Namespace) -> Job:
    arguments.dtype = dtype_of(arguments)
    given = {name: getattr(arguments, name) for name in SETTINGS} | {"stop_strings": arguments.stop}
    if name := next((name for name, value in given.items() if value != value), None):
        raise JobError(f"--{name.replace('_', '-')} is not a number")
    given["json_schema"] = _schema(arguments.json_schema)
    settings = {"max_new_tokens": 256} | of_row(given)
    if not arguments.settings_column and (name := lacks_temperature(settings)):
        raise JobError(f"--{name.replace('_', '-')} acts only on sampling: pass --temperature too, or leave it out")
    settings = {"do_sample": False} | with_sampling(settings)
    adapters = adapters_of(arguments)
    if adapters:
        settings["adapter"] = "default" if "default" in adapters else "__base__"
    prompts = Prompts(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Prompts)})
    return Job(
        Input(arguments.input, prompts.columns, arguments.format, arguments.encoding),
        prompts,
        Output(arguments.output, arguments.output_prefix),
        arguments.model,
        adapters,
        settings,
        {name: getattr(arguments, name) for name in OPTIONS},
        arguments.shard,
        arguments.on_error,
        arguments.overwrite,
        arguments.retry_errors,
    )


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
