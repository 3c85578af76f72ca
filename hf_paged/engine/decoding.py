"""Greedy decoding and sampling: one job per row, forked from one computation of its prompt."""

import functools
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hf_paged.core.types import Chunk
from hf_paged.engine.engine import Engine
from hf_paged.engine.jobs import Job
from hf_paged.engine.overlap import Chosen
from hf_paged.engine.penalties import History, Row
from hf_paged.engine.sampling import INVALID, Picker, invalid_scores, random_bits
from hf_paged.engine.transfer import Download, upload

HOST = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Rules:
    """How one call decodes. Its processors and stop rules compare by value."""

    max_new_tokens: int
    prompts: np.ndarray  # [rows, width], padded
    num_unpenalised: list[int]  # for each row
    eos: frozenset[int] = frozenset()
    picker: Picker = field(default_factory=Picker)
    seed: int = 0
    processors: tuple[Callable[[History, Tensor], Tensor], ...] = ()
    stop_rules: tuple[Callable[[History], list[bool]], ...] = ()

    @functools.cached_property
    def kind(self) -> object:
        """The same object for calls whose rows can be processed together. A pipeline makes a call for each prompt."""
        return _interned((self.picker, self.processors, self.stop_rules))

    def row(self, row: int, generated: Sequence[int]) -> Row:
        return Row(self.prompts[row], self.num_unpenalised[row], generated)

    def process(self, rows: Sequence[Row], scores: Tensor) -> Tensor:
        if self.processors:
            history, scores = History(rows, scores.device), scores.to(torch.float32, copy=True)
            for processor in self.processors:
                scores = processor(history, scores)
        return scores

    def should_stop(self, rows: Sequence[Row]) -> list[bool]:
        """Judged on the host, which needs these tokens anyway, so it costs no sync."""
        if not self.stop_rules:
            return [False] * len(rows)
        history = History(rows, HOST)
        return list(map(any, zip(*(rule(history) for rule in self.stop_rules), strict=True)))


@functools.lru_cache(16)
def _interned(settings: Hashable) -> object:
    return object()


class _Choice(NamedTuple):
    """A token to choose, for a job's own row or for one of its twins."""

    job: "DecodeJob"
    row: int
    logit_row: int


@dataclass(eq=False, kw_only=True)
class DecodeJob(Job):
    rules: Rules
    outputs: "list[array[int]]"  # the generated tokens of every row of the call
    twins: list[int] = field(default_factory=list)  # rows with the same prompt, forked once it is computed
    may_run_ahead: bool = True

    @classmethod
    def consume(cls, engine: Engine, jobs: list[Self], chunks: list[Chunk], logits: Tensor) -> None:
        kinds: dict[object, list[_Choice]] = defaultdict(list)
        for index, job in enumerate(jobs):
            kinds[job.rules.kind] += [_Choice(job, row, index) for row in (job.row, *job.twins)]
        # Nothing changes until every token has been chosen, so a failure up to there can be retried.
        choose = functools.partial(_choose, logits)
        parts = [part for choices in kinds.values() for part in engine.in_parts(choose, choices)]
        tokens = parts[0] if len(parts) == 1 else torch.cat(parts)
        groups = [
            [twin for job in dict.fromkeys(choice.job for choice in choices) for twin in job._fork(engine)]
            for choices in kinds.values()
        ]
        accept = functools.partial(_accept, engine, groups)
        if engine.overlaps:
            ahead = [job.sequences[0] if job._can_run_ahead() else None for group in groups for job in group]
            engine.chosen = Chosen(ahead, tokens, accept)
        else:
            accept(engine.world.first(Download(tokens).wait()[0].tolist()))

    def _can_run_ahead(self) -> bool:
        """Whether its next step is allowed, if this token does not end it."""
        limit, length = self.context.model.max_positions, len(self.sequences[0].tokens)
        is_last = len(self.outputs[self.row]) + 1 >= self.rules.max_new_tokens
        return self.may_run_ahead and not is_last and (limit is None or length < limit)

    def recover(self) -> bool:
        sequence, output = self.sequences[0], self.outputs[self.row]
        sequence.tokens[sequence.num_prompt_tokens :] = output
        return bool(output) and (self._has_ended() or self.rules.should_stop([self._history(self.row)])[0])

    def _has_ended(self) -> bool:
        output = self.outputs[self.row]
        return output[-1] in self.rules.eos or len(output) >= self.rules.max_new_tokens

    def _history(self, row: int) -> Row:
        return self.rules.row(row, self.outputs[row])

    def _fork(self, engine: Engine) -> list["DecodeJob"]:
        if not self.twins:
            return [self]
        shared: dict[str, Any] = {"call": self.call, "rules": self.rules, "outputs": self.outputs}
        fork = functools.partial(engine.store.tables.fork, self.sequences[0])
        twins = [DecodeJob([fork()], context=self.context, started=True, row=row, **shared) for row in self.twins]
        adopted: dict[Job, None] = dict.fromkeys(twins)
        self.twins = []  # with no call in between, so that an interrupt leaves each row in exactly one place
        self.call.jobs |= adopted
        for earlier, twin in pairwise([self, *twins]):
            engine.scheduler.add(twin, after=earlier)
        return [self, *twins]


def take_rows(logits: Tensor, rows: list[int]) -> Tensor:
    first = rows[0]
    if rows == list(range(first, first + len(rows))):
        return logits if len(rows) == len(logits) else logits[first : first + len(rows)]
    return logits.index_select(0, upload(rows, logits.device))


def _choose(logits: Tensor, choices: Sequence[_Choice]) -> Tensor:
    """For choices of one kind."""
    rules, scores = choices[0].job.rules, take_rows(logits, [choice.logit_row for choice in choices])
    if rules.processors:
        scores = rules.process([job._history(row) for job, row, _ in choices], scores)
    draws = choices if rules.picker.sample else ()
    bits = [random_bits(job.rules.seed, row, len(job.outputs[row])) for job, row, _ in draws]
    return rules.picker.pick(scores, bits).to(logits.device)


def _accept(engine: Engine, groups: list[list[DecodeJob]], tokens: list[int]) -> None:
    """Give each job its token, and finish those that end with it. A job may have been aborted since it was chosen."""
    remaining = iter(tokens)
    for group in groups:
        extended = []
        for job, token in zip(group, remaining, strict=False):
            if job not in job.call.jobs:
                continue
            if token == INVALID:
                engine.fail(job.call, invalid_scores(job.row))
                continue
            job.sequences[0].tokens.append(token)
            job.outputs[job.row].append(token)
            engine.count_generated(job.call)
            if job._has_ended():
                engine.finish(job)
            elif job.rules.stop_rules:
                extended.append(job)
        stops = group[0].rules.should_stop([job._history(job.row) for job in extended]) if extended else []
        for job, stop in zip(extended, stops, strict=True):
            if stop and job in job.call.jobs:
                engine.finish(job)
