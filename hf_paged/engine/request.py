"""A request, and the decoder that turns its logits into updates."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from hf_paged.core.types import Chunk, Sequence, SequenceGroup
from hf_paged.engine.decoding.updates import Decision, InParts
from hf_paged.engine.forward_batch import BatchKey
from hf_paged.engine.media import Media

FinishReason = Literal["stop", "length"]


@dataclass(eq=False)
class Request:
    """Prompts that are decoded in one way. They fail or are aborted together."""

    prompts: list[list[int]]
    decoder: "Decoder"
    batch_key: BatchKey
    salt: bytes | None = None  # requests with the same salt share prefixes; with None, it shares with no other
    owner: Hashable = field(default_factory=object)  # owners get equal shares of the running batch
    is_streamed: bool = False  # if the user's code runs between its tokens
    is_read_ahead: bool = False  # if that code runs even before its first, as between a pipeline's results
    media: dict[int, Media] = field(default_factory=dict)  # of the prompts that have any, by their index
    adapters: dict[int, int] = field(default_factory=dict)  # likewise, for a model that mixes adapters
    drafter: "Drafter | None" = None  # for a `SampleDecoder`
    max_drafts: int | None = None
    # Written by the engine
    groups: dict[SequenceGroup, None] = field(default_factory=dict)  # those that have not finished
    publishes: bool = True  # whether its blocks go into the prefix index
    num_generated: int = 0
    num_cached: int = 0  # of its first prompt's tokens, once that has ended or forked
    error: BaseException | None = None
    is_done: bool = False

    def new_group(
        self, prompt: list[int], salt: bytes, rows: tuple[int, ...], *outputs: Iterable[int]
    ) -> SequenceGroup:
        """Build a group with one sequence for each of these continuations of a prompt."""
        index = rows[0] // self.decoder.repeats
        media, adapter = self.media.get(index), self.adapters.get(index, 0)
        salt += b"adapter %d" % adapter if adapter else b""
        sequences = [
            Sequence([*prompt, *output], salt, len(prompt), publishes=self.publishes, media=media, adapter=adapter)
            for output in outputs
        ]
        return SequenceGroup(sequences, rows, self.batch_key, self.owner)

    def identity(self, index: int) -> Hashable:
        """Equal for prompts that have the same logits."""
        media = self.media.get(index)
        return media and media.key, self.adapters.get(index, 0), *self.prompts[index]


class DraftSlot(NamedTuple):
    """A decoding row of a planned step, and the most drafts that may follow its token."""

    request: Request
    chunk: Chunk
    room: int


class Drafter(Protocol):
    """Guesses the next tokens of rows."""

    step_share: float  # of the served model's step, that one more draft for all its rows takes

    def chances(self, draft_slots: list[DraftSlot]) -> list[list[float]]:
        """For each draft that it could give a row: the chance that it is right, if those before it are."""

    def draft(self, draft_slots: list[DraftSlot]) -> list[list[int]]:
        """For some of the rows that it was just asked about."""

    def keep_only(self, groups: Container[SequenceGroup]) -> bool:
        """Let go of the memory that it holds for other groups, and say whether it still holds any."""


class LogitsSlice(NamedTuple):
    """Where among the logits of a step those of one chunk lie."""

    request: Request
    chunk: Chunk
    indices: range


class End(NamedTuple):
    length: int
    reason: FinishReason


class Decoder(ABC):
    """Decides what becomes of one request's logits, and keeps the record of its output. It never touches the engine.

    The engine may lose all KV at any moment, so `start` must be able to go on from that record alone.
    """

    repeats = 1  # rows for each prompt
    past_lengths: list[int] | None = None  # of each row, if the request extends sequences that exist already

    def __init__(self, num_rows: int) -> None:
        self.outputs = [array("i") for _ in range(num_rows)]
        self.ends: dict[int, End] = {}  # by row; written before the row's last token

    @abstractmethod
    def start(self, request: Request, max_rows: int) -> list[SequenceGroup]:
        """Return groups for the rows that have not ended. At most `max_rows` identical ones may share a group."""

    def check_chunk(self, chunk: Chunk) -> Exception | None:
        """Return the error that the request ends with, if this chunk must not run."""
        return None

    @classmethod
    @abstractmethod
    def decide(cls, items: list[LogitsSlice], logits: Tensor, in_parts: InParts) -> Decision:
        """Choose for all requests with this type of decoder at once. It may be repeated: only `finish` records."""
