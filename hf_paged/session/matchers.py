"""Follows one row through its grammar, and through the free text that may come before that."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

REASONING_START, REASONING_END = "<think>", "</think>"
NO_TOKEN_LEFT = (
    "no token was left that its json_schema or regex allows. Leave out settings that ban or force tokens, such as "
    "min_new_tokens, and do not ask for special tokens"
)


@dataclass(frozen=True, eq=False)
class Grammar:
    starts: tuple[Any, ...]  # llguidance's matchers. A text must fit one of them
    vocabulary: Any
    eos: tuple[int, ...]  # after its end, only these tokens are allowed
    source: str
    is_valid: Callable[[str], bool] | None  # of a whole text, where the matchers allow too much
    openings: tuple[str, ...] = ()  # if there are any, a text is free until it has one, where the grammar starts

    def after(self, prompt: Sequence[int]) -> "RowGrammar":
        """If the prompt ends in an open `<think>`, the grammar starts after the reasoning, unless it covers that."""
        return RowGrammar(self, opens_reasoning(self.text(prompt[-16:])) and REASONING_END not in self.source)

    def text(self, tokens: Sequence[int]) -> str:
        known = [token for token in tokens if token < self.vocabulary.vocab_size]
        return str(self.vocabulary.decode_bytes(known).decode(errors="replace"))

    @functools.cached_property
    def free_mask(self) -> bytes:
        """A text may end in its free part only if the grammar is optional."""
        allowed = np.ones(self.vocabulary.vocab_size, bool)
        allowed[list(self.eos)] = bool(self.openings)
        return np.packbits(allowed, bitorder="little").tobytes()

    @functools.cached_property
    def partial_openings(self) -> frozenset[str]:
        return frozenset(text[:size] for text in self.openings for size in range(1, len(text)))

    @functools.cached_property
    def tail_size(self) -> int:
        return max(map(len, (*self.openings, REASONING_END)))


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(REASONING_START)


class RowGrammar:
    """A place in one row's grammar: the engine's `Matcher`."""

    def __init__(self, grammar: Grammar, starts_with_reasoning: bool) -> None:
        self.grammar, self.starts_with_reasoning = grammar, starts_with_reasoning
        self.is_free = starts_with_reasoning or bool(grammar.openings)
        self.opened = ""  # the end of the free text, that has turned out to be the start of the grammar's
        self._matchers = list(grammar.starts)  # those that fit so far. They are shared for as long as the text is free
        self._is_reasoning, self._tail = starts_with_reasoning, ""
        self._failures: list[str] = []  # of the grammar itself; all copies share them

    @property
    def num_unsure(self) -> int:
        """How many of the free text's last characters may yet become an opening."""
        sizes = () if self._is_reasoning else range(len(self._tail), 0, -1)
        return next((size for size in sizes if self._tail[-size:] in self.grammar.partial_openings), 0)

    def deep_copy(self) -> Self:
        other = copy.copy(self)
        other._matchers = self._matchers if self.is_free else _copies(self._matchers)
        return other

    def consume_tokens(self, tokens: list[int], /) -> bool:
        tokens = self._after_free_text(tokens)
        fitting = [each for each in self._matchers if not tokens or each.consume_tokens(tokens)]
        self._matchers = fitting or self._matchers[:1]
        return bool(fitting)

    def compute_bitmask(self) -> bytes:
        if self.is_free:
            return self.grammar.free_mask
        masks = []
        for matcher in self._matchers:
            had_failed, mask = matcher.is_error(), matcher.compute_bitmask()
            if matcher.is_error() and not had_failed:
                self._failures.append(matcher.get_error().splitlines()[0])
            masks.append(np.frombuffer(mask, np.uint8))
        return bytes(functools.reduce(np.bitwise_or, masks))

    def is_complete(self, tokens: list[int]) -> bool:
        """Say whether an output is a whole text of its grammar. Raise if it is not even the start of one."""
        end, grammar = self.deep_copy(), self.grammar
        answer = end._after_free_text(tokens)
        if end.is_free:
            return bool(grammar.openings)
        if not end.consume_tokens(answer) or all(each.is_error() for each in end._matchers):
            failure = end._matchers[0].get_error().partition("\n")[0]
            if causes := self._failures or [failure] * failure.startswith("lexer error"):
                raise ValueError(f"its json_schema or regex is too complex ({causes[0]:.200}). Simplify it")
            raise ValueError(NO_TOKEN_LEFT)
        if not any(each.is_accepting() or each.is_stopped() for each in end._matchers):
            return False
        if grammar.is_valid is None or not answer:
            return True
        return grammar.is_valid(end.opened + grammar.text(answer[: len(answer) - (answer[-1] in grammar.eos)]))

    def _after_free_text(self, tokens: list[int]) -> list[int]:
        count = 0
        while self.is_free and count < len(tokens):
            self._read_free(self._tail + self.grammar.text(tokens[count : count + 1]))
            count += 1
        return tokens[count:]

    def _read_free(self, text: str) -> None:
        """`text` ends with a new token. No call opens within the reasoning."""
        grammar = self.grammar
        _, switch, rest = text.partition(REASONING_END if self._is_reasoning else REASONING_START)
        if switch:
            self._is_reasoning, text = not self._is_reasoning, rest
        self._tail = text[-grammar.tail_size :]
        if self._is_reasoning:
            return
        if not grammar.openings:
            self._matchers, self.is_free = _copies(grammar.starts), False
        for start in sorted(place for opening in grammar.openings if (place := text.rfind(opening)) >= 0):
            tokens = grammar.vocabulary.tokenize_str(text[start:], parse_special=True)
            if fitting := [each for each in _copies(grammar.starts) if each.consume_tokens(tokens)]:
                self._matchers, self.is_free, self.opened = fitting, False, text[start:]
                return


def _copies(matchers: Sequence[Any]) -> list[Any]:
    return [matcher.deep_copy() for matcher in matchers]
