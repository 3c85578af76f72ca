"""What a prompt has beside its tokens: embeddings in place of some, and positions other than their count."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


class Embeddings:
    """Vectors `[depth, tokens, width]`. The first layer of them replaces the tokens' own embeddings.

    Each further one is added to the output of a decoder layer, from the first on.
    """

    def __init__(self, vectors: Tensor) -> None:
        self.vectors = vectors
        by_token = vectors.transpose(0, 1).contiguous().cpu().view(torch.uint8).numpy()
        self.digests = [hashlib.sha256(token.data).digest() for token in by_token]


@dataclass(frozen=True, eq=False)
class Media:
    places: np.ndarray  # of the embedded tokens, in ascending order
    embeddings: Embeddings
    positions: np.ndarray | None = None  # `[axes, prompt]`. On each axis, later tokens count on from the last

    def span(self, start: int, end: int) -> slice:
        """Which of the embeddings lie between these places."""
        return slice(*self.places.searchsorted((start, end)).tolist())

    def shifts(self, start: int, end: int) -> np.ndarray | int:
        """How far these tokens' positions lie from their count."""
        if self.positions is None:
            return 0
        places = np.arange(start, end).clip(max=self.positions.shape[1] - 1)
        return np.asarray(self.positions[:, places] - places)

    def digest(self, start: int, end: int) -> bytes:
        """It is empty for plain text, which so shares its blocks with prompts that have no media."""
        span, shifts = self.span(start, end), np.asarray(self.shifts(start, end))
        if span.start == span.stop and not shifts.any():
            return b""
        layout = repr((self.places[span].tolist(), shifts.tolist())).encode()
        return hashlib.sha256(layout + b"".join(self.embeddings.digests[span])).digest()

    @cached_property
    def key(self) -> bytes:
        """Equal prompts with equal keys have the same logits."""
        return self.digest(0, int(self.places[-1]) + 1 if self.positions is None else self.positions.shape[1])
