"""Reduces rows of logits to the log-probabilities that are asked for, so that no row of the vocabulary is kept."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

ROWS_AT_ONCE = {"cpu": 8}  # so that the passes over the logits stay in the cache
ROWS_AT_ONCE_ELSEWHERE = 256


class Logprob(NamedTuple):
    """Of one token, under the model's own distribution."""

    value: float
    best: tuple[tuple[int, float], ...]  # the likeliest tokens at its place, each with its own


def reduce_logits(logits: Tensor, rows: Tensor, tokens: Tensor, num_best: int) -> list[Tensor]:
    """For each of these rows, return the log-probabilities of its token and the best ones, and the ids of those."""
    size, values, ids = ROWS_AT_ONCE.get(logits.device.type, ROWS_AT_ONCE_ELSEWHERE), [], []
    for own_rows, own_tokens in zip(rows.split(size), tokens.clamp_min(0).split(size), strict=True):
        scores = logits.index_select(0, own_rows).float().log_softmax(-1)
        best = scores.max(-1, keepdim=True) if num_best == 1 else scores.topk(min(num_best, scores.shape[1]))
        values.append(torch.cat([scores.gather(1, own_tokens[:, None]), best.values], dim=1))
        ids.append(best.indices)
    return [torch.cat(values), torch.cat(ids)]


def read_logprobs(tensors: list[Tensor]) -> Iterator[Logprob]:
    """Read the results of one or more `reduce_logits`, on the host."""
    for values, ids in zip(tensors[::2], tensors[1::2], strict=True):
        for (value, *others), best in zip(values.tolist(), ids.tolist(), strict=True):
            yield Logprob(value, tuple(zip(best, others, strict=True)))
