"""Turns a graph into instructions: fused operations on rows where its nodes allow, and torch calls elsewhere.

Linear layers, norms and attention are operations of their own. What lies between them, token by token, is gathered
into expressions, and computed only where something needs the rows or would otherwise compute them twice.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, cast

from hf_paged.kernels.fused import (
    Attention,
    Convolution,
    DeltaRule,
    Factor,
    Heads,
    Linear,
    Lookup,
    Media,
    Norm,
    Ranking,
    Rows,
    WeightFormat,
)
from hf_paged.kernels.plain import expert_linear, head_linear, quantized_linear
from hf_paged.kernels.segments import Fusions
from hf_paged.patches.model.attention import with_media
from hf_paged.patches.program.algebra import FUNCTIONS, Algebra
from hf_paged.patches.program.angles import casts_to_angles
from hf_paged.patches.program.emitter import Emitter, Instruction, count_rows, layout, new_rows
from hf_paged.patches.program.expressions import Expression
from hf_paged.patches.program.graph import Graph, Value, values_in
from hf_paged.patches.program.inlining import CONVOLUTION, DELTA_RULE
from hf_paged.patches.program.recording import ATTENTION, Node
from hf_paged.patches.program.rewrites import NORM, Rewriter, name_of

OWN_PRODUCTS = (expert_linear, quantized_linear)  # some of their inputs are integers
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
# Of an attention call's number, its output, queries, keys, values and sinks.
AttentionMaker = Callable[[int, Rows, Rows, Rows, Rows, Rows | None], Attention]


class Lowering:
    """Not all of its instructions are needed: an operation that takes in its successor is added again."""

    def __init__(self, rewriter: Rewriter, fusions: Fusions, attention: AttentionMaker, ranks: bool) -> None:
        """Without `ranks`, torch finds a row's largest numbers."""
        self.rankings = ("_softmax", "topk") if ranks else ("_softmax",)
        self.rewriter, self.attention = rewriter, attention
        self.runs_whole_step, self.multiplies_heads = fusions.runs_whole_step, fusions.multiplies_heads
        self.emitter = Emitter(rewriter, fusions.dtypes)
        self.algebra = Algebra(self.emitter, fusions.runs_whole_step)
        self._uses: Counter[Value] = Counter()
        self._angles: set[Node] = set()

    def lower(self, graph: Graph) -> list[Instruction]:
        nodes = graph.nodes
        self._uses.update(values_in([graph.signature.outputs, *((node.args, node.kwargs) for node in nodes)]))
        self._angles = casts_to_angles(nodes) if self.runs_whole_step else set()
        for node in nodes:
            results = self._lower(node)
            if results is None:
                self.emitter.export((node.args, node.kwargs))
                self.emitter.instructions.append(node)
                continue
            for value, result in zip(node.outputs, results, strict=True):
                self.emitter.fused[value] = result
                if self._uses[value] > 1 and not result.is_cheap:
                    self.emitter.rows(value)
        self.emitter.export(graph.signature.outputs)
        return self.emitter.instructions

    def _lower(self, node: Node) -> list[Expression] | None:
        if node.target is ATTENTION:
            return [self._attention(node)]
        if node.target is NORM:
            return [self._norm(node)]
        if node.target in (CONVOLUTION, DELTA_RULE):
            return [self._recurrence(node)]
        inputs, name = list(values_in((node.args, node.kwargs))), name_of(node)
        if name in self.rankings and inputs[0] in self.emitter.fused:
            return self._ranking(node)
        if self.runs_whole_step and (result := self._from_tokens(node)):
            return [result]
        if not self._is_by_rows(node, inputs):
            return None
        if node.target is expert_linear or name in ("mm", "addmm"):
            result = self._linear(node)
        elif node.target is quantized_linear:
            result = self._quantized_linear(node)
        elif node.target is head_linear:
            result = self._head_linear(node)
        elif name not in FUNCTIONS and not any(value in self.emitter.fused for value in inputs):
            return None
        elif name in REARRANGING:
            return self.algebra.rearrange(node)
        elif name == "slice_scatter":
            result = self.algebra.scatter(node)
        elif name in ("cat", "stack"):
            result = self.algebra.join(node)
        else:
            result = self.emitter.view(node) or self.algebra.arithmetic(node)
        return None if result is None else [result]

    def _is_by_rows(self, node: Node, inputs: list[Value]) -> bool:
        """Whether a node makes floats for as many rows as it is given."""
        outputs = node.outputs
        if not all(
            isinstance(x, Value) and x.row_axis is not None and x.dtype in self.rewriter.dtypes for x in outputs
        ):
            return False
        counts = {
            count_rows(value) if value.row_axis is not None else None
            for value in (*inputs, *outputs)
            if not value.is_fixed
        }
        is_float = all(value.dtype in self.rewriter.dtypes for value in inputs) or node.target in OWN_PRODUCTS
        may_be_empty = name_of(node) in ("slice", "cat")  # as is the part of a head that is not rotated
        has_size = may_be_empty or all(0 not in value.shape for value in (*inputs, *outputs))
        return len(counts) == len({x.device for x in (*inputs, *outputs)}) == 1 and is_float and has_size

    def _attention(self, node: Node) -> Expression:
        number, *states, sinks = node.args
        shared = None if sinks is None else cast(Factor, self.emitter.imported(sinks).factor).source
        query, key, value = map(self.emitter.rows, states)
        (output,) = node.outputs
        return self.emitter.result(self.attention(number, new_rows(output), query, key, value, shared), output)

    def _from_tokens(self, node: Node) -> Expression | None:
        """Lower what reads the ids of the tokens, their positions, their images, or which of them want logits."""
        if node in self._angles:
            positions = node.args[0]
            while name_of(positions.node) in ("reshape", "expand") and _is_same_rows(positions, positions.node.args[0]):
                positions = positions.node.args[0]
            return self.emitter.imported(positions).reshaped(node.outputs[0].row_shape)
        output, name = node.outputs[0] if node.outputs else None, name_of(node)
        if not isinstance(output, Value) or output.row_axis is None or output.dtype not in self.rewriter.dtypes:
            return None
        if (
            node.target is with_media
            and node.args[0] in self.emitter.fused
            and output.row_axis == len(output.shape) - 2
        ):
            return self.emitter.result(Media(new_rows(output), self.emitter.rows(node.args[0]), node.args[1]), output)
        if name == "embedding":
            (weight, ids), found = node.args[:2], self.emitter.weight_behind(node.args[0])
            if found and not found[1] and math.prod(ids.row_shape) == 1 and weight.shape[0] <= MAX_ID:
                return self.emitter.result(Lookup(new_rows(output), self.emitter.rows(ids), found[0]), output)
        if name == "index" and node.args[0] in self.emitter.fused:
            x, (*skipped, ids) = node.args
            if (
                len(skipped) == x.row_axis == output.row_axis
                and not any(skipped)
                and ids.row_shape == (1,)
                and not ids.is_fixed
            ):
                return self.emitter.result(
                    Lookup(new_rows(output), self.emitter.rows(ids), self.emitter.rows(x)), output
                )
        return None

    def _recurrence(self, node: Node) -> Expression:
        (layer, *inputs), (output,) = node.args, node.outputs
        if node.target is CONVOLUTION:
            x, weight, bias = inputs
            convolution = Convolution(
                new_rows(output), self.emitter.rows(x), weight.origin, bias and bias.origin, layer
            )
            return self.emitter.result(convolution, output)
        query, key, value, log_decay, beta = map(self.emitter.rows, inputs)
        shape = output.shape[2], inputs[1].shape[3], output.shape[3]
        return self.emitter.result(
            DeltaRule(new_rows(output), query, key, value, log_decay, beta, shape, layer), output
        )

    def _norm(self, node: Node) -> Expression:
        (x, eps, is_centered, weight, bias), (output,) = node.args, node.outputs
        result = self.emitter.result(
            Norm(new_rows(output), self.emitter.rows(x), x.shape[-1], eps, is_centered), output
        )
        if weight is not None:
            result = self.algebra.multiply(result, self.emitter.operand(weight, output), output)
        return result if bias is None else self.algebra.add(result, self.emitter.operand(bias, output), output)

    def _ranking(self, node: Node) -> list[Expression] | None:
        x, is_softmax = node.args[0], name_of(node) == "_softmax"
        axis, *options = node.args[1:2] if is_softmax else node.args[2:] or (-1,)
        is_whole_row = x.shape[-1] == math.prod(x.row_shape) <= MAX_RANKED and axis in (-1, len(x.shape) - 1)
        is_usual = all(options) and not node.kwargs and x.dtype in self.rewriter.dtypes  # the largest, in order
        if not (is_whole_row and is_usual and node.outputs[0].shape[-1] in range(1, MAX_RANKED + 1)):
            return None
        kinds = zip(node.outputs, ("softmax",) if is_softmax else ("values", "places"), strict=True)
        return [
            self.emitter.result(Ranking(new_rows(y), self.emitter.rows(x), cast(Any, kind)), y) for y, kind in kinds
        ]

    def _linear(self, node: Node) -> Expression | None:
        (output,) = node.outputs
        if node.target is expert_linear:
            x, choices, matrix, bias = node.args
        else:
            *biases, x, matrix = node.args
            choices, bias = None, next(iter(biases), None)
        found = self.emitter.weight_behind(matrix)
        if found is None or x.row_axis != 0 or any(factor != 1 for factor in node.kwargs.values()):
            return None
        weight, is_flipped = found
        if choices is None:  # `mm` takes `[inputs, outputs]`
            result = self.emitter.result(
                Linear(new_rows(output), self.emitter.rows(x), weight, None, not is_flipped), output
            )
            return result if bias is None else self.algebra.add(result, self.emitter.operand(bias, output), output)
        biases_found = (None, False) if bias is None else self.emitter.weight_behind(bias)
        if biases_found is None or (bias is not None and bias.dtype != weight.dtype):
            return None
        linear = Linear(
            new_rows(output), self.emitter.rows(x), weight, biases_found[0], is_flipped, self.emitter.rows(choices)
        )
        return self.emitter.result(linear, output)

    def _quantized_linear(self, node: Node) -> Expression | None:
        (x, kind, sizes, data, *parts), (output,) = node.args, node.outputs
        if x.row_axis != 0:
            return None
        stored = WeightFormat(kind, sizes, tuple(part.origin for part in parts))
        return self.emitter.result(Linear(new_rows(output), self.emitter.rows(x), data.origin, format=stored), output)

    def _head_linear(self, node: Node) -> Expression | None:
        (x, matrix, start, stop, is_transposed), (output,) = node.args, node.outputs
        if not self.multiplies_heads or x.row_axis != 0 or (found := self.emitter.weight_behind(matrix)) is None:
            return None
        heads = Heads(x.shape[1], start, stop)
        linear = Linear(new_rows(output), self.emitter.rows(x), found[0], is_transposed=is_transposed, heads=heads)
        return self.emitter.result(linear, output)


def _is_same_rows(first: Value, second: Value) -> bool:
    return layout(first) == layout(second) and math.prod(first.row_shape) == math.prod(second.row_shape)
