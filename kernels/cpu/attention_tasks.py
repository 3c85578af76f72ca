"""Divides the attention of a step into tasks for the CPU's threads."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from hf_paged.core.blocks import ceil_div
from hf_paged.kernels.cpu.native import args
from hf_paged.kernels.interface import Batch

TASK_ROWS = 192  # query rows in a task: enough to repay widening its keys and values, few enough for the L2 cache
TASKS_PER_THREAD = 4  # long contexts are split until each thread can have about this many tasks
MIN_SPLIT_KEYS = 64
MIN_SHARED_KEYS = 64  # a shorter common prefix saves less than merging costs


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
