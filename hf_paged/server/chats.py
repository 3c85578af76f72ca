"""Turns a request's messages and tools into what the model's own chat template takes."""

import base64
import inspect
import io
import json
import re
from typing import Any

import regex

from hf_paged.server.protocol import ApiError, ChatBody, Content, Function, Message, Tool, read_json
from hf_paged.session.prompts import Chat

MAX_IMAGES = 16
MAX_PIXELS = 1 << 25  # of all the images of a request
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow reads some others by running a program
DATA_URL = re.compile(r"data:[\w/+.-]*;base64,")


class ChatFormat:
    """What a chat template can render is told by the words in it. One that lacks a word would drop that part."""

    def __init__(self, owners: list[Any], has_parser: bool) -> None:
        """`owners` are the tokenizer and any processor."""
        self.has_parser = has_parser
        self.words = set(re.findall(r"\w+", " ".join(_templates(owners))))
        self.reserved = {"messages", "conversations", *getattr(owners[0], "SPECIAL_TOKENS_ATTRIBUTES", ())}
        for owner in owners:
            self.reserved |= {*inspect.signature(owner.apply_chat_template).parameters}
            self.reserved |= {*inspect.signature(owner.__call__).parameters}

    def read(self, body: ChatBody) -> tuple[Chat, dict[str, Any]]:
        """Return the chat, and the arguments of the template."""
        if not self.words:
            raise ApiError("this model has no chat template: use /v1/completions", "messages")
        images = iter(_images([part for message in body.messages for part in message.content]))
        chat = [self._message(message, images) for message in body.messages]
        arguments = self._arguments(body) | {"add_generation_prompt": True, "continue_final_message": False}
        if tools := self._tools(body):
            if "tools" in self.words:
                arguments["tools"] = tools
            else:
                chat = _with_system_text(chat, f"Call one of these functions: {json.dumps(tools, ensure_ascii=False)}")
        return chat, arguments

    def _message(self, message: Message, images: Any) -> dict[str, Any]:
        role = "system" if message.role == "developer" and "developer" not in self.words else message.role
        result = message.model_dump(include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True)
        if "thinking" in self.words and message.reasoning_content:
            result["thinking"] = message.reasoning_content
        parts = [{"type": "image", "image": next(images)} if p.image_url else _text(p) for p in message.content]
        calls = [
            {"name": call.function.name, "arguments": read_json(call.function.arguments or "{}", "a call's arguments")}
            for call in message.tool_calls
        ]
        if calls and "tool_calls" in self.words:
            pairs = zip(message.tool_calls, calls, strict=True)
            result["tool_calls"] = [{"id": own.id, "type": "function", "function": call} for own, call in pairs]
        else:
            parts += [{"type": "text", "text": json.dumps(call, ensure_ascii=False)} for call in calls]
        is_text = all(part["type"] == "text" for part in parts)
        return result | {"role": role, "content": "\n".join(part["text"] for part in parts) if is_text else parts}

    def _arguments(self, body: ChatBody) -> dict[str, Any]:
        effort = {} if body.reasoning_effort is None else {"reasoning_effort": body.reasoning_effort}
        for name in (arguments := body.chat_template_kwargs | effort):
            if name in self.reserved or name not in self.words:
                param = name if name in effort else "chat_template_kwargs"
                raise ApiError(f"{name!r:.80} is not an option of this model's chat template: leave it out", param)
        return arguments

    def _tools(self, body: ChatBody) -> list[dict[str, Any]]:
        is_forced = bool(forced_functions(body))
        if not body.tools or body.tool_choice == "none":
            return []
        force = "Set tool_choice to 'required' or to a function"
        if body.response_format.type != "text":
            raise ApiError("response_format leaves no room for a tool call: drop it, or the tools", "response_format")
        if not is_forced and not (self.has_parser and "tools" in self.words):
            raise ApiError(f"this model's templates have no form for tool calls. {force}", "tool_choice")
        if not is_forced and any(tool.function.strict for tool in body.tools):
            raise ApiError(f"a strict function is held to its schema only in a forced call. {force}", "tools")
        return [tool.model_dump(exclude={"function": {"strict"}}) for tool in body.tools]


