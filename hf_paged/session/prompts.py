"""Prompts to tokens, and tokens to text."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

MAX_PROMPT = 1 << 21  # characters, in a job or a request, so that one which could never fit is not even tokenized
Chat = list[dict[str, Any]]
Prompt = str | Chat
MEDIA = re.compile("(input_)?(image|audio|video)(s|_url)?")


class TokenIds(list[int]):
    """A prompt that is tokenized already."""


def as_list(values: Any) -> Any:
    """NumPy, Arrow and pandas columns become lists; anything else stays as it is."""
    if hasattr(values, "to_pylist"):
        return values.to_pylist()
    if hasattr(values, "tolist") and not isinstance(values, str):
        return values.tolist()
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping) else values


def is_single(value: Any) -> bool:
    """Whether this is one prompt, good or bad, rather than a list of them."""
    return not isinstance(value, list) or (bool(value) and all(isinstance(item, Mapping) for item in value))


def checked(prompt: Any, where: str) -> Prompt:
    prompt = as_list(prompt)
    if isinstance(prompt, str):
        return str(prompt)
    if isinstance(prompt, list) and prompt and all(isinstance(m, Mapping) and m.get("role") for m in prompt):
        # Arrow gives every message the keys of all the others, as None.
        chat = [{key: as_list(value) for key, value in message.items() if value is not None} for message in prompt]
        if kind := next(filter(None, map(_other_media, chat)), None):
            raise ValueError(
                f"{where} has a message with {kind!r} in it, but a TextGenerator takes text, and images as parts of "
                "a message's content. Convert it, or use the model's processor with generate"
            )
        if all(map(_has_content, chat)):
            return chat
    found = "None" if prompt is None else f"{type(prompt).__name__} {prompt!r:.80}"
    raise TypeError(
        f"{where} is {found}, but a prompt is a string or a list of messages with a 'role' and a 'content'. Filter "
        "such rows out, or convert them"
    )


def _has_content(message: dict[str, Any]) -> bool:
    """A template would drop a text under another key. Only a user's message has no other use, as for calls."""
    has_other_use = message["role"] != "user" and len(message) > 1 and not message.keys() & {"text", "value", "parts"}
    return "content" in message or has_other_use


def text_size(prompt: Any) -> int:
    """The characters that a template might render."""
    if isinstance(prompt, dict):
        return 0 if image_part(prompt) else text_size([*prompt, *prompt.values()])
    return sum(map(text_size, prompt)) if isinstance(prompt, list) else len(prompt) if isinstance(prompt, str) else 0


def image_part(part: Any) -> bool:
    """Whether a part of a message's content is an image, or the place of one."""
    if not isinstance(part, Mapping):
        return hasattr(part, "getbands")  # as PIL's have
    if part.get("type") is None:
        return any(part.get(key) is not None for key in ("image", "image_url"))
    return part["type"] in ("image", "image_url", "input_image")


def _other_media(message: dict[str, Any]) -> str | None:
    """Name media that we do not read. A chat template would drop it, or leave only its placeholder."""
    content = message.get("content")
    for part in [message, *(content if isinstance(content, list) else [content])]:
        if part is not message and image_part(part):
            continue
        if isinstance(part, Mapping):
            given = [key for key, value in part.items() if value is not None and (type(value) is not list or value)]
            if name := next((name for name in (part.get("type"), *given) if MEDIA.fullmatch(str(name))), None):
                return str(name)
        elif not isinstance(part, str | int | float | None):
            return type(part).__name__
    return None


def with_plain_text(chat: Chat) -> Chat:
    """The templates of text models want each content as one string."""

    def joined(parts: list[Any]) -> Any:
        is_text = all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts)
        return "\n".join(part["text"] for part in parts) if is_text else parts

    return [m | {"content": joined(m["content"])} if isinstance(m.get("content"), list) else m for m in chat]


def template_settings(chat: Chat, chat_template_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    prefilled = chat_template_kwargs.get("continue_final_message", chat[-1]["role"] == "assistant")
    settings = {"add_generation_prompt": not prefilled, "continue_final_message": prefilled}
    return settings | {**chat_template_kwargs, "tokenize": True, "return_dict": True}


def encode(
    tokenizer: PreTrainedTokenizerBase, prompt: Prompt, where: str, chat_template_kwargs: Mapping[str, Any]
) -> list[int]:
    """For a chat, the tokenizer may be a processor."""
    try:
        if isinstance(prompt, str):
            prompt.encode()  # a lone surrogate gets a clearer error here than from the tokenizer
            tokens = tokenizer(prompt)["input_ids"]
        else:
            tokens = tokenizer.apply_chat_template(prompt, **template_settings(prompt, chat_template_kwargs))[
                "input_ids"
            ]
            tokens = tokens[0] if hasattr(tokenizer, "tokenizer") else tokens
    except Exception as error:
        raise ValueError(f"{where} cannot be tokenized: {error}") from error
    if not tokens and tokenizer.bos_token_id is None:
        raise ValueError(f"{where} is empty, and the tokenizer has no BOS token to start from: filter such rows out")
    return [int(token) for token in tokens] or [tokenizer.bos_token_id]


def encode_pair(
    tokenizer: PreTrainedTokenizerBase, context: Prompt, tokens: list[int], continuation: Any, where: str
) -> tuple[list[int], list[int]]:
    """As lm-eval: split the tokens of the whole text after the context, less the spaces that end it.

    If a token spans that place, the continuation is encoded by itself, without the space that may start a text.
    """
    if not isinstance(continuation, str):
        raise TypeError(f"the continuation of {where} is a {type(continuation).__name__}, but it must be a string")
    is_text = isinstance(context, str)
    text = context if isinstance(context, str) else tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    own, stripped, whole = (
        _open_ended(tokenizer, each, is_text) for each in (text, text.rstrip(), text + continuation)
    )
    tokens = (own or tokens) if is_text else tokens
    for start in (stripped, tokens) if continuation and own == tokens else ():
        if start and whole[: len(start)] == start:
            return start, whole[len(start) :]
    texts = ["\n", f"\n{continuation}", continuation]
    start, whole, alone = tokenizer(texts, add_special_tokens=False)["input_ids"]
    return tokens, list(whole[len(start) :] if whole[: len(start)] == start else alone)


def _open_ended(tokenizer: PreTrainedTokenizerBase, text: str, adds_special: bool) -> list[int]:
    """Without the EOS that some tokenizers add to each text."""
    tokens, eos = list(tokenizer(text, add_special_tokens=adds_special)["input_ids"]), [tokenizer.eos_token_id]
    adds_eos = adds_special and tokens[-1:] == eos and tokenizer("a")["input_ids"][-1:] == eos
    return tokens[:-1] if adds_eos else tokens
