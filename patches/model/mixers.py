"""Runs a *mixer*, a module with recurrent or convolution state, through its own forward over states in the pool.

It gets a stand-in for Transformers' cache. Rows that decode go in together, as `[rows, 1]`. So do new prompts,
padded on the left as in stock, if the mixer takes that. Any other chunk goes by itself.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionLayer

from hf_paged.engine.cuda.transfer import upload
from hf_paged.engine.forward_batch import ForwardBatch
from hf_paged.errors import NotPageable
from hf_paged.kernels.interface import Batch, StateSpec
from hf_paged.patches.model.attention import current_handler
from hf_paged.patches.model.packed import PagedHandler

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

MAX_PADDED = {"cpu": 1}  # tokens of a batch of prompts, for each real one
MAX_PADDED_ELSEWHERE = 4  # where a call costs the host more than its padding costs the device


class State(NamedTuple):
    """One tensor that a mixer keeps in Transformers' cache, as it is there for one row."""

    layer_idx: int
    state_idx: int
    is_convolution: bool
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def spec(self) -> StateSpec:
        """In the pool, a convolution's inputs lie token by token and in float32, as the kernels read them."""
        if not self.is_convolution:
            return StateSpec(self.shape, self.dtype, self.device)
        dtype = torch.promote_types(self.dtype, torch.float32) if self.dtype.is_floating_point else self.dtype
        return StateSpec((self.shape[-1], *self.shape[:-1]), dtype, self.device)

    def from_pool(self, states: Tensor) -> Tensor:
        return states.movedim(1, -1).to(self.dtype).contiguous() if self.is_convolution else states

    def for_pool(self, states: Tensor) -> Tensor:
        return states.movedim(-1, 1) if self.is_convolution else states

    def table(self, cache: DynamicCache) -> dict[int, Tensor]:
        layer = cache.layers[self.layer_idx]
        return layer.conv_states if self.is_convolution else layer.recurrent_states


@dataclass(frozen=True)
class Mixer:
    place: int  # among the modules of a view
    cache_argument: str | int  # the name or the position by which it is given the cache
    states: tuple[State, ...]
    first_layer: int  # the engine's layer for the first of them
    resumes: bool = True  # if not, it reads its state only for single tokens
    counts_padding: bool = False  # whether masked tokens leave a trace in its state, as they do through a bias
    batches_prompts: bool = False  # of any lengths, with the results that they have alone

    def with_cache(self, arguments: Arguments, cache: DynamicCache | None, mask: Tensor | None = None) -> Arguments:
        args, kwargs = arguments[0], arguments[1] | dict.fromkeys(arguments[1].keys() & {"attention_mask"}, mask)
        if isinstance(place := self.cache_argument, str):
            return args, kwargs | {place: cache}
        return (*args[:place], cache, *args[place + 1 :]), kwargs


class _MixerCache(DynamicCache):
    """Holds one mixer's states for some rows, or none if those rows start here."""

    def __init__(self, states: Sequence[State], tensors: Sequence[Tensor] | None) -> None:
        super().__init__()
        self.layers: list[Any] = [None] * (1 + max(state.layer_idx for state in states))
        for layer_idx in {state.layer_idx for state in states}:
            layer = self.layers[layer_idx] = LinearAttentionLayer(1 + max(state.state_idx for state in states))
            layer.has_previous_state = dict.fromkeys(layer.has_previous_state, tensors is not None)
        for state, tensor in zip(states, tensors or (), strict=False):
            layer = self.layers[state.layer_idx]
            state.table(self)[state.state_idx] = tensor
            if state.is_convolution:
                layer.is_conv_states_initialized[state.state_idx] = True
                layer.conv_kernel_size[state.state_idx] = tensor.shape[-1]
            else:
                layer.is_recurrent_states_initialized[state.state_idx] = True

    def get_seq_length(self, *_: object, **__: object) -> NoReturn:
        raise NotPageable("a recurrent layer reads the length of the cache")


class MixerForward:
    """Stands in for a mixer's forward in a view. Outside a step of the engine, its input is one whole sequence."""

    def __init__(self, mixer: Mixer, forward: Callable[..., Any]) -> None:
        self.mixer, self.forward = mixer, forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(handler := current_handler.get(), PagedHandler):
            return as_packed(functools.partial(self._run_step, step=handler.batch), (args, kwargs))
        return self.run((args, kwargs), None)[0]

    def run(
        self, arguments: Arguments, states: Sequence[Tensor] | None, mask: Tensor | None = None
    ) -> tuple[Any, list[Tensor]]:
        """Return the output and the new states. The old ones may be overwritten."""
        cache = _MixerCache(self.mixer.states, states)
        args, kwargs = self.mixer.with_cache(arguments, cache, mask)
        output = self.forward(*args, **kwargs)
        return output, [state.table(cache)[state.state_idx] for state in self.mixer.states]

    def _run_step(self, arguments: Arguments, step: ForwardBatch) -> Any:
        length, states = step.input_ids.shape[1], self.mixer.states
        layers = range(self.mixer.first_layer, self.mixer.first_layer + len(states))
        pools, batch = [step.layer(layer)[0] for layer in layers], step.layer(layers[0])[1]
        backend = step.kv_cache.layers[layers[0]].backend

        def run(
            pick: Callable[[Tensor], Tensor], slots: Tensor, is_fresh: bool = False, mask: Tensor | None = None
        ) -> Any:
            read = (state.from_pool(backend.read_states(kv, slots)) for state, kv in zip(states, pools, strict=True))
            output, new = self.run(picked(arguments, length, pick), None if is_fresh else list(read), mask)
            for state, kv, tensor in zip(states, pools, new, strict=True):
                backend.write_states(kv, slots, state.for_pool(tensor))
            return output

        if (key := ("mixer runs", self.mixer.resumes, self.mixer.batches_prompts)) not in batch.plans:
            batch.plans[key] = _plan(batch, self.mixer)
        singles, prompts, chunks, order = batch.plans[key]
        outputs = []
        if singles is not None:
            tokens, slots = singles
            output = run(lambda x: x.transpose(0, 1) if tokens is None else x[0, tokens.to(x.device), None], slots)
            outputs.append(tree_map_only(Tensor, lambda x: x.transpose(0, 1), output))
        for places, slots, mask in prompts:
            output = run(functools.partial(padded_rows, places), slots, True, mask)
            outputs.append(tree_map_only(Tensor, lambda x: x.flatten(0, 1)[None], output))
        for tokens, slots, is_fresh in chunks:
            outputs.append(run(lambda x: x[:, tokens], slots, is_fresh))  # noqa: B023
        output = joined(outputs)
        return output if order is None else tree_map_only(Tensor, lambda x: x[:, order.to(x.device)], output)


