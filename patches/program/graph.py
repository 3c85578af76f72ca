"""Joins two recordings, at different numbers of tokens, into graphs that hold for any number.

Where the two differ in more than sizes, the module is eager. A graph calls an eager module as it is, and the modules
within that get graphs of their own.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec

from hf_paged.engine.forward_batch import AutocastState
from hf_paged.kernels.fused import Weight
from hf_paged.patches.model.attention import StandIn
from hf_paged.patches.model.inventory import PLAIN
from hf_paged.patches.program.recording import Call, Node, Recorder, Traced

# In each recording. One rises and the other falls, so that no size can be mistaken for a multiple of the other.
TOKENS, LOGITS = (3, 5), (3, 2)
LITERALS = PLAIN | {torch.layout, torch.memory_format}


@dataclass(frozen=True)
class Size:
    """A multiple of the number of tokens or of logits."""

    factor: int
    unit: tuple[int, int]


Shape = tuple[int | Size, ...]


@dataclass(eq=False, repr=False)
class Value:
    """A tensor of a graph."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    is_contiguous: bool = True
    origin: Weight | Tensor | None = None
    node: Node | None = None  # which makes it

    @cached_property
    def row_axis(self) -> int | None:
        """The axis that grows with the batch, if there is just one."""
        axes = [axis for axis, size in enumerate(self.shape) if isinstance(size, Size)]
        return axes[0] if len(axes) == 1 else None

    @cached_property
    def is_fixed(self) -> bool:
        return not any(isinstance(size, Size) for size in self.shape)

    @cached_property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(1 if isinstance(size, Size) else size for size in self.shape)


class Signature(NamedTuple):
    """A call of a module, in terms of values and sizes."""

    module: nn.Module
    autocast: AutocastState
    attentions: range  # those of the forward that it makes
    inputs: tuple[Any, ...]
    input_spec: TreeSpec
    outputs: tuple[Any, ...]
    output_spec: TreeSpec


class Graph(NamedTuple):
    signature: Signature
    nodes: list[Node]  # of values. The target of one that calls an eager module is its `Signature`


