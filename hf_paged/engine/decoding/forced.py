"""Decoding for sequences that a client extends itself, one forward at a time, such as the rows of a cache.

Between forwards they are parked. They keep their blocks until other work needs them, and their tokens for good.
"""

from collections.abc import Callable
from typing import cast

from torch import Tensor

from hf_paged.core.types import Chunk, SequenceGroup
from hf_paged.engine.decoding.updates import Decision, InParts, Park, Update
from hf_paged.engine.request import Decoder, LogitsSlice, Request


class ForcedDecoder(Decoder):
    """Keeps the logits of tokens that the client has chosen, and parks each group once it is computed."""

    def __init__(
        self, groups: list[SequenceGroup], past_lengths: list[int], before_recomputing: Callable[[], Exception | None]
    ) -> None:
        super().__init__(0)
        self.unfinished = dict.fromkeys(groups)
        self.past_lengths: list[int] = past_lengths
        self.before_recomputing = before_recomputing  # gives the error, if lost KV cannot be computed again
        self.logits: dict[tuple[int, int], Tensor] = {}  # by row and position; a recomputation gives some twice

    def start(self, request: Request, max_rows: int) -> list[SequenceGroup]:
        for group in self.unfinished:
            group.batch_key, group.owner = request.batch_key, request.owner
        return list(self.unfinished)

    def check_chunk(self, chunk: Chunk) -> Exception | None:
        return self.before_recomputing() if chunk.start < self.past_lengths[chunk.group.rows[0]] else None

    @classmethod
    def decide(cls, items: list[LogitsSlice], logits: Tensor, in_parts: InParts) -> Decision:
        def finish(tensors: list[Tensor]) -> list[Update]:
            updates: list[Update] = []
            for request, (group, sequence, _, end, count), logit_rows in items:
                decoder = cast(ForcedDecoder, request.decoder)
                for position, index in enumerate(logit_rows, end - count):
                    decoder.logits[group.rows[0], position] = logits[index]
                if end == len(sequence.tokens):
                    del decoder.unfinished[group]
                    updates.append(Park(group))
            return updates

        return Decision([], finish)
