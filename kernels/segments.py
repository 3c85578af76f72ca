"""Runs consecutive fused operations. A backend overrides the forms that it can do faster than the plain ones."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from hf_paged.kernels.fused import (
    FLOATS,
    Operation,
    Rows,
    Step,
)
from hf_paged.kernels.interface import Backend
from hf_paged.kernels.plain import Form, plain_form


class FusedSegment(Protocol):
    """Consecutive operations, ready to run on `count` tokens. No input is changed, and any floating dtype will do."""

    inputs: Sequence[Rows]
    outputs: Sequence[Rows]

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]: ...


class Fusions:
    dtypes: Sequence[torch.dtype] = FLOATS  # of the weights that it reads
    reads_quantized = False  # it has a fast form of a `Linear` with a `format`
    multiplies_heads = False  # and of one with `heads`
    runs_whole_step = False  # it also has `Lookup`, `Media` and the functions of angles

    def __init__(self, backend: Backend, dtype: torch.dtype) -> None:
        self.backend = backend
        self.dtype = dtype  # of the KV pool

    def updates_state(self, shape: tuple[int, ...], is_convolution: bool) -> bool:
        """Whether it has a fast form of a `Convolution`, or else a `DeltaRule`, with this float32 state."""
        return False

    def is_invariant(self, operation: Operation) -> bool:
        """Whether a row's result has the same bits, whatever other rows are computed with it."""
        return False

    def compile(self, operations: Sequence[Operation], outputs: Sequence[Rows], device: torch.device) -> FusedSegment:
        return Chain([Single(operation, self.form(operation, device)) for operation in operations], outputs)

    def form(self, operation: Operation, device: torch.device) -> Form:
        return plain_form(operation, self.backend, device)


class Single:
    """A segment of one operation."""

    def __init__(self, operation: Operation, form: Form) -> None:
        self.inputs: Sequence[Rows] = operation.sources
        self.outputs: Sequence[Rows] = [operation.output]
        self.form = form

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        return [self.form(tensors, count, step)]


class Chain:
    """A segment that runs shorter ones in turn."""

    def __init__(self, parts: Sequence[FusedSegment], outputs: Sequence[Rows]) -> None:
        made = {rows for part in parts for rows in part.outputs}
        self.inputs: Sequence[Rows] = list(dict.fromkeys(r for part in parts for r in part.inputs if r not in made))
        self.outputs = outputs
        places = {rows: place for place, rows in enumerate([*self.inputs, *made])}
        self._unset: list[Any] = [None] * len(made)
        self._results = [places[rows] for rows in outputs]

        def placed(all_rows: Iterable[Rows]) -> list[int]:
            return [places[rows] for rows in all_rows]

        self.parts = [
            (part, placed(part.inputs), placed(part.outputs), placed(finished))
            for part, finished in zip(parts, last_uses([part.inputs for part in parts], outputs), strict=True)
        ]

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        values = [*tensors, *self._unset]
        read = values.__getitem__
        for part, inputs, outputs, finished in self.parts:
            for index, result in enumerate(part([*map(read, inputs)], count, step)):
                values[outputs[index]] = result
            for place in finished:
                values[place] = None
        return [*map(read, self._results)]


def last_uses(inputs: Iterable[Iterable[Hashable]], kept: Iterable[Hashable]) -> list[list[Any]]:
    """Given what each step reads, list for each what no later one does."""
    seen, finished = set(kept), []
    for reads in reversed(list(inputs)):
        finished.append([value for value in dict.fromkeys(reads) if value not in seen])
        seen.update(finished[-1])
    return finished[::-1]
