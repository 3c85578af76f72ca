"""Builds the answer of `/v1/responses` from the chunks of a chat completion: whole, or event by event."""

import uuid
from typing import Any

from hf_paged.server.protocol import ApiError, read_json, to_json, validated
from hf_paged.server.replies import ChatReply
from hf_paged.server.response_protocol import ResponseBody

ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p", "tools"}
# For each field of a chat's message: the type of its item, the start of that's id, and the type of its text
KINDS = {"reasoning_content": ("reasoning", "rs", "reasoning_text"), "content": ("message", "msg", "output_text")}


class ResponseReply(ChatReply):
    id_prefix = "resp_"
    given: ResponseBody

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._items: list[dict[str, Any]] = []
        self._is_open, self._reason = False, None  # whether the last item may get more text
        self._events: list[bytes] = []
        self._num_events = 0
        for kind in ("created", "in_progress"):
            self._emit(f"response.{kind}", response=self._response("in_progress"))

    @classmethod
    def read(cls, data: bytes) -> ResponseBody:
        return validated(ResponseBody, read_json(data, "the body"))

    def end(self) -> bytes:
        status = "incomplete" if self._reason == "length" else "completed"
        self._close(status)
        self._emit(f"response.{status}", response=(response := self._response(status)))
        return self._take_events() if self.body.stream else to_json(response)

    def failure(self, error: ApiError) -> bytes:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._emit("error", code=code, message=str(error), param=error.param, **error.body)
        self._emit(
            "response.failed", response=self._response("failed") | {"error": {"code": code, "message": str(error)}}
        )
        return self._take_events()

    def _write(self, choice: dict[str, Any]) -> bytes:
        delta, self._reason = choice.get("delta") or choice.get("message", {}), choice["finish_reason"]
        for field, kind in KINDS.items():
            if delta.get(field):
                self._add_text(*kind, delta[field])
        for call in delta.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            item = self._open("function_call", "fc", call_id=call["id"], name=name, arguments="")
            item["arguments"] = arguments
            self._emit("response.function_call_arguments.delta", **self._place(), delta=arguments)
            self._emit("response.function_call_arguments.done", **self._place(), name=name, arguments=arguments)
        return self._take_events()

    def _add_text(self, kind: str, prefix: str, text_kind: str, text: str) -> None:
        is_message = kind == "message"
        if not self._is_open or self._items[-1]["type"] != kind:
            fields: dict[str, Any] = {"role": "assistant"} if is_message else {"summary": []}
            item = self._open(kind, prefix, content=[], **fields)
            lists: dict[str, Any] = {"annotations": [], "logprobs": []} if is_message else {}
            item["content"] = [{"type": text_kind, "text": ""} | lists]
            self._emit("response.content_part.added", **self._place(), content_index=0, part=item["content"][0])
        self._items[-1]["content"][0]["text"] += text
        self._emit(f"response.{text_kind}.delta", **self._place(), content_index=0, delta=text, logprobs=[])

    def _open(self, kind: str, prefix: str, **fields: Any) -> dict[str, Any]:
        self._close("completed")
        self._items.append({"type": kind, "id": f"{prefix}_{uuid.uuid4().hex}", "status": "in_progress", **fields})
        self._is_open = True
        self._emit("response.output_item.added", output_index=len(self._items) - 1, item=self._items[-1])
        return self._items[-1]

    def _close(self, status: str) -> None:
        if self._is_open:
            item, self._is_open = self._items[-1], False
            item["status"] = status
            for part in item.get("content", ()):
                self._emit(
                    f"response.{part['type']}.done", **self._place(), content_index=0, text=part["text"], logprobs=[]
                )
                self._emit("response.content_part.done", **self._place(), content_index=0, part=part)
            self._emit("response.output_item.done", output_index=len(self._items) - 1, item=item)

    def _place(self) -> dict[str, Any]:
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}

    def _emit(self, kind: str, **fields: Any) -> None:
        if self.body.stream:
            data = to_json({"type": kind, "sequence_number": self._num_events, **fields})
            self._events.append(b"event: %s\ndata: %s\n\n" % (kind.encode(), data))
            self._num_events += 1

    def _take_events(self) -> bytes:
        events, self._events = b"".join(self._events), []
        return events

    def _response(self, status: str) -> dict[str, Any]:
        given, counts = self.given, self.usage()
        usage = {
            "input_tokens": counts["prompt_tokens"],
            "input_tokens_details": counts["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": counts["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": self.num_reasoning_tokens},
            "total_tokens": counts["total_tokens"],
        }
        choice = (
            given.tool_choice
            if isinstance(given.tool_choice, str)
            else given.tool_choice.model_dump(include={"type", "name"})
        )
        return {
            **given.model_dump(include=ECHOED),
            "id": self.head["id"],
            "object": "response",
            "created_at": self.head["created"],
            "model": self.head["model"],
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._items,
            "tool_choice": choice,
            "text": {"format": given.text.format.model_dump(by_alias=True, exclude_unset=True)},
            "reasoning": {"effort": given.reasoning.effort, "summary": None},
            "store": False,
            "usage": None if status == "in_progress" else usage,
        }
