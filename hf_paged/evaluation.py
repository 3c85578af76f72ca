"""`PagedLM`: a model for lm-eval that computes each shared context once, and generates in one continuous batch."""

from typing import Any

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text

from hf_paged.session import Row, RowInput, Session, StopTexts, TokenIds

__all__ = ["PagedLM"]


@register_model("hf-paged")
class PagedLM(HFLM):
    """Takes the arguments of `HFLM`, and gives its results. `batch_size` counts only off the kernels.

    Args:
        paged_options: For `hf_paged.enable`, unless the model is enabled already.
    """

    def __init__(self, *args: Any, paged_options: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._session = Session(self.model, self.tokenizer, paged_options=paged_options)
        self._session.load()

    def _loglikelihood_tokens(self, requests: list[Any], *args: Any, **kwargs: Any) -> list[tuple[float, bool]]:
        batch = self._session.batch({})
        pairs = [(context[len(tokens) - self.max_length - 1 :], tokens) for _, context, tokens in requests]
        with self._autocast():
            if not batch.can_score(pairs) or any(len(t) > self.max_length for _, t in pairs):
                return list(super()._loglikelihood_tokens(requests, *args, **kwargs))
            results = [(score.logprob, score.is_greedy) for score in batch.score(pairs)]
        for (key, *_), result in zip(requests, results, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        batch, texts = self._session.batch({"pad_token_id": self.tokenizer.pad_token_id, "use_cache": True}), []
        with self._autocast():
            if not batch.is_on_kernels:
                return list(super().generate_until(requests, disable_tqdm))
            rows = [batch.make(self._input(number, *request.args)) for number, request in enumerate(requests)]
            for row in batch.map(rows, len(rows)):
                texts.append(self._text(row))
                self.cache_hook.add_partial("generate_until", requests[row.number].args, texts[-1])
        return texts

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
