"""Runs paged attention and the choice of tokens on the CPU: checks the tensors, plans tasks and launches a kernel."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from ctypes import addressof
from functools import lru_cache, partial
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_paged.core.blocks import ceil_div
from hf_paged.kernels.cpu.launch import Workspace, address, alias, alias_pool, in_memory, num_threads, padded
from hf_paged.kernels.cpu.native import args
from hf_paged.kernels.cpu.sampling import choose
from hf_paged.kernels.cpu.toolchain import library
from hf_paged.kernels.interface import Backend, Batch, LayerKV, LayerSpec, SamplingKernel, Scoring, draw_seed

NO_WINDOW = 2**31 - 1
MIN_PARALLEL_WRITE = 16  # tokens
TASK_ROWS = 192  # query rows in a task: enough to repay widening its keys and values, few enough for the L2 cache
TASKS_PER_THREAD = 4  # long contexts are split until each thread can have about this many tasks
MIN_SPLIT_KEYS = 64
MIN_SHARED_KEYS = 64  # a shorter common prefix saves less than merging costs


class CpuBackend(Backend):
    """Writes and attends to KV whose keys have the token last: a vector holds one feature of neighbouring tokens."""

    name = "cpu"
    drops_out = True

    def __init__(self, target: library.Target | None = None) -> None:
        self.target = target or library.host()

    def supports(self, spec: LayerSpec) -> bool:
        return spec.device.type == "cpu" and self.target.supports(spec.dtype)

    def block_shapes(self, spec: LayerSpec, block_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (spec.num_kv_heads, spec.key_dim, block_size), (spec.num_kv_heads, block_size, spec.value_dim)

    def by_token(self, kv: LayerKV) -> LayerKV:
        return LayerKV(kv.keys.permute(0, 3, 1, 2), kv.values.transpose(1, 2))

    def write(self, kv: LayerKV, key: Tensor, value: Tensor, batch: Batch) -> None:
        kv = alias_pool(kv)
        key = alias(key)
        value = alias(value)
        pool = describe_pool(kv, batch, key.dtype)
        slots = checked_slots(kv, batch)
        tokens = len(slots)
        key = _checked(key, (tokens, pool.heads, pool.key_dim), key.dtype)
        value = _checked(value, (tokens, pool.heads, pool.value_dim), key.dtype)
        threads = num_threads() if tokens >= MIN_PARALLEL_WRITE else 1
        space = Workspace(threads, padded(pool.key_dim) + padded(pool.value_dim))
        sources = _heads(key), _heads(value), slots.buffer_info()[0]
        write_args = args.WriteArgs(space.team, addressof(pool), *sources, tokens)
        space.run(library.load(self.target, key.dtype).write, addressof(write_args))

    def attend(self, query: Tensor, kv: LayerKV, batch: Batch, scoring: Scoring) -> Tensor:
        kv = alias_pool(kv)
        query = alias(query)
        pool = describe_pool(kv, batch, query.dtype)
        threads = num_threads()
        tokens, heads, _ = query.shape
        group = heads // pool.heads
        sinks = _float32_sinks(scoring, heads)
        query = _checked(query, (tokens, group * pool.heads, pool.key_dim), query.dtype)
        schedule = find_schedule(kv, batch, scoring, tokens, group, threads)
        output = query.new_empty(tokens, heads, pool.value_dim)
        if schedule.num_tokens < tokens:
            output[schedule.num_tokens :] = 0
        space = Workspace(threads, *attention_scratch(pool, schedule, group))
        attend_args = args.AttendArgs(
            space.team,
            addressof(pool),
            addressof(schedule.plan),
            _heads(query),
            group,
            **scoring_fields(scoring),
            sinks=address(sinks),
            parts=space.buffers[0],
            output=address(output),
            seed=draw_seed() if scoring.dropout else 0,
        )
        space.run(library.load(self.target, query.dtype).attend, addressof(attend_args))
        return output

    def sampling_kernel(self, dtype: torch.dtype) -> SamplingKernel:
        return partial(choose, library.load(self.target, dtype).choose, dtype)


class AttentionSpan(NamedTuple):
    """The attention of some packed tokens to the keys `start:end` in one sequence's block table."""

    sequence: int
    tokens: range | list[int]
    start: int
    end: int

    @property
    def cost(self) -> int:
        return (len(self.tokens) + 1) * (self.end - self.start)  # reading a key costs about as much as one token


