"""Scores continuations: on the engine, or else by the model's own forward, in padded batches."""

from collections.abc import Generator

import torch
from transformers import PreTrainedModel

from hf_paged.engine.decoding.logprobs import Logprob, read_logprobs, reduce_logits
from hf_paged.engine.decoding.score import ScoreDecoder
from hf_paged.engine.engine import Handle
from hf_paged.engine.request import Request
from hf_paged.errors import BadRowError, NeedsStockShapes, Refusal
from hf_paged.patches import compat
from hf_paged.patches.generate.progress import Progress
from hf_paged.patches.generate.submitter import Submitter
from hf_paged.patches.generate.tasks import Result, Task
from hf_paged.patches.model.adapters import with_adapter
from hf_paged.patches.model.padding import padded_positions
from hf_paged.patches.model.tokens import vocabulary_size
from hf_paged.patches.probe.batching import Batching
from hf_paged.patches.route import Route, announce
from hf_paged.patches.runtime import PreparedModel
from hf_paged.session.fallback import input_device_of
from hf_paged.session.results import Score

Pair = tuple[list[int], list[int]]  # a context, which is not empty, and a continuation

MAX_TOKENS = 1024  # in a batch of the model's own forward, padding included
MIN_FILL = 0.8  # of its width, by each row


def model_for_scoring(submitter: Submitter, pairs: list[Pair], adapter: str | None = None) -> PreparedModel | Refusal:
    """Return the model on the kernels, if there it gives these pairs the logits of its own forward."""
    if not submitter.reaches_our_generate({}):
        return Refusal("the model is wrapped, as prompt tuning does. LoRA keeps the kernels")
    prepared = submitter.prepared(adapter)
    if isinstance(prepared, Refusal):
        return prepared
    if not prepared.packed.counts_from_zero:
        return Refusal("the model numbers its tokens in a way of its own. No setting changes that")
    longest = max((len(context) + len(continuation) - 1 for context, continuation in pairs), default=0)
    for limit, reason in prepared.packed.limits.items():
        if longest > limit:
            return Refusal(f"a text has over {limit} tokens, where {reason}. Score the shorter ones by themselves")
    return prepared


def score_pairs(submitter: Submitter, pairs: list[Pair], adapter: str | None = None) -> Task[list[Score]]:
    runtime, prepared = submitter.runtime, model_for_scoring(submitter, pairs, adapter)
    size = vocabulary_size(runtime.model)
    for row, (_, tokens) in enumerate(pairs):
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise BadRowError(
                row, f"holds a token id outside the model's 0 to {size - 1}: use the model's own tokenizer"
            )
    wanted = [pair for pair in pairs if pair[1]]
    with Progress(runtime, len(wanted), "continuation") as progress:
        if isinstance(prepared, Refusal):
            announce(runtime, Route("stock", prepared.reason))
            found = score_by_forwards(submitter, wanted, adapter, progress)
        else:
            prepared.engine.check_rows(prepared.packed, [context + tokens[:-1] for context, tokens in pairs])
            announce(runtime, Route("continuous", None, prepared))
            found = yield from score_on_engine(prepared, wanted, adapter, progress)
    scores = iter(map(_score, found, (continuation for _, continuation in wanted)))
    yield Result([next(scores) if continuation else Score(0.0, [], True) for _, continuation in pairs])


def score_on_engine(
    prepared: PreparedModel, pairs: list[Pair], adapter: str | None, progress: Progress, num_best: int = 1
) -> Generator[Handle, None, list[list[Logprob]]]:
    decoder = ScoreDecoder([continuation for _, continuation in pairs], num_best)
    request = Request([context for context, _ in pairs], decoder, prepared.batch_key, prepared.salt)
    if adapter is not None:
        request.adapters = dict.fromkeys(range(len(pairs)), prepared.packed.adapter_choices.index(adapter))
    counters = prepared.engine.scheduler.counters
    handle, before = prepared.engine.submit(request), counters.computed_tokens
    try:
        while not handle.done:
            yield handle
            progress.update(min(decoder.num_scored, len(pairs)), lambda: counters.computed_tokens - before)
    finally:
        handle.abort()
    handle.result()
    return [[own[place] for place in range(len(own))] for own in decoder.logprobs]