class _Runs(NamedTuple):
    singles: tuple[Tensor | None, Tensor] | None  # the packed tokens of the rows that decode, unless that is all; slots
    prompts: list[tuple[Tensor, Tensor, Tensor]]  # the packed tokens of some, with -1 for padding; slots; their mask
    chunks: list[tuple[slice, Tensor, bool]]  # tokens, a slot, and whether the sequence starts with them
    order: Tensor | None  # where each packed token is among the outputs of all three, if they are not in that order


def _plan(batch: Batch, mixer: Mixer) -> _Runs:
    device = batch.slots.device
    if batch.host is None and device.type != "cpu":  # a CUDA graph's, in which every row decodes
        return _Runs((None, batch.slots), [], [], None)
    starts, lengths = (batch.host or batch).query_starts.tolist(), (batch.host or batch).context_lens.tolist()
    spans = list(map(range, starts, starts[1:]))
    fresh = {row: len(span) for row, span in enumerate(spans) if len(span) == lengths[row]}
    decoding = [row for row, span in enumerate(spans) if len(span) == 1 and row not in fresh]
    if len(decoding) == len(spans):
        return _Runs((None, batch.slots), [], [], None)

    done = [starts[row] for row in decoding]
    singles = (upload(done, device), batch.slots[upload(decoding, device)]) if decoding else None
    prompts, chunks, taken = [], [], set(decoding)
    for rows in _alike(fresh if mixer.batches_prompts else {}, MAX_PADDED.get(device.type, MAX_PADDED_ELSEWHERE)):
        padded = [[-1] * (fresh[rows[0]] - fresh[row]) + [*spans[row]] for row in rows]
        places = upload(padded, device)
        prompts.append((places, batch.slots[upload(rows, device)], (places >= 0).long()))
        done += chain.from_iterable(padded)
        taken.update(rows)
    for row, span in enumerate(spans):
        if row not in taken:
            size = len(span) if row in fresh or mixer.resumes else 1
            chunks += [(slice(i, i + size), batch.slots[row : row + 1], row in fresh) for i in span[::size]]
            done += span
    return _Runs(singles, prompts, chunks, upload(np.argsort(done)[-starts[-1] :], device))


def _alike(lengths: dict[int, int], max_padded: int) -> list[list[int]]:
    """Batches of several rows, each with its longest first. A single token takes another path through a mixer."""
    batches: list[list[int]] = []
    real = 0
    for row in sorted((row for row in lengths if lengths[row] > 1), key=lengths.__getitem__, reverse=True):
        if not batches or (len(batches[-1]) + 1) * lengths[batches[-1][0]] > max_padded * (real + lengths[row]):
            batches.append([])
            real = 0
        batches[-1].append(row)
        real += lengths[row]
    return [rows for rows in batches if len(rows) > 1]


def padded_rows(places: Tensor, packed: Tensor) -> Tensor:
    """Pick `[rows, length]` tokens of `[1, tokens, ...]`. A place of -1 gives zeros."""
    return torch.cat([packed[0], torch.zeros_like(packed[0, :1])])[places.to(packed.device)]


def picked(arguments: Arguments, length: int, pick: Callable[[Tensor], Tensor]) -> Arguments:
    """Pick from the arguments that are `[1, length, ...]`. A mixer must do without any other tensor."""
    return tree_map_only(Tensor, lambda x: pick(x) if x.shape[:2] == (1, length) else None, arguments)


def as_packed(forward: Callable[[Arguments], Any], arguments: Arguments) -> Any:
    """Where hooks look on, a step is `[rows, 1, ...]`. Run it as `[1, rows, ...]`."""
    rows = len(tensors_in(arguments)[0])
    if rows == 1:
        return forward(arguments)

    def swapped(tree: Any, shape: tuple[int, int]) -> Any:
        return tree_map_only(Tensor, lambda x: x.view(*shape[::-1], *x.shape[2:]) if x.shape[:2] == shape else x, tree)

    return swapped(forward(swapped(arguments, (rows, 1))), (1, rows))


def joined(outputs: list[Any]) -> Any:
    """Join the outputs of several calls along their tokens."""
    return tree_map(lambda *parts: torch.cat(parts, 1) if isinstance(parts[0], Tensor) else parts[0], *outputs)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def mixer_of(module: nn.Module) -> MixerForward | None:
    """For a module of a view that has no program yet."""
    forward = vars(module).get("forward")
    return forward if isinstance(forward, MixerForward) else None
