"""Reads the text of an assistant's message, as it comes, into its content, its reasoning and its tool calls."""

import json
import re
import uuid
from typing import Any

from hf_paged.session.grammars import REASONING_END

REASONING = ("reasoning_content", "thinking", "reasoning")  # as response templates name it
FORCED_CALL = re.compile(r'\{"name": "([^"]*)", "arguments": (.*)', re.DOTALL)


class Reader:
    """For a message that is all content."""

    num_calls = 0

    def feed(self, text: str, reason: str | None) -> dict[str, Any]:
        """Return what this text adds to the message. It has a finish reason if it is the last."""
        return {"content": text} if text else {}

    def _call(self, name: str, arguments: Any) -> dict[str, Any]:
        self.num_calls += 1
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        call = {"index": self.num_calls - 1, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
        return call | {"function": {"name": name, "arguments": text}}


class ForcedCallReader(Reader):
    """For text that follows `chats.schema_of_call`."""

    _text = ""

    def feed(self, text: str, reason: str | None) -> dict[str, Any]:
        self._text += text
        if not reason or not (match := FORCED_CALL.match(self._text)):
            return {}
        return {"tool_calls": [self._call(match[1], match[2].removesuffix("}") if reason == "stop" else match[2])]}


class ReasoningReader(Reader):
    """For a text that starts within `<think>`, and goes on under a grammar."""

    def __init__(self, answer: Reader) -> None:
        self._answer, self._held, self._is_reasoning = answer, "", True

    def feed(self, text: str, reason: str | None) -> dict[str, Any]:
        reasoning = ""
        if self._is_reasoning:
            reasoning, end, text = (self._held + text).partition(REASONING_END)
            count = len(reasoning) if end or reason else max(0, len(reasoning) - len(REASONING_END))
            reasoning, self._held, self._is_reasoning = reasoning[:count], reasoning[count:], not end
        delta = {} if self._is_reasoning else self._answer.feed(text, reason)
        self.num_calls = self._answer.num_calls
        return ({"reasoning_content": reasoning} if reasoning else {}) | delta


class ParsingReader(Reader):
    """Goes through the tokenizer's response parser. From a part that is malformed, all is given as content."""

    def __init__(self, parser: Any, special: re.Pattern[str], max_calls: float) -> None:
        self._parser, self._special, self._max_calls = parser, special, max_calls
        self._unread = ""  # since the last event that has been passed on
        self._spaces = ""  # content that may be only the layout between other parts
        self._has_content, self._has_others = False, False

    def feed(self, text: str, reason: str | None) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        words = re.findall(rf"{self._special.pattern}|\w+|\W", text)  # as a failure loses the events of its own feed
        for word in [*words, None] if reason else words:
            self._unread += word or ""
            if self._parser is not None:
                try:
                    self._take(self._parser.feed(word) if word else self._parser.finalize()[1], delta)
                except (ValueError, TypeError, KeyError, SyntaxError):
                    self._parser = None
        if self._parser is None:
            self._add_content(self._unread, delta)
            self._unread = ""
        if reason and self._spaces and not self._has_others:
            delta["content"] = delta.get("content", "") + self._spaces
        return delta

    def _take(self, events: list[dict[str, Any]], delta: dict[str, Any]) -> None:
        for event in events:
            kind, field, text = event["type"], event["field"], event.get("text", "")
            self._has_others |= field != "content"
            if kind == "region_chunk" and field in ("content", *REASONING):
                self._unread = self._unread.partition(text)[2]
                if field == "content":
                    self._add_content(text, delta)
                else:
                    delta["reasoning_content"] = delta.get("reasoning_content", "") + self._special.sub("", text)
            elif kind == "region_close" and field == "tool_calls":
                calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                if not self._max_calls:
                    raise ValueError("no tool may be called")
                for name, arguments in [(f["name"], f["arguments"]) for f in (call["function"] for call in calls)]:
                    if self.num_calls < self._max_calls:
                        delta.setdefault("tool_calls", []).append(self._call(str(name), arguments))
                self._unread = ""

    def _add_content(self, text: str, delta: dict[str, Any]) -> None:
        text = self._spaces + self._special.sub("", text)
        text = text.lstrip() if self._has_others and not self._has_content else text
        shown = text.rstrip()
        self._spaces = text[len(shown) :]
        if shown:
            self._has_content = True
            delta["content"] = delta.get("content", "") + shown
