"""A step as the model sees it, and the state of the thread that it runs under."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from hf_paged.core.types import Chunk
from hf_paged.engine.packing import Packing, pack
from hf_paged.engine.store import Store
from hf_paged.kernels.interface import Batch, LayerKV, Scoring


@dataclass(frozen=True)
class Step:
    """One packed forward: the new tokens of all sequences, end to end, with no padding."""

    input_ids: Tensor  # [1, T]
    position_ids: Tensor  # [1, T]
    logit_indices: Tensor  # the packed tokens whose logits are wanted
    host_logit_indices: list[int]
    batches: dict[tuple[int, torch.device], Batch]  # by group and device
    store: Store
    scratch: dict[Any, Any]  # for the model's use; emptied whenever the engine idles

    def layer(self, index: int) -> tuple[LayerKV, Batch]:
        return self.store.kv(index), self.batches[self.store.places[index][0], self.store.layers[index].spec.device]

    def attend(self, index: int, query: Tensor, new: tuple[Tensor, Tensor] | None, scoring: Scoring) -> Tensor:
        """Store the `new` keys and values in a layer, and attend over it. All are `[T, heads, dim]`."""
        backend = self.store.layers[index].backend
        kv, batch = self.layer(index)
        if new is not None:
            backend.write(kv, *new, batch)
        return backend.attend(query, kv, batch, scoring)


class Model(Protocol):
    @property
    def max_positions(self) -> int | None:
        """The size of a learned position table."""

    def addresses(self) -> list[int]:
        """Where its parameters lie now. It is the same list for as long as none has moved."""

    def __call__(self, step: Step) -> Tensor:
        """Return `[len(step.logit_indices), vocabulary]`."""


@dataclass(frozen=True)
class Context:
    """The state of the caller's thread that a forward depends on. Any thread may end up running that forward."""

    model: Model
    autocast: tuple[tuple[str, torch.dtype], ...] = ()  # by device type
    alone: object = None  # set to keep a call's requests apart from all others

    def run(self, step: Step) -> Tensor:
        with ExitStack() as stack:
            dtypes = dict(self.autocast)
            for kind in {device.type for _, device in step.batches}:
                if kind in dtypes or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtypes.get(kind), enabled=kind in dtypes))
            return self.model(step)


def autocast_state(kinds: Iterable[str]) -> tuple[tuple[str, torch.dtype], ...]:
    """Those of the device types on which this thread autocasts, each with its dtype."""
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds if torch.is_autocast_enabled(kind))


def build_step(chunks: tuple[Chunk, ...], store: Store, scratch: dict[Any, Any], chosen: Tensor | None = None) -> Step:
    packing = pack(chunks, store.tables)
    devices = dict.fromkeys(layer.spec.device for layer in store.layers)
    return make_step(packing, {device: packing.upload(device, chosen=chosen) for device in devices}, store, scratch)


def make_step(
    packing: Packing, buffers: dict[torch.device, Tensor], store: Store, scratch: dict[Any, Any], static: bool = False
) -> Step:
    """`buffers` holds the uploaded packing for each device. The model's input goes to the first.

    `static` buffers will hold other steps' numbers later, so their batches get no copy on the host.
    """

    def batch(tensors: list[Tensor], group: int, host: Batch | None = None) -> Batch:
        context_lens, block_tables, slots = tensors[4 + 3 * group : 7 + 3 * group]
        sizes = store.tables.spec.block_size, packing.max_query_len, *packing.groups[group]
        return Batch(tensors[3], context_lens, block_tables, slots, *sizes, host)

    batches, split = {}, {device: packing.split(buffer) for device, buffer in buffers.items()}
    for device, tensors in split.items():
        on_host = None if static or device.type == "cpu" else list(map(torch.from_numpy, packing.arrays))
        for group in range(len(packing.groups)):
            batches[group, device] = batch(tensors, group, batch(on_host, group) if on_host else None)
    input_ids, position_ids, logit_indices = (tensor.long() for tensor in next(iter(split.values()))[:3])
    return Step(input_ids[None], position_ids[None], logit_indices, packing.arrays[2].tolist(), batches, store, scratch)
