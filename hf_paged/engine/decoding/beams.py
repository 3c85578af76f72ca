"""Beam search. Choosing the next beams forks block tables; no KV moves."""

import os
from array import array
from collections import abc, defaultdict
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, cast

import torch
from torch import Tensor

from hf_paged.core.types import Sequence, SequenceGroup
from hf_paged.engine.cuda.transfer import upload
from hf_paged.engine.decoding.sample import SamplingParams
from hf_paged.engine.decoding.sampler import invalid_scores, random_bits
from hf_paged.engine.decoding.updates import Decision, Fail, Finish, InParts, Reorder, Update
from hf_paged.engine.request import Decoder, End, LogitsSlice, Request

RULED_OUT = -1e9  # added to a score in float32, as Transformers does, so that rankings and scores are the same


@dataclass(frozen=True)
class BeamSettings:
    width: int
    num_candidates: int  # enough that `width` go on even if every beam's best tokens end it
    length_penalty: float
    early_stopping: bool | str
    rank_samples: bool  # whether sampled candidates are ordered by score rather than as drawn


class Hypothesis(NamedTuple):
    tokens: tuple[int, ...] = ()
    parents: tuple[int, ...] = ()  # the beam that each token extended
    finished: bool = False


class BeamDecoder(Decoder):
    """Its rows are the prompts, and a row's output is its best hypothesis. `params` has `width` rows for each."""

    def __init__(self, params: SamplingParams, settings: BeamSettings) -> None:
        super().__init__(len(params.prompts) // settings.width)
        self.searches = [BeamSearch(params, settings, row * settings.width) for row in range(len(self.outputs))]

    def start(self, request: Request, max_rows: int) -> list[SequenceGroup]:
        groups = []
        for row, (prompt, search) in enumerate(zip(request.prompts, self.searches, strict=True)):
            search.logits.clear()
            beams = [beam.tokens for beam in search.beams] if search.beams[0].tokens else [()]
            if beams[0] and search.has_ended():
                self._end(row)
            else:
                groups.append(request.new_group(prompt, request.salt or os.urandom(32), (row,), *beams))
        return groups

    @classmethod
    def decide(cls, items: list[LogitsSlice], logits: Tensor, in_parts: InParts) -> Decision:
        prompts: dict[SequenceGroup, _Prompt] = {}
        for request, chunk, logit_rows in items:
            decoder = cast(BeamDecoder, request.decoder)
            prompts[chunk.group] = _Prompt(decoder, chunk.group, decoder.searches[chunk.group.rows[0]])
            prompts[chunk.group].search.logits[chunk.sequence] = logits[logit_rows[0]]
        kinds = defaultdict(list)
        for prompt in prompts.values():  # the beams of one prompt may be spread over several steps
            if all(sequence.num_computed == len(sequence.tokens) for sequence in prompt.group.sequences):
                kinds[prompt.search.params.kind, prompt.search.settings].append(prompt)
        ready = [prompt for kind in kinds.values() for prompt in kind]
        # All prompts' candidates are found on the device, and come back in one transfer. The rest is a few numbers.
        # A CPU takes one prompt at a time, whose scores then stay in its cache.
        batches = [[prompt] for prompt in ready] if logits.is_cpu else list(kinds.values())
        parts = [part for batch in batches for part in in_parts(_best_candidates, batch)]
        vocab_size = logits.shape[1]

        def finish(tensors: list[Tensor]) -> list[Update]:
            scores, places = chain.from_iterable(tensors[::2]), chain.from_iterable(tensors[1::2])
            return [
                decoder._advance(group, own_scores, search.candidates(own_places.tolist(), vocab_size))
                for (decoder, group, search), own_scores, own_places in zip(ready, scores, places, strict=True)
            ]

        return Decision([tensor for part in parts for tensor in part], finish)

    def _advance(self, group: SequenceGroup, scores: Tensor, candidates: list[Hypothesis]) -> Update:
        (row,) = group.rows
        search = self.searches[row]
        if search.params.warpers is not None and not scores.max().isfinite():
            return Fail(group, invalid_scores(row))
        search.advance(scores, candidates)
        if search.has_ended():
            self._end(row)
            return Finish(group, len(search.beams))
        parents = [beam.parents[-1] % len(group.sequences) for beam in search.beams]
        return Reorder(group, parents, [beam.tokens[-1] for beam in search.beams])

    def _end(self, row: int) -> None:
        params, tokens = self.searches[row].params, self.searches[row].best[0].tokens
        self.ends[row] = End(len(tokens), params.finish_reason(tokens))
        self.outputs[row] = array("i", tokens)


class BeamSearch:
    """The running beams and the best finished hypotheses of one prompt, whose first row in `params` is `row`."""

    def __init__(self, params: SamplingParams, settings: BeamSettings, row: int) -> None:
        self.params, self.settings, self.row = params, settings, row
        self.beams, self.best = [Hypothesis()] * settings.width, [Hypothesis()] * settings.width
        self.best_scores = torch.full((settings.width,), RULED_OUT, dtype=torch.float32, device="cpu")
        self.scores = self.best_scores.clone()
        self.scores[0] = 0.0  # the beams start out equal, so only one of them counts
        self.logits: dict[Sequence, Tensor] = {}  # of the beams that have been computed so far
        self._all_ended = False

    def advance(self, scores: Tensor, candidates: list[Hypothesis]) -> None:
        width, length = self.settings.width, len(self.beams[0].tokens) + 1
        self.logits.clear()
        ended = torch.tensor([candidate.finished for candidate in candidates], device="cpu")

        # Only an ending that would have been one of the beams may join the results.
        eligible = ended & (torch.arange(len(candidates), device="cpu") < width)
        final = scores / length**self.settings.length_penalty + ~eligible * RULED_OUT
        best_scores, order = torch.cat([self.best_scores, final]).topk(width)
        pool = self.best + [c._replace(finished=flag) for c, flag in zip(candidates, eligible.tolist(), strict=True)]
        best = [pool[index] for index in order.tolist()]
        scores, order = (scores + ended * RULED_OUT).topk(width)
        beams, all_ended = [candidates[index] for index in order.tolist()], bool(ended.all())

        # With no call in between, so that an interrupt leaves the whole of one state or of the other.
        self.best, self.best_scores = best, best_scores
        self.beams, self.scores, self._all_ended = beams, scores, all_ended

    def candidates(self, indices: list[int], vocab_size: int) -> list[Hypothesis]:
        """Build hypotheses from their places among all the tokens of all beams."""
        params, pairs = self.params, [divmod(index, vocab_size) for index in indices]
        histories = [[*self.beams[parent].tokens, token] for parent, token in pairs]
        stops = params.should_stop([params.history(self.row, tokens) for tokens in histories])
        full = len(histories[0]) >= params.max_new_tokens
        return [
            Hypothesis(tuple(tokens), (*self.beams[parent].parents, parent), stop or full or token in params.eos)
            for (parent, token), tokens, stop in zip(pairs, histories, stops, strict=True)
        ]

    def has_ended(self) -> bool:
        """Say whether no running beam is expected to beat the results any more."""
        if self._all_ended:
            return True
        settings, length = self.settings, len(self.beams[0].tokens)
        complete = all(hypothesis.finished for hypothesis in self.best)
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            length = self.params.max_new_tokens
        reachable = self.scores[0] / length**settings.length_penalty
        worst = self.best_scores.min()
        bar = worst if complete else worst.clamp_max(RULED_OUT)
        return (complete and settings.early_stopping is True) or not reachable > bar


class _Prompt(NamedTuple):
    decoder: BeamDecoder
    group: SequenceGroup
    search: BeamSearch


def _best_candidates(prompts: abc.Sequence[_Prompt]) -> tuple[Tensor, Tensor]:
    """Return the scores and places of each prompt's candidates. The prompts are of one kind."""
    searches = [prompt.search for prompt in prompts]
    params, settings = searches[0].params, searches[0].settings
    # Before its first token, a prompt has one sequence for all its beams.
    logits = [
        search.logits[group.sequences[beam % len(group.sequences)]]
        for _, group, search in prompts
        for beam in range(settings.width)
    ]
    scores = torch.stack(logits).float().log_softmax(-1)
    if params.processors:
        scores = params.process(
            [search.params.history(search.row, beam.tokens) for search in searches for beam in search.beams], scores
        )
    so_far = upload(torch.cat([search.scores for search in searches]), scores.device)
    totals = (scores + so_far[:, None]).view(len(searches), -1)
    if params.warpers is None:
        best = totals.topk(settings.num_candidates)
        return best.values, best.indices
    # Sampling without replacement takes the largest of the probabilities over exponential noise.
    noise = torch.empty_like(totals)
    for search, own in zip(searches, noise, strict=True):
        generator = torch.Generator(totals.device)
        generator.manual_seed(random_bits(search.params.seed, search.row, len(search.beams[0].tokens)))
        own.exponential_(generator=generator)
    chosen = (totals.softmax(-1) / noise).topk(settings.num_candidates).indices
    if settings.rank_samples:
        chosen = chosen.gather(1, totals.gather(1, chosen).argsort(descending=True))
    return totals.gather(1, chosen), chosen
