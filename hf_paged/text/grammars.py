"""Compiles JSON schemas and regular expressions with llguidance, each once."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from hf_paged.engine.decoding.constraint import Matcher
from hf_paged.text.settings import Settings

MAX_CHARACTERS = 1 << 18  # of a schema as JSON, or of a regular expression
MAX_KEPT = 256
# With free whitespace, a small model may write nothing else.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
COMBINING = ("anyOf", "oneOf", "$ref", "minProperties")  # beside these, or with `allOf`, `properties` are only some


class Grammars:
    """For one tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._compile = functools.lru_cache(MAX_KEPT)(self._compile_anew)
        self._vocabulary = functools.cache(self._read_vocabulary)

    def matcher(self, settings: Settings, eos: tuple[int, ...]) -> Matcher:
        """Return the start of a row's grammar, after whose end only these tokens are allowed."""
        name = "regex" if settings.json_schema is None else "json_schema"
        text = settings.regex if settings.regex is not None else _as_json(settings.json_schema)
        if len(text) > MAX_CHARACTERS:
            raise ValueError(
                f"{name} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}: make it smaller"
            )
        return self._compile(name, text, eos)

    def _compile_anew(self, name: str, text: str, eos: tuple[int, ...]) -> Any:
        vocabulary, kind = self._vocabulary(eos), _llguidance().LLMatcher
        try:
            if name == "regex":
                grammar = kind.grammar_from_regex(text)
            else:
                closed = text if '"allOf"' in text else json.dumps(_closed(json.loads(text)))
                grammar = kind.grammar_from_json_schema(closed, JSON_LAYOUT)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"{name} cannot be compiled: {error}") from None
        matcher = kind(vocabulary, grammar, log_level=0)
        matcher.compute_bitmask()  # which finds a grammar that nothing fits
        if matcher.is_error():
            raise ValueError(f"{name} cannot be compiled: {' '.join(matcher.get_error().split()):.300}")
        return matcher

    def _read_vocabulary(self, eos: tuple[int, ...]) -> Any:
        return _llguidance().hf.from_tokenizer(self.tokenizer, eos_token=list(eos))


def is_complete(grammar: Any, tokens: list[int]) -> bool:
    """Say whether an output is a whole text of its grammar. Raise if it is not even the start of one."""
    if not (matcher := grammar.deep_copy()).consume_tokens(tokens):
        raise ValueError(
            "no token was left that its json_schema or regex allows. Leave out settings that ban or force tokens, such "
            "as min_new_tokens, and do not ask for special tokens"
        )
    return bool(matcher.is_accepting() or matcher.is_stopped())


def _as_json(schema: Any) -> str:
    schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
    if not isinstance(schema, str | Mapping):
        raise ValueError(
            f"json_schema is a {type(schema).__name__}, but it must be a dict, its JSON or a pydantic model"
        )
    try:
        return schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not JSON: {error}") from None


def _closed(schema: Any) -> Any:
    """An object that lists its properties gets no others unless it asks for them, or a model would make some up."""
    if not isinstance(schema, dict) or ("properties" in schema and not schema.keys().isdisjoint(COMBINING)):
        return schema
    result = dict(schema)
    if schema.get("properties") and set(schema.get("required", ())) <= set(schema["properties"]):
        result.setdefault("additionalProperties", False)
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            result[key] = {name: _closed(each) for name, each in value.items()}
        elif key in ("items", "prefixItems", "anyOf", "additionalProperties"):
            result[key] = list(map(_closed, value)) if isinstance(value, list) else _closed(value)
    return result


def _llguidance() -> Any:
    try:
        import llguidance.hf
    except ImportError as error:
        raise ImportError("json_schema and regex need llguidance: pip install 'hf-paged[structured]'") from error
    return llguidance
