"""The plain data that the scheduler works on and hands to the runner."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

NO_BLOCK = -1


@dataclass(frozen=True)
class CacheSpec:
    """Layers are grouped by window, and each group has its own pool and its own block table in every sequence."""

    block_size: int
    windows: tuple[int | None, ...] = (None,)
    max_blocks: int | None = None  # in use, over all groups
    kv_budget: int | None = None  # tokens that a sequence keeps in full-attention groups

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def first_visible_block(self, group: int, position: int) -> int:
        """The earliest block that the token at `position` attends to."""
        window = self.windows[group]
        return max(0, position - window + 1) // self.block_size if window else 0

    def min_blocks(self, num_tokens: int) -> list[int]:
        """The fewest blocks of each group with which a sequence can reach this length."""
        whole = self.blocks_for(num_tokens)
        return [min(whole, self.blocks_for(window - 1) + 1) if window else whole for window in self.windows]


@dataclass(eq=False, slots=True)
class Sequence:
    """Known tokens, and the blocks that hold those computed so far. A step closes the gap between the two."""

    tokens: list[int]
    salt: bytes | None  # stands for all else that its KV depends on; None keeps it out of the prefix index
    num_prompt_tokens: int = 0
    num_wanted: int = 1  # logits are wanted for this many of the last tokens
    num_computed: int = 0
    num_evicted: int = 0  # a token's place in a full-attention table is its position less this
    publishes: bool = True  # whether its new blocks go into the prefix index; it may still find others' there
    num_hashed: int = 0  # leading blocks already offered to the prefix index
    hashes: list[bytes] = field(default_factory=list)
    tables: list[list[int]] = field(default_factory=list)  # one per group; empty while it holds no blocks
    block_scores: list[float] = field(default_factory=list)  # of its leading blocks, under a KV budget

    def copy(self) -> "Sequence":
        """A copy that refers to the same blocks. `BlockTables.fork` also counts the references."""
        return replace(
            self,
            tokens=self.tokens[:],
            hashes=self.hashes[:],
            tables=[table[:] for table in self.tables],
            block_scores=self.block_scores[:],
        )


@dataclass(eq=False)
class Request:
    """The unit of admission and preemption: one sequence, or all the beams of one prompt."""

    sequences: list[Sequence]
    context: Hashable = None  # only requests with equal contexts share a step
    swapped: bool = False  # its tables point into the swap space
    started: bool = False

    @property
    def ready(self) -> bool:
        return all(sequence.num_computed == len(sequence.tokens) for sequence in self.sequences)


class Chunk(NamedTuple):
    """Run `sequence.tokens[start:end]` through the model."""

    request: Request
    sequence: Sequence
    start: int
    end: int

    @property
    def num_logits(self) -> int:
        first_wanted = len(self.sequence.tokens) - self.sequence.num_wanted
        return max(0, self.end - max(self.start, first_wanted))


class MoveKind(Enum):
    COPY = auto()
    SWAP_OUT = auto()
    SWAP_IN = auto()
    MAP = auto()  # these two put memory behind a block and take it away, where sequences are contiguous
    UNMAP = auto()


class Move(NamedTuple):
    kind: MoveKind
    group: int
    source: int
    target: int


class Prune(NamedTuple):
    """Pack the best `num_kept` of the `num_tokens` in `sources` into `targets`, which may overlap them."""

    group: int
    sources: tuple[int, ...]
    targets: tuple[int, ...]
    num_tokens: int
    num_kept: int


@dataclass(frozen=True)
class StepPlan:
    moves: tuple[Move | Prune, ...]  # to be done in order, before the forward
    chunks: tuple[Chunk, ...]
    stuck: Request | None = None  # has the pool to itself and still cannot take one more token


@dataclass
class Counters:
    peak_blocks: int = 0
    peak_running: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    swapped_blocks: int = 0
