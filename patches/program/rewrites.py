"""Finds norms, GELUs and flattened heads in a graph by their structure, and drops what is repeated or not needed."""

import functools
import math
from collections.abc import Iterator
from typing import Any, cast

import torch

from hf_paged.patches.program.graph import Graph, Signature, Size, Value, values_in
from hf_paged.patches.program.recording import ATTENTION, Node

aten = torch.ops.aten
NORM = "norm"  # the target of a node whose arguments are the input, eps, whether it is centered, a weight and a bias
RESHAPES = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "alias", "detach"}


def name_of(node: Node | None) -> str:
    """The name of an ATen operator, in place or not. Other targets have none."""
    return _aten_name(node.target) if node is not None and isinstance(node.target, torch._ops.OpOverload) else ""


def _tags(node: Node) -> list[torch.Tag]:
    return node.target.tags if name_of(node) else []


@functools.cache
def _aten_name(operator: torch._ops.OpOverload) -> str:
    return str(operator.overloadpacket.__name__).removesuffix("_") if operator.namespace == "aten" else ""


class Rewriter:
    """`dtypes` are those that the model computes in. Rounding to one of them is no part of its structure."""

    def __init__(self, dtypes: set[torch.dtype]) -> None:
        self.dtypes = dtypes

    def rewrite(self, graph: Graph) -> Graph:
        for node in graph.nodes:
            if name_of(node) in RESHAPES and node.outputs[0].dtype == node.args[0].dtype:
                # These then hold for one token too, and for any strides.
                node.target, node.args, node.kwargs = aten.reshape.default, (node.args[0], node.outputs[0].shape), {}
            elif name_of(node) in ("new_empty", "new_zeros", "empty_like", "zeros_like"):  # which read no value
                options = {"dtype": node.outputs[0].dtype, "device": node.outputs[0].device}
                node.target, node.args, node.kwargs = aten.zeros.default, (node.outputs[0].shape,), options
        graph = _without_repeats(graph)
        used = set(values_in([graph.signature.outputs, *((node.args, node.kwargs) for node in graph.nodes)]))
        for node in graph.nodes:
            if used.isdisjoint(values_in(node.outputs[1:])) and (norm := self._as_norm(node)):
                node.target, node.args, node.kwargs, node.outputs = NORM, norm, {}, node.outputs[:1]
            elif x := self._as_gelu_tanh(node):
                node.target, node.args, node.kwargs = aten.gelu.default, (x,), {"approximate": "tanh"}
        graph = graph._replace(nodes=_needed(graph))
        self._unflatten_heads(graph)
        return graph

    def _unflatten_heads(self, graph: Graph) -> None:
        """Read `[tokens * heads, size]` as `[tokens, heads, size]`, where only norms and arithmetic see that shape."""

        def flat_values(tree: Any) -> set[Value]:
            return {x for x in values_in(tree) if len(x.shape) == 2 and getattr(x.shape[0], "factor", 1) > 1}

        regions: dict[Value, set[Value]] = {}
        fixed = flat_values((graph.signature.inputs, graph.signature.outputs))
        for node in graph.nodes:
            tensors = list(values_in((node.args, node.kwargs, node.outputs)))
            if flat := flat_values(tensors):
                is_pointwise = node.target is NORM or self.is_cast(node) or torch.Tag.pointwise in _tags(node)
                is_plain = is_pointwise and all(x in flat or (x.is_fixed and len(x.shape) < 2) for x in tensors)
                fixed |= set() if is_plain or name_of(node) == "reshape" else flat
                region = flat.union(*(regions.get(x, ()) for x in flat))
                regions.update(dict.fromkeys(region, region))
        for value, region in regions.items():
            if region.isdisjoint(fixed):
                rows, size = cast(Size, value.shape[0]), value.shape[1]
                value.shape = Size(1, rows.unit), rows.factor, size
                for name in ("row_axis", "row_shape"):
                    vars(value).pop(name, None)
                if value.node is not None and name_of(value.node) == "reshape":
                    value.node.args = value.node.args[0], value.shape

    def is_cast(self, node: Node | None) -> bool:
        if node is None or name_of(node) != "_to_copy":
            return False
        source, result = node.args[0], node.outputs[0]
        return {source.dtype, result.dtype} <= self.dtypes and source.device == result.device

    def _operands(self, value: Any, name: str) -> tuple[Any, ...]:
        """The arguments of the operator that made a value, casts aside, if that has this name and no options."""
        node = self._uncast(value).node if isinstance(value, Value) else None
        if node is None or name_of(node) != name or any(option is not None for option in node.kwargs.values()):
            return ()
        return tuple(node.args)

    def _uncast(self, value: Value) -> Value:
        while value.node is not None and self.is_cast(value.node):
            value = value.node.args[0]
        return value

    def _is_same(self, first: Any, second: Any) -> bool:
        if isinstance(first, Value) and isinstance(second, Value):
            return self._uncast(first) is self._uncast(second)
        return bool(first == second)

    def _mean_of(self, value: Any) -> Value | None:
        match self._operands(value, "mean"):
            case (Value() as x, (int(axis),), True) if axis % len(x.shape) == len(x.shape) - 1:
                return x
        return None

    def _as_norm(self, node: Node) -> tuple[Any, ...] | None:
        x, name = node.args[0] if node.args else None, name_of(node)
        if name in ("native_layer_norm", "_fused_rms_norm") and self._has_rows(x) and len(node.args[1]) == 1:
            if name == "native_layer_norm":
                return x, node.args[4], True, node.args[2], node.args[3]
            return None if node.args[3] is None else (x, node.args[3], False, node.args[2], None)
        for x, factor in (node.args, node.args[::-1]) if name == "mul" else ():
            power = self._operands(factor, "pow")
            roots = self._operands(factor, "rsqrt") or (power[:1] if power[1:] == (-0.5,) else ())
            match self._operands(roots[0], "add") if roots and self._has_rows(x) else ():
                case (mean, float(eps)) if self._is_square(self._mean_of(mean), x):
                    match self._operands(x, "sub"):
                        case (Value() as raw, center) if self._is_same(self._mean_of(center), raw):
                            return raw, eps, True, None, None
                    return x, eps, False, None, None
        return None

    def _has_rows(self, x: Any) -> bool:
        return isinstance(x, Value) and x.dtype in self.dtypes and x.row_axis not in (None, len(x.shape) - 1)

    def _is_square(self, square: Value | None, x: Value) -> bool:
        operands = self._operands(square, "pow") or self._operands(square, "mul")
        second = x if self._operands(square, "mul") else 2
        return len(operands) == 2 and self._is_same(operands[0], x) and self._is_same(operands[1], second)

    def _as_gelu_tanh(self, node: Node) -> Value | None:
        """Match `0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`."""
        for half, gate in (node.args, node.args[::-1]) if name_of(node) == "mul" else ():
            x = self._without(half, "mul", 0.5)
            for inner in self._operands(self._without(gate, "add", 1), "tanh") if x else ():
                match self._operands(self._without(inner, "mul", math.sqrt(2 / math.pi)), "add"):
                    case (linear, cubic) if self._is_same(linear, x):
                        cube = self._operands(self._without(cubic, "mul", 0.044715), "pow")
                        if cube[1:] == (3,) and self._is_same(cube[0], x):
                            return x
        return None

    def _without(self, value: Any, name: str, number: float) -> Value | None:
        """The other operand, if a value was made by that operator and that number."""
        operands = self._operands(value, name)
        return operands[0] if operands[1:] == (number,) else None


