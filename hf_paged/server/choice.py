"""Turns the tokens of one sample into text that is safe to show: whole characters, and nothing of a stop string."""

import re
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from hf_paged.engine.decoding.logprobs import Logprob
from hf_paged.server.work import Delta
from hf_paged.text.prompts import PieceDecoder


class Entry(NamedTuple):
    token: int
    offset: int  # of its text, in characters
    logprob: Logprob | None


class Piece(NamedTuple):
    text: str
    entries: list[Entry]  # of the tokens that start in it, if log-probabilities are wanted
    reason: str | None
    is_cut: bool  # by a stop string


class Choice:
    def __init__(
        self, pieces: PieceDecoder, stops: list[str], eos: tuple[int, ...], hidden: re.Pattern[str] | None
    ) -> None:
        """`hidden` finds the special tokens that the text keeps for a parser. No stop string matches those."""
        self._pieces, self._stops, self._eos, self._hidden = pieces, stops, eos, hidden
        self._held, self._entries = "", deque[Entry]()
        self._num_shown = 0  # characters
        self.num_tokens, self.has_ended = 0, False

    def push(self, delta: Delta) -> Piece:
        self.num_tokens += len(delta.tokens)
        has_eos = bool(delta.tokens) and delta.tokens[-1] in self._eos
        tokens, reason = delta.tokens[: len(delta.tokens) - has_eos], "stop" if has_eos else delta.reason
        if delta.logprobs:
            text, entries = with_entries(self._pieces, tokens, delta.logprobs, self._num_shown + len(self._held))
            self._entries += entries
            self._held += text
        else:
            self._held += self._pieces.push(*tokens)
        if reason:
            self._held += self._pieces.rest()
        if has_eos and delta.logprobs:
            self._entries.append(Entry(delta.tokens[-1], self._num_shown + len(self._held), delta.logprobs[-1]))
        if not self._stops:
            return self._release(len(self._held), reason)
        shown, places = self._shown()
        if starts := [shown.index(stop) for stop in self._stops if stop in shown]:
            return self._release(places[min(starts)], "stop", is_cut=True)
        ends = range(max(0, len(shown) - max(map(len, self._stops))), 0 if reason else len(shown))
        unsure = (places[n] for n in ends if any(stop.startswith(shown[n:]) for stop in self._stops))
        return self._release(next(unsure, len(self._held)), reason)

    def _shown(self) -> tuple[str, Sequence[int]]:
        """The held text as the client would see it, and the place of each of its characters."""
        matches = self._hidden.finditer(self._held) if self._hidden else ()
        hidden = {place for match in matches for place in range(*match.span())}
        places = [place for place in range(len(self._held)) if place not in hidden]
        return "".join(self._held[place] for place in places), places

    def _release(self, count: int, reason: str | None, is_cut: bool = False) -> Piece:
        text, self._held = self._held[:count], self._held[count:]
        self._num_shown += count
        self.has_ended, entries = reason is not None, []
        while self._entries and (self._entries[0].offset < self._num_shown or (reason and not is_cut)):
            entries.append(self._entries.popleft())
        return Piece(text, entries, reason, is_cut)


def with_entries(
    pieces: PieceDecoder, tokens: Sequence[int], logprobs: Sequence[Logprob | None], offset: int = 0
) -> tuple[str, list[Entry]]:
    texts, entries = [], []
    for token, logprob in zip(tokens, logprobs, strict=False):
        entries.append(Entry(token, offset, logprob))
        texts.append(pieces.push(token))
        offset += len(texts[-1])
    return "".join(texts), entries
