"""What a request's tokens and its answer may cost. Each is checked before the work that it would take."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_paged.server.protocol import ApiError, Body, TextBody
from hf_paged.session.prompts import MAX_PROMPT

MAX_PROMPT_TOKENS = 1 << 20  # of all the prompts of a request, unless the model's context is longer
MAX_ANSWER = 1 << 21  # tokens
LOGPROB_COST = 4  # in tokens
MAX_GRAMMAR_BYTES = 256 << 20  # each completion has its own copy
PATIENCE_SECONDS = 60.0  # for a client that has stopped sending or reading
SLICE = 1 << 15  # characters


def too_long(message: str) -> ApiError:
    return ApiError(message, code="context_length_exceeded")


def check_size(value: Any) -> None:
    if (size := _count_bytes(value)) > MAX_PROMPT:
        raise too_long(f"the prompts have {size:,} bytes, and the limit is {MAX_PROMPT:,}: shorten them")


def _count_bytes(value: Any) -> int:
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode(errors="replace"))
    items = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 0 if items and type(items[0]) is int and set(map(type, items)) == {int} else sum(map(_count_bytes, items))


def check_length(tokenizer: PreTrainedTokenizerBase, text: str, limit: int) -> None:
    """Refuse a long text that has far too many tokens, having made only a few of them."""
    count = 0
    for start in range(0, len(text) if len(text) > SLICE else 0, SLICE):
        count += len(tokenizer.encode(text[start : start + SLICE], add_special_tokens=False, verbose=False))
        if count > limit + limit // 8 + SLICE // 8:  # a slice's edges add a few
            raise too_long(f"the maximum context length is {limit:,} tokens, but the prompt has more: shorten it")


def room_for_answer(body: Body, lengths: list[int], num_characters: int) -> int:
    """The tokens that each completion may have, after prompts of these lengths. The result may be negative."""
    per_token = 1 if body.num_best is None else LOGPROB_COST * (body.num_best + 1)
    echoed = sum(lengths) * per_token + num_characters // 8 if isinstance(body, TextBody) and body.echo else 0
    echoed += sum(lengths) if isinstance(body, TextBody) and body.return_token_ids else 0
    return (MAX_ANSWER // body.n - echoed) // (per_token * len(lengths))


def check_grammar(size: int | None, copies: int) -> None:
    if size is None:
        raise ApiError("the schema takes too much time or memory to compile: simplify it", "response_format")
    if size * copies > MAX_GRAMMAR_BYTES:
        raise ApiError(f"the schema is too large for {copies:,} completions at once: ask for fewer", "n")
