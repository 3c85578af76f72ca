"""The plain data that the scheduler works on and hands to the model runner."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol

NO_BLOCK = -1


class Digestible(Protocol):
    def digest(self, start: int, end: int) -> bytes:
        """Stands for all that the model is given at these places, beside their tokens."""


@dataclass(eq=False, slots=True)
class Sequence:
    """Known tokens, and the blocks that hold those computed so far. A step closes the gap between the two."""

    tokens: list[int]
    salt: bytes | None  # a digest of all else that its KV depends on; None keeps it out of the prefix index
    num_prompt_tokens: int = 0
    num_wanted: int = 1  # logits are wanted for this many of the last tokens
    num_computed: int = 0
    num_evicted: int = 0  # a token's place in a full-attention table is its position less this
    publishes: bool = True  # whether its new blocks go into the prefix index; it may still find others' there
    num_hashed: int = 0  # leading blocks already offered to the prefix index
    hashes: list[bytes] = field(default_factory=list)
    tables: list[list[int]] = field(default_factory=list)  # one per layer group; empty while it holds no blocks
    block_scores: list[tuple[float, ...]] = field(default_factory=list)  # of its leading blocks, in each layer
    media: Digestible | None = None  # the images or other embeddings in its prompt
    adapter: int = 0  # which of the model's choices of adapters it runs with
    drafts: tuple[int, ...] = ()  # guesses at the next tokens. They count only in a chunk that ends past `tokens`


@dataclass(eq=False)
class SequenceGroup:
    """The unit of admission and preemption: one sequence, or all the beams of one prompt."""

    sequences: list[Sequence]
    rows: tuple[int, ...] = (0,)  # of its request. Several rows share one sequence until their prompt is computed
    batch_key: Hashable = None  # only groups with equal keys share a step
    owner: Hashable = None  # the caller; owners get equal shares of the running batch
    swapped: bool = False  # its tables point into the swap space
    started: bool = False
    num_cached: int = 0  # the tokens that it found in the prefix cache when it started


class Chunk(NamedTuple):
    """Run a sequence's tokens `start:end` through the model, and compute the logits of the last `num_logits`."""

    group: SequenceGroup
    sequence: Sequence
    start: int
    end: int
    num_logits: int

    @property
    def has_drafts(self) -> bool:
        return self.end > len(self.sequence.tokens)


class MoveKind(Enum):
    COPY = auto()
    SWAP_OUT = auto()
    SWAP_IN = auto()
    MAP = auto()  # these two put memory behind a block and take it away, where sequences are contiguous
    UNMAP = auto()


class Move(NamedTuple):
    kind: MoveKind
    layer_group: int
    source: int
    target: int


class Prune(NamedTuple):
    """Pack the best `num_kept` of the `num_tokens` in `sources` into `targets`, which may overlap them."""

    layer_group: int
    sources: tuple[int, ...]
    targets: tuple[int, ...]
    num_tokens: int
    num_kept: int


class Evict(NamedTuple):
    """Drop each layer's worst block, so that the last but one of `blocks` is free."""

    layer_group: int
    blocks: tuple[int, ...]
    scores: list[tuple[float, ...]]  # the sequence's own `block_scores`, to be kept up to date


Edit = Move | Prune | Evict


@dataclass(frozen=True)
class StepPlan:
    moves: tuple[Edit, ...]  # to be done in order, before the forward
    chunks: tuple[Chunk, ...]
    stuck: SequenceGroup | None = None  # has the pool to itself and still cannot take one more token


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
    steps: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
