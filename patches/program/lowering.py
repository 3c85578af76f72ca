"""Turns a graph into instructions: fused operations on rows where its nodes allow, and torch calls elsewhere.

Linear layers, norms and attention are operations of their own. What lies between them, token by token, is gathered
into expressions, and computed only where something needs the rows or would otherwise compute them twice.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from hf_paged.kernels.fused import (
    Attention,
    Combine,
    Convolution,
    DeltaRule,
    Factor,
    Function,
    Fusions,
    Linear,
    Lookup,
    Media,
    Norm,
    Operation,
    Ranking,
    Rows,
    Weight,
    expert_linear,
    int8_linear,
)
from hf_paged.patches.model.attention import with_media
from hf_paged.patches.program import expressions
from hf_paged.patches.program.angles import casts_to_angles
from hf_paged.patches.program.expressions import Expression
from hf_paged.patches.program.graph import Graph, Size, Value, values_in
from hf_paged.patches.program.inlining import CONVOLUTION, DELTA_RULE
from hf_paged.patches.program.recording import ATTENTION, Node
from hf_paged.patches.program.rewrites import NORM, Rewriter, name_of

FUNCTIONS: dict[str, Function] = {"silu": "silu", "gelu": "gelu", "tanh": "tanh", "sigmoid": "sigmoid", "relu": "relu"}
OWN_PRODUCTS = (expert_linear, int8_linear)  # some of their inputs are integers
REARRANGING = {
    "t",
    "transpose",
    "permute",
    "expand",
    "repeat",
    "slice",
    "select",
    "split",
    "split_with_sizes",
    "unbind",
}
MAX_ID = 2**24  # that a float32 holds exactly
MAX_RANKED = 512  # numbers in a row: a router's, and not a vocabulary
MAX_SUMMED = 16  # terms into which a sum over an axis is written out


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
# Of an attention call's number, its output, queries, keys, values and sinks.
AttentionMaker = Callable[[int, Rows, Rows, Rows, Rows, Rows | None], Attention]


class Lowering:
    """Not all of its instructions are needed: an operation that takes in its successor is added again."""

    def __init__(self, rewriter: Rewriter, fusions: Fusions, attention: AttentionMaker, ranks: bool) -> None:
        """Without `ranks`, torch finds a row's largest numbers."""
        self.rankings = ("_softmax", "topk") if ranks else ("_softmax",)
        self.rewriter, self.weight_dtypes, self.attention = rewriter, fusions.dtypes, attention
        self.runs_whole_step = fusions.runs_whole_step
        self.instructions: list[Instruction] = []
        self._fused: dict[Value, Expression] = {}  # the values that come from fused operations
        self._imported: dict[Value, Expression] = {}
        self._exported: set[Value] = set()
        self._makers: dict[Rows, Fused] = {}
        self._weights: dict[Rows, Weight] = {}
        self._uses: Counter[Value] = Counter()
        self._angles: set[Node] = set()

    def lower(self, graph: Graph) -> list[Instruction]:
        nodes = graph.nodes
        self._uses.update(values_in([graph.signature.outputs, *((node.args, node.kwargs) for node in nodes)]))
        self._angles = casts_to_angles(nodes) if self.runs_whole_step else set()
        for node in nodes:
            results = self._lower(node)
            if results is None:
                self._export((node.args, node.kwargs))
                self.instructions.append(node)
                continue
            for value, result in zip(node.outputs, results, strict=True):
                self._fused[value] = result
                if self._uses[value] > 1 and not result.is_cheap:
                    self._rows(value)
        self._export(graph.signature.outputs)
        return self.instructions

    def _lower(self, node: Node) -> list[Expression] | None:
        if node.target is ATTENTION:
            return [self._attention(node)]
        if node.target is NORM:
            return [self._norm(node)]
        if node.target in (CONVOLUTION, DELTA_RULE):
            return [self._recurrence(node)]
        inputs, name = list(values_in((node.args, node.kwargs))), name_of(node)
        if name in self.rankings and inputs[0] in self._fused:
            return self._ranking(node)
        if self.runs_whole_step and (result := self._from_tokens(node)):
            return [result]
        if not self._is_by_rows(node, inputs):
            return None
        if node.target is expert_linear or name in ("mm", "addmm"):
            result = self._linear(node)
        elif node.target is int8_linear:
            result = self._int8_linear(node)
        elif name not in FUNCTIONS and not any(value in self._fused for value in inputs):
            return None
        elif name in REARRANGING:
            return self._rearrange(node)
        elif name == "slice_scatter":
            result = self._scatter(node)
        elif name in ("cat", "stack"):
            result = self._join(node)
        else:
            result = self._view(node) or self._arithmetic(node)
        return None if result is None else [result]

    def _is_by_rows(self, node: Node, inputs: list[Value]) -> bool:
        """Whether a node makes floats for as many rows as it is given."""
        outputs = node.outputs
        if not all(
            isinstance(x, Value) and x.row_axis is not None and x.dtype in self.rewriter.dtypes for x in outputs
        ):
            return False
        counts = {
            _count(value) if value.row_axis is not None else None for value in (*inputs, *outputs) if not value.is_fixed
        }
        is_float = all(value.dtype in self.rewriter.dtypes for value in inputs) or node.target in OWN_PRODUCTS
        may_be_empty = name_of(node) in ("slice", "cat")  # as is the part of a head that is not rotated
        has_size = may_be_empty or all(0 not in value.shape for value in (*inputs, *outputs))
        return len(counts) == len({x.device for x in (*inputs, *outputs)}) == 1 and is_float and has_size

    # Between tensors, expressions and rows

    def _expression(self, value: Value) -> Expression:
        if value in self._fused:
            return self._fused[value]
        if value not in self._imported:
            self._imported[value] = self._seen_through(value) or self._import(value)
        return self._imported[value]

    def _seen_through(self, value: Value) -> Expression | None:
        """Layers each reshape the same angles, and some add one to a weight. That needs no torch call."""
        node = value.node
        if node is not None and name_of(node) == "add" and not node.kwargs and _is_number(node.args[1]):
            is_weight = self._weight_behind(node.args[0]) is not None and value.dtype in self.rewriter.dtypes
            return self._expression(node.args[0]).shifted(node.args[1]) if is_weight else None
        return None if node is None else self._view(node)

    def _import(self, value: Value) -> Expression:
        rows = Rows(math.prod(value.row_shape), value.dtype, value.is_fixed)
        self.instructions.append(ToRows(value, rows))
        if isinstance(value.origin, Weight) and self._is_readable(value):
            self._weights[rows] = value.origin
        return Expression.of(rows, value.row_shape)

    def _rows(self, value: Value) -> Rows:
        rows = self._compute(self._expression(value), value)
        if value in self._fused:
            self._fused[value] = Expression.of(rows, value.row_shape)
        return rows

    def _compute(self, expression: Expression, like: Value) -> Rows:
        return expression.rows or self._emit(Combine(_new_rows(like), expression.flat_terms()), like).output

    def _computed(self, expression: Expression, like: Value) -> Expression:
        return Expression.of(self._compute(expression, like), like.row_shape)

    def _emit(self, operation: Operation, like: Value) -> Operation:
        self._makers[operation.output] = Fused(operation, _count(like))
        self.instructions.append(self._makers[operation.output])
        return operation

    def _result(self, operation: Operation, value: Value) -> Expression:
        return Expression.of(self._emit(operation, value).output, value.row_shape)

    def _export(self, tree: Any) -> None:
        for value in values_in(tree):
            if value in self._fused and value not in self._exported:
                self._exported.add(value)
                if 0 in value.shape:
                    options = {"dtype": value.dtype, "device": value.device}
                    self.instructions.append(Node(torch.ops.aten.empty.memory_format, (value.shape,), options, [value]))
                else:
                    self.instructions.append(ToTensor(self._rows(value), value))

    # Operations of their own

    def _attention(self, node: Node) -> Expression:
        number, *states, sinks = node.args
        shared = None if sinks is None else cast(Factor, self._import(sinks).factor).source
        query, key, value = map(self._rows, states)
        (output,) = node.outputs
        return self._result(self.attention(number, _new_rows(output), query, key, value, shared), output)

    def _from_tokens(self, node: Node) -> Expression | None:
        """Lower what reads the ids of the tokens, their positions, their images, or which of them want logits."""
        if node in self._angles:
            positions = node.args[0]
            while name_of(positions.node) in ("reshape", "expand") and _is_same_rows(positions, positions.node.args[0]):
                positions = positions.node.args[0]
            return self._import(positions).reshaped(node.outputs[0].row_shape)
        output, name = node.outputs[0] if node.outputs else None, name_of(node)
        if not isinstance(output, Value) or output.row_axis is None or output.dtype not in self.rewriter.dtypes:
            return None
        if node.target is with_media and node.args[0] in self._fused and output.row_axis == len(output.shape) - 2:
            return self._result(Media(_new_rows(output), self._rows(node.args[0]), node.args[1]), output)
        if name == "embedding":
            (weight, ids), found = node.args[:2], self._weight_behind(node.args[0])
            if found and not found[1] and math.prod(ids.row_shape) == 1 and weight.shape[0] <= MAX_ID:
                return self._result(Lookup(_new_rows(output), self._rows(ids), found[0]), output)
        if name == "index" and node.args[0] in self._fused:
            x, (*skipped, ids) = node.args
            if (
                len(skipped) == x.row_axis == output.row_axis
                and not any(skipped)
                and ids.row_shape == (1,)
                and not ids.is_fixed
            ):
                return self._result(Lookup(_new_rows(output), self._rows(ids), self._rows(x)), output)
        return None

    def _recurrence(self, node: Node) -> Expression:
        (layer, *inputs), (output,) = node.args, node.outputs
        if node.target is CONVOLUTION:
            x, weight, bias = inputs
            convolution = Convolution(_new_rows(output), self._rows(x), weight.origin, bias and bias.origin, layer)
            return self._result(convolution, output)
        query, key, value, log_decay, beta = map(self._rows, inputs)
        shape = output.shape[2], inputs[1].shape[3], output.shape[3]
        return self._result(DeltaRule(_new_rows(output), query, key, value, log_decay, beta, shape, layer), output)

    def _norm(self, node: Node) -> Expression:
        (x, eps, is_centered, weight, bias), (output,) = node.args, node.outputs
        result = self._result(Norm(_new_rows(output), self._rows(x), x.shape[-1], eps, is_centered), output)
        if weight is not None:
            result = self._multiply(result, self._operand(weight, output), output)
        return result if bias is None else self._add(result, self._operand(bias, output), output)

    def _ranking(self, node: Node) -> list[Expression] | None:
        x, is_softmax = node.args[0], name_of(node) == "_softmax"
        axis, *options = node.args[1:2] if is_softmax else node.args[2:] or (-1,)
        is_whole_row = x.shape[-1] == math.prod(x.row_shape) <= MAX_RANKED and axis in (-1, len(x.shape) - 1)
        is_usual = all(options) and not node.kwargs and x.dtype in self.rewriter.dtypes  # the largest, in order
        if not (is_whole_row and is_usual and node.outputs[0].shape[-1] in range(1, MAX_RANKED + 1)):
            return None
        kinds = zip(node.outputs, ("softmax",) if is_softmax else ("values", "places"), strict=True)
        return [self._result(Ranking(_new_rows(y), self._rows(x), cast(Any, kind)), y) for y, kind in kinds]

    def _linear(self, node: Node) -> Expression | None:
        (output,) = node.outputs
        if node.target is expert_linear:
            x, choices, matrix, bias = node.args
        else:
            *biases, x, matrix = node.args
            choices, bias = None, next(iter(biases), None)
        found = self._weight_behind(matrix)
        if found is None or x.row_axis != 0 or any(factor != 1 for factor in node.kwargs.values()):
            return None
        weight, is_flipped = found
        if choices is None:  # `mm` takes `[inputs, outputs]`
            result = self._result(Linear(_new_rows(output), self._rows(x), weight, None, not is_flipped), output)
            return result if bias is None else self._add(result, self._operand(bias, output), output)
        biases_found = (None, False) if bias is None else self._weight_behind(bias)
        if biases_found is None or (bias is not None and bias.dtype != weight.dtype):
            return None
        linear = Linear(_new_rows(output), self._rows(x), weight, biases_found[0], is_flipped, self._rows(choices))
        return self._result(linear, output)

    def _int8_linear(self, node: Node) -> Expression | None:
        (x, weight, scales), (output,) = node.args, node.outputs
        if x.row_axis != 0:
            return None
        return self._result(Linear(_new_rows(output), self._rows(x), weight.origin, scales=scales.origin), output)

    def _weight_behind(self, value: Value) -> tuple[Weight, bool] | None:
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

    # Expressions

    def _view(self, node: Node) -> Expression | None:
        """Lower a node that leaves each token's numbers as they are, and in their order."""
        if name_of(node) not in ("reshape", "clone") and not self.rewriter.is_cast(node):
            return None
        source, (output,) = node.args[0], node.outputs
        if source.dtype not in self.rewriter.dtypes or _layout(source) != _layout(output):
            return None
        return self._expression(source).reshaped(output.row_shape)

    def _rearrange(self, node: Node) -> list[Expression] | None:
        """Have the operator itself move the lists of columns. It must leave the tokens alone."""
        source, name = node.args[0], name_of(node)
        if name in ("slice", "select", "split", "split_with_sizes", "unbind"):
            place = 2 if name.startswith("split") else 1
            axis = node.args[place] if len(node.args) > place else node.kwargs.get("dim", 0)
            if axis % len(source.shape) == source.row_axis:
                is_whole = name == "slice" and node.args[2:] in ((0, _count(source)), (0, 2**63 - 1))
                return [self._fused[source]] if is_whole else None
        arguments = _for_one_token(node.args[1:])

        def moved(index: int, columns: np.ndarray) -> np.ndarray:
            result = node.target(torch.from_numpy(columns.copy()), *arguments, **node.kwargs)
            return np.asarray((result[index] if isinstance(result, list | tuple) else result).numpy())

        return [self._fused[source].rearranged(functools.partial(moved, index)) for index in range(len(node.outputs))]

    def _join(self, node: Node) -> Expression | None:
        values = [value for value in node.args[0] if 0 not in value.shape]
        axis = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
        if not values or any(value.row_axis is None or value.row_axis != values[0].row_axis for value in values):
            return None
        joining = np.stack if name_of(node) == "stack" else np.concatenate
        return expressions.join(self._parts(values), lambda arrays: joining(arrays, axis))

    def _scatter(self, node: Node) -> Expression | None:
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
        parts = [self._expression(value) for value in values]
        return [self._computed(p, value) if p.has_constant else p for p, value in zip(parts, values, strict=True)]

    def _arithmetic(self, node: Node) -> Expression | None:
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
                return self._multiply(self._operand(x, output), self._operand(y, output), output)
            case "softplus", (Value() as x,):
                return self._apply("softplus", x, output)
            case "copy", (_, Value() as x):
                return self._operand(x, output)
            case "neg", (x,):
                return self._operand(x, output).scaled(-1)
            case "pow", (Value() as x, 2 | 3 as power):
                base = self._operand(x, output)
                base = base if base.is_cheap else self._computed(base, output)
                return functools.reduce(expressions.multiply, [base] * int(power))
            case "mul" | "div", (Value() as x, number) if _is_number(number) and number:
                return self._operand(x, output).scaled(number if name == "mul" else 1 / number)
            case "add" | "sub", (Value() as x, number) if _is_number(number):
                return self._operand(x, output).shifted(number if name == "add" else -number)
            case "mul", (Value() as x, Value() as y):
                return self._multiply(self._operand(x, output), self._operand(y, output), output)
            case "div", (Value() as x, Value() as y) if y in self._fused:
                inverse = cast(Expression, self._apply("reciprocal", y, y)).broadcast(output.row_shape)
                return self._multiply(self._operand(x, output), inverse, output)
            case "add" | "sub", (Value() as x, Value() as y):
                second = self._operand(y, output).scaled(1 if name == "add" else -1)
                return self._add(self._operand(x, output), second, output)
        return None

    def _operand(self, value: Value, output: Value) -> Expression:
        return self._expression(value).broadcast(output.row_shape)

    def _apply(self, function: Function, x: Value, output: Value) -> Expression | None:
        operand = self._operand(x, output)
        return operand.applied(function) or self._computed(operand, output).applied(function)

    def _sum(self, x: Value, axis: int, output: Value) -> Expression | None:
        if x.row_shape[axis] > MAX_SUMMED:
            return None
        whole = self._expression(x)
        parts = (whole.rearranged(functools.partial(np.take, indices=i, axis=axis)) for i in range(x.row_shape[axis]))
        return expressions.add(parts).reshaped(output.row_shape)

    def _multiply(self, first: Expression, second: Expression, output: Value) -> Expression:
        for one, other in ((first, second), (second, first)):
            norm, (weight, offset) = self._maker(one), self._vector(other)
            if isinstance(norm, Norm) and not norm.weight and weight and weight.shape.numel() % norm.size == 0:
                return self._result(
                    norm._replace(output=_new_rows(output), weight=weight, weight_offset=offset), output
                )
        # A sum is multiplied out only by something cheap, which each of its terms then computes again.
        if len(first.terms) > 1 and not second.is_cheap:
            first = self._computed(first, output)
        if len(second.terms) > 1 and not first.is_cheap:
            second = self._computed(second, output)
        return expressions.multiply(first, second)

    def _add(self, first: Expression, second: Expression, output: Value) -> Expression:
        for one, other in ((first, second), (second, first)):
            maker, (bias, offset) = self._maker(one), self._vector(other)
            if isinstance(maker, Norm | Linear) and maker.weight and not maker.bias and bias and not offset:
                size = maker.weight.shape.numel() if isinstance(maker, Norm) else maker.output.width
                has_experts = isinstance(maker, Linear) and maker.choices
                dtype = maker.dtype if isinstance(maker, Linear) else maker.weight.dtype
                if (bias.shape.numel(), bias.dtype) == (size, dtype) and not has_experts:
                    return self._result(maker._replace(output=_new_rows(output), bias=bias), output)
        return expressions.add([first, second])

    def _maker(self, expression: Expression) -> Operation | None:
        rows = expression.rows
        return self._makers[rows].operation if rows in self._makers else None

    def _vector(self, expression: Expression) -> tuple[Weight | None, float]:
        """Find the weight that an expression repeats along the row, and the number that it adds."""
        factor = expression.factor
        if factor is None or factor.function or factor.source not in self._weights:
            return None, 0.0
        size, width = factor.source.width, factor.columns.size
        is_repeated = width % size == 0 and (factor.columns.reshape(-1, size) == np.arange(size)).all()
        return (self._weights[factor.source], factor.offset) if is_repeated else (None, 0.0)


def _new_rows(like: Value) -> Rows:
    return Rows(math.prod(like.row_shape), like.dtype)


def _count(value: Value) -> Size:
    return cast(Size, value.shape[cast(int, value.row_axis)])


def _layout(value: Value) -> object:
    """What a reshape keeps if it moves no number to another token."""
    if value.row_axis is None:
        return "fixed" if value.is_fixed else object()
    return _count(value), math.prod(value.row_shape[: value.row_axis])


def _is_same_rows(first: Value, second: Value) -> bool:
    return _layout(first) == _layout(second) and math.prod(first.row_shape) == math.prod(second.row_shape)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _for_one_token(tree: Any) -> Any:
    if isinstance(tree, tuple):
        return tuple(map(_for_one_token, tree))
    return 1 if isinstance(tree, Size) else tree
