"""Compiles JSON schemas and regular expressions with llguidance, each once, and follows a row through one."""

import copy
import functools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_paged.session import loading, schemas
from hf_paged.session.settings import Settings

MAX_CHARACTERS = 1 << 18  # of a schema as JSON, or of a regular expression
MAX_KEPT = 256
# With free whitespace, a small model may write nothing else.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
REASONING_START, REASONING_END = "<think>", "</think>"
NO_TOKEN_LEFT = (
    "no token was left that its json_schema or regex allows. Leave out settings that ban or force tokens, such as "
    "min_new_tokens, and do not ask for special tokens"
)


@dataclass(frozen=True, eq=False)
class Grammar:
    start: Any  # llguidance's matcher
    vocabulary: Any
    eos: tuple[int, ...]  # after its end, only these tokens are allowed
    source: str
    is_valid: Callable[[str], bool] | None  # of a whole text, where the matcher allows too much

    def after(self, prompt: Sequence[int]) -> "RowGrammar":
        """If the prompt ends in an open `<think>`, the grammar starts after the reasoning, unless it covers that."""
        tail = self.text([token for token in prompt[-16:] if token < self.vocabulary.vocab_size])
        return RowGrammar(self, tail.rstrip().endswith(REASONING_START) and REASONING_END not in self.source)

    def text(self, tokens: Sequence[int]) -> str:
        return str(self.vocabulary.decode_bytes(list(tokens)).decode(errors="replace"))

    @functools.cached_property
    def all_but_eos(self) -> bytes:
        allowed = np.ones(self.vocabulary.vocab_size, bool)
        allowed[list(self.eos)] = False
        return np.packbits(allowed, bitorder="little").tobytes()


class RowGrammar:
    """A place in one row's grammar: the engine's `Matcher`."""

    def __init__(self, grammar: Grammar, starts_with_reasoning: bool) -> None:
        self._grammar, self._matcher, self.starts_with_reasoning = grammar, grammar.start, starts_with_reasoning
        self._reasoning: str | None = "" if starts_with_reasoning else None  # its last characters, while it goes on
        self._failures: list[str] = []  # of the grammar itself; all copies share them

    def deep_copy(self) -> Self:
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def consume_tokens(self, tokens: list[int], /) -> bool:
        return bool(self._matcher.consume_tokens(self._after_reasoning(tokens)))

    def compute_bitmask(self) -> bytes:
        if self._reasoning is not None:
            return self._grammar.all_but_eos
        had_failed, mask = self._matcher.is_error(), self._matcher.compute_bitmask()
        if self._matcher.is_error() and not had_failed:
            self._failures.append(self._matcher.get_error().splitlines()[0])
        return bytes(mask)

    def is_complete(self, tokens: list[int]) -> bool:
        """Say whether an output is a whole text of its grammar. Raise if it is not even the start of one."""
        end = self.deep_copy()
        answer = end._after_reasoning(tokens)
        if not end._matcher.consume_tokens(answer) or end._matcher.is_error():
            failure = end._matcher.get_error().partition("\n")[0]
            if causes := self._failures or [failure] * failure.startswith("lexer error"):
                raise ValueError(f"its json_schema or regex is too complex ({causes[0]:.200}). Simplify it")
            raise ValueError(NO_TOKEN_LEFT)
        if end._reasoning is not None or not (end._matcher.is_accepting() or end._matcher.is_stopped()):
            return False
        grammar = self._grammar
        if grammar.is_valid is None or not answer:
            return True
        return grammar.is_valid(grammar.text(answer[: len(answer) - (answer[-1] in grammar.eos)]))

    def _after_reasoning(self, tokens: list[int]) -> list[int]:
        count = 0
        while self._reasoning is not None and count < len(tokens):
            text, count = self._reasoning + self._grammar.text(tokens[count : count + 1]), count + 1
            self._reasoning = None if REASONING_END in text else text[-len(REASONING_END) :]
        return tokens[count:]


class Grammars:
    """For one tokenizer."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.vocab_size = tokenizer, len(tokenizer)
        self._compile = functools.lru_cache(MAX_KEPT)(self._compile_anew)
        self._vocabulary = functools.cache(self._read_vocabulary)

    @functools.cached_property
    def added_tokens(self) -> frozenset[int]:
        return frozenset(getattr(self.tokenizer, "added_tokens_decoder", ())) | frozenset(
            self.tokenizer.all_special_ids
        )

    def compile(self, settings: Settings, eos: tuple[int, ...]) -> Grammar:
        name = "regex" if settings.json_schema is None else "json_schema"
        text = settings.regex if settings.regex is not None else schemas.as_json(settings.json_schema)
        if len(text) > MAX_CHARACTERS:
            raise ValueError(
                f"{name} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}: make it smaller"
            )
        return self._compile(name, text, eos)

    def _compile_anew(self, name: str, text: str, eos: tuple[int, ...]) -> Grammar:
        vocabulary, kind = self._vocabulary(eos), _llguidance().LLMatcher
        try:
            if name == "regex":
                grammar, is_valid = kind.grammar_from_regex(text), None
            else:
                schema = json.loads(text)
                rewritten = json.dumps(schemas.compilable(schema, schemas.may_close(schema)))
                grammar, is_valid = kind.grammar_from_json_schema(rewritten, JSON_LAYOUT), schemas.checker(schema)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"{name} cannot be compiled: {error}") from None
        matcher = kind(vocabulary, grammar, log_level=0)
        matcher.compute_bitmask()  # which finds a grammar that nothing fits
        if matcher.is_error():
            cause = re.sub("Enable 'coerce_one_of'.*", "Use anyOf instead", " ".join(matcher.get_error().split()))
            raise ValueError(f"{name} cannot be compiled: {cause:.300}")
        return Grammar(matcher, vocabulary, eos, text, is_valid)

    def _read_vocabulary(self, eos: tuple[int, ...]) -> Any:
        """llguidance takes any added token in angle brackets for a special one, which no text could hold."""
        llguidance = _llguidance()
        read = llguidance.hf.from_tokenizer(loading.with_template(self.tokenizer), eos_token=list(eos))
        added = self.tokenizer.added_tokens_decoder
        plain = {token for token, each in added.items() if not each.special and token not in eos}
        if not any(map(read.is_special_token, plain)):
            return read

        class Vocabulary(SimpleNamespace):
            def __call__(self, text: bytes) -> list[int]:
                return list(read.tokenize_bytes(text))

        ids = range(read.vocab_size)
        vocabulary = Vocabulary(
            tokens=[read.decode_bytes([token]) for token in ids],
            special_token_ids=[token for token in ids if token not in plain and read.is_special_token(token)],
            eos_token_id=eos[0],
            bos_token_id=None,
        )
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), eos_token=list(eos))


def _llguidance() -> Any:
    try:
        import jsonschema  # noqa: F401
        import llguidance.hf
    except ImportError as error:
        raise ImportError("json_schema and regex need two more packages: pip install llguidance jsonschema") from error
    return llguidance
