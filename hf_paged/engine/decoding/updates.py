"""What a decoder can decide, and ask the engine to do with a group."""

from collections import abc
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from hf_paged.core.types import Sequence, SequenceGroup

T = TypeVar("T")
R = TypeVar("R")


class Append(NamedTuple):
    group: SequenceGroup
    token: int


class Accept(NamedTuple):
    """Keep so many of the drafts that have just run. An `Append` or a `Finish` follows."""

    group: SequenceGroup
    num_drafts: int


class Fork(NamedTuple):
    """Give each row of a group that goes on a group of its own."""

    group: SequenceGroup
    tokens: dict[int, int]  # by row


class Branch(NamedTuple):
    """As `Fork`, with several given tokens for each row, whose logits are all wanted."""

    group: SequenceGroup
    tokens: dict[int, list[int]]


class Reorder(NamedTuple):
    """Replace the sequences of a group by these `parents`, each with one more token."""

    group: SequenceGroup
    parents: list[int]
    tokens: list[int]


class Finish(NamedTuple):
    group: SequenceGroup
    num_generated: int = 1


class Park(NamedTuple):
    """Finish a group, but let it keep its blocks for a later request."""

    group: SequenceGroup


class Fail(NamedTuple):
    """End the group's whole request."""

    group: SequenceGroup
    error: Exception


Update = Append | Accept | Fork | Branch | Reorder | Finish | Park | Fail


class Decision(NamedTuple):
    """What decoders have chosen on the device. `finish` takes these tensors on the host, and returns the updates.

    With `ahead`, the host may plan and launch the next step before it knows the tokens, which are `tensors[0]`. It
    names the sequence of each token, or None for one that must sit that step out.
    """

    tensors: list[Tensor]
    finish: Callable[[list[Tensor]], list[Update]]
    ahead: Callable[[], list[Sequence | None]] | None = None


class InParts(Protocol):
    def __call__(self, choose: Callable[[abc.Sequence[T]], R], rows: abc.Sequence[T]) -> list[R]:
        """Call `choose` on the rows, in as many parts as memory demands."""
