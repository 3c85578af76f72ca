"""Reads the records of a job's input, one at a time."""

import csv
import gzip
import io
import json
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from hf_paged.jobs import tables
from hf_paged.jobs.records import JobError, Record, find_column, from_json

SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "tsv", ".txt": "text"}
SUFFIXES |= {".parquet": "parquet", ".xlsx": "xlsx", "": "text"}
FORMATS = sorted({*SUFFIXES.values(), *tables.DELIMITERS})
ARROW_FORMATS = ("parquet", "datasets")
MAX_LINE = 1 << 24  # characters
ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Input:
    path: Path
    columns: Sequence[str]  # a table's header has one of them. A row that is only a prompt gets the first
    given_format: str | None = None
    encoding: str | None = None  # by default UTF-8, or what a byte-order mark says

    @property
    def format(self) -> str:
        if self.path.is_dir():
            return "datasets"
        suffix = Path(self.path.name.lower().removesuffix(".gz")).suffix
        if (found := self.given_format or SUFFIXES.get(suffix)) is None:
            raise JobError(
                f"{self.path} ends in {suffix}, which is none of {', '.join(filter(None, SUFFIXES))}: convert it, or "
                "pass --format if it is one of those under another name"
            )
        return found

    def records(self) -> Generator[Record, None, None]:
        if not (self.path.is_file() or self.path.is_dir()):
            raise JobError(f"{self.path} is not a file. A job reads its input several times, so it cannot be a pipe")
        kind = self.format
        try:
            match kind:
                case "datasets":
                    yield from self._saved_dataset()
                case "parquet":
                    yield from self._parquet()
                case "xlsx":
                    yield from tables.read_workbook(self.path, self.columns)
                case _:
                    yield from self._decoded(kind)
        except JobError:
            raise
        except ImportError as error:
            package = str(error.name).partition(".")[0]
            raise JobError(f"{self.path} can be read only with {package}: pip install {package}") from None
        except UnicodeError as error:
            raise JobError(
                f"{self.path} is not in {getattr(error, 'encoding', self.encoding)} ({error}). Save it as UTF-8, or "
                "name its encoding, as in --encoding cp1252"
            ) from None
        except Exception as error:  # each library has its own
            raise JobError(f"{self.path} cannot be read as {kind}: {error or type(error).__name__}") from None

    def _decoded(self, kind: str) -> Iterator[Record]:
        with gzip.open(self.path) if self.path.suffix.lower() == ".gz" else self.path.open("rb") as raw:
            encoding = self.encoding or json.detect_encoding(raw.read(4))
            raw.seek(0)
            with io.TextIOWrapper(raw, encoding) as file:
                if kind in tables.DELIMITERS:
                    csv.field_size_limit(MAX_LINE)
                    yield from tables.read_delimited(self.path, self._lines(file), kind, self.columns)
                else:
                    yield from self._json(file) if kind == "jsonl" else self._text(file)

    def _lines(self, file: TextIO) -> Iterator[str]:
        file.seek(0)
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise JobError(f"line {number} of {self.path} has over {MAX_LINE:,} characters: shorten or remove it")
            yield line.removeprefix("\ufeff")  # as where two files were joined

    def _text(self, file: TextIO) -> Iterator[Record]:
        first = list(islice(filter(str.strip, self._lines(file)), tables.MAX_TITLE_LINES))
        if self.given_format is None and first and (other := self._other_format(first)):
            raise JobError(
                f"{self.path} starts with {first[0].rstrip()!r:.80}, so it may be {other}, or a prompt on each line: "
                f"pass --format {other} or --format text"
            )
        for line in filter(str.strip, self._lines(file)):
            yield Record({self.columns[0]: line.removesuffix("\n")})

    def _other_format(self, lines: list[str]) -> str | None:
        if re.match(r'\s*\[?\s*\{\s*"', "".join(lines[:3])):
            return "jsonl"
        if all("\t" in line.strip() for line in lines[:2]):
            return "tsv"
        names = [name.strip().strip('"') for name in re.split(f"[{tables.DELIMITERS['csv']}]", lines[0])]
        return "csv" if any(find_column(column, names) for column in self.columns) else None

    def _json(self, file: TextIO) -> Iterator[Record]:
        """One JSON document, or else JSON Lines."""
        pieces = filter(str.strip, iter(lambda: file.readline(MAX_LINE), ""))
        first, second = next(pieces, "").removeprefix("\ufeff").strip(), next(pieces, "")
        is_open = first.rstrip("{ ") in ("[", "") or (first[0], first[-1]) == ("[", ",")  # as no line of JSON Lines is
        if first.startswith(("[", "{")) and (not second or _parse(first)[1]):
            file.seek(0)
            document, cause = _parse(file.read().removeprefix("\ufeff"))
            if cause is None and isinstance(document, list) and not self._is_chat(document):
                yield from map(self._record, document)
                return
            if isinstance(document, dict) and ".json" in self.path.suffixes and _is_by_columns(document):
                raise JobError(
                    f"{self.path} may be one row, or a table by columns. Save a table with orient='records', and name "
                    "a file of rows .jsonl"
                )
            if cause is None and second:
                yield self._record(document)
                return
            if cause and is_open:
                raise JobError(f"{self.path} is neither one JSON document ({cause}) nor one on each line: mend it")
        for number, line in enumerate(self._lines(file), 1):
            if line.strip():
                value, cause = _parse(line := line.removesuffix("\n"))
                yield Record({"line": line}, f"line {number} is not JSON: {cause}") if cause else self._record(value)

    def _is_chat(self, items: list[Any]) -> bool:
        are_turns = all(isinstance(item, dict) and item.keys() & {"role", "from"} for item in items)
        return bool(items) and are_turns and not any(find_column(column, items[0]) for column in self.columns)

    def _record(self, value: Any) -> Record:
        return Record(value if isinstance(value, dict) else {self.columns[0]: value})

    def _parquet(self) -> Iterator[Record]:
        import pyarrow.parquet

        with pyarrow.parquet.ParquetFile(self.path) as file:
            for batch in file.iter_batches(ROWS_AT_ONCE):
                yield from map(Record, batch.to_pylist())

    def _saved_dataset(self) -> Iterator[Record]:
        import datasets

        try:
            dataset = datasets.load_from_disk(str(self.path))
        except FileNotFoundError as error:
            raise JobError(
                f"{self.path} is a folder, but none that save_to_disk wrote ({error}): name a file"
            ) from None
        if isinstance(dataset, dict):
            if len(dataset) != 1:
                raise JobError(
                    f"{self.path} has several splits: name {' or '.join(str(self.path / s) for s in dataset)}"
                )
            (dataset,) = dataset.values()
        for batch in dataset.with_format("arrow").iter(ROWS_AT_ONCE):
            yield from map(Record, batch.to_pylist())


def _is_by_columns(document: dict[str, Any]) -> bool:
    """As pandas writes a table by default. A list of objects is rather one chat."""
    columns = document.values()
    return all(isinstance(c, dict) or (isinstance(c, list) and dict not in map(type, c)) for c in columns)


def _parse(text: str) -> tuple[Any, str | None]:
    """Return the value, or why there is none."""
    try:
        return from_json(text), None
    except (ValueError, RecursionError) as error:
        return None, str(error)
