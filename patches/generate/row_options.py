"""What the text API can ask of a call beyond the arguments of `generate`: on the engine, and in Transformers' loop."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from hf_paged.engine.decoding.constraint import Constraint, Matcher
from hf_paged.engine.decoding.logprobs import Logprob, read_logprobs, reduce_logits
from hf_paged.engine.decoding.penalties import CountPenalty, FollowGrammar, History, RowHistory
from hf_paged.engine.decoding.sample import SamplingParams
from hf_paged.engine.ranks import World
from hf_paged.kernels.draws import GeneratorsByRow

Processor = Callable[[History, Tensor], Tensor]


@dataclass(frozen=True)
class RowOptions:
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

    @property
    def batch_kind(self) -> object:
        """Equal for rows that can share a call of Transformers' loop. None for one that cannot."""
        is_own = self.grammar is not None or self.stop is not None or self.adapter is not None
        return None if is_own else replace(self, seed=None if self.seed is None else 0)

    def constraint(self, num_sequences: int) -> Constraint | None:
        return None if self.grammar is None else Constraint(self.grammar, num_sequences)


def seeded(params: SamplingParams, options: RowOptions | None, world: World, **changes: Any) -> SamplingParams:
    """Add a row's options, and its seed. One that it lacks is drawn from torch's generator."""
    seed = options.seed if options else None
    if seed is None:
        seed = world.draw_seed() if params.warpers else 0
    if options is None:
        return replace(params, seed=seed, **changes)
    return replace(
        params,
        seed=seed,
        processors=options.processors + params.processors,
        stopping_criteria=params.stopping_criteria + (() if options.stop is None else (options.stop,)),
        constraint=options.constraint(len(params.prompts)),
        logprobs=options.logprobs,
        **changes,
    )


def generate_with(
    rows: list[RowOptions], model: PreTrainedModel, generate: Callable[..., Any], is_custom: bool, /, **arguments: Any
) -> tuple[Tensor, list[list[Logprob]] | None]:
    """Run prompts of one `batch_kind` through Transformers' loop. Return its sequences, and their log-probabilities."""
    start = 1 if model.config.is_encoder_decoder else arguments["input_ids"].shape[1]
    options = rows[0]
    loop = _InLoop(options, [row.seed for row in rows if row.seed is not None], start)
    if options.processors or options.seed is not None:
        arguments["logits_processor"] = LogitsProcessorList([loop.process, *(arguments.get("logits_processor") or ())])
    if options.stop is not None or options.seed is not None:
        arguments["stopping_criteria"] = StoppingCriteriaList([loop.stop, *(arguments.get("stopping_criteria") or ())])
    if options.logprobs is not None:
        arguments |= {"return_dict_in_generate": True, "output_logits": True}
    # Another `generate` than Transformers' may call no processor.
    with loop.generator if is_custom else nullcontext(), closing(loop):
        output = generate(**arguments)
    if options.logprobs is None:
        return output, None
    tokens = output.sequences[:, start:]
    own_rows = torch.arange(len(tokens), device=tokens.device)[:, None].expand_as(tokens)
    sources = output.beam_indices.long().clamp_min(0) if "beam_indices" in output else own_rows
    steps = zip(output.logits, sources.T, tokens.clamp_max(output.logits[0].shape[1] - 1).T, strict=False)
    by_step = [read_logprobs(reduce_logits(*step, options.logprobs)) for step in steps]
    return output.sequences, list(map(list, zip(*by_step, strict=True)))


@dataclass
class _InLoop:
    """Gives the engine's processors and criteria their rows, from the tokens of Transformers' loop.

    That loop draws between its processors and its criteria. There alone, a seed's own generator stands in for torch's.
    """

    options: RowOptions
    seeds: list[int]
    start: int

    def __post_init__(self) -> None:
        self._constraint = functools.cache(self.options.constraint)
        self.generator = GeneratorsByRow(self.seeds) if self.seeds else nullcontext()
        self._drawing = ExitStack()

    def close(self) -> None:
        self._drawing.close()

    def process(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        history, scores = self._history(input_ids), scores.clone()
        for processor in self.options.processors:
            scores = processor(history, scores)
        self.close()
        self._drawing.enter_context(self.generator)
        return scores

    def stop(self, input_ids: Tensor, scores: object, **_: object) -> Tensor:
        self.close()
        stops = self.options.stop(self._history(input_ids)) if self.options.stop else [False] * len(input_ids)
        return torch.tensor(stops, device=input_ids.device)

    def _history(self, input_ids: Tensor) -> History:
        constraint, start = self._constraint(len(input_ids)), self.start
        rows = [RowHistory(row[:start], 0, row[start:].tolist(), constraint) for row in input_ids.cpu().numpy()]
        return History(rows, input_ids.device)
