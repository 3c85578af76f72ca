"""Turns Transformers' built-in logits processors and stopping criteria into sampling parameters, which batch any rows.

Those that read a row's history become the engine's own penalties, each compared once with its original. The others
do the work themselves.
"""

import copy
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers import generation as hf

from hf_paged.engine.decoding.penalties import (
    ABSENT,
    Ban,
    Force,
    History,
    LengthPenalty,
    NoRepeatNGram,
    RepetitionPenalty,
    SequenceBias,
)
from hf_paged.engine.decoding.sample import SamplingParams
from hf_paged.kernels.interface import SamplingKernel, Warpers
from hf_paged.patches import compat
from hf_paged.patches.model.foreign import foreign_method, is_foreign, is_foreign_class, name_of

# Classes go by name, as a release of Transformers may remove one. A subclass is the user's own.
# Each function takes the processor and the padded width of the prompts. Its results count generated tokens.
PENALTIES: dict[str, Callable[[Any, int], Any]] = {
    "RepetitionPenaltyLogitsProcessor": lambda p, _: RepetitionPenalty(p.penalty),
    "EncoderRepetitionPenaltyLogitsProcessor": lambda p, _: RepetitionPenalty(p.penalty, of_prompt=True),
    "NoRepeatNGramLogitsProcessor": lambda p, _: NoRepeatNGram(p.ngram_size),
    "EncoderNoRepeatNGramLogitsProcessor": lambda p, _: NoRepeatNGram(p.ngram_size, of_prompt=True),
    "SequenceBiasLogitsProcessor": lambda p, _: _bias(p),
    "NoBadWordsLogitsProcessor": lambda p, _: _bias(p),
    "SuppressTokensLogitsProcessor": lambda p, _: Ban(_ids(p.suppress_tokens)),
    "SuppressTokensAtBeginLogitsProcessor": lambda p, width: Ban(
        _ids(p.begin_suppress_tokens), p.begin_index - width, p.begin_index - width + 1
    ),
    "MinLengthLogitsProcessor": lambda p, width: Ban(_ids(p.eos_token_id), end=max(0, p.min_length - width)),
    "MinNewTokensLengthLogitsProcessor": lambda p, width: Ban(
        _ids(p.eos_token_id), end=p.prompt_length_to_skip + p.min_new_tokens - width
    ),
    "ForcedBOSTokenLogitsProcessor": lambda p, width: Force(_ids(p.bos_token_id), max(-1, 1 - width)),
    "ForcedEOSTokenLogitsProcessor": lambda p, width: Force(_ids(p.eos_token_id), p.max_length - 1 - width),
    "ExponentialDecayLengthPenalty": lambda p, width: LengthPenalty(
        _ids(p.eos_token_id), p.regulation_start - width, p.regulation_factor
    ),
}
# The warpers that the engine's sampler does itself when they end the list, in this order.
SAMPLER_SETTINGS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}
WARPERS = {
    *SAMPLER_SETTINGS,
    "TopHLogitsWarper",
    "TypicalLogitsWarper",
    "EpsilonLogitsWarper",
    "EtaLogitsWarper",
    "InfNanRemoveLogitsProcessor",
    "LogitNormalization",
}
CRITERIA = {"MaxLengthCriteria", "EosTokenCriteria", "StopStringCriteria"}
FIELDS = {  # what we read from them, beyond what the comparison with the original covers
    "RepetitionPenaltyLogitsProcessor": ("prompt_ignore_length",),
    "EncoderRepetitionPenaltyLogitsProcessor": ("encoder_input_ids",),
    "EncoderNoRepeatNGramLogitsProcessor": ("batch_size", "generated_ngrams"),
    "MaxLengthCriteria": ("max_length",),
    "EosTokenCriteria": ("eos_token_id",),
    "StopStringCriteria": ("stop_strings", "embedding_vec", "maximum_token_len"),
} | {name: (setting,) for name, setting in SAMPLER_SETTINGS.items()}
FOR_ANY_PROMPT = WARPERS | {
    "RepetitionPenaltyLogitsProcessor",
    "NoRepeatNGramLogitsProcessor",
    "SequenceBiasLogitsProcessor",
    "NoBadWordsLogitsProcessor",
    "SuppressTokensLogitsProcessor",
    "MinNewTokensLengthLogitsProcessor",
    "ExponentialDecayLengthPenalty",
}
USE_BUILT_IN = "Where an argument of generate does the same, that keeps continuous batching"

