"""The output of a job, and the file beside it that says which job it belongs to."""

import base64
import json
import math
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_paged.jobs.reading import JobError, Record

FORMAT = 1  # of the job file
DETAILS = ("token_ids", "prompt_tokens", "finish_reason", "logprobs", "top_logprobs", "error")
LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # to some readers
START_AFRESH = "Choose another OUTPUT, or pass --overwrite to start afresh"


class Output:
    """Each row is one line, in the input's order. So the whole lines are the job's progress, and nothing else is."""

    def __init__(self, path: Path, prefix: str) -> None:
        self.path, self.job_path = path, path.with_name(f"{path.name}.job.json")
        self.names = {"text": f"{prefix}completion"} | {name: prefix + name for name in DETAILS}
        self.counts: Counter[str] = Counter()  # of rows, of generated tokens, and of each finish reason
        self._size = 0  # of the whole lines

    def resume(self, job: dict[str, Any], records: Iterator[Record]) -> None:
        """Count the rows that are there, if they are this job's. Nothing is changed."""
        if not self.path.exists() or not self.path.stat().st_size:
            return
        self._check_job(job)
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    return
                try:
                    row, given = json.loads(line), json.loads(_encoded(next(records).fields))
                    is_same = {name: row[name] for name in given} == given
                    self._count(row)
                except (ValueError, KeyError, TypeError, StopIteration):
                    is_same = False
                if not is_same:
                    raise JobError(f"line {number} of {self.path} is not what this job wrote there. {START_AFRESH}")
                self._size += len(line)

    def _check_job(self, job: dict[str, Any]) -> None:
        try:
            stored = dict(json.loads(self.job_path.read_bytes()))
        except (OSError, ValueError, TypeError):
            raise JobError(f"{self.path} exists, with no readable {self.job_path.name}. {START_AFRESH}") from None
        if stored.get("format") != FORMAT:
            raise JobError(f"{self.job_path} has format {stored.get('format')}, and not {FORMAT}: upgrade hf-paged")
        for part in ("input", "model"):
            if stored.get(part) != job[part]:
                raise JobError(f"{self.path} was made from another {part}. {START_AFRESH}")
        old, new = stored.get("settings", {}), job["settings"]
        if changed := [name for name in {**old, **new} if json.dumps(old.get(name)) != json.dumps(new.get(name))]:
            details = "; ".join(f"{name} was {old.get(name)!r:.80}, and is {new.get(name)!r:.80}" for name in changed)
            raise JobError(f"{self.path} was made with other settings: {details}. {START_AFRESH}")

    def write(self, job: dict[str, Any], rows: Iterator[tuple[Record, list[dict[str, Any]]]]) -> None:
        """Append each record with the fields of its completions, after cutting off what is not a whole line."""
        with self.path.open("ab") as file:
            file.truncate(self._size)
            if not self._size:  # in this order, no row ever lies beside another job's file
                with self.job_path.open("w", encoding="utf-8") as job_file:
                    json.dump({"format": FORMAT} | job, job_file, indent=1)
                    job_file.flush()
                    os.fsync(job_file.fileno())
            for record, completions in rows:
                results = {new: [each[name] for each in completions] for name, new in self.names.items()}
                row = record.fields | {
                    name: values if len(values) > 1 else values[0] for name, values in results.items()
                }
                file.write(_encoded(row) + b"\n")
                file.flush()
                self._count(row)
            os.fsync(file.fileno())

    def _count(self, row: dict[str, Any]) -> None:
        reasons, tokens = row[self.names["finish_reason"]], row[self.names["token_ids"]]
        if isinstance(reasons, str):
            reasons, tokens = [reasons], [tokens]
        self.counts.update(["rows", *reasons])
        self.counts["tokens"] += sum(map(len, tokens))


def _encoded(value: Any) -> bytes:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_as_text)
    except ValueError:
        text = json.dumps(_finite(value), ensure_ascii=False, default=_as_text)
    return text.translate(LINE_BREAKS).encode(errors="backslashreplace")


def _as_text(value: Any) -> str:
    """For Parquet's bytes, dates and decimals."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
