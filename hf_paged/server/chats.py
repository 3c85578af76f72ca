"""Turns a request's messages and tools into a prompt that has all of them."""

import inspect
import json
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from hf_paged.server import costs
from hf_paged.server.call_syntax import learn_syntax
from hf_paged.server.control_tokens import BREAK, VISIBLE_BREAK, ControlTokens
from hf_paged.server.forms import in_form, text_part
from hf_paged.server.images import ImageCosts, open_images
from hf_paged.server.parsing import Parsers
from hf_paged.server.protocol import ApiError, ChatBody, Function, Message, Tool, read_json
from hf_paged.server.templates import ASKING, Template, turn
from hf_paged.session import Session, TokenIds, loading
from hf_paged.session.calls import PLAIN_CALL, Calls
from hf_paged.session.matchers import REASONING_END, opens_reasoning
from hf_paged.session.prompts import Chat

THINKING_SWITCHES = ("enable_thinking", "thinking")


class ChatPrompt(NamedTuple):
    prompt: TokenIds | Chat  # a chat if it has images
    arguments: dict[str, Any]  # for the template of such a chat
    calls: Calls | None  # if a grammar must hold them


class Chats:
    def __init__(self, session: Session) -> None:
        self._session, self._tokenizer, owner = session, session.tokenizer, session.chat_formatter
        self._template = template = Template(owner)
        self._control = ControlTokens(self._tokenizer, template.source)
        self._options = set(re.findall(r"\w+", template.source))  # its variables are among its words
        self._options -= {"messages", "conversations", *self._tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
        for method in (each for own in (owner, self._tokenizer) for each in (own.apply_chat_template, own.__call__)):
            self._options -= {*inspect.signature(method).parameters}
        self._question = in_form([turn("user")], template.for_tools, None)
        prompt = template.try_rendering(self._question) or ""
        self._adds_special = False  # as some processors do
        if owner is not self._tokenizer and prompt:
            tokens = owner.apply_chat_template(self._question, **ASKING, tokenize=True, return_dict=True)["input_ids"]
            self._adds_special = list(tokens[0]) != self._control.encode(prompt, adds_special=False)
        self.parsers = Parsers(session, prompt, REASONING_END in template.source)
        ends = [self._tokenizer.decode([token]) for token in session.eos_tokens]
        own = self._own_syntax = learn_syntax(
            template, self._control, ends, self.parsers.call_field, self.parsers.finds_call
        )
        self._syntaxes = (PLAIN_CALL,) if own is None or own[:3] == PLAIN_CALL[:3] else (own, PLAIN_CALL)

    @cached_property
    def _for_images(self) -> tuple[Template, ImageCosts]:
        """The processor is loaded only when it is needed."""
        if not loading.sees_images(self._session.base):
            raise ApiError("there is an image, but this model takes text alone: leave it out", "messages")
        return Template(self._session.processor, needs_parts=True), ImageCosts(self._session.processor)

    def read(self, body: ChatBody, answer_schema: Any, max_tokens: int) -> ChatPrompt:
        if not self._template.source:
            remedy = "use /v1/completions, or start the server with --chat-template"
            raise ApiError(f"this model has no chat template: {remedy}", "messages")
        images = open_images([part.image_url.url for m in body.messages for part in m.content if part.image_url])
        template, mark = (self._for_images[0], VISIBLE_BREAK) if images else (self._template, BREAK)
        chat, arguments = _chat_of(body.messages, images, template.shows_names), self._arguments(body, template)
        functions, is_forced = offered_functions(body)
        if functions:
            arguments["tools"] = [tool.model_dump(exclude={"function": {"strict"}}) for tool in body.tools]
        costs.check_size([chat, arguments])
        if BREAK in json.dumps([chat, arguments], ensure_ascii=False, default=id):
            raise ApiError("a chat cannot hold the noncharacter U+FDD0: remove it, or use /v1/completions", "messages")
        if body.continue_final_message and (is_forced or answer_schema is not None):
            message = "a schema or a forced call holds an answer from its start: leave it or continue_final_message out"
            raise ApiError(message, "continue_final_message")
        chat = [self._as_text(m, mark, body.continue_final_message and m is chat[-1]) for m in chat]
        arguments = self._control.as_text(arguments, mark)
        tools_text = self._describe(arguments["tools"], is_forced) if functions else None
        is_optional, calls = not is_forced and answer_schema is None, None
        may_be_free = is_optional and self.parsers.call_field and not any(each.strict for each in functions)
        # A model whose own calls could not be recognised is told how to write ours.
        explains = bool(functions) and is_optional and not may_be_free and self._own_syntax is None
        form, chat, arguments = template.fit(chat, arguments, tools_text, explains)
        if functions and not (may_be_free and not form.tools_as_text and form.calls != "text"):
            schemas = {
                each.name: _of_object(each.parameters if each.strict or is_forced else None) for each in functions
            }
            answer, is_parallel = None if is_forced else answer_schema, is_optional and body.parallel_tool_calls
            calls = Calls(self._syntaxes, schemas, answer, is_optional, is_parallel)
        try:
            text = template.render(chat, arguments)
            text.encode()
        except Exception as error:
            raise ApiError(f"the chat template cannot render the messages: {error!s:.200}", "messages") from None
        costs.check_size(text)
        costs.check_length(self._tokenizer, text, max_tokens)
        if images:
            self._for_images[1].check(images)
            return ChatPrompt(chat, arguments, calls)
        if body.reasoning_effort == "none" and opens_reasoning(text):
            text += f"{REASONING_END}\n\n"
        return ChatPrompt(TokenIds(self._control.encode(text, self._adds_special)), {}, calls)

    def _as_text(self, message: dict[str, Any], mark: str, is_continued: bool) -> dict[str, Any]:
        """Only the system, and the start of the answer, may write control tokens. An answer may hold its reasoning."""
        content, role = message["content"], message["role"]
        if role != "system" and not (is_continued and role == "assistant"):
            content = self._control.as_text(content, mark, only_special=role == "assistant")
        return {**self._control.as_text(message | {"content": None}, mark), "content": content}

    def _arguments(self, body: ChatBody, template: Template) -> dict[str, Any]:
        if name := next((name for name in body.chat_template_kwargs if name not in self._options), None):
            message = f"{name!r:.80} is not an option of this model's chat template: leave it out"
            raise ApiError(message, "chat_template_kwargs")
        is_continued = body.continue_final_message
        if is_continued and (body.add_generation_prompt or body.messages[-1].tool_calls):
            message = "continue_final_message needs a last message of text, and no add_generation_prompt"
            raise ApiError(message, "continue_final_message")
        is_asked = not is_continued and body.add_generation_prompt is not False
        arguments = {"add_generation_prompt": is_asked, "continue_final_message": is_continued}
        if (effort := body.reasoning_effort) is not None:  # a hint, of which the template takes what it knows
            hints: dict[str, Any] = dict.fromkeys(THINKING_SWITCHES, effort != "none") | {"reasoning_effort": effort}
            for name in hints.keys() & self._options:
                if template.try_rendering(self._question, ASKING | {name: hints[name]}) is not None:
                    arguments[name] = hints[name]
        return arguments | body.chat_template_kwargs

    def _describe(self, tools: list[Any], is_forced: bool) -> str:
        listed = json.dumps(tools, ensure_ascii=False)
        if is_forced:
            return f"Call one of these functions: {listed}"
        return (
            f"You may call these functions: {listed}\nTo call one, write {self._syntaxes[0].written('NAME', '{...}')}"
        )


def offered_functions(body: ChatBody) -> tuple[list[Function], bool]:
    """Return those that the answer may call, and whether it must."""
    choice, functions = body.tool_choice, [tool.function for tool in body.tools]
    if len({function.name for function in functions}) < len(functions):
        raise ApiError("two tools have the same name: rename one", "tools")
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    is_forced = choice not in ("none", "auto")
    if is_forced and not functions:
        raise ApiError("tool_choice asks for a function that is not in tools: add it", "tool_choice")
    return [] if choice == "none" else functions, is_forced


def _of_object(parameters: dict[str, Any] | None) -> dict[str, Any]:
    if parameters is None:
        return {"type": "object"}
    is_empty = parameters.get("properties") in ({}, None) and parameters.keys() <= {"type", "properties", "required"}
    return {"type": "object"} | ({"additionalProperties": False} if is_empty else {}) | parameters


def _chat_of(messages: list[Message], images: list[Any], shows_names: bool) -> Chat:
    """A name that the template would drop starts the text. A lone assistant's name says nothing, and is left out."""
    left, chat = iter(images), []
    functions = {call.id: call.function.name for message in messages for call in message.tool_calls}
    has_assistants = len({message.name for message in messages if message.role == "assistant"} - {None}) > 1
    for message in _in_order_of_calls(messages):
        role = "system" if message.role == "developer" else message.role
        own: dict[str, Any] = {"role": role, "content": _parts_of(message, left)}
        own |= message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        if role == "tool" and message.tool_call_id in functions:
            own.setdefault("name", functions[message.tool_call_id or ""])
        elif role != "tool" and not shows_names and own.pop("name", None) and (role != "assistant" or has_assistants):
            first = own["content"].pop(0)["text"] if own["content"] and "text" in own["content"][0] else ""
            own["content"].insert(0, text_part(f"{message.name}: {first}"))
        if reasoning := message.reasoning_content or message.reasoning:
            own |= {"reasoning_content": reasoning, "thinking": reasoning}
        if message.tool_calls:
            own["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
                for call in message.tool_calls
                for arguments in [_arguments_of(call.function.arguments)]
            ]
        chat.append(own)
    return chat


def _in_order_of_calls(messages: list[Message]) -> Iterator[Message]:
    """Most templates show no ids, so only its place tells a model which call a result belongs to."""
    ids: list[str | None] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        own = list(run)
        if not is_result:
            ids = [call.id for call in own[-1].tool_calls]
        elif len(places := {each: place for place, each in enumerate(ids)}) == len(ids) and all(
            m.tool_call_id in places for m in own
        ):
            own.sort(key=lambda message: places[message.tool_call_id])
            if skipped := {*ids[: places[own[-1].tool_call_id]]} - {message.tool_call_id for message in own}:
                raise ApiError(f"the call {skipped.pop()!r:.80} has no result, but a later one has: add it", "messages")
        yield from own


def _arguments_of(text: str | None) -> Any:
    """Those that are not JSON, as when the call was cut short, stay text."""
    try:
        return read_json(text or "{}", "a call's arguments")
    except ApiError:
        return text


def _parts_of(message: Message, images: Any) -> list[dict[str, Any]]:
    """Neighbouring texts become one, so that two halves of a control token cannot meet later."""
    runs: list[Any] = []
    for part in message.content:
        if (part.text is None, part.image_url is None) != (part.type != "text", part.type == "text"):
            raise ApiError(f"a part of type {part.type!r} must have its {part.type}, and nothing else", "messages")
        if part.text is None:
            runs.append({"type": "image", "image": next(images)})
        elif runs and isinstance(runs[-1], list):
            runs[-1].append(part.text)
        else:
            runs.append([part.text])
    parts = [text_part("\n".join(run)) if isinstance(run, list) else run for run in runs]
    return [part for part in parts if part.get("text") != ""]
