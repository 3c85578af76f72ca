"""Runs a job: checks its input, finds where its output has got to, and completes the rest."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import filelock
from transformers.utils import cached_file

from hf_paged.errors import BadRowError
from hf_paged.jobs.output import Output
from hf_paged.jobs.reading import Input, JobError, Record
from hf_paged.session import Row, RowBatch, RowInput, Session
from hf_paged.session.prompts import MAX_PROMPT, text_size
from hf_paged.session.settings import of_row

MODEL_FILES = (
    "*.safetensors",
    "*.bin",
    "*config.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "*.jinja",
    "*.model",
    "*.py",
)


@dataclass(frozen=True)
class Job:
    source: Input
    output: Output
    models: list[str]  # the model, and then its adapters
    settings: dict[str, Any]  # shared, as for `TextGenerator`
    options: dict[str, Any]  # all else that changes the output
    on_error: str  # which may differ between two runs

    def run(self, load: Callable[[], Session], overwrite: bool, tell: Callable[[str], None]) -> None:
        """`load` is called only if there are rows left."""
        total = self._check_input()
        with self.source.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        job = {"input": digest, "model": list(map(_identify, self.models)), "settings": self.settings | self.options}
        try:
            with _locked(Path(f"{self.output.path}.lock")):
                if not overwrite:
                    self.output.resume(job, self.source.records())
                if done := self.output.counts["rows"]:
                    tell(f"{done:,} of {total:,} rows are done already")
                self.output.write(job, self._complete(load(), done, total) if done < total else iter(()))
        except filelock.Timeout:
            raise JobError(f"another job is writing {self.output.path}: wait for it, or end it") from None

    def _check_input(self) -> int:
        """Read it once through, so that a fault in its last line costs no work. Return the number of rows."""
        source, total, names = self.source, 0, dict[str, None]()
        if not source.path.is_file():
            raise JobError(f"{source.path} is not a file. A job reads its input twice, so it cannot be a pipe")
        if self.output.path.exists() and (not self.output.path.is_file() or self.output.path.samefile(source.path)):
            raise JobError(f"{self.output.path} is the input, or no plain file: choose another OUTPUT")
        for record in source.records():
            total += 1
            names.update(dict.fromkeys(record.fields if record.error is None and len(names) < 1000 else ()))
            if taken := record.fields.keys() & self.output.names.values():
                raise JobError(f"the input has a field {min(taken)!r}, as the output does: pass --output-prefix")
        if total and source.prompt_column(names) is None:
            raise (
                source.no_column(list(names)) if names else JobError(f"no line of {source.path} is JSON: pass --format")
            )
        for option in ("settings_column", "image_column"):
            if total and self.options[option] not in (None, *names):
                raise JobError(f"{source.path} has no column {self.options[option]!r}, only {list(names)!r:.300}")
        return total

    def _complete(self, session: Session, done: int, total: int) -> Iterator[tuple[Record, list[dict[str, Any]]]]:
        """Bad settings raise here and now, before anything is written."""
        mixes = len(self.models) > 1 and self.options["settings_column"] is not None
        batch, records = (
            session.batch(self.settings | {"on_error": self.on_error}, mixes_adapters=mixes),
            deque[Record](),
        )

        def rows() -> Iterator[Row]:
            for number, record in islice(enumerate(self.source.records()), done, None):
                records.append(record)
                yield self._row(batch, number, record, session.context_length)

        finished = batch.map(rows(), total - done, is_long=True)
        return ((records.popleft(), list(map(vars, row.completions()))) for row in finished)

    def _row(self, batch: RowBatch, number: int, record: Record, limit: int | None) -> Row:
        fields, column = record.fields, self.source.prompt_column(record.fields)
        prompt, settings = fields.get(column or ""), fields.get(self.options["settings_column"])
        if record.error or column is None:
            return batch.failed(number, f"cannot be read: {record.error or 'it has no prompt'}")
        if (size := text_size(prompt)) > MAX_PROMPT:
            return batch.failed(number, f"has a prompt of {size:,} characters, and the limit is {MAX_PROMPT:,}")
        if isinstance(prompt, str) and column.strip().casefold() == "messages" and self.source.format in ("csv", "tsv"):
            try:
                prompt = json.loads(prompt)
            except ValueError as error:
                return batch.failed(number, f"has messages that are not JSON: {error}")
        if isinstance(prompt, str) and (self.options["chat"] or self.options["system"]):
            prompt = [{"role": "user", "content": prompt}]
        if self.options["system"] and isinstance(prompt, list):
            prompt = [{"role": "system", "content": self.options["system"]}, *prompt]
        try:
            settings = with_sampling(of_row(settings, is_from_column=self.source.format == "parquet"))
        except (ValueError, TypeError) as error:
            return batch.failed(number, f"has a bad setting: {error}")
        row = batch.make(RowInput(number, prompt, settings, fields.get(self.options["image_column"]) or None))
        if not row.is_done and row.num_prompt_tokens > (limit or row.num_prompt_tokens):
            row.fail(BadRowError(number, f"has {row.num_prompt_tokens:,} tokens, and the model's context is {limit:,}"))
        return row


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with filelock.FileLock(path, blocking=False):
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows, the lock removes its own file
                path.unlink()


def with_sampling(settings: dict[str, Any]) -> dict[str, Any]:
    """In a job, a temperature above 0 samples, and one of 0 does not."""
    if settings.get("temperature") == 0:
        return settings | {"do_sample": False, "temperature": 1.0}
    return {"do_sample": True} | settings if "temperature" in settings else settings


def _identify(model: str) -> str:
    """A digest of a folder's files, or a model's name on the Hub with its commit."""
    folder, digest = Path(model), hashlib.sha256()
    if not folder.is_dir():
        names = "config.json", "adapter_config.json"
        found = (cached_file(model, name, _raise_exceptions_for_missing_entries=False) for name in names)
        return f"{model}@{Path(next(filter(None, found), '')).parent.name}"
    for path in sorted({path for pattern in MODEL_FILES for path in folder.glob(pattern) if path.is_file()}):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
