"""Penalties, bans and biases that depend on a row's tokens so far.

Each acts on a whole batch on the device, with no host sync, though its rows are of different ages and calls. They are
values: rows of calls with equal settings are processed together. They may change the scores that they are given.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_paged.engine.cuda.transfer import upload
from hf_paged.engine.decoding.constraint import Constraint

ABSENT = -1


class RowHistory(NamedTuple):
    prompt: np.ndarray  # with its padding, which Transformers' processors see too
    num_unpenalised: int  # leading tokens that a repetition penalty ignores
    generated: Sequence[int]
    constraint: Constraint | None = None
    num_drafts: int = 0  # at the end of `generated`


class History:
    """The tokens of a batch of rows. Each part goes to the device when it is first needed."""

    def __init__(self, rows: Sequence[RowHistory], device: torch.device) -> None:
        self.rows, self.device = rows, device
        self.ages = np.array([len(row.generated) for row in rows])
        self.lengths = self.ages + [len(row.prompt) for row in rows]

    def last(self, count: int) -> np.ndarray:
        """The last `count` tokens of each row, with `ABSENT` before those of a shorter one."""
        tokens = np.full((len(self.rows), count), ABSENT, np.int32)
        for target, (prompt, _, generated, *_) in zip(tokens, self.rows, strict=True):
            end = max(0, count - len(generated))
            target[end:] = generated[max(0, len(generated) - count) :]
            target[max(0, end - len(prompt)) : end] = prompt[max(0, len(prompt) - end) :]
        return tokens

    @cached_property
    def tokens(self) -> Tensor:
        """Whole rows, aligned at their ends."""
        return upload(self.last(self.lengths.max()), self.device).long()

    def among_last(self, counts: np.ndarray) -> Tensor:
        """Which of `tokens` are among the last `counts` of their row."""
        from_end = torch.arange(self.tokens.shape[1], 0, -1, device=self.device)
        return from_end <= self.column(counts)

    def column(self, values: np.ndarray) -> Tensor:
        return upload(values, self.device)[:, None]


@dataclass(frozen=True)
class RepetitionPenalty:
    penalty: float
    of_prompt: bool = False  # for the prompt's tokens alone

    def __call__(self, history: History, scores: Tensor) -> Tensor:
        if self.of_prompt:
            counted = ~history.among_last(history.ages)
        else:
            counted = history.among_last(history.lengths - [row.num_unpenalised for row in history.rows])
        wider, places = _with_spare_column(scores, history.tokens, counted)
        own = wider.gather(1, places)
        return wider.scatter_(1, places, torch.where(own < 0, own * self.penalty, own / self.penalty))[:, :-1]


@dataclass(frozen=True)
class CountPenalty:
    """Lowers the score of each token that a row has generated: by `presence`, and by `frequency` for each time."""

    presence: float
    frequency: float

    def __call__(self, history: History, scores: Tensor) -> Tensor:
        tokens = upload(history.last(max(1, history.ages.max())), scores.device).long()
        is_generated = torch.arange(tokens.shape[1], 0, -1, device=scores.device) <= history.column(history.ages)
        wider, places = _with_spare_column(scores, tokens, is_generated)
        wider.scatter_(1, places, wider.gather(1, places) - self.presence)
        return wider.scatter_add_(1, places, torch.full_like(places, -self.frequency, dtype=wider.dtype))[:, :-1]


@dataclass(frozen=True)
class FollowGrammar:
    """Rules out what each row's own constraint does not allow, so rows with different grammars share a batch."""

    def __call__(self, history: History, scores: Tensor) -> Tensor:
        size = scores.shape[1]
        allowed = [
            cast(Constraint, row.constraint).allowed(row.generated, size, row.num_drafts) for row in history.rows
        ]
        return torch.where(upload(np.stack(allowed), scores.device), scores, -torch.inf)


@dataclass(frozen=True)
class NoRepeatNGram:
    size: int
    of_prompt: bool = False  # ban the prompt's n-grams alone

    def __call__(self, history: History, scores: Tensor) -> Tensor:
        tokens = history.tokens
        if tokens.shape[1] < self.size:
            return scores
        grams = tokens.unfold(1, self.size, 1)
        repeats = (grams[..., :-1] == grams[:, -1:, 1:]).all(-1)
        if self.of_prompt:
            repeats &= ~history.among_last(history.ages)[:, self.size - 1 :]
        wider, places = _with_spare_column(scores, grams[..., -1], repeats)
        return wider.scatter_(1, places, -torch.inf)[:, :-1]


