"""Lowers what works token by token, such as sums, products, slices and joins, into expressions."""

import functools
from typing import Any, cast

import numpy as np
import torch

from hf_paged.kernels.fused import (
    Function,
    Linear,
    Norm,
)
from hf_paged.patches.program import expressions
from hf_paged.patches.program.emitter import Emitter, count_rows, is_number, new_rows
from hf_paged.patches.program.expressions import Expression
from hf_paged.patches.program.graph import Size, Value
from hf_paged.patches.program.recording import Node
from hf_paged.patches.program.rewrites import name_of

FUNCTIONS: dict[str, Function] = {"silu": "silu", "gelu": "gelu", "tanh": "tanh", "sigmoid": "sigmoid", "relu": "relu"}
MAX_SUMMED = 16  # terms into which a sum over an axis is written out


class Algebra:
    def __init__(self, emitter: Emitter, runs_whole_step: bool) -> None:
        self.emitter, self.runs_whole_step = emitter, runs_whole_step

    def rearrange(self, node: Node) -> list[Expression] | None:
        """Have the operator itself move the lists of columns. It must leave the tokens alone."""
        source, name = node.args[0], name_of(node)
        if name in ("slice", "select", "split", "split_with_sizes", "unbind"):
            place = 2 if name.startswith("split") else 1
            axis = node.args[place] if len(node.args) > place else node.kwargs.get("dim", 0)
            if axis % len(source.shape) == source.row_axis:
                is_whole = name == "slice" and node.args[2:] in ((0, count_rows(source)), (0, 2**63 - 1))
                return [self.emitter.fused[source]] if is_whole else None
        arguments = _for_one_token(node.args[1:])

        def moved(index: int, columns: np.ndarray) -> np.ndarray:
            result = node.target(torch.from_numpy(columns.copy()), *arguments, **node.kwargs)
            return np.asarray((result[index] if isinstance(result, list | tuple) else result).numpy())

        return [
            self.emitter.fused[source].rearranged(functools.partial(moved, index)) for index in range(len(node.outputs))
        ]

    def join(self, node: Node) -> Expression | None:
        values = [value for value in node.args[0] if 0 not in value.shape]
        axis = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
        if not values or any(value.row_axis is None or value.row_axis != values[0].row_axis for value in values):
            return None
        joining = np.stack if name_of(node) == "stack" else np.concatenate
        return expressions.join(self._parts(values), lambda arrays: joining(arrays, axis))

    def scatter(self, node: Node) -> Expression | None:
        whole, part, axis, *bounds = node.args
        if axis % len(whole.shape) == whole.row_axis or not all(type(bound) is int for bound in bounds):
            return None
        place = (slice(None),) * (axis % len(whole.shape)) + (slice(*bounds),)

        def overwritten(arrays: list[np.ndarray]) -> np.ndarray:
            columns = arrays[0].copy()
            columns[place] = arrays[1]
            return columns

        return expressions.join(self._parts([whole, part]), overwritten) if len(bounds) > 1 else None

    def _parts(self, values: list[Value]) -> list[Expression]:
        parts = [self.emitter.expression(value) for value in values]
        return [
            self.emitter.computed(p, value) if p.has_constant else p for p, value in zip(parts, values, strict=True)
        ]

    def arithmetic(self, node: Node) -> Expression | None:
        name, output = name_of(node), node.outputs[0]
        options = {key: option for key, option in node.kwargs.items() if option is not None}
        if name == "sum" and len(node.args) > 1 and len(node.args[1] or ()) == 1:
            return self._sum(node.args[0], node.args[1][0], output)
        if name == "gelu" and options == {"approximate": "tanh"}:
            return self._apply("gelu_tanh", node.args[0], output)
        if options:
            return None
        match name, node.args:
            case _, (Value() as x,) if name in FUNCTIONS:
                return self._apply(FUNCTIONS[name], x, output)
            case "cos" | "sin", (Value() as x,) if self.runs_whole_step:
                return self._apply(cast(Function, name), x, output)
            case "bmm", (Value() as x, Value() as y) if x.shape[-1] == 1 and self.runs_whole_step:
                return self.multiply(self.emitter.operand(x, output), self.emitter.operand(y, output), output)
            case "softplus", (Value() as x,):
                return self._apply("softplus", x, output)
            case "copy", (_, Value() as x):
                return self.emitter.operand(x, output)
            case "neg", (x,):
                return self.emitter.operand(x, output).scaled(-1)
            case "pow", (Value() as x, 2 | 3 as power):
                base = self.emitter.operand(x, output)
                base = base if base.is_cheap else self.emitter.computed(base, output)
                return functools.reduce(expressions.multiply, [base] * int(power))
            case "mul" | "div", (Value() as x, number) if is_number(number) and number:
                return self.emitter.operand(x, output).scaled(number if name == "mul" else 1 / number)
            case "add" | "sub", (Value() as x, number) if is_number(number):
                return self.emitter.operand(x, output).shifted(number if name == "add" else -number)
            case "mul", (Value() as x, Value() as y):
                return self.multiply(self.emitter.operand(x, output), self.emitter.operand(y, output), output)
            case "div", (Value() as x, Value() as y) if y in self.emitter.fused:
                inverse = cast(Expression, self._apply("reciprocal", y, y)).broadcast(output.row_shape)
                return self.multiply(self.emitter.operand(x, output), inverse, output)
            case "add" | "sub", (Value() as x, Value() as y):
                second = self.emitter.operand(y, output).scaled(1 if name == "add" else -1)
                return self.add(self.emitter.operand(x, output), second, output)
        return None

    def _apply(self, function: Function, x: Value, output: Value) -> Expression | None:
        operand = self.emitter.operand(x, output)
        return operand.applied(function) or self.emitter.computed(operand, output).applied(function)

    def _sum(self, x: Value, axis: int, output: Value) -> Expression | None:
        if x.row_shape[axis] > MAX_SUMMED:
            return None
        whole = self.emitter.expression(x)
        parts = (whole.rearranged(functools.partial(np.take, indices=i, axis=axis)) for i in range(x.row_shape[axis]))
        return expressions.add(parts).reshaped(output.row_shape)

    def multiply(self, first: Expression, second: Expression, output: Value) -> Expression:
        for one, other in ((first, second), (second, first)):
            norm, (weight, offset) = self.emitter.maker(one), self.emitter.vector(other)
            if isinstance(norm, Norm) and not norm.weight and weight and weight.shape.numel() % norm.size == 0:
                return self.emitter.result(
                    norm._replace(output=new_rows(output), weight=weight, weight_offset=offset), output
                )
        # A sum is multiplied out only by something cheap, which each of its terms then computes again.
        if len(first.terms) > 1 and not second.is_cheap:
            first = self.emitter.computed(first, output)
        if len(second.terms) > 1 and not first.is_cheap:
            second = self.emitter.computed(second, output)
        return expressions.multiply(first, second)

    def add(self, first: Expression, second: Expression, output: Value) -> Expression:
        for one, other in ((first, second), (second, first)):
            maker, (bias, offset) = self.emitter.maker(one), self.emitter.vector(other)
            if isinstance(maker, Norm | Linear) and maker.weight and not maker.bias and bias and not offset:
                size = maker.weight.shape.numel() if isinstance(maker, Norm) else maker.output.width
                has_experts = isinstance(maker, Linear) and not maker.is_one_matrix
                dtype = maker.dtype if isinstance(maker, Linear) else maker.weight.dtype
                if (bias.shape.numel(), bias.dtype) == (size, dtype) and not has_experts:
                    return self.emitter.result(maker._replace(output=new_rows(output), bias=bias), output)
        return expressions.add([first, second])


def _for_one_token(tree: Any) -> Any:
    if isinstance(tree, tuple):
        return tuple(map(_for_one_token, tree))
    return 1 if isinstance(tree, Size) else tree
