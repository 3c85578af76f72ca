"""Scores given continuations. Equal contexts are computed once, and then forked."""

import os
from collections import abc, defaultdict
from collections.abc import Hashable
from typing import NamedTuple, cast

from torch import Tensor

from hf_paged.core.types import SequenceGroup
from hf_paged.engine.cuda.transfer import upload
from hf_paged.engine.decoding.logprobs import Logprob, read_logprobs, reduce_logits
from hf_paged.engine.decoding.updates import Branch, Decision, Finish, InParts, Update
from hf_paged.engine.request import Decoder, LogitsSlice, Request


class _Target(NamedTuple):
    decoder: "ScoreDecoder"
    row: int
    place: int  # in its continuation
    logit_row: int


class ScoreDecoder(Decoder):
    """The request's prompts are the contexts. No continuation is empty, and the last token of none is computed."""

    def __init__(self, continuations: list[list[int]], num_best: int = 1) -> None:
        super().__init__(0)
        self.continuations, self.num_best = continuations, num_best
        self.logprobs: list[dict[int, Logprob]] = [{} for _ in continuations]  # a recomputation gives some twice
        self.num_scored = 0  # about

    def start(self, request: Request, max_rows: int) -> list[SequenceGroup]:
        rows_of: dict[Hashable, list[int]] = defaultdict(list)
        for row, continuation in enumerate(self.continuations):
            if len(self.logprobs[row]) < len(continuation):
                rows_of[request.identity(row)].append(row)
        salt = request.salt or os.urandom(32)
        # In this order, contexts with the same start are in the pool together.
        return [
            request.new_group(request.prompts[rows[0]], salt, tuple(rows[start : start + max_rows]), ())
            for rows in sorted(rows_of.values(), key=lambda rows: request.prompts[rows[0]])
            for start in range(0, len(rows), max_rows)
        ]

    @classmethod
    def decide(cls, items: list[LogitsSlice], logits: Tensor, in_parts: InParts) -> Decision:
        targets = [
            _Target(cast(ScoreDecoder, request.decoder), row, position + 1 - sequence.num_prompt_tokens, logit_row)
            for request, (group, sequence, _, end, count), logit_rows in items
            for position, logit_row in enumerate(logit_rows, end - count)
            for row in group.rows
        ]

        def reduce(part: abc.Sequence[_Target]) -> list[Tensor]:
            pairs = [(logit_row, decoder.continuations[row][place]) for decoder, row, place, logit_row in part]
            rows, tokens = upload(pairs, logits.device).T
            return reduce_logits(logits, rows, tokens, max(target.decoder.num_best for target in part))

        def finish(tensors: list[Tensor]) -> list[Update]:
            for (decoder, row, place, _), logprob in zip(targets, read_logprobs(tensors), strict=True):
                decoder.logprobs[row][place] = Logprob(logprob.value, logprob.best[: decoder.num_best])
                decoder.num_scored += place + 1 == len(decoder.continuations[row])
            updates: list[Update] = []
            for request, (group, sequence, _, end, _), _ in items:
                rests = {row: cast(ScoreDecoder, request.decoder).continuations[row][:-1] for row in group.rows}
                if end == sequence.num_prompt_tokens:
                    updates.append(Branch(group, {row: rest for row, rest in rests.items() if rest}))
                elif end == len(sequence.tokens):
                    updates.append(Finish(group, num_generated=0))
            return updates

        return Decision([tensor for part in in_parts(reduce, targets) for tensor in part], finish)
