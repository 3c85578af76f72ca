"""Runs the fused operations on the CPU, as tables of stages. Torch does the products at which it is faster."""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from hf_paged.kernels.cpu import backend, launch, tuning
from hf_paged.kernels.cpu.launch import padded
from hf_paged.kernels.cpu.launcher import TableLauncher
from hf_paged.kernels.cpu.native import args
from hf_paged.kernels.cpu.table import Table
from hf_paged.kernels.fused import (
    FLOATS,
    Chain,
    FusedSegment,
    Fusions,
    Linear,
    Operation,
    Rows,
    Single,
    Step,
)
from hf_paged.kernels.interface import Batch, LayerKV

MAX_UNTIMED_ROWS = 4  # so few rows only wait for memory, and one table saves more than any product could
MIN_TIMED_WEIGHT = 2**17  # elements
ROW_BUCKETS = (16, 64, 256)  # the row counts that are timed. The last stands for any more


class CpuFusions(Fusions):
    reads_int8 = True

    def __init__(self, cpu_backend: backend.CpuBackend, dtype: torch.dtype) -> None:
        super().__init__(cpu_backend, dtype)
        self.target = cpu_backend.target
        self.dtypes = list(filter(self.target.supports, FLOATS))
        self.winners: dict[tuple[object, ...], bytes | None] = {}  # of the timings in `tuning`

    def updates_state(self, shape: tuple[int, ...], is_convolution: bool) -> bool:
        if is_convolution:
            return len(shape) == 2 and shape[0] <= args.MAX_TAPS
        return len(shape) == 3 and shape[1] % args.KEY_UNIT == 0 and 4 * padded(max(shape)) <= args.PRODUCT_SCRATCH

    def compile(self, operations: Sequence[Operation], outputs: Sequence[Rows], device: torch.device) -> FusedSegment:
        return _CpuSegment(self, operations, outputs)

    def table(self, operations: Sequence[Operation], outputs: Sequence[Rows]) -> Table:
        return Table(operations, outputs, self.target, self.dtype)

    def prefers_torch(self, linear: Linear, rows: int) -> bool:
        """Whether torch multiplies this many rows by such a weight faster than the kernels do."""
        if not tuning.torch_may_lead(self.target):
            return False
        weight = linear.weight
        is_plain = linear.choices is None and linear.output.dtype == weight.dtype
        if rows <= MAX_UNTIMED_ROWS or weight.shape.numel() < MIN_TIMED_WEIGHT or not is_plain:
            return False
        threads = torch.get_num_threads()
        if launch.forked and threads > 1:  # torch would wait for threads that were left in the parent
            return False
        key = weight.dtype, not linear.is_transposed, *linear.sizes, _bucket(rows), threads
        return self._winner(key, lambda: tuning.time_product(linear, _bucket(rows), self.product)) == b"torch"

    def prefers_pairs(self) -> bool:
        """Whether this CPU multiplies bfloat16 in pairs faster than in float32."""
        return self.target.pairs and self._winner(("pairs",), lambda: tuning.time_pairs(self.product)) == b"pairs"

    def product(self, linear: Linear, threads: int, pairs: bool | None = None) -> Callable[[Tensor], Tensor]:
        """Return one linear layer on the kernels, to be timed."""
        prefers_pairs = self.prefers_pairs if pairs is None else lambda: pairs
        launcher = TableLauncher(self.table([linear], [linear.output]), prefers_pairs, threads)
        step = Step(_no_layer, {})
        return lambda x: launcher([x], len(x), step)[0]

    def _winner(self, key: tuple[object, ...], run_race: Callable[[], bytes | None]) -> bytes | None:
        if key not in self.winners:
            self.winners[key] = tuning.stored_winner(self.target, key, run_race)
        return self.winners[key]


class _CpuSegment:
    """One table, or several around the products that go to torch. Which those are depends on the number of rows."""

    def __init__(self, fusions: CpuFusions, operations: Sequence[Operation], outputs: Sequence[Rows]) -> None:
        self.fusions, self.operations, self.outputs = fusions, operations, outputs
        self.whole = TableLauncher(fusions.table(operations, outputs), fusions.prefers_pairs)
        self.inputs = self.whole.inputs
        self._by_bucket: dict[tuple[int, int, bool], FusedSegment] = {}

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        if count <= MAX_UNTIMED_ROWS:
            return self.whole(tensors, count, step)
        key = _bucket(count), torch.get_num_threads(), launch.forked
        if key not in self._by_bucket:
            self._by_bucket[key] = self._divide(count)
        segment = self._by_bucket[key]
        if segment is self.whole:
            return segment(tensors, count, step)
        given = dict(zip(self.inputs, tensors, strict=True))
        return segment([given[rows] for rows in segment.inputs], count, step)

    def _divide(self, count: int) -> FusedSegment:
        fusions = self.fusions
        runs = groupby(self.operations, lambda each: isinstance(each, Linear) and fusions.prefers_torch(each, count))
        groups = [(for_torch, list(run)) for for_torch, run in runs]
        if not any(for_torch for for_torch, _ in groups):
            return self.whole
        parts: list[FusedSegment] = []
        needed = set(self.outputs)
        for for_torch, run in reversed(groups):
            if for_torch:
                parts += [Single(each, fusions.form(each, torch.device("cpu"))) for each in reversed(run)]
            else:
                table = fusions.table(run, [each.output for each in run if each.output in needed])
                parts.append(TableLauncher(table, fusions.prefers_pairs))
            needed.update(rows for each in run for rows in each.sources)
        return Chain(parts[::-1], self.outputs)


def _bucket(rows: int) -> int:
    return next((size for size in ROW_BUCKETS if rows <= size), ROW_BUCKETS[-1])


def _no_layer(index: int) -> tuple[LayerKV, Batch]:
    raise IndexError(index)
