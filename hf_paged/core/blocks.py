"""Blocks: the kinds of layer that fill them, and the pools that count them."""

import heapq
import sys
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

Grow = Callable[[int], int]  # asked for room for n blocks, returns how many there is room for


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass(frozen=True)
class FullAttention:
    """A layer whose tokens attend to all earlier ones."""

    def first_visible(self, position: int) -> int:
        """The earliest position that the token at `position` attends to."""
        return 0

    def max_blocks(self, chunk_tokens: int, block_size: int) -> int:
        """The most blocks that a sequence holds while it computes a chunk of this many tokens."""
        return sys.maxsize


@dataclass(frozen=True)
class SlidingWindow:
    """A layer whose tokens attend to the last `size`, their own included. Older blocks are released."""

    size: int

    def first_visible(self, position: int) -> int:
        return max(0, position - self.size + 1)

    def max_blocks(self, chunk_tokens: int, block_size: int) -> int:
        return ceil_div(self.size + chunk_tokens - 2, block_size) + 1


@dataclass(frozen=True)
class Recurrent:
    """A layer that keeps a state of a fixed size, which is one block. `core/states.py` has its tables."""

    resumes: bool = True  # whether a chunk of several tokens can start from a state, at full speed

    def first_visible(self, position: int) -> int:
        return 0

    def max_blocks(self, chunk_tokens: int, block_size: int) -> int:
        return 1


LayerKind = FullAttention | SlidingWindow | Recurrent
FULL = FullAttention()


def attention_kind(window: int | None) -> LayerKind:
    return SlidingWindow(window) if window else FULL


@dataclass(frozen=True)
class CacheSpec:
    """The layers of one kind form a layer group, which has its own pool and its own block table in every sequence."""

    block_size: int
    kinds: tuple[LayerKind, ...] = (FULL,)  # a recurrent one comes last
    max_blocks: int | None = None  # in use, over all layer groups
    kv_budget: int | None = None  # tokens that a sequence keeps in full-attention layers

    @property
    def recurrent(self) -> Recurrent | None:
        return self.kinds[-1] if isinstance(self.kinds[-1], Recurrent) else None

    def blocks_for(self, num_tokens: int) -> int:
        return ceil_div(num_tokens, self.block_size)

    def held_of_prompt(self, num_tokens: int) -> int:
        """The most of a prompt that is held at once. It is pruned whenever it has passed a budget by half."""
        return min(num_tokens, self.kv_budget * 3 // 2) if self.kv_budget else num_tokens

    def first_visible_block(self, layer_group: int, position: int) -> int:
        """The earliest block that the token at `position` attends to."""
        return self.kinds[layer_group].first_visible(position) // self.block_size

    def min_blocks(self, num_tokens: int) -> list[int]:
        """The fewest blocks of each layer group with which a sequence can reach this length."""
        return [min(self.blocks_for(num_tokens), kind.max_blocks(1, self.block_size)) for kind in self.kinds]


class BlockPool:
    """Reference-counted block ids, and the prefix index: the blocks whose content is known by its hash.

    A block is in use, cached (unused, but still in the index), or free. The pool grows on demand.
    """

    def __init__(self, grow: Grow, max_cached: int = 0) -> None:
        self.grow = grow
        self.max_cached = max_cached  # past this, cached blocks are reused rather than the pool grown
        self.references: list[int] = []
        self.free: list[int] = []  # a heap: low ids first keeps the pool's memory compact
        self.cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.block_of: dict[bytes, int] = {}
        self.hash_of: dict[int, bytes] = {}
        self.num_published = 0

    @property
    def size(self) -> int:
        return len(self.references)

    @property
    def num_in_use(self) -> int:
        return self.size - len(self.free) - len(self.cached)

    def reserve(self, count: int) -> bool:
        """Grow if need be, and say whether `count` blocks can now be allocated."""
        missing = count - len(self.free) - max(0, len(self.cached) - self.max_cached)
        if missing > 0:
            added = range(self.size, self.grow(self.size + missing))
            self.free.extend(added)  # larger than all the others, so the heap stays one
            self.references.extend(0 for _ in added)
        return count <= len(self.free) + len(self.cached)

    def allocate(self) -> int:
        if not self.free:
            self.forget(next(iter(self.cached)))
        block = heapq.heappop(self.free)
        self.references[block] = 1
        return block

    def share(self, block: int) -> int:
        if not self.references[block]:
            del self.cached[block]
        self.references[block] += 1
        return block

    def release(self, block: int) -> None:
        if self.references[block] <= 0:
            raise AssertionError(f"block {block} was released twice")
        self.references[block] -= 1
        if self.references[block] == 0:
            self.cached[block] = None
            if not (self.max_cached and block in self.hash_of):
                self.forget(block)

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self.block_of and block not in self.hash_of:
            self.block_of[digest] = block
            self.hash_of[block] = digest
            self.num_published += 1

    def forget(self, block: int) -> None:
        """Take a block out of the index, because its content is about to change or is no longer wanted."""
        if block in self.hash_of:
            del self.block_of[self.hash_of.pop(block)]
        if block in self.cached:
            del self.cached[block]
            heapq.heappush(self.free, block)

    def compact(self, keep_cached: int) -> dict[int, int]:
        """Shrink to the blocks in use and the newest cached ones. Returns the new id of each block that must move."""
        while len(self.cached) > keep_cached:
            self.forget(next(iter(self.cached)))
        size = self.size - len(self.free)
        outside = [block for block in range(size, self.size) if self.references[block] or block in self.cached]
        moved = dict(zip(outside, (block for block in self.free if block < size), strict=True))
        for old, new in moved.items():
            self.references[new] = self.references[old]
            if old in self.hash_of:
                self.hash_of[new] = self.hash_of.pop(old)
                self.block_of[self.hash_of[new]] = new
        self.cached = OrderedDict.fromkeys(moved.get(block, block) for block in self.cached)
        self.free = []
        del self.references[size:]
        return moved
