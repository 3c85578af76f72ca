"""Builds the answer to a request in OpenAI's shapes: whole, or chunk by chunk."""

import functools
import math
import re
import time
import uuid
from collections.abc import Callable
from typing import Any, cast

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from hf_paged.server.messages import MessageCursor, Rules
from hf_paged.server.parsing import PLAIN, PartParser
from hf_paged.server.protocol import ApiError, Body, ChatBody, Shared, TextBody, read_json, to_json, validated
from hf_paged.server.service import Order, Service
from hf_paged.session import Delta, Row, Stream
from hf_paged.session.calls import Calls
from hf_paged.session.text import Piece, PieceDecoder, StopWhenTold, TextCursor, TokenEntry, decode, with_entries

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
PARSER_COST = 100  # to make one, in tokens
BYTES = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}


class Reply:
    id_prefix: str
    objects: tuple[str, str]  # of the whole, and of a chunk
    body_kind: type[Body]

    def __init__(
        self, service: Service, given: Shared, order: Order, stream: Stream, check: Callable[[], None]
    ) -> None:
        """`check` raises once the client has left."""
        self.given, self.body, self.stream, self.tokenizer = given, order.body, stream, service.tokenizer
        self.head: dict[str, Any] = {"id": self.id_prefix + uuid.uuid4().hex, "object": self.objects[given.stream]}
        self.head |= {"model": given.model or service.name, "created": int(time.time())}
        self._check, self._token_bytes = check, functools.cache(functools.partial(_token_bytes, self.tokenizer))
        self._choices: dict[int, TextCursor | MessageCursor] = {}
        self._unfinished: dict[int, dict[str, Any]] = {}  # if it is no stream
        self._finished: dict[int, bytes] = {}
        self._once: dict[str, Any] = {}  # fields of the whole, or of the first chunk

    @classmethod
    def read(cls, data: bytes) -> Shared:
        return validated(cls.body_kind, read_json(data, "the body"))

    def size_of(self, deltas: list[Delta]) -> int:
        """About how many tokens and log-probabilities `add` would write for these."""
        body, size = self.body, 0
        for row, sample, tokens, _, _ in deltas:
            is_first = row.number * body.n + sample not in self._choices
            size += (len(tokens) + is_first * self._cost_to_start(row)) * (body.n // row.params.num_samples)
        return size * (1 + (body.num_best or 0))

    def add(self, deltas: list[Delta]) -> bytes:
        """Return the events for these tokens, if it is a stream. A greedy row's one sample stands for all `n`."""
        events = []
        for row, sample, tokens, logprobs, reason in deltas:
            first = row.number * self.body.n + sample
            for index in range(first, first + self.body.n // row.params.num_samples):
                self._check()
                if is_first := index not in self._choices:
                    self._choices[index] = self._cursor(row)
                if not (cursor := self._choices[index]).has_ended:
                    before, piece = cursor.num_tokens, cursor.push(tokens, logprobs, reason)
                    choice = {"index": index, **self._render(index, row, piece, is_first)}
                    if self.body.return_token_ids:
                        choice["token_ids"] = list(tokens[: cursor.num_tokens - before])
                    if (
                        any(map(choice.get, ("text", "delta", "message", "token_ids", "finish_reason")))
                        or piece.entries
                    ):
                        events.append(self._write(choice))
        return b"".join(events)

    def end(self) -> bytes:
        """Return the whole answer, or the end of its stream."""
        rest = self.head | self._once | {"usage": self.usage()}
        if self.body.stream:
            return _event(rest | {"choices": []}) * self.body.stream_options.include_usage + b"data: [DONE]\n\n"
        choices = b",".join(self._finished.pop(index) for index in sorted(self._finished))
        return b'%s,"choices":[%s]}' % (to_json(rest)[:-1], choices)

    def failure(self, error: ApiError) -> bytes:
        """The last event of a stream that cannot go on."""
        return _event(error.body)

    def _write(self, choice: dict[str, Any]) -> bytes:
        if self.body.stream:
            once, self._once = self._once, {}
            return _event(self.head | once | {"choices": [choice], "usage": None})
        index = choice["index"]
        self._unfinished[index] = _merged(self._unfinished.get(index), choice)
        if choice["finish_reason"]:  # as text, it takes a tenth of the memory
            self._finished[index] = to_json(self._whole(self._unfinished.pop(index)))
        return b""

    def _whole(self, choice: dict[str, Any]) -> dict[str, Any]:
        return choice

    def _cursor(self, row: Row) -> TextCursor | MessageCursor:
        return row.cursor()

    def _cost_to_start(self, row: Row) -> int:
        """In tokens."""
        raise NotImplementedError

    def usage(self) -> dict[str, Any]:
        prompt = sum(row.num_prompt_tokens for row in self.stream.rows)
        completion = sum(choice.num_tokens for choice in self._choices.values())
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return usage | {"prompt_tokens_details": {"cached_tokens": self.stream.num_cached}}

    def _token(self, token: int) -> str:
        data = self._token_bytes(token)
        is_whole = data.decode(errors="ignore").encode() == data
        return data.decode() if is_whole else "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _render(self, index: int, row: Row, piece: Piece, is_first: bool) -> dict[str, Any]:
        raise NotImplementedError


class TextReply(Reply):
    id_prefix, objects, body_kind = "cmpl-", ("text_completion", "text_completion"), TextBody
    body: TextBody

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._echo = functools.cache(self._read_prompt)

    def _cost_to_start(self, row: Row) -> int:
        return (
            row.num_prompt_tokens
            if self.body.echo or self.body.return_token_ids or self.body.logprobs is not None
            else 1
        )

    def _render(self, index: int, row: Row, piece: Piece, is_first: bool) -> dict[str, Any]:
        prompt, echoed = self._echo(row)
        text, entries = piece.text, [entry._replace(offset=entry.offset + len(prompt)) for entry in piece.entries]
        if is_first and self.body.echo:
            text, entries = prompt + text, echoed + entries
        logprobs = None if self.body.logprobs is None else self._logprobs(entries)
        ids = {"prompt_token_ids": row.prompt} if is_first and self.body.return_token_ids else {}
        return {"text": text, "logprobs": logprobs, "finish_reason": piece.reason, **ids}

    def _read_prompt(self, row: Row) -> tuple[str, list[TokenEntry]]:
        if not self.body.echo and self.body.logprobs is None:
            return "", []
        given, tokens = self.body.prompts[row.number], cast(list[int], row.prompt)
        text = given if isinstance(given, str) else decode(self.tokenizer, tokens, keeps_special=True)
        if self.stream.scores_prompts is None:
            return text, []
        pieces = PieceDecoder(self.tokenizer, keeps_special=True)
        whole, entries = with_entries(pieces, tokens, [None, *self.stream.prompt_logprobs.get(row, ())])
        added = whole.find(text) if text in whole else max(0, len(whole) - len(text))  # by the tokenizer, at the start
        return text, [entry._replace(offset=min(max(0, entry.offset - added), len(text))) for entry in entries]

    def _logprobs(self, entries: list[TokenEntry]) -> dict[str, Any]:
        """The chosen token is always among the best. Of two that read alike, the likelier stands."""
        best = [
            logprob and {self._token(t): _finite(v) for t, v in [(token, logprob.value), *reversed(logprob.best)]}
            for token, _, logprob in entries
        ]
        return {
            "tokens": [self._token(entry.token) for entry in entries],
            "token_logprobs": [entry.logprob and _finite(entry.logprob.value) for entry in entries],
            "top_logprobs": [each and dict(sorted(each.items(), key=lambda item: -item[1])) for each in best],
            "text_offset": [entry.offset for entry in entries],
        }


class ChatReply(Reply):
    id_prefix, objects, body_kind = "chatcmpl-", ("chat.completion", "chat.completion.chunk"), ChatBody
    body: ChatBody

    def __init__(
        self, service: Service, given: Shared, order: Order, stream: Stream, check: Callable[[], None]
    ) -> None:
        super().__init__(service, given, order, stream, check)
        (row,), body, parsers = stream.rows, self.body, service.chats.parsers
        schema, self._rules = order.settings.get("json_schema"), None
        calls = schema if isinstance(schema, Calls) else None
        if body.return_token_ids:
            self._once = {"prompt_token_ids": row.prompt_tokens()}
        begun = (
            "\n".join(part.text or "" for part in body.messages[-1].content) if body.continue_final_message else None
        )
        is_free = schema is None or bool(calls and calls.is_optional)
        template, prefix = parsers.for_prompt(row.prompt_tokens(), is_free, begun)
        self._hidden_ends = set(service.session.eos_tokens) | parsers.special.keys()
        if template is not PLAIN or calls or body.stop:
            tools = [] if calls or body.tool_choice == "none" else [tool.model_dump() for tool in body.tools]
            self._rules = Rules(
                functools.partial(PartParser, parsers, template, prefix, tools, body.continue_final_message),
                calls,
                math.inf if body.parallel_tool_calls else 1,
                body.stop,
                row.stop.end_at if isinstance(row.stop, StopWhenTold) else lambda _: None,
                strips=template is not PLAIN or calls is not None,
            )

    @property
    def num_reasoning_tokens(self) -> int:
        return sum(each.num_reasoning_tokens for each in self._choices.values() if isinstance(each, MessageCursor))

    def _cursor(self, row: Row) -> TextCursor | MessageCursor:
        return MessageCursor(row, self._rules) if self._rules else row.cursor()

    def _cost_to_start(self, row: Row) -> int:
        return PARSER_COST if self._rules else 1

    def _render(self, index: int, row: Row, piece: Piece, is_first: bool) -> dict[str, Any]:
        cursor, num_calls, delta = self._choices[index], 0, {"content": piece.text} if piece.text else {}
        if isinstance(cursor, MessageCursor):
            delta, num_calls = cursor.take(), cursor.num_calls
        start: dict[str, Any] = {"role": "assistant", "content": None if num_calls else ""} if is_first else {}
        entries = [
            entry
            for entry in piece.entries
            if entry.token not in row.params.eos or entry.token not in self._hidden_ends
        ]
        return {
            "delta" if self.body.stream else "message": start | delta,
            "logprobs": {"content": list(map(self._logprob, entries)), "refusal": None} if self.body.logprobs else None,
            "finish_reason": "tool_calls" if piece.reason == "stop" and num_calls else piece.reason,
        }

    def _whole(self, choice: dict[str, Any]) -> dict[str, Any]:
        for call in (message := choice["message"]).get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return choice

    def _logprob(self, entry: TokenEntry) -> dict[str, Any]:
        def shown(token: int, value: float) -> dict[str, Any]:
            return {"token": self._token(token), "logprob": _finite(value), "bytes": list(self._token_bytes(token))}

        assert entry.logprob is not None
        return shown(entry.token, entry.logprob.value) | {"top_logprobs": [shown(*each) for each in entry.logprob.best]}


def _event(value: Any) -> bytes:
    return b"data: " + to_json(value) + b"\n\n"


def _merged(old: Any, new: Any) -> Any:
    """Add a chunk of a choice to its earlier ones."""
    if isinstance(old, dict):
        return old | {name: _merged(old.get(name), value) for name, value in new.items()}
    if isinstance(old, str | list) and new:
        old += new
    return new if old is None else old


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB


def _token_bytes(tokenizer: PreTrainedTokenizerBase, token: int) -> bytes:
    """What a token adds within a text, with the space that it may lose at the start, or its part of a character."""
    alone, name = decode(tokenizer, [token], True), tokenizer.convert_ids_to_tokens(token) or ""
    if "\ufffd" not in alone:
        return (" " * name.startswith("\u2581") + alone if alone[:1] != " " else alone).encode()
    if re.fullmatch("<0x[0-9A-F]{2}>", name):
        return bytes.fromhex(name[3:5])
    return b"".join(BYTES.get(character, character.encode()) for character in name)
