"""Compiles JSON schemas, regular expressions and tool calls with llguidance, each once."""

import dataclasses
import functools
import json
import re
import threading
import time
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_paged.session import loading, schemas
from hf_paged.session.calls import Calls
from hf_paged.session.matchers import Grammar
from hf_paged.session.settings import Settings

MAX_CHARACTERS = 1 << 18  # of a schema as JSON, or of a regular expression
MAX_KEPT = 256
MAX_KEPT_SECONDS = 2.0  # that the kept ones have taken to compile. Their memory goes with that


def source_of(settings: Settings) -> tuple[str, str]:
    """Return the name of a grammar's setting, and its text."""
    schema = settings.json_schema
    name, schema = ("tools", dataclasses.asdict(schema)) if isinstance(schema, Calls) else ("json_schema", schema)
    name, text = (name, schemas.as_json(schema)) if settings.regex is None else ("regex", settings.regex)
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{name} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}: make it smaller")
    return name, text


def in_llguidance(settings: Settings, special: Mapping[str, int]) -> list[str]:
    """The grammars of which a text must fit one. `special` has the tokens that they may name."""
    (name, text), kind, calls = source_of(settings), _llguidance().LLMatcher, settings.json_schema
    try:
        if name == "regex":
            return [kind.grammar_from_regex(text)]
        own = [kind.grammar_from_lark(each) for each in calls.grammars(special)] if name == "tools" else []
        if name == "json_schema" or calls.answer is not None:
            schema = calls.answer if name == "tools" else json.loads(text)
            own.append(kind.grammar_from_json_schema(json.dumps(schemas.for_llguidance(schema))))
        return own
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} cannot be compiled: {error}") from None


class Grammars:
    """For one tokenizer."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer, self.vocab_size = tokenizer, len(tokenizer)
        self._kept: dict[object, tuple[Grammar, float]] = {}  # the least recently used first
        self._lock = threading.Lock()
        self._vocabulary = functools.cache(self._read_vocabulary)

    @functools.cached_property
    def added_tokens(self) -> frozenset[int]:
        return frozenset(getattr(self.tokenizer, "added_tokens_decoder", ())) | frozenset(
            self.tokenizer.all_special_ids
        )

    def compile(self, settings: Settings, eos: tuple[int, ...]) -> Grammar:
        if (found := self._kept.get(key := (source_of(settings), eos))) is None:
            vocabulary, started_at = self._vocabulary(eos), time.thread_time()
            found = self._compile_anew(settings, vocabulary, eos), time.thread_time() - started_at
        with self._lock:
            self._kept[key] = found = self._kept.pop(key, found)
            while (
                len(self._kept) > MAX_KEPT or sum(own for _, own in self._kept.values()) > MAX_KEPT_SECONDS + found[1]
            ):
                del self._kept[next(iter(self._kept))]
        return found[0]

    def _compile_anew(self, settings: Settings, vocabulary: Any, eos: tuple[int, ...]) -> Grammar:
        (name, text), calls = source_of(settings), settings.json_schema
        added = self.tokenizer.added_tokens_decoder.items() if name == "tools" else ()
        special = {each.content: token for token, each in added if vocabulary.is_special_token(token)}
        matchers = [_llguidance().LLMatcher(vocabulary, each, log_level=0) for each in in_llguidance(settings, special)]
        for matcher in matchers:
            matcher.compute_bitmask()  # which finds a grammar that nothing fits
            if matcher.is_error():
                cause = re.sub("Enable 'coerce_one_of'.*", "Use anyOf instead", " ".join(matcher.get_error().split()))
                raise ValueError(f"{name} cannot be compiled: {cause:.300}")
        is_valid: Callable[[str], bool] | None = schemas.checker(json.loads(text)) if name == "json_schema" else None
        if name == "tools":
            is_valid = calls.is_valid
        openings = tuple(calls.openings) if name == "tools" and calls.is_optional else ()
        return Grammar(tuple(matchers), vocabulary, eos, text, is_valid, openings)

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
