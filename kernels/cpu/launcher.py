"""Links a table of stages to the tensors of a step, and launches it."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from ctypes import addressof

import numpy as np
import torch
from torch import Tensor

from hf_paged.kernels.cpu import backend, launch
from hf_paged.kernels.cpu.attention_tasks import AttentionTasks
from hf_paged.kernels.cpu.launch import Storages, Workspace, address, alias, padded
from hf_paged.kernels.cpu.native import args
from hf_paged.kernels.cpu.slots import StateSlots, TokenSlots
from hf_paged.kernels.cpu.table import FLAGS_WORD, Table
from hf_paged.kernels.cpu.threads import num_threads
from hf_paged.kernels.fused import (
    PLAIN_TENSORS,
    Attention,
    Convolution,
    DeltaRule,
    MismatchError,
    Rows,
    Step,
    Weight,
)
from hf_paged.kernels.interface import Batch, LayerKV, draw_seed

MIN_PARALLEL_WORK = 2**14  # numbers read or written

Layers = Sequence[tuple[LayerKV, Batch]]  # one for each attention of a table
# The storages of a table's weights; its tokens and selected ones; the threads, the scratch of each, and the parts.
LinkKey = tuple[Storages, int, int, int, int, int]


class TieError(Exception):
    """Two of a router's largest scores are equal, and torch may choose otherwise between them."""


class TableLauncher:
    """Runs a table: checks the tensors, finds their addresses, and keeps them alive meanwhile.

    The weights of a step push everything else out of the CPU's caches, which makes Python several times slower than
    usual. So whatever can be is worked out once, and at each launch only seen to hold.
    """

    def __init__(self, table: Table) -> None:
        self.table = table
        self.inputs: Sequence[Rows] = table.inputs
        self.outputs = table.outputs
        self.pools: _Pools | None = None
        self._layers = [operation.layer for operation in table.attentions]
        widths = [(linear.is_one_matrix, padded(linear.sizes[1]) + args.MAX_LANES) for linear in table.linears]
        self._packed_width = max((width for is_one, width in widths if is_one), default=0)
        own_rows = (width * (args.FEW_ROWS if is_one else args.EXPERT_ROWS) for is_one, width in widths)
        self._per_thread = args.PRODUCT_SCRATCH + max(own_rows, default=0)
        self._work = MIN_PARALLEL_WORK if table.attentions or table.recurrences else table.work

    def __call__(self, tensors: list[Tensor], count: int, step: Step) -> list[Tensor]:
        table = self.table
        held = [_as_input(tensor, rows) for tensor, rows in zip(tensors, self.inputs, strict=True)]
        counts = self._counts(held, count)
        threads = num_threads() if counts[0] * self._work >= MIN_PARALLEL_WORK else 1
        outputs = [
            torch.empty(counts[rows in table.selected], rows.width, dtype=dtype, device="cpu")
            for rows, dtype in zip(self.outputs, table.output_dtypes, strict=True)
        ]
        storages, weights = step.scratch.get(self, (None, None))
        if storages is None or not storages.unmoved():
            storages, weights = step.scratch[self] = _locate(table.weights)
        plan, _held_pools = self._plan(step, counts[0], threads)  # until the launch has ended
        addresses = [*map(address, held), *map(address, outputs), *plan.symbols]

        key = storages, *counts, threads, max(self._per_thread, plan.per_thread), plan.parts
        if (link := step.scratch.pop(_Link, None)) is None or link.key != key:
            del link  # and its memory, before more is taken
            link = _Link(table, weights, self._packed_width, key)
        flags = link.run(addresses)
        step.scratch[_Link] = link
        if flags[args.BAD_ID]:
            raise MismatchError("an id lies outside its table")
        if flags[args.TIE] and table.dtype == torch.float32:  # half precision is full of ties, as stock's is
            raise TieError
        return outputs

    def _counts(self, inputs: list[Tensor], count: int) -> tuple[int, int]:
        """Return the numbers of tokens and of selected ones, as the inputs have them."""
        counts: dict[bool, int] = {}
        for tensor, rows in zip(inputs, self.inputs, strict=True):
            own = tensor.shape[0]
            if own != (1 if rows.is_shared else counts.setdefault(rows in self.table.selected, own)):
                raise MismatchError(f"an input has {own} rows, which does not suit the others")
        return counts.get(False, count), counts.get(True, 0)

    def _plan(self, step: Step, count: int, threads: int) -> "tuple[_Plan, _Pools | None]":
        """A persistent batch keeps its plan from step to step."""
        plans, key, pools = {} if step.plans is None else step.plans, (self, count, threads), self.pools
        if key in plans and plans[key].suits(pools):
            return plans[key], pools
        plan, pools = _Plan(), None
        if layers := list(map(step.layer, self._layers)):
            pools = self._pools_of(layers)
            plan.add_attentions(self.table.attentions, layers, pools, count, threads)
        for operation in self.table.recurrences:
            plan.add_recurrence(operation, *step.layer(operation.layer), count)
        if not any(operation.scoring.dropout for operation in self.table.attentions):  # each launch draws its seeds
            plans[key] = plan
        return plan, pools

    def _pools_of(self, layers: Layers) -> "_Pools":
        pools = self.pools
        if pools is None or not pools.describes(layers):
            me = weakref.ref(self)

            def forget(_: object) -> None:
                if (launcher := me()) is not None:
                    launcher.pools = None

            pools = self.pools = _Pools(self.table.attentions, layers, forget)
        return pools


