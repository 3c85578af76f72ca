"""What every attention backend is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

INT8_MAX = 127
MAX_TEMPERATURE = torch.finfo(torch.float32).max  # past it, stock's division makes all scores equal


@dataclass(frozen=True)
class LayerSpec:
    """The shape of one layer's attention."""

    num_heads: int
    num_kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    device: torch.device
    is_latent: bool = False  # a key goes on with its token's value, which is stored only once
    is_int8: bool = False  # keys and values are stored as int8, with a scale for each token and head

    @property
    def query_dim(self) -> int:
        return self.key_dim + self.is_latent * self.value_dim


class BlockType(NamedTuple):
    """One block of one of a pool's tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class StateSpec:
    """One tensor that a recurrent layer keeps for each sequence."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True, eq=False)
class LayerKV:
    """One layer's pool: `[num_blocks, *block_shape]` each. It unpacks as its keys, its values and any scales.

    A block is contiguous, but `stride(0)` may be far larger than a block, and offsets may pass 2**31. A recurrent
    layer has one tensor, whose blocks are its `states`.
    """

    keys: Tensor
    values: Tensor
    scales: Tensor | None = None  # of an int8 pool: float32 `[block, head, 2, token]`, for a key and for a value
    # int64, on the pool's device: where each of those starts. This tensor stays where it is when the pool is resized,
    # so a CUDA graph whose kernels find the pool through it stays valid.
    addresses: Tensor | None = None
    plans: dict[Any, Any] = field(default_factory=dict, init=False)  # what a backend works out once for this pool

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.keys, self.values) if self.scales is None else (self.keys, self.values, self.scales))

    @property
    def scales_by_token(self) -> Tensor | None:
        return None if self.scales is None else self.scales.permute(0, 3, 1, 2)

    @property
    def states(self) -> Tensor:
        return self.keys


@dataclass(frozen=True)
class Batch:
    """A ragged batch of `S` sequences and `T` new tokens. Tensors are int32, on the pool's device.

    The new tokens of a sequence are the last of its context. Several layers use the same batch in one step. For
    recurrent layers, `slots` is `[S]`: the block of each sequence's state, which is unset if all its tokens are new.
    """

    query_starts: Tensor  # [S + 1]: sequence s owns the packed tokens query_starts[s]:query_starts[s + 1]
    context_lens: Tensor  # [S]: tokens in the cache, the new ones included
    block_tables: Tensor  # [S, W]: -1 past the context, and for blocks that lie before every query's window
    slots: Tensor  # [T]: block * block_size + offset for each new token; -1 is padding and is not written
    block_size: int
    max_query_len: int
    max_context_len: int  # or more, if the tensors will hold later steps' numbers
    shared_prefix_len: int = 0  # a hint: tokens in whole blocks that all sequences share, before every query
    host: "Batch | None" = None  # the same batch in host memory, which can be read without waiting for the device
    plans: dict[Any, Any] = field(default_factory=dict)  # what a backend works out once and reuses for every layer


@dataclass(frozen=True)
class Scoring:
    """How a query's scores become weights. Attention is always causal."""

    scale: float
    window: int | None = None  # a query sees this many tokens, itself included
    softcap: float | None = None  # scores become softcap * tanh(scores / softcap), after scaling
    sinks: Tensor | None = None  # [num_heads]: one more logit in each softmax, with no value
    dropout: float = 0.0  # the chance that a weight is cleared, which only backends with `drops_out` honour


