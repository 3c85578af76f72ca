"""The operations that a model's program is rewritten into. Each makes one row of numbers for each token."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_paged.kernels.interface import Backend, Batch, LayerKV, LayerSpec, Scoring

Function = Literal["silu", "gelu", "gelu_tanh", "tanh", "sigmoid", "relu", "reciprocal", "softplus", "cos", "sin"]
FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "reciprocal": torch.reciprocal,
    "softplus": functional.softplus,
}
ANGLE_FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {"cos": torch.cos, "sin": torch.sin}
FormatKind = Literal["int8", "codes", "tiled_codes"]
CODE_GROUP = 64  # 4-bit codes with one scale
SCALE_GROUP = 256  # nested scales with one scale of their own
CODE_TILE = 32  # outputs whose tiled codes lie together
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
PLAIN_TENSORS = (nn.Parameter, Tensor)
ABSENT = -1  # in place of a column: the factor is zero there


class MismatchError(Exception):
    """The model's own code must run: a tensor is not what a program was made for."""


@dataclass(frozen=True, eq=False)
class Rows:
    """Names a contiguous `[tokens, width]` tensor that passes between operations."""

    width: int
    dtype: torch.dtype
    is_shared: bool = False  # one row serves all tokens


@dataclass(frozen=True, eq=False)
class Weight:
    """Names a contiguous parameter or buffer by its place in a module. It is read there, and never copied."""

    table: Mapping[str, Any]
    name: str
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def at(cls, table: Mapping[str, Any], name: str) -> "Weight":
        return cls(table, name, table[name].shape, table[name].dtype, table[name].device)

    def read(self) -> Tensor:
        tensor = self.table.get(self.name)
        if type(tensor) in PLAIN_TENSORS and tensor is not None:
            tensor = tensor.data
            if (tensor.shape, tensor.dtype, tensor.device) == (self.shape, self.dtype, self.device):
                return tensor.contiguous()
        raise MismatchError(f"the {self.name} has been replaced by another kind of tensor")

    def read_in(self, step: "Step") -> Tensor:
        """As `read`, but a parameter is checked only once for as long as no weight moves."""
        if (tensor := step.scratch.get(self)) is None:
            tensor, stored = self.read(), self.table[self.name]
            if type(stored) is nn.Parameter and stored.is_contiguous():
                step.scratch[self] = tensor
        return tensor


class WeightFormat(NamedTuple):
    """How a quantized `[outputs, inputs]` weight is stored. `plain.dequantize` defines each kind."""

    kind: FormatKind
    sizes: tuple[int, int]
    parts: tuple[Weight, ...]  # the scales, and what else that function takes


class Heads(NamedTuple):
    """A weight's rows are `count` equal groups. Each head's input meets only the rows `start:stop` of its own."""

    count: int  # type: ignore[assignment]
    start: int
    stop: int


class Linear(NamedTuple):
    """With `choices`, the weight and the bias have a first axis of experts, and each choice gives a part of the row.

    `x` then has one input for all of a token's choices, or one for each. A choice of no expert gives zeros.
    """

    output: Rows
    x: Rows
    weight: Weight  # `[outputs, inputs]`
    bias: Weight | None = None
    is_transposed: bool = False  # the weight is `[inputs, outputs]`
    choices: Rows | None = None
    format: WeightFormat | None = None
    heads: Heads | None = None

    @property
    def dtype(self) -> torch.dtype:
        """That of its floats."""
        return self.weight.dtype if self.format is None else (self.bias or self.output).dtype

    @property
    def is_one_matrix(self) -> bool:
        return self.choices is None and self.heads is None

    @property
    def sources(self) -> list[Rows]:
        return [self.x] if self.choices is None else [self.x, self.choices]

    @property
    def sizes(self) -> tuple[int, int]:
        """The outputs and the inputs of one matrix."""
        if self.format:
            return self.format.sizes
        first, second = self.weight.shape[-2:]
        first = self.heads.stop - self.heads.start if self.heads else first
        return (second, first) if self.is_transposed else (first, second)


