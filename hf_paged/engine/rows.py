"""Sequences that a client extends itself, one forward at a time: the rows of a cache.

Between forwards they are parked. They keep their blocks until other work needs them, and their tokens for good.
"""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from hf_paged.core.types import Chunk, Sequence
from hf_paged.engine.engine import Engine
from hf_paged.engine.jobs import Call, Job
from hf_paged.engine.runner import Context
from hf_paged.engine.transfer import hand_over
from hf_paged.engine.turns import exclusive


@dataclass(eq=False, kw_only=True)
class RowJob(Job):
    logits: dict[int, Tensor] = field(default_factory=dict)  # by position; a recomputation gives some twice
    num_earlier: int = 0  # tokens from earlier forwards
    if_lost: Exception | None = None

    def check(self, chunk: Chunk) -> None:
        super().check(chunk)
        if self.if_lost is not None and chunk.start < self.num_earlier:
            raise self.if_lost

    @classmethod
    def consume(cls, engine: Engine, jobs: list[Self], chunks: list[Chunk], logits: Tensor) -> None:
        for job, chunk, own in zip(jobs, chunks, logits.split([chunk.num_logits for chunk in chunks]), strict=True):
            job.logits.update(enumerate(own, chunk.end - len(own)))
            if job.ready:
                engine.scheduler.park(job)
                del job.call.jobs[job]


class Rows:
    def __init__(self, engine: Engine, jobs: list[RowJob]) -> None:
        self.engine = engine
        self.edit = engine.edit
        self.jobs = jobs

    @classmethod
    def of(cls, engine: Engine, context: Context, salts: list[bytes], tokens: list[list[int]]) -> Self:
        sequences = (Sequence(row, salt, len(row)) for salt, row in zip(salts, tokens, strict=True))
        return cls(engine, [RowJob([sequence], call=Call(), context=context) for sequence in sequences])

    def __del__(self) -> None:
        self.engine.drop_later(self.jobs)

    @property
    def sequences(self) -> list[Sequence]:
        return [job.sequences[0] for job in self.jobs]

    def extend(
        self, context: Context, tokens: list[list[int]], num_wanted: list[int], publishes: bool = True
    ) -> list[Tensor | None]:
        """Append tokens to each row, and return the logits of the last `num_wanted` of them, if there are any."""
        call, lengths = Call(), [len(sequence.tokens) for sequence in self.sequences]
        try:
            twins = self._append(call, context, tokens, num_wanted, publishes)
            self.engine.wait(lambda: not call.jobs)
            if call.error:
                raise call.error
            logits = self._take_logits()
        except BaseException:
            self.engine.abort(call)
            self.truncate(lengths)
            raise
        counts = [0 if row in twins or not new else max(1, num_wanted[row]) for row, new in enumerate(tokens)]
        results = [None] * len(counts) if logits is None else hand_over(logits).split(counts)
        if twins:
            self.select([twins.get(row, row) for row in range(len(self.jobs))])
        return [results[twins.get(row, row)] if wanted else None for row, wanted in enumerate(num_wanted)]

    @exclusive
    def _take_logits(self) -> Tensor | None:
        pieces = [job.logits.pop(position) for job in self.jobs for position in sorted(job.logits)]
        return torch.stack(pieces) if pieces else None

    @exclusive
    def _append(
        self, call: Call, context: Context, tokens: list[list[int]], num_wanted: list[int], publishes: bool
    ) -> dict[int, int]:
        """Returns, for each new row that repeats an earlier one, that row: it is computed once and forked."""
        firsts: dict[tuple[int, ...], int] = {}
        twins = {}
        for row, (job, sequence, new) in enumerate(zip(self.jobs, self.sequences, tokens, strict=True)):
            if not sequence.tokens:
                sequence.num_prompt_tokens = len(new)
                if (first := firsts.setdefault((num_wanted[row], *new), row)) != row:
                    twins[row] = first
            job.num_earlier = len(sequence.tokens)
            sequence.tokens += new
            sequence.publishes &= publishes
            sequence.num_wanted = max(1, num_wanted[row])
            job.call, job.context, job.row, job.logits = call, context, row, {}
        self.engine.add(job for row, job in enumerate(self.jobs) if tokens[row] and row not in twins)
        return twins

    @exclusive
    def keep_exact(self, error: Exception) -> None:
        """From now on the tokens no longer explain the KV: it is kept from others, and to lose it is an `error`."""
        for job, sequence in zip(self.jobs, self.sequences, strict=True):
            sequence.salt, sequence.hashes, job.if_lost = None, [], error

    @exclusive
    def select(self, indices: list[int]) -> None:
        old, self.jobs[:] = self.jobs[:], self._fork(indices)
        for job in old:
            self.engine.finish(job)

    @exclusive
    def copy(self) -> "Rows":
        """A copy-on-write fork."""
        return Rows(self.engine, self._fork(list(range(len(self.jobs)))))

    @exclusive
    def truncate(self, lengths: list[int]) -> None:
        tables = self.engine.store.tables
        for job, sequence, length in zip(self.jobs, self.sequences, lengths, strict=True):
            if sequence.num_evicted and length < sequence.num_computed:
                self.engine.finish(job)  # evictions cannot be undone, only replayed
            tables.truncate(sequence, length, job.swapped)
            sequence.num_prompt_tokens = min(sequence.num_prompt_tokens, length)
            job.swapped &= bool(sequence.tables)
            self.engine.scheduler.park(job)

    def close(self) -> None:
        self.engine.drop_later(self.jobs)
        self.engine.rest()

    def _fork(self, indices: list[int]) -> list[RowJob]:
        forks = []
        for job in (self.jobs[index] for index in indices):
            sequence = self.engine.store.tables.fork(job.sequences[0], job.swapped)
            forks.append(RowJob([sequence], swapped=job.swapped, started=job.started, call=Call(), context=job.context))
            self.engine.scheduler.park(forks[-1])
        return forks
