"""Reads the tokens of an assistant's message, as they come, into its content, its reasoning and its tool calls."""

import json
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hf_paged.server.parsing import Part, PartParser
from hf_paged.session import FinishReason, Logprob, Row
from hf_paged.session.calls import Calls
from hf_paged.session.text import Piece, StopFilter


class Rules(NamedTuple):
    """What a request says of each of its messages."""

    new_parser: Callable[[], PartParser]
    calls: Calls | None
    max_calls: float
    stops: Sequence[str]
    end_at: Callable[[list[int]], None]  # tells the engine that a sample with these tokens has ended
    strips: bool  # the spaces before a stop string, as a parser does at the end of a text


class MessageCursor:
    """As a `TextCursor`, but its text is only the content. Free text goes to a parser, and a grammar's is read here."""

    def __init__(self, row: Row, rules: Rules) -> None:
        self._row, self._rules, self._text = row, rules, row.cursor(keeps_special=True)
        self._grammar = row.grammar.deep_copy() if row.grammar and row.grammar.is_free else None
        self._parser = rules.new_parser() if self._grammar or not row.grammar else None  # while the text is free
        self._unsure = deque[tuple[int, str]]()  # free tokens that may yet open a call
        self._opened, self._held, self._held_text = "", list[int](), ""  # of the grammar, while it may be a call
        self._is_call: bool | None = None if rules.calls else False
        self._stops, self._spaces, self._tokens = StopFilter(rules.stops), "", list[int]()
        self._delta: dict[str, Any] = {}
        self._reason: FinishReason | None = None
        self.num_calls = self.num_reasoning_tokens = 0

    @property
    def has_ended(self) -> bool:
        return self._reason is not None

    @property
    def num_tokens(self) -> int:
        return len(self._tokens)

    def push(self, tokens: Sequence[int], logprobs: Sequence[Logprob] | None, reason: FinishReason | None) -> Piece:
        """The piece has no text: `take` gives what it has added."""
        entries = []
        for place in range(max(1, len(tokens))):
            own, is_last = tokens[place : place + 1], place >= len(tokens) - 1
            piece = self._text.push(own, logprobs and logprobs[place : place + 1], reason if is_last else None)
            entries += piece.entries
            self._tokens += own
            if self._parser is None:
                self._read_held(own, piece.text)
            else:
                self._read_free(own, piece.text)
            if piece.reason and not self.has_ended:
                self._finish(piece.reason)
            if self.has_ended:
                break
        return Piece("", entries, self._reason)

    def take(self) -> dict[str, Any]:
        delta, self._delta = self._delta, {}
        return delta

    def _read_free(self, tokens: Sequence[int], text: str) -> None:
        self._unsure += [(token, text) for token in tokens]
        if (grammar := self._grammar) is None:
            return self._parse_all_but(0)
        grammar.consume_tokens(list(tokens))
        self._parse_all_but(grammar.num_unsure if grammar.is_free else len(grammar.opened))
        if not grammar.is_free:
            assert self._parser is not None
            before = "".join(text for _, text in self._unsure)[: -len(grammar.opened) or None].rstrip()
            self._add([*self._parser.finish(is_cut=False), ("content", before)])
            self._parser, self._opened, self._held_text = None, grammar.opened, grammar.opened

    def _parse_all_but(self, num_characters: int) -> None:
        assert self._parser is not None
        size = sum(len(text) for _, text in self._unsure)
        while self._unsure and (size := size - len(self._unsure[0][1])) >= num_characters:
            token, text = self._unsure.popleft()
            self._add(self._parser.feed(token, text, token in self._row.params.eos))

    def _read_held(self, tokens: Sequence[int], text: str) -> None:
        self._held += [token for token in tokens if token not in self._row.params.eos]
        self._held_text += text
        if self._is_call is None and self._rules.calls:
            self._is_call = self._rules.calls.is_call(self._written())
        if self._is_call is False:
            self._add([("content", self._held_text)])
            self._held_text = ""

    def _written(self) -> str:
        assert self._row.grammar is not None
        return self._opened + self._row.grammar.grammar.text(self._held)

    def _finish(self, reason: FinishReason) -> None:
        if self._parser is not None:
            self._parse_all_but(0)
            self._add(self._parser.finish(is_cut=reason == "length"))
        elif self._is_call and self._rules.calls:
            self._add([("call", call) for call in self._rules.calls.read(self._written())])
        else:
            self._add([("content", self._held_text)])
        if not self.has_ended:
            rest = self._spaces + self._stops.feed("", is_last=True)[0]
            self._extend("content", rest.rstrip() if self._is_call else rest)
            self._reason = reason

    def _add(self, parts: list[Part]) -> None:
        for kind, value in parts:
            if self.has_ended:
                return
            if kind == "content":
                self._add_content(value)
            elif kind != "call":
                self._extend(kind, value)
                self.num_reasoning_tokens = len(self._tokens)
            elif self.num_calls < self._rules.max_calls:
                self._add_call(*value)

    def _add_content(self, text: str) -> None:
        text, is_cut = self._stops.feed(text, is_last=False)
        text = self._spaces + text
        self._extend("content", shown := text.rstrip() if self._rules.strips else text)
        self._spaces = text[len(shown) :]
        if is_cut:  # after which a text is not what its grammar promises
            self._reason = "stop" if self._parser else "length"
            self._rules.end_at(self._tokens)

    def _add_call(self, name: str, arguments: Any) -> None:
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        call = {"index": self.num_calls, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
        self._delta.setdefault("tool_calls", []).append(call | {"function": {"name": name, "arguments": text}})
        self.num_calls += 1

    def _extend(self, field: str, text: str) -> None:
        if text:
            self._delta[field] = self._delta.get(field, "") + text
