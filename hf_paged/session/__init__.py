"""The one layer under every front end: a model and its tokenizer, from prompts and settings to tokens and text."""

from hf_paged.engine.decoding.logprobs import Logprob
from hf_paged.engine.request import FinishReason
from hf_paged.session.batch import RowBatch, RowInput
from hf_paged.session.prompts import TokenIds
from hf_paged.session.results import Completion, Score
from hf_paged.session.row import Row
from hf_paged.session.session import Session
from hf_paged.session.stream import Delta, Stream
from hf_paged.session.text import StopTexts

__all__ = [
    "Completion",
    "Delta",
    "FinishReason",
    "Logprob",
    "Row",
    "RowBatch",
    "RowInput",
    "Score",
    "Session",
    "StopTexts",
    "Stream",
    "TokenIds",
]