def as_stored(kv: LayerKV, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """What a pool holds for these tokens. In int8, the largest number of each head becomes 127."""
    if kv.scales is None:
        return key, value
    scales = [states.float().abs().amax(-1, keepdim=True) / INT8_MAX for states in (key, value)]
    codes = (
        (x / scale).nan_to_num(0, 0, 0).round().to(torch.int8) for x, scale in zip((key, value), scales, strict=True)
    )
    return *codes, torch.cat(scales, -1)


def draw_seed() -> int:
    """For the dropout of one launch, from torch's generator. It always takes 64 bits, and so the same kernel."""
    return int(torch.randint(2**32, 2**62, (), device="cpu"))


class Warpers(NamedTuple):
    """The settings of Transformers' warpers of these names, which act in this order. The defaults change nothing."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0  # of tokens with equal scores, the lower ids are dropped first
    min_p: float = 0.0


class Draws(NamedTuple):
    """A draw from each row of scores."""

    bits: Sequence[int]  # 53 for each row: where its draw lies in the distribution function
    warpers: Sequence[Warpers]


class SamplingKernel(Protocol):
    def __call__(self, scores: Tensor, draws: Draws | None = None) -> Tensor | None:
        """Return each row's `argmax`, or its draw, which is -1 if it has no distribution.

        The result is None where it leaves the work to torch.
        """


class CheckedStep(NamedTuple):
    """A small step on which a backend is compared with dense attention."""

    backend: "Backend"
    lengths: list[tuple[int, int]]  # each sequence's number of new tokens, and its context
    shared: int = 0  # the length of their common prefix


class Backend(ABC):
    """Writes and reads KV in place through block tables. What an unused slot holds, NaN included, has no effect.

    Queries, keys and values are `[T, heads, dim]` in the layer's dtype. Only their last dimension need be contiguous.
    A query that is wider than a key is latent: its further features are multiplied by the value.
    """

    name: str
    contiguous_pool: bool = False  # wants each layer's keys, and its values, as one contiguous tensor
    contiguous_sequences: bool = False  # wants each sequence's blocks consecutive, and its tokens evenly spaced
    drops_out: bool = False  # honours `Scoring.dropout`
    capturable: bool = False  # reads no tensor on the host, and finds the pool through `LayerKV.addresses`
    advances: bool = False  # has `advance`

    def supports(self, spec: LayerSpec) -> bool:
        return True

    def self_check_steps(self, spec: LayerSpec, block_size: int) -> list[CheckedStep]:
        mixed = [(5, block_size + 7), (1, 2 * block_size + 1)]
        return [CheckedStep(self, mixed), CheckedStep(self, [(1, block_size + 2)])]

    def graph_context(self, spec: LayerSpec, num_rows: int, context_len: int, is_decode: bool) -> int:
        """The `max_context_len` that a CUDA graph of such a step is planned for, or 0 if it should run eagerly."""
        return 0

    def advance(self, batch: Batch) -> bool:
        """Update its plans in place, now that a decode step's batch holds each sequence's next token, or say no."""
        return False

    def layout(self, spec: LayerSpec, block_size: int) -> list[BlockType]:
        """What a block holds, in the order of `LayerKV`'s fields."""
        dtype = torch.int8 if spec.is_int8 else spec.dtype
        scales = [BlockType((spec.num_kv_heads, 2, block_size), torch.float32)] if spec.is_int8 else []
        return [BlockType(shape, dtype) for shape in self.block_shapes(spec, block_size)] + scales

    def block_shapes(self, spec: LayerSpec, block_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of one block of keys and of values."""
        return (spec.num_kv_heads, block_size, spec.key_dim), (spec.num_kv_heads, block_size, spec.value_dim)

    def by_token(self, kv: LayerKV) -> LayerKV:
        """Views of the pool as `[block, token, head, dim]`, whatever the backend's own layout."""
        return LayerKV(kv.keys.transpose(1, 2), kv.values.transpose(1, 2), kv.scales_by_token)

    def write(self, kv: LayerKV, key: Tensor, value: Tensor, batch: Batch) -> None:
        """Store the new tokens. All are stored before any attends, so a sequence may read what another one wrote."""
        if "written places" not in batch.plans:
            has_padding = bool(((batch.host or batch).slots < 0).any())
            real = (batch.slots >= 0).nonzero()[:, 0] if has_padding else slice(None)
            slots = batch.slots[real].long()
            batch.plans["written places"] = real, slots // batch.block_size, slots % batch.block_size
        real, blocks, offsets = batch.plans["written places"]
        for pool, new in zip(self.by_token(kv), as_stored(kv, key, value), strict=True):
            pool[blocks, offsets] = new[real]

    def read(self, kv: LayerKV, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return what `write` has stored for a batch with no padding, in a pool that is not int8."""
        slots = batch.slots.long()
        keys, values = (pool[slots // batch.block_size, slots % batch.block_size] for pool in self.by_token(kv))
        return keys, values

    def copy_blocks(self, kvs: Sequence[LayerKV], sources: Tensor, targets: Tensor) -> None:
        """Copy whole blocks within the pools of these layers, which are on one device.

        The block ids are int64, on that device. The targets are distinct, and none of them is a source.
        """
        for kv in kvs:
            for pool in kv:
                pool.index_copy_(0, targets, pool.index_select(0, sources))

    def read_states(self, kv: LayerKV, slots: Tensor) -> Tensor:
        """Return a copy of these blocks of a recurrent layer. A backend that is `capturable` takes -1 for padding."""
        return kv.states.index_select(0, slots)

    def write_states(self, kv: LayerKV, slots: Tensor, states: Tensor) -> None:
        kv.states.index_copy_(0, slots.long(), states.to(kv.states.dtype))

    def sampling_kernel(self, dtype: torch.dtype) -> SamplingKernel | None:
        """Return its kernel for choosing the tokens of a model of this dtype, if it has one."""
        return None

    @abstractmethod
    def attend(self, query: Tensor, kv: LayerKV, batch: Batch, scoring: Scoring) -> Tensor:
        """Return a contiguous `[T, num_heads, value_dim]`."""


class TokenMajorBackend(Backend):
    """A block is `[token, head, dim]`, so that consecutive blocks are one run of tokens."""

    def block_shapes(self, spec: LayerSpec, block_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (block_size, spec.num_kv_heads, spec.key_dim), (block_size, spec.num_kv_heads, spec.value_dim)

    def by_token(self, kv: LayerKV) -> LayerKV:
        return kv
