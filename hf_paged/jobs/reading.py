"""Reads the records of an input file, one at a time."""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet", ".csv": "csv", ".tsv": "tsv"}
FORMATS |= {".txt": "text", "": "text"}
DELIMITERS = {"csv": ",;\t|", "tsv": "\t"}
DEFAULT_COLUMNS = ("prompt", "messages")
MAX_LINE = 1 << 24  # characters
MAX_TITLE_LINES = 20  # above the header of a table


class JobError(Exception):
    """The job cannot start or go on. It says why, and what to do."""


class Record(NamedTuple):
    fields: dict[str, Any]
    error: str | None = None  # if it could not be read


@dataclass(frozen=True)
class Input:
    path: Path
    format: str
    encoding: str | None = None  # by default UTF-8, or what a byte-order mark says
    column: str | None = None  # of the prompts; by default one of `DEFAULT_COLUMNS`

    def prompt_column(self, names: Any) -> str | None:
        """Find it among these, whatever its case and the space around it."""
        for wanted in [self.column] if self.column else DEFAULT_COLUMNS:
            alike = (name for name in names if name.strip().casefold() == wanted.casefold())
            if found := wanted if wanted in names else next(alike, None):
                return found
        return None

    def records(self) -> Iterator[Record]:
        if self.format == "parquet":
            yield from self._parquet()
            return
        try:
            with self._open() as file:
                yield from self._table(file) if self.format in DELIMITERS else self._lines(file)
        except UnicodeError as error:
            raise JobError(
                f"{self.path} is not in {getattr(error, 'encoding', self.encoding)} ({error}). Save it as UTF-8, or "
                "name its encoding, as in --encoding cp1252"
            ) from None

    def _open(self) -> TextIO:
        with self.path.open("rb") as file:
            return self.path.open(encoding=self.encoding or json.detect_encoding(file.read(4)))

    def _read_lines(self, file: TextIO) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise JobError(f"line {number} of {self.path} has over {MAX_LINE:,} characters: shorten or remove it")
            yield line.removeprefix("\ufeff")  # as where two files were joined

    def _lines(self, file: TextIO) -> Iterator[Record]:
        column = self.column or DEFAULT_COLUMNS[0]
        lines = ((number, line.removesuffix("\n")) for number, line in enumerate(self._read_lines(file), 1))
        for index, (number, line) in enumerate(each for each in lines if each[1].strip()):
            if self.format == "text":
                yield Record({column: line})
                continue
            try:
                value, cause = json.loads(line), None
            except (ValueError, RecursionError) as error:
                value, cause = None, str(error)
            is_array = isinstance(value, list) and not all(isinstance(x, dict) and "role" in x for x in value)
            if not index and (is_array or (cause and line.strip().rstrip("{ ") in ("[", ""))):
                raise JobError(
                    f"{self.path} is one JSON document, not one object a line: convert it, as `jq -c '.[]'` does"
                )
            if cause:
                yield Record({"line": line}, f"line {number} is not JSON: {cause}")
            else:
                yield Record(value if isinstance(value, dict) else {column: value})

    def _table(self, file: TextIO) -> Iterator[Record]:
        csv.field_size_limit(MAX_LINE)
        start, delimiter = self._find_header(list(islice(self._read_lines(file), MAX_TITLE_LINES)))
        file.seek(0)
        reader = csv.reader(islice(self._read_lines(file), start, None), delimiter=delimiter, strict=True)
        line = start + 1
        try:
            names = [name.strip() for name in next(reader)]
            column = self.prompt_column(names) or ""
            if repeated := [name for name in names if name and names.count(name) > 1]:
                raise JobError(f"{self.path} has two columns named {repeated[0]!r}: rename one")
            line = start + reader.line_num + 1
            for cells in reader:
                if any(cell.strip() for cell in cells[len(names) :]):
                    raise JobError(
                        f"line {line} of {self.path} has {len(cells)} fields, but the header has {len(names)}. Put a "
                        f"field with {delimiter!r} in double quotes"
                    )
                if any(map(str.strip, cells)):
                    pairs = enumerate(zip(names, [*cells, *[""] * len(names)], strict=False), 1)
                    fields = {name or f"column {place}": cell for place, (name, cell) in pairs if name or cell}
                    yield Record(fields, None if fields[column].strip() else f"line {line} has no {column}")
                line = start + reader.line_num + 1
        except csv.Error as error:
            raise JobError(
                f"the row at line {line} of {self.path} cannot be read ({error}). A field that starts with a double "
                "quote must end with one, and have those within it doubled"
            ) from None

    def _find_header(self, lines: list[str]) -> tuple[int, str]:
        """The header names the prompts' column, under one of the delimiters. Titles above it fill fewer cells."""
        found = []
        for number, line in enumerate(lines):
            for delimiter in DELIMITERS[self.format]:
                if self.prompt_column(cells := next(csv.reader([line], delimiter=delimiter), [])):
                    above = (next(csv.reader([title], delimiter=delimiter), []) for title in lines[:number])
                    *titles, own = (sum(bool(cell.strip()) for cell in row) for row in (*above, cells))
                    if max(titles, default=0) < own:
                        found.append((own == 1 < len(cells), number, delimiter))  # one cell of several may be a title
        if found:
            return min(found, key=lambda each: each[:2])[1:]
        raise self.no_column(next((line.strip() for line in lines if line.strip()), ""))

    def no_column(self, found: Any) -> JobError:
        wanted = repr(self.column) if self.column else " or ".join(map(repr, DEFAULT_COLUMNS))
        return JobError(
            f"{self.path} has no column {wanted}, only {found!r:.300}: name the prompts with --input-column"
        )

    def _parquet(self) -> Iterator[Record]:
        try:
            import pyarrow.parquet
        except ImportError:
            raise JobError("Parquet files need pyarrow: pip install pyarrow") from None
        try:
            for batch in pyarrow.parquet.ParquetFile(self.path).iter_batches(256):
                yield from map(Record, batch.to_pylist())
        except (pyarrow.ArrowException, OSError) as error:
            raise JobError(f"{self.path} cannot be read as Parquet: {error}") from None