class AttentionTasks:
    """Divides a batch's attention into tasks, and owns the arrays that its `plan` points to.

    A task lists its tokens as a run of `members`. If it covers all their keys, it writes their output. If not, it
    leaves a *part* for each, and `merged_tokens[i]` is made from `merge_parts[merge_starts[i]:merge_starts[i + 1]]`.
    """

    def __init__(self, batch: Batch, window: int, group: int, kv_heads: int, threads: int) -> None:
        tables = batch.block_tables.numpy().astype(np.int32, order="C")  # a copy, which stays as it was checked
        starts = batch.query_starts.tolist()
        lengths = batch.context_lens.tolist()
        self.num_tokens = starts[-1]
        positions, self.last_block = _check_tables(tables, starts, lengths, batch.block_size, window)
        size = max(1, TASK_ROWS // group)
        spans = list(_spans(tables, starts, lengths, batch.block_size, window, size))
        total = sum(span.cost for span in spans)
        limit = total // (threads * TASKS_PER_THREAD) if threads > 1 else total
        spans = list(_split(spans, limit, kv_heads))
        spans.sort(key=lambda span: -span.cost)  # so that the last tasks to finish are short

        members: list[int] = []
        tasks: list[int] = []
        parts = defaultdict(list)
        self.num_parts = 0
        for span in spans:
            sequence, tokens, start, end = span
            whole = start == max(0, positions[tokens[0]] + 1 - window) and end == positions[tokens[-1]] + 1
            # A block's heads are neighbours in memory: what the hardware fetches ahead helps only the same thread.
            heads = kv_heads if span.cost <= 2 * limit else 1
            part = -1 if whole else self.num_parts
            for head in range(0, kv_heads, heads):
                tasks += sequence, len(members), len(tokens), start, end, part, head, head + heads
            members += tokens
            if not whole:
                for token in tokens:
                    parts[token].append(self.num_parts)
                    self.num_parts += 1
        self.max_rows = group * max((len(span.tokens) for span in spans), default=0)
        lists = {
            "positions": positions,
            "members": members,
            "tasks": tasks,
            "merged_tokens": list(parts),
            "merge_starts": [0, *accumulate(map(len, parts.values()))],
            "merge_parts": list(chain(*parts.values())),
        }
        self.tables, self.arrays = tables, {name: array("i", values) for name, values in lists.items()}
        self.plan = args.AttentionPlan(
            tables=tables.ctypes.data,
            table_stride=tables.shape[1],
            num_tasks=len(tasks) // args.TASK_FIELDS,
            num_merges=len(parts),
            num_parts=self.num_parts,
            **{name: values.buffer_info()[0] for name, values in self.arrays.items()},
        )


def _check_tables(
    tables: np.ndarray, starts: list[int], lengths: list[int], block_size: int, window: int
) -> tuple[list[int], int]:
    """Check that the block tables cover every visible key. Return the new tokens' positions and the highest block."""
    positions: list[int] = []
    last_block = -1
    for sequence, length in enumerate(lengths):
        first = length - (starts[sequence + 1] - starts[sequence])
        if first < length:
            blocks = tables[sequence, max(0, first + 1 - window) // block_size : ceil_div(length, block_size)].tolist()
            if first < 0 or length > tables.shape[1] * block_size or min(blocks) < 0:
                raise ValueError(f"The block table of sequence {sequence} does not cover its {length} tokens.")
            last_block = max(last_block, *blocks)
            positions.extend(range(first, length))
    if len(positions) != starts[-1]:
        raise ValueError("query_starts must rise from zero.")
    return positions, last_block


def _spans(
    tables: np.ndarray, starts: list[int], lengths: list[int], block_size: int, window: int, size: int
) -> Iterator[AttentionSpan]:
    """Yield spans of at most `size` tokens that cover every pair of a query and a key that it sees."""
    decoding = [s for s, length in enumerate(lengths) if starts[s + 1] - starts[s] == 1 and length <= window]
    covered = {}
    for sharers, start, end in _shared_prefixes(tables, decoding, lengths, block_size):
        for i in range(0, len(sharers), size):
            yield AttentionSpan(sharers[0], [starts[sequence] for sequence in sharers[i : i + size]], start, end)
        covered.update(dict.fromkeys(sharers, end))
    for sequence, length in enumerate(lengths):
        offset = length - starts[sequence + 1]  # from a token's index to its position
        for first in range(starts[sequence], starts[sequence + 1], size):
            stop = min(first + size, starts[sequence + 1])
            start = max(covered.get(sequence, 0), first + offset + 1 - window)
            yield AttentionSpan(sequence, range(first, stop), start, stop + offset)


def _shared_prefixes(
    tables: np.ndarray, sequences: list[int], lengths: list[int], block_size: int
) -> Iterator[tuple[list[int], int, int]]:
    """Walk the tree of block tables, parents first: yield sequences, and a range of keys that they have in common."""
    pending = [(sequences, 0, 0)] if len(sequences) > 1 else []
    while pending:
        candidates, covered, depth = pending.pop()  # they agree on `depth` blocks, of which `covered` were yielded
        branches = defaultdict(list)
        for sequence in candidates:
            if (depth + 1) * block_size < lengths[sequence]:  # a sequence keeps at least its last key to itself
                branches[tables.item(sequence, depth)].append(sequence)
        for sharers in branches.values():
            if len(sharers) > 1:
                run = tables[sharers, depth : (min(lengths[sequence] for sequence in sharers) - 1) // block_size]
                same = (run == run[0]).all(axis=0)
                end = depth + (len(same) if same.all() else int(same.argmin()))
                worthwhile = (end - covered) * block_size >= MIN_SHARED_KEYS
                if worthwhile:
                    yield sharers, covered * block_size, end * block_size
                pending.append((sharers, end if worthwhile else covered, end))


def _split(spans: list[AttentionSpan], limit: int, kv_heads: int) -> Iterator[AttentionSpan]:
    """Cut the keys of spans that cost more than `limit`. Those with several tokens first divide by head."""
    for span in spans:
        keys = span.end - span.start
        allowed = max(limit, 1) * (kv_heads if len(span.tokens) > 1 else 1)
        pieces = min(ceil_div(span.cost, allowed), keys // MIN_SPLIT_KEYS)
        if pieces <= 1:
            yield span
        else:
            step = ceil_div(keys, pieces * args.PIECE) * args.PIECE
            for start in range(span.start, span.end, step):
                yield span._replace(start=start, end=min(start + step, span.end))


def describe_pool(kv: LayerKV, batch: Batch, dtype: torch.dtype) -> args.KVPool:
    """Check a pool and return its struct. `kv` holds aliases, which the caller keeps while it uses the struct."""
    keys, values = kv.keys, kv.values
    if keys.dtype != dtype or values.dtype != dtype or not (in_memory(keys) and in_memory(values)):
        raise ValueError(f"Expected a pool of {dtype} on the CPU, not of {keys.dtype} on {keys.device}.")
    layout = _pool_layout(keys.shape, keys.stride(), values.shape, values.stride(), batch.block_size)
    return args.KVPool(address(keys), address(values), *layout)


@lru_cache(64)  # most layers are alike
def _pool_layout(
    keys: torch.Size, key_strides: tuple[int, ...], values: torch.Size, value_strides: tuple[int, ...], block_size: int
) -> tuple[int, ...]:
    blocks, heads, key_dim, tokens = keys
    if tokens != block_size or block_size.bit_count() != 1 or values[:3] != (blocks, heads, block_size):
        raise ValueError(f"Pools of {keys} and {values} do not suit a block size of {block_size}.")
    if not (_has_contiguous_blocks(keys, key_strides) and _has_contiguous_blocks(values, value_strides)):
        raise ValueError(f"Each block must be contiguous, but the strides are {key_strides} and {value_strides}.")
    return key_strides[0], value_strides[0], block_size.bit_length() - 1, heads, key_dim, values[3]


def checked_slots(kv: LayerKV, batch: Batch) -> "array[int]":
    if "cpu slots" not in batch.plans:
        slots = array("i", batch.slots.tolist())  # a copy, which stays as it was checked
        batch.plans["cpu slots"] = slots, max(slots, default=-1) // batch.block_size
    slots, last_block = batch.plans["cpu slots"]
    _check_block(last_block, kv)
    return slots


def find_schedule(kv: LayerKV, batch: Batch, scoring: Scoring, tokens: int, group: int, threads: int) -> AttentionTasks:
    """Return the batch's schedule, which is made once for all the layers of a step."""
    settings = scoring.window or NO_WINDOW, group, kv.keys.shape[1], threads
    key = "cpu schedule", *settings
    if key not in batch.plans:
        batch.plans[key] = AttentionTasks(batch, *settings)
    schedule: AttentionTasks = batch.plans[key]
    _check_block(schedule.last_block, kv)
    if schedule.num_tokens > tokens:
        raise ValueError(f"The batch has {schedule.num_tokens} new tokens, but there are only {tokens} queries.")
    return schedule


def attention_scratch(pool: args.KVPool, schedule: AttentionTasks, group: int) -> tuple[int, int]:
    """Count the floats of each thread (scores, staged keys and values, queries, states), and those of the parts."""
    width = padded(pool.value_dim)
    state = width + args.STATE_EXTRA
    chunk = args.BAND * args.CHUNK + pool.key_dim * args.STAGED_KEY_STRIDE + args.CHUNK * width
    return chunk + schedule.max_rows * (padded(pool.key_dim) + state), pool.heads * schedule.num_parts * group * state


def scoring_fields(scoring: Scoring) -> dict[str, float]:
    softcap, window = scoring.softcap or 0.0, scoring.window or NO_WINDOW
    return {"scale": scoring.scale, "softcap": softcap, "window": window, "dropout": scoring.dropout}


def _float32_sinks(scoring: Scoring, heads: int) -> Tensor | None:
    if scoring.sinks is None:
        return None
    return alias(scoring.sinks).to("cpu", torch.float32, copy=True).reshape(heads).contiguous()


def _has_contiguous_blocks(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    _, heads, rows, columns = shape
    _, head_stride, row_stride, column_stride = strides
    return (
        (heads == 1 or head_stride == rows * columns)
        and (rows == 1 or row_stride == columns)
        and (columns == 1 or column_stride == 1)
    )


def _check_block(block: int, kv: LayerKV) -> None:
    if block >= kv.keys.shape[0]:
        raise ValueError(f"The batch uses block {block}, but the pool has {kv.keys.shape[0]} blocks.")


def _checked(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if tensor.shape != shape or tensor.dtype != dtype or not in_memory(tensor):
        raise ValueError(
            f"Expected {shape} of {dtype} on the CPU, not {tensor.shape}, {tensor.dtype}, {tensor.device}."
        )
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _heads(tensor: Tensor) -> args.Heads:
    return args.Heads(address(tensor), tensor.stride(0), tensor.stride(1))
