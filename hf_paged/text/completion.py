"""Completes rows of tokens: in the continuous batch, or else in padded batches through `model.generate`."""

import functools
import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from hf_paged.engine.engine import Handle
from hf_paged.engine.model_runner import halves
from hf_paged.errors import CapacityError, RowError, is_out_of_memory
from hf_paged.patches.compat import CACHE_NAMES
from hf_paged.patches.generate.batching import Client, in_order
from hf_paged.patches.generate.progress import Progress
from hf_paged.patches.generate.stock_loop import generation_setting
from hf_paged.patches.model.limits import rope_limits
from hf_paged.patches.model.probe import ignores_padding
from hf_paged.patches.route import prepare_model
from hf_paged.patches.runtime import PreparedModel
from hf_paged.text.tasks import Signal

CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
ONE_ROW_ONLY = (
    *("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "speculation_type"),
    *("streamer", "custom_generate", "token_healing", "guidance_scale", "adapter_names", *CACHE_NAMES),
)
COUNTS_PADDING = (
    *("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "forced_bos_token_id"),
    *("bad_words_ids", "sequence_bias", "watermarking_config"),
)


def complete_rows(
    client: Client, rows: list[list[int]], settings: dict[str, Any]
) -> Generator[Handle | Signal, None, list[list[list[int]]]]:
    """Generate for each row, as part of a task. Return the generated tokens of each row's samples."""
    runtime, outputs = client.runtime, dict[int, list[list[int]]]()
    if isinstance(prepared := prepare_model(runtime), PreparedModel):
        prepared.engine.check_rows(prepared.packed, rows)  # before any work is done
    pad = generation_setting(runtime.model, settings, "pad_token_id")
    calls = ((number, one_row(row) | settings) for number, row in enumerate(rows))
    with Progress(runtime, len(rows), "prompt") as progress:
        with closing(in_order(client, calls)) as items:
            for item in items:
                if isinstance(item, Handle):
                    yield item
                    client.show(progress)
                    continue
                try:
                    if item.error is not None:
                        raise item.error
                    if item.call is not None:
                        samples = item.call.output()[:, len(rows[item.key]) :].tolist()
                        outputs[item.key] = [unpadded(each, pad) for each in samples] if len(samples) > 1 else samples
                except RowError as error:
                    raise type(error)(item.key, error.detail) from None
        if others := [number for number in range(len(rows)) if number not in outputs]:
            yield Signal.WILL_BLOCK
            outputs.update(PaddedBatches(client, rows, settings).complete(others, progress))
    return [outputs[number] for number in range(len(rows))]


class PaddedBatches:
    """A user's logits processor or stopping criterion may keep state for each row, so it gets all rows as one batch.

    Otherwise rows of similar length go together, and are padded only where that cannot change their tokens.
    """

    def __init__(self, client: Client, rows: list[list[int]], settings: dict[str, Any]) -> None:
        self.client, self.rows, self.settings = client, rows, settings
        self.model, self.base = client.model, client.runtime.model
        self.has_callbacks = any(settings.get(name) for name in CALLBACKS)

    def complete(self, numbers: list[int], progress: Progress) -> Iterator[tuple[int, list[list[int]]]]:
        """Yield each of these rows' number, and the generated tokens of its samples."""
        batches = self._plan(numbers)[::-1]
        while batches:
            batch = batches.pop()
            try:
                output = self.client.run_unbatched(functools.partial(self._generate, batch), len(batch), progress)
            except Exception as error:
                lacks_memory = isinstance(error, CapacityError) or is_out_of_memory(error)
                if lacks_memory and len(batch) > 1 and not self.has_callbacks:
                    batches += reversed([list(half) for half in halves(batch)])
                    continue
                if isinstance(error, RowError):
                    raise type(error)(batch[error.row], error.detail) from None
                raise
            for number, samples in zip(batch, output.unflatten(0, (len(batch), -1)).tolist(), strict=True):
                yield number, [self._trim(tokens, is_alone=len(output) == 1) for tokens in samples]

    def _setting(self, name: str, default: Any = None) -> Any:
        return generation_setting(self.base, self.settings, name, default)

    def _plan(self, numbers: list[int]) -> list[list[int]]:
        # With no EOS token, a row runs on past its stop until the whole batch has stopped.
        runs_on = self._setting("eos_token_id") is None and self._setting("stop_strings")
        if len(numbers) == 1 or runs_on or any(self._setting(name) is not None for name in ONE_ROW_ONLY):
            return [[number] for number in numbers]
        if self.has_callbacks:
            return [numbers]
        by_length = sorted(numbers, key=lambda number: len(self.rows[number]))
        runs = [by_length]
        if not self._may_pad(len(self.rows[by_length[0]]), len(self.rows[by_length[-1]])):
            runs = [list(run) for _, run in groupby(by_length, key=lambda number: len(self.rows[number]))]
        repeats = max(self._setting("num_beams", 1), self._setting("num_return_sequences", 1))
        size = max(1, self.client.runtime.options.running_limit // repeats)
        return [run[start : start + size] for run in runs for start in range(0, len(run), size)]

    def _may_pad(self, shortest: int, longest: int) -> bool:
        max_new_tokens = self._setting("max_new_tokens")
        if shortest == longest or max_new_tokens is None or any(map(self._setting, COUNTS_PADDING)):
            return False
        if getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False):
            return False  # its virtual tokens come before the padding
        if self.base.config.is_encoder_decoder:
            return True
        if longest + max_new_tokens > min(rope_limits(self.base), default=sys.maxsize):
            return False
        prepared = prepare_model(self.client.runtime)
        if isinstance(prepared, PreparedModel):
            return longest + max_new_tokens <= min(prepared.packed.limits, default=sys.maxsize)
        return not self.client.runtime.check_generate() and ignores_padding(self.base)

    def _generate(self, batch: list[int]) -> Tensor:
        """Return the generated part of the output."""
        rows, is_seq2seq = [self.rows[number] for number in batch], self.base.config.is_encoder_decoder
        input_ids = torch.empty(len(rows), max(map(len, rows)), dtype=torch.long, device="cpu")
        mask, pad = torch.zeros_like(input_ids), self._setting("pad_token_id")
        for index, row in enumerate(rows):
            # A repetition penalty sees the padding too, so that is a token which the row already has.
            input_ids[index] = pad if self.has_callbacks and pad is not None else row[0]
            columns = slice(len(row)) if is_seq2seq else slice(-len(row), None)
            input_ids[index, columns], mask[index, columns] = torch.tensor(row, device="cpu"), 1
        device = input_device_of(self.model)
        output = self.model.generate(input_ids=input_ids.to(device), attention_mask=mask.to(device), **self.settings)
        # The output of an encoder-decoder begins with the decoder's first token, not with the prompt.
        return output[:, 1 if is_seq2seq else input_ids.shape[1] :]

    def _trim(self, tokens: list[int], is_alone: bool) -> list[int]:
        """Drop the padding that follows the end of a row."""
        if is_alone:
            return tokens
        eos = torch.as_tensor(self._setting("eos_token_id", []), device="cpu").flatten().tolist()
        pad, end = self._setting("pad_token_id"), next((i for i, token in enumerate(tokens) if token in eos), None)
        if end is not None and tokens[end] != pad:
            return tokens[: end + 1]
        return unpadded(tokens, pad)


def one_row(prompt: list[int], device: torch.device | str = "cpu") -> dict[str, Any]:
    input_ids = torch.tensor([prompt], device=device)
    return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}


def unpadded(tokens: list[int], pad: int | None) -> list[int]:
    while tokens and tokens[-1] == pad:
        tokens.pop()
    return tokens


def input_device_of(model: Any) -> torch.device:
    return torch.device("cpu") if model.device.type == "meta" else model.device
