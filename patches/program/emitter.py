"""Collects the instructions of a lowering, and knows each value as a tensor, an expression or rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from hf_paged.kernels.fused import (
    Combine,
    Operation,
    Rows,
    Weight,
)
from hf_paged.patches.program.expressions import Expression
from hf_paged.patches.program.graph import Size, Value, values_in
from hf_paged.patches.program.recording import Node
from hf_paged.patches.program.rewrites import Rewriter, name_of


class Fused(NamedTuple):
    operation: Operation
    num_rows: Size


class ToRows(NamedTuple):
    value: Value
    rows: Rows


class ToTensor(NamedTuple):
    rows: Rows
    value: Value


Instruction = Node | Fused | ToRows | ToTensor


class Emitter:
    def __init__(self, rewriter: Rewriter, weight_dtypes: Sequence[torch.dtype]) -> None:
        self.rewriter, self.weight_dtypes = rewriter, weight_dtypes
        self.instructions: list[Instruction] = []
        self.fused: dict[Value, Expression] = {}  # the values that come from fused operations
        self._imported: dict[Value, Expression] = {}
        self._exported: set[Value] = set()
        self._makers: dict[Rows, Fused] = {}
        self._weights: dict[Rows, Weight] = {}

    def expression(self, value: Value) -> Expression:
        if value in self.fused:
            return self.fused[value]
        if value not in self._imported:
            self._imported[value] = self._seen_through(value) or self.imported(value)
        return self._imported[value]

    def _seen_through(self, value: Value) -> Expression | None:
        """Layers each reshape the same angles, and some add one to a weight. That needs no torch call."""
        node = value.node
        if node is not None and name_of(node) == "add" and not node.kwargs and is_number(node.args[1]):
            is_weight = self.weight_behind(node.args[0]) is not None and value.dtype in self.rewriter.dtypes
            return self.expression(node.args[0]).shifted(node.args[1]) if is_weight else None
        return None if node is None else self.view(node)

    def imported(self, value: Value) -> Expression:
        rows = Rows(math.prod(value.row_shape), value.dtype, value.is_fixed)
        self.instructions.append(ToRows(value, rows))
        if isinstance(value.origin, Weight) and self._is_readable(value):
            self._weights[rows] = value.origin
        return Expression.of(rows, value.row_shape)

    def rows(self, value: Value) -> Rows:
        rows = self._compute(self.expression(value), value)
        if value in self.fused:
            self.fused[value] = Expression.of(rows, value.row_shape)
        return rows

    def _compute(self, expression: Expression, like: Value) -> Rows:
        return expression.rows or self._emit(Combine(new_rows(like), expression.flat_terms()), like).output

    def computed(self, expression: Expression, like: Value) -> Expression:
        return Expression.of(self._compute(expression, like), like.row_shape)

    def _emit(self, operation: Operation, like: Value) -> Operation:
        self._makers[operation.output] = Fused(operation, count_rows(like))
        self.instructions.append(self._makers[operation.output])
        return operation

    def result(self, operation: Operation, value: Value) -> Expression:
        return Expression.of(self._emit(operation, value).output, value.row_shape)

    def export(self, tree: Any) -> None:
        for value in values_in(tree):
            if value in self.fused and value not in self._exported:
                self._exported.add(value)
                if 0 in value.shape:
                    options = {"dtype": value.dtype, "device": value.device}
                    self.instructions.append(Node(torch.ops.aten.empty.memory_format, (value.shape,), options, [value]))
                else:
                    self.instructions.append(ToTensor(self.rows(value), value))

    def operand(self, value: Value, output: Value) -> Expression:
        return self.expression(value).broadcast(output.row_shape)

    def view(self, node: Node) -> Expression | None:
        """Lower a node that leaves each token's numbers as they are, and in their order."""
        if name_of(node) not in ("reshape", "clone") and not self.rewriter.is_cast(node):
            return None
        source, (output,) = node.args[0], node.outputs
        if source.dtype not in self.rewriter.dtypes or layout(source) != layout(output):
            return None
        return self.expression(source).reshaped(output.row_shape)

    def weight_behind(self, value: Value) -> tuple[Weight, bool] | None:
        """Find the weight that a value is, casts aside, and whether its last two axes have changed places."""
        is_flipped = False
        while (node := value.node) is not None:
            name, rank = name_of(node), len(value.shape)
            swaps = name == "transpose" and {axis % rank for axis in node.args[1:]} == {rank - 2, rank - 1}
            if swaps or (name == "t" and rank == 2) or (name == "permute" and node.args[1] == (1, 0)):
                is_flipped = not is_flipped
            elif not (self.rewriter.is_cast(node) or (name == "reshape" and node.args[0].shape == value.shape)):
                return None
            value = node.args[0]
        return (value.origin, is_flipped) if isinstance(value.origin, Weight) and self._is_readable(value) else None

    def _is_readable(self, value: Value) -> bool:
        return value.is_contiguous and value.dtype in self.weight_dtypes

    def maker(self, expression: Expression) -> Operation | None:
        rows = expression.rows
        return self._makers[rows].operation if rows in self._makers else None

    def vector(self, expression: Expression) -> tuple[Weight | None, float]:
        """Find the weight that an expression repeats along the row, and the number that it adds."""
        factor = expression.factor
        if factor is None or factor.function or factor.source not in self._weights:
            return None, 0.0
        size, width = factor.source.width, factor.columns.size
        is_repeated = width % size == 0 and (factor.columns.reshape(-1, size) == np.arange(size)).all()
        return (self._weights[factor.source], factor.offset) if is_repeated else (None, 0.0)


def new_rows(like: Value) -> Rows:
    return Rows(math.prod(like.row_shape), like.dtype)


def count_rows(value: Value) -> Size:
    return cast(Size, value.shape[cast(int, value.row_axis)])


def layout(value: Value) -> object:
    """What a reshape keeps if it moves no number to another token."""
    if value.row_axis is None:
        return "fixed" if value.is_fixed else object()
    return count_rows(value), math.prod(value.row_shape[: value.row_axis])


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
