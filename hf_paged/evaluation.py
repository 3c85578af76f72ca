"""`PagedLM`: a model for lm-eval that computes each shared context once, and generates in one continuous batch."""

from typing import Any

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text

from hf_paged.api import enable
from hf_paged.engine.engine import Handle
from hf_paged.errors import Refusal
from hf_paged.patches.generate.batching import Client
from hf_paged.patches.generate.extras import Extras
from hf_paged.patches.runtime import installed, unwrap
from hf_paged.text import tasks
from hf_paged.text.completion import complete_rows
from hf_paged.text.prompts import StopTexts
from hf_paged.text.rows import Row
from hf_paged.text.scoring import model_for_scoring, score_pairs

__all__ = ["PagedLM"]


@register_model("hf-paged")
class PagedLM(HFLM):
    """Takes the arguments of `HFLM`, and gives its results. `batch_size` counts only off the kernels.

    Args:
        paged_options: For `hf_paged.enable`, unless the model is enabled already.
    """

    def __init__(self, *args: Any, paged_options: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if installed(unwrap(self.model)) is None:
            enable(self.model, **paged_options or {})

    def _loglikelihood_tokens(self, requests: list[Any], *args: Any, **kwargs: Any) -> list[tuple[float, bool]]:
        client = Client(self.model)
        pairs = [(context[len(tokens) - self.max_length - 1 :], tokens) for _, context, tokens in requests]
        with self._autocast():
            if isinstance(model_for_scoring(client, pairs), Refusal) or any(len(t) > self.max_length for _, t in pairs):
                return list(super()._loglikelihood_tokens(requests, *args, **kwargs))
            results = [(score.logprob, score.is_greedy) for score in tasks.result_of(score_pairs(client, pairs))]
        for (key, *_), result in zip(requests, results, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        client, texts = Client(self.model), []
        with self._autocast():
            if isinstance(client.prepared(), Refusal):
                return list(super().generate_until(requests, disable_tqdm))
            rows = [self._row(number, *request.args) for number, request in enumerate(requests)]
            for item in complete_rows(client, rows, len(rows)):
                if isinstance(item, Handle):
                    item.step()
                elif isinstance(item, Row):
                    texts.append(self._text(item))
                    self.cache_hook.add_partial("generate_until", requests[item.number].args, texts[-1])
        return texts

    def _autocast(self) -> torch.autocast:
        dtype = self.mixed_precision_dtype
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def _row(self, number: int, context: str, given: dict[str, Any]) -> Row:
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
            arguments = {name: value for name, value in arguments.items() if name != "temperature"} | {
                "do_sample": False
            }
        arguments |= {"pad_token_id": self.tokenizer.pad_token_id, "tokenizer": self.tokenizer, "use_cache": True}
        return Row(tokens[0].tolist(), arguments, Extras(stop=stop), number=number)

    def _text(self, row: Row) -> str:
        assert row.samples and row.extras and isinstance(row.extras.stop, StopTexts)
        tokens, end = row.samples[0].tokens, self.think_end_token
        if isinstance(end, int):
            start = max((place + 1 for place, token in enumerate(tokens) if token == end), default=0)
            text, end = self.tok_decode(tokens[start:]).lstrip(), None
        else:
            text = self.tok_decode(tokens)
        return str(postprocess_generated_text(text, list(row.extras.stop.texts), end))
