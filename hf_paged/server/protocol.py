"""What a request may hold. A field that is not listed here is refused, and null means that one is not set."""

import json
from typing import Annotated, Any, Literal, NoReturn, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

MAX_BODY = 16 << 20  # bytes
MAX_DEPTH = 64
MAX_VALUES = 1 << 16  # beside a prompt's token ids. Each bad one would cost an error of its own
MAX_SAMPLES = 128
MAX_TOP_LOGPROBS = 20

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=0, lt=1 << 31)]
NumBest = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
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
    include_obfuscation: Literal[False] = False


class Schema(StrictModel):
    name: str = ""
    description: str = ""
    value: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool = True  # it is always held


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class Body(StrictModel):
    """What both kinds of request share."""

    model: str | None = None
    max_tokens: Count | None = None
    n: int = Field(1, ge=1, le=MAX_SAMPLES)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: Share | None = None
    seed: int | None = None
    stop: list[Stop] = Field([], max_length=32)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Bias = Field({}, max_length=1024)
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""
    # Not OpenAI's
    top_k: int | None = Field(None, ge=-1, lt=1 << 31)
    min_p: Share | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    min_tokens: Count | None = None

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
    def num_best(self) -> int | None:
        return self.logprobs


class ImageUrl(StrictModel):
    url: str
    detail: Literal["auto"] = "auto"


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
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: dict[str, bool | int | Annotated[str, Field(max_length=4096)]] = Field({}, max_length=32)
    # These ask for what is done anyway, or label the request
    store: Literal[False] = False
    modalities: list[Literal["text"]] = []
    service_tier: Literal["auto", "default"] = "auto"
    metadata: dict[str, str] = {}
    safety_identifier: str = ""
    prompt_cache_key: str = ""

    @property
    def num_best(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


B = TypeVar("B", bound=Body)


def read_body(kind: type[B], data: bytes) -> B:
    try:
        return kind.model_validate(read_json(data, "the body"))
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
    try:
        value = json.loads(data, parse_constant=refuse)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"{name} is not JSON: {error}") from None
    level, count = [[value]], 0
    prompt = value.get("prompt") if isinstance(value, dict) else None
    prompts = set(map(id, [prompt, *(each for each in prompt if type(each) is list)])) if type(prompt) is list else ()
    for _ in range(MAX_DEPTH + 1):
        if (count := count + sum(len(each) for each in level if id(each) not in prompts)) > MAX_VALUES:
            raise ApiError(f"{name} has more than {MAX_VALUES:,} values: send fewer")
        items = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in items if type(item) in (dict, list)]):
            return value
    raise too_deep
