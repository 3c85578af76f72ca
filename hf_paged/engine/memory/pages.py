"""Address space that is reserved once, and given memory page by page. The CPU pool and vAttention both stand on it."""

import mmap
import sys
from contextlib import suppress
from typing import Protocol

import torch
from torch import Tensor

from hf_paged.core.blocks import ceil_div
from hf_paged.engine.memory.budget import process_limits
from hf_paged.engine.memory.cuda_pages import CudaReservation

MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on
MADV_POPULATE_WRITE = 23


class Reservation(Protocol):
    """Offsets are multiples of `page_size`. The reservation lasts as long as any view of `bytes` does."""

    bytes: Tensor  # uint8, a whole number of pages
    page_size: int

    def commit(self, start: int, end: int) -> None:
        """Put memory behind these bytes. Pages that already have some keep their content."""

    def decommit(self, start: int, end: int) -> None:
        """Hand the memory behind these bytes back to the system."""


class HostReservation:
    """Here a first write commits a page too, so `commit` only saves the page faults."""

    page_size = mmap.PAGESIZE

    def __init__(self, size: int) -> None:
        # Private, because a shared mapping keeps its pages. It is never closed: the tensors keep it alive.
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
        self._mapping = mmap.mmap(-1, ceil_div(size, self.page_size) * self.page_size, flags=flags)
        self.bytes = torch.frombuffer(self._mapping, dtype=torch.uint8)

    def commit(self, start: int, end: int) -> None:
        with suppress(OSError):  # Linux has it from 5.14 on
            self._mapping.madvise(MADV_POPULATE_WRITE, start, end - start)

    def decommit(self, start: int, end: int) -> None:
        if start < end:
            self._mapping.madvise(mmap.MADV_DONTNEED, start, end - start)

    def use_huge_pages(self, wanted: bool = True) -> None:
        """Fewer faults and TLB misses, at the price of committing 2 MiB at a time."""
        with suppress(OSError):  # this kernel has none
            self._mapping.madvise(mmap.MADV_HUGEPAGE if wanted else mmap.MADV_NOHUGEPAGE)


def can_map(device: torch.device) -> bool:
    """A reservation would use up a limit on the address space, so there is none under such a limit."""
    return device.type == "cpu" and sys.platform == "linux" and not any(process_limits())


def reserve(size: int, device: torch.device) -> Reservation:
    """For sparse use. Raises `OSError` where the platform cannot do it."""
    if device.type == "cuda":
        return CudaReservation(size, device)
    if not can_map(device):
        raise OSError("it takes a CUDA device, or a CPU under Linux with neither `ulimit -v` nor `ulimit -d` set")
    reservation = HostReservation(size)
    reservation.use_huge_pages(False)
    return reservation
