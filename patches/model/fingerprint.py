"""Notices when the values of a model's tensors have changed, cheaply enough to ask at every call.

It sees every write that torch tracks, every optimizer step, and any other edit of a whole row or column.
"""

import functools
import operator
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle
from tqdm import TMonitor

from hf_paged.engine.forward_batch import AutocastState, autocast_state
from hf_paged.kernels.fused import FLOATS, PLAIN_TENSORS
from hf_paged.patches.compat import stored
from hf_paged.patches.model.foreign import global_hook_tables, hook_tables, is_passive_hook
from hf_paged.patches.model.inventory import Inventory


@dataclass(frozen=True, eq=False)
class Fingerprint:
    facts: list[Any]  # optimizer steps, versions and addresses
    values: list[np.ndarray]  # the bytes of a sample
    storages: list[Any]  # weak references: a new storage may lie where a freed one did, but is another object
    buffer_addresses: list[int]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fingerprint):
            return NotImplemented
        is_same = self.facts == other.facts and all(map(operator.is_, self.storages, other.storages))
        return is_same and all(map(np.array_equal, self.values, other.values))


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


def layouts(model: Inventory) -> list[Any]:
    """All about the parameters but their values and addresses. A model may regrow its buffers as it runs."""
    tensors = model.parameters()
    strides = [tensor.stride() for tensor in tensors if tensor.layout is torch.strided]
    return [list(map(operator.attrgetter("__class__", "dtype", "device", "shape"), tensors)), strides]


def probed_autocast(inventory: Inventory) -> AutocastState:
    """A model of several dtypes may run only under autocast, so it is probed under each state. Others, under none."""
    if not (state := autocast_state(("cpu", "cuda"))):
        return ()
    weights = inventory.parameters()
    if len({weight.dtype for weight in weights} & set(FLOATS)) < 2:
        return ()
    return tuple((kind, dtype) for kind, dtype in state if kind in {weight.device.type for weight in weights})


class AddressWatch:
    """Follows the addresses of a model's parameters, and the number of its hooks, from step to step.

    So a change that another thread makes during a call is noticed, even if it is undone before the next.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self.num_moves = 0
        tables = [stored(module._parameters) for module in modules]
        slots = [(table, name) for table in tables for name, parameter in table.items() if parameter is not None]
        self._tables, self._names = [table for table, _ in slots], [name for _, name in slots]
        self._is_plain = all(type(table[name]) is nn.Parameter for table, name in slots)
        self._hooks = [*global_hook_tables(), *(table for module in modules for table in hook_tables(module))]
        self._num_hooks = self._last_hook = -1
        self._is_active: dict[int, bool] = {}  # by the id of a hook's handle
        self._addresses: list[int] = []
        self._buffers: list[int] = []

    def note_buffers(self, addresses: list[int]) -> None:
        """These are looked at once a call, since some forwards replace their buffers at each step."""
        if addresses != self._buffers:
            self._buffers, self._addresses = addresses, self._addresses[:]

    def at_step(self) -> list[int]:
        """As `read`, if another thread may have moved something. Who lets a user's code run calls `read` after it."""
        others = (thread for thread in threading.enumerate() if not isinstance(thread, TMonitor))
        return self.read() if not self._addresses or len(list(others)) > 1 else self._addresses

    def read(self) -> list[int]:
        """Returns the very same list for as long as nothing has moved."""
        tensors: Any = map(dict.get, self._tables, self._names)
        try:
            addresses = list(map(Tensor.data_ptr if self._is_plain else _address, tensors))
        except (TypeError, RuntimeError):  # one has been removed, or replaced by another kind
            addresses = list(map(_address, map(dict.get, self._tables, self._names)))
        if self._last_hook != RemovableHandle.next_id or self._num_hooks:
            self._count_hooks()
        addresses.append(self._num_hooks)
        if addresses != self._addresses:
            self.num_moves += 1
            self._addresses = addresses
        return self._addresses

    def _count_hooks(self) -> None:
        """Passive ones do not count: each `gradient_checkpointing_enable()` adds one, as trainers do at every step."""
        self._last_hook = RemovableHandle.next_id
        hooks = {key: hook for table in filter(None, self._hooks) for key, hook in table.copy().items()}
        self._is_active = {
            key: self._is_active[key] if key in self._is_active else not is_passive_hook(hook)
            for key, hook in hooks.items()
        }
        self._num_hooks = sum(self._is_active.values())


