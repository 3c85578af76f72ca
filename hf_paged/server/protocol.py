"""What a request may hold. A field that is not listed here is refused, and null means that one is not set."""

import json
import operator
from typing import Annotated, Any, Literal, NoReturn, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

MAX_BODY = 16 << 20  # bytes
MAX_DEPTH = 64
MAX_VALUES = 1 << 16  # beside a prompt's token ids. Each bad one would cost an error of its own
MAX_MARKS = 1 << 21  # brackets and commas, in strings too. They are counted before the body is parsed
MAX_SAMPLES = 128
MAX_TOP_LOGPROBS = 20

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=0, lt=1 << 31)]
NumBest = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Bias = dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]]


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(StrictModel):
    include_usage: bool = False
    include_obfuscation: bool = False  # a hint


class Schema(StrictModel):
    name: str = ""
    description: str = ""
    value: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool = True  # it is always held


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class Shared(StrictModel):
    """What all kinds of request for tokens share."""

    model: str | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: Share | None = None
    seed: int | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Bias = Field({}, max_length=1024)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Requests share prefixes only if these are equal
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    cache_salt: str = ""
    # Hints and labels, which change nothing
    service_tier: str = ""
    prompt_cache_retention: str = ""
    metadata: dict[str, str] = {}
    # Not OpenAI's
    top_k: int | None = Field(None, ge=-1, lt=1 << 31)
    min_p: Share | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)

    def as_completion(self) -> "Body":
        raise NotImplementedError


class Body(Shared):
    """What the completions of a text and of a chat share."""

    max_tokens: Count | None = None
    n: int = Field(1, ge=1, le=MAX_SAMPLES)
    stop: list[Stop] = Field([], max_length=32)
    response_format: ResponseFormat = ResponseFormat(type="text")
    # As vLLM has them
    min_tokens: Count | None = None
    ignore_eos: bool = False
    stop_token_ids: list[int] = Field([], max_length=256)
    return_token_ids: bool = False

    def as_completion(self) -> "Body":
        return self

    @property
    def prompts(self) -> list[Any]:
        raise NotImplementedError

    @property
    def has_images(self) -> bool:
        return False

    @model_validator(mode="before")
    @classmethod
    def _with_list_of_stops(cls, given: Any) -> Any:
        is_single = isinstance(given, dict) and isinstance(given.get("stop"), str)
        return given | {"stop": [given["stop"]]} if is_single else given

    @property
    def num_best(self) -> int | None:
        """Of the tokens whose log-probabilities are shown beside each chosen one. None if that one's is not."""
        raise NotImplementedError


class TextBody(Body):
    prompt: Any
    max_tokens: Count | None = 16
    echo: bool = False
    logprobs: NumBest | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""

    @property
    def prompts(self) -> list[Any]:
        is_single = not isinstance(self.prompt, list) or not self.prompt or type(self.prompt[0]) is int
        return [self.prompt] if is_single else list(self.prompt)

    @property
    def num_best(self) -> int | None:
        return self.logprobs


class ImageUrl(StrictModel):
    url: str
    detail: str = "auto"  # a hint


class Content(StrictModel):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None


class Called(StrictModel):
    name: str
    arguments: str
    parsed_arguments: Any = None  # the client's own addition to a message that it sends back


class ToolCall(StrictModel):
    id: str
    type: Literal["function"] = "function"
    function: Called
    index: int = 0


class Message(StrictModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Content] = []
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # its other name
    annotations: list[Any] = Field([], max_length=0)
    parsed: Any = None  # as `parsed_arguments`

    @model_validator(mode="before")
    @classmethod
    def _with_parts(cls, given: Any) -> Any:
        is_text = isinstance(given, dict) and isinstance(given.get("content"), str)
        return given | {"content": [{"type": "text", "text": given["content"]}]} if is_text else given


class Function(StrictModel):
    name: str = Field(pattern="^[A-Za-z0-9_.-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(StrictModel):
    type: Literal["function"]
    function: Function


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=4096)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: NumBest = 0
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, bool | int | Annotated[str, Field(max_length=4096)]] = Field({}, max_length=32)
    # These ask for what is done anyway, or are hints
    store: Literal[False] = False
    modalities: list[Literal["text"]] = []
    verbosity: str = ""

    @property
    def prompts(self) -> list[Any]:
        return [self.messages]

    @property
    def has_images(self) -> bool:
        return any(part.image_url for message in self.messages for part in message.content)

    @property
    def num_best(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


B = TypeVar("B", bound=BaseModel)


def validated(kind: type[B], value: Any) -> B:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        param = ".".join(map(str, first["loc"]))[:200]
        if first["type"] == "extra_forbidden":
            raise ApiError(f"{param} is not supported: leave it out", param, code="unsupported_parameter") from None
        raise ApiError(f"{param or 'the body'}: {first['msg']}", param or None) from None


def read_json(data: bytes | str, name: str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"it holds {constant}")

    too_deep = ApiError(f"{name} is nested more than {MAX_DEPTH} deep: flatten it")
    counts = map(data.count, "[{,") if isinstance(data, str) else map(data.count, b"[{,")
    if len(data) > MAX_MARKS // 2 and sum(map(operator.mul, counts, (2, 2, 1))) > MAX_MARKS:
        raise ApiError(f"{name} has too many values: send fewer than {MAX_MARKS // 2:,}, token ids included")
    try:
        value = json.loads(data, parse_constant=refuse)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"{name} is not JSON: {error}") from None
    level, count = [[value]], 0
    prompt = value.get("prompt", value.get("tokens")) if isinstance(value, dict) else None
    prompts = set(map(id, [prompt, *(each for each in prompt if type(each) is list)])) if type(prompt) is list else ()
    for _ in range(MAX_DEPTH + 1):
        if (count := count + sum(len(each) for each in level if id(each) not in prompts)) > MAX_VALUES:
            raise ApiError(f"{name} has more than {MAX_VALUES:,} values: send fewer")
        items = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in items if type(item) in (dict, list)]):
            return value
    raise too_deep


def to_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
