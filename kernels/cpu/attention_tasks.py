"""Divides the attention of a step into tasks for the CPU's threads."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hf_paged.core.blocks import ceil_div
from hf_paged.kernels.cpu.native import args
from hf_paged.kernels.interface import Batch

TASK_ROWS = 192  # query rows in a task: enough to repay staging its keys and values, few enough for the L2 cache
TASKS_PER_THREAD = 4  # work is divided until each thread can have about this many tasks
MIN_TASK_ROWS = 24  # but not into fewer rows


class Span(NamedTuple):
    """The keys `start:end` in a sequence's block table, and the run of a task's tokens that attend to them."""

    sequence: int
    start: int
    end: int
    first_reader: int
    end_reader: int


class Task(NamedTuple):
    """Some packed tokens, and spans that cover the keys of each from the first to the last."""

    tokens: Sequence[int]
    spans: list[Span]

    @property
    def cost(self) -> int:
        """Reading a key costs about as much as one token."""
        return sum((end - start) * (end_reader - first + 1) for _, start, end, first, end_reader in self.spans)


class AttentionTasks:
    """Divides a batch's attention into tasks, and owns the arrays that its `plan` points to.

    Keys are divided only where a chunk begins, so no division changes a result. A long context of a lone token is cut
    into tasks that leave a *part* for each chunk: `merged_tokens[i]` has the parts `merge_starts[i:i + 2]`.
    """

    def __init__(self, batch: Batch, window: int, group: int, kv_heads: int, threads: int) -> None:
        tables = batch.block_tables.numpy().astype(np.int32, order="C")  # a copy, which stays as it was checked
        starts = batch.query_starts.tolist()
        lengths = batch.context_lens.tolist()
        self.num_tokens = starts[-1]
        positions, self.last_block = _check_tables(tables, starts, lengths, batch.block_size, window)
        wanted = threads * TASKS_PER_THREAD if threads > 1 else 1
        rows = min(TASK_ROWS, max(MIN_TASK_ROWS, ceil_div(self.num_tokens * group * kv_heads, wanted)))
        whole = list(_tasks(tables, starts, lengths, batch.block_size, window, max(1, rows // group)))
        costs = [task.cost for task in whole]
        limit = max(1, sum(costs) // wanted)

        members: list[int] = []
        spans: list[Span] = []
        tasks: list[tuple[int, ...]] = []  # each after its cost
        merged_tokens: list[int] = []
        merge_starts = [0]

        def add(cost: int, count: int, own: list[Span], part: int) -> None:
            # A block's heads are neighbours in memory: what the hardware fetches ahead helps only the same thread.
            heads = kv_heads if cost <= 2 * limit else 1
            runs = len(members), count, len(spans), len(spans) + len(own)
            tasks.extend((cost * heads, *runs, head, head + heads, part) for head in range(0, kv_heads, heads))
            spans.extend(own)

        for cost, (tokens, own) in zip(costs, whole, strict=True):
            pieces = _cut(own[0], ceil_div(cost, limit)) if len(tokens) == len(own) == 1 and cost > limit else own[:1]
            if len(pieces) == 1:
                add(cost, len(tokens), own, -1)
            else:
                first_chunk = own[0].start // args.CHUNK
                for piece in pieces:
                    part = merge_starts[-1] + piece.start // args.CHUNK - first_chunk
                    add(2 * (piece.end - piece.start), 1, [piece], part)
                merged_tokens += tokens
                merge_starts.append(merge_starts[-1] + ceil_div(own[0].end, args.CHUNK) - first_chunk)
            members += tokens
        tasks.sort(key=lambda task: -task[0])  # so that the last ones to finish are short
        self.num_parts = merge_starts[-1]
        self._last_spans = [index for index, span in enumerate(spans) if span.end == lengths[span.sequence]]
        # The tasks suit later steps until a window moves, or until a context that is in parts needs another.
        room = [window - max(lengths, default=0), *(-(positions[token] + 1) % args.CHUNK for token in merged_tokens)]
        self._num_later_steps = min(room) if starts == list(range(len(starts))) else 0
        self.max_rows = group * max((len(task.tokens) for task in whole), default=0)
        lists = {
            "positions": positions,
            "members": members,
            "spans": [field for span in spans for field in span],
            "tasks": [field for task in tasks for field in task[1:]],
            "merged_tokens": merged_tokens,
            "merge_starts": merge_starts,
        }
        self.tables, self.arrays = tables, {name: array("i", values) for name, values in lists.items()}
        self.plan = args.AttentionPlan(
            tables=tables.ctypes.data,
            table_stride=tables.shape[1],
            num_tasks=len(tasks),
            num_merges=len(merged_tokens),
            num_parts=self.num_parts,
            **{name: values.buffer_info()[0] for name, values in self.arrays.items()},
        )

    def advance(self, batch: Batch) -> bool:
        """Lengthen each context by a token, and take the block for that from its slot."""
        if self._num_later_steps <= 0:
            return False
        self._num_later_steps -= 1
        positions, spans, size = self.arrays["positions"], self.arrays["spans"], batch.block_size
        for row, slot in enumerate(batch.slots.tolist()):
            column, offset = divmod(positions[row] + 1, size)
            if not offset:
                if slot < 0 or column >= self.tables.shape[1]:
                    return False
                self.tables[row, column], self.last_block = slot // size, max(self.last_block, slot // size)
            positions[row] += 1
        for index in self._last_spans:
            spans[index * args.SPAN_FIELDS + args.END] += 1
        return True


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


def _tasks(
    tables: np.ndarray, starts: list[int], lengths: list[int], block_size: int, window: int, size: int
) -> Iterator[Task]:
    """Yield tasks of at most `size` tokens. Decoding rows whose tables start alike go together."""
    families = defaultdict(list)
    for sequence, length in enumerate(lengths):
        if starts[sequence + 1] - starts[sequence] == 1 and args.CHUNK < length <= window:
            families[tables.item(sequence, (args.CHUNK - 1) // block_size)].append(sequence)
            continue
        offset = length - starts[sequence + 1]  # from a token's index to its position
        for first in range(starts[sequence], starts[sequence + 1], size):
            stop = min(first + size, starts[sequence + 1])
            span = Span(sequence, max(0, first + offset + 1 - window), stop + offset, 0, stop - first)
            yield Task(range(first, stop), [span])
    for family in families.values():
        if len(family) > 1:
            family.sort(key=lambda sequence: tables[sequence].tobytes())
        for first in range(0, len(family), size):
            own = family[first : first + size]
            yield Task([starts[sequence] for sequence in own], _spans(tables, own, lengths, block_size))


def _spans(tables: np.ndarray, sequences: list[int], lengths: list[int], block_size: int) -> list[Span]:
    """Cover the keys of sequences that are sorted by their tables. The chunks that neighbours share are read once."""
    if len(sequences) == 1:
        return [Span(sequences[0], 0, lengths[sequences[0]], 0, 1)]
    own, ends = tables[sequences], np.array([lengths[sequence] for sequence in sequences])
    common = (own[1:] == own[:-1]).cumprod(axis=1).sum(axis=1) * block_size
    # What each has in common with the next. A sequence keeps at least its last key to itself.
    shared = (np.minimum(common, np.minimum(ends[1:], ends[:-1]) - 1) // args.CHUNK * args.CHUNK).tolist()
    spans, pending = [], [(0, len(sequences), 0)]
    while pending:
        first, stop, start = pending.pop()
        end = min(shared[first : stop - 1], default=lengths[sequences[first]])
        if end > start:
            spans.append(Span(sequences[first], start, end, first, stop))
        if stop - first > 1:
            cuts = [first, *(place + 1 for place in range(first, stop - 1) if shared[place] == end), stop]
            pending += [(left, right, end) for left, right in pairwise(cuts)]
    return spans


def _cut(span: Span, pieces: int) -> list[Span]:
    """Cut a span into at most so many pieces, at the edges of chunks."""
    first = span.start // args.CHUNK * args.CHUNK
    step = ceil_div(span.end - first, pieces * args.CHUNK) * args.CHUNK
    edges = [span.start, *range(first + step, span.end, step), span.end]
    return [span._replace(start=start, end=end) for start, end in pairwise(edges)]