def _address(tensor: Tensor | None) -> int:
    return tensor.data_ptr() if type(tensor) is nn.Parameter else id(tensor)


def take(inventories: list[Inventory], steps: StepCounter) -> Fingerprint:
    weights = [tensor for inventory in inventories for tensor in inventory.parameters()]
    buffers = [tensor for inventory in inventories for tensor in inventory.buffers()]
    loose = [tensor for inventory in inventories for tensor in inventory.tensors]
    steps.ids = set(map(id, (*weights, *loose)))
    try:
        with torch.no_grad():
            tracked, others = list(_dense(weights + loose)), list(_dense(buffers))
            # Some buffers are rewritten with the same values by every forward, so their versions say nothing.
            versions = [None if tensor.is_inference() else tensor._version for tensor in tracked]
            distinct = dict(zip(map(id, tracked + others), tracked + others, strict=True))  # tied weights are read once
            untracked = [tensor for tensor in distinct.values() if tensor.is_inference()]
            values = _on_host([*chain.from_iterable(map(samples, distinct.values())), *map(_row_sums, untracked)])
            addresses = list(map(Tensor.data_ptr, tracked + others))
            storages = list(map(weakref.ref, map(Tensor.untyped_storage, tracked)))
    except (RuntimeError, TypeError, NotImplementedError):
        return Fingerprint([object()], [], [], [])  # a kind of tensor that cannot be read counts as always changed
    arrays = [array.tobytes() for inventory in inventories for array in inventory.arrays]
    fixed = [tensor.data_ptr() for tensor in (*others, *_dense(loose))]
    return Fingerprint([steps.count, versions, addresses, arrays], values, storages, fixed)


def _on_host(tensors: list[Tensor]) -> list[np.ndarray]:
    """Their bytes, in one transfer from each GPU."""
    by_dtype, by_device = defaultdict(list), defaultdict(list)
    for tensor in tensors:
        by_dtype[tensor.device, tensor.dtype].append(tensor)
    for (device, _), parts in by_dtype.items():
        by_device[device].append(torch.cat(parts).view(torch.uint8))
    joined = (parts if device.type == "cpu" else [torch.cat(parts).cpu()] for device, parts in by_device.items())
    return [part.numpy() for parts in joined for part in parts]


def has_blank_weights(model: Inventory) -> bool:
    """Whether some are still zeros or another constant, or not finite: a comparison on those may miss anything."""
    try:
        for tensor in _dense(model.parameters()):
            low, high = samples(tensor.detach())[0].float().aminmax()
            if not (low.isfinite() & high.isfinite() & ((low < high) | ((low != 0) & (tensor.ndim == 1)))):
                return True
    except (RuntimeError, TypeError, NotImplementedError):
        return True
    return False


def samples(tensor: Tensor) -> list[Tensor]:
    """At least one value of each row and of each column, from as few cache lines as will do."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).contiguous()
    return [tensor.as_strided(*run) for run in _sampling(tensor.shape)]


@functools.cache
def _sampling(shape: torch.Size) -> list[tuple[tuple[int], tuple[int]]]:
    """A stride of one less than a row meets every row, and as many columns. If more are left, a whole row follows."""
    size = shape.numel()
    columns = next((length for length in reversed(shape) if length > 1), 1)
    if size == columns:
        return [((size,), (1,))]
    slanted = ((size - 1) // (columns - 1) + 1,), (columns - 1,)
    return [slanted] if size >= columns**2 else [slanted, ((columns,), (1,))]


def _row_sums(tensor: Tensor) -> Tensor:
    """A tensor that was made in inference mode has no version, so all its bytes are read."""
    data = tensor.contiguous().view(-1, tensor.shape[-1] if tensor.ndim else 1).view(torch.uint8)
    is_aligned = data.shape[1] % 8 == data.storage_offset() % 8 == data.data_ptr() % 8 == 0
    return (data.view(torch.int64) if is_aligned else data).sum(1)


def _dense(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """The ordinary tensors that hold the values of these, which may be quantized or sharded."""
    for tensor in tensors:
        if type(tensor) not in PLAIN_TENSORS and hasattr(tensor, "__tensor_flatten__"):
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            yield from _dense(part for part in inner if isinstance(part, Tensor))
        elif not tensor.is_meta and tensor.numel():
            yield tensor