def score_by_forwards(
    submitter: Submitter, pairs: list[Pair], adapter: str | None, progress: Progress, num_best: int = 1
) -> list[list[Logprob]]:
    base, found = submitter.runtime.model, dict[int, list[Logprob]]()
    model = submitter.model if adapter is None else with_adapter(submitter.model, adapter)
    for batch in _batches(submitter, pairs, _batching(submitter, pairs)):
        found.update(zip(batch, _by_forward(model, base, [pairs[row] for row in batch], num_best), strict=True))
        progress.update(len(found), lambda: 0)
    return [found[row] for row in range(len(pairs))]


def _batching(submitter: Submitter, pairs: list[Pair]) -> Batching:
    """Find the most that can share a forward with no effect on any row's logits."""
    runtime, base = submitter.runtime, submitter.runtime.model
    if len(pairs) < 2 or base.config.is_encoder_decoder or runtime.check_generate():
        return Batching.ONE_ROW
    # Only a model that has passed the probe is known to number its tokens as `padded_positions` does.
    is_hooked = isinstance(submitter.prepared(), NeedsStockShapes) and submitter.reaches_our_generate({})
    probed = runtime.beneath_hooks() if is_hooked else None
    if probed is None or not (probed.counts_from_zero and probed.takes_positions):
        return min(runtime.batching(), Batching.EQUAL_LENGTHS)
    is_short = all(_length(pair) <= limit for pair in pairs for limit in probed.limits)
    return min(runtime.batching(), Batching.PADDED if is_short else Batching.EQUAL_LENGTHS)


def _length(pair: Pair) -> int:
    return len(pair[0]) + len(pair[1]) - 1


def _batches(submitter: Submitter, pairs: list[Pair], batching: Batching) -> list[list[int]]:
    """The longest come first, so that they set the width."""
    batches: list[list[int]] = []
    limit, width = submitter.runtime.options.max_batch_tokens or MAX_TOKENS, 0
    for row in sorted(range(len(pairs)), key=lambda row: -_length(pairs[row])):
        least = width * MIN_FILL if batching is Batching.PADDED else width
        fits = batches and (len(batches[-1]) + 1) * width <= limit and _length(pairs[row]) >= least
        if batching is Batching.ONE_ROW or not fits:
            batches.append([])
            width = _length(pairs[row])
        batches[-1].append(row)
    return batches


@torch.no_grad()
def _by_forward(model: PreTrainedModel, base: PreTrainedModel, pairs: list[Pair], num_best: int) -> list[list[Logprob]]:
    """Rows are padded on the left, so each ends in the last column, as it does alone."""
    device, is_seq2seq = input_device_of(base), base.config.is_encoder_decoder
    rows = [context if is_seq2seq else context + tokens[:-1] for context, tokens in pairs]
    width, count = max(map(len, rows)), max(len(tokens) for _, tokens in pairs)
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
    inputs = {"input_ids": torch.tensor([row[:1] * (width - len(row)) + row for row in rows], device=device)}
    if is_seq2seq:
        inputs["labels"] = torch.tensor([tokens for _, tokens in pairs], device=device)
    if any(len(row) < width for row in rows):
        inputs["position_ids"] = padded_positions(mask.bool())
    options = {"logits_to_keep": count} if compat.selects_logits(base) else {}
    found = []
    for logits, (_, tokens) in zip(
        model(**inputs, **options, attention_mask=mask, use_cache=False).logits, pairs, strict=True
    ):
        places = torch.arange(len(logits) - len(tokens), len(logits), device=logits.device)
        found.append(list(read_logprobs(reduce_logits(logits, places, places.new_tensor(tokens), num_best))))
    return found


def _score(logprobs: list[Logprob], tokens: list[int]) -> Score:
    values = [each.value for each in logprobs]
    return Score(sum(values), values, [each.best[0][0] for each in logprobs] == tokens)