def forced_functions(body: ChatBody) -> list[Function]:
    """Those of which the answer must call one, if any."""
    choice, functions = body.tool_choice, [tool.function for tool in body.tools]
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    elif choice != "required":
        return []
    if not functions:
        raise ApiError("tool_choice asks for a function that is not in tools: add it", "tool_choice")
    return functions


def schema_of_call(functions: list[Function]) -> dict[str, Any]:
    """An `$id` lets each function's references start from its own parameters."""
    forms = [
        {"name": {"const": each.name}, "arguments": _of_object(each.parameters) | {"$id": f"urn:f:{number}"}}
        for number, each in enumerate(functions)
    ]
    return {"anyOf": [{"type": "object", "properties": form, "required": list(form)} for form in forms]}


def _of_object(parameters: dict[str, Any]) -> dict[str, Any]:
    is_empty = parameters.get("properties") in ({}, None) and parameters.keys() <= {"type", "properties", "required"}
    return {"type": "object"} | ({"additionalProperties": False} if is_empty else {}) | parameters


def is_anchored(response_template: Any, owner: Any) -> bool:
    """Whether a response template finds where the answer starts in a prompt. If not, it would parse the prompt too."""
    try:
        chat = [{"role": "user", "content": "a"}]
        prompt = owner.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    except Exception:
        return False
    anchors = response_template.get("start_anchor") or []
    pattern = response_template.get("start_anchor_pattern")
    return any(anchor in prompt for anchor in ([anchors] if isinstance(anchors, str) else anchors)) or bool(
        pattern and regex.search(pattern, prompt)
    )


def _templates(owners: list[Any]) -> list[str]:
    templates = [owner.chat_template or {} for owner in owners]
    return [text for each in templates for text in (each.values() if isinstance(each, dict) else [each])]


def _text(part: Content) -> dict[str, Any]:
    if part.text is None or part.type != "text":
        raise ApiError(f"a part of type {part.type!r} has no {part.type}: add it", "messages")
    return {"type": "text", "text": part.text}


def _with_system_text(chat: Chat, text: str) -> Chat:
    if chat[0]["role"] == "system" and isinstance(chat[0]["content"], str):
        return [chat[0] | {"content": f"{chat[0]['content']}\n\n{text}"}, *chat[1:]]
    return [{"role": "system", "content": text}, *chat]


def _images(parts: list[Content]) -> list[Any]:
    """Open them here, so that no later code is given a string that it might take for a path or a URL."""
    urls = [part.image_url.url for part in parts if part.image_url]
    if len(urls) > MAX_IMAGES:
        raise ApiError(f"there are {len(urls)} images, and the limit is {MAX_IMAGES}", "messages")
    images = list(map(_open, urls))
    if (pixels := sum(image.width * image.height for image in images)) > MAX_PIXELS:
        raise ApiError(f"the images have {pixels:,} pixels, and the limit is {MAX_PIXELS:,}: shrink them", "messages")
    return images


def _open(url: str) -> Any:
    from PIL import Image  # which only users of images need

    if not (start := DATA_URL.match(url)):
        raise ApiError("the server fetches no image: send it in a URL that starts data:image/png;base64,", "messages")
    try:
        return Image.open(io.BytesIO(base64.b64decode(url[start.end() :])), formats=IMAGE_FORMATS)
    except (ValueError, OSError, Image.DecompressionBombError):
        limits = f"{', '.join(IMAGE_FORMATS)}, of up to {MAX_PIXELS:,} pixels"
        raise ApiError(f"an image cannot be read: send one of {limits}", "messages") from None
