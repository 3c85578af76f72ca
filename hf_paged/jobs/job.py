"""Runs a job: checks its input, finds where its output has got to, completes the rest, and reads both files again."""

import json
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import xxhash

from hf_paged.errors import BadRowError
from hf_paged.jobs.identity import Identity
from hf_paged.jobs.output import GO_ON, Contents, OtherOutputError, Output
from hf_paged.jobs.prompts import Prompts, lacks_temperature
from hf_paged.jobs.reading import ARROW_FORMATS, Input
from hf_paged.jobs.records import JobError, Record, to_line
from hf_paged.jobs.tables import DELIMITERS
from hf_paged.session import Row, RowBatch, RowInput, Session

RETRY_SECONDS = 5.0  # between two rewrites of the output with retried rows, or more if a rewrite takes long
MAX_COLUMNS = 1000  # whose names are collected


@dataclass
class Job:
    source: Input
    prompts: Prompts
    output: Output
    model: str
    adapters: dict[str, str]
    settings: dict[str, Any]  # shared, as for `TextGenerator`
    options: dict[str, Any]  # all else that changes the output
    shard: tuple[int, int] = (0, 1)
    on_error: str = "record"
    overwrite: bool = False
    retry_errors: bool = False
    num_generated: int = 0  # tokens, in this run
    _digests: "array[int]" = field(default_factory=lambda: array("Q"))  # of each record, as it was checked

    def run(self, load: Callable[[], Session], tell: Callable[[str], None]) -> Contents:
        """Return what the output holds, which is then a line for each row. `load` is called only if there is work."""
        self.output.check_name(self.source.path)
        self._check_input()
        options = asdict(self.prompts) | self.options | {"shard": list(self.shard) if self.shard[1] > 1 else None}
        identity = Identity(self.model, self.adapters, self.settings | options)
        total = len(range(len(self._digests))[self.shard[0] :: self.shard[1]])
        with self.output.locked():
            contents = self._resume(identity, total)
            is_afresh, contents = contents is None, contents or Contents()
            again = {index for index, has_changed in contents.failed.items() if has_changed or self.retry_errors}
            if done := contents.num_rows - len(again):
                tell(f"{done:,} of {total:,} rows are done already")
            lines = self._complete(load(), contents.num_rows, again, total - done) if done < total else iter(())
            try:
                if is_afresh and self.output.has_answers():
                    tell(f"what {self.output.path} held is now in {self.output.set_aside()}")
                self.output.begin(identity.record(), contents)
                self._write(lines, contents.num_rows)
            except OSError as error:
                raise JobError(f"{self.output.path} cannot be written: {error}. Mend that. {GO_ON}") from None
            return self._read_back(total)

    def _check_input(self) -> None:
        """Read it once through, so that a fault in its last line costs no work."""
        names, first_error = dict[str, None](), None
        for number, record in enumerate(self.source.records()):
            self._digests.append(_digest(record))
            first_error = first_error or record.error
            if taken := record.fields.keys() & self.output.names.values():
                raise JobError(f"the input has a field {min(taken)!r}, as the output does: pass --output-prefix")
            if record.error is None:
                names.update(dict.fromkeys(record.fields if len(names) < MAX_COLUMNS else ()))
                with suppress(ValueError):
                    self._prompt_and_settings(number, record)
        if first_error and not names:
            raise JobError(f"no row of {self.source.path} can be read: {first_error}. Mend that, or pass --format")
        if self._digests:
            self.prompts.check_columns(self.source.path, names)

    def _records(self) -> Iterator[tuple[int, Record]]:
        """Yield this shard's records and their numbers, for as long as the input is as it was checked."""
        index, count = self.shard
        try:
            with closing(self.source.records()) as records:
                for number, digest in enumerate(self._digests):
                    if (record := next(records, None)) is None or _digest(record) != digest:
                        raise JobError(f"its row {number} is {'gone' if record is None else 'another'} now")
                    if number % count == index:
                        yield number, record
                if next(records, None) is not None:
                    raise JobError("it has more rows now")
        except JobError as error:
            raise JobError(f"{self.source.path} has changed while the job ran: {error}. {GO_ON}") from None

    def _resume(self, identity: Identity, total: int) -> Contents | None:
        """Return what the output holds of this job, or None if that is to start afresh. Nothing is changed."""
        output = self.output
        try:
            if not output.is_empty() and (differences := self._differences(identity)):
                if not output.has_answers():
                    return None
                raise OtherOutputError(f"{output.path} was made with {'; '.join(differences)}")
            contents = output.read((record for _, record in self._records()), self.prompts.sources)
        except OtherOutputError as error:
            if self.overwrite and not self.retry_errors:
                return None
            raise JobError(
                f"{error}. Undo the change to go on with it, or choose another OUTPUT. --overwrite starts afresh, and "
                f"keeps it as {output.path.name}.overwritten"
            ) from None
        return None if self.overwrite and not self.retry_errors and contents.num_rows == total else contents

    def _differences(self, identity: Identity) -> list[str]:
        path = self.output.job_path
        try:
            return identity.differences(json.loads(path.read_bytes()), path)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            raise OtherOutputError(f"{self.output.path} exists, with no readable {path.name}") from None

    def _complete(self, session: Session, done: int, again: set[int], count: int) -> Iterator[tuple[int, bytes]]:
        """Yield the index and the line of each row that is left. Bad settings raise now, before anything is written."""
        mixes = bool(self.adapters) and self.prompts.settings_column is not None
        batch = session.batch(self.settings | {"on_error": self.on_error}, mixes_adapters=mixes)
        running, faults = deque[tuple[int, Record]](), list[JobError]()

        def rows() -> Iterator[Row]:
            try:
                for index, (number, record) in enumerate(self._records()):
                    if index >= done or index in again:
                        running.append((index, record))
                        yield self._row(batch, number, record, session.context_length)
            except JobError as error:  # the rows that have started are still good
                faults.append(error)

        def lines() -> Iterator[tuple[int, bytes]]:
            for row in batch.map(rows(), count, is_long=True):
                (index, record), completions = running.popleft(), row.completions()
                self.num_generated += sum(len(each.token_ids) for each in completions)
                yield index, self.output.line(record, list(map(vars, completions)))
            if faults:
                raise faults[0]

        return lines()

    def _prompt_and_settings(self, number: int, record: Record) -> tuple[Any, dict[str, Any]]:
        if record.error:
            raise ValueError(f"cannot be read: {record.error}")
        kind = self.source.format
        prompt, settings = self.prompts.read(
            number, record.fields, kind in (*DELIMITERS, "xlsx"), kind in ARROW_FORMATS
        )
        if "do_sample" not in settings and (name := lacks_temperature(settings)) and "temperature" not in self.settings:
            raise ValueError(f"sets {name}, which needs a temperature: give the row one, or pass --temperature")
        return prompt, settings

    def _row(self, batch: RowBatch, number: int, record: Record, limit: int | None) -> Row:
        try:
            prompt, settings = self._prompt_and_settings(number, record)
        except ValueError as error:
            return batch.failed(number, str(error))
        images = record.fields[column] if (column := self.prompts.image_column) in record.fields else None
        row = batch.make(RowInput(number, prompt, settings, images or None))
        if not row.is_done and row.num_prompt_tokens > (limit or row.num_prompt_tokens):
            row.fail(BadRowError(number, f"has {row.num_prompt_tokens:,} tokens, and the model's context is {limit:,}"))
        return row

    def _write(self, lines: Iterable[tuple[int, bytes]], num_written: int) -> None:
        retried, due = dict[int, bytes](), time.monotonic() + RETRY_SECONDS
        try:
            for index, line in lines:
                if index < num_written:
                    retried[index] = line
                if retried and (index >= num_written or time.monotonic() > due):
                    started_at = time.monotonic()
                    self.output.replace_rows(retried)
                    retried, due = {}, time.monotonic() + max(RETRY_SECONDS, 10 * (time.monotonic() - started_at))
                if index >= num_written:
                    self.output.append(line)
        finally:
            if retried:
                self.output.replace_rows(retried)
        self.output.sync()

    def _read_back(self, total: int) -> Contents:
        """Whatever has happened to either file, success means that they agree now."""
        records = (record for _, record in self._records())
        try:
            contents = self.output.read(records, self.prompts.sources)
            if next(records, None) is not None or any(contents.failed.values()):
                raise OtherOutputError(
                    f"it has {contents.num_rows - sum(contents.failed.values()):,} of {total:,} rows"
                )
        except OtherOutputError as error:
            raise JobError(f"another program has changed {self.output.path} while the job ran: {error}") from None
        return contents


def _digest(record: Record) -> int:
    return int(xxhash.xxh3_64_intdigest(to_line(record.fields), seed=record.error is not None))
