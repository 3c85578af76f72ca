"""What a request to `/v1/responses` may hold, and the chat completion that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, model_validator

from hf_paged.server.protocol import ApiError, ChatBody, Count, Effort, Function, Schema, Shared, StrictModel, validated

STORED = ("previous_response_id", "conversation", "prompt")


class Part(StrictModel):
    type: Literal["input_text", "output_text", "input_image", "reasoning_text", "summary_text"]
    text: str | None = None
    image_url: str | None = None
    detail: str = "auto"
    annotations: list[Any] = Field([], max_length=0)
    logprobs: Any = None
    parsed: Any = None  # the client's own addition to an item that it sends back

    def in_chat(self) -> dict[str, Any]:
        url = None if self.image_url is None else {"url": self.image_url}
        return {"type": "image_url" if self.type == "input_image" else "text", "text": self.text, "image_url": url}


class Item(StrictModel):
    id: str = ""
    status: str = ""


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]
    phase: str = ""


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None


class ResultItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: str | list[Part]


class ReasoningItem(Item):
    type: Literal["reasoning"]
    summary: list[Part] = []
    content: list[Part] = []
    encrypted_content: Literal[""] = ""


AnyItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(lambda item: str(item.get("type") or "message") if isinstance(item, dict) else None),
]


class FunctionTool(Function):
    type: Literal["function"]


class Format(Schema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(StrictModel):
    format: Format = Format.model_validate({"type": "text"})
    verbosity: str = ""


class ReasoningOptions(StrictModel):
    effort: Effort | None = None
    summary: str = ""
    generate_summary: str = ""
    context: str = ""


class ResponseBody(Shared):
    input: list[AnyItem] = Field(min_length=1, max_length=4096)
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[FunctionTool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] = {}
    # These ask for what is done anyway. Nothing is stored, and the response says so
    store: bool = False
    include: list[Literal["reasoning.encrypted_content"]] = []
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0

    @model_validator(mode="before")
    @classmethod
    def _with_items(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if name := next((name for name in STORED if given.get(name) is not None), None):
            raise ApiError(f"this server stores nothing, so it knows no {name}: send all earlier items in input", name)
        is_text = isinstance(given.get("input"), str)
        return given | {"input": [{"role": "user", "content": given["input"]}]} if is_text else given

    def as_completion(self) -> ChatBody:
        def as_tool(tool: FunctionTool) -> dict[str, Any]:
            return {"type": "function", "function": tool.model_dump(exclude={"type"})}

        choice, kind = self.tool_choice, self.text.format.type
        schema = self.text.format.model_dump(exclude={"type"}, by_alias=True) if kind == "json_schema" else None
        fields = self.model_dump(include={*Shared.model_fields, "parallel_tool_calls", "chat_template_kwargs"})
        fields |= {"messages": self._messages(), "max_completion_tokens": self.max_output_tokens}
        fields |= {"tools": list(map(as_tool, self.tools)), "reasoning_effort": self.reasoning.effort}
        fields |= {"tool_choice": choice if isinstance(choice, str) else as_tool(choice)}
        return validated(ChatBody, fields | {"response_format": {"type": kind, "json_schema": schema}})

    def _messages(self) -> list[dict[str, Any]]:
        """An assistant's reasoning, text and calls are items of their own, and one message of a chat."""
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] * bool(self.instructions)
        for item in self.input:
            if isinstance(item, ResultItem):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
                continue
            if isinstance(item, MessageItem) and item.role != "assistant":
                messages.append({"role": item.role, "content": _content(item.content)})
                continue
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": [], "reasoning_content": ""})
            if isinstance(item, CallItem):
                function = {"name": item.name, "arguments": item.arguments}
                messages[-1]["tool_calls"].append({"id": item.call_id, "function": function})
            elif isinstance(item, ReasoningItem):
                messages[-1]["reasoning_content"] += "".join(part.text or "" for part in item.content or item.summary)
            else:
                messages[-1]["content"] += _content(item.content)
        return messages


def _content(given: str | list[Part]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": given}] if isinstance(given, str) else [part.in_chat() for part in given]
