"""Drives the scheduler against a toy storage, in which a slot holds the whole prefix that produced it."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from hf_paged.core.pool import BlockPool
from hf_paged.core.scheduler import Scheduler
from hf_paged.core.tables import BlockTables
from hf_paged.core.types import NO_BLOCK, CacheSpec, MoveKind, Request, Sequence

prompts = st.lists(st.integers(0, 1), min_size=1, max_size=14)
picks = st.integers(0, 99)


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        block_size=st.sampled_from([1, 2, 4]),
        windows=st.sampled_from([(None,), (3,), (None, 5)]),
        slots=st.integers(8, 60),
        shared_cap=st.booleans(),
        budget=st.integers(1, 20),
        max_running=st.integers(1, 8),
        swap=st.booleans(),
        max_cached=st.sampled_from([0, 2, 100]),
    )
    def start(self, block_size, windows, slots, shared_cap, budget, max_running, swap, max_cached):
        self.limit, self.max_cached = slots // block_size, max_cached
        self.spec = CacheSpec(block_size, windows, self.limit if shared_cap else None)
        self.scheduler = Scheduler(self.new_tables(), budget, max_running, lambda request: swap)
        self.remaining = {}  # of each live request: the tokens that it has yet to generate
        self.parks = set()
        self.held = []

    def new_tables(self):
        self.memory = {}
        pools = [BlockPool(lambda n: min(n, self.limit), self.max_cached) for _ in self.spec.windows]
        return BlockTables(self.spec, pools, [BlockPool(lambda n: n) for _ in pools])

    @rule(prompt=prompts, new=st.integers(1, 8), context=st.booleans(), parks=st.booleans())
    def add(self, prompt, new, context, parks):
        request = Request([Sequence(prompt, bytes([context]))], context)
        self.remaining[request] = new
        if parks:
            self.parks.add(request)
        self.scheduler.add(request)

    @precondition(lambda self: self.scheduler.has_work)
    @rule(forks=st.lists(picks, max_size=3), samples=st.booleans(), repeat=st.integers(1, 4))
    def step(self, forks, samples, repeat):
        for _ in range(repeat):
            self.run_step(forks, samples)

    @precondition(lambda self: self.remaining)
    @rule(pick=picks)
    def abort(self, pick):
        self.finish(list(self.remaining)[pick % len(self.remaining)])

    @precondition(lambda self: self.held)
    @rule(pick=picks, crop=st.integers(0, 6), tokens=prompts)
    def wake(self, pick, crop, tokens):
        request = self.held.pop(pick % len(self.held))
        for sequence in request.sequences:
            self.scheduler.tables.truncate(sequence, max(0, len(sequence.tokens) - crop), request.swapped)
            sequence.tokens += tokens[:3]
        self.remaining[request] = 1
        self.scheduler.add(request)

    @rule(keep=st.integers(0, 3))
    def compact(self, keep):
        tables = self.scheduler.tables
        for swapped, pools in enumerate((tables.pools, tables.swap_pools)):
            for group, pool in enumerate(pools):
                for old, new in self.scheduler.compact(pool, keep).items():
                    self.memory[swapped, group, new] = self.memory.pop((swapped, group, old))

    @rule(really=picks)
    def fail_a_step(self, really):
        if really > 80:
            self.scheduler.schedule()
            self.scheduler.restart(self.new_tables())

    def finish(self, request):
        self.scheduler.remove(request)
        del self.remaining[request]

    def run_step(self, forks=(), samples=False):
        scheduler, size = self.scheduler, self.spec.block_size
        plan = scheduler.schedule()
        assert sum(chunk.end - chunk.start for chunk in plan.chunks) <= scheduler.max_batch_tokens
        assert len({chunk.sequence for chunk in plan.chunks}) == len(plan.chunks) <= scheduler.max_running
        assert len({chunk.request.context for chunk in plan.chunks}) <= 1
        for kind, group, source, target in plan.moves:
            content = self.memory[kind is MoveKind.SWAP_IN, group, source]
            self.memory[kind is MoveKind.SWAP_OUT, group, target] = dict(content)
        for group, window in enumerate(self.spec.windows):
            for _, sequence, start, end in plan.chunks:
                for position in range(start, end):
                    block = self.memory.setdefault((False, group, sequence.tables[group][position // size]), {})
                    block[position % size] = sequence.salt, sequence.tokens[: position + 1]
            for _, sequence, start, end in plan.chunks:
                for position in range(max(0, start - window + 1) if window else 0, end):
                    block = self.memory[False, group, sequence.tables[group][position // size]]
                    assert block[position % size] == (sequence.salt, sequence.tokens[: position + 1])
        scheduler.commit(plan)
        if plan.stuck:
            # Even with nothing shared, and one block to spare for a copy, it must really be too large.
            need = [self.spec.min_blocks(len(sequence.tokens)) for sequence in plan.stuck.sequences]
            by_group = [sum(counts) for counts in zip(*need, strict=True)]
            assert (sum(by_group) if self.spec.max_blocks else max(by_group)) > self.limit
            self.finish(plan.stuck)
        for request in dict.fromkeys(chunk.request for chunk in plan.chunks):
            if request.ready:
                self.choose_tokens(request, forks, samples)
        return plan

    def choose_tokens(self, request, forks, samples):
        scheduler = self.scheduler
        self.remaining[request] -= 1
        if self.remaining[request] == 0:
            if request not in self.parks:
                return self.finish(request)
            del self.remaining[request]
            self.held.append(request)
            return scheduler.park(request)
        children = [scheduler.tables.fork(request.sequences[pick % len(request.sequences)]) for pick in forks]
        if children and not samples:  # as beams do
            for sequence in request.sequences:
                scheduler.tables.release(sequence)
            request.sequences = children
        for index, sequence in enumerate(dict.fromkeys(request.sequences + children)):
            sequence.tokens.append(index % 2)
        for child in children if samples else ():
            sample = Request([child], request.context)
            self.remaining[sample] = 1
            scheduler.add(sample, after=request)

    @invariant()
    def references_match_the_tables(self):
        tables = self.scheduler.tables
        for swapped, pools in enumerate((tables.pools, tables.swap_pools)):
            for group, pool in enumerate(pools):
                requests = [request for request in [*self.remaining, *self.held] if request.swapped == swapped]
                counts = Counter(b for r in requests for s in r.sequences if s.tables for b in s.tables[group])
                del counts[NO_BLOCK]
                assert pool.references == [counts[block] for block in range(pool.size)]
                assert sorted([*counts, *pool.free, *pool.cached]) == list(range(pool.size))
                assert {block: digest for digest, block in pool.block_of.items()} == pool.hash_of
                assert pool.num_in_use <= self.limit
        assert self.scheduler.counters.peak_blocks <= (self.spec.max_blocks or self.limit * len(tables.pools))

    def teardown(self):
        """No starvation: everything ends. No leak: nothing is held afterwards."""
        if not hasattr(self, "scheduler"):
            return
        for _ in range(5000):
            if self.scheduler.has_work:
                self.run_step()
        assert not self.remaining
        for request in self.held:
            self.scheduler.remove(request)
        assert not any(pool.num_in_use for pool in self.scheduler.tables.pools + self.scheduler.tables.swap_pools)


def test_a_swapped_request_does_not_copy_a_block_that_the_same_step_has_yet_to_write():
    machine = SchedulerMachine()
    machine.start(4, (None,), slots=60, shared_cap=False, budget=20, max_running=8, swap=True, max_cached=0)
    machine.add([1] * 8, new=1, context=False, parks=True)
    machine.run_step()
    machine.scheduler.displace_parked()
    machine.run_step()
    machine.memory = {key: content for key, content in machine.memory.items() if key[0]}  # all but the swap space
    machine.add([1] * 8, new=1, context=False, parks=False)
    machine.wake(0, crop=2, tokens=[0])
    assert len(machine.run_step().chunks) == 2
    machine.teardown()


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=400, stateful_step_count=40, derandomize=True, deadline=None)