# For each penalty, arguments with which it acts on the rows below at some of their lengths.
EXAMPLE_WIDTH = 3
EXAMPLE_ROWS = [[1, 2, 3, 1, 2, 4, 4, 1], [0, 5, 5, 5, 2, 5, 0, 5]]
EXAMPLES: dict[str, Callable[[Tensor], tuple[Any, ...]]] = {
    "RepetitionPenaltyLogitsProcessor": lambda _: (1.5,),
    "EncoderRepetitionPenaltyLogitsProcessor": lambda prompts: (1.5, prompts),
    "NoRepeatNGramLogitsProcessor": lambda _: (2,),
    "EncoderNoRepeatNGramLogitsProcessor": lambda prompts: (2, prompts),
    "SequenceBiasLogitsProcessor": lambda _: ({(3,): 0.5, (1, 2): -1.0, (1, 2, 3, 4): 2.0},),
    "NoBadWordsLogitsProcessor": lambda _: ([[3], [5, 2]],),
    "SuppressTokensLogitsProcessor": lambda _: ([1, 4],),
    "SuppressTokensAtBeginLogitsProcessor": lambda _: ([1, 4], 4),
    "MinLengthLogitsProcessor": lambda _: (5, [1, 4]),
    "MinNewTokensLengthLogitsProcessor": lambda _: (3, 2, [1, 4]),
    "ForcedBOSTokenLogitsProcessor": lambda _: (2,),
    "ForcedEOSTokenLogitsProcessor": lambda _: (6, [1, 4]),
    "ExponentialDecayLengthPenalty": lambda _: ((1, 1.5), [1, 4], 3),
}


@dataclass(frozen=True)
class Warper:
    """A built-in processor that reads no history."""

    settings: Hashable
    processor: hf.LogitsProcessor = field(compare=False)

    def __call__(self, history: History, scores: Tensor) -> Tensor:
        return self.processor(scores.new_empty(len(scores), 0, dtype=torch.long), scores)


@dataclass(frozen=True)
class StopStrings:
    settings: Hashable
    criterion: hf.StopStringCriteria = field(compare=False)

    def __call__(self, history: History) -> list[bool]:
        tokens = torch.from_numpy(history.last(self.criterion.maximum_token_len)).long()
        # To the criterion, a token past the vocabulary matches nothing.
        return self.criterion(tokens.masked_fill_(tokens == ABSENT, 2**31), None).tolist()


def built_in_name(callback: Any) -> str | None:
    """The name of its class, if that is Transformers' own and is not patched."""
    kind = type(callback)
    is_own = getattr(hf, kind.__name__, None) is kind and not is_foreign_class(kind) and not foreign_method(kind)
    return kind.__name__ if is_own else None


