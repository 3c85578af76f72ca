"""The operations that a model's program is rewritten into, and their plain forms in PyTorch.

Each operation makes one row of numbers for each token. The plain forms define them, up to rounding: a backend may
keep more precision than a row's dtype has. It overrides the forms that it can do faster.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_paged.kernels import recurrent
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
    scales: Weight | None = None  # of each output, in float32, if the weight is int8

    @property
    def dtype(self) -> torch.dtype:
        """That of its floats."""
        return self.weight.dtype if self.scales is None else (self.bias or self.output).dtype

    @property
    def sources(self) -> list[Rows]:
        return [self.x] if self.choices is None else [self.x, self.choices]

    @property
    def sizes(self) -> tuple[int, int]:
        """The outputs and the inputs of one matrix."""
        first, second = self.weight.shape[-2:]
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


class FusedSegment(Protocol):
    """Consecutive operations, ready to run on `count` tokens. No input is changed, and any floating dtype will do."""

    inputs: Sequence[Rows]
    outputs: Sequence[Rows]

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]: ...


Form = Callable[[list[Tensor], int, Step], Tensor]  # of an operation's sources


class Fusions:
    dtypes: Sequence[torch.dtype] = FLOATS  # of the weights that it reads
    reads_int8 = False
    runs_whole_step = False  # it also has `Lookup`, `Media` and the functions of angles

    def __init__(self, backend: Backend, dtype: torch.dtype) -> None:
        self.backend = backend
        self.dtype = dtype  # of the KV pool

    def updates_state(self, shape: tuple[int, ...], is_convolution: bool) -> bool:
        """Whether it has a fast form of a `Convolution`, or else a `DeltaRule`, with this float32 state."""
        return False

    def is_invariant(self, operation: Operation) -> bool:
        """Whether a row's result has the same bits, whatever other rows are computed with it."""
        return False

    def compile(self, operations: Sequence[Operation], outputs: Sequence[Rows], device: torch.device) -> FusedSegment:
        return Chain([Single(operation, self.form(operation, device)) for operation in operations], outputs)

    def form(self, operation: Operation, device: torch.device) -> Form:
        match operation:
            case Linear():
                return functools.partial(plain_linear, operation)
            case Norm():
                return functools.partial(_norm, operation)
            case Combine():
                factors = [factor for term in operation.terms for factor in term.factors]
                tables = {id(factor): torch.from_numpy(factor.columns).long().to(device) for factor in factors}
                return functools.partial(_combine, operation, tables)
            case Ranking():
                return functools.partial(_ranking, operation)
            case Attention():
                return functools.partial(_attention, operation, operation.backend or self.backend)
            case Convolution() | DeltaRule():
                return functools.partial(_recurrence, operation)
            case Lookup():
                return functools.partial(_lookup, operation)
            case Media():
                return lambda tensors, count, step: embed(tensors[0], step.embedded, operation.depth)


class Single:
    """A segment of one operation."""

    def __init__(self, operation: Operation, form: Form) -> None:
        self.inputs: Sequence[Rows] = operation.sources
        self.outputs: Sequence[Rows] = [operation.output]
        self.form = form

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        return [self.form(tensors, count, step)]


class Chain:
    """A segment that runs shorter ones in turn."""

    def __init__(self, parts: Sequence[FusedSegment], outputs: Sequence[Rows]) -> None:
        made = {rows for part in parts for rows in part.outputs}
        self.inputs: Sequence[Rows] = list(dict.fromkeys(r for part in parts for r in part.inputs if r not in made))
        self.outputs = outputs
        places = {rows: place for place, rows in enumerate([*self.inputs, *made])}
        self._unset: list[Any] = [None] * len(made)
        self._results = [places[rows] for rows in outputs]

        def placed(all_rows: Iterable[Rows]) -> list[int]:
            return [places[rows] for rows in all_rows]

        self.parts = [
            (part, placed(part.inputs), placed(part.outputs), placed(finished))
            for part, finished in zip(parts, last_uses([part.inputs for part in parts], outputs), strict=True)
        ]

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        values = [*tensors, *self._unset]
        read = values.__getitem__
        for part, inputs, outputs, finished in self.parts:
            for index, result in enumerate(part([*map(read, inputs)], count, step)):
                values[outputs[index]] = result
            for place in finished:
                values[place] = None
        return [*map(read, self._results)]


def last_uses(inputs: Iterable[Iterable[Hashable]], kept: Iterable[Hashable]) -> list[list[Any]]:
    """Given what each step reads, list for each what no later one does."""
    seen, finished = set(kept), []
    for reads in reversed(list(inputs)):
        finished.append([value for value in dict.fromkeys(reads) if value not in seen])
        seen.update(finished[-1])
    return finished[::-1]


