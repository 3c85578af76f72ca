"""Drives the scheduler against a toy storage, in which a slot holds the whole prefix that produced it."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from hf_paged.core.blocks import BlockPool, CacheSpec, Recurrent, attention_kind
from hf_paged.core.scheduler import Scheduler
from hf_paged.core.states import StateTables
from hf_paged.core.tables import BlockTables
from hf_paged.core.types import NO_BLOCK, MoveKind, Sequence, SequenceGroup
from tests.support.sweeps import SLOW

prompts = st.lists(st.integers(0, 1), min_size=1, max_size=14)
STATE, WHOLE = Recurrent(), Recurrent(resumes=False)
picks = st.integers(0, 99)
guesses = st.lists(st.integers(0, 1), max_size=5)


class Image(NamedTuple):
    place: int
    content: int

    def digest(self, start, end):
        return bytes(self) if start <= self.place < end else b""


def inputs(sequence, end):
    """All that the KV or the state after this many tokens depends on."""
    return (
        sequence.salt,
        [*sequence.tokens, *sequence.drafts][:end],
        sequence.media.digest(0, end) if sequence.media else b"",
    )


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        block_size=st.sampled_from([1, 2, 4]),
        windows=st.sampled_from([(None,), (3,), (None, 5), (None, STATE), (3, STATE), (STATE,), (None, WHOLE)]),
        slots=st.integers(8, 60),
        shared_cap=st.booleans(),
        budget=st.integers(1, 20),
        max_running=st.integers(1, 8),
        swap=st.booleans(),
        max_cached=st.sampled_from([0, 2, 100]),
    )
    def start(self, block_size, windows, slots, shared_cap, budget, max_running, swap, max_cached):
        self.limit, self.max_cached = slots // block_size, max_cached
        kinds = tuple(window if window in (STATE, WHOLE) else attention_kind(window) for window in windows)
        self.spec = CacheSpec(block_size, kinds, self.limit if shared_cap else None)
        self.scheduler = Scheduler(self.new_tables(), budget, max_running, swap)
        self.remaining = {}  # of each live group: the tokens that it has yet to generate
        self.parks = set()
        self.held = []

    def new_tables(self):
        self.memory = {}
        pools = [BlockPool(lambda n: min(n, self.limit), self.max_cached) for _ in self.spec.kinds]
        return (StateTables if self.spec.recurrent else BlockTables)(
            self.spec, pools, [BlockPool(lambda n: n) for _ in pools]
        )

    @rule(
        prompt=prompts,
        new=st.integers(1, 8),
        context=st.booleans(),
        parks=st.booleans(),
        owner=st.integers(0, 2),
        shots=st.sampled_from([0, 0, 5, 9]),
        image=st.none() | st.builds(Image, st.integers(0, 9), st.integers(0, 1)),
    )
    def add(self, prompt, new, context, parks, owner=0, shots=0, image=None):
        sequence = Sequence([1] * shots + prompt, bytes([context]), shots + len(prompt), media=image)
        group = SequenceGroup([sequence], batch_key=context, owner=owner)
        self.remaining[group] = new
        if parks:
            self.parks.add(group)
        self.scheduler.add(group)

    @precondition(lambda self: self.scheduler.has_work)
    @rule(forks=st.lists(picks, max_size=3), samples=st.booleans(), repeat=st.integers(1, 4), drafts=guesses)
    def step(self, forks, samples, repeat, drafts):
        for _ in range(repeat):
            self.run_step(forks, samples, drafts)

    @precondition(lambda self: self.remaining)
    @rule(pick=picks)
    def abort(self, pick):
        self.finish(list(self.remaining)[pick % len(self.remaining)])

    @precondition(lambda self: self.held)
    @rule(pick=picks, crop=st.integers(0, 6), tokens=prompts)
    def wake(self, pick, crop, tokens):
        group = self.held.pop(pick % len(self.held))
        for sequence in group.sequences:
            self.scheduler.tables.truncate(sequence, max(0, len(sequence.tokens) - crop), group.swapped)
            sequence.num_prompt_tokens = min(sequence.num_prompt_tokens, len(sequence.tokens))
            sequence.tokens += tokens[:3]
        self.remaining[group] = 1
        self.scheduler.add(group)

    @rule(keep=st.integers(0, 3))
    def compact(self, keep):
        tables = self.scheduler.tables
        for swapped, pools in enumerate((tables.pools, tables.swap_pools)):
            for layer_group, pool in enumerate(pools):
                for old, new in self.scheduler.compact(pool, keep).items():
                    self.memory[swapped, layer_group, new] = self.memory.pop((swapped, layer_group, old))

    @rule(really=picks)
    def fail_a_step(self, really):
        if really > 80:
            self.scheduler.schedule()
            self.scheduler.restart(self.new_tables())
            for group in self.remaining:
                self.scheduler.add(group)

    @rule()
    def withdraw_a_step(self):
        """Its forward has failed, and may have written anything where it was allowed to."""
        plan, size = self.scheduler.schedule(), self.spec.block_size
        self.move(plan.moves)
        for _, sequence, start, end, _ in plan.chunks:
            if self.spec.recurrent:
                self.memory[False, len(sequence.tables) - 1, sequence.tables[-1][0]] = {0: None}
            for layer_group, table in enumerate(sequence.tables[: len(self.scheduler.tables.kv_pools)]):
                for position in range(start, end):
                    self.memory.setdefault((False, layer_group, table[position // size]), {})[position % size] = None
        self.scheduler.tables.roll_back(plan.chunks)

    def move(self, moves):
        for kind, layer_group, source, target in moves:
            content = self.memory[kind is MoveKind.SWAP_IN, layer_group, source]
            self.memory[kind is MoveKind.SWAP_OUT, layer_group, target] = dict(content)

    def finish(self, group):
        self.scheduler.remove(group)
        del self.remaining[group]

    def run_step(self, forks=(), samples=False, drafts=()):
        scheduler, size = self.scheduler, self.spec.block_size
        plan = self.with_drafts(scheduler.schedule(), drafts)
        sizes = [chunk.end - chunk.start for chunk in plan.chunks if chunk.start or WHOLE not in self.spec.kinds]
        assert sum(sizes) <= scheduler.max_batch_tokens
        assert len({chunk.sequence for chunk in plan.chunks}) == len(plan.chunks) <= scheduler.max_running
        assert len({chunk.group.batch_key for chunk in plan.chunks}) <= 1
        self.move(plan.moves)
        for layer_group, layer_kind in enumerate(self.spec.kinds):
            if layer_kind is self.spec.recurrent:
                self.update_states(layer_group, plan.chunks)
                continue
            for _, sequence, start, end, _ in plan.chunks:
                for position in range(start, end):
                    block = self.memory.setdefault(
                        (False, layer_group, sequence.tables[layer_group][position // size]), {}
                    )
                    block[position % size] = inputs(sequence, position + 1)
            for _, sequence, start, end, _ in plan.chunks:
                for position in range(layer_kind.first_visible(start), end):
                    block = self.memory[False, layer_group, sequence.tables[layer_group][position // size]]
                    assert block[position % size] == inputs(sequence, position + 1)
        scheduler.commit(plan)
        if plan.stuck:
            # Even with nothing shared, and one block to spare for a copy, it must really be too large.
            need = [self.spec.min_blocks(len(sequence.tokens)) for sequence in plan.stuck.sequences]
            by_group = [sum(counts) for counts in zip(*need, strict=True)]
            assert (sum(by_group) if self.spec.max_blocks else max(by_group)) > self.limit
            self.finish(plan.stuck)
        for chunk in plan.chunks:
            if chunk.has_drafts:
                scheduler.accept_drafts(chunk.sequence, (*chunk.sequence.drafts, 1).index(1))  # a 0 is always chosen
        for group in dict.fromkeys(chunk.group for chunk in plan.chunks):
            if all(sequence.num_computed == len(sequence.tokens) for sequence in group.sequences):
                self.choose_tokens(group, forks, samples)
        return plan

    def with_drafts(self, plan, drafts):
        only_decodes = all(chunk.end - chunk.start == chunk.num_logits == 1 for chunk in plan.chunks)
        if self.spec.recurrent or not only_decodes or not plan.chunks or len(plan.chunks[0].group.sequences) > 1:
            return plan
        drafts = drafts[: self.scheduler.room_for_drafts(len(plan.chunks))]
        return replace(plan, chunks=(self.scheduler.add_drafts(plan.chunks[0], drafts), *plan.chunks[1:]))

    def update_states(self, layer_group, chunks):
        for _, sequence, start, end, _ in chunks:
            (block,) = sequence.tables[layer_group]
            assert not start or self.memory[False, layer_group, block] == {0: inputs(sequence, start)}
            self.memory[False, layer_group, block] = {0: inputs(sequence, end)}

    def choose_tokens(self, group, forks, samples):
        scheduler = self.scheduler
        self.remaining[group] -= 1
        if self.remaining[group] == 0:
            if group not in self.parks:
                return self.finish(group)
            del self.remaining[group]
            self.held.append(group)
            return scheduler.park(group)
        if forks and samples and len(group.sequences) == 1:
            for index, fork in enumerate(scheduler.fork(group, list(range(len(forks))))):
                fork.sequences[0].tokens.append(index % 2)
                self.remaining[fork] = 1 if index else self.remaining[group]
            return self.finish(group)
        if forks:  # as beams do
            scheduler.reorder(group, [pick % len(group.sequences) for pick in forks])
        for index, sequence in enumerate(group.sequences):
            sequence.tokens.append(index % 2)

    @invariant()
    def references_match_the_tables(self):
        tables = self.scheduler.tables
        for swapped, pools in enumerate((tables.pools, tables.swap_pools)):
            for layer_group, pool in enumerate(pools):
                groups = [group for group in [*self.remaining, *self.held] if group.swapped == swapped]
                counts = Counter(b for r in groups for s in r.sequences if s.tables for b in s.tables[layer_group])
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
        for group in self.held:
            self.scheduler.remove(group)
        assert not any(pool.num_in_use for pool in self.scheduler.tables.pools + self.scheduler.tables.swap_pools)


def test_a_swapped_group_does_not_copy_a_block_that_the_same_step_has_yet_to_write():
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
TestScheduler.settings = settings(
    max_examples=800 if SLOW else 200, stateful_step_count=40, derandomize=True, deadline=None
)
