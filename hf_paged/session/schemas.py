"""Rewrites a JSON schema into what llguidance compiles exactly, and checks afterwards what it cannot."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

COMBINING = ("anyOf", "oneOf", "$ref", "minProperties")  # beside these, or with `allOf`, `properties` are only some
NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
INNER_SCHEMAS = ("items", "prefixItems", "anyOf", "additionalProperties", "oneOf", "allOf")
FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"}
UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
# With free whitespace, a small model may write nothing else.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
CHECKS, CHECKS_PER_CHARACTER = 1000, 20  # keywords that the check of one text may visit
MAX_EXACT = 2**53  # llguidance holds numbers as floats


def as_json(schema: Any) -> str:
    schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
    if not isinstance(schema, str | Mapping):
        raise ValueError(
            f"json_schema is a {type(schema).__name__}, but it must be a dict, its JSON or a pydantic model"
        )
    try:
        return schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not JSON: {error}") from None


def for_llguidance(schema: Any) -> Any:
    result = compilable({} if schema is True else schema, may_close(schema))
    return result | {"x-guidance": LAYOUT | result.get("x-guidance", {})} if isinstance(result, dict) else result


def compilable(schema: Any, closes: bool) -> Any:
    """With `closes`, an object that lists its properties gets no others unless it asks. A model would make some up."""
    if not isinstance(schema, dict):
        return schema
    closes &= "properties" not in schema or schema.keys().isdisjoint(COMBINING)
    result = {key: value for key, value in schema.items() if key != "uniqueItems"}
    if closes and schema.get("properties") and set(schema.get("required", ())) <= set(schema["properties"]):
        result.setdefault("additionalProperties", False)
    if isinstance(kind := schema.get("format"), str) and kind not in FORMATS:  # by the standard, only a note
        del result["format"]
        if kind in (f"uuid{version}" for version in range(1, 9)):
            result.setdefault("pattern", UUID.format(kind[-1]))
    _keep_numbers_exact(result)
    for key, value in schema.items():
        if key in NAMED_SCHEMAS and isinstance(value, dict):
            result[key] = {name: compilable(each, closes) for name, each in value.items()}
        elif key in INNER_SCHEMAS:
            own = closes and key != "oneOf"
            result[key] = (
                [compilable(each, own) for each in value] if isinstance(value, list) else compilable(value, own)
            )
    return result


def _keep_numbers_exact(schema: dict[str, Any]) -> None:
    """A bound beyond the exact numbers is drawn in to them."""
    for keys, sign in ((("maximum", "exclusiveMaximum"), 1), (("minimum", "exclusiveMinimum"), -1)):
        for key in keys:
            if type(schema.get(key)) is int and sign * schema[key] > MAX_EXACT:
                schema[key] = sign * MAX_EXACT
    pending = [value for key, value in schema.items() if key in ("enum", "const", "multipleOf") or "imum" in key]
    while pending:
        value = pending.pop()
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if type(value) is int and abs(value) > MAX_EXACT:
            raise ValueError(f"{value} is above 2**53, where numbers are rounded. Ask for it as a string")


def may_close(schema: Any) -> bool:
    """Not if any part of it adds properties to another schema."""
    if not isinstance(schema, dict):
        return not isinstance(schema, list) or all(map(may_close, schema))
    adds = "allOf" in schema or ("$ref" in schema and not schema.keys().isdisjoint(("required", "properties")))
    return not adds and all(map(may_close, schema.values()))


def checker(schema: Any) -> Callable[[str], bool]:
    """A grammar cannot compare the items of an array, and lets a number reach some exclusive bounds.

    Patterns and multiples are left to the grammar, since Python has other patterns and inexact fractions.
    """
    import jsonschema
    import referencing.exceptions

    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    # With fewer keywords, several of a `oneOf` may fit. llguidance compiles only those that exclude each other.
    left_out = ("pattern", "patternProperties", "additionalProperties", "multipleOf")
    keywords = kind.VALIDATORS | dict.fromkeys(left_out, lambda *_: ()) | {"oneOf": kind.VALIDATORS["anyOf"]}
    budget = threading.local()

    def counted(keyword: Callable[..., Any], *args: Any) -> Any:
        next(budget.checks)
        return keyword(*args)

    kind = jsonschema.validators.extend(kind, {name: partial(counted, each) for name, each in keywords.items()})
    validator = kind(schema, registry=referencing.Registry())  # which fetches nothing

    def is_valid(text: str) -> bool:
        """References within choices can take exponential time. A text that cannot be checked is not known as valid."""
        budget.checks = _checks(CHECKS + CHECKS_PER_CHARACTER * len(text))
        try:
            return bool(validator.is_valid(json.loads(text)))
        except TimeoutError:
            return False
        except (AttributeError, TypeError, ValueError, RecursionError, referencing.exceptions.Unresolvable):
            return True  # such as a schema that mixes two drafts, which the grammar has understood

    return is_valid


def _checks(count: int) -> Iterator[int]:
    yield from range(count)
    raise TimeoutError
