"""`PagedLM`: a model for lm-eval that computes each shared context once, and generates in one continuous batch."""

from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm.auto import tqdm

from hf_paged.session import Row, RowBatch, RowInput, Score, Session, StopTexts, TokenIds
from hf_paged.session.scoring import Pair

__all__ = ["PagedLM"]

TOKENS_AT_ONCE, PAIRS_AT_ONCE = 8192, 256  # that are scored before their results go to lm-eval's cache


@register_model("hf-paged")
class PagedLM(HFLM):
    """Takes the arguments of `HFLM`, and gives its results. `batch_size` counts only off the kernels.

    Args:
        paged_options: For `hf_paged.enable`, unless the model is enabled already.
    """

    def __init__(self, *args: Any, paged_options: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._session = Session(self.model, self.tokenizer, paged_options={"progress": False} | (paged_options or {}))
        self._session.load()

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        batch, results = self._session.batch({}), {}
        pairs = [(context[len(tokens) - self.max_length - 1 :], tokens) for _, context, tokens in requests]
        with self._autocast():
            if not batch.can_score(pairs) or any(len(t) > self.max_length for _, t in pairs):
                return list(super()._loglikelihood_tokens(requests, disable_tqdm, override_bs))
            order = sorted(range(len(pairs)), key=lambda index: pairs[index][0])
            groups = [[pairs[index] for index in own] for _, own in groupby(order, lambda index: pairs[index][0])]
            scores = (score for own in _score(batch, groups) for score in own)
            for index, score in zip(self._counted(order, "loglikelihood", disable_tqdm), scores, strict=True):
                results[index] = score.logprob, score.is_greedy
                if (key := requests[index][0]) is not None:
                    self.cache_hook.add_partial("loglikelihood", key, results[index])
        return [results[index] for index in range(len(pairs))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        batch, totals = self._session.batch({}), []
        windows = [self._windows(*request.args) for request in requests]
        with self._autocast():
            if not batch.can_score([pair for own in windows for pair in own]):
                return list(super().loglikelihood_rolling(requests, disable_tqdm))
            counted = self._counted(requests, "loglikelihood_rolling", disable_tqdm)
            for request, scores in zip(counted, _score(batch, windows), strict=True):
                totals.append(sum(score.logprob for score in scores))
                self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        batch, texts = self._session.batch({"pad_token_id": self.tokenizer.pad_token_id, "use_cache": True}), []
        with self._autocast():
            if not batch.is_on_kernels:
                return list(super().generate_until(requests, disable_tqdm))
            rows = [batch.make(self._input(number, *request.args)) for number, request in enumerate(requests)]
            for _, row in zip(
                self._counted(rows, "generate_until", disable_tqdm), batch.map(rows, len(rows)), strict=True
            ):
                texts.append(self._text(row))
                self.cache_hook.add_partial("generate_until", requests[row.number].args, texts[-1])
        return texts

    def _counted(self, items: Sequence[Any], kind: str, is_hidden: bool) -> Any:
        return tqdm(items, f"Running {kind} requests", disable=is_hidden or self.rank != 0)

    def _windows(self, text: str) -> list[Pair]:
        windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
        return list(map(make_disjoint_window, windows))

    def _autocast(self) -> torch.autocast:
        dtype = self.mixed_precision_dtype
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def _input(self, number: int, context: str, given: dict[str, Any]) -> RowInput:
        arguments = dict(normalize_gen_kwargs(given, self.max_gen_toks))
        eos, limit = self.tok_decode(self.eot_token_id, skip_special_tokens=False), arguments.pop("max_gen_toks")
        if limit >= self.max_length:
            raise ValueError(f"max_gen_toks is {limit}, but must be below the model's max_length of {self.max_length}")
        stop = StopTexts(tuple(handle_stop_sequences(arguments.pop("until", None), eos=eos)), self.tokenizer)
        tokens, _ = self.tok_batch_encode(
            [context], left_truncate_len=self.max_length - limit, truncation=self.truncation
        )
        arguments |= {"max_new_tokens": arguments.pop("max_length", tokens.shape[1] + limit) - tokens.shape[1]}
        if not arguments.get("temperature") and not arguments.get("do_sample"):
            arguments |= {"temperature": None, "do_sample": False}
        return RowInput(number, TokenIds(tokens[0].tolist()), arguments, stop=stop)

    def _text(self, row: Row) -> str:
        """As `HFLM` makes it."""
        assert row.samples and row.stop
        tokens, end = row.samples[0].tokens, self.think_end_token
        if isinstance(end, int):
            start = max((place + 1 for place, token in enumerate(tokens) if token == end), default=0)
            text, end = self.tok_decode(tokens[start:]).lstrip(), None
        else:
            text = self.tok_decode(tokens)
        return str(postprocess_generated_text(text, list(row.stop.texts), end))


def _score(batch: RowBatch, groups: list[list[Pair]]) -> Iterator[list[Score]]:
    """Yield the scores of each group. Several groups run together, and a group's pairs always do."""
    waiting: list[list[Pair]] = []
    num_tokens = num_pairs = 0
    for number, group in enumerate(groups, 1):
        waiting.append(group)
        num_pairs += len(group)
        num_tokens += sum(len(context) for context, _ in group[:1]) + sum(len(tokens) for _, tokens in group)
        if num_tokens >= TOKENS_AT_ONCE or num_pairs >= PAIRS_AT_ONCE or number == len(groups):
            scores = iter(batch.score([pair for own in waiting for pair in own]))
            yield from (list(islice(scores, len(own))) for own in waiting)
            waiting, num_tokens, num_pairs = [], 0, 0
