"""Sequences that outlive their requests: the rows of a `PagedCache`, and those of the probe."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import compress
from typing import Self

import torch
from torch import Tensor

from hf_paged.core.types import Sequence, SequenceGroup
from hf_paged.engine.cuda.transfer import hand_over
from hf_paged.engine.decoding.forced import ForcedDecoder
from hf_paged.engine.engine import Engine
from hf_paged.engine.forward_batch import BatchKey
from hf_paged.engine.request import Request
from hf_paged.engine.turns import exclusive


class ForcedRows:
    """A client that submits one request for each forward, over groups that outlive it."""

    def __init__(self, engine: Engine, groups: list[SequenceGroup]) -> None:
        self.engine = engine
        self.edit = engine.edit
        self.groups = groups

    @classmethod
    def of(cls, engine: Engine, salt: bytes | None, tokens: list[list[int]]) -> Self:
        return cls(engine, [SequenceGroup([Sequence(row, salt or os.urandom(32), len(row))]) for row in tokens])

    def __del__(self) -> None:
        if "groups" in vars(self):  # an interrupt may have cut `__init__` short
            self.engine.drop_later(self.groups)

    @property
    def sequences(self) -> list[Sequence]:
        return [group.sequences[0] for group in self.groups]

    def extend(
        self,
        batch_key: BatchKey,
        tokens: list[list[int]],
        num_wanted: list[int],
        publishes: bool = True,
        before_recomputing: Callable[[], Exception | None] = lambda: None,
    ) -> list[Tensor | None]:
        """Append tokens to each row, and return the logits of the last `num_wanted` of them, if there are any."""
        lengths, handle = [len(sequence.tokens) for sequence in self.sequences], None
        try:
            sources = self._append(tokens, num_wanted, publishes, forks=not batch_key.model.has_dropout)
            is_computed = [bool(new) and sources[row] == row for row, new in enumerate(tokens)]
            decoder = ForcedDecoder(list(compress(self.groups, is_computed)), lengths, before_recomputing)
            handle = self.engine.submit(Request(tokens, decoder, batch_key))
            handle.result()
            logits = self.edit(lambda: _stack(decoder.logits))
        except BaseException:
            if handle is not None:
                handle.abort()
            self.truncate(lengths)
            raise
        counts = [max(1, wanted) if computed else 0 for wanted, computed in zip(num_wanted, is_computed, strict=True)]
        results = [None] * len(counts) if logits is None else hand_over(logits).split(counts)
        if sources != list(range(len(sources))):
            self.select(sources)
        return [results[source] if wanted else None for source, wanted in zip(sources, num_wanted, strict=True)]

    @exclusive
    def _append(self, tokens: list[list[int]], num_wanted: list[int], publishes: bool, forks: bool) -> list[int]:
        """Return the row that each is computed as. With `forks`, a new row that repeats another is forked from that."""
        firsts: dict[tuple[int, ...], int] = {}
        sources = list(range(len(tokens)))
        for row, (group, new) in enumerate(zip(self.groups, tokens, strict=True)):
            (sequence,) = group.sequences
            if not sequence.tokens:
                sequence.num_prompt_tokens = len(new)
                sources[row] = firsts.setdefault((num_wanted[row], *new), row) if forks else row
            sequence.tokens += new
            sequence.publishes &= publishes
            sequence.num_wanted = max(1, num_wanted[row])
            group.rows = (row,)
        return sources

    @exclusive
    def leave_index(self) -> None:
        """Neither find nor offer prefixes from now on."""
        for sequence in self.sequences:
            sequence.salt, sequence.hashes = None, []

    @exclusive
    def select(self, indices: list[int]) -> None:
        old, self.groups[:] = self.groups[:], self._fork(indices)
        for group in old:
            self.engine.requests.remove(group)

    @exclusive
    def copy(self) -> "ForcedRows":
        """Return a copy-on-write fork."""
        return ForcedRows(self.engine, self._fork(range(len(self.groups))))

    @exclusive
    def truncate(self, lengths: list[int]) -> None:
        for group, length in zip(self.groups, lengths, strict=True):
            self.engine.scheduler.truncate(group, length)

    def close(self) -> None:
        self.engine.drop_later(self.groups)
        self.engine.trim_if_idle()

    def _fork(self, indices: Iterable[int]) -> list[SequenceGroup]:
        scheduler, forks = self.engine.scheduler, []
        for group in (self.groups[index] for index in indices):
            forks.append(replace(group, sequences=[scheduler.tables.fork(group.sequences[0], group.swapped)]))
            scheduler.park(forks[-1])
        return forks


def _stack(logits: dict[tuple[int, int], Tensor]) -> Tensor | None:
    return torch.stack([logits.pop(place) for place in sorted(logits)]) if logits else None
