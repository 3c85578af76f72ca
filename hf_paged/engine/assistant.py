"""Drafts with a smaller model, which has an engine of its own. Its steps run within those of the model it serves."""

import logging
import os
from collections.abc import Container
from itertools import repeat
from typing import cast

from torch import Tensor

from hf_paged.core.types import Sequence, SequenceGroup
from hf_paged.engine.decoding.sample import Choice, SampleDecoder, choose_tokens
from hf_paged.engine.decoding.updates import Append, Decision, InParts, Park, Update
from hf_paged.engine.engine import Engine
from hf_paged.engine.forward_batch import BatchKey
from hf_paged.engine.request import Decoder, DraftSlot, LogitsSlice, Request
from hf_paged.engine.speculation import Acceptance, Guess

logger = logging.getLogger("hf_paged")

FIRST_CHANCE = 0.7
IDLE_STEPS = 32  # without a draft, after which its chance is raised


class Assistant:
    """Follows the rows of all requests that name it, each with a sequence that is parked between two steps."""

    def __init__(self, engine: Engine, batch_key: BatchKey, salt: bytes | None, step_share: float) -> None:
        self.engine, self.batch_key, self.salt, self.step_share = engine, batch_key, salt, step_share
        engine.reclaimer.may_wait = False  # the memory that it would wait for is held by the one who waits for it
        self._acceptance, self._idle_steps = Acceptance(FIRST_CHANCE), 0
        self._own: dict[SequenceGroup, SequenceGroup] = {}  # by the group that it follows
        self._guesses: dict[SequenceGroup, Guess] = {}

    def chances(self, draft_slots: list[DraftSlot]) -> list[list[float]]:
        for request, chunk, _ in draft_slots:
            if guess := self._guesses.pop(chunk.group, None):
                guess.judge(request.decoder.outputs[chunk.group.rows[0]])
        self._idle_steps += 1
        if not self._idle_steps % IDLE_STEPS:
            self._acceptance.record(1.0)
        return [[self._acceptance.chance] * draft_slot.room for draft_slot in draft_slots]

    def draft(self, draft_slots: list[DraftSlot]) -> list[list[int]]:
        if not draft_slots:
            return []
        decoder = _DraftDecoder(self.engine.edit(lambda: {self._catch_up(each): each for each in draft_slots}))
        handle = self.engine.submit(Request([], decoder, self.batch_key))
        try:
            handle.result()
        except Exception as error:
            logger.warning("hf_paged: going on without the assistant_model, which has failed: %s", error)
            for draft_slot in draft_slots:
                draft_slot.request.drafter = None
            self.keep_only(())
            return [[] for _ in draft_slots]
        self._idle_steps = 0
        for group, (request, chunk, _) in decoder.draft_slots.items():
            start = len(request.decoder.outputs[chunk.group.rows[0]])
            self._guesses[chunk.group] = Guess(start, decoder.drafts[group], repeat(self._acceptance))
        return list(decoder.drafts.values())

    def keep_only(self, groups: Container[SequenceGroup]) -> bool:
        for ended in [group for group in self._own if group not in groups]:
            self.engine.drop_later([self._own.pop(ended)])
            self._guesses.pop(ended, None)
        if not self._own:
            self.engine.trim_if_idle()
        return bool(self._own)

    def _catch_up(self, draft_slot: DraftSlot) -> SequenceGroup:
        """Give a row's own sequence the row's tokens, in place of the drafts that were not accepted."""
        followed, tokens = draft_slot.chunk.group, draft_slot.chunk.sequence.tokens
        if followed not in self._own:
            self._own[followed] = SequenceGroup([Sequence([], self.salt or os.urandom(32), len(tokens))])
        group = self._own[followed]
        (sequence,) = group.sequences
        kept = min(len(sequence.tokens), len(tokens) - 1)
        while sequence.tokens[:kept] != tokens[:kept]:
            kept -= 1
        self.engine.scheduler.truncate(group, kept)
        sequence.tokens += tokens[kept:]
        return group


class _DraftDecoder(Decoder):
    """Chooses as each row's own decoder will: with its processors, its grammar and its very draws."""

    def __init__(self, draft_slots: dict[SequenceGroup, DraftSlot]) -> None:
        super().__init__(0)
        self.draft_slots, self.drafts = draft_slots, {group: list[int]() for group in draft_slots}
        self.unfinished = dict.fromkeys(draft_slots)

    def start(self, request: Request, max_rows: int) -> list[SequenceGroup]:
        for group in self.unfinished:
            group.batch_key, group.owner = request.batch_key, request.owner
        return list(self.unfinished)

    @classmethod
    def decide(cls, items: list[LogitsSlice], logits: Tensor, in_parts: InParts) -> Decision:
        decoder, choices = cast(_DraftDecoder, items[0].request.decoder), []
        for _, (group, *_), logit_rows in items:
            request, chunk, _ = decoder.draft_slots[group]
            served = cast(SampleDecoder, request.decoder)
            choices.append(Choice(served, group, chunk.group.rows[0], logit_rows[0], tuple(decoder.drafts[group])))
        kinds, chosen = choose_tokens(choices, logits, in_parts)

        def finish(tensors: list[Tensor]) -> list[Update]:
            groups = (choice.group for kind in kinds for choice in kind)
            return [decoder._add(group, token) for group, token in zip(groups, tensors[0].tolist(), strict=True)]

        return Decision([chosen], finish)

    def _add(self, group: SequenceGroup, token: int) -> Update:
        if token >= 0:
            self.drafts[group].append(token)
            if len(self.drafts[group]) < self.draft_slots[group].room:
                return Append(group, token)
        del self.unfinished[group]
        return Park(group)
