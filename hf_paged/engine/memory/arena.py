"""Rows of bytes that can grow and shrink."""

from typing import Protocol

import psutil
import torch
from torch import Tensor

from hf_paged.core.blocks import ceil_div
from hf_paged.engine.memory.pages import HostReservation, can_map

MAX_RESERVATION = 256 << 30  # so that hundreds of arenas fit in the address space; past it, growing copies


class Arena(Protocol):
    rows: Tensor  # uint8, [count, row_bytes]

    def resize(self, count: int) -> None:
        """Keep the leading rows. Views of the old `rows` must be dropped."""


class MappedArena:
    """Address space that is reserved once and committed as it is written, so growing never copies."""

    def __init__(self, row_bytes: int) -> None:
        self._reserve(max(1, min(psutil.virtual_memory().total, MAX_RESERVATION) // row_bytes), row_bytes)

    def _reserve(self, reserved: int, row_bytes: int) -> None:
        self.pages = HostReservation(reserved * row_bytes)
        self._reserved = self.pages.bytes[: reserved * row_bytes].view(reserved, row_bytes)
        self.rows = self._reserved[:0]

    def resize(self, count: int) -> None:
        if count > len(self._reserved):
            old = self.rows
            self._reserve(2 * count, old.shape[1])
            self._reserved[: len(old)] = old
        if count < len(self.rows):
            page = self.pages.page_size
            self.pages.decommit(ceil_div(count * self.rows.shape[1], page) * page, len(self.pages.bytes))
        self.rows = self._reserved[:count]


class TensorArena:
    """An ordinary tensor, copied when it is resized."""

    def __init__(self, row_bytes: int, device: torch.device, pinned: bool = False) -> None:
        self.rows = torch.empty((0, row_bytes), dtype=torch.uint8, device=device)
        self._pinned = pinned

    def resize(self, count: int) -> None:
        old = self.rows
        self.rows = torch.empty((count, old.shape[1]), dtype=torch.uint8, device=old.device, pin_memory=self._pinned)
        self.rows[: len(old)] = old[:count]


def new_arena(row_bytes: int, device: torch.device, pinned: bool = False, huge_pages: bool = False) -> Arena:
    if can_map(device) and not pinned:
        try:
            arena = MappedArena(row_bytes)
        except OSError:  # overcommit is switched off
            return TensorArena(row_bytes, device)
        if huge_pages:
            arena.pages.use_huge_pages()
        return arena
    return TensorArena(row_bytes, device, pinned)