def _without_repeats(graph: Graph) -> Graph:
    """Compute once what several layers compute alike, such as their copies of the angles of a rotation."""
    earlier: dict[str, Node] = {}
    replacements: dict[Value, Value] = {}
    nodes = []

    def replaced(tree: Any) -> Any:
        if isinstance(tree, tuple):
            return tuple(map(replaced, tree))
        return replacements.get(tree, tree) if isinstance(tree, Value) else tree

    for node in graph.nodes:
        node.args, node.kwargs = replaced(node.args), {name: replaced(item) for name, item in node.kwargs.items()}
        is_pure = name_of(node) or getattr(node.target, "is_pure", False)
        first = earlier.setdefault(repr((node.target, node.args, node.kwargs)), node) if is_pure else node
        if first is node:
            nodes.append(node)
        else:
            replacements.update(zip(values_in(node.outputs), values_in(first.outputs), strict=True))
    return Graph(graph.signature._replace(outputs=replaced(graph.signature.outputs)), nodes)


def _needed(graph: Graph) -> list[Node]:
    def backwards() -> Iterator[Node]:
        needed = set(values_in(graph.signature.outputs))
        for node in reversed(graph.nodes):
            has_effect = node.target is ATTENTION or isinstance(node.target, Signature)
            if has_effect or not needed.isdisjoint(values_in(node.outputs)):
                needed.update(values_in((node.args, node.kwargs)))
                yield node

    return list(backwards())[::-1]