def expert_linear(x: Tensor, choices: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply `[tokens, 1 or k, inputs]` by the `[tokens, k]` chosen ones of `[experts, outputs, inputs]`."""
    output = x.new_zeros(*choices.shape, weight.shape[1])
    x = x.expand(*choices.shape, -1)
    for expert in set(choices.flatten().tolist()) & set(range(len(weight))):
        chosen = choices == expert
        own_bias = None if bias is None else bias[expert].to(x.dtype)
        output[chosen] = functional.linear(x[chosen], weight[expert].to(x.dtype), own_bias).to(x.dtype)
    return output


def embed(hidden: Tensor, embedded: Embedded, depth: int) -> Tensor:
    """Put images into the embeddings, at depth 0, or add their deeper features to a layer's output."""
    for places, vectors in embedded[depth : depth + 1]:
        combine = hidden.index_add if depth else hidden.index_copy
        return combine(-2, places.to(hidden.device), vectors.to(hidden).expand(*hidden.shape[:-2], -1, -1))
    return hidden


def int8_linear(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return (x @ weight.T.to(x.dtype) * scales.flatten().to(x.dtype)).to(x.dtype)


@functools.lru_cache(256)
def _in_order(width: int) -> bytes:
    return np.arange(width, dtype=np.int32).tobytes()


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def plain_linear(operation: Linear, tensors: list[Tensor], count: int, step: Step) -> Tensor:
    dtype = operation.output.dtype
    weight = operation.weight.read().mT if operation.is_transposed else operation.weight.read()
    bias = None if operation.bias is None else operation.bias.read().to(dtype)
    if operation.scales is not None:
        product = int8_linear(tensors[0].to(dtype), weight, operation.scales.read())
        return product if bias is None else product + bias
    if operation.choices is None:
        return functional.linear(tensors[0].to(dtype), weight.to(dtype), bias)
    x = tensors[0].to(dtype).view(count, -1, weight.shape[-1])
    return expert_linear(x, tensors[1].long(), weight, bias).flatten(1)


def _norm(operation: Norm, tensors: list[Tensor], count: int, step: Step) -> Tensor:
    x = _wide(tensors[0]).view(-1, operation.size)
    if operation.is_centered:
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + operation.eps)
    if operation.weight is not None:
        weight = _wide(operation.weight.read()).flatten()
        x = x.view(-1, len(weight)) * (weight + operation.weight_offset)
    if operation.bias is not None:
        x = x + operation.bias.read().flatten()
    return x.view(count, -1).to(operation.output.dtype)


def _combine(operation: Combine, tables: dict[int, Tensor], tensors: list[Tensor], count: int, step: Step) -> Tensor:
    sources = dict(zip(operation.sources, map(_wide, tensors), strict=True))
    total = _wide(tensors[0].new_zeros(count, operation.output.width))
    for term in operation.terms:
        product: Tensor | float = term.scale
        for factor in term.factors:
            columns = tables[id(factor)]
            values = sources[factor.source].index_select(1, columns.clamp_min(0))
            values = (FUNCTIONS | ANGLE_FUNCTIONS)[factor.function](values) if factor.function else values
            product = (values + factor.offset).masked_fill(columns == ABSENT, 0.0) * product
        total = total + product
    return total.to(operation.output.dtype)


def _lookup(operation: Lookup, tensors: list[Tensor], count: int, step: Step) -> Tensor:
    table = operation.table.read() if isinstance(operation.table, Weight) else tensors[1]
    return table.index_select(0, tensors[0].long().flatten()).to(operation.output.dtype)


def _ranking(operation: Ranking, tensors: list[Tensor], count: int, step: Step) -> Tensor:
    if operation.kind == "softmax":
        return _wide(tensors[0]).softmax(1).to(operation.output.dtype)
    values, places = tensors[0].topk(operation.output.width)
    return places if operation.kind == "places" else values.to(operation.output.dtype)


def _attention(operation: Attention, backend: Backend, tensors: list[Tensor], count: int, step: Step) -> Tensor:
    kv, batch = step.layer(operation.layer)
    dtype, heads, kv_heads = operation.spec.dtype, operation.spec.num_heads, operation.spec.num_kv_heads
    if operation.new is not None:
        key, value = (tensor.to(dtype).view(count, kv_heads, -1) for tensor in tensors[1:3])
        backend.write(kv, key, value, batch)
    return attend_rows(operation, backend, tensors[0].to(dtype).view(count, heads, -1), tensors[-1], kv, batch)


def attend_rows(
    operation: Attention, backend: Backend, query: Tensor, sinks: Tensor, kv: LayerKV, batch: Batch
) -> Tensor:
    """Attend over what has been stored. `sinks` counts only if the operation has any."""
    scoring = operation.scoring if operation.sinks is None else replace(operation.scoring, sinks=sinks[0])
    return backend.attend(query, kv, batch, scoring).flatten(1)


def _recurrence(operation: Convolution | DeltaRule, tensors: list[Tensor], count: int, step: Step) -> Tensor:
    kv, batch = step.layer(operation.layer)
    starts, outputs = batch.query_starts.tolist(), []
    for start, end, length, slot in zip(
        starts, starts[1:], batch.context_lens.tolist(), batch.slots.tolist(), strict=False
    ):
        state = kv.states[slot].zero_() if length == end - start else kv.states[slot]
        inputs = [tensor[start:end].to(state.dtype) for tensor in tensors]
        if isinstance(operation, Convolution):
            bias = None if operation.bias is None else operation.bias.read()
            outputs.append(recurrent.convolve(state, inputs[0], operation.weight.read(), bias))
        else:
            outputs.append(recurrent.delta_rule(state, *inputs))
    return torch.cat(outputs).to(operation.output.dtype)
