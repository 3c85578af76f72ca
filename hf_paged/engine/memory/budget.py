"""One allocator per device: every model's KV is charged to it, under one budget."""

import functools
import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import psutil
import torch

from hf_paged.options import parse_bytes

HEADROOM = 0.1  # the share of a device, or of a container's limit, that is left for activations and other programs


class MemoryOwner(Protocol):
    """Holds KV memory, and can give back what it does not need now."""

    @property
    def busy(self) -> bool: ...

    def reclaim(self) -> None:
        """Give back idle memory, unless that would mean waiting for another thread."""


class Account:
    """What one model holds on each device, under its own cap."""

    def __init__(self, max_bytes: int | None = None, exempt: bool = False) -> None:
        self.max_bytes = max_bytes
        self.exempt = exempt  # from HF_PAGED_MEMORY: the few blocks of a probe must not be refused
        self.allocations: weakref.WeakSet[Allocation] = weakref.WeakSet()
        self.working_bytes = 0  # what its largest step needs beside the pool
        self.ceilings: dict[torch.device, int] = {}  # for the engine's pool, since it last ran out of memory

    def sharing(self) -> "Account":
        """Return an account for another model, under the same cap."""
        other = Account(self.max_bytes)
        other.allocations = self.allocations
        return other

    def committed(self, device: torch.device | None = None) -> int:
        with _lock:
            return sum(size for c in self.allocations for where, size in c.sizes.items() if device in (None, where))

    def room(self, device: torch.device, under_ceiling: bool = True) -> int:
        spare = spare_bytes(device) if self.exempt else _allocator_room(device)
        ceiling = self.ceilings.get(device) if under_ceiling else None
        caps = [cap - self.committed(device) for cap in (self.max_bytes, ceiling) if cap is not None]
        return min([spare, *caps])

    def stop_growing(self, share: float = 1.0) -> None:
        """Cap the pool at a share of what it holds now."""
        with _lock:
            devices = {device for allocation in self.allocations for device in allocation.unit}
            self.ceilings = {device: int(self.committed(device) * share) for device in devices}


class Allocation:
    """The bytes of one layer group's pool. They stop counting when it is collected."""

    def __init__(self, account: Account, unit: Counter[torch.device]) -> None:
        self.account = account
        self.unit = unit  # the bytes of one block, by device
        self.count = 0
        with _lock:
            account.allocations.add(self)
            _all.allocations.add(self)

    @property
    def sizes(self) -> dict[torch.device, int]:
        return {device: size * self.count for device, size in self.unit.items()}

    def raise_to(self, needed: int, wanted: int, under_ceiling: bool) -> int:
        """Take room for `needed` blocks if it is there, and up to `wanted` from half of what is left."""
        with _lock:
            most = self.count + min(
                self.account.room(device, under_ceiling) // size for device, size in self.unit.items()
            )
            self.count = max(self.count, min(wanted, (needed + most) // 2, most))
            return self.count


def register(owner: MemoryOwner) -> None:
    with _lock:
        _owners.add(owner)


def other_owners(owner: object) -> list[MemoryOwner]:
    with _lock:
        return [other for other in _owners if other is not owner]


def configured_budget() -> int | None:
    text = os.environ.get("HF_PAGED_MEMORY")
    return parse_bytes(text, "HF_PAGED_MEMORY") if text else None


def _allocator_room(device: torch.device) -> int:
    budget = configured_budget()
    spare = spare_bytes(device)
    return spare if budget is None else min(spare, budget - _all.committed(device))


def room_alone(device: torch.device) -> int:
    """What one model could have if all others let go."""
    return _allocator_room(device) + _all.committed(device)


def spare_bytes(device: torch.device) -> int:
    """What the pools may still take. The floor of free memory does not depend on how much they have taken."""
    with _lock:
        held = _all.committed(device)
        working = max(
            (allocation.account.working_bytes for allocation in _all.allocations if allocation.sizes.get(device)),
            default=0,
        )
    # Where memory is short even with no pool, the pools may have half of what is left.
    return min(
        max(free - max(int(total * HEADROOM), working), (free - held) // 2, 0) for free, total in _limits(device)
    )


def _limits(device: torch.device) -> list[tuple[int, int]]:
    """The free and total bytes under each limit. What torch's allocator holds idle counts as free."""
    module = getattr(torch, device.type, None)
    if module is not None and hasattr(module, "mem_get_info"):
        free, total = module.mem_get_info(device)
        return [(free + module.memory_reserved(device) - module.memory_allocated(device), total)]
    host = psutil.virtual_memory()
    limits = [(host.available, host.total), *container_limits(), *process_limits()]
    if device.type == "mps":  # it shares the host's memory, but may use only a part
        total = torch.mps.recommended_max_memory()
        limits.append((total - torch.mps.current_allocated_memory(), total))
    return limits


def container_limits(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> Iterator[tuple[int, int]]:
    """The free and total bytes under each cgroup, v2 or v1, that this process is in. Idle file cache counts as free."""
    try:
        cgroups = _cgroups(root, membership.read_text())
    except OSError:
        return
    for limit_file, usage_file, counts_file, idle_key in cgroups:
        try:
            limit, usage = int(limit_file.read_text()), int(usage_file.read_text())
            counts = dict(line.split() for line in counts_file.read_text().splitlines())
        except (OSError, ValueError):  # no such controller, or "max"
            continue
        yield limit - usage + int(counts.get(idle_key, 0)), limit


@functools.lru_cache(1)  # to make the paths takes longer than to read the files
def _cgroups(root: Path, membership: str) -> list[tuple[Path, Path, Path, str]]:
    paths = {Path(line.split(":", 2)[2].lstrip("/")) for line in membership.splitlines()}
    return [
        (folder / limit, folder / usage, folder / "memory.stat", idle_key)
        for path in {ancestor for own in paths for ancestor in (own, *own.parents)}
        for folder, limit, usage, idle_key in (
            (root / path, "memory.max", "memory.current", "inactive_file"),
            (root / "memory" / path, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        )
    ]


def process_limits() -> Iterator[tuple[int, int]]:
    """The free and total bytes under `ulimit -v` and `ulimit -d`."""
    if psutil.LINUX:
        process = psutil.Process()
        for resource, field in ((psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data")):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield limit - getattr(process.memory_info(), field), limit


def _reset() -> None:
    global _lock, _all, _owners
    _lock, _all, _owners = threading.RLock(), Account(), weakref.WeakSet()


_lock: threading.RLock
_all: Account
_owners: weakref.WeakSet[MemoryOwner]
_reset()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)