def why_not_row_by_row(
    processors: list[hf.LogitsProcessor],
    criteria: list[hf.StoppingCriteria],
    config: GenerationConfig,
    input_ids: Tensor,
) -> str | None:
    """Return why these processors or criteria need the whole batch, or None. `input_ids` is on the host."""
    names = list(map(built_in_name, processors))
    for kind in (type(processors), type(criteria)):
        if method := foreign_method(kind):
            return f"{method} is not Transformers' own. Remove it for continuous batching"
    if config.do_sample and is_foreign(torch.multinomial):
        return "torch.multinomial has been patched. Undo that for continuous batching"
    for processor, name in zip(processors, names, strict=True):
        if name not in WARPERS and not (name in PENALTIES and _is_reproduced(name, type(processor).__call__)):
            return f"the logits processor {name_of(processor)} sees the whole batch. {USE_BUILT_IN}"
    for criterion in criteria:
        if built_in_name(criterion) not in CRITERIA:
            return f"the stopping criterion {name_of(criterion)} sees the whole batch. {USE_BUILT_IN}"
    for callback in (*processors, *criteria):
        fields = FIELDS.get(type(callback).__name__, ())
        if missing := next((field for field in fields if not hasattr(callback, field)), None):
            return f"this Transformers' {name_of(callback)} lacks {missing}. Upgrade hf-paged"
        if reason := _why_not_for_these_rows(callback, input_ids):
            return reason
    if names.count("RepetitionPenaltyLogitsProcessor") > 1:
        return "there are several repetition penalties. Keep one"
    kinds, is_batch = set(map(built_in_name, criteria)), len(input_ids) > 1 and config.num_beams == 1
    if "MaxLengthCriteria" not in kinds:
        return "there is no maximum length. Set max_new_tokens"
    if "EosTokenCriteria" in kinds and compat.pad_token(config) is None:
        return "there is no token to pad finished rows with. Set pad_token_id"
    if "StopStringCriteria" in kinds and "EosTokenCriteria" not in kinds and is_batch:
        return "with no EOS token, rows run on after their stop string. Set eos_token_id"
    return None


def warn_as_stock(criteria: list[hf.StoppingCriteria], length: int) -> None:
    """Stock's length criterion warns once a row that goes on has passed the model's positions, as `length` may have."""
    for criterion in criteria:
        limit = getattr(criterion, "max_position_embeddings", None)
        if type(criterion).__name__ == "MaxLengthCriteria" and limit is not None and length >= limit:
            type(criterion)(length + 1, limit)(torch.empty(0, length, device="cpu"), None)


def serves_any_prompt(processors: list[hf.LogitsProcessor], config: GenerationConfig) -> bool:
    """Whether processors that Transformers has built from a config alone give the same parameters for any prompt."""
    allowed = FOR_ANY_PROMPT | ({"MinLengthLogitsProcessor"} if config.min_new_tokens is not None else set())
    return config.max_new_tokens is not None and allowed.issuperset(map(built_in_name, processors))


def sampling_params(
    input_ids: Tensor,
    processors: list[hf.LogitsProcessor],
    criteria: list[hf.StoppingCriteria],
    config: GenerationConfig,
    sampling_kernel: SamplingKernel | None = None,
) -> SamplingParams:
    processors, settings, (count, width) = list(processors), {}, input_ids.shape
    if config.do_sample and config.num_beams == 1:
        for name, setting in reversed(SAMPLER_SETTINGS.items()):
            if processors and built_in_name(processors[-1]) == name and _is_plain(processors[-1]):
                settings[setting] = getattr(processors.pop(), setting)

    def of_kind(callbacks: list[Any], name: str) -> list[Any]:
        return [callback for callback in callbacks if type(callback).__name__ == name]

    unpenalised = torch.zeros(count, dtype=torch.long, device="cpu")
    for penalty in of_kind(processors, "RepetitionPenaltyLogitsProcessor"):
        if penalty.prompt_ignore_length is not None:
            unpenalised += torch.as_tensor(penalty.prompt_ignore_length, device="cpu")
    max_length = min(criterion.max_length for criterion in of_kind(criteria, "MaxLengthCriteria"))
    return SamplingParams(
        max_new_tokens=max(1, max_length - width),
        prompts=input_ids.numpy().astype(np.int32),
        num_unpenalised=unpenalised.tolist(),
        eos=frozenset(token for each in of_kind(criteria, "EosTokenCriteria") for token in _ids(each.eos_token_id)),
        warpers=Warpers(**settings) if config.do_sample else None,
        sampling_kernel=sampling_kernel,
        processors=tuple(PENALTIES.get(type(each).__name__, _warper)(each, width) for each in processors),
        # Transformers keeps one table for each tokenizer and set of strings.
        stopping_criteria=tuple(
            StopStrings((each.stop_strings, id(each.embedding_vec)), copy.copy(each))
            for each in of_kind(criteria, "StopStringCriteria")
        ),
    )


