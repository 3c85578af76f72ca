"""Completes rows that cannot join the continuous batch, in padded batches through `model.generate`."""

import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from hf_paged.engine.model_runner import halves
from hf_paged.errors import CapacityError, RowError, is_out_of_memory
from hf_paged.patches.compat import CACHE_NAMES
from hf_paged.patches.generate.batching import Client
from hf_paged.patches.generate.processors import built_in_name
from hf_paged.patches.generate.progress import Progress
from hf_paged.patches.generate.stock_loop import generation_setting
from hf_paged.patches.model.assembly import vocabulary_size
from hf_paged.patches.model.foreign import name_of
from hf_paged.patches.model.limits import learned_positions, rope_limits
from hf_paged.patches.model.probe import Batching
from hf_paged.patches.route import prepare_model
from hf_paged.patches.runtime import PreparedModel
from hf_paged.text.images import ImagePrompt

Row = list[int] | ImagePrompt
CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
ONE_ROW_ONLY = (
    *("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "speculation_type"),
    *("streamer", "custom_generate", "token_healing", "guidance_scale", "adapter_names", *CACHE_NAMES),
)
COUNTS_PADDING = (
    *("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "forced_bos_token_id"),
    *("bad_words_ids", "sequence_bias", "watermarking_config"),
)
NO_TOKEN = 2**31 - 1
BATCH_MATTERS = (
    "hf_paged: your processors and criteria get all rows as one padded batch, and with this model or these settings "
    "that can change a row's text. Pass one prompt at a time for the text that each gives alone"
)


class PaddedBatches:
    """A user's logits processor or stopping criterion may keep state for each row, so it gets all rows as one batch.

    Otherwise rows of similar length go together, and are padded only where that cannot change their tokens. A row
    with images goes alone.
    """

    def __init__(self, client: Client, rows: list[Row], settings: dict[str, Any]) -> None:
        self.client, self.settings = client, settings
        self.rows = {number: row for number, row in enumerate(rows) if isinstance(row, list)}
        self.with_images = {number: row for number, row in enumerate(rows) if not isinstance(row, list)}
        self.model, self.base = client.model, client.runtime.model
        self.has_callbacks = any(settings.get(name) for name in CALLBACKS)
        self.has_criteria = bool(settings.get("stopping_criteria") or self._setting("stop_strings"))
        self.eos: list[int] = torch.as_tensor(self._setting("eos_token_id", []), device="cpu").flatten().tolist()
        # Ended rows are filled with a special token, which decoding drops, so that no text is mistaken for padding.
        specials = [token for token in settings["tokenizer"].all_special_ids if token < vocabulary_size(self.base)]
        pad = self._setting("pad_token_id")
        self.pad = pad if pad in specials else next(iter(specials), pad or 0)

    def complete(self, numbers: list[int], progress: Progress) -> Iterator[tuple[int, list[list[int]]]]:
        """Yield each of these rows' number, and the generated tokens of its samples."""
        texts = [number for number in numbers if number in self.rows]
        batches = [*self._plan(texts), *([number] for number in numbers if number in self.with_images)][::-1]
        while batches:
            batch = batches.pop()
            try:
                output = self.client.run_unbatched(functools.partial(self._generate, batch), len(batch), progress)
            except Exception as error:
                if isinstance(error, _StopsAllRows):
                    batches += [[number] for number in reversed(batch)]
                    continue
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
        if len(numbers) <= 1 or any(self._setting(name) is not None for name in ONE_ROW_ONLY):
            return [[number] for number in numbers]
        by_length = sorted(numbers, key=self._length)
        shortest, longest = self._length(by_length[0]), self._length(by_length[-1])
        batching = self._batching(longest)
        if self.has_callbacks:
            if batching < (Batching.EQUAL_LENGTHS if shortest == longest else Batching.PADDED):
                warnings.warn(BATCH_MATTERS, stacklevel=2)
            return [numbers]
        # A row that has ended runs on beside the others, and must not pass the model's positions by that.
        room = (learned_positions(self.base) or sys.maxsize) - self._setting("max_new_tokens", 0)
        alone = [number for number in by_length if batching is Batching.ONE_ROW or self._length(number) > room]
        runs = [by_length[: len(by_length) - len(alone)]]
        if batching is Batching.EQUAL_LENGTHS:
            runs = [list(run) for _, run in groupby(runs[0], key=self._length)]
        repeats = max(self._setting("num_beams", 1), self._setting("num_return_sequences", 1))
        size = max(1, self.client.runtime.options.running_limit // repeats)
        batches = [run[start : start + size] for run in runs for start in range(0, len(run), size)]
        return batches + [[number] for number in alone]

    def _length(self, number: int) -> int:
        return len(self.rows[number])

    def _batching(self, longest: int) -> Batching:
        """Find the most that can share a batch with no effect on any row's tokens."""
        runtime, limits = self.client.runtime, list(rope_limits(self.base))
        if isinstance(prepared := prepare_model(runtime), PreparedModel):
            of_model, limits = Batching.PADDED, list(prepared.packed.limits)
        elif self.base.config.is_encoder_decoder:
            of_model = Batching.PADDED
        else:
            of_model = Batching.EQUAL_LENGTHS if runtime.check_generate() else runtime.batching()
        max_new_tokens = self._setting("max_new_tokens")
        counts_padding = (
            max_new_tokens is None
            or longest + max_new_tokens > min(limits, default=sys.maxsize)
            or any(map(self._setting, COUNTS_PADDING))
            # The virtual tokens of prompt tuning come before the padding.
            or getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False)
        )
        return min(of_model, Batching.EQUAL_LENGTHS) if counts_padding else of_model

    def _batch_settings(self, num_rows: int) -> dict[str, Any]:
        settings = dict(self.settings)
        if self.pad != self._setting("pad_token_id") and self.has_criteria:
            settings["pad_token_id"] = self.pad  # a row that ends at an EOS token is cut there, whatever follows
        if self.has_criteria and not self.eos:  # Transformers ends single rows only if there is an EOS token
            settings |= {"eos_token_id": NO_TOKEN, "min_length": 0, "min_new_tokens": 0}
        given = self.settings.get("stopping_criteria")
        if given and num_rows > 1:
            may_split = not settings.get("logits_processor")
            criteria = (each if built_in_name(each) else _EachRow(each, may_split) for each in given)
            settings["stopping_criteria"] = StoppingCriteriaList(criteria)
        return settings

    def _generate(self, batch: list[int]) -> Tensor:
        """Return the generated part of the output."""
        device, is_seq2seq = input_device_of(self.model), self.base.config.is_encoder_decoder
        if batch[0] in self.with_images:
            inputs = self.with_images[batch[0]].inputs(device)
        else:
            inputs = {name: tensor.to(device) for name, tensor in self._pad(batch, is_seq2seq).items()}
        is_alone = len(batch) == self._setting("num_return_sequences", 1) == 1
        output = self.model.generate(**inputs, **self.settings if is_alone else self._batch_settings(len(batch)))
        # The output of an encoder-decoder begins with the decoder's first token, not with the prompt.
        return output[:, 1 if is_seq2seq else inputs["input_ids"].shape[1] :]

    def _pad(self, batch: list[int], is_seq2seq: bool) -> dict[str, Tensor]:
        rows = [self.rows[number] for number in batch]
        input_ids = torch.empty(len(rows), max(map(len, rows)), dtype=torch.long, device="cpu")
        mask = torch.zeros_like(input_ids)
        for index, row in enumerate(rows):
            # A repetition penalty sees the padding too, so that is a token which the row already has.
            input_ids[index] = self.pad if self.has_callbacks and not self._setting("repetition_penalty") else row[0]
            columns = slice(len(row)) if is_seq2seq else slice(-len(row), None)
            input_ids[index, columns], mask[index, columns] = torch.tensor(row, device="cpu"), 1
        return {"input_ids": input_ids, "attention_mask": mask}

    def _trim(self, tokens: list[int], is_alone: bool) -> list[int]:
        """Drop the padding that follows the end of a row."""
        if is_alone:
            return tokens
        tokens = [token for token in tokens if token >= 0]  # with no EOS, beams are filled with -1
        end = next((index for index, token in enumerate(tokens) if token in self.eos), None)
        if end is not None:
            return tokens[: end + 1]
        while self.has_criteria and tokens and tokens[-1] in (self.pad, NO_TOKEN):
            tokens.pop()
        return tokens


class _StopsAllRows(Exception):
    """A stopping criterion was written for one row."""


class _EachRow:
    """A user's stopping criterion that must answer for each row. One answer for a whole batch would cut rows short."""

    def __init__(self, criterion: Callable[..., Any], may_split: bool) -> None:
        self.criterion, self.__name__ = criterion, name_of(criterion)
        self.may_split = may_split  # False if a processor must see the whole batch

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        stops = self.criterion(input_ids, scores, **kwargs)
        if not isinstance(stops, Tensor) or stops.numel() != len(input_ids):
            if self.may_split:
                raise _StopsAllRows
            if stops:
                warnings.warn(BATCH_MATTERS, stacklevel=2)
        return stops


def input_device_of(model: Any) -> torch.device:
    return torch.device("cpu") if model.device.type == "meta" else model.device
