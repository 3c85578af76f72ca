"""Chooses the launches for a segment of operations. Neighbours share one."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import TypeGuard

import torch

from hf_paged.kernels.fused import Attention, Combine, Convolution, DeltaRule, Linear, Norm, Operation, Ranking, Rows
from hf_paged.kernels.segments import Chain, FusedSegment, Fusions, Single
from hf_paged.kernels.triton.backend import TritonBackend
from hf_paged.kernels.triton.dense import Combination, Normalization, StoreAndAttend, addends
from hf_paged.kernels.triton.linears import Products
from hf_paged.kernels.triton.recurrent import MAX_KEY_DIM, MAX_TAPS, Recurrence
from hf_paged.kernels.triton.routing import Experts, Sorting, TopK

MAX_PRODUCTS = 6  # in a launch: those of the queries, keys and values, and an adapter on each


class TritonFusions(Fusions):
    def updates_state(self, shape: tuple[int, ...], is_convolution: bool) -> bool:
        if is_convolution:
            return len(shape) == 2 and shape[0] <= MAX_TAPS
        return len(shape) == 3 and shape[1] <= MAX_KEY_DIM

    def compile(self, operations: Sequence[Operation], outputs: Sequence[Rows], device: torch.device) -> FusedSegment:
        inner = self._inner_combines(operations, outputs)
        parts: list[FusedSegment] = []
        made, sortings = set(inner), {}
        for index, operation in enumerate(operations):
            if operation.output in made:
                continue
            if isinstance(operation, Linear) and operation.choices is not None:
                key = operation.choices, operation.weight.shape[0]
                if key not in sortings:  # both projections go by one
                    sortings[key] = Sorting(*key, device)
                    parts.append(sortings[key])
                parts.append(Experts(operation, sortings[key], device))
            elif _is_plain_product(operation):
                parts.append(Products(_ready_products(operations[index:], made), self.dtype, device))
            else:
                parts.append(self._part(operation, operations, inner, device))
            made.update(parts[-1].outputs)
        return Chain(parts, outputs)

    def _inner_combines(self, operations: Sequence[Operation], outputs: Sequence[Rows]) -> dict[Rows, Combine]:
        """The rotations and splits that nothing but one attention reads. They run as it stores its keys and values."""
        reads = Counter([*outputs, *(rows for operation in operations for rows in operation.sources)])
        attentions = (each for each in operations if isinstance(each, Attention) and self._stores(each))
        wanted = {rows for attention in attentions for rows in attention.sources[:3] if reads[rows] == 1}
        return {each.output: each for each in operations if isinstance(each, Combine) and each.output in wanted}

    def _stores(self, attention: Attention) -> bool:
        is_triton = isinstance(attention.backend or self.backend, TritonBackend)
        return attention.new is not None and is_triton and not attention.spec.is_int8  # a scale needs its whole head

    def _part(
        self, operation: Operation, operations: Sequence[Operation], inner: dict[Rows, Combine], device: torch.device
    ) -> FusedSegment:
        """It may also do a later operation that needs nothing else."""
        match operation:
            case Convolution() | DeltaRule():
                return Recurrence(operation, device)
            case Norm():
                return Normalization(operation, device)
            case Combine():
                norms = (each for each in operations if isinstance(each, Norm) and each.x is operation.output)
                if (pair := addends(operation)) and (norm := next(norms, None)):
                    return Normalization(norm, device, pair)
                return Combination(operation, device)
            case Attention() if self._stores(operation) and not inner.keys().isdisjoint(operation.sources):
                return StoreAndAttend(operation, inner, operation.backend or self.backend, device)
            case Ranking() if operation.kind != "softmax":
                rankings = (each for each in operations if isinstance(each, Ranking) and each.kind != "softmax")
                return TopK([r for r in rankings if (r.x, r.output.width) == (operation.x, operation.output.width)])
        return Single(operation, self.form(operation, device))


def _is_plain_product(operation: Operation) -> TypeGuard[Linear]:
    return isinstance(operation, Linear) and operation.is_one_matrix and operation.format is None


def _ready_products(later: Sequence[Operation], made: set[Rows]) -> list[Linear]:
    """Those before the next attention whose inputs are there by now."""
    near = list(takewhile(lambda operation: not isinstance(operation, Attention), later))
    missing = {operation.output for operation in near} - made
    ready = (each for each in near if _is_plain_product(each) and each.output in missing and each.x not in missing)
    return list(ready)[:MAX_PRODUCTS]
