"""Keeps the control tokens that a client's text spells out from becoming real ones."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from transformers import PreTrainedTokenizerBase

BREAK = "\ufdd0"  # a noncharacter. It stands within a spelled token, and the tokens on its two sides are made apart
VISIBLE_BREAK = "\u200b"  # a space of no width, for a processor, which makes the tokens itself


class ControlTokens:
    """They are the special tokens, and the other added ones that the chat template writes, such as `<think>`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str) -> None:
        self._tokenizer = tokenizer
        added = [token for token in tokenizer.added_tokens_decoder.values() if len(token.content.strip()) > 1]
        self.special = {token.content for token in added if token.special}
        self.all = self.special | {token.content for token in added if token.content in template}
        self._special_start, self._any_start = (
            re.compile(f"(?={_any_of(sorted(tokens)) if tokens else '(?!)'}).", re.DOTALL)
            for tokens in (self.special, self.all)
        )

    def as_text(self, value: Any, mark: str, only_special: bool = False) -> Any:
        """Break the control tokens in a string, or in all those of a JSON value."""
        if isinstance(value, str):
            return (self._special_start if only_special else self._any_start).sub(rf"\g<0>{mark}", value)
        if isinstance(value, dict):
            return dict(self.as_text(list(map(list, value.items())), mark, only_special))
        return [self.as_text(item, mark, only_special) for item in value] if isinstance(value, list) else value

    def encode(self, text: str, adds_special: bool) -> list[int]:
        """Later parts are encoded after a line break, or some tokenizers would start them with a space."""
        first, *others = text.split(BREAK)
        tokens = list(self._tokenizer.encode(first, add_special_tokens=adds_special))
        if others:
            start, *parts = self._tokenizer(
                ["\n", *(f"\n{part}" for part in others)], add_special_tokens=False
            ).input_ids
            for part, own in zip(others, parts, strict=True):
                is_apart = own[: len(start)] == start
                tokens += own[len(start) :] if is_apart else self._tokenizer.encode(part, add_special_tokens=False)
        return tokens

    def split(self, text: str) -> list[str]:
        """Into control tokens and single characters."""
        tokens = sorted((token for token in self.all if token in text), key=len, reverse=True)
        return re.findall("|".join([*map(re.escape, tokens), "."]), text, re.DOTALL)


def _any_of(texts: Iterable[str]) -> str:
    """A pattern for the start of any of these sorted texts. As a tree, it is as quick for thousands as for one."""
    if "" in (texts := list(texts)):
        return ""
    groups = groupby(texts, lambda text: text[0])
    return f"(?:{'|'.join(re.escape(first) + _any_of(text[1:] for text in own) for first, own in groups)})"
