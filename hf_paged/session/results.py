"""What the text API returns beyond text."""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict


class TopLogprob(TypedDict):
    token_id: int
    token: str
    logprob: float


@dataclass(frozen=True)
class Completion:
    """One completion with its details. Log-probabilities are of the model's own distribution, before any processor."""

    text: str | None  # None after an error
    token_ids: list[int]  # with the EOS token, if there was one
    prompt_tokens: int
    finish_reason: Literal["stop", "length", "error"]
    logprobs: list[float] | None = None  # one for each token
    top_logprobs: list[list[TopLogprob]] | None = None  # for each token, the likeliest ones at its place
    error: str | None = None


@dataclass(frozen=True)
class Score:
    """How likely a continuation is after its context."""

    logprob: float
    token_logprobs: list[float]
    is_greedy: bool  # whether each of its tokens is the likeliest


class Column(list[Any]):
    """A dataset's new column. It tells Arrow its type, which a batch with no error, or only errors, would not show."""

    has_details = is_nested = False

    def __arrow_array__(self, type: Any = None) -> Any:
        import pyarrow as pa  # which is the caller

        integer, real, text = pa.int64(), pa.float64(), pa.string()
        top = pa.struct({"token_id": integer, "token": text, "logprob": real})
        fields = {"text": text, "token_ids": pa.list_(integer), "prompt_tokens": integer, "finish_reason": text}
        fields |= {"logprobs": pa.list_(real), "top_logprobs": pa.list_(pa.list_(top)), "error": text}
        kind = pa.struct(fields) if self.has_details else text
        return pa.array(list(self), type or (pa.list_(kind) if self.is_nested else kind))
