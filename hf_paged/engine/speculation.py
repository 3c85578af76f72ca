"""Adds guessed tokens to a step, where the time that they may save is more than what they cost.

A draft is accepted only if it is the very token that is chosen at its place. Draws are counter-based, so that leaves
greedy and sampled output as they are. Costs are measured only where a step's size changes no bit of the logits.
Elsewhere they are fixed, so that a program that is run twice gives the same texts.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from operator import mul
from typing import NamedTuple, cast

from hf_paged.core.types import Chunk, SequenceGroup, StepPlan
from hf_paged.engine.decoding.sample import SampleDecoder
from hf_paged.engine.forward_batch import BatchKey
from hf_paged.engine.request import Drafter, DraftSlot
from hf_paged.engine.request_table import RequestTable

MAX_DRAFTS = 10  # for a row in a step, unless the call names a number
MIN_GAIN = 1.04
MAX_NEEDED_CHANCE = 0.8  # where a draft would have to be surer than this to pay, none is looked for
FREE_TOKENS = {"cpu": 8}  # until measured: so many more tokens take as long as reading the weights does
FREE_TOKENS_ELSEWHERE = 64
# With this many rows for each free token, a batch is full whatever the clock says: as rows end while contexts grow,
# tokens look cheaper than they are.
FULL_BATCH = 4
MEMORY = 32  # the steps, or guesses, that an estimate rests on
SEARCH_SHARE = 0.02  # of the time, at most, goes into searches that lead to no draft
SEARCH_COST = 0.004  # where costs are fixed: the steps that a search takes for each row
# The steps that the host takes to plan one, which the device hides unless there are drafts. It doubles at so many rows.
LOST_OVERLAP, OVERLAP_ROWS = 0.15, 16
MAX_REST = 64  # steps without a search, after one that was held up

Offer = tuple[float, float, Drafter, DraftSlot]  # of one draft: its chance of being accepted, and its seconds


class StepCost:
    """A line through the recent steps of about one batch size: their seconds against their tokens.

    Until a step is recorded, it is a guess, in which a step of one token takes one second.
    """

    def __init__(self, free_tokens: int) -> None:
        self._free_tokens, self._count = free_tokens, 0
        self._tokens, self._seconds, self._variance, self._covariance = 1.0, 1.0, 0.0, 0.0

    @property
    def per_token(self) -> float:
        """While all steps are alike it drifts back to the first guess, and so drafts get another try."""
        guess = self._seconds / (self._tokens + self._free_tokens)
        return max(guess / 8, (self._covariance + guess) / (self._variance + 1))

    def seconds(self, tokens: int) -> float:
        return max(self._seconds + self.per_token * (tokens - self._tokens), self.per_token * tokens)

    def record(self, tokens: int, seconds: float) -> None:
        """A step that was held up, as by compiling, must not count for long."""
        expected = self.seconds(tokens)
        self._count = 1 if 3 * seconds < expected else min(MEMORY, self._count + 1)
        seconds = seconds if self._count == 1 else min(seconds, 2 * expected)
        share, more, longer = 1 / self._count, tokens - self._tokens, seconds - self._seconds
        self._tokens += share * more
        self._seconds += share * longer
        self._variance = (1 - share) * (self._variance + share * more * more)
        self._covariance = (1 - share) * (self._covariance + share * more * longer)


class Speculator:
    def __init__(self, requests: RequestTable, device_type: str, overlaps: bool) -> None:
        self.requests, self.scheduler = requests, requests.scheduler
        self.needs_tokens = False  # on the host before the next step, which then cannot be planned ahead
        self._free_tokens = free_tokens = FREE_TOKENS.get(device_type, FREE_TOKENS_ELSEWHERE)
        self._costs: dict[int, StepCost] = defaultdict(lambda: StepCost(free_tokens))
        self._cost: StepCost | None = None  # of the step that runs, if it only decodes and is timed
        self._fixed_cost = StepCost(free_tokens)
        self._holders: set[Drafter] = set()
        self._lost_overlap = LOST_OVERLAP if overlaps else 0.0
        self._wasted_steps = 0.0  # in searches, and not yet made up for

    def add_drafts(self, plan: StepPlan) -> StepPlan:
        chunks, self.needs_tokens, self._cost = plan.chunks, False, None
        self.forget_ended()
        if not chunks or any(not chunk.end - chunk.start == chunk.num_logits == 1 for chunk in chunks):
            return plan
        if len(chunks) >= FULL_BATCH * self._free_tokens or not any(request.drafter for request in self.requests.live):
            return plan
        if cast(BatchKey, chunks[0].group.batch_key).is_invariant:
            self._cost = self._costs[len(chunks).bit_length()]
        cost = self._cost or self._fixed_cost
        seconds = cost.seconds(len(chunks))
        lost_seconds = self._lost_overlap * (1 + len(chunks) / OVERLAP_ROWS) * cost.seconds(1)
        if self.scheduler.waiting or cost.per_token * len(chunks) + lost_seconds > MAX_NEEDED_CHANCE * seconds:
            return plan
        self._wasted_steps = max(0.0, min(self._wasted_steps, MAX_REST * SEARCH_SHARE) - SEARCH_SHARE)
        if self._wasted_steps:
            return plan
        started = time.perf_counter()
        offers = self._offers(chunks, cost)
        search_seconds = time.perf_counter() - started if self._cost else SEARCH_COST * len(chunks)
        if not (chosen := self._choose(offers, len(chunks), cost, search_seconds + lost_seconds)):
            self._wasted_steps = search_seconds / seconds
            return plan
        longer: dict[SequenceGroup, Chunk] = {}
        for drafter, wanted in chosen.items():
            self.needs_tokens = True
            self._holders.add(drafter)
            known = [
                draft_slot for draft_slot in wanted if draft_slot.chunk.sequence.tokens[draft_slot.chunk.start] >= 0
            ]
            for draft_slot, drafts in zip(known, drafter.draft(known), strict=True):
                longer[draft_slot.chunk.group] = self.scheduler.add_drafts(draft_slot.chunk, drafts)
        return replace(plan, chunks=tuple(longer.get(chunk.group, chunk) for chunk in chunks))

    def record_time(self, chunks: tuple[Chunk, ...], seconds: float) -> None:
        if self._cost is not None:
            self._cost.record(sum(chunk.num_logits for chunk in chunks), seconds)

    def forget_ended(self) -> None:
        self._holders = {drafter for drafter in self._holders if drafter.keep_only(self.requests.request_of)}

    def _offers(self, chunks: tuple[Chunk, ...], cost: StepCost) -> list[Offer]:
        """The best value first."""
        offers = []
        for drafter, draft_slots in self._draft_slots(chunks).items():
            each = cost.per_token + drafter.step_share * cost.seconds(len(chunks)) / len(draft_slots)
            for draft_slot, chances in zip(draft_slots, drafter.chances(draft_slots), strict=True):
                offers += [
                    (chance, each, drafter, draft_slot) for chance in accumulate(chances[: draft_slot.room], mul)
                ]
        return sorted(offers, key=lambda offer: -offer[0] / offer[1])

    def _choose(
        self, offers: list[Offer], rows: int, cost: StepCost, overhead: float
    ) -> dict[Drafter, list[DraftSlot]]:
        """Take drafts while each raises the step's expected tokens for each second. They must pay the overhead too."""
        tokens, seconds = float(rows), cost.seconds(rows) + overhead
        plain_rate, counts = rows / cost.seconds(rows), defaultdict[tuple[Drafter, DraftSlot], int](int)
        for chance, each, drafter, draft_slot in offers[: self.scheduler.room_for_drafts(rows)]:
            if chance / each <= tokens / seconds:
                break
            tokens, seconds = tokens + chance, seconds + each
            counts[drafter, draft_slot] += 1
        chosen = defaultdict(list)
        for (drafter, draft_slot), count in counts.items() if tokens / seconds >= MIN_GAIN * plain_rate else ():
            chosen[drafter].append(draft_slot._replace(room=count))
        return chosen

    def _draft_slots(self, chunks: tuple[Chunk, ...]) -> dict[Drafter, list[DraftSlot]]:
        draft_slots = defaultdict(list)
        for chunk in chunks:
            request = self.requests.request_of[chunk.group]
            if request.drafter is not None and len(chunk.group.rows) == 1:
                limit = (
                    chunk.sequence.num_prompt_tokens + cast(SampleDecoder, request.decoder).params.max_new_tokens - 1
                )
                limit = min(limit, request.batch_key.model.max_positions or limit)
                if (room := min(request.max_drafts or MAX_DRAFTS, limit - chunk.end)) > 0:
                    draft_slots[request.drafter].append(DraftSlot(request, chunk, room))
        return draft_slots


class Acceptance:
    """The share of recent guesses of one kind that were right."""

    def __init__(self, expected: float) -> None:
        self.chance, self._count = expected, 3

    def record(self, share: float) -> None:
        self._count = min(MEMORY, self._count + 1)
        self.chance += (share - self.chance) / self._count


class Guess(NamedTuple):
    start: int  # in the row's output
    tokens: list[int]
    kinds: Iterable[Acceptance]  # of each token

    def judge(self, output: Sequence[int]) -> None:
        for guessed, chosen, kind in zip(self.tokens, output[self.start :], self.kinds, strict=False):
            kind.record(guessed == chosen)
            if guessed != chosen:
                break
