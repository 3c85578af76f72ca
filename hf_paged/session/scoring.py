"""Scores continuations: on the engine, or else by the model's own forward, one at a time."""

from collections.abc import Generator

import torch
from transformers import PreTrainedModel

from hf_paged.engine.decoding.logprobs import Logprob, read_logprobs, reduce_logits
from hf_paged.engine.decoding.score import ScoreDecoder
from hf_paged.engine.engine import Handle
from hf_paged.engine.request import Request
from hf_paged.errors import BadRowError, Refusal
from hf_paged.patches import compat
from hf_paged.patches.generate.progress import Progress
from hf_paged.patches.generate.submitter import Submitter
from hf_paged.patches.generate.tasks import Result, Task
from hf_paged.patches.model.adapters import with_adapter
from hf_paged.patches.model.tokens import vocabulary_size
from hf_paged.patches.route import Route, announce
from hf_paged.patches.runtime import PreparedModel
from hf_paged.session.fallback import input_device_of
from hf_paged.session.results import Score

Pair = tuple[list[int], list[int]]  # a context, which is not empty, and a continuation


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
    base, found = submitter.runtime.model, []
    model = submitter.model if adapter is None else with_adapter(submitter.model, adapter)
    for pair in pairs:
        found.append(_by_forward(model, base, *pair, num_best))
        progress.update(len(found), lambda: 0)
    return found


@torch.no_grad()
def _by_forward(
    model: PreTrainedModel, base: PreTrainedModel, context: list[int], continuation: list[int], num_best: int
) -> list[Logprob]:
    device, count = input_device_of(base), len(continuation)
    tokens = torch.tensor([continuation], device=device)
    if base.config.is_encoder_decoder:
        inputs = {"input_ids": torch.tensor([context], device=device), "labels": tokens}
    else:
        inputs = {"input_ids": torch.tensor([context + continuation[:-1]], device=device)}
    options = {"logits_to_keep": count} if compat.selects_logits(base) else {}
    mask = torch.ones_like(inputs["input_ids"])
    logits = model(**inputs, **options, attention_mask=mask, use_cache=False).logits[0, -count:]
    rows = torch.arange(count, device=logits.device)
    return list(read_logprobs(reduce_logits(logits, rows, tokens[0].to(logits.device), num_best)))


def _score(logprobs: list[Logprob], tokens: list[int]) -> Score:
    values = [each.value for each in logprobs]
    return Score(sum(values), values, [each.best[0][0] for each in logprobs] == tokens)
