"""Decides what each step computes: first come, first served, under one token budget."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from itertools import chain, islice
from weakref import WeakSet

from hf_paged.core.pool import BlockPool
from hf_paged.core.tables import BlockTables, forget_blocks
from hf_paged.core.types import Chunk, Counters, Move, MoveKind, Prune, Request, Sequence, StepPlan


class Scheduler:
    """A request is waiting, running, or parked.

    A parked request has nothing to compute for now, like a row of a cache between two forwards. It keeps its blocks
    until another request needs them.
    """

    def __init__(
        self,
        tables: BlockTables,
        max_batch_tokens: int,
        max_running: int,
        should_swap: Callable[[Request], bool] = lambda request: False,
        counters: Counters | None = None,
    ) -> None:
        self.tables = tables
        self.max_batch_tokens = max_batch_tokens
        self.max_running = max_running
        self.should_swap = should_swap
        self.counters = counters or Counters()
        self.running: list[Request] = []  # oldest first
        self.waiting: OrderedDict[Request, None] = OrderedDict()  # the preempted first, then by arrival
        self.parked: OrderedDict[Request, None] = OrderedDict()  # only those that hold blocks, of pool or swap space
        self.known: WeakSet[Request] = WeakSet()  # also those that an interrupt has left between two queues
        self._num_steps = 0
        self._chunks: list[Chunk] = []
        self._budget = 0

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def num_queued(self) -> int:
        """About the most sequences that a step of the present requests will hold."""
        return min(self.max_running, sum(len(request.sequences) for request in self.running) + len(self.waiting))

    def requests(self) -> Iterator[Request]:
        return chain(self.running, self.waiting, self.parked)

    def add(self, request: Request, after: Request | None = None) -> None:
        """Queue a new or parked request. One forked from a running request goes right `after` it."""
        self.known.add(request)
        self.parked.pop(request, None)
        if after is not None:
            self.running.insert(self.running.index(after) + 1, request)
        elif _holds_blocks(request) and not request.swapped:
            self.running.append(request)
        else:
            self.waiting[request] = None

    def park(self, request: Request) -> None:
        self.known.add(request)
        self._dequeue(request)
        if _holds_blocks(request):
            self.parked[request] = None

    def remove(self, request: Request) -> None:
        """Finish or abort a request, wherever it is."""
        self._dequeue(request)
        self._release(request)

    def schedule(self) -> StepPlan:
        context = self._next_context()
        self._chunks, self._budget = [], self.max_batch_tokens
        preemptions, stuck, index = self.counters.preemptions, None, 0
        while index < len(self.running) and self._has_room():
            request = self.running[index]
            index += 1
            if request.context == context and not self._advance(request):
                if len(self.running) == 1:
                    stuck = request
                else:
                    self.preempt(request)
        if stuck is None and self.counters.preemptions == preemptions:
            stuck = self._admit(context)
        self.tables.unwritten.clear()
        if self._chunks:
            self.counters.peak_blocks = max(self.counters.peak_blocks, self.tables.num_in_use)
            self.counters.peak_running = max(self.counters.peak_running, len(self._chunks))
        return StepPlan(self.take_moves(), tuple(self._chunks), stuck)

    def take_moves(self) -> tuple[Move | Prune, ...]:
        moves, self.tables.moves = tuple(self.tables.moves), []
        self.counters.swapped_blocks += sum(isinstance(m, Move) and m.kind is MoveKind.SWAP_OUT for m in moves)
        return moves

    def commit(self, plan: StepPlan) -> None:
        """Record that a plan has run."""
        slides = any(self.tables.spec.windows)
        for _, sequence, start, end in plan.chunks:
            sequence.num_computed = end
            self.counters.computed_tokens += end - start
            if slides:
                self.tables.expire(sequence)

    def preempt(self, request: Request) -> None:
        """Take the blocks of a running request, and put it at the head of the queue."""
        self._take_blocks(request)  # first, so that a request whose swap fails is still in a queue
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)
        self.running.remove(request)

    def restart(self, tables: BlockTables) -> None:
        """Go on with new, empty pools, because what the old ones hold cannot be trusted. Requests start over."""
        for request in list(self.known):
            request.swapped = False
            for sequence in request.sequences:
                forget_blocks(sequence)
        self.waiting = OrderedDict.fromkeys(chain(self.running, self.waiting))
        self.tables, self.running, self.parked = tables, [], OrderedDict()

    def compact(self, pool: BlockPool, keep_cached: int) -> dict[int, int]:
        """Shrink a pool or swap pool between steps. Returns the blocks that its storage must move."""
        moved = pool.compact(keep_cached)
        swapped = pool in self.tables.swap_pools
        group = (self.tables.swap_pools if swapped else self.tables.pools).index(pool)
        for request in self.requests() if moved else ():
            for sequence in request.sequences:
                if sequence.tables and request.swapped == swapped:
                    sequence.tables[group] = [moved.get(block, block) for block in sequence.tables[group]]
        return moved

    def displace_parked(self) -> bool:
        """Take the pool blocks of the request that has been parked longest, if there is one."""
        request = next((request for request in self.parked if not request.swapped), None)
        if request is not None:
            self._take_blocks(request)
            self.park(request)
        return request is not None

    def _next_context(self) -> Hashable:
        contexts = list(dict.fromkeys(request.context for request in chain(self.running, islice(self.waiting, 1))))
        self._num_steps += 1
        return contexts[self._num_steps % len(contexts)] if contexts else None

    def _has_room(self) -> bool:
        return self._budget > 0 and len(self._chunks) < self.max_running

    def _advance(self, request: Request) -> bool:
        """Plan chunks for a running request, at the cost of newer ones. Returns False if it gets none."""
        planned = len(self._chunks)
        for sequence in _unfinished(request):
            if not self._has_room():
                break
            while not self._plan(request, sequence, self._budget):
                if self.displace_parked():
                    continue
                if self.running[-1] is not request:
                    self.preempt(self.running[-1])
                elif len(self.running) == 1 and self._plan_smaller(request, sequence):
                    break
                else:
                    return len(self._chunks) > planned
        return True

    def _plan_smaller(self, request: Request, sequence: Sequence) -> bool:
        """A shorter chunk may fit, since a sliding window gives blocks back as it moves."""
        halves = (self._budget >> shift for shift in range(1, self._budget.bit_length()))
        return any(self._plan(request, sequence, limit) for limit in halves)

    def _plan(self, request: Request, sequence: Sequence, limit: int, whole: bool = False) -> bool:
        """Plan a chunk of at most `limit` tokens if its blocks are there; with `whole`, those of the later ones too."""
        tables, fresh = self.tables, not sequence.tables
        if fresh:
            tables.match_prefix(sequence)
        start = sequence.num_computed
        fits = (not whole or tables.reserve(self._blocks_to_finish(sequence))) and tables.prune_prompt(sequence)
        end = min(len(sequence.tokens), start + limit, tables.next_eviction(sequence))
        if not (fits and tables.extend(sequence, end)):
            if fresh:
                tables.release(sequence)
            return False
        tables.publish(sequence, end)
        if fresh and not request.started:
            self.counters.cached_tokens += start
        request.started = True
        self._chunks.append(Chunk(request, sequence, start, end))
        self._budget -= end - start
        return True

    def _blocks_to_finish(self, sequence: Sequence) -> list[int]:
        spec, length = self.tables.spec, len(sequence.tokens)
        if spec.kv_budget:
            length = min(length, max(sequence.num_computed, sequence.num_prompt_tokens, spec.kv_budget) + 1)
        needed = zip(self.tables.blocks_needed(sequence, length), spec.windows, strict=True)
        return [min(count, spec.blocks_for(window + self._budget) + 1) if window else count for count, window in needed]

    def _admit(self, context: Hashable) -> Request | None:
        """Start waiting requests, in order, while they fit. Returns one that does not fit even alone."""
        num_running = sum(len(request.sequences) for request in self.running)
        while self.waiting and self._has_room() and num_running < self.max_running:
            request = next(iter(self.waiting))
            if request.context != context:
                break
            alone, resumed = not self.running, request.swapped
            # A request is started only if all its known tokens fit: to start it and take it back wastes the work.
            while not (self.tables.swap(request) if resumed else alone or self._plan_first(request)):
                if not self.displace_parked():
                    return request if alone else None
            del self.waiting[request]
            self.running.append(request)
            num_running += len(request.sequences)
            if alone and not self._advance(request):
                return request
            if resumed and not alone and not all([self._try(request, s) for s in _unfinished(request)]):
                break
            if len(request.sequences) > 1 and not resumed and not alone:
                break  # its other sequences follow in the next step, before anything newer
        return None

    def _plan_first(self, request: Request) -> bool:
        return self._plan(request, next(_unfinished(request)), self._budget, whole=True)

    def _try(self, request: Request, sequence: Sequence) -> bool:
        return self._has_room() and self._plan(request, sequence, self._budget)

    def _take_blocks(self, request: Request) -> None:
        self.counters.preemptions += 1
        if not (_holds_blocks(request) and self.should_swap(request) and self.tables.swap(request)):
            self._release(request)

    def _release(self, request: Request) -> None:
        for sequence in request.sequences:
            self.tables.release(sequence, request.swapped)
        request.swapped = False

    def _dequeue(self, request: Request) -> None:
        if request in self.waiting:
            del self.waiting[request]
        elif request in self.parked:
            del self.parked[request]
        elif request in self.running:
            self.running.remove(request)


def _holds_blocks(request: Request) -> bool:
    return any(sequence.tables for sequence in request.sequences)


def _unfinished(request: Request) -> Iterator[Sequence]:
    return (sequence for sequence in request.sequences if sequence.num_computed < len(sequence.tokens))
