"""Turns the tokens of one sample into text that is safe to show: whole characters, and nothing of a stop string."""

import functools
from array import array
from collections import deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from hf_paged.engine.decoding.logprobs import Logprob
from hf_paged.engine.decoding.penalties import History
from hf_paged.engine.request import FinishReason

BROKEN = "\ufffd"  # stands for bytes that are no whole character
MAX_HELD = 32  # tokens that give no text yet


def decode(tokenizer: PreTrainedTokenizerBase, tokens: list[int], keeps_special: bool = False) -> str:
    return str(tokenizer.decode(tokens, skip_special_tokens=not keeps_special, clean_up_tokenization_spaces=False))


class PieceDecoder:
    """Gives text as it becomes final: a character that spans several tokens is held back until it is whole."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        before: Sequence[int] = (),
        keeps_special: bool = False,
        keeps_space: bool = False,
    ) -> None:
        """With `keeps_space`, the text keeps a first space even if nothing comes `before` it."""
        self._decode = functools.partial(decode, tokenizer, keeps_special=keeps_special)
        ends = (list(before[-count:]) for count in range(1, min(len(before), 8) + 1))
        # The last piece's tokens, which decide the spacing of the next, and then the new ones
        self._window = next((end for end in ends if (text := self._decode(end)) and BROKEN not in text), [])
        if keeps_space and not self._window:
            self._window = list(tokenizer.encode("a", add_special_tokens=False))
        self._num_sent, self._num_shown = len(self._window), len(self._decode(self._window))

    def push(self, *tokens: int) -> str:
        """Several tokens give what they would one by one. To some tokenizers, one bad byte spoils all around it."""
        piece = self._decode([*self._window, *tokens])[self._num_shown :]
        if len(tokens) > 1 and BROKEN in piece:
            return "".join(map(self.push, tokens))
        is_full = len(self._window) - self._num_sent > MAX_HELD
        self._window += tokens if piece or not is_full else ()
        if not piece or (piece.endswith(BROKEN) and not is_full):
            return ""
        num_held = piece.endswith(BROKEN)
        del self._window[: -4 if num_held else self._num_sent]
        self._num_sent, self._num_shown = len(self._window), len(self._decode(self._window)) - num_held
        return piece[: len(piece) - num_held]

    def rest(self) -> str:
        """Return the text that is being held back."""
        return self._decode(self._window)[self._num_shown :]


@dataclass(frozen=True)
class StopTexts:
    """Stops a row whose generated text has one of these. `stop_strings` would also match from within the prompt."""

    texts: tuple[str, ...]
    tokenizer: PreTrainedTokenizerBase = field(compare=False)
    keeps_special: bool = True

    def __call__(self, history: History) -> list[bool]:
        count = max((len(text.encode()) for text in self.texts), default=0) + 1
        return [self._is_in(row.generated, count) for row in history.rows]

    def _is_in(self, tokens: Sequence[int], count: int) -> bool:
        """A tail that starts within a character may be spoilt whole, so longer ones are tried."""
        for more in range(4):
            tail = decode(self.tokenizer, list(tokens[-count - more :]), self.keeps_special)
            if any(text and text in tail for text in self.texts):
                return True
            if not tail.startswith(BROKEN):
                break
        return False


class StopWhenTold(StopTexts):
    """For a reader who finds the end of a sample itself. The engine stops that sample at its next step."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__((), tokenizer)
        self.ended: list[array[int]] = []

    def end_at(self, tokens: Sequence[int]) -> None:
        self.ended.append(array("i", tokens))

    def __call__(self, history: History) -> list[bool]:
        return [any(array("i", row.generated[: len(own)]) == own for own in self.ended) for row in history.rows]


class StopFilter:
    """Holds back the end of a text for as long as it may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self.held = stops, ""

    def feed(self, text: str, is_last: bool) -> tuple[str, bool]:
        """Return what is safe to show, and whether a stop string follows that."""
        text, stops = self.held + text, self._stops
        if starts := [text.index(stop) for stop in stops if stop in text]:
            return text[: min(starts)], True
        ends = range(max(0, len(text) - max(map(len, stops), default=0)), 0 if is_last else len(text))
        count = next((end for end in ends if any(stop.startswith(text[end:]) for stop in stops)), len(text))
        self.held = text[count:]
        return text[:count], False


class TokenEntry(NamedTuple):
    token: int
    offset: int  # of its text, in characters
    logprob: Logprob | None


class Piece(NamedTuple):
    text: str
    entries: list[TokenEntry]  # of the tokens that start in it, if log-probabilities are wanted
    reason: FinishReason | None


class TextCursor:
    """One sample's text and finish reason. An EOS token is in the text only if it is ordinary, such as a full stop."""

    def __init__(
        self,
        pieces: PieceDecoder,
        stop: StopTexts | None,
        eos: Container[int],
        added: Container[int],
        is_constrained: bool,
    ) -> None:
        self._pieces, self._stops, self._eos = pieces, StopFilter(stop.texts if stop else ()), eos
        self._added, self._is_constrained = added, is_constrained  # the tokenizer's added tokens are not ordinary
        self._entries = deque[TokenEntry]()
        self._num_shown = 0  # characters
        self.num_tokens, self.has_ended = 0, False

    def push(self, tokens: Sequence[int], logprobs: Sequence[Logprob] | None, reason: FinishReason | None) -> Piece:
        if self.has_ended:
            return Piece("", [], None)
        self.num_tokens += len(tokens)
        has_eos = bool(tokens) and tokens[-1] in self._eos
        reason = reason or ("stop" if has_eos else None)
        hides_eos = has_eos and (self._is_constrained or tokens[-1] in self._added)
        shown_tokens, offset = tokens[: len(tokens) - hides_eos], self._num_shown + len(self._stops.held)
        if logprobs:
            text, entries = with_entries(self._pieces, shown_tokens, logprobs, offset)
            self._entries += entries
        else:
            text = self._pieces.push(*shown_tokens)
        if reason:
            text += self._pieces.rest()
        if hides_eos and logprobs:
            self._entries.append(TokenEntry(tokens[-1], offset + len(text), logprobs[-1]))
        text, is_cut = self._stops.feed(text, is_last=reason is not None)
        if is_cut:  # after which a text is not what its grammar promises
            reason = "length" if self._is_constrained else "stop"
        self._num_shown += len(text)
        self.has_ended, entries = reason is not None, []
        while self._entries and (self._entries[0].offset < self._num_shown or (reason and not is_cut)):
            entries.append(self._entries.popleft())
        return Piece(text, entries, reason)


def with_entries(
    pieces: PieceDecoder, tokens: Sequence[int], logprobs: Sequence[Logprob | None], offset: int = 0
) -> tuple[str, list[TokenEntry]]:
    texts, entries = [], []
    for token, logprob in zip(tokens, logprobs, strict=False):
        entries.append(TokenEntry(token, offset, logprob))
        texts.append(pieces.push(token))
        offset += len(texts[-1])
    return "".join(texts), entries