class Norm(NamedTuple):
    """An RMS norm of each `size` columns, or if `is_centered` a layer norm. Weight and bias repeat along the row."""

    output: Rows
    x: Rows
    size: int
    eps: float
    is_centered: bool = False
    weight: Weight | None = None
    weight_offset: float = 0.0  # added to the weight
    bias: Weight | None = None  # only beside a weight of the same size and dtype

    @property
    def sources(self) -> list[Rows]:
        return [self.x]


class Factor(NamedTuple):
    """`function(source[:, columns]) + offset`"""

    source: Rows
    columns: np.ndarray  # int32
    function: Function | None = None
    offset: float = 0.0

    @property
    def is_in_order(self) -> bool:
        return self.columns.size == self.source.width and self.columns.tobytes() == _in_order(self.columns.size)


class Term(NamedTuple):
    scale: float
    factors: tuple[Factor, ...]  # all `ABSENT` in the same columns


class Combine(NamedTuple):
    """A sum of products, column by column. That covers residuals, gates, rotations, splits and joins."""

    output: Rows
    terms: tuple[Term, ...]

    @property
    def sources(self) -> list[Rows]:
        return list(dict.fromkeys(factor.source for term in self.terms for factor in term.factors))


class Ranking(NamedTuple):
    """What a router makes of a row: its softmax, or the values or the places of as many of its largest as fit."""

    output: Rows
    x: Rows
    kind: Literal["softmax", "values", "places"]

    @property
    def sources(self) -> list[Rows]:
        return [self.x]


class Attention(NamedTuple):
    output: Rows
    query: Rows
    new: tuple[Rows, Rows] | None  # the keys and values to store first
    layer: int
    spec: LayerSpec
    scoring: Scoring  # with no sinks
    sinks: Rows | None = None
    backend: Backend | None = None  # the layer's, which need not be that of the fusions

    @property
    def sources(self) -> list[Rows]:
        return [self.query, *(self.new or ()), *filter(None, [self.sinks])]


class Convolution(NamedTuple):
    """A causal convolution of each column by itself. Its state is a sequence's last inputs, `[taps, width]`."""

    output: Rows
    x: Rows
    weight: Weight  # `[width, ..., taps]`
    bias: Weight | None  # of the same dtype
    layer: int

    @property
    def sources(self) -> list[Rows]:
        return [self.x]

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.weight.shape[-1], self.x.width


class DeltaRule(NamedTuple):
    """The gated delta rule, as `recurrent.delta_rule` defines it."""

    output: Rows
    query: Rows
    key: Rows
    value: Rows
    log_decay: Rows
    beta: Rows
    state_shape: tuple[int, ...]  # the heads of the values, and the sizes of a key and of a value
    layer: int

    @property
    def sources(self) -> list[Rows]:
        return [self.query, self.key, self.value, self.log_decay, self.beta]


class Lookup(NamedTuple):
    """The rows of a table that `ids` name: embeddings from a weight, or a *selection* of some tokens' rows.

    In a segment, all that follows a selection has as many rows as that.
    """

    output: Rows
    ids: Rows
    table: Weight | Rows

    @property
    def sources(self) -> list[Rows]:
        return [self.ids, self.table] if isinstance(self.table, Rows) else [self.ids]


class Media(NamedTuple):
    """Puts one depth of the step's images into their tokens' rows, as `embed` does."""

    output: Rows
    x: Rows
    depth: int

    @property
    def sources(self) -> list[Rows]:
        return [self.x]


Operation = Linear | Norm | Combine | Ranking | Attention | Convolution | DeltaRule | Lookup | Media
Embedded = Sequence[tuple[Tensor, Tensor]]  # for each depth: packed tokens, and their vectors


def is_selection(operation: object) -> bool:
    return isinstance(operation, Lookup) and isinstance(operation.table, Rows)


class Step(NamedTuple):
    """What operations need of the engine's step."""

    layer: Callable[[int], tuple[LayerKV, Batch]]
    scratch: dict[Any, Any]  # lasts until a weight moves or the engine idles, so addresses may be kept in it
    embedded: Embedded = ()
    plans: dict[Any, Any] | None = None  # lasts as long as the batches and the pools of `layer` do


@functools.lru_cache(256)
def _in_order(width: int) -> bytes:
    return np.arange(width, dtype=np.int32).tobytes()
