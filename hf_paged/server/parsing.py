"""Splits the free text of an answer into content, reasoning and calls, with Transformers' response parser."""

import functools
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import regex

from hf_paged.session import Session
from hf_paged.session.matchers import REASONING_END, REASONING_START, opens_reasoning
from hf_paged.session.text import decode

NAMES = {"content": "content"} | dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "reasoning_content")
FAILURES = (ValueError, TypeError, KeyError, SyntaxError, RecursionError)
PLAIN = {"start_anchor": "\ufdd1", "fields": {"content": {"content": "text", "content_args": {"strip": False}}}}
REASONING = {"open": REASONING_START, "close_pattern": rf"{REASONING_END}\s*", "content": "text"}
THINKING = PLAIN | {"fields": {"reasoning_content": REASONING, "content": {"content": "text"}}}

Part = tuple[str, Any]  # "content" or "reasoning_content" with some text, or "call" with a name and arguments


class Parsers:
    """For one model."""

    def __init__(self, session: Session, prompt: str, thinks: bool) -> None:
        """`prompt` is any chat's. A response template that finds no start of the answer in it would parse it too."""
        self.session, self.thinks, given = session, thinks, session.response_template
        self.template = given if given and _pattern(given, "start_anchor").search(prompt) else None
        self.call_field = self.template["fields"].get("tool_calls") if self.template else None
        added = session.tokenizer.added_tokens_decoder
        self.special = {number: token.content for number, token in added.items() if token.special}
        self._prompt = prompt

    def finds_call(self, text: str) -> bool:
        ends = [decode(self.session.tokenizer, [token], keeps_special=True) for token in self.session.eos_tokens]
        for end in ("", *ends):
            with suppress(*FAILURES):
                if self.session.tokenizer.parse_response(text + end, self.template, prefix=self._prompt).get(
                    "tool_calls"
                ):
                    return True
        return False

    def for_prompt(self, prompt: list[int], is_free: bool, begun: str | None) -> tuple[dict[str, Any], list[int]]:
        """Return a response template, and the end of the prompt that it must see.

        Unless the answer `is_free`, a grammar holds all but its reasoning, and so it lacks the model's own frame.
        `begun` is the start of the answer, if the prompt ends with one.
        """
        tokenizer = self.session.tokenizer
        if self.template and is_free:
            anchor, size = _pattern(self.template, "start_anchor"), 64
            while size < len(prompt) and not anchor.search(decode(tokenizer, prompt[-size:], keeps_special=True)):
                size *= 4
            if anchor.search(decode(tokenizer, prompt[-size:], keeps_special=True)):
                return self.template, prompt[-size:]
        if begun and self.thinks and is_free:
            return THINKING, tokenizer.encode(begun, add_special_tokens=False)
        if opens_reasoning(decode(tokenizer, prompt[-16:], keeps_special=True)):
            return THINKING, tokenizer.encode(REASONING_START, add_special_tokens=False)
        return THINKING if self.thinks and is_free else PLAIN, []


