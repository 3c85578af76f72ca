"""What the text API can ask of a call beyond the arguments of `generate`: on the engine, and in Transformers' loop."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from hf_paged.engine.decoding.constraint import Constraint, Matcher
from hf_paged.engine.decoding.logprobs import Logprob, read_logprobs, reduce_logits
from hf_paged.engine.decoding.penalties import CountPenalty, FollowGrammar, History, Row
from hf_paged.engine.decoding.sample import SamplingParams
from hf_paged.patches.model.view import gpus

Processor = Callable[[History, Tensor], Tensor]


@dataclass(frozen=True)
class Extras:
    """For a call with one prompt."""

    seed: int | None = None
    logprobs: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    grammar: Matcher | None = None
    stop: Callable[[History], list[bool]] | None = None
    adapter: str | None = None

    @property
    def processors(self) -> tuple[Processor, ...]:
        penalty = CountPenalty(self.presence_penalty, self.frequency_penalty)
        return (FollowGrammar(),) * (self.grammar is not None) + (penalty,) * bool(
            penalty.presence or penalty.frequency
        )

    def constraint(self, num_sequences: int) -> Constraint | None:
        return None if self.grammar is None else Constraint(self.grammar, num_sequences)

    def applied_to(self, params: SamplingParams) -> SamplingParams:
        return replace(
            params,
            processors=self.processors + params.processors,
            stopping_criteria=params.stopping_criteria + (() if self.stop is None else (self.stop,)),
            constraint=self.constraint(len(params.prompts)),
            logprobs=self.logprobs,
        )


def generate_with(
    extras: Extras, model: Any, generate: Callable[..., Any], **arguments: Any
) -> tuple[Tensor, list[list[Logprob]] | None]:
    """Run a call through Transformers' loop. Return its sequences, and the log-probabilities of each one's steps."""
    start = 1 if model.config.is_encoder_decoder else arguments["input_ids"].shape[1]
    loop = _InLoop(extras, start)
    if extras.processors:
        arguments["logits_processor"] = LogitsProcessorList([loop.process, *(arguments.get("logits_processor") or ())])
    if extras.stop is not None:
        arguments["stopping_criteria"] = StoppingCriteriaList([loop.stop, *(arguments.get("stopping_criteria") or ())])
    if extras.logprobs is not None:
        arguments |= {"return_dict_in_generate": True, "output_logits": True}
    with torch.random.fork_rng(devices=gpus(model), enabled=extras.seed is not None):
        if extras.seed is not None:
            torch.manual_seed(extras.seed)
        output = generate(**arguments)
    if extras.logprobs is None:
        return output, None
    tokens = output.sequences[:, start:]
    own_rows = torch.arange(len(tokens), device=tokens.device)[:, None].expand_as(tokens)
    rows = output.beam_indices.long().clamp_min(0) if "beam_indices" in output else own_rows
    steps = zip(output.logits, rows.T, tokens.clamp_max(output.logits[0].shape[1] - 1).T, strict=False)
    by_step = [read_logprobs(reduce_logits(*step, extras.logprobs)) for step in steps]
    return output.sequences, list(map(list, zip(*by_step, strict=True)))


@dataclass
class _InLoop:
    """Gives the engine's processors and criteria their rows, from the tokens of Transformers' loop."""

    extras: Extras
    start: int

    def __post_init__(self) -> None:
        self._constraint = functools.cache(self.extras.constraint)

    def process(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        history, scores = self._history(input_ids), scores.clone()
        for processor in self.extras.processors:
            scores = processor(history, scores)
        return scores

    def stop(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        assert self.extras.stop is not None
        return torch.tensor(self.extras.stop(self._history(input_ids)), device=input_ids.device)

    def _history(self, input_ids: Tensor) -> History:
        constraint, start = self._constraint(len(input_ids)), self.start
        rows = [Row(row[:start], 0, row[start:].tolist(), constraint) for row in input_ids.cpu().numpy()]
        return History(rows, input_ids.device)
