"""Decides what each step computes, under one token budget: decode, chunked prefill and recomputation alike."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import chain, islice
from weakref import WeakSet

from hf_paged.core import policy
from hf_paged.core.blocks import FULL, BlockPool
from hf_paged.core.tables import BlockTables, forget_blocks
from hf_paged.core.types import Chunk, Counters, Edit, Move, MoveKind, Sequence, SequenceGroup, StepPlan


class Scheduler:
    """A sequence group is waiting, running, or parked.

    A parked group has nothing to compute for now, like a row of a cache between two forwards. It keeps its blocks
    until another group needs them.
    """

    def __init__(
        self,
        tables: BlockTables,
        max_batch_tokens: int,
        max_running: int,
        swaps: bool = False,
        counters: Counters | None = None,
    ) -> None:
        self.tables = tables
        self.max_batch_tokens = max_batch_tokens
        self.max_running = max_running
        self.swaps = swaps  # a preempted group, if there is room, in place of recomputing it
        self.counters = counters or Counters()
        self.running: list[SequenceGroup] = []  # in the order in which they are served
        # A queue for each owner: the preempted first, then by arrival. The owner that has waited longest comes first.
        self.waiting: OrderedDict[Hashable, OrderedDict[SequenceGroup, None]] = OrderedDict()
        self.parked: OrderedDict[SequenceGroup, None] = OrderedDict()  # only those that hold blocks or swap space
        self._known: WeakSet[SequenceGroup] = WeakSet()  # also those that an interrupt has left between two queues
        self._num_steps = 0
        # Of the step that is being planned
        self._chunks: list[Chunk] = []
        self._budget = 0
        self._is_shared = False  # between several owners

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def groups(self) -> Iterator[SequenceGroup]:
        return chain(self.running, *self.waiting.values(), self.parked)

    def add(self, group: SequenceGroup) -> None:
        """Queue a new or parked group."""
        self._known.add(group)
        self.parked.pop(group, None)
        if _holds_blocks(group) and not group.swapped:
            self.running.append(group)
        else:
            self.tables.expect(group.sequences[0])
            self.waiting.setdefault(group.owner, OrderedDict())[group] = None

    def park(self, group: SequenceGroup) -> None:
        self._known.add(group)
        self._dequeue(group)
        if _holds_blocks(group):
            self.parked[group] = None

    def remove(self, group: SequenceGroup) -> None:
        """Finish or abort a group, wherever it is."""
        self._dequeue(group)
        self._release(group)

    def fork(self, group: SequenceGroup, rows: list[int]) -> list[SequenceGroup]:
        """Give each of these rows a group of its own, over the blocks of `group` and in its place in the queue."""
        (sequence,) = group.sequences
        forks = [replace(group, sequences=[self.tables.fork(sequence, group.swapped)], rows=(row,)) for row in rows]
        self._known.update(forks)
        if group in self.running:
            index = self.running.index(group)
            self.running[index:index] = forks
        else:  # it was preempted while its tokens were on their way from the device
            for fork in reversed(forks):
                self._wait_first(fork)
        return forks

    def reorder(self, group: SequenceGroup, parents: list[int]) -> None:
        """Replace a group's sequences by forks of these, as beam search does. No KV moves."""
        old = group.sequences
        group.sequences = [self.tables.fork(old[parent]) for parent in parents]
        for sequence in old:
            self.tables.release(sequence)

    def schedule(self) -> StepPlan:
        """Plan a step: the running groups first, and then as many waiting ones as fit."""
        self._chunks, self._budget = [], self.max_batch_tokens
        self._is_shared = len({*islice(self.waiting, 2), *(group.owner for group in self.running)}) > 1
        if self._is_shared:
            self._share_batch()
        batch_key, preemptions = self._next_batch_key(), self.counters.preemptions
        stuck = self._advance_running(batch_key)
        if stuck is None and self.counters.preemptions == preemptions:
            stuck = self._admit(batch_key)
        self.tables.unwritten.clear()
        if self._chunks:
            self.counters.peak_blocks = max(self.counters.peak_blocks, self.tables.num_in_use)
            self.counters.peak_running = max(self.counters.peak_running, len(self._chunks))
        return StepPlan(self.take_moves(), tuple(self._chunks), stuck)

    def take_moves(self) -> tuple[Edit, ...]:
        moves, self.tables.moves = tuple(self.tables.moves), []
        self.counters.swapped_blocks += sum(isinstance(m, Move) and m.kind is MoveKind.SWAP_OUT for m in moves)
        return moves

    def commit(self, plan: StepPlan) -> None:
        """Record that a plan has run. Its drafts count once they are accepted."""
        self.counters.steps += 1
        is_plain = self.tables.spec.kinds == (FULL,)
        for _, sequence, start, end, _ in plan.chunks:
            sequence.num_computed = min(end, len(sequence.tokens))
            self.counters.computed_tokens += sequence.num_computed - start
            if not is_plain:
                self.tables.finish_chunk(sequence, start)

    def room_for_drafts(self, num_rows: int) -> int:
        """In a step that has one token for each of so many rows."""
        return min(self.max_batch_tokens, self.max_running) - num_rows

    def add_drafts(self, chunk: Chunk, drafts: list[int]) -> Chunk:
        """Lengthen a planned chunk that ends with its sequence, if that takes nobody's blocks."""
        if not drafts or not self.tables.grow(chunk.sequence, chunk.end + len(drafts)):
            return chunk
        chunk.sequence.drafts = tuple(drafts)
        self.counters.drafted_tokens += len(drafts)
        self.counters.peak_blocks = max(self.counters.peak_blocks, self.tables.num_in_use)
        return chunk._replace(end=chunk.end + len(drafts), num_logits=chunk.num_logits + len(drafts))

    def accept_drafts(self, sequence: Sequence, count: int) -> None:
        """Make the first drafts of a committed chunk tokens. Only now are their blocks indexed, and old ones let go."""
        sequence.tokens += sequence.drafts[:count]
        sequence.num_computed += count
        self.counters.accepted_tokens += count
        self.counters.computed_tokens += count
        self.tables.shorten(sequence)
        self.tables.publish(sequence, sequence.num_computed)
        self.tables.expire(sequence)

    def truncate(self, group: SequenceGroup, length: int) -> None:
        """Drop the tokens of a group of one from `length` on, and park it."""
        (sequence,) = group.sequences
        if sequence.num_evicted and length < sequence.num_computed:
            self.remove(group)  # evictions cannot be undone, only replayed
        self.tables.truncate(sequence, length, group.swapped)
        sequence.num_prompt_tokens = min(sequence.num_prompt_tokens, length)
        group.swapped &= bool(sequence.tables)
        self.park(group)

    def preempt(self, group: SequenceGroup) -> None:
        """Take the blocks of a running group, and put it at the head of its owner's queue."""
        self._take_blocks(group)
        self._wait_first(group)
        self.running.remove(group)

    def displace_parked(self) -> bool:
        """Take the pool blocks of the group that has been parked longest, if there is one."""
        group = next((group for group in self.parked if not group.swapped), None)
        if group is not None:
            self._take_blocks(group)
            self.park(group)
        return group is not None

    def restart(self, tables: BlockTables) -> None:
        """Go on with new pools and empty queues, because the old ones cannot be trusted. Every sequence starts over."""
        for group in list(self._known):
            group.swapped = False
            for sequence in group.sequences:
                forget_blocks(sequence)
        self.tables, self.running, self.waiting, self.parked = tables, [], OrderedDict(), OrderedDict()

    def compact(self, pool: BlockPool, keep_cached: int) -> dict[int, int]:
        """Shrink a pool or swap pool between steps. Returns the blocks that the KV cache must move."""
        moved = pool.compact(keep_cached)
        swapped = pool in self.tables.swap_pools
        layer_group = (self.tables.swap_pools if swapped else self.tables.pools).index(pool)
        for group in self.groups() if moved else ():
            for sequence in group.sequences:
                if sequence.tables and group.swapped == swapped:
                    table = sequence.tables[layer_group]
                    table[:] = [moved.get(block, block) for block in table]
        return moved

    # Who runs

    def _share_batch(self) -> None:
        """Start groups of owners that have less than their share. The newest of the others then sit out."""
        num_rows = self._rows_by_owner()
        in_batch = policy.priorities_in_batch(self.running, self.max_running)
        while self.waiting and in_batch:
            group = self._next_waiting(num_rows)
            if num_rows[group.owner] >= in_batch[-1]:
                break
            if group.swapped and not self.tables.swap(group):
                break
            self._start(group, num_rows)
            del in_batch[-len(group.rows) :]
        self.running.sort(key=policy.priorities(self.running).__getitem__)

    def _next_waiting(self, num_rows: Counter[Hashable]) -> SequenceGroup:
        owner = policy.next_owner(self.waiting, num_rows) if self._is_shared else next(iter(self.waiting))
        return next(iter(self.waiting[owner]))

    def _start(self, group: SequenceGroup, num_rows: Counter[Hashable]) -> None:
        self._dequeue(group)
        self.running.append(group)
        num_rows[group.owner] += len(group.rows)
        if group.owner in self.waiting:
            self.waiting.move_to_end(group.owner)

    def _rows_by_owner(self) -> Counter[Hashable]:
        return Counter(group.owner for group in self.running for _ in group.rows)

    def _next_batch_key(self) -> Hashable:
        """Groups that cannot share a forward take turns."""
        candidates = [*self.running, self._next_waiting(self._rows_by_owner())] if self.waiting else self.running
        keys = list(dict.fromkeys(group.batch_key for group in candidates))
        self._num_steps += 1
        return keys[self._num_steps % len(keys)] if keys else None

    def _advance_running(self, batch_key: Hashable) -> SequenceGroup | None:
        """Plan chunks for the running groups, in order. Returns one that does not fit even alone."""
        for group in self.running:  # preemption takes them from the end
            if not self._has_room():
                break
            if group.batch_key == batch_key and not self._advance(group):
                if len(self.running) == 1:
                    return group
                self.preempt(group)
        return None

    def _admit(self, batch_key: Hashable) -> SequenceGroup | None:
        """Start waiting groups while they fit. Returns one that does not fit even alone."""
        if not self.waiting:
            return None
        num_rows = self._rows_by_owner()
        while self.waiting and self._has_room():
            group = self._next_waiting(num_rows)
            is_alone, was_swapped = not self.running, group.swapped
            if group.batch_key != batch_key or self.tables.is_worth_waiting(group.sequences[0], self.running):
                break
            if not is_alone and num_rows.total() + len(group.rows) > self.max_running:
                break
            if not self._make_room(group):
                return group if is_alone else None
            self._start(group, num_rows)
            if is_alone:
                if not self._advance(group):
                    return group
            elif was_swapped:
                if not self._plan_swapped_in(group):
                    break
            elif len(group.sequences) > 1:
                break  # its other sequences follow in the next step, before anything newer
        return None

    def _make_room(self, group: SequenceGroup) -> bool:
        """Find blocks for a waiting group. All its known tokens must fit: to start it and take it back wastes work."""
        while True:
            if group.swapped:
                fits = self.tables.swap(group)
            else:
                fits = not self.running or self._plan(
                    group, next(_with_uncomputed_tokens(group)), self._budget, whole=True
                )
            if fits or not self.displace_parked():
                return fits

    # What they compute

    def _has_room(self) -> bool:
        return self._budget > 0 and len(self._chunks) < self.max_running

    def _advance(self, group: SequenceGroup) -> bool:
        """Plan chunks for a running group, at the cost of those after it. Returns False if it gets none."""
        planned = len(self._chunks)
        for sequence in _with_uncomputed_tokens(group):
            if not self._has_room():
                break
            while not self._plan(group, sequence, self._budget):
                if self.displace_parked():
                    continue
                if self.running[-1] is not group:
                    self.preempt(self.running[-1])
                elif len(self.running) == 1 and self._plan_smaller(group, sequence):
                    break
                else:
                    return len(self._chunks) > planned
        return True

    def _plan_swapped_in(self, group: SequenceGroup) -> bool:
        """Plan chunks for a group that has just come back, at nobody's cost. Say whether each sequence got one."""
        for sequence in _with_uncomputed_tokens(group):
            if not (self._has_room() and self._plan(group, sequence, self._budget)):
                return False
        return True

    def _plan_smaller(self, group: SequenceGroup, sequence: Sequence) -> bool:
        """A shorter chunk may fit, since a sliding window gives blocks back as it moves."""
        halves = (self._budget >> shift for shift in range(1, self._budget.bit_length()))
        return any(self._plan(group, sequence, limit) for limit in halves)

    def _plan(self, group: SequenceGroup, sequence: Sequence, limit: int, whole: bool = False) -> bool:
        """Plan a chunk of at most `limit` tokens if its blocks are there; with `whole`, those of the later ones too."""
        is_fresh = not sequence.tables
        if is_fresh:
            self.tables.match_prefix(sequence)
        start = sequence.num_computed
        end = self._allocate(sequence, policy.chunk_limit(limit) if self._is_shared else limit, whole)
        if end is None:
            if is_fresh:
                self.tables.release(sequence)
            return False
        self.tables.publish(sequence, end)
        if is_fresh and not group.started:
            self.counters.cached_tokens += start
            group.num_cached = start
        group.started = True
        first_wanted = len(sequence.tokens) - sequence.num_wanted
        self._chunks.append(Chunk(group, sequence, start, end, max(0, end - max(start, first_wanted))))
        self._budget -= end - start
        return True

    def _allocate(self, sequence: Sequence, limit: int, whole: bool) -> int | None:
        """Give a sequence the blocks for its next chunk, and return where that ends."""
        limit = self.tables.chunk_limit(sequence, limit)
        if whole and not self.tables.reserve(self.tables.blocks_to_finish(sequence, limit)):
            return None
        stop = self.tables.prepare_chunk(sequence)
        if stop is None:
            return None
        end = min(stop, sequence.num_computed + limit)
        return end if self.tables.extend(sequence, end) else None

    # Blocks and queues

    def _take_blocks(self, group: SequenceGroup) -> None:
        if _holds_blocks(group):
            self.counters.preemptions += 1
            if not (self.swaps and self.tables.swap(group)):
                self._release(group)

    def _release(self, group: SequenceGroup) -> None:
        for sequence in group.sequences:
            self.tables.release(sequence, group.swapped)
        group.swapped = False

    def _wait_first(self, group: SequenceGroup) -> None:
        queue = self.waiting.setdefault(group.owner, OrderedDict())
        queue[group] = None
        queue.move_to_end(group, last=False)
        self.waiting.move_to_end(group.owner, last=False)

    def _dequeue(self, group: SequenceGroup) -> None:
        queue = self.waiting.get(group.owner)
        if queue and group in queue:
            del queue[group]
            if not queue:
                del self.waiting[group.owner]
        elif group in self.parked:
            del self.parked[group]
        elif group in self.running:
            self.running.remove(group)


def _holds_blocks(group: SequenceGroup) -> bool:
    return any(sequence.tables for sequence in group.sequences)


def _with_uncomputed_tokens(group: SequenceGroup) -> Iterator[Sequence]:
    return (sequence for sequence in group.sequences if sequence.num_computed < len(sequence.tokens))
