"""Runs the fused operations on the CPU, as tables of stages. Torch does the products at which it is faster."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from ctypes import addressof
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from hf_paged.kernels.cpu import backend, launch, tuning
from hf_paged.kernels.cpu.launch import Storages, Workspace, address, alias, num_threads, padded
from hf_paged.kernels.cpu.native import args
from hf_paged.kernels.cpu.table import HAS_TIE, Table
from hf_paged.kernels.fused import (
    FLOATS,
    PLAIN_TENSORS,
    Attention,
    Chain,
    Convolution,
    DeltaRule,
    Fusions,
    Linear,
    MismatchError,
    Operation,
    Rows,
    Single,
    Step,
    Stretch,
    Weight,
)
from hf_paged.kernels.interface import Batch, LayerKV, draw_seed

MIN_PARALLEL_WORK = 2**14  # numbers read or written
MAX_UNTIMED_ROWS = 4  # so few rows only wait for memory, and one table saves more than any product could
MIN_TIMED_WEIGHT = 2**17  # elements
ROW_BUCKETS = (16, 64, 256)  # the row counts that are timed. The last stands for any more

Layers = Sequence[tuple[LayerKV, Batch]]  # one for each attention of a table


class CpuFusions(Fusions):
    reads_int8 = True

    def __init__(self, cpu_backend: backend.CpuBackend, dtype: torch.dtype) -> None:
        super().__init__(cpu_backend, dtype)
        self.target = cpu_backend.target
        self.dtypes = list(filter(self.target.supports, FLOATS))
        self.winners: dict[tuple[object, ...], bytes | None] = {}  # of the races in `tuning`

    def updates_state(self, shape: tuple[int, ...], is_convolution: bool) -> bool:
        if is_convolution:
            return len(shape) == 2 and shape[0] <= args.MAX_TAPS
        return len(shape) == 3 and shape[1] % args.KEY_UNIT == 0 and 4 * padded(max(shape)) <= args.PRODUCT_SCRATCH

    def compile(self, operations: Sequence[Operation], outputs: Sequence[Rows], device: torch.device) -> Stretch:
        return _CpuStretch(self, operations, outputs)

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
        return self._winner(key, lambda: tuning.race(linear, _bucket(rows), self.product)) == b"torch"

    def prefers_pairs(self) -> bool:
        """Whether this CPU multiplies bfloat16 in pairs faster than in float32."""
        return self.target.pairs and self._winner(("pairs",), lambda: tuning.race_pairs(self.product)) == b"pairs"

    def product(self, linear: Linear, threads: int, pairs: bool | None = None) -> Callable[[Tensor], Tensor]:
        """Return one linear layer on the kernels, for a race."""
        prefers_pairs = self.prefers_pairs if pairs is None else lambda: pairs
        launcher = Launcher(self.table([linear], [linear.output]), prefers_pairs, threads)
        step = Step(_no_layer, {})
        return lambda x: launcher([x], len(x), step)[0]

    def _winner(self, key: tuple[object, ...], run_race: Callable[[], bytes | None]) -> bytes | None:
        if key not in self.winners:
            self.winners[key] = tuning.stored_winner(self.target, key, run_race)
        return self.winners[key]


class _CpuStretch:
    """One table, or several around the products that go to torch. Which those are depends on the number of rows."""

    def __init__(self, fusions: CpuFusions, operations: Sequence[Operation], outputs: Sequence[Rows]) -> None:
        self.fusions, self.operations, self.outputs = fusions, operations, outputs
        self.whole = Launcher(fusions.table(operations, outputs), fusions.prefers_pairs)
        self.inputs = self.whole.inputs
        self._by_bucket: dict[tuple[int, int, bool], Stretch] = {}

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        if count <= MAX_UNTIMED_ROWS:
            return self.whole(tensors, count, step)
        key = _bucket(count), torch.get_num_threads(), launch.forked
        if key not in self._by_bucket:
            self._by_bucket[key] = self._divide(count)
        stretch = self._by_bucket[key]
        if stretch is self.whole:
            return stretch(tensors, count, step)
        given = dict(zip(self.inputs, tensors, strict=True))
        return stretch([given[rows] for rows in stretch.inputs], count, step)

    def _divide(self, count: int) -> Stretch:
        fusions = self.fusions
        runs = groupby(self.operations, lambda each: isinstance(each, Linear) and fusions.prefers_torch(each, count))
        groups = [(for_torch, list(run)) for for_torch, run in runs]
        if not any(for_torch for for_torch, _ in groups):
            return self.whole
        parts: list[Stretch] = []
        needed = set(self.outputs)
        for for_torch, run in reversed(groups):
            if for_torch:
                parts += [Single(each, fusions.form(each, torch.device("cpu"))) for each in reversed(run)]
            else:
                table = fusions.table(run, [each.output for each in run if each.output in needed])
                parts.append(Launcher(table, fusions.prefers_pairs))
            needed.update(rows for each in run for rows in each.sources)
        return Chain(parts[::-1], self.outputs)


class Launcher:
    """Runs a table: checks the tensors, finds their addresses, and keeps them alive meanwhile.

    The weights of a step push everything else out of the CPU's caches, which makes Python several times slower than
    usual. So whatever can be is worked out once, and at each launch only seen to hold.
    """

    def __init__(self, table: Table, prefers_pairs: Callable[[], bool], threads: int | None = None) -> None:
        self.table, self.prefers_pairs, self.threads = table, prefers_pairs, threads
        self.inputs: Sequence[Rows] = table.inputs
        self.outputs = table.outputs
        self.pools: _Pools | None = None
        self._layers = [operation.layer for operation in table.attentions]
        self._has_bfloat16 = any(linear.dtype == torch.bfloat16 for linear in table.linears)
        widths = [(linear.choices, padded(linear.sizes[1]) + args.MAX_PANEL_DEPTH) for linear in table.linears]
        self._packed_width = max((width for choices, width in widths if not choices), default=0)
        self._gathered_width = max((2 * width for choices, width in widths if choices), default=0)  # and packed too
        self._work = MIN_PARALLEL_WORK if table.attentions or table.recurrences else table.work

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        table = self.table
        threads = self.threads or (num_threads() if count * self._work >= MIN_PARALLEL_WORK else 1)
        held = [_as_input(tensor, rows, count) for tensor, rows in zip(tensors, self.inputs, strict=True)]
        outputs = [
            torch.empty(count, rows.width, dtype=dtype, device="cpu")
            for rows, dtype in zip(self.outputs, table.output_dtypes, strict=True)
        ]
        storages, weights = step.scratch.get(self, (None, None))
        if storages is None or not storages.unmoved():
            storages, weights = step.scratch[self] = _locate(table.weights)
        attention = _AttentionSymbols()
        if layers := list(map(step.layer, self._layers)):
            attention.add(table.attentions, layers, self._pools_of(layers), count, threads)

        uses_pairs = self._has_bfloat16 and self.prefers_pairs()
        per_thread = max(args.PRODUCT_SCRATCH + args.ROW_BLOCK * self._gathered_width, attention.per_thread)
        shared = count * self._packed_width if count > launch.few_rows(uses_pairs) else threads * args.STRIP_FLOATS
        buffers = [count * width for width in table.buffer_widths]
        space = Workspace(threads, per_thread, attention.parts, shared, *buffers, uses_pairs=uses_pairs)
        addresses = [*space.buffers, *map(address, held), *map(address, outputs), *attention.symbols]
        addresses += [symbol for each in table.recurrences for symbol in _state_symbols(each, step, count)]
        linked = table.template.copy()
        start = linked.ctypes.data
        symbols = np.concatenate((np.array([start, space.team, count, *addresses], np.int64), weights))
        linked[table.symbol_words] += symbols[table.symbol_indices]
        space.run(table.entry_point, start)
        if linked[HAS_TIE] and table.dtype == torch.float32:  # half precision is full of ties, as stock's is
            raise MismatchError("a router has a tie")
        return outputs

    def _pools_of(self, layers: Layers) -> "_Pools":
        pools = self.pools
        if pools is None or not pools.describes(layers):
            me = weakref.ref(self)

            def forget(_: object) -> None:
                if (launcher := me()) is not None:
                    launcher.pools = None

            pools = self.pools = _Pools(self.table.attentions, layers, forget)
        return pools


class _Pools:
    """The KV pools of a table as the kernels see them, with what keeps their addresses valid.

    When one of them is dropped, it calls `forget`, so that their memory is not kept.
    """

    def __init__(self, attentions: Sequence[Attention], layers: Layers, forget: Callable[[object], None]) -> None:
        self._references = [weakref.ref(kv, forget) for kv, _ in layers]
        self.aliases = [LayerKV(kv.keys.data, kv.values.data) for kv, _ in layers]
        # The storages are recorded before the addresses, so that a move in between is noticed later.
        self._storages = Storages([pool for kv in self.aliases for pool in kv if launch.in_memory(pool)])
        self.structs: list[args.KVPool] = []
        self.kinds: list[int] = []  # equal for attentions that can share a plan, if they have the same batch
        numbers: dict[object, int] = {}
        for operation, kv, (_, batch) in zip(attentions, self.aliases, layers, strict=True):
            self.structs.append(backend.describe_pool(kv, batch, operation.spec.dtype))
            kind = kv.keys.shape, kv.values.shape, operation.spec, operation.scoring.window
            self.kinds.append(numbers.setdefault(kind, len(numbers)))

    def describes(self, layers: Layers) -> bool:
        is_same = [reference() for reference in self._references] == [kv for kv, _ in layers]
        return is_same and self._storages.unmoved()


class _AttentionSymbols:
    """The pool, plan, slots and seed of each attention in a launch, and the scratch that they need, in floats."""

    def __init__(self) -> None:
        self.symbols: list[int] = []
        self.per_thread = self.parts = 0
        self._held: list[object] = []

    def add(self, attentions: Sequence[Attention], layers: Layers, pools: _Pools, count: int, threads: int) -> None:
        self._held.append(pools)
        plans: dict[tuple[int, int], tuple[int, int]] = {}
        for operation, (_, batch), kv, struct, kind in zip(
            attentions, layers, pools.aliases, pools.structs, pools.kinds, strict=True
        ):
            if (key := (id(batch), kind)) not in plans:
                plans[key] = self._plan(operation, kv, struct, batch, count, threads)
            self.symbols += addressof(struct), *plans[key], draw_seed() if operation.scoring.dropout else 0

    def _plan(
        self, operation: Attention, kv: LayerKV, struct: args.KVPool, batch: Batch, count: int, threads: int
    ) -> tuple[int, int]:
        spec = operation.spec
        group = spec.num_heads // spec.num_kv_heads
        slots = backend.checked_slots(kv, batch)
        schedule = backend.find_schedule(kv, batch, operation.scoring, count, group, threads)
        sizes = struct.heads, struct.key_dim, struct.value_dim, 1 << struct.block_shift
        is_alike = sizes == (spec.num_kv_heads, spec.key_dim, spec.value_dim, batch.block_size)
        if not is_alike or len(slots) != count or schedule.num_tokens != count:
            raise ValueError(f"A pool of {kv.keys.shape} and {len(slots)} slots do not suit {spec} and {count} rows.")
        per_thread, parts = backend.attention_scratch(struct, schedule, group)
        self.per_thread, self.parts = max(self.per_thread, per_thread), max(self.parts, parts)
        self._held += schedule, slots
        return addressof(schedule.plan), slots.buffer_info()[0]


def _state_symbols(operation: Convolution | DeltaRule, step: Step, count: int) -> tuple[int, ...]:
    """The fields of `args.States`. The step keeps the pool alive, and its batch the checked copies of its numbers."""
    kv, batch = step.layer(operation.layer)
    if "cpu states" not in batch.plans:
        starts, lengths, slots = (
            np.array(x.numpy(), np.int32) for x in (batch.query_starts, batch.context_lens, batch.slots)
        )
        is_valid = len(starts) - 1 == len(lengths) == len(slots) and min(*np.diff(starts), *slots, starts[0]) >= 0
        symbols = len(slots), *(array.ctypes.data for array in (starts, lengths, slots))
        batch.plans["cpu states"] = starts[-1] if is_valid else None, slots.max(), symbols, (starts, lengths, slots)
    (rows, last_slot, symbols, _), states = batch.plans["cpu states"], kv.states
    is_alike = states.shape[1:] == operation.state_shape and states.dtype == torch.float32 and states.is_cpu
    if not is_alike or rows != count or last_slot >= len(states):
        raise ValueError(f"A pool of {states.shape} does not suit {count} rows with states of {operation.state_shape}.")
    return states.data_ptr(), states.stride(0), *symbols


def _as_input(tensor: Tensor, rows: Rows, count: int) -> Tensor:
    tensor = alias(tensor)
    if not launch.in_memory(tensor) or tensor.shape != (1 if rows.is_shared else count, rows.width):
        raise MismatchError(f"expected {count} rows of {rows.width} on the CPU, not {tensor.shape} on {tensor.device}")
    return (tensor if tensor.dtype == torch.float32 else tensor.float()).contiguous()


def _locate(weights: Iterable[Weight]) -> tuple[Storages, np.ndarray]:
    """Return the storages of the weights, which must be held for their addresses to stay valid, and those."""
    aliases = []
    for weight in weights:
        tensor = weight.table.get(weight.name)
        own = tensor.data if type(tensor) in PLAIN_TENSORS and tensor is not None else None
        if own is None or not (own.is_cpu and own.layout is torch.strided and own.is_contiguous()):
            raise MismatchError(f"the {weight.name} is no longer a contiguous tensor on the CPU")
        if own.shape != weight.shape or own.dtype is not weight.dtype:
            raise MismatchError(f"the {weight.name} has another shape or dtype now")
        aliases.append(own)
    # The storages are recorded before the addresses, so that a move in between is noticed later.
    return Storages(aliases), np.array(list(map(address, aliases)), np.int64)


def _bucket(rows: int) -> int:
    return next((size for size in ROW_BUCKETS if rows <= size), ROW_BUCKETS[-1])


def _no_layer(index: int) -> tuple[LayerKV, Batch]:
    raise IndexError(index)