def values_in(tree: Any) -> Iterator[Value]:
    if isinstance(tree, Value):
        yield tree
    elif isinstance(tree, tuple | list | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from values_in(item)


def find_graphs(recorder: Recorder, first: Call, second: Call) -> Iterator[Graph]:
    """Yield graphs for the largest calls that have one. `recorder` recorded `first`."""
    graph, eager_calls = find_graph(recorder, first, second)
    if graph is not None:
        yield graph
    for pair in _calls_within(first, second) if graph is None else eager_calls:
        yield from find_graphs(recorder, *pair)


def find_graph(recorder: Recorder, first: Call, second: Call) -> tuple[Graph | None, list[tuple[Call, Call]]]:
    """Return the graph of one call, unless its module is eager, and the calls of eager modules that the graph makes."""
    while first.module not in recorder.eager:
        joiner = _Joiner(recorder, first)
        try:
            return joiner.graph(second), joiner.eager_calls
        except _NotOneGraphError as error:
            recorder.eager.add(error.module)
    return None, []


def join_calls(recorder: Recorder, first: Call, second: Call) -> Graph | None:
    """For calls that are made up of several. If they have no graph, that says nothing about their module."""
    try:
        return _Joiner(recorder, first).graph(second)
    except _NotOneGraphError:
        return None


def _calls_within(first: Call, second: Call) -> Iterator[tuple[Call, Call]]:
    others: dict[nn.Module, list[Call]] = defaultdict(list)
    for call in second.body:
        if isinstance(call, Call):
            others[call.module].append(call)
    for call in first.body:
        if isinstance(call, Call) and others[call.module]:
            yield call, others[call.module].pop(0)


class _NotOneGraphError(Exception):
    def __init__(self, module: nn.Module) -> None:
        self.module = module  # whose code must run


class _Joiner:
    def __init__(self, recorder: Recorder, root: Call) -> None:
        self.recorder, self.root = recorder, root
        self.values: dict[Traced, tuple[Traced, Value]] = {}  # by the first recording's, with the second's
        self.nodes: list[Node] = []
        self.eager_calls: list[tuple[Call, Call]] = []
        self.current = root

    def graph(self, second: Call) -> Graph:
        first = self.root
        # Nothing but its outputs may tell that the module's own code did not run.
        made = self.recorder.traced[first.lifetime.start : first.lifetime.stop]
        leaks = {traced for traced in made if traced.last_read >= first.lifetime.stop}
        self._require(not first.writes_to_inputs and leaks <= {x for x in first.outputs[0] if isinstance(x, Traced)})
        inputs = self._define_all(first.inputs[0], second.inputs[0])
        self._add_body(first, second)
        outputs = self._join(tuple(first.outputs[0]), tuple(second.outputs[0]))
        return Graph(self._signature(first, second, inputs, outputs), self.nodes)

    def _add_body(self, first: Call, second: Call) -> None:
        outer, self.current = self.current, first
        self._require(len(first.body) == len(second.body))
        for one, other in zip(first.body, second.body, strict=True):
            if isinstance(one, Node) and isinstance(other, Node):
                self._require(one.target == other.target)
                arguments = self._join(one.args, other.args), self._join(one.kwargs, other.kwargs)
                self._add_node(Node(one.target, *arguments, list(self._define_all(one.outputs, other.outputs))))
                continue
            self._require(isinstance(one, Call) and isinstance(other, Call) and one.module is other.module)
            assert isinstance(one, Call) and isinstance(other, Call)
            if one.module in self.recorder.eager:
                self.eager_calls.append((one, other))
                inputs = self._join(tuple(one.inputs[0]), tuple(other.inputs[0]))
                outputs = self._define_all(one.outputs[0], other.outputs[0])
                self._add_node(Node(self._signature(one, other, inputs, outputs), inputs, {}, list(outputs)))
            else:
                self._add_body(one, other)
        self.current = outer

    def _add_node(self, node: Node) -> None:
        for value in values_in(node.outputs):
            value.node = node
        self.nodes.append(node)

    def _signature(self, first: Call, second: Call, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> Signature:
        facts = [(call.autocast, call.attentions, call.inputs[1], call.outputs[1]) for call in (first, second)]
        self._require(facts[0] == facts[1])
        autocast, attentions, input_spec, output_spec = facts[0]
        return Signature(first.module, autocast, attentions, inputs, input_spec, outputs, output_spec)

    def _define_all(self, first: list[Any], second: list[Any]) -> tuple[Any, ...]:
        self._require(len(first) == len(second))
        pairs = zip(first, second, strict=True)
        return tuple(self._define(a, b) if isinstance(a, Traced) else self._join(a, b) for a, b in pairs)

    def _define(self, first: Traced, second: Any) -> Value:
        self._require(isinstance(second, Traced) and first not in self.values)
        self._require((first.dtype, first.device) == (second.dtype, second.device))
        shape = self._join(tuple(first.shape), tuple(second.shape))
        value = Value(shape, first.dtype, first.device, first.is_contiguous)
        self.values[first] = second, value
        return value

    def _join(self, first: Any, second: Any) -> Any:
        self._require(type(first) is type(second))
        if isinstance(first, Traced):
            return self._find(first, second)
        if type(first) is tuple:
            self._require(len(first) == len(second))
            return tuple(map(self._join, first, second))
        if type(first) is dict:
            self._require(first.keys() == second.keys())
            return {name: self._join(item, second[name]) for name, item in first.items()}
        if type(first) is int and first != second:
            for unit in (TOKENS, LOGITS):
                if first % unit[0] == 0 and first // unit[0] * unit[1] == second:
                    return Size(first // unit[0], unit)
        self._require(isinstance(first, StandIn) or (type(first) in LITERALS and repr(first) == repr(second)))
        return first

    def _find(self, first: Traced, second: Traced) -> Value:
        if first not in self.values:
            if first.origin is None:  # it came here by another way than through arguments and results
                raise _NotOneGraphError(self.root.module)
            self._require(_is_same_origin(first.origin, second.origin))
            self._define(first, second).origin = first.origin
        twin, value = self.values[first]
        self._require(twin is second)
        return value

    def _require(self, condition: bool) -> None:
        if not condition:
            raise _NotOneGraphError(self.current.module)


def _is_same_origin(first: Weight | Tensor, second: Weight | Tensor | None) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first is second or (first.shape == second.shape and torch.equal(first, second))
    return first is second
