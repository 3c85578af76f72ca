"""Keeps each sequence within a grammar."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np


class Matcher(Protocol):
    """A place in a grammar, as llguidance has it. After a token that does not fit, it allows only EOS."""

    def deep_copy(self) -> Self: ...

    def consume_tokens(self, tokens: list[int], /) -> bool: ...

    def compute_bitmask(self) -> bytes: ...


class Constraint:
    """The matchers of one prompt's sequences. They are found by their tokens, so forks and repeats need no notice."""

    def __init__(self, start: Matcher, num_sequences: int) -> None:
        self._start, self._num_sequences, self._most_drafts = start, num_sequences, 0
        self._matchers: OrderedDict[bytes, Matcher] = OrderedDict()  # least recently used first

    def allowed(self, generated: Sequence[int], vocab_size: int, num_drafts: int = 0) -> np.ndarray:
        self._most_drafts = max(self._most_drafts, num_drafts)
        bits = np.frombuffer(self._matcher(array("i", generated), num_drafts).compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=vocab_size, bitorder="little").view(np.bool_)

    def _matcher(self, tokens: "array[int]", num_drafts: int) -> Matcher:
        matcher = self._matchers.pop(tokens.tobytes(), None)
        if matcher is None:
            is_alone = self._num_sequences == 1 and not num_drafts  # so its parent is not needed again
            before = tokens[:-1].tobytes()
            parent = self._matchers.pop(before, None) if is_alone else self._matchers.get(before)
            matcher = parent if parent is not None and is_alone else (parent or self._start).deep_copy()
            matcher.consume_tokens((tokens if parent is None else tokens[-1:]).tolist())
        self._matchers[tokens.tobytes()] = matcher
        if len(self._matchers) > 2 * self._num_sequences * (1 + self._most_drafts):
            self._matchers.popitem(last=False)
        return matcher
