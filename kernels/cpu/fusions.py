"""Runs the fused operations on the CPU, as tables of stages. Beside AMX, torch does the large products."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple, cast

import torch
from torch import Tensor

from hf_paged.kernels.cpu import backend, threads
from hf_paged.kernels.cpu.epilogues import Stage, with_epilogues
from hf_paged.kernels.cpu.launch import padded
from hf_paged.kernels.cpu.launcher import TableLauncher, TieError
from hf_paged.kernels.cpu.native import args
from hf_paged.kernels.cpu.table import Table
from hf_paged.kernels.fused import FLOATS, Linear, Media, Operation, Ranking, Rows, Step
from hf_paged.kernels.segments import Chain, FusedSegment, Fusions, Single

MIN_TORCH_ROWS = 17  # fewer only wait for memory, and one table saves more than any product could
MIN_TORCH_WEIGHT = 2**17  # elements


class CpuFusions(Fusions):
    reads_quantized = multiplies_heads = runs_whole_step = True

    def __init__(self, cpu_backend: backend.CpuBackend, dtype: torch.dtype) -> None:
        super().__init__(cpu_backend, dtype)
        self.target = cpu_backend.target
        self.dtypes = list(filter(self.target.supports, FLOATS))
        self.has_amx = "+amx-bf16" in self.target.features.split(",")

    def updates_state(self, shape: tuple[int, ...], is_convolution: bool) -> bool:
        if is_convolution:
            return len(shape) == 2 and shape[0] <= args.MAX_TAPS
        return len(shape) == 3 and shape[1] % args.KEY_UNIT == 0 and 4 * padded(max(shape)) <= args.PRODUCT_SCRATCH

    def compile(self, operations: Sequence[Operation], outputs: Sequence[Rows], device: torch.device) -> FusedSegment:
        return _CpuSegment(self, operations, outputs)

    def launcher(self, stages: Sequence[Stage], outputs: Sequence[Rows], final: Sequence[Rows]) -> TableLauncher:
        return TableLauncher(Table(with_epilogues(stages, outputs), outputs, final, self.target, self.dtype))

    def is_invariant(self, operation: Operation) -> bool:
        return not self.prefers_torch(operation)

    def prefers_torch(self, operation: Stage) -> bool:
        """Whether this is a product that torch does with AMX, which the kernels do not use, if it has many rows."""
        if not (self.has_amx and isinstance(operation, Linear) and operation.is_one_matrix):
            return False
        weight = operation.weight
        return weight.dtype == operation.output.dtype == torch.bfloat16 and weight.shape.numel() >= MIN_TORCH_WEIGHT


class _Cuts(NamedTuple):
    """The kinds of operation that torch does in a step."""

    products: bool
    media: bool
    rankings: bool = False


class _CpuSegment:
    """One table, or several around the operations that go to torch. Only torch's products change a row's bits."""

    def __init__(self, fusions: CpuFusions, operations: Sequence[Operation], outputs: Sequence[Rows]) -> None:
        self.fusions, self.operations, self.outputs = fusions, operations, outputs
        self.whole = fusions.launcher(operations, outputs, outputs)
        self.inputs = self.whole.inputs
        self._has_torch_products = any(map(fusions.prefers_torch, operations))
        self._has_media = any(isinstance(operation, Media) for operation in operations)
        self._divided: dict[_Cuts, FusedSegment] = {}

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        # In a forked child, torch would wait for threads that were left in the parent.
        products = self._has_torch_products and count >= MIN_TORCH_ROWS and not threads.forked
        media = self._has_media and bool(step.embedded)
        try:
            if not (products or media):
                return self.whole(tensors, count, step)
            return self._run_divided(_Cuts(products, media), tensors, count, step)
        except TieError:  # to store the same keys and values again does no harm
            return self._run_divided(_Cuts(products, media, rankings=True), tensors, count, step)

    def _run_divided(self, cuts: _Cuts, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        if cuts not in self._divided:
            self._divided[cuts] = self._divide(cuts)
        segment, given = self._divided[cuts], dict(zip(self.inputs, tensors, strict=True))
        return segment([given[rows] for rows in segment.inputs], count, step)

    def _divide(self, cuts: _Cuts) -> FusedSegment:
        fusions = self.fusions

        def is_for_torch(stage: Stage) -> bool:
            if isinstance(stage, Ranking):
                return cuts.rankings and stage.kind != "softmax"
            return cuts.media if isinstance(stage, Media) else cuts.products and fusions.prefers_torch(stage)

        # An epilogue rounds otherwise than a sum by itself, so the parts keep those of the whole.
        stages = self.operations if cuts.products else with_epilogues(self.operations, self.outputs)
        parts: list[FusedSegment] = []
        needed = set(self.outputs)
        for for_torch, run in reversed([(key, list(run)) for key, run in groupby(stages, is_for_torch)]):
            if for_torch:
                plain = cast(list[Operation], run[::-1])
                parts += [Single(each, fusions.form(each, torch.device("cpu"))) for each in plain]
            else:
                parts.append(
                    fusions.launcher(run, [each.output for each in run if each.output in needed], self.outputs)
                )
            needed.update(rows for each in run for rows in each.sources)
        return Chain(parts[::-1], self.outputs)
