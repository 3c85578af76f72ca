"""The forms in which a chat can be given to a template that drops or refuses some of it as it is.

Here each message's content is a list of parts, and each call's arguments are a dict.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from hf_paged.session.calls import PLAIN_CALL
from hf_paged.session.prompts import Chat

Message = dict[str, Any]


class Form(NamedTuple):
    """The defaults change nothing."""

    has_parts: bool = False  # content stays a list, even if it is only text
    tools_as_text: bool = False
    system: Literal["own", "first", "user"] = "own"  # "first": those at the start become one, and later ones the user's
    calls: Literal["own", "short ids", "strings", "text"] = "own"
    results_as_text: bool = False
    one_call_a_turn: bool = False  # and no text beside it
    merges_turns: bool = False  # neighbours with the same role


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def in_form(chat: Chat, form: Form, tools_text: str | None) -> Chat:
    """`tools_text` describes the tools, for a form that needs that."""
    if tools_text and form.tools_as_text:
        has_system = chat[0]["role"] == "system"
        first = chat[0] if has_system else {"role": "system", "content": []}
        chat = [_joined(first, [text_part(tools_text)]), *chat[has_system:]]
    if form.system != "own":
        count = next((place for place, message in enumerate(chat) if message["role"] != "system"), len(chat))
        count = count if form.system == "first" else 0
        chat = _merged(chat[:count]) + [m | {"role": "user"} if m["role"] == "system" else m for m in chat[count:]]
    if form.one_call_a_turn:
        chat = list(_one_call_a_turn(chat))
    chat = [_with_calls(_with_result(message, form), form) for message in chat]
    return [_with_content(message, form.has_parts) for message in (_merged(chat) if form.merges_turns else chat)]


def _one_call_a_turn(chat: Chat) -> Iterator[Message]:
    """Each call is followed by its result."""
    pending = chat[::-1]
    while pending:
        if not (message := pending.pop()).get("tool_calls"):
            yield message
            continue
        results: dict[str | None, list[Message]] = {}
        while pending and pending[-1]["role"] == "tool":
            results.setdefault(pending[-1].get("tool_call_id"), []).append(pending.pop())
        if message["content"]:
            yield {key: value for key, value in message.items() if key != "tool_calls"}
        for call in message["tool_calls"]:
            yield {"role": "assistant", "content": [], "tool_calls": [call]}
            yield from results.pop(call["id"], ())
        yield from (result for others in results.values() for result in others)


def _with_result(message: Message, form: Form) -> Message:
    if message["role"] == "tool" and form.results_as_text:
        heading = {"role": "user", "content": [text_part(f"The result of {message.get('name') or 'the call'}:")]}
        return _joined(heading, message["content"], "\n")
    if "tool_call_id" in message and form.calls == "short ids":
        return message | {"tool_call_id": _short(message["tool_call_id"])}
    return message


def _with_calls(message: Message, form: Form) -> Message:
    calls = message.get("tool_calls")
    if not calls or form.calls == "own":
        return message
    if form.calls == "short ids":
        return message | {"tool_calls": [call | {"id": _short(call["id"])} for call in calls]}
    texts = [(c["function"]["name"], json.dumps(c["function"]["arguments"], ensure_ascii=False)) for c in calls]
    if form.calls == "strings":
        functions = [{"function": {"name": name, "arguments": arguments}} for name, arguments in texts]
        return message | {"tool_calls": [call | own for call, own in zip(calls, functions, strict=True)]}
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return _joined(rest, [text_part("\n".join(PLAIN_CALL.written(*each) for each in texts))], "\n")


def _short(call_id: str) -> str:
    """Mistral's templates want nine letters or digits."""
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


def _merged(chat: Chat) -> Chat:
    merged: Chat = []
    for message in chat:
        is_alike = merged and merged[-1]["role"] == message["role"] != "tool"
        if is_alike and not (merged[-1].get("tool_calls") or message.get("tool_calls") or message.get("name")):
            merged[-1] = _joined(merged[-1], message["content"])
        else:
            merged.append(message)
    return merged


def _joined(message: Message, parts: list[Any], gap: str = "\n\n") -> Message:
    own = message["content"]
    if own and parts and own[-1]["type"] == parts[0]["type"] == "text":
        own, parts = own[:-1], [text_part(own[-1]["text"] + gap + parts[0]["text"]), *parts[1:]]
    return message | {"content": own + parts}


def _with_content(message: Message, has_parts: bool) -> Message:
    parts = message["content"]
    if any(part["type"] != "text" for part in parts):
        return message
    text = "\n".join(part["text"] for part in parts)
    return message | {"content": [text_part(text)] if has_parts else text}
