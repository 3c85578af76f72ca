"""Notices when the values of a model's tensors have changed, cheaply enough to ask at every call.

It sees every write that torch tracks, every optimizer step, and any other edit of a whole row or column.
"""

import functools
import hashlib
import math
import operator
import os
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from hf_paged.patches.foreign import global_hook_tables, hook_tables
from hf_paged.patches.inventory import Inventory

PLAIN_TENSORS = (nn.Parameter, Tensor)


@dataclass(frozen=True, eq=False)
class Fingerprint:
    digest: bytes
    storages: list[Any]  # weak references: a new storage may lie where a freed one did, but is another object
    buffer_addresses: list[int]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fingerprint):
            return NotImplemented
        return self.digest == other.digest and all(map(operator.is_, self.storages, other.storages))

    def __hash__(self) -> int:
        return hash(self.digest)


class StepCounter:
    """Counts the optimizer steps on some parameters. Fused optimizers leave a tensor's version as it is."""

    def __init__(self) -> None:
        self.count = 0
        self.ids: set[int] = set()
        _hook_optimizers()
        _counters.add(self)


_counters: weakref.WeakSet[StepCounter] = weakref.WeakSet()


@functools.cache
def _hook_optimizers() -> None:
    def count_step(optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling():  # a compiled step writes through tracked operations
            for counter in list(_counters):
                stepped = map(id, chain.from_iterable(group["params"] for group in optimizer.param_groups))
                counter.count += not counter.ids.isdisjoint(stepped)

    register_optimizer_step_post_hook(count_step)


def parameters(modules: Iterable[nn.Module]) -> list[Tensor]:
    return [tensor for module in modules for tensor in module._parameters.values() if tensor is not None]


def buffers(modules: Iterable[nn.Module]) -> list[Tensor]:
    return [tensor for module in modules for tensor in module._buffers.values() if tensor is not None]


def layouts(modules: list[nn.Module]) -> list[Any]:
    """All about the parameters but their values and addresses. A model may regrow its buffers as it runs."""
    return [
        (type(p), p.dtype, p.device, p.shape, p.layout == torch.strided and p.stride()) for p in parameters(modules)
    ]


class Placement:
    """Follows the addresses of a model's parameters, and the number of its hooks, from step to step.

    So a change that another thread makes during a call is noticed, even if it is undone before the next.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self.num_moves = 0
        self._tables = [module._parameters.values() for module in modules if module._parameters]
        self._hooks = [*global_hook_tables(), *(table for module in modules for table in hook_tables(module))]
        self._addresses: list[int] = []
        self._buffers: list[int] = []

    def note_buffers(self, addresses: list[int]) -> None:
        """These are looked at once a call, since some forwards replace their buffers at each step."""
        if addresses != self._buffers:
            self._buffers, self._addresses = addresses, self._addresses[:]

    def read(self) -> list[int]:
        """Returns the very same list for as long as nothing has moved."""
        tensors = list(chain.from_iterable(self._tables))
        addresses = [tensor.data_ptr() if type(tensor) is nn.Parameter else id(tensor) for tensor in tensors]
        addresses.append(sum(map(len, self._hooks)))
        if addresses != self._addresses:
            self.num_moves += 1
            self._addresses = addresses
        return self._addresses


def take(inventories: list[Inventory], steps: StepCounter) -> Fingerprint:
    modules = [module for inventory in inventories for module in inventory.modules]
    weights = parameters(modules)
    loose = [tensor for inventory in inventories for tensor in inventory.tensors]
    steps.ids = set(map(id, (*weights, *loose)))
    digest, samples = hashlib.sha256(), defaultdict(list)
    try:
        with torch.no_grad():
            tracked, others = list(_dense(weights + loose)), list(_dense(buffers(modules)))
            # Some buffers are rewritten with the same values by every forward, so their versions say nothing.
            versions = [0 if tensor.is_inference() else tensor._version for tensor in tracked]
            # Tied weights are read once.
            distinct = {(tensor.data_ptr(), tensor.shape): tensor for tensor in tracked + others}
            for tensor in distinct.values():
                for part in (sample(tensor), *_row_sums(tensor)) if tensor.is_inference() else (sample(tensor),):
                    samples[part.device, part.dtype].append(part)
            by_device = defaultdict(list)
            for (device, _), parts in samples.items():
                by_device[device].append(torch.cat(parts).view(torch.uint8))
            for parts in by_device.values():
                digest.update(torch.cat(parts).cpu().numpy().data)
            for array in chain.from_iterable(inventory.arrays for inventory in inventories):
                digest.update(array.tobytes())
            digest.update(repr((steps.count, versions, [address for address, _ in distinct])).encode())
            storages = [weakref.ref(tensor.untyped_storage()) for tensor in tracked]
    except (RuntimeError, TypeError, NotImplementedError):
        return Fingerprint(os.urandom(32), [], [])  # a kind of tensor that cannot be read counts as always changed
    return Fingerprint(digest.digest(), storages, [tensor.data_ptr() for tensor in (*others, *_dense(loose))])


def has_blank_weights(modules: list[nn.Module]) -> bool:
    """Whether some are still zeros or another constant, or not finite: a comparison on those may miss anything."""
    try:
        for tensor in _dense(parameters(modules)):
            low, high = sample(tensor.detach()).float().aminmax()
            if not (low.isfinite() & high.isfinite() & ((low < high) | ((low != 0) & (tensor.ndim == 1)))):
                return True
    except (RuntimeError, TypeError, NotImplementedError):
        return True
    return False


def sample(tensor: Tensor) -> Tensor:
    """At least one value of each row and of each column."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).contiguous()
    count, stride = _sampling(tensor.shape)
    return tensor.as_strided((count,), (stride,))


@functools.cache
def _sampling(shape: torch.Size) -> tuple[int, int]:
    """A stride that is no longer than a row meets every row. If it is coprime to that length, every column too."""
    size = shape.numel()
    columns = next((length for length in reversed(shape) if length > 1), 1)
    stride = min(columns, size // columns)
    while math.gcd(stride, columns) > 1:
        stride -= 1
    return (size - 1) // stride + 1, stride


def _row_sums(tensor: Tensor) -> list[Tensor]:
    """A tensor that was made in inference mode has no version, so all its bytes are read."""
    data = tensor.contiguous().view(-1, tensor.shape[-1] if tensor.ndim else 1).view(torch.uint8)
    is_aligned = data.shape[1] % 8 == data.storage_offset() % 8 == data.data_ptr() % 8 == 0
    return [(data.view(torch.int64) if is_aligned else data).sum(1)]


def _dense(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """The ordinary tensors that hold the values of these, which may be quantized or sharded."""
    for tensor in tensors:
        if type(tensor) not in PLAIN_TENSORS and hasattr(tensor, "__tensor_flatten__"):
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            yield from _dense(part for part in inner if isinstance(part, Tensor))
        elif not tensor.is_meta and tensor.numel():
            yield tensor
