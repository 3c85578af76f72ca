"""What a client hands to the engine."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from torch import Tensor

from hf_paged.core.types import Chunk, Request
from hf_paged.engine.runner import Context

if TYPE_CHECKING:
    from hf_paged.engine.engine import Engine


@dataclass(eq=False)
class Call:
    """The jobs of one caller. They fail together."""

    jobs: dict["Job", None] = field(default_factory=dict)  # those not finished
    error: BaseException | None = None
    num_generated: int = 0
    num_finished: int = 0


@dataclass(eq=False, kw_only=True)
class Job(Request):
    """A request that knows what to do with its logits."""

    call: Call
    context: Context
    row: int = 0

    def check(self, chunk: Chunk) -> None:
        """Raise if this chunk must not run."""
        limit = self.context.model.max_positions
        if limit is not None and chunk.end > limit:
            raise ValueError(
                f"row {self.row} has grown past the {limit} positions that this model has learned: lower "
                "max_new_tokens, or shorten the prompt"
            )

    def recover(self) -> bool:
        """Make the sequences agree with the job's own record, after a step that was cut short. Say if it has ended."""
        return False

    @classmethod
    def consume(cls, engine: "Engine", jobs: list[Self], chunks: list[Chunk], logits: Tensor) -> None:
        """Take one step's logits for all jobs of this kind. There is one job for each chunk."""
        raise NotImplementedError