class PartParser:
    """For one sample. From a part that is malformed or cut short, all is given as content."""

    def __init__(
        self, parsers: Parsers, template: dict[str, Any], prefix: list[int], tools: list[Any], is_continued: bool
    ) -> None:
        """With no `tools`, a call counts as malformed."""
        self._special, self._fields, self._may_call = parsers.special, template["fields"], bool(tools)
        self._delimiters = json.dumps(self._fields, ensure_ascii=False).replace("\\", "")
        new = functools.partial(parsers.session.response_parser, template, prefix, tools)
        self._parser: Any
        self._parser, self._takes_ids = new()
        self._unread = ""  # the text since the last part that has been given
        self._end = ""  # the token that has ended the answer, which is never shown
        self._started: set[str] = set()  # the fields that have had text
        self._spaces, self._body = "", ""  # of the open region
        self._prefilled = _prefilled(new()[0], decode(parsers.session.tokenizer, prefix, True)) if is_continued else {}
        self._initial = self._parser.initial_events

    def feed(self, token: int, text: str, is_end: bool) -> list[Part]:
        """A special token is left out, unless it may be a delimiter."""
        if (spelled := self._special.get(token)) and spelled not in self._delimiters:
            return [("content", rest)] if (rest := text.removesuffix(spelled)) and self._parser is None else []
        self._end = spelled if spelled and is_end else ""
        text += self._end if not text.endswith(self._end) else ""
        self._unread += text
        return self._parts(lambda: self._parser.feed([token] if self._takes_ids else text))

    def finish(self, is_cut: bool) -> list[Part]:
        calls = self._fields.get("tool_calls", {})
        self._may_call &= not is_cut or bool(_pattern(calls, "close").search(self._unread))
        return self._parts(lambda: self._parser.finalize()[1])

    def _parts(self, step: Any) -> list[Part]:
        parts: list[Part] = []
        if self._parser is not None:
            try:
                events, self._initial = [*self._initial, *step()], []
                for event in events:
                    parts += self._take(event)
                return parts
            except FAILURES:
                self._parser, self._unread = None, self._spaces + self._unread
                self._unread = self._unread if "content" in self._started else self._unread.lstrip()
        text, self._unread = self._unread.removesuffix(self._end), ""
        return [*parts, ("content", text)]

    def _take(self, event: dict[str, Any]) -> Iterator[Part]:
        kind, field = event["type"], event["field"]
        if kind == "region_chunk" and field in NAMES:
            self._unread = self._unread.partition(event["text"])[2] if event["text"] in self._unread else self._unread
            if not event["dirty"]:
                yield from self._stream(field, event["text"].removesuffix(self._end))
        elif kind == "region_close":
            if field == "tool_calls":
                calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                if not self._may_call:
                    raise ValueError("no tool may be called")
                yield from [("call", (str(c["function"]["name"]), c["function"]["arguments"])) for c in calls]
            elif field in NAMES:
                value = event["value"] if isinstance(event["value"], str) else json.dumps(event["value"])
                yield from self._shown(field, value.removesuffix(self._end).removeprefix(self._body), not self._body)
            closing = _pattern(self._fields[field], "close").search(self._unread)
            self._unread = self._unread[closing.end() :] if closing else self._unread
            self._spaces = self._spaces if field == "content" and not closing else ""
            self._body = ""
        elif kind == "region_open" and field != "tool_calls":
            self._spaces = ""

    def _stream(self, field: str, text: str) -> Iterator[Part]:
        """Spaces are held back, as the parser may strip them at the region's end."""
        is_first, text = not self._body, self._spaces + text
        strips = self._fields[field].get("content_args", {}).get("strip", True)
        text = text.lstrip() if strips and is_first else text
        shown = text.rstrip() if strips else text
        self._body, self._spaces = self._body + shown, text[len(shown) :]
        yield from self._shown(field, shown, is_first)

    def _shown(self, field: str, text: str, is_first: bool) -> Iterator[Part]:
        """Of two regions of a field, the parser may keep only the last. Here they are joined."""
        if text and is_first and field in self._started:
            text = self._fields[field].get("join", "\n") + text
        self._started |= {field} if text else set()
        count = self._prefilled.get(field, 0)
        self._prefilled[field] = max(0, count - len(text))
        if text[count:]:
            yield NAMES[field], text[count:]


def _prefilled(parser: Any, prompt: str) -> dict[str, int]:
    """How many characters of each field are the prompt's own."""
    try:
        texts = {field: text for field, text in parser.finalize()[0].items() if isinstance(text, str)}
    except FAILURES:
        return {}
    spaces = len(prompt) - len(prompt.rstrip())
    return {field: len(text) + spaces * prompt.rstrip().endswith(text) for field, text in texts.items()}


def _pattern(spec: dict[str, Any], name: str) -> Any:
    """A response template gives a delimiter as one text, several, or a pattern."""
    texts = [spec[name]] if isinstance(spec.get(name), str) else spec.get(name) or []
    return regex.compile(spec.get(f"{name}_pattern") or "|".join(map(regex.escape, texts)) or "(?!)", regex.DOTALL)
