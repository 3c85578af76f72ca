"""Greedy decoding and sampling. Identical rows compute their prompt once, and are then forked."""

import functools
import os
from array import array
from collections import abc, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from hf_paged.core.types import Sequence, SequenceGroup
from hf_paged.engine.cuda.transfer import upload
from hf_paged.engine.decoding.constraint import Constraint
from hf_paged.engine.decoding.logprobs import Logprob, read_logprobs, reduce_logits
from hf_paged.engine.decoding.penalties import Ban, History, RowHistory
from hf_paged.engine.decoding.sampler import INVALID, invalid_scores, random_bits, sample
from hf_paged.engine.decoding.updates import Accept, Append, Decision, Fail, Finish, Fork, InParts, Update
from hf_paged.engine.forward_batch import BatchKey
from hf_paged.engine.memory.layer_group import HOST
from hf_paged.engine.request import Decoder, End, FinishReason, LogitsSlice, Request
from hf_paged.kernels.interface import Draws, SamplingKernel, Warpers

SERIAL_COPY = 2**15  # elements that torch copies without its threads
MAX_SERIAL_SCORES = 2**18


@dataclass(frozen=True, eq=False)
class SamplingParams:
    """How one request decodes. Its processors and stopping criteria compare by value."""

    max_new_tokens: int
    prompts: np.ndarray  # [rows, width], padded
    num_unpenalised: list[int]  # for each row
    eos: frozenset[int] = frozenset()
    warpers: Warpers | None = None  # None for greedy decoding
    seed: int = 0
    processors: tuple[Callable[[History, Tensor], Tensor], ...] = ()
    stopping_criteria: tuple[Callable[[History], list[bool]], ...] = ()
    constraint: Constraint | None = None
    logprobs: int | None = None  # if they are wanted: of how many of the best tokens, beside the chosen one
    sampling_kernel: SamplingKernel | None = None

    @functools.cached_property
    def kind(self) -> object:
        """The same object for requests whose rows can be processed together. A pipeline makes one for each prompt."""
        return _interned((self.warpers is None, self.processors, self.stopping_criteria))

    @functools.cached_property
    def banned(self) -> frozenset[int] | None:
        """The tokens that the processors may rule out, if they do nothing else."""
        bans = [processor for processor in self.processors if isinstance(processor, Ban)]
        return frozenset(chain(*(ban.tokens for ban in bans))) if len(bans) == len(self.processors) else None

    def history(self, row: int, generated: abc.Sequence[int], num_drafts: int = 0) -> RowHistory:
        return RowHistory(self.prompts[row], self.num_unpenalised[row], generated, self.constraint, num_drafts)

    def process(self, rows: abc.Sequence[RowHistory], scores: Tensor) -> Tensor:
        if self.processors:
            history, scores = History(rows, scores.device), widened(scores)
            for processor in self.processors:
                scores = processor(history, scores)
        return scores

    def finish_reason(self, tokens: abc.Sequence[int]) -> FinishReason:
        """For a sequence that has ended."""
        return "length" if len(tokens) >= self.max_new_tokens and tokens[-1] not in self.eos else "stop"

    def should_stop(self, rows: abc.Sequence[RowHistory]) -> list[bool]:
        """Apply the stopping criteria. That is done on the host, which needs the tokens anyway, so it costs no sync."""
        if not self.stopping_criteria:
            return [False] * len(rows)
        history = History(rows, HOST)
        return list(map(any, zip(*(rule(history) for rule in self.stopping_criteria), strict=True)))


@functools.lru_cache(16)
def _interned(settings: Hashable) -> object:
    return object()


