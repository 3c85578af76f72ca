"""The output of a job. Each row is one line, in the input's order, so the lines are the job's progress."""

import itertools
import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from hf_paged.jobs.records import JobError, Record, find_column, to_line

DETAILS = ("token_ids", "prompt_tokens", "finish_reason", "logprobs", "top_logprobs", "error")
OTHER_FORMATS = (
    ".parquet",
    ".arrow",
    ".feather",
    ".csv",
    ".tsv",
    ".xlsx",
    ".xls",
    ".gz",
    ".bz2",
    ".xz",
    ".zst",
    ".zip",
)
GO_ON = "Run the same command again to go on"


class OtherOutputError(JobError):
    """The output is not this job's."""


@dataclass
class Contents:
    """What an output holds. A row is known by its index among the lines that are not blank."""

    counts: Counter[str] = field(default_factory=Counter)  # of rows, of generated tokens, and of each finish reason
    failed: dict[int, bool] = field(default_factory=dict)  # and whether the input's row has been changed since
    first_error: str | None = None
    size: int = 0  # in bytes, up to the end of the last row

    @property
    def num_rows(self) -> int:
        return self.counts["rows"]


class Output:
    def __init__(self, path: Path, prefix: str) -> None:
        self.path, self.job_path = path, _beside(path, ".job.json")
        self.names = {"text": f"{prefix}completion"} | {name: prefix + name for name in DETAILS}
        self._target = Path(os.path.realpath(path))  # a link to it stays one
        self._stamps: set[tuple[int, int] | None] = set()  # of the file, as this job may have left it

    def check_name(self, source: Path) -> None:
        if self.path.exists() and (not self.path.is_file() or (source.exists() and self.path.samefile(source))):
            raise JobError(f"{self.path} is the input, or no plain file: choose another OUTPUT")
        if self.path.suffix.lower() in OTHER_FORMATS:
            raise JobError(
                f"a job writes JSON Lines, so name OUTPUT {self.path.with_suffix('.jsonl')}, not {self.path}"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        path = _beside(self._target, ".lock")
        try:
            with filelock.FileLock(path, blocking=False):
                self._stamps = {_stamp(self._target)}
                try:
                    yield
                finally:
                    with suppress(OSError):  # on Windows, the lock removes its own file
                        path.unlink()
        except filelock.Timeout:
            raise JobError(f"another job is writing {self.path}: wait for it, or end it") from None

    # Reading

    def is_empty(self) -> bool:
        return not any(self._lines())

    def has_answers(self) -> bool:
        """Whether it holds anything but this job's kind of errors."""
        try:
            return any("error" not in self._outcome(json.loads(line))[0] for _, _, line in self._lines())
        except (ValueError, KeyError, TypeError):
            return True

    def read(self, records: Iterator[Record], sources: list[str]) -> Contents:
        """Count the rows that are there, if each is the next record. A line may have more fields, but no `sources`."""
        contents, hint = Contents(), ""
        for number, end, line in self._lines():
            where = f"line {number} of {self.path}"
            try:
                row = json.loads(line)
                reasons, tokens, errors = self._outcome(row)
            except (ValueError, KeyError, TypeError, RecursionError):
                if not line.endswith(b"\n"):  # a write was cut short
                    break
                raise OtherOutputError(f"{where} is not a row as a job writes it") from None
            if (record := next(records, None)) is None:
                raise OtherOutputError(f"{where} has no row in the input, which has only {contents.num_rows:,}{hint}")
            given = json.loads(to_line(record.fields))
            given |= {name: None for name in row if name not in given and find_column(name, sources)}
            changed = next((name for name, value in given.items() if row.get(name) != value), None)
            if "error" in reasons:
                contents.failed[contents.num_rows] = changed is not None
                if changed is not None and not hint:
                    hint = f". If you have removed a failed row from the input, remove its line {number} here too"
                contents.first_error = contents.first_error or errors[0]
            elif changed is not None:
                raise OtherOutputError(
                    f"{where} was made from another input, or has been edited: its {changed!r} is "
                    f"{row.get(changed)!r:.80}, and the input has {given[changed]!r:.80}{hint}"
                )
            contents.counts.update(["rows", *reasons])
            contents.counts["tokens"] += sum(map(len, tokens))
            contents.size = end
        return contents

    def _outcome(self, row: dict[str, Any]) -> list[list[Any]]:
        """The finish reason, the tokens and the error of each completion."""
        values = [row[self.names[name]] for name in ("finish_reason", "token_ids", "error")]
        return [[value] for value in values] if isinstance(values[0], str) else list(map(list, values))

    def _lines(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield each line that is not blank, with its number and where its text ends."""
        if self._target.exists():
            with self._target.open("rb") as file:
                for number, line in enumerate(file, 1):
                    if line.strip():
                        yield number, file.tell() - len(line) + len(line.rstrip()), line

    # Writing

    def line(self, record: Record, completions: list[dict[str, Any]]) -> bytes:
        results = {new: [each[name] for each in completions] for name, new in self.names.items()}
        return to_line(record.fields | {name: own if len(own) > 1 else own[0] for name, own in results.items()})

    def set_aside(self) -> Path:
        """Move it and its job file out of the way, and return where it is now."""
        names = (_beside(self._target, f".overwritten{f'.{number}' * (number > 1)}") for number in itertools.count(1))
        kept = next(name for name in names if not name.exists())
        self._target.replace(kept)
        with suppress(FileNotFoundError):
            shutil.move(self.job_path, _beside(kept, ".job.json"))
        self._stamps = {None}
        return kept

    def begin(self, job: dict[str, Any], contents: Contents) -> None:
        """End it after these contents. In this order, no row ever lies beside another job's file."""
        self._check_untouched()
        with self._target.open("ab") as file:
            file.truncate(contents.size)
            file.write(b"\n" if contents.size else b"")
            file.flush()
            self._stamps = {_stamp(file.fileno())}
        with _replacing(self.job_path) as job_file:
            job_file.write(json.dumps(job, indent=1).encode())

    def append(self, line: bytes) -> None:
        self._check_untouched()
        with self._target.open("ab") as file:
            file.write(line)
            file.flush()
            self._stamps = {_stamp(file.fileno())}

    def replace_rows(self, lines: dict[int, bytes]) -> None:
        """Write a copy with these rows, and then put it in place, so that a kill leaves one or the other."""
        with _replacing(self._target) as file:
            for index, (_, _, line) in enumerate(self._lines()):
                file.write(lines.get(index, line))
            file.flush()
            stamp = _stamp(file.fileno())
            self._check_untouched()
            self._stamps.add(stamp)  # an interrupt may come before the move or after it
        self._stamps = {stamp}

    def sync(self) -> None:
        with self._target.open("ab") as file:
            os.fsync(file.fileno())

    def _check_untouched(self) -> None:
        if _stamp(self._target) not in self._stamps:
            raise JobError(f"another program has changed or replaced {self.path} while the job ran. {GO_ON}")


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    partial = _beside(path, ".partial")
    try:
        with partial.open("wb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _stamp(file: Path | int) -> tuple[int, int] | None:
    """Which file it is, and its size. Network drives set the time of a write late, so that is left out."""
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)