class _Link:
    """A copy of a table with its weights and its workspace filled in. The last one is kept for the next step."""

    def __init__(self, table: Table, weights: np.ndarray, packed_width: int, key: LinkKey) -> None:
        _, tokens, selected, threads, per_thread, parts = self.key = key
        rows = max(tokens, selected)
        buffers = [rows * width for width in (packed_width, *table.buffer_widths)]
        self._table, self._space = table, Workspace(threads, per_thread, parts, *buffers)
        self._words = table.template.copy()
        self._start = self._words.ctypes.data
        own = np.array([self._start, self._space.team, tokens, selected, *self._space.buffers], np.int64)
        self._words[table.at_link.words] += np.concatenate((own, weights))[table.at_link.indices]
        self._flags = self._words[FLAGS_WORD : FLAGS_WORD + 1].view(np.float32)

    def run(self, addresses: list[int]) -> list[float]:
        """Return the flags that its stages have set."""
        words, indices = self._table.at_launch
        self._words[words] = np.array(addresses, np.int64)[indices]
        self._words[FLAGS_WORD] = 0
        self._space.run(self._table.entry_point, self._start)
        return list(self._flags.tolist())


class _Pools:
    """The KV pools of a table as the kernels see them, with what keeps their addresses valid.

    When one of them is dropped, it calls `forget`, so that their memory is not kept.
    """

    def __init__(self, attentions: Sequence[Attention], layers: Layers, forget: Callable[[object], None]) -> None:
        self._references = [weakref.ref(kv, forget) for kv, _ in layers]
        self.aliases = [LayerKV(*(pool.data for pool in kv)) for kv, _ in layers]
        # The storages are recorded before the addresses, so that a move in between is noticed later.
        self.storages = Storages([pool for kv in self.aliases for pool in kv if launch.in_memory(pool)])
        self.structs: list[args.KVPool] = []
        self.kinds: list[int] = []  # equal for attentions that can share a plan, if they have the same batch
        numbers: dict[object, int] = {}
        for operation, kv, (_, batch) in zip(attentions, self.aliases, layers, strict=True):
            self.structs.append(backend.describe_pool(kv, batch, operation.spec.dtype))
            kind = kv.keys.shape, kv.values.shape, operation.spec, operation.scoring.window
            self.kinds.append(numbers.setdefault(kind, len(numbers)))

    def describes(self, layers: Layers) -> bool:
        is_same = [reference() for reference in self._references] == [kv for kv, _ in layers]
        return is_same and self.storages.unmoved()


