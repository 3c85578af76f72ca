"""Lets the host plan the next step while a GPU still runs this one.

A sequence gets a placeholder for the token that is being chosen. The next step's input is filled in on the device,
and the host learns the tokens only after it has launched that step. A row that ends at EOS so runs one step too many.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from hf_paged.core.types import Sequence
from hf_paged.engine.transfer import Download

OVERLAPPED_DEVICES = {"cuda"}


@dataclass
class Chosen:
    """Tokens on their way from the device."""

    sequences: list[Sequence | None]  # None for a row that must sit the next step out, as its token may be its last
    tokens: Tensor
    accept: Callable[[list[int]], None]

    def __post_init__(self) -> None:
        self._download = Download(self.tokens)
        for index, sequence in enumerate(self.sequences):
            if sequence is not None:
                sequence.tokens.append(-1 - index)

    def settle(self) -> None:
        """The one host sync of a step."""
        (tokens,) = self._download.wait()
        for sequence in self.sequences:
            if sequence is not None:
                sequence.tokens.pop()
        self.accept(tokens.tolist())
