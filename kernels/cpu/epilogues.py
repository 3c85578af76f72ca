"""Joins each linear layer with the sum or the gate that alone reads it, so that its output is written once."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hf_paged.kernels.fused import Combine, Function, Linear, Operation, Rows


class Projection(NamedTuple):
    """A linear layer, with the `Combine` of its output as an epilogue."""

    output: Rows
    linear: Linear
    function: Function | None = None
    scale: float = 1.0
    times: Rows | None = None
    plus: Rows | None = None

    @property
    def sources(self) -> list[Rows]:
        return [self.linear.x, *filter(None, (self.times, self.plus))]


Stage = Operation | Projection


def with_epilogues(operations: Sequence[Stage], outputs: Sequence[Rows]) -> list[Stage]:
    """Turn each linear layer into a projection, which takes in a `Combine` that alone reads it, if it can."""
    uses = Counter([*outputs, *(rows for operation in operations for rows in operation.sources)])
    result: dict[Rows, Stage] = {}
    linears: dict[Rows, Linear] = {}
    for operation in operations:
        if isinstance(operation, Linear) and operation.is_one_matrix:
            result[operation.output] = Projection(operation.output, operation)
            if uses[operation.output] == 1:
                linears[operation.output] = operation
        elif isinstance(operation, Combine) and (projection := _as_epilogue(operation, linears)):
            del result[projection.linear.output]
            result[operation.output] = projection
        else:
            result[operation.output] = operation
    return list(result.values())


def _as_epilogue(combine: Combine, linears: dict[Rows, Linear]) -> Projection | None:
    factors = [factor for term in combine.terms for factor in term.factors]
    is_simple = all(factor.is_in_order and not factor.offset and not factor.source.is_shared for factor in factors)
    if not is_simple or len(combine.sources) < len(factors):
        return None
    for term in reversed(combine.terms):
        others = [other for other in combine.terms if other is not term]
        if len(others) > 1 or any(other.scale != 1 or len(other.factors) != 1 for other in others):
            continue
        for factor in term.factors:
            times, plus = [f for f in term.factors if f is not factor], [other.factors[0] for other in others]
            if factor.source in linears and len(times) <= 1 and not any(f.function for f in (*times, *plus)):
                operands = (group[0].source if group else None for group in (times, plus))
                return Projection(combine.output, linears[factor.source], factor.function, term.scale, *operands)
    return None