class _Plan:
    """The symbols that a launch takes from the step's batches, and the scratch that its attentions need, in floats."""

    def __init__(self) -> None:
        self.symbols: list[int] = []
        self.per_thread = self.parts = 0
        self._pools: weakref.ref[_Pools] | None = None
        self._held: list[tuple[TokenSlots | AttentionTasks | StateSlots, int]] = []  # each with its pool's blocks

    def suits(self, pools: _Pools | None) -> bool:
        """Whether the symbols still hold, after the batch has advanced."""
        for plan, num_blocks in self._held:
            backend.check_block(plan.last_block, num_blocks)
        return self._pools is None or (pools is not None and self._pools() is pools and pools.storages.unmoved())

    def add_attentions(
        self, attentions: Sequence[Attention], layers: Layers, pools: _Pools, count: int, threads: int
    ) -> None:
        """Add the pool, plan, slots and seed of each."""
        self._pools = weakref.ref(pools)
        plans: dict[tuple[int, int], tuple[int, int]] = {}
        for operation, (_, batch), kv, struct, kind in zip(
            attentions, layers, pools.aliases, pools.structs, pools.kinds, strict=True
        ):
            if (key := (id(batch), kind)) not in plans:
                plans[key] = self._schedule(operation, kv, struct, batch, count, threads)
            self.symbols += addressof(struct), *plans[key], draw_seed() if operation.scoring.dropout else 0

    def _schedule(
        self, operation: Attention, kv: LayerKV, struct: args.KVPool, batch: Batch, count: int, threads: int
    ) -> tuple[int, int]:
        spec = operation.spec
        group = spec.num_heads // spec.num_kv_heads
        own = backend.find_slots(kv, batch)
        schedule = backend.find_schedule(kv, batch, operation.scoring, count, group, threads)
        sizes = struct.heads, struct.key_dim, struct.value_dim, 1 << struct.block_shift, kv.scales is not None
        is_alike = sizes == (spec.num_kv_heads, spec.key_dim, spec.value_dim, batch.block_size, spec.is_int8)
        if not is_alike or len(own.slots) != count or schedule.num_tokens != count:
            raise ValueError(f"A pool of {kv.keys.shape} and {len(own.slots)} slots do not suit {spec}, {count} rows.")
        per_thread, parts = backend.attention_scratch(struct, schedule, group, spec.is_latent)
        self.per_thread, self.parts = max(self.per_thread, per_thread), max(self.parts, parts)
        self._held += (schedule, len(kv.keys)), (own, len(kv.keys))
        return addressof(schedule.plan), own.slots.buffer_info()[0]

    def add_recurrence(self, operation: Convolution | DeltaRule, kv: LayerKV, batch: Batch, count: int) -> None:
        """Add the fields of `args.States`. The step keeps the pool alive."""
        if StateSlots not in batch.plans:
            batch.plans[StateSlots] = StateSlots(batch)
        slots, states, shape = batch.plans[StateSlots], kv.states, operation.state_shape
        is_alike = states.shape[1:] == shape and states.dtype == torch.float32 and states.is_cpu
        if not is_alike or slots.num_tokens != count or slots.last_block >= len(states):
            raise ValueError(f"A pool of {states.shape} does not suit {count} rows with states of {shape}.")
        self.symbols += states.data_ptr(), states.stride(0), *slots.symbols
        self._held.append((slots, len(states)))


def _as_input(tensor: Tensor, rows: Rows) -> Tensor:
    tensor = alias(tensor)
    if not launch.in_memory(tensor) or tensor.shape[1:] != (rows.width,):
        raise MismatchError(f"expected rows of {rows.width} on the CPU, not {tensor.shape} on {tensor.device}")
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
