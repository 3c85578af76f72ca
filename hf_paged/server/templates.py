"""Tries a chat template, and finds the form in which all of a chat reaches the prompt.

A trial renders the chat with a marker in place of each text, and looks for the markers.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from hf_paged.server.forms import Form, in_form, text_part
from hf_paged.server.protocol import ApiError
from hf_paged.session.prompts import Chat

MARKER = re.compile(r"zq\d+qz")
FUNCTION, KEY, VALUE = "zqfunctionqz", "zqkeyqz", "zqvalueqz"
PARAMETERS = {"type": "object", "properties": {KEY: {"type": "string", "description": "A key."}}, "required": [KEY]}
TRIAL_TOOLS = [{"type": "function", "function": {"name": FUNCTION, "description": VALUE, "parameters": PARAMETERS}}]
ASKING = {"add_generation_prompt": True}


def turn(role: str, text: str = "a", **others: Any) -> dict[str, Any]:
    return {"role": role, "content": [text_part(text)] if text else [], **others}


def calling(count: int = 1) -> dict[str, Any]:
    function = {"name": FUNCTION, "arguments": {KEY: VALUE}}
    calls = [{"id": f"call_of_a_trial_{n}", "type": "function", "function": function} for n in range(count)]
    return turn("assistant", "", tool_calls=calls)


class Template:
    def __init__(self, owner: Any, needs_parts: bool = False) -> None:
        """`owner` is a tokenizer or a processor."""
        self.owner, sources = owner, owner.chat_template or {}
        self.source = " ".join(sources.values()) if isinstance(sources, dict) else str(sources)
        self._layouts = [True] if needs_parts else [True, False] if hasattr(owner, "tokenizer") else [False, True]
        self._image_token = None
        question = [turn("user")]
        plain = self._first_fit(question, [Form(parts) for parts in self._layouts]) or Form(self._layouts[0])
        text = self.try_rendering(in_form(question, plain, None), ASKING | {"tools": TRIAL_TOOLS}) or ""
        self._plain = plain._replace(tools_as_text=FUNCTION not in text)
        self.shows_names = VALUE in (self.try_rendering(in_form([turn("user", name=VALUE)], plain, None)) or "")
        if needs_parts and (token := str(getattr(owner, "image_token", ""))):
            picture = [{"role": "user", "content": [{"type": "image"}, text_part("a")]}]
            self._image_token = token if token in (self.try_rendering(picture) or "") else None
        result = turn("tool", tool_call_id=calling()["tool_calls"][0]["id"], name=FUNCTION)
        trial = [turn("system"), turn("user"), calling(), result, turn("assistant"), turn("user")]
        self.for_tools = self._first_fit(trial, self._all_forms(), TRIAL_TOOLS) or self._plain

    def fit(
        self, chat: Chat, arguments: dict[str, Any], tools_text: str | None, tools_as_text: bool
    ) -> tuple[Form, Chat, dict[str, Any]]:
        """Return the first form in which nothing is lost, with the chat and the template's arguments in it."""
        for form in (each._replace(tools_as_text=True) if tools_as_text else each for each in self._ladder()):
            if not (fault := self._fault(chat, form, arguments, tools_text)):
                return form, in_form(chat, form, tools_text), _arguments(form, arguments)
        raise ApiError(f"this model's chat template {fault}. Change that, or use /v1/completions", "messages")

    def render(self, chat: Chat, arguments: dict[str, Any]) -> str:
        return str(self.owner.apply_chat_template(chat, **arguments, tokenize=False))

    def try_rendering(self, chat: Chat, arguments: dict[str, Any] = ASKING) -> str | None:
        try:
            return self.render(chat, arguments)
        except Exception:  # a template can raise anything
            return None

    def _all_forms(self) -> list[Form]:
        """From the nearest to the template's own."""
        calls, systems, either = ("own", "short ids", "strings", "text"), ("own", "user"), (False, True)
        choices: Any = itertools.product(calls, either, systems, either, self._layouts)
        return [
            Form(parts, self._plain.tools_as_text, system, own, results, merges_turns=merges)
            for own, results, system, merges, parts in choices
        ]

    def _ladder(self) -> list[Form]:
        usual = self.for_tools
        tidy = usual._replace(system="first" if usual.system == "own" else "user", merges_turns=True)
        text = tidy._replace(calls="text", results_as_text=True)
        forms = [self._plain, usual, usual._replace(one_call_a_turn=True), tidy, tidy._replace(one_call_a_turn=True)]
        forms += [text, usual._replace(tools_as_text=True), text._replace(system="user", tools_as_text=True)]
        return list(dict.fromkeys(forms))

    def _first_fit(self, chat: Chat, forms: list[Form], tools: Any = None) -> Form | None:
        arguments, text = (ASKING | {"tools": tools}, "a") if tools else (ASKING, None)
        return next((form for form in forms if not self._fault(chat, form, arguments, text)), None)

    def _fault(self, chat: Chat, form: Form, arguments: dict[str, Any], tools_text: str | None) -> str | None:
        names: dict[str, str] = {}  # of the part that each marker stands for

        def mark(name: str) -> str:
            names[marker := f"zq{len(names)}qz"] = name
            return marker

        marked = [_marked(message, f"messages.{number}", mark) for number, message in enumerate(chat)]
        marked_tools = mark("tools") if tools_text and form.tools_as_text else None
        own = _arguments(form, arguments)
        try:
            text = self.render(in_form(marked, form, marked_tools), own)
        except Exception as error:
            return f"refuses these messages ({error!s:.200})"
        found = set(MARKER.findall(text))
        lost = [name for marker, name in names.items() if marker not in found]
        for function in (tool["function"] for tool in own.get("tools", ())):
            if not all(name in text for name in {function["name"], *_parameter_names(function.get("parameters"))}):
                lost.append(f"the tool {function['name']!r}")
        if self._image_token and text.count(self._image_token) < sum(1 for _ in _images(chat)):
            lost.append("an image")
        if "'text': 'zq" in text:
            return "takes no content in parts"
        return f"would drop {lost[0]}" if lost else None


def _arguments(form: Form, arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name != "tools" or not form.tools_as_text}


def _parameter_names(schema: Any) -> Iterator[str]:
    """At any depth. Those that a template may escape are left out."""
    if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
        yield from (name for name in schema["properties"] if name.isascii() and name.isidentifier())
    for item in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _parameter_names(item)


def _marked(message: dict[str, Any], name: str, mark: Any) -> dict[str, Any]:
    """Reasoning gets no marker: templates leave out that of earlier turns on purpose."""
    parts = [
        text_part(mark(f"{name}.content")) if part["type"] == "text" else {"type": "image"}
        for part in message["content"]
    ]
    calls = [
        call | {"function": {"name": mark(f"{name}.tool_calls"), "arguments": _marked_arguments(call, name, mark)}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"content": parts} | ({"tool_calls": calls} if calls else {})


def _marked_arguments(call: dict[str, Any], name: str, mark: Any) -> Any:
    given = call["function"]["arguments"]
    if not isinstance(given, dict):
        return mark(f"{name}.tool_calls")
    return {mark(f"{name}.tool_calls"): mark(f"{name}.tool_calls") for _ in list(given)[:2]}


def _images(chat: Chat) -> Iterator[Any]:
    return (part for message in chat for part in message["content"] if part["type"] == "image")
