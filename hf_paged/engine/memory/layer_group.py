"""The memory behind one layer group's pool: every layer's blocks, each on that layer's device."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from hf_paged.core.blocks import FULL, LayerKind, ceil_div
from hf_paged.engine.cuda.capture import empty_cache
from hf_paged.engine.cuda.transfer import upload
from hf_paged.engine.memory.arena import Arena, TensorArena, new_arena
from hf_paged.engine.memory.budget import Account, Allocation
from hf_paged.engine.memory.pages import can_map
from hf_paged.engine.ranks import World
from hf_paged.errors import is_out_of_memory
from hf_paged.kernels.interface import Backend, BlockType, LayerKV, LayerSpec, StateSpec

HOST = torch.device("cpu")
ALIGNMENT = 64
MIN_GROWTH = 2 << 20  # bytes; each growth reads the free memory
MAX_CACHED = 256 << 20  # of a former pool that torch may keep for reuse; to the system, the headroom is then not free


class Layer(NamedTuple):
    spec: LayerSpec | StateSpec
    backend: Backend
    kind: LayerKind = FULL

    def layout(self, block_size: int) -> list[BlockType]:
        spec = self.spec
        return (
            [BlockType(spec.shape, spec.dtype)]
            if isinstance(spec, StateSpec)
            else self.backend.layout(spec, block_size)
        )


class Part(NamedTuple):
    """Where in an arena's rows one of the tensors of one layer lies."""

    arena: int
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class GroupMemory:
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
        self.grows_exactly = False  # grow by no more than is asked
        self.backs_off = True  # a growth that runs out of memory caps the pool, and raises nothing
        self.size = 0
        self._holds_states = isinstance(layers[0].spec, StateSpec)
        self._parts: list[Part] = []
        self._num_tensors = len(layers[0].layout(block_size))  # of each layer
        widths, devices = self._lay_out(block_size)
        unit: Counter[torch.device] = Counter()
        self.arenas: list[Arena] = []
        for width, device in zip(widths, devices, strict=True):
            unit[HOST if on_host else device] += width
            huge_pages = len(widths) == 1 and len(layers) > 1
            self.arenas.append(self._new_arena(width, device, on_host, huge_pages))
        self.block_bytes = sum(widths)
        self.allocation = Allocation(account, unit)
        copied = any(isinstance(arena, TensorArena) for arena in self.arenas)
        self._copies_to_grow = copied or any(b.contiguous_pool for _, b, _ in layers)
        self._addresses = {
            spec.device: torch.zeros(len(layers), max(2, self._num_tensors), dtype=torch.int64, device=spec.device)
            for spec, backend, _ in layers
            if backend.capturable and not on_host
        }
        self.kv = self._addressed(self._views())

    def grow(self, needed: int) -> int:
        """Make room for `needed` blocks if the budget allows, and return how many there is room for."""
        ahead = max(self.size if self._copies_to_grow else self.size // 16, MIN_GROWTH // self.block_bytes)
        wanted = min(needed if self.grows_exactly else max(needed, self.size + ahead), self.max_blocks or 2**31 // 256)
        if wanted > self.size:
            before = self.size
            try:
                self.resize(self.world.least(self.allocation.raise_to(needed, wanted, under_ceiling=self.backs_off)))
            except Exception as error:
                if not (is_out_of_memory(error) and self.backs_off):
                    raise
                if not self.on_host:  # nothing would lift the cap of a swap space
                    self.allocation.account.stop_growing()
            if self.world.least(self.size) == before:
                self.resize(before)  # some arenas, or some ranks, may have grown
        return self.size

    def resize(self, size: int) -> None:
        """If this fails, the blocks below both the old and the new size stay usable."""
        if size != self.size or any(len(arena.rows) != size for arena in self.arenas):
            self.kv, outgrown = [], self.size * self.block_bytes
            self.size = min(self.size, size)
            try:
                for arena in self.arenas:
                    if len(arena.rows) != size:
                        arena.resize(size)
                self.size = size
            finally:
                self.allocation.count = self.size
                self.kv = self._addressed(self._views())
            if outgrown >= MAX_CACHED and any(device.type == "cuda" for device in self.allocation.unit):
                empty_cache()
        self.allocation.count = size

    def copy_to(self, target: "GroupMemory", sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy whole blocks, within a pool or between it and its swap space."""
        if all(arena.rows.is_cpu for arena in (*self.arenas, *target.arenas)) and len(self.arenas) == 1:
            for source, block in zip(sources, targets, strict=True):
                target.arenas[0].rows[block] = self.arenas[0].rows[source]
            return
        if target is not self:
            self._swap(target, sources, targets)
            return
        for part in _independent_runs(sources, targets):
            indices = {device: upload([sources[part], targets[part]], device) for device in self.allocation.unit}
            if self.on_host or self._holds_states or len(self.arenas) < len(self._parts):
                for rows in (arena.rows for arena in self.arenas):
                    rows.index_copy_(0, indices[rows.device][1], rows.index_select(0, indices[rows.device][0]))
                continue
            pools = defaultdict(list)
            for layer, kv in zip(self.layers, self.kv, strict=True):
                pools[layer.backend, layer.spec.device].append(kv)
            for (backend, device), kvs in pools.items():
                backend.copy_blocks(kvs, *indices[device])

    def _swap(self, target: "GroupMemory", sources: Sequence[int], targets: Sequence[int]) -> None:
        """The pool's side is gathered or scattered on its device. Each run of swap blocks is one direct transfer."""
        pool, swap = (target, self) if self.on_host else (self, target)
        pool_blocks, swap_blocks = (targets, sources) if self.on_host else (sources, targets)
        indices = {device: upload(pool_blocks, device) for device in pool.allocation.unit}
        for own, spare in zip((a.rows for a in pool.arenas), (a.rows for a in swap.arenas), strict=True):
            if self.on_host:
                staged = own.new_empty(len(sources), own.shape[1])
                for part, blocks in _runs(swap_blocks):
                    staged[part].copy_(spare[blocks], non_blocking=own.is_cuda)
                own.index_copy_(0, indices[own.device], staged)
            else:
                staged = own.index_select(0, indices[own.device])
                for part, blocks in _runs(swap_blocks):
                    spare[blocks].copy_(staged[part], non_blocking=own.is_cuda)
        for device in indices:  # the host may move the swap space next, and it times this copy
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()

    def _addressed(self, views: list[LayerKV]) -> list[LayerKV]:
        """Write where the pools now lie into the tables through which captured kernels find them."""
        if not self._addresses:
            return views
        for device, table in self._addresses.items():
            table.copy_(upload([[pool.data_ptr() for pool in kv] for kv in views], device, torch.int64))
        tables = [self._addresses.get(layer.spec.device) for layer in self.layers]
        return [
            LayerKV(kv.keys, kv.values, kv.scales, None if table is None else table[index])
            for index, (kv, table) in enumerate(zip(views, tables, strict=True))
        ]

    def _lay_out(self, block_size: int) -> tuple[list[int], list[torch.device]]:
        """Fill in the parts, and return the bytes in a row of each arena, and its device."""
        widths: list[int] = []
        devices: list[torch.device] = []
        for layer in self.layers:
            spec = layer.spec
            # A mapped row holds a block of all layers, so that one copy moves it. An arena that is copied to grow
            # holds one tensor, so that growing needs little spare memory.
            together = can_map(spec.device) and not layer.backend.contiguous_pool
            for shape, dtype in layer.layout(block_size):
                if not (together and devices[-1:] == [spec.device]):
                    widths.append(0)
                    devices.append(spec.device)
                self._parts.append(Part(len(widths) - 1, widths[-1], shape, dtype))
                size = math.prod(shape) * dtype.itemsize
                widths[-1] += ceil_div(size, ALIGNMENT) * ALIGNMENT if together else size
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
        if self._holds_states:
            return [LayerKV(states, states) for states in views]
        return [LayerKV(*views[start : start + self._num_tensors]) for start in range(0, len(views), self._num_tensors)]


def _runs(blocks: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Each run of consecutive ids: where it is in the list, and its ids."""
    start = 0
    for end in range(1, len(blocks) + 1):
        if end == len(blocks) or blocks[end] != blocks[end - 1] + 1:
            yield slice(start, end), slice(blocks[start], blocks[end - 1] + 1)
            start = end


def _independent_runs(sources: Sequence[int], targets: Sequence[int]) -> Iterator[slice]:
    """Split copies, in order, into runs that may each be done all at once."""
    start, read, written = 0, set[int](), set[int]()
    for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
        if source in written or target in written or target in read:
            yield slice(start, index)
            start, read, written = index, set(), set()
        read.add(source)
        written.add(target)
    yield slice(start, None)
