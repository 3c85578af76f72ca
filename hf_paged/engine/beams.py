"""Beam search for one prompt. Choosing the next beams forks block tables; no KV moves."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from hf_paged.core.types import Chunk, Sequence
from hf_paged.engine.decoding import Rules
from hf_paged.engine.engine import Engine
from hf_paged.engine.jobs import Job
from hf_paged.engine.sampling import invalid_scores, random_bits
from hf_paged.engine.transfer import Download, upload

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


@dataclass(eq=False, kw_only=True)
class BeamJob(Job):
    """`row` is the prompt's first row among the call's `prompts * width`."""

    rules: Rules
    settings: BeamSettings
    beams: list[Hypothesis] = field(init=False)
    best: list[Hypothesis] = field(init=False)
    best_scores: Tensor = field(init=False)

    def __post_init__(self) -> None:
        width = self.settings.width
        self.beams, self.best = [Hypothesis()] * width, [Hypothesis()] * width
        self.best_scores = torch.full((width,), RULED_OUT, dtype=torch.float32, device="cpu")
        self._scores = self.best_scores.clone()
        self._scores[0] = 0.0  # the beams start out equal, so only one of them counts
        self._logits: dict[Sequence, Tensor] = {}
        self._all_ended = False

    def recover(self) -> bool:
        self._logits.clear()
        if not self.beams[0].tokens:
            return False
        first = self.sequences[0]
        prompt = first.tokens[: first.num_prompt_tokens]
        self.sequences = [Sequence([*prompt, *beam.tokens], first.salt, len(prompt)) for beam in self.beams]
        return self._has_ended()

    @classmethod
    def consume(cls, engine: Engine, jobs: list[Self], chunks: list[Chunk], logits: Tensor) -> None:
        for job, chunk, row in zip(jobs, chunks, logits, strict=True):
            job._logits[chunk.sequence] = row
        kinds = defaultdict(list)
        for job in dict.fromkeys(jobs):
            if job.ready:
                kinds[job.rules.kind, job.settings].append(job)
        if not kinds:
            return
        # All prompts' candidates are found on the device, and come back in one transfer. The rest is a few numbers.
        # A CPU takes one prompt at a time, whose scores then stay in its cache.
        groups = [[job] for group in kinds.values() for job in group] if logits.is_cpu else kinds.values()
        parts = [part for group in groups for part in engine.in_parts(_best_candidates, group)]
        found = Download(*(tensor for part in parts for tensor in part)).wait()
        scores, indices = ([row for part in found[first::2] for row in part] for first in (0, 1))
        ready = [job for group in kinds.values() for job in group]
        for job, own_scores, own_indices in zip(ready, scores, indices, strict=True):
            if job.call.error is None:
                with engine.blaming(job.call):
                    job._advance(engine, own_scores, job._candidates(own_indices.tolist(), logits.shape[1]))

    def _advance(self, engine: Engine, scores: Tensor, candidates: list[Hypothesis]) -> None:
        width, length = self.settings.width, len(self.beams[0].tokens) + 1
        self._logits.clear()
        if self.rules.picker.sample and not scores.max().isfinite():
            raise invalid_scores(self.row // width)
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
        self.beams, self._scores, self._all_ended = beams, scores, all_ended
        if self._has_ended():
            engine.count_generated(self.call, width)
            engine.finish(self)
            return
        old, tables = self.sequences, engine.store.tables
        self.sequences = [tables.fork(old[beam.parents[-1] % len(old)]) for beam in self.beams]
        for sequence, beam in zip(self.sequences, self.beams, strict=True):
            sequence.tokens.append(beam.tokens[-1])
        for sequence in old:
            tables.release(sequence)
        engine.count_generated(self.call, width)

    def _candidates(self, indices: list[int], vocab_size: int) -> list[Hypothesis]:
        """From their places among all the tokens of all beams."""
        rules, pairs = self.rules, [divmod(index, vocab_size) for index in indices]
        histories = [[*self.beams[parent].tokens, token] for parent, token in pairs]
        stops = rules.should_stop([rules.row(self.row, tokens) for tokens in histories])
        full = len(histories[0]) >= rules.max_new_tokens
        return [
            Hypothesis(tuple(tokens), (*self.beams[parent].parents, parent), stop or full or token in rules.eos)
            for (parent, token), tokens, stop in zip(pairs, histories, stops, strict=True)
        ]

    def _has_ended(self) -> bool:
        """Whether no running beam is expected to beat the results any more."""
        if self._all_ended:
            return True
        settings, length = self.settings, len(self.beams[0].tokens)
        complete = all(hypothesis.finished for hypothesis in self.best)
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            length = self.rules.max_new_tokens
        reachable = self._scores[0] / length**settings.length_penalty
        worst = self.best_scores.min()
        bar = worst if complete else worst.clamp_max(RULED_OUT)
        return (complete and settings.early_stopping is True) or not reachable > bar


def _best_candidates(jobs: list[BeamJob]) -> tuple[Tensor, Tensor]:
    """The scores and places of each job's candidates. The jobs are of one kind, and stay as they are."""
    rules, settings = jobs[0].rules, jobs[0].settings
    # Before its first token, a job has one sequence for all its beams.
    sequences = [(job, job.sequences[beam % len(job.sequences)]) for job in jobs for beam in range(settings.width)]
    scores = torch.stack([job._logits[sequence] for job, sequence in sequences]).float().log_softmax(-1)
    if rules.processors:
        scores = rules.process([job.rules.row(job.row, beam.tokens) for job in jobs for beam in job.beams], scores)
    so_far = upload(torch.cat([job._scores for job in jobs]), scores.device)
    totals = (scores + so_far[:, None]).view(len(jobs), -1)
    if not rules.picker.sample:
        best = totals.topk(settings.num_candidates)
        return best.values, best.indices
    # Sampling without replacement takes the largest of the probabilities over exponential noise.
    noise = torch.empty_like(totals)
    for job, own in zip(jobs, noise, strict=True):
        generator = torch.Generator(totals.device)
        generator.manual_seed(random_bits(job.rules.seed, job.row, len(job.beams[0].tokens)))
        own.exponential_(generator=generator)
    chosen = (totals.softmax(-1) / noise).topk(settings.num_candidates).indices
    if settings.rank_samples:
        chosen = chosen.gather(1, totals.gather(1, chosen).argsort(descending=True))
    return totals.gather(1, chosen), chosen
