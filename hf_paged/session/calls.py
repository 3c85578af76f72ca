"""Tool calls under a grammar: how a model writes them, the grammar for that, and how to read them back."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from hf_paged.session import schemas


class CallSyntax(NamedTuple):
    """Calls are `start` NAME `between` ARGUMENTS, perhaps `separator` and a name again, and then `end`."""

    start: str
    between: str
    end: str
    separator: str | None = None
    tag: str | None = None  # the first part of `start`, if no other text has it

    def written(self, name: str, arguments: str) -> str:
        return f"{self.start}{name}{self.between}{arguments}{self.end}"


PLAIN_CALL = CallSyntax('{"name": "', '", "arguments": ', "}")


@dataclass(frozen=True)
class Calls:
    """In place of a `json_schema`: a call of one of these functions, in any of these syntaxes."""

    syntaxes: tuple[CallSyntax, ...]
    functions: dict[str, Any]  # the schema of each one's arguments
    answer: Any = None  # the schema of a text that may stand in place of a call
    is_optional: bool = False  # the text is free until a call opens
    is_parallel: bool = False

    @property
    def openings(self) -> list[str]:
        """The texts after which a call must follow."""
        starts = ([own.tag] if own.tag else [f"{own.start}{name}" for name in self.functions] for own in self.syntaxes)
        return [text for each in starts for text in each]

    def grammars(self, special: Mapping[str, int]) -> Iterator[str]:
        """Yield one in llguidance's Lark for each syntax. In a single one, their lexemes would hide each other."""
        tokens = re.compile(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True))) or '(?!)'})")

        def literal(text: str) -> str:
            parts = filter(None, tokens.split(text))
            return " ".join(f"<[{special[p]}]>" if p in special else json.dumps(p, ensure_ascii=False) for p in parts)

        rules = [
            f"arguments_{number}: %json {json.dumps(schemas.for_llguidance(schema))}"
            for number, schema in enumerate(self.functions.values())
        ]
        for start, between, end, separator, _ in self.syntaxes:
            more = f"({literal(separator)} call)*" if separator and self.is_parallel else ""
            calls = " | ".join(f"{literal(name + between)} arguments_{n}" for n, name in enumerate(self.functions))
            # A line break after a call must not commit the model to another one.
            rest = separator.removeprefix(end) if separator and more else ""
            ends = " | ".join(map(literal, dict.fromkeys([end, end + rest.removesuffix(rest.lstrip())])))
            yield "\n".join([f"start: {literal(start)} call {more} ({ends})", f"call: {calls}", *rules])

    def is_call(self, text: str) -> bool | None:
        """Whether a text of the grammar is a call, or None if that is still open."""
        heads = [f"{own.start}{name}{own.between}" for own in self.syntaxes for name in self.functions]
        return any(map(text.startswith, heads)) or (None if any(head.startswith(text) for head in heads) else False)

    def read(self, text: str) -> list[tuple[str, str]]:
        """Return the name and the arguments of each call. Those of the last may be cut short."""
        calls: list[tuple[str, str]] = []
        for start, between, _, separator, _ in self.syntaxes:
            lead: str | None = start
            while name := next((n for n in self.functions if lead and text.startswith(f"{lead}{n}{between}")), None):
                text = text[len(f"{lead}{name}{between}") :]
                try:
                    size = json.JSONDecoder().raw_decode(text)[1]
                except (ValueError, RecursionError):
                    size = len(text)
                calls.append((name, text[:size]))
                text, lead = text[size:], separator
            if calls:
                break
        return calls

    def is_valid(self, text: str) -> bool:
        if calls := self.read(text):
            return all(schemas.checker(self.functions[name])(arguments) for name, arguments in calls)
        return schemas.checker(self.answer)(text)