@dataclass(frozen=True)
class SequenceBias:
    """Adds a bias to the last token of each sequence, in the rows that end with its other tokens."""

    biases: tuple[tuple[tuple[int, ...], float], ...]
    matches_whole_row: bool  # whether those tokens count if nothing comes before them

    def __call__(self, history: History, scores: Tensor) -> Tensor:
        if not self.biases:  # Transformers leaves EOS out of the bad words
            return scores
        if self._largest_token >= scores.shape[1]:
            raise ValueError(
                f"sequence_bias or bad_words_ids holds the token id {self._largest_token}, but the model's vocabulary "
                f"is 0 to {scores.shape[1] - 1}: use the model's own tokenizer"
            )
        total, longest = torch.zeros_like(scores), max(sequences.shape[1] for sequences, _ in self._by_length)
        ends = upload(history.last(longest), scores.device)
        for host_sequences, host_biases in self._by_length:
            sequences, biases = upload(host_sequences, scores.device), upload(host_biases, scores.device)
            count = sequences.shape[1] - 1
            matches = (ends[:, None, longest - count :] == sequences[:, :-1]).all(-1)
            if count and not self.matches_whole_row:
                matches &= history.column(history.lengths > count)
            total.index_add_(1, sequences[:, -1], torch.where(matches, biases, 0.0))
        return scores + total

    @cached_property
    def _largest_token(self) -> int:
        return max(max(sequence) for sequence, _ in self.biases)

    @cached_property
    def _by_length(self) -> list[tuple[np.ndarray, np.ndarray]]:
        groups: dict[int, dict[tuple[int, ...], float]] = defaultdict(dict)
        for sequence, bias in self.biases:
            groups[len(sequence)][sequence] = bias
        return [
            (np.array(list(group), np.int64), np.array(list(group.values()), np.float32))
            for _, group in sorted(groups.items())
        ]


@dataclass(frozen=True)
class Ban:
    """Rules tokens out for rows that have generated at least `start` tokens, and fewer than `end`."""

    tokens: tuple[int, ...]
    start: int = 0
    end: float = np.inf

    def __call__(self, history: History, scores: Tensor) -> Tensor:
        active = [self.start <= age < self.end for age in history.ages.tolist()]
        if not any(active):
            return scores
        ids = np.array(self.tokens, np.int64)
        tokens = upload(ids[(ids >= 0) & (ids < scores.shape[1])], scores.device)
        if all(active):
            return scores.index_fill_(1, tokens, -torch.inf)
        scores[:, tokens] = scores[:, tokens].masked_fill(history.column(np.array(active)), -torch.inf)
        return scores


@dataclass(frozen=True)
class Force:
    """Allows only these tokens in rows that have generated `age` tokens."""

    tokens: tuple[int, ...]
    age: int

    def __call__(self, history: History, scores: Tensor) -> Tensor:
        active = history.ages == self.age
        if not active.any():
            return scores
        forced = np.full(scores.shape[1], -np.inf, np.float32)
        forced[list(self.tokens)] = 0.0
        return torch.where(history.column(active), upload(forced, scores.device), scores)


@dataclass(frozen=True)
class LengthPenalty:
    """Raises the scores of the tokens that end a row, exponentially once it has generated more than `start`."""

    tokens: tuple[int, ...]
    start: int
    factor: float

    def __call__(self, history: History, scores: Tensor) -> Tensor:
        excess = (history.ages - self.start).clip(min=0)
        if excess.any():
            tokens = upload(np.arange(scores.shape[1])[list(self.tokens)], scores.device)
            growth = np.array([self.factor**count - 1 for count in excess.tolist()], np.float32)
            own = scores[:, tokens]
            scores[:, tokens] = torch.where(own.isfinite(), own + own.abs() * history.column(growth), own)
        return scores


def _with_spare_column(scores: Tensor, tokens: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The scores with one more column, and the tokens with that column's index in place of those that do not count."""
    size = scores.shape[1]
    return functional.pad(scores, (0, 1)), torch.where(wanted & (tokens >= 0), tokens.clamp_max(size), size)
