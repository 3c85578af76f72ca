"""Completes rows that cannot join the continuous batch, in padded batches through `model.generate`."""

import functools
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import CancelledError
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, StoppingCriteriaList
from transformers.generation.streamers import BaseStreamer

from hf_paged.engine.decoding.logprobs import Logprob
from hf_paged.engine.memory.pressure import halves
from hf_paged.errors import CapacityError, Refusal, RowError, is_out_of_memory
from hf_paged.patches.compat import CACHE_NAMES
from hf_paged.patches.generate.call import eos_tokens, generation_setting
from hf_paged.patches.generate.processors import built_in_name
from hf_paged.patches.generate.progress import Progress
from hf_paged.patches.generate.row_options import RowOptions, generate_with
from hf_paged.patches.generate.stock_loop import run_stock_generate
from hf_paged.patches.generate.submission import Sample
from hf_paged.patches.generate.submitter import Submitter
from hf_paged.patches.model.adapters import with_adapter
from hf_paged.patches.model.foreign import name_of
from hf_paged.patches.model.tokens import vocabulary_size
from hf_paged.patches.probe.batching import Batching
from hf_paged.patches.probe.limits import learned_positions, rope_limits
from hf_paged.patches.route import Route, announce, prepare_model
from hf_paged.patches.runtime import PreparedModel
from hf_paged.session.row import Row

CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
ONE_ROW_ONLY = (
    *("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "speculation_type"),
    *("streamer", "custom_generate", "token_healing", "guidance_scale", "adapter_names", *CACHE_NAMES),
)
COUNTS_PADDING = (
    *("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "forced_bos_token_id"),
    *("bad_words_ids", "sequence_bias", "watermarking_config"),
)
NEEDS_LOOP = "a row has an adapter of its own, and settings or a wrapper that need Transformers' loop. Leave those out"
DEFAULT_NEW_TOKENS = 20  # of Transformers
NO_TOKEN = 2**31 - 1
MAX_LOGITS = 2**28  # floats of a batch with `logprobs`, for which Transformers' loop keeps those of every step
BATCH_MATTERS = (
    "hf_paged: your processors and criteria get all rows as one padded batch, and with this model or these settings "
    "that can change a row's text. Pass one prompt at a time for the text that each gives alone"
)


class PaddedBatches:
    """A user's logits processor or stopping criterion may keep state for each row, so it gets all rows as one batch.

    Otherwise rows of similar length go together, and are padded only where that cannot change their tokens. A row
    with images, a grammar or an adapter of its own goes alone.
    """

    def __init__(self, submitter: Submitter, rows: list[Row]) -> None:
        """The rows have the same arguments."""
        self.submitter, self.rows, self.settings = submitter, rows, rows[0].arguments
        settings = self.settings
        self.model, self.base = submitter.model, submitter.runtime.model
        self.has_callbacks = any(settings.get(name) for name in CALLBACKS)
        self.tokens = {n: row.prompt for n, row in enumerate(rows) if isinstance(row.prompt, list) and self._joins(row)}
        self.has_criteria = bool(settings.get("stopping_criteria") or self._setting("stop_strings"))
        self.eos = eos_tokens(self.base, settings)
        # Ended rows are filled with a special token, which decoding drops, so that no text is mistaken for padding.
        specials = [token for token in settings["tokenizer"].all_special_ids if token < vocabulary_size(self.base)]
        self.given_pad = pad = self._setting("pad_token_id")
        self.pad = pad if pad in specials else next(iter(specials), pad or 0)

    def _joins(self, row: Row) -> bool:
        """A callback, or another `generate` than Transformers', may draw random numbers in any way."""
        if row.options is None:
            return True
        is_plain = not self.has_callbacks and self.submitter.reaches_our_generate(self.settings)
        return is_plain and row.options.batch_kind is not None

    def complete(self, progress: Progress, streamer: BaseStreamer | None = None) -> None:
        alone = [[number] for number in range(len(self.rows)) if number not in self.tokens]
        kinds = defaultdict(list)
        for number in self.tokens:
            kinds[(options := self.rows[number].options) and options.batch_kind].append(number)
        batches = [*chain.from_iterable(map(self._plan, kinds.values())), *alone][::-1]
        while batches:
            batch = batches.pop()
            try:
                output = self.submitter.run_unbatched(
                    functools.partial(self._generate, batch, streamer), len(batch), progress
                )
            except Exception as error:
                batches += reversed(self._after_failure(batch, error))
                continue
            sequences, logprobs = output[0].unflatten(0, (len(batch), -1)).tolist(), output[1]
            values = iter(logprobs or ())
            for row, own in zip((self.rows[number] for number in batch), sequences, strict=True):
                samples = [self._trim(tokens, is_alone=len(output[0]) == 1) for tokens in own]
                row.finish([self._sample(row, tokens, next(values, None)) for tokens in samples])

    def _after_failure(self, batch: list[int], error: Exception) -> list[list[int]]:
        """Return the batches to try in its place."""
        if isinstance(error, CancelledError):
            raise error
        if isinstance(error, _StopsAllRows):
            return [[number] for number in batch]
        lacks_memory = (isinstance(error, CapacityError) or is_out_of_memory(error)) and not self.has_callbacks
        if isinstance(error, RowError) and not (lacks_memory and len(batch) > 1):
            self.rows[batch.pop(error.row)].fail(error)
            return [batch] if batch else []
        if len(batch) > 1 and (
            lacks_memory or any(self.rows[number].params.settings.on_error == "record" for number in batch)
        ):
            return [list(half) for half in halves(batch)]
        self.rows[batch[0]].fail(error)
        return []

    def _sample(self, row: Row, tokens: list[int], logprobs: list[Logprob] | None) -> Sample:
        limit = self._setting("max_new_tokens")
        if limit is None:
            before = 1 if self.base.config.is_encoder_decoder else row.num_prompt_tokens
            limit = self._setting("max_length", before + DEFAULT_NEW_TOKENS) - before
        is_cut_off = len(tokens) >= limit and not set(tokens[-1:]) & set(self.eos)
        return Sample(tokens, "length" if is_cut_off else "stop", logprobs and logprobs[: len(tokens)])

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
        most = self.submitter.runtime.options.running_limit
        if (options := self.rows[numbers[0]].options) and options.logprobs is not None:
            steps = self._setting("max_new_tokens") or self._setting("max_length", DEFAULT_NEW_TOKENS)
            most = min(most, MAX_LOGITS // (steps * vocabulary_size(self.base)))
        size = max(1, most // repeats)
        batches = [run[start : start + size] for run in runs for start in range(0, len(run), size)]
        return batches + [[number] for number in alone]

    def _length(self, number: int) -> int:
        return len(self.tokens[number])

    def _batching(self, longest: int) -> Batching:
        """Find the most that can share a batch with no effect on any row's tokens."""
        runtime, limits = self.submitter.runtime, list(rope_limits(self.base))
        if isinstance(prepared := prepare_model(runtime), PreparedModel):
            of_model = Batching.EQUAL_LENGTHS if prepared.packed.counts_padding else Batching.PADDED
            limits = list(prepared.packed.limits)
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

    def _generate(self, batch: list[int], streamer: BaseStreamer | None) -> tuple[Tensor, list[list[Logprob]] | None]:
        """Return the generated part of the output, and its log-probabilities if they are wanted."""
        device, is_seq2seq = input_device_of(self.model), self.base.config.is_encoder_decoder
        if batch[0] in self.tokens:
            inputs = {name: tensor.to(device) for name, tensor in self._pad(batch, is_seq2seq).items()}
        else:
            inputs = self.rows[batch[0]].inputs(device)
        is_alone = len(batch) == self._setting("num_return_sequences", 1) == 1
        arguments = inputs | (self.settings if is_alone else self._batch_settings(len(batch)))
        arguments |= {"streamer": streamer} if streamer else {}
        options = [own for number in batch if (own := self.rows[number].options)]
        output, logprobs = _generate_unbatched(self.submitter, options, **arguments)
        # The output of an encoder-decoder begins with the decoder's first token, not with the prompt.
        return output[:, 1 if is_seq2seq else inputs["input_ids"].shape[1] :], logprobs

    def _pad(self, batch: list[int], is_seq2seq: bool) -> dict[str, Tensor]:
        rows = [self.tokens[number] for number in batch]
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

    def __call__(self, input_ids: Tensor, scores: object, **kwargs: Any) -> Any:
        stops = self.criterion(input_ids, scores, **kwargs)
        if not isinstance(stops, Tensor) or stops.numel() != len(input_ids):
            if self.may_split:
                raise _StopsAllRows
            if stops:
                warnings.warn(BATCH_MATTERS, stacklevel=2)
        return stops


def _generate_unbatched(
    submitter: Submitter, options: list[RowOptions], /, **arguments: Any
) -> tuple[Tensor, list[list[Logprob]] | None]:
    """Make a call of the model's own `generate`. An adapter other than the active one runs in a view, as stock."""
    runtime = submitter.runtime
    if not options:
        return submitter.model.generate(**arguments), None
    if (adapter := options[0].adapter) is None:
        is_custom = "custom_generate" in arguments or not submitter.reaches_our_generate(arguments)
        return generate_with(options, runtime.model, submitter.model.generate, is_custom, **arguments)
    prepared, view = (
        submitter.prepared(adapter, "pixel_values" not in arguments),
        with_adapter(submitter.model, adapter),
    )
    announce(runtime, Route("stock", prepared.reason if isinstance(prepared, Refusal) else NEEDS_LOOP))

    def generate(**given: Any) -> Any:
        return run_stock_generate(runtime, view.generate, given, given, False)

    return generate_with(options, view, generate, "custom_generate" in arguments, **arguments)


def input_device_of(model: PreTrainedModel) -> torch.device:
    return torch.device("cpu") if model.device.type == "meta" else model.device
