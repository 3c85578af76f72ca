"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

from typing import Any, Literal

from hf_paged.server import costs
from hf_paged.server.protocol import ApiError, ChatBody, StrictModel, read_json, validated
from hf_paged.server.service import Service, as_refusal
from hf_paged.session import RowInput, TokenIds
from hf_paged.session.text import decode

MAX_TOKENS = 1 << 18  # unless the model's context is longer


class TokenizeText(StrictModel):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ChatBody):
    add_special_tokens: Literal[False] = False  # the template writes them
    return_token_strs: bool = False


class Detokenize(StrictModel):
    model: str | None = None
    tokens: list[Any]


def tokenize(service: Service, data: bytes) -> dict[str, Any]:
    """A chat gives the very tokens that a completion of it would start from."""
    given, limit = read_json(data, "the body"), max(MAX_TOKENS, service.context)
    is_chat = isinstance(given, dict) and "messages" in given
    body: Any = validated(TokenizeChat, given) if is_chat else validated(TokenizeText, given)
    service.check_name(body.model or service.name)
    with as_refusal():
        if not is_chat:
            costs.check_size(body.prompt)
            body.prompt.encode()  # a lone surrogate gets a clearer error here than from the tokenizer
            costs.check_length(service.tokenizer, body.prompt, limit)
            tokens = service.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens, verbose=False)
        else:
            tokens, arguments, _ = service.chats.read(body, None, limit)
        if is_chat and not isinstance(tokens, TokenIds):
            batch = service.session.batch({"chat_template_kwargs": arguments})
            tokens = batch.make(RowInput(None, tokens)).prompt_tokens()
    names = service.tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": service.context, "tokens": tokens, "token_strs": names}


def detokenize(service: Service, data: bytes) -> dict[str, Any]:
    body = validated(Detokenize, read_json(data, "the body"))
    service.check_name(body.model or service.name)
    if len(body.tokens) > (limit := max(MAX_TOKENS, service.context)):
        raise ApiError(f"there are {len(body.tokens):,} tokens, and the limit is {limit:,}: split them", "tokens")
    service.check_ids(body.tokens, "tokens")
    return {"prompt": decode(service.tokenizer, body.tokens, keeps_special=True)}