class SampleDecoder(Decoder):
    """Chooses each row's next token, greedily or by sampling."""

    def __init__(self, params: SamplingParams, repeats: int = 1, may_run_ahead: bool = True) -> None:
        super().__init__(len(params.prompts))
        self.params = params
        self.repeats = repeats
        self.may_run_ahead = may_run_ahead
        self.logprobs: dict[int, list[Logprob]] = defaultdict(list)  # by row; written before their token

    def start(self, request: Request, max_rows: int) -> list[SequenceGroup]:
        rows_of: dict[Hashable, list[int]] = defaultdict(list)
        for index in range(len(request.prompts)):
            rows_of[request.identity(index)] += range(index * self.repeats, (index + 1) * self.repeats)
        groups = []
        each_alone = ([row] for row in range(len(self.outputs)))
        for rows in each_alone if request.batch_key.model.has_dropout else rows_of.values():
            prompt, salt = request.prompts[rows[0] // self.repeats], request.salt or os.urandom(32)
            fresh = [row for row in rows if not self.outputs[row]]
            for start in range(0, len(fresh), max_rows):
                groups.append(request.new_group(prompt, salt, tuple(fresh[start : start + max_rows]), ()))
            for row in rows:
                output, end = self.outputs[row], self.ends.get(row)
                if output and not (end and end.length == len(output)):
                    groups.append(request.new_group(prompt, salt, (row,), output))
        return sorted(groups, key=lambda group: group.rows[0])

    @classmethod
    def decide(cls, items: list[LogitsSlice], logits: Tensor, in_parts: InParts) -> Decision:
        choices = [
            Choice(cast(SampleDecoder, request.decoder), chunk.group, row, index, chunk.sequence.drafts[:place])
            for request, chunk, indices in items
            for row in chunk.group.rows
            for place, index in enumerate(indices)
        ]
        kinds, chosen = choose_tokens(choices, logits, in_parts)
        reported = [pair for pair in enumerate(chain(*kinds)) if pair[1].decoder.params.logprobs is not None]
        reduced = in_parts(functools.partial(_reduce, logits, chosen), reported) if reported else []
        with_drafts = {chunk.group for _, chunk, indices in items if len(indices) > 1}

        def finish(tensors: list[Tensor]) -> list[Update]:
            read = read_logprobs(tensors[1:]) if reported else ()
            logprobs = dict(zip((choice for _, choice in reported), read, strict=True))
            tokens = iter(tensors[0].tolist())
            valid = [_valid(zip(kind, tokens, strict=False)) for kind in kinds]
            return [update for pairs in valid for update in _record(pairs, logprobs, with_drafts)]

        def ahead() -> list[Sequence | None]:
            return [c.group.sequences[0] if _can_run_ahead(c) else None for choices in kinds for c in choices]

        return Decision([chosen, *chain(*reduced)], finish, ahead)


class Choice(NamedTuple):
    """A token to choose, after a row's output and perhaps some drafts."""

    decoder: SampleDecoder
    group: SequenceGroup
    row: int
    logit_row: int
    drafts: tuple[int, ...] = ()

    @property
    def position(self) -> int:
        return len(self.decoder.outputs[self.row]) + len(self.drafts)

    def history(self, *more: int) -> RowHistory:
        output, extra = self.decoder.outputs[self.row], self.drafts + more
        return self.decoder.params.history(self.row, output + array("i", extra) if extra else output, len(self.drafts))


def choose_tokens(choices: list[Choice], logits: Tensor, in_parts: InParts) -> tuple[list[list[Choice]], Tensor]:
    """Return the choices by the kind of their parameters, and their tokens in that order."""
    by_kind: dict[object, list[Choice]] = defaultdict(list)
    for choice in choices:
        by_kind[choice.decoder.params.kind].append(choice)
    parts = [part for kind in by_kind.values() for part in in_parts(functools.partial(_choose, logits), kind)]
    return list(by_kind.values()), parts[0] if len(parts) == 1 else torch.cat(parts)


def _choose(logits: Tensor, choices: abc.Sequence[Choice]) -> Tensor:
    """Choose tokens for rows whose parameters are of one kind."""
    params, scores = choices[0].decoder.params, take_rows(logits, [choice.logit_row for choice in choices])
    if params.warpers is None and params.banned and scores.is_cpu:  # a ban rarely touches the best token
        best = argmax(scores, params.sampling_kernel)
        if params.banned.isdisjoint(best.tolist()):
            return best
    if params.processors:
        scores = params.process([choice.history() for choice in choices], scores)
    if params.warpers is None:
        return argmax(scores, params.sampling_kernel)
    bits = [random_bits(choice.decoder.params.seed, choice.row, choice.position) for choice in choices]
    warpers = [cast(Warpers, choice.decoder.params.warpers) for choice in choices]
    return sample(scores, Draws(bits, warpers), params.sampling_kernel).to(logits.device)


def _reduce(logits: Tensor, chosen: Tensor, reported: abc.Sequence[tuple[int, Choice]]) -> list[Tensor]:
    """Find the log-probabilities of some choices, each given with its place among the chosen tokens."""
    places, rows = upload([(place, choice.logit_row) for place, choice in reported], logits.device).T
    num_best = max(choice.decoder.params.logprobs or 0 for _, choice in reported)
    return reduce_logits(logits, rows, chosen[places], num_best)


def _can_run_ahead(choice: Choice) -> bool:
    """Say whether a row's next step is allowed, in case this token does not end it."""
    decoder, group = choice.decoder, choice.group
    limit = cast(BatchKey, group.batch_key).model.max_positions
    is_last = choice.position + 1 >= decoder.params.max_new_tokens
    has_position = limit is None or len(group.sequences[0].tokens) < limit
    return decoder.may_run_ahead and len(group.rows) == 1 and has_position and not is_last


def _valid(pairs: abc.Iterable[tuple[Choice, int]]) -> list[tuple[Choice, int]]:
    """Drop the tokens that were chosen after a wrong draft."""
    valid: list[tuple[Choice, int]] = []
    for choice, token in pairs:
        if not choice.drafts or choice.drafts == (*valid[-1][0].drafts, valid[-1][1]):
            valid.append((choice, token))
    return valid


def _record(
    pairs: list[tuple[Choice, int]], logprobs: dict[Choice, Logprob], with_drafts: set[SequenceGroup]
) -> list[Update]:
    """Add the tokens of rows of one kind to their outputs, and return what becomes of their groups."""
    stops = [False] * len(pairs)
    if (params := pairs[0][0].decoder.params).stopping_criteria:
        stops = params.should_stop([choice.history(token) for choice, token in pairs])
    accepted: dict[SequenceGroup, Update] = {}
    updates: dict[SequenceGroup, Update] = {}
    for (choice, token), stop in zip(pairs, stops, strict=True):
        decoder, group, row, _, drafts = choice
        if isinstance(last := updates.get(group), Finish | Fail):
            continue
        if token == INVALID:
            updates[group] = Fail(group, invalid_scores(row // decoder.repeats))
            continue
        length = len(decoder.outputs[row]) + 1
        stop = stop or token in decoder.params.eos
        has_ended = stop or length >= decoder.params.max_new_tokens
        if logprobs and (logprob := logprobs.get(choice)):
            decoder.logprobs[row][length - 1 :] = [logprob._replace(best=logprob.best[: decoder.params.logprobs])]
        if has_ended:
            decoder.ends[row] = End(length, "stop" if stop else "length")
        decoder.outputs[row].append(token)
        if group in with_drafts:
            accepted[group] = Accept(group, len(drafts))
        if len(group.rows) == 1:
            updates[group] = Finish(group) if has_ended else Append(group, token)
        else:
            updates[group] = fork = cast(Fork, last or Fork(group, {}))
            fork.tokens.update({} if has_ended else {row: token})
    return [*accepted.values(), *updates.values()]


def take_rows(logits: Tensor, rows: list[int]) -> Tensor:
    first = rows[0]
    if rows == list(range(first, first + len(rows))):
        return logits if len(rows) == logits.shape[0] else logits[first : first + len(rows)]
    return logits.index_select(0, upload(rows, logits.device))


def argmax(scores: Tensor, sampling_kernel: SamplingKernel | None) -> Tensor:
    """As `scores.argmax(-1)`, which on a CPU is a scalar loop. For a lone row, NumPy's costs less than a launch."""
    if sampling_kernel and scores.shape[0] > 1 and (best := sampling_kernel(scores)) is not None:
        return best
    if not scores.is_cpu:
        return scores.argmax(-1)
    if scores.dtype == torch.bfloat16:  # which is the upper half of a float32
        wide = np.left_shift(scores.view(torch.int16).numpy(), 16, dtype=np.int32).view(np.float32)
        return torch.from_numpy(wide.argmax(-1))
    return torch.from_numpy((scores if scores.dtype == torch.float32 else widened(scores)).numpy().argmax(-1))


def widened(scores: Tensor) -> Tensor:
    """Copy to float32. A CPU does few scores on one thread, as torch would wait for another that has lost its core."""
    if not scores.is_cpu or not SERIAL_COPY < scores.numel() <= MAX_SERIAL_SCORES:
        return scores.to(torch.float32, copy=True)
    wide = scores.new_empty(scores.shape, dtype=torch.float32)
    columns = max(1, SERIAL_COPY // len(scores))
    for start in range(0, scores.shape[1], columns):
        wide[:, start : start + columns] = scores[:, start : start + columns]
    return wide
