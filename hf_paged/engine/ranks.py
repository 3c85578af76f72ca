"""Keeps the ranks of a tensor-parallel model in step. The clock, free memory and randomness enter scheduling here.

Every rank runs the same deterministic scheduler, so no plan is sent. Ranks exchange only what could make them differ,
and compare each plan before its forward, since collectives of different shapes hang or corrupt memory.
"""

import math
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from hashlib import sha256
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from hf_paged.errors import PagedError

T = TypeVar("T")

TIMEOUT_SECONDS = 300.0
HEADER_BYTES = 8
MESSAGE_BYTES = 1024  # a longer message takes a second round
FAILURE = "a failure"


def rank_timeout() -> timedelta:
    text = os.environ.get("HF_PAGED_RANK_TIMEOUT") or str(TIMEOUT_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError(f"HF_PAGED_RANK_TIMEOUT must be a positive number of seconds, not {text!r}")
    return timedelta(seconds=seconds)


class World:
    """A single process, which always agrees with itself. `Ranks` is the same for several."""

    size = 1

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        return [value]

    def agree(self, what: str, describe: Callable[[], object]) -> None:
        """Raise on every rank unless all describe `what` alike."""

    def report(self, error: BaseException) -> None:
        """Tell the others of a failure. Ranks can go on only if all of them have had it."""

    def bounded(self) -> AbstractContextManager[None]:
        """In here, a forward does not wait long for a rank that has stopped."""
        return nullcontext()

    def any(self, value: T | None) -> T | None:
        """The value of the first rank that has one."""
        return next((other for other in self.gather(value) if other), None)

    def least(self, value: int) -> int:
        return min(self.gather(value))

    def first(self, value: T) -> T:
        return self.gather(value)[0]

    def draw_seed(self) -> int:
        """One draw from torch's generator, so that `torch.manual_seed` decides every sample."""
        return self.first(int(torch.randint(2**62, (), device="cpu")))

    def first_tensors(self, tensors: list[Tensor]) -> list[Tensor]:
        """The first rank's host tensors."""
        return tensors

    def agree_on_drops(self, dropped: list[T], held: Callable[[], Iterable[T]]) -> list[T]:
        """Those of the `dropped` items that may go now, in the order in which every rank lets them go."""
        return dropped


class Ranks(World):
    """The processes of `group`, which carries the model's own collectives on `device`.

    Once they have lost step, `agree` raises for good, so no forward runs. All else acts alone, so cleaning up works.
    """

    def __init__(self, group: Any, device: torch.device) -> None:
        self.members = dist.get_process_group_ranks(group)
        self.size = len(self.members)
        self._timeout = rank_timeout()
        self._model_backend = group._get_backend(device)
        # A group of our own: its messages stay on the host, and cannot be mistaken for the model's.
        self._group = dist.new_group(self.members, self._timeout, "gloo", use_local_synchronization=True)
        self._lock = threading.Lock()
        self._lost: str | None = None

    def gather(self, value: T) -> list[T]:
        return self._exchange("scheduling", value)

    def agree(self, what: str, describe: Callable[[], object]) -> None:
        self._raise_if_lost()
        digests = self._exchange(what, sha256(repr(describe()).encode()).digest())
        if others := [rank for rank, digest in zip(self.members, digests, strict=True) if digest != digests[0]]:
            raise PagedError(
                f"ranks {self.members[0]} and {others[0]} of this sharded model differ in {what}: make the same "
                "calls with the same arguments on every rank, from one thread"
            )

    def report(self, error: BaseException) -> None:
        summary = f"{type(error).__name__}: {error}"[:300]
        if not isinstance(error, Exception):  # Ctrl-C must not wait for anybody
            self._lost = self._lost or f"this rank was interrupted by {type(error).__name__}"
            return
        try:
            summaries = self._exchange(FAILURE, summary)
        except PagedError:
            return
        if len({text.partition(":")[0] for text in summaries}) > 1:
            self._lost = f"they failed in different ways: {'; '.join(summaries)}"

    def first_tensors(self, tensors: list[Tensor]) -> list[Tensor]:
        return [torch.from_numpy(array) for array in self.first([tensor.numpy() for tensor in tensors])]

    def agree_on_drops(self, dropped: list[T], held: Callable[[], Iterable[T]]) -> list[T]:
        """Finalizers run at a different time on each rank, so what all ranks hold stays until all have dropped it."""
        mine, common = set(dropped), list(held())
        everywhere = set.intersection(*self.gather({index for index, item in enumerate(common) if item in mine}))
        return [*mine.difference(common), *(common[index] for index in sorted(everywhere))]

    @contextmanager
    def bounded(self) -> Iterator[None]:
        """Transformers gives the model's collectives two hours."""
        backend, before = self._model_backend, self._model_backend.options._timeout
        set_timeout = getattr(backend, "set_timeout", None) or backend._set_default_timeout
        set_timeout(min(before, self._timeout))
        try:
            yield
        finally:
            set_timeout(before)

    def _exchange(self, topic: str, value: T) -> list[T]:
        with self._lock:
            if self._lost:
                return [value]
            try:
                messages = [pickle.loads(data) for data in self._all_gather(pickle.dumps((topic, value)))]
            except RuntimeError as error:
                self._lost = (
                    f"one has died, or has not answered in {self._timeout.total_seconds():g} s "
                    f"(HF_PAGED_RANK_TIMEOUT): {error}"
                )
            else:
                if any(other != topic for other, _ in messages):
                    self._lost = "; ".join(
                        f"rank {rank} failed with {detail}" if other == FAILURE else f"rank {rank} is at {other}"
                        for rank, (other, detail) in zip(self.members, messages, strict=True)
                    )
            self._raise_if_lost()
            return [detail for _, detail in messages]

    def _all_gather(self, data: bytes) -> list[bytes]:
        """As `all_gather_object`, but in one round for the short messages of a step."""
        framed = len(data).to_bytes(HEADER_BYTES, "little") + data
        frames = self._all_gather_exactly(framed, MESSAGE_BYTES)
        ends = [HEADER_BYTES + int.from_bytes(frame[:HEADER_BYTES], "little") for frame in frames]
        if max(ends) > MESSAGE_BYTES:
            frames = self._all_gather_exactly(framed, max(ends))
        return [frame[HEADER_BYTES:end] for frame, end in zip(frames, ends, strict=True)]

    def _all_gather_exactly(self, data: bytes, size: int) -> list[bytes]:
        with torch.inference_mode(False):  # gloo's threads write the results, and are not in the caller's mode
            mine = torch.frombuffer(bytearray(data[:size].ljust(size)), dtype=torch.uint8)
            everyone = [torch.empty_like(mine) for _ in self.members]
            dist.all_gather(everyone, mine, self._group)
        return [tensor.numpy().tobytes() for tensor in everyone]

    def _raise_if_lost(self) -> None:
        if self._lost:
            raise PagedError(f"the ranks of this sharded model have lost step, so restart them all: {self._lost}")
