"""The algebra of rows that have not been computed yet: sums of products of the columns of rows that have.

Each factor lists the column that it takes for each element of a tensor, with one token in place of all. To reshape,
split or join the tensor is to do so to those lists, so every kind of rotation comes out as two or three terms.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from hf_paged.kernels.fused import ABSENT, Factor, Function, Rows, Term


class Expression(NamedTuple):
    shape: tuple[int, ...]
    terms: tuple[Term, ...]

    @classmethod
    def of(cls, rows: Rows, shape: tuple[int, ...]) -> Self:
        return cls(shape, (Term(1.0, (Factor(rows, np.arange(rows.width, dtype=np.int32).reshape(shape)),)),))

    @property
    def factor(self) -> Factor | None:
        """Its one factor, if it is no more than that, and has it in every column."""
        is_single = len(self.terms) == len(self.terms[0].factors) == 1 and self.terms[0].scale == 1
        return self.terms[0].factors[0] if is_single and ABSENT not in self.terms[0].factors[0].columns else None

    @property
    def rows(self) -> Rows | None:
        """The rows that it equals, if there are such."""
        factor = self.factor
        is_plain = factor and factor.is_in_order and not (factor.function or factor.offset or factor.source.is_shared)
        return factor.source if factor and is_plain else None

    @property
    def is_cheap(self) -> bool:
        """Whether to compute it twice costs no more than to read it twice."""
        return len(self.terms) == len(self.terms[0].factors) == 1 and not self.terms[0].factors[0].function

    @property
    def has_constant(self) -> bool:
        return not all(term.factors for term in self.terms)

    def rearranged(self, rearrange: Callable[[np.ndarray], Any]) -> "Expression":
        def moved(factor: Factor) -> Factor:
            return factor._replace(columns=rearrange(factor.columns))

        terms = tuple(Term(term.scale, tuple(map(moved, term.factors))) for term in self.terms)
        return Expression(next(factor.columns.shape for term in terms for factor in term.factors), terms)

    def reshaped(self, shape: tuple[int, ...]) -> "Expression":
        return self if shape == self.shape else self.rearranged(lambda columns: columns.reshape(shape))

    def broadcast(self, shape: tuple[int, ...]) -> "Expression":
        return self if shape == self.shape else self.rearranged(lambda columns: np.broadcast_to(columns, shape))

    def scaled(self, scale: float) -> "Expression":
        return Expression(self.shape, tuple(Term(term.scale * scale, term.factors) for term in self.terms))

    def shifted(self, offset: float) -> "Expression":
        if (factor := self.factor) is not None:
            return Expression(self.shape, (Term(1.0, (factor._replace(offset=factor.offset + offset),)),))
        return Expression(self.shape, (*self.terms, Term(offset, ())))

    def applied(self, function: Function) -> "Expression | None":
        factor = self.factor
        if factor is None or factor.function or factor.offset:
            return None
        return Expression(self.shape, (Term(1.0, (factor._replace(function=function),)),))

    def flat_terms(self) -> tuple[Term, ...]:
        """Those that a slice has left nothing of are dropped, so that their sources need not be computed."""
        terms = self.rearranged(lambda columns: columns.flatten()).terms
        return tuple(term for term in terms if not term.factors or (term.factors[0].columns != ABSENT).any()) or terms


def add(expressions: Iterable[Expression]) -> Expression:
    first, *others = expressions
    return Expression(first.shape, sum((other.terms for other in others), first.terms))


def multiply(first: Expression, second: Expression) -> Expression:
    terms = []
    for one in first.terms:
        for other in second.terms:
            factors = one.factors + other.factors
            is_absent = np.any([factor.columns == ABSENT for factor in factors], axis=0)
            if is_absent.any():  # in all the factors, so that no infinity meets that zero
                factors = tuple(f._replace(columns=np.where(is_absent, np.int32(ABSENT), f.columns)) for f in factors)
            terms.append(Term(one.scale * other.scale, factors))
    return Expression(first.shape, tuple(terms))


def join(parts: list[Expression], joining: Callable[[list[np.ndarray]], np.ndarray]) -> Expression:
    """Put expressions that have no constant term into one tensor, as `joining` does with arrays."""
    gaps = [np.full(part.shape, ABSENT, np.int32) for part in parts]

    def widened(index: int) -> Expression:
        return parts[index].rearranged(lambda columns: joining([*gaps[:index], columns, *gaps[index + 1 :]]))

    shape, terms = add(map(widened, range(len(parts))))
    return Expression(shape, tuple(term for term in terms if (term.factors[0].columns != ABSENT).any()))
