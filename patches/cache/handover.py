"""Moves KV and states between the layers of a cache, which the model's own code reads, and a pool of their own."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hf_paged.engine.cuda.transfer import upload
from hf_paged.engine.own_rows import OwnRows
from hf_paged.patches.cache.layer import PagedLayer
from hf_paged.patches.cache.state_layer import StateLayer
from hf_paged.patches.hooks.model import HookedStep
from hf_paged.patches.model.mixers import State
from hf_paged.patches.runtime import Runtime


class Handover(NamedTuple):
    rows: OwnRows
    indices: list[int]  # the cache's layer for each of the engine's layers of attention
    states: list[State]  # and what each of its further layers is

    def numbered_states(self) -> Iterator[tuple[int, State]]:
        return enumerate(self.states, len(self.indices))


def can_take(cache: Any, step: HookedStep, mask: Tensor) -> bool:
    """Whether the model's own forwards have left all that the next token reads. `mask` has a column for each token."""
    for layer, index in zip(step.packed.layers, step.recorded.cache_layers, strict=False):
        source = cache.layers[index]
        if source.get_seq_length() != mask.shape[1]:
            return False
        visible = mask.shape[1] - layer.kind.first_visible(mask.shape[1])
        if visible != min(mask.shape[1], getattr(source, "sliding_window", mask.shape[1] + 1) - 1):
            return False
        if (source.rows.num_rows if isinstance(source, PagedLayer) else len(source.keys)) != len(mask):
            return False
    if not all(layer.is_understood for layer in cache.layers if isinstance(layer, StateLayer)):
        return False
    states = [state.table(cache).get(state.state_idx) for state in step.recorded.states]
    return all(state is not None and len(state) == len(mask) for state in states)


def take(cache: Any, runtime: Runtime, step: HookedStep, mask: Tensor) -> Handover:
    """Copy all but the padding into a new pool, and only then empty the layers."""
    rows = runtime.own_rows(step.packed.layers, mask.sum(1).tolist())
    handover = Handover(rows, step.recorded.cache_layers, step.recorded.states)
    with rows.in_pool():
        for layer, index in enumerate(handover.indices):
            states = cache.layers[index].keys, cache.layers[index].values
            counts, where = _last_tokens(mask, states[0].shape[2], states[0].device)
            rows.write(layer, counts, *(each.transpose(1, 2)[where].contiguous() for each in states))
        for layer, state in handover.numbered_states():
            rows.write_states(layer, state.for_pool(state.table(cache)[state.state_idx]))
    for source in map(cache.layers.__getitem__, handover.indices):
        if isinstance(source, PagedLayer):
            source.reset()
        else:
            source.keys = source.values = None
    for state in handover.states:
        state.table(cache)[state.state_idx] = torch.empty(0, device="cpu")
    return handover


def read_back(handover: Handover, mask: Tensor) -> tuple[list[tuple[Tensor, Tensor]], list[Tensor]]:
    """Return the keys and values of each layer as stock has them, with zeros for padding, and the states."""
    rows, (count, length), pairs = handover.rows, mask.shape, []
    with rows.in_pool():
        for layer, (spec, _, kind) in enumerate(rows.layers[: len(handover.indices)]):
            width = length - kind.first_visible(length)
            counts, where = _last_tokens(mask, width, spec.device)
            keys, values = (
                each.new_zeros(count, width, *each.shape[1:]).index_put_(where, each).transpose(1, 2).contiguous()
                for each in rows.read(layer, counts)
            )
            pairs.append((keys, values))
        return pairs, [state.from_pool(rows.read_states(layer)) for layer, state in handover.numbered_states()]


def give_back(
    cache: Any, handover: Handover, content: tuple[list[tuple[Tensor, Tensor]], list[Tensor]], length: int
) -> None:
    """Put what `read_back` has returned into layers that no longer stand for the pool."""
    for index, (keys, values) in zip(handover.indices, content[0], strict=True):
        if isinstance(layer := cache.layers[index], PagedLayer):
            layer.fill(keys, values, length)
        else:
            layer.keys, layer.values = keys, values
            if layer.is_sliding:
                layer.cumulative_length = length
    for state, tensor in zip(handover.states, content[1], strict=True):
        state.table(cache)[state.state_idx] = tensor
        cache.layers[state.layer_idx].count_columns(length)


def _last_tokens(mask: Tensor, width: int, device: torch.device) -> tuple[list[int], tuple[Tensor, Tensor]]:
    """Count each row's tokens among the last columns, and give their rows and their places there."""
    last = mask[:, mask.shape[1] - width :]
    rows, columns = upload(last.nonzero().T, device)
    return last.sum(1).tolist(), (rows, columns)
