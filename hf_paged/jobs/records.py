"""A row of a job's input, and JSON that writes its fields as they were read."""

import base64
import json
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # to some readers


class JobError(Exception):
    """The job cannot start or go on. It says why, and what to do."""


class Record(NamedTuple):
    fields: dict[str, Any]
    error: str | None = None  # if it could not be read


class WrittenFloat(float):
    """A number in JSON, with its digits, which a double may not hold."""

    def __init__(self, text: str) -> None:
        self.text = text


class NoValue(str):
    """A spreadsheet's error, or a formula that no program has computed. It may pass through, but is no prompt."""

    def fault(self, column: str) -> str:
        return f"has {self!r:.80} for its {column}, which is no value: compute and save the workbook, or make that text"


def find_column(wanted: str, names: Iterable[str]) -> str | None:
    """Find a name among these, or else one that differs only in its case and the space around it."""
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return wanted if wanted in alike else next(iter(alike), None)


from_json = json.JSONDecoder(parse_float=WrittenFloat).decode


def as_text(value: Any) -> str:
    """For the bytes, dates and decimals of Parquet and Excel."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


_dumps = json.JSONEncoder(ensure_ascii=False, default=as_text).encode


def to_json(value: Any) -> str:
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    if isinstance(value, dict):
        return "{" + ", ".join([f"{_dumps(key)}: {to_json(item)}" for key, item in value.items()]) + "}"
    if isinstance(value, list | tuple) and set(map(type, value)) - {int, str}:
        return "[" + ", ".join(map(to_json, value)) + "]"
    return _dumps(value)


def to_line(fields: dict[str, Any]) -> bytes:
    text = to_json(fields)
    return (text if text.isascii() else text.translate(LINE_BREAKS)).encode(errors="backslashreplace") + b"\n"
