"""Chooses the launches for a segment of operations. Neighbours share one, and plain products stay with PyTorch."""

from collections import Counter
from collections.abc import Sequence

import torch

from hf_paged.kernels.fused import Attention, Combine, Linear, Norm, Operation, Ranking, Rows
from hf_paged.kernels.segments import Chain, FusedSegment, Fusions, Single
from hf_paged.kernels.triton.backend import TritonBackend
from hf_paged.kernels.triton.dense import Combination, Normalization, Product, StoreAndAttend, addends
from hf_paged.kernels.triton.routing import Experts, Sorting, TopK


class TritonFusions(Fusions):
    def compile(self, operations: Sequence[Operation], outputs: Sequence[Rows], device: torch.device) -> FusedSegment:
        inner = self._inner_combines(operations, outputs)
        parts: list[FusedSegment] = []
        made, sortings = set(inner), {}
        for operation in operations:
            if operation.output in made:
                continue
            if isinstance(operation, Linear) and operation.choices is not None:
                key = operation.choices, operation.weight.shape[0]
                if key not in sortings:  # both projections go by one
                    sortings[key] = Sorting(*key, device)
                    parts.append(sortings[key])
                parts.append(Experts(operation, sortings[key], device))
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
            case Linear() if Product.takes(operation):
                return Product(operation)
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
