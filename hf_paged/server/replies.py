"""Builds the answer to a request in OpenAI's shapes: whole, or chunk by chunk."""

import functools
import math
import re
import time
import uuid
from typing import Any, cast

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from hf_paged.server.chats import forced_functions
from hf_paged.server.messages import ForcedCallReader, ParsingReader, Reader, ReasoningReader
from hf_paged.server.protocol import Body, ChatBody, TextBody
from hf_paged.server.service import Service
from hf_paged.session import Delta, Row, Stream
from hf_paged.session.text import Piece, PieceDecoder, TextCursor, TokenEntry, decode, with_entries

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
BYTES = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}


class Reply:
    id_prefix: str
    objects: tuple[str, str]  # of the whole, and of a chunk

    def __init__(self, service: Service, body: Body, stream: Stream) -> None:
        self.service, self.body, self.stream, self.tokenizer = service, body, stream, service.tokenizer
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "object": self.objects[body.stream]}
        self._head |= {"model": body.model or service.name}
        self._created = int(time.time())
        self._hidden: re.Pattern[str] | None = None
        self._choices: dict[int, TextCursor] = {}
        self._token_bytes = functools.cache(functools.partial(_token_bytes, self.tokenizer))

    def add(self, deltas: list[Delta]) -> list[dict[str, Any]]:
        """Return the choices that these tokens add to. A greedy row's one sample stands for all `n`."""
        choices = []
        for delta in deltas:
            first = delta.row.number * self.body.n + delta.sample
            for index in range(first, first + self.body.n // delta.row.params.num_samples):
                if is_first := index not in self._choices:
                    self._choices[index] = delta.row.cursor(keeps_special=self._hidden is not None)
                    self._choices[index].hidden = self._hidden
                if not self._choices[index].has_ended:
                    piece = self._choices[index].push(delta.tokens, delta.logprobs, delta.reason)
                    if choice := self._render(index, delta.row, piece, is_first):
                        choices.append({"index": index, **choice})
        return choices

    def wrap(self, choices: list[dict[str, Any]], has_usage: bool) -> dict[str, Any]:
        result = {**self._head, "created": self._created, "choices": sorted(choices, key=lambda each: each["index"])}
        return result | {"usage": self.usage() if has_usage else None}

    def usage(self) -> dict[str, Any]:
        prompt = sum(row.num_prompt_tokens for row in self.stream.rows)
        completion = sum(choice.num_tokens for choice in self._choices.values())
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return usage | {"prompt_tokens_details": {"cached_tokens": self.stream.num_cached}}

    def _token(self, token: int) -> str:
        data = self._token_bytes(token)
        is_whole = data.decode(errors="ignore").encode() == data
        return data.decode() if is_whole else "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _render(self, index: int, row: Row, piece: Piece, is_first: bool) -> dict[str, Any] | None:
        raise NotImplementedError


class TextReply(Reply):
    id_prefix, objects = "cmpl", ("text_completion", "text_completion")
    body: TextBody

    def __init__(self, service: Service, body: Body, stream: Stream) -> None:
        super().__init__(service, body, stream)
        self._echo = functools.cache(self._read_prompt)

    def _render(self, index: int, row: Row, piece: Piece, is_first: bool) -> dict[str, Any] | None:
        prompt, echoed = self._echo(row)
        text, entries = piece.text, [entry._replace(offset=entry.offset + len(prompt)) for entry in piece.entries]
        if is_first and self.body.echo:
            text, entries = prompt + text, echoed + entries
        if not (text or entries or piece.reason):
            return None
        logprobs = None if self.body.logprobs is None else self._logprobs(entries)
        return {"text": text, "logprobs": logprobs, "finish_reason": piece.reason}

    def _read_prompt(self, row: Row) -> tuple[str, list[TokenEntry]]:
        if not self.body.echo and self.body.logprobs is None:
            return "", []
        given, tokens = self.service.prompts_of(self.body)[row.number], cast(list[int], row.prompt)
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
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    body: ChatBody

    def __init__(self, service: Service, body: Body, stream: Stream) -> None:
        super().__init__(service, body, stream)
        (row,) = stream.rows
        self._parses = service.response_template is not None and row.grammar is None
        tokens = row.prompt_tokens() if self._parses else []
        self._prefix = decode(self.tokenizer, tokens, keeps_special=True)
        self._hidden = service.special_pattern if self._parses else None
        self._readers: dict[int, Reader] = {}

    def _reader(self, row: Row) -> Reader:
        if not self._parses:
            reader = ForcedCallReader() if forced_functions(self.body) else Reader()
            return ReasoningReader(reader) if row.grammar and row.grammar.starts_with_reasoning else reader
        tools = [tool.model_dump() for tool in self.body.tools]
        parser = self.tokenizer.get_response_parser(self.service.response_template, prefix=self._prefix, tools=tools)
        max_calls = math.inf if self.body.parallel_tool_calls else 1
        may_call = bool(tools) and self.body.tool_choice != "none"
        return ParsingReader(parser, self.service.special_pattern, may_call and max_calls)

    def _render(self, index: int, row: Row, piece: Piece, is_first: bool) -> dict[str, Any] | None:
        if is_first:
            self._readers[index] = self._reader(row)
        reader = self._readers[index]
        delta = reader.feed(piece.text, piece.reason)
        if is_first:
            delta = {"role": "assistant", "content": None if reader.num_calls else ""} | delta
        entries = [entry for entry in piece.entries if entry.token not in row.params.eos]
        if not (delta or entries or piece.reason):
            return None
        for call in () if self.body.stream else delta.get("tool_calls", ()):
            del call["index"]
        return {
            "delta" if self.body.stream else "message": delta,
            "logprobs": {"content": list(map(self._logprob, entries)), "refusal": None} if self.body.logprobs else None,
            "finish_reason": "tool_calls" if piece.reason == "stop" and reader.num_calls else piece.reason,
        }

    def _logprob(self, entry: TokenEntry) -> dict[str, Any]:
        def shown(token: int, value: float) -> dict[str, Any]:
            return {"token": self._token(token), "logprob": _finite(value), "bytes": list(self._token_bytes(token))}

        assert entry.logprob is not None
        return shown(entry.token, entry.logprob.value) | {"top_logprobs": [shown(*each) for each in entry.logprob.best]}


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
