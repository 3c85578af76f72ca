"""Reads rows under a header: CSV, TSV and Excel's workbooks."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hf_paged.jobs.records import JobError, NoValue, Record, find_column

DELIMITERS = {"csv": ",;\t|", "tsv": "\t", "plain-tsv": "\t"}
MAX_TITLE_LINES = 20  # above the header
BOTH_READINGS = (
    "If quotes are only text in this file, pass --format plain-tsv. If they enclose fields, as spreadsheets write "
    "them, pass --format csv"
)

Cells = Sequence[Any]


def no_column(path: Path, wanted: Sequence[str], found: Any) -> JobError:
    return JobError(
        f"{path} has no column {' or '.join(map(repr, wanted))}, only {found!r:.300}: name the prompts with "
        "--input-column, or build them with --template"
    )


def read_delimited(path: Path, lines: Iterator[str], kind: str, wanted: Sequence[str]) -> Iterator[Record]:
    """The header is the line that names a `wanted` column, under one of the format's delimiters."""
    first = list(islice(lines, MAX_TITLE_LINES))
    found = [
        (header, delimiter)
        for delimiter in DELIMITERS[kind]
        if (header := _find_header([next(csv.reader([line], delimiter=delimiter), []) for line in first], wanted))
    ]
    if not found:
        raise no_column(path, wanted, next((line.strip() for line in first if line.strip()), ""))
    (_, start), delimiter = min(found, key=lambda each: each[0])
    own: list[str] = []  # the lines of the row that has just been read

    def remembered() -> Iterator[str]:
        for line in chain(first[start:], lines):
            own.append(line)
            yield line

    quote = None if kind == "plain-tsv" else '"'
    reader, number = csv.reader(remembered(), delimiter=delimiter, quotechar=quote, strict=True), start + 1
    try:
        table = Table(path, next(reader))
        while True:
            number += len(own)
            own.clear()
            if (cells := next(reader, None)) is None:
                return
            if kind == "tsv" and len(own) > 1 and (table.width == 1 or any("\t" in cell for cell in cells)):
                raise JobError(
                    f"lines {number} to {number + len(own) - 1} of {path} are several rows, or one row with a quoted "
                    f"field. {BOTH_READINGS}"
                )
            if _count_filled(cells[len(table.names) :]):
                raise JobError(
                    f"line {number} of {path} has {len(cells)} fields, but the header has {len(table.names)}. Put a "
                    f"field with {delimiter!r} in double quotes"
                )
            # The empty cell of a lone column is written as "", so that it is no blank line.
            if _count_filled(cells) or (len(table.names) == 1 and own[0].strip()):
                error = f"line {number} has {len(cells)} of the header's {table.width} fields"
                is_header = table.width > 1 and [cell.strip() for cell in cells] == table.names
                error = f"line {number} repeats the header" if is_header else error
                yield Record(table.fields(cells), error if is_header or len(cells) < table.width else None)
    except csv.Error as error:
        remedy = ". If quotes are only text in this file, pass --format plain-tsv" if kind == "tsv" else ""
        raise JobError(
            f"the row at line {number} of {path} cannot be read ({error}). A field that starts with a double quote "
            f"must end with one, and have those within it doubled{remedy}"
        ) from None


def read_workbook(path: Path, wanted: Sequence[str]) -> Iterator[Record]:
    """Read the one sheet whose header names a `wanted` column. A formula gives the value that was saved with it."""
    import openpyxl

    with ExitStack() as stack:
        values, formulas = (
            openpyxl.load_workbook(stack.enter_context(path.open("rb")), read_only=True, data_only=is_computed)
            for is_computed in (True, False)
        )
        sheets = {sheet.title: (sheet, formulas[sheet.title]) for sheet in values.worksheets}
        tops = {title: list(islice(_cells(*pair), MAX_TITLE_LINES)) for title, pair in sheets.items()}
        found = {sheet: header for sheet, top in tops.items() if (header := _find_header(top, wanted))}
        if not found:
            raise no_column(path, wanted, next(filter(_count_filled, chain(*tops.values())), []))
        if len(found) > 1:
            titles = " and ".join(map(repr, found))
            raise JobError(f"the sheets {titles} of {path} each hold prompts: save the one that you mean by itself")
        ((sheet, (_, start)),) = found.items()
        table = Table(path, tops[sheet][start])
        for cells in filter(_count_filled, islice(_cells(*sheets[sheet]), start + 1, None)):
            yield Record(table.fields(cells))


def _cells(values: Any, formulas: Any) -> Iterator[Cells]:
    from openpyxl.utils.escape import unescape

    def read(cell: Any, formula: Any) -> Any:
        if cell.data_type == "e":
            return NoValue(cell.value)
        if cell.value is None:
            return NoValue(formula) if formula and cell.data_type != "str" else ""
        return unescape(cell.value) if isinstance(cell.value, str) else cell.value

    values.reset_dimensions(), formulas.reset_dimensions()  # which some programs write wrongly
    for row, own in zip(values.iter_rows(), formulas.iter_rows(values_only=True), strict=True):
        yield list(map(read, row, own))


class Table:
    def __init__(self, path: Path, header: Cells) -> None:
        self.names = [str(name).strip() for name in header]
        self.width = max(place for place, name in enumerate(self.names, 1) if name)
        if repeated := [name for name in self.names if name and self.names.count(name) > 1]:
            raise JobError(f"{path} has two columns named {repeated[0]!r}: rename one")

    def fields(self, cells: Cells) -> dict[str, Any]:
        """A column with no name is known by its place, and is left out where it is empty."""
        size = max(len(self.names), len(cells))
        pairs = enumerate(zip(*([*each, *[""] * (size - len(each))] for each in (self.names, cells)), strict=True), 1)
        return {name or f"column {place}": cell for place, (name, cell) in pairs if name or cell != ""}


def _find_header(rows: list[Cells], wanted: Sequence[str]) -> tuple[bool, int] | None:
    """Return whether the likeliest header could be a title, and its index. Titles above it fill fewer cells."""
    found = []
    for index, cells in enumerate(rows):
        names, filled = list(map(str, cells)), _count_filled(cells)
        is_named = any(find_column(name, names) for name in wanted)
        if is_named and max(map(_count_filled, rows[:index]), default=0) < filled:
            found.append((filled == 1 < len(cells), index))
    return min(found, default=None)


def _count_filled(cells: Iterable[Any]) -> int:
    return sum(bool(str(cell).strip()) for cell in cells)
