"""The memory behind one group's pool: every layer's blocks, each on that layer's device."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from hf_paged.engine.arena import Arena, TensorArena, new_arena
from hf_paged.engine.memory import Account, Charge
from hf_paged.engine.pages import can_map
from hf_paged.engine.world import World
from hf_paged.kernels.interface import Backend, LayerKV, LayerSpec

HOST = torch.device("cpu")
ALIGNMENT = 64
MIN_GROWTH = 2 << 20  # bytes; each growth reads the free memory


class Layer(NamedTuple):
    spec: LayerSpec
    backend: Backend
    window: int | None = None


class Part(NamedTuple):
    """Where in an arena's rows the keys or the values of one layer lie."""

    arena: int
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Storage:
    """With `on_host`, it is swap space: the same rows, in host memory."""

    def __init__(
        self,
        layers: Sequence[Layer],
        block_size: int,
        account: Account,
        world: World,
        max_blocks: int | None = None,
        on_host: bool = False,
    ) -> None:
        self.layers = layers
        self.world = world
        self.max_blocks = max_blocks
        self.on_host = on_host
        self.frugal = False  # grow by no more than is asked
        self.size = 0
        self._parts: list[Part] = []
        widths, devices = self._lay_out(block_size)
        unit: Counter[torch.device] = Counter()
        self.arenas: list[Arena] = []
        for width, device in zip(widths, devices, strict=True):
            unit[HOST if on_host else device] += width
            huge_pages = len(widths) == 1 and len(layers) > 1
            self.arenas.append(self._new_arena(width, device, on_host, huge_pages))
        self.block_bytes = sum(widths)
        self.charge = Charge(account, unit)
        copied = any(isinstance(arena, TensorArena) for arena in self.arenas)
        self._copies_to_grow = copied or any(b.contiguous_pool for _, b, _ in layers)
        self.kv = self._views()

    def grow(self, needed: int) -> int:
        """Make room for `needed` blocks if the budget allows, and return how many there is room for."""
        ahead = max(self.size if self._copies_to_grow else self.size // 16, MIN_GROWTH // self.block_bytes)
        wanted = min(needed if self.frugal else max(needed, self.size + ahead), self.max_blocks or 2**31 // 256)
        if wanted > self.size:
            self.resize(self.world.least(self.charge.raise_to(needed, wanted)))
        return self.size

    def resize(self, size: int) -> None:
        """If this fails, the blocks below both the old and the new size stay usable."""
        if size != self.size:
            self.kv = []
            self.size = min(self.size, size)
            try:
                for arena in self.arenas:
                    arena.resize(size)
                self.size = size
            finally:
                self.charge.count = self.size
                self.kv = self._views()
        self.charge.count = size

    def copy_to(self, target: "Storage", sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy whole blocks, within a storage or between it and its swap space."""
        if all(arena.rows.is_cpu for arena in (*self.arenas, *target.arenas)) and len(self.arenas) == 1:
            for source, block in zip(sources, targets, strict=True):
                target.arenas[0].rows[block] = self.arenas[0].rows[source]
            return
        # The pool's side is gathered or scattered on its device. Swap space is pinned, and its blocks are mostly
        # consecutive, so each run of them is one direct transfer.
        indices = torch.tensor([sources, targets], device=HOST)
        on = {device: indices.to(device) for device in (*self.charge.unit, *target.charge.unit)}
        for old, new in zip((a.rows for a in self.arenas), (a.rows for a in target.arenas), strict=True):
            if self.on_host and target is not self:
                staged = new.new_empty(len(sources), new.shape[1])
                for part, blocks in _runs(sources):
                    staged[part] = old[blocks]
            else:
                staged = old.index_select(0, on[old.device][0])
            if target.on_host and target is not self:
                for part, blocks in _runs(targets):
                    new[blocks] = staged[part]
            else:
                new.index_copy_(0, on[new.device][1], staged)

    def _lay_out(self, block_size: int) -> tuple[list[int], list[torch.device]]:
        """Fill in the parts, and return the bytes in a row of each arena, and its device."""
        widths: list[int] = []
        devices: list[torch.device] = []
        for spec, backend, _ in self.layers:
            # A mapped row holds a block of all layers, so that one copy moves it. An arena that is copied to grow
            # holds one tensor, so that growing needs little spare memory.
            together = can_map(spec.device) and not backend.contiguous_pool
            for shape in backend.block_shapes(spec, block_size):
                if not (together and devices[-1:] == [spec.device]):
                    widths.append(0)
                    devices.append(spec.device)
                self._parts.append(Part(len(widths) - 1, widths[-1], shape, spec.dtype))
                size = math.prod(shape) * spec.dtype.itemsize
                widths[-1] += -(-size // ALIGNMENT) * ALIGNMENT if together else size
        return widths, devices

    def _new_arena(self, width: int, device: torch.device, on_host: bool, huge_pages: bool) -> Arena:
        return new_arena(width, HOST if on_host else device, on_host and device.type == "cuda", huge_pages)

    def _views(self) -> list[LayerKV]:
        views = [
            self.arenas[arena]
            .rows[:, offset : offset + math.prod(shape) * dtype.itemsize]
            .view(dtype)
            .unflatten(1, shape)
            for arena, offset, shape, dtype in self._parts
        ]
        return [LayerKV(*pair) for pair in zip(views[::2], views[1::2], strict=True)]


def _runs(blocks: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Each run of consecutive ids: where it is in the list, and its ids."""
    start = 0
    for end in range(1, len(blocks) + 1):
        if end == len(blocks) or blocks[end] != blocks[end - 1] + 1:
            yield slice(start, end), slice(blocks[start], blocks[end - 1] + 1)
            start = end