def _why_not_for_these_rows(processor: hf.LogitsProcessor, input_ids: Tensor) -> str | None:
    """Three processors hold something for each row. A user may have built one for other rows."""
    name, count = type(processor).__name__, len(input_ids)
    if name == "RepetitionPenaltyLogitsProcessor" and isinstance(processor.prompt_ignore_length, Tensor):
        fits = len(processor.prompt_ignore_length) == count
    elif name == "StopStringCriteria" and not all(processor.stop_strings):
        return "stop_strings holds an empty string. Leave that out"
    elif name == "EncoderRepetitionPenaltyLogitsProcessor":
        own = processor.encoder_input_ids.cpu()
        if len(own) != count and not compat.penalises_every_sample():
            return "this Transformers applies encoder_repetition_penalty to some samples or beams only. Upgrade it"
        fits = torch.equal(own.repeat_interleave(count // len(own), dim=0), input_ids)
    elif name == "EncoderNoRepeatNGramLogitsProcessor":
        repeats = max(1, count // processor.batch_size)
        prompts = input_ids[::repeats]
        fits = torch.equal(prompts.repeat_interleave(repeats, dim=0), input_ids)
        fits &= type(processor)(processor.ngram_size, prompts).generated_ngrams == processor.generated_ngrams
    else:
        fits = True
    return None if fits else f"the logits processor {name} was made for other rows than this call's. {USE_BUILT_IN}"


@functools.cache
def _is_reproduced(name: str, method: Any) -> bool:
    """Whether our penalty does what the installed Transformers' processor of this name does, with this `method`."""
    with torch.device("cpu"):
        rows, scores = torch.tensor(EXAMPLE_ROWS), torch.linspace(-2, 3, 12).view(2, 6)
        prompts = rows[:, :EXAMPLE_WIDTH]
        try:
            processor = getattr(hf, name)(*EXAMPLES[name](prompts))
            params = SamplingParams(1, prompts.numpy(), [0, 0], processors=(PENALTIES[name](processor, EXAMPLE_WIDTH),))
            for end in range(EXAMPLE_WIDTH, rows.shape[1]):
                histories = [params.history(row, tokens[EXAMPLE_WIDTH:end]) for row, tokens in enumerate(EXAMPLE_ROWS)]
                if not torch.allclose(params.process(histories, scores), processor(rows[:, :end], scores.clone())):
                    return False
        except (AttributeError, TypeError):
            return False
    return True


def _warper(processor: hf.LogitsProcessor, width: int) -> Warper:
    """Its few tensors go to the host: as scalars, they serve scores on any device."""
    own = copy.copy(processor)
    vars(own).update({name: value.cpu() for name, value in vars(own).items() if isinstance(value, Tensor)})
    settings = {name: value.tolist() if isinstance(value, Tensor) else value for name, value in vars(own).items()}
    return Warper(f"{type(own).__name__} {settings}", own)


def _bias(processor: hf.LogitsProcessor) -> SequenceBias:
    return SequenceBias(tuple(processor.sequence_bias.items()), compat.bias_matches_whole_row())


def _ids(tokens: Any) -> tuple[int, ...]:
    return tuple(torch.as_tensor(tokens, device="cpu").flatten().long().tolist())


def _is_plain(warper: hf.LogitsProcessor) -> bool:
    return getattr(warper, "filter_value", -torch.inf) == -torch.inf and getattr(warper, "min_tokens_to_keep", 1) == 1
