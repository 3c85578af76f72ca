"""`TextGenerator`: text in, text out, for `datasets.map`, scripts and services."""

import os
import sys
import threading
import warnings
from collections.abc import AsyncGenerator, Generator, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_paged.api import enable
from hf_paged.engine.turns import call_after_fork, go_serial_if_forked
from hf_paged.errors import RowError
from hf_paged.options import Options
from hf_paged.patches.generate.batching import Client
from hf_paged.patches.generate.stock_loop import generation_setting
from hf_paged.patches.runtime import installed, unwrap
from hf_paged.text import loading, tasks
from hf_paged.text.completion import complete_rows
from hf_paged.text.images import ImagePrompt, as_parts, take_images
from hf_paged.text.padded import Row
from hf_paged.text.pickling import State, portable
from hf_paged.text.prompts import Prompt, as_list, checked, decode, encode, is_single
from hf_paged.text.streaming import stream_text, stream_tokens
from hf_paged.text.tasks import AsyncDriver, Output, Signal, Task


class TextGenerator:
    """Completes strings and chats, and returns the completions without their prompts.

    Args:
        model_or_name: A model, which is enabled unless it already is, or a name or folder to load on first use.
        tokenizer: A tokenizer or its name. By default it is loaded from where the model came from.
        processor: For a model that sees images, its processor or the name of that, with the same default. One that
            is given as `tokenizer` counts as this.
        input_column: The column of prompts, when this is given to `map`.
        image_column: A column with an image or a list of them for each row, beside those that its chat holds.
        output_column: The column to add. With `num_return_sequences` above 1, each row of it is a list.
        model_kwargs: For `from_pretrained`, with a name.
        paged_options: For `hf_paged.enable`.
        chat_template_kwargs: For `apply_chat_template`.
        **generate_kwargs: For `generate`. Each method takes more, for that call.
    """

    _hinted: bool
    _processor_source: Any = None  # these two are absent from the pickles of earlier releases
    _image_column: str | None = None

    def __init__(
        self,
        model_or_name: Any,
        tokenizer: Any = None,
        *,
        processor: Any = None,
        input_column: str = "prompt",
        image_column: str | None = None,
        output_column: str = "completion",
        model_kwargs: Mapping[str, Any] | None = None,
        paged_options: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **generate_kwargs: Any,
    ) -> None:
        self._source = os.fspath(model_or_name) if isinstance(model_or_name, os.PathLike) else model_or_name
        if processor is None and hasattr(tokenizer, "image_processor"):
            tokenizer, processor = None, tokenizer
        self._tokenizer_source, self._processor_source, self._image_column = tokenizer, processor, image_column
        self._input_column, self._output_column = input_column, output_column
        self._model_kwargs = dict(model_kwargs or {})
        self._paged_options = dict(paged_options or {})
        self._chat_template_kwargs = dict(chat_template_kwargs or {})
        self._generate_kwargs = generate_kwargs
        self._start_afresh()
        Options(**self._paged_options)  # refuse bad ones now, not in a worker
        if not isinstance(self._source, str):
            if model_kwargs:
                raise ValueError("model_kwargs are for loading a model by name, and this one is loaded: drop them")
            # Encoding clears a tokenizer's padding and truncation, which would change our fingerprint later on.
            _, loaded_tokenizer = self._load()
            loaded_tokenizer("")

    def __call__(self, batch: Any, rank: int | None = None) -> Any:
        """Add the completions to a batch of a dataset. With `rank`, a model given by name goes to that GPU."""
        if not hasattr(batch, "keys") and not hasattr(batch, "column_names"):
            raise TypeError("a TextGenerator is called with a batch of a dataset. For prompts, use its generate method")
        columns = list(batch.column_names if hasattr(batch, "column_names") else batch.keys())
        for setting, name in (("input_column", self._input_column), ("image_column", self._image_column)):
            if name is not None and name not in columns:
                raise ValueError(f"there is no column {name!r}, only {columns}: set {setting}")
        values = as_list(batch[self._input_column])
        images = None if self._image_column is None else batch[self._image_column]
        if is_single(values) and not self._hinted:
            self._hinted = True
            warnings.warn("hf_paged: pass batched=True to map, or rows are generated one at a time", stacklevel=2)
        (completions,) = tasks.run(self._complete(values, {}, rank, f" of column {self._input_column!r}", images))
        if hasattr(batch, "append_column"):  # map replaces an Arrow table or a DataFrame, rather than updating it
            return batch.append_column(self._output_column, [completions])
        if hasattr(batch, "assign"):
            return batch.assign(**{self._output_column: completions})
        return (dict(batch) if _is_from_ray(batch[self._input_column]) else {}) | {self._output_column: completions}

    def generate(self, prompts: Any, **generate_kwargs: Any) -> Any:
        """Complete a list of prompts in one continuous batch, or a single prompt."""
        (completions,) = tasks.run(self._complete(as_list(prompts), generate_kwargs))
        return completions

    def stream(self, prompt: Prompt, **generate_kwargs: Any) -> Generator[str, None, None]:
        """Yield the completion in pieces. Closing or dropping the iterator ends the work and frees its blocks."""
        return tasks.run(self._start_stream(prompt, generate_kwargs))

    async def agenerate(self, prompts: Any, **generate_kwargs: Any) -> Any:
        """As `generate`. Concurrent calls share one batch, and cancelling one frees its blocks."""
        (completions,) = [each async for each in self._driver.run(self._complete(as_list(prompts), generate_kwargs))]
        return completions

    async def astream(self, prompt: Prompt, **generate_kwargs: Any) -> AsyncGenerator[str, None]:
        """As `stream`."""

        def task() -> Task[str]:
            yield from self._start_stream(prompt, generate_kwargs)  # loading a model must not hold up the event loop

        async with aclosing(self._driver.run(task())) as pieces:
            async for piece in pieces:
                yield piece

    def __getstate__(self) -> dict[str, Any]:
        """What `datasets` fingerprints and sends to workers: the settings and the weights, but nothing that runs."""
        state = {
            name: value
            for name, value in vars(self).items()
            if name not in ("_loaded", "_processor", "_lock", "_hinted", "_driver")
        }
        if not isinstance(self._source, str):
            state["_source"] = portable(self._source)
        elif os.path.isdir(self._source):
            files = sorted(path for path in Path(self._source).iterdir() if path.is_file())
            state["_files"] = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        return State(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._loaded: tuple[Any, Any] | None = None
        self._processor: Any = None
        self._hinted = False
        self._driver = AsyncDriver()
        self._renew_lock()
        call_after_fork(self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def _load(self, rank: int | None = None) -> tuple[Any, Any]:
        go_serial_if_forked()
        with self._lock:
            if self._loaded is None:
                model, tokenizer = self._source, self._tokenizer_source
                if tokenizer is None and self._processor_source is not None:
                    tokenizer = self._load_processor().tokenizer
                tokenizer = loading.load_beside("tokenizer", tokenizer, model, self._model_kwargs)
                if isinstance(model, str):
                    model = loading.load_model(model, self._model_kwargs, rank)
                self._loaded = model, tokenizer
            if installed(unwrap(self._loaded[0])) is None:
                enable(self._loaded[0], **self._paged_options)
            return self._loaded

    def _load_processor(self) -> Any:
        """Only when it is needed: some want packages that text does not."""
        if self._processor is None:
            self._processor = loading.load_beside("processor", self._processor_source, self._source, self._model_kwargs)
        return self._processor

    def _encode(self, prompt: Prompt, images: list[Any], where: str) -> Row:
        model, tokenizer = self._load()
        if not images:
            is_given = self._processor_source is not None
            is_needed = self._tokenizer_source is None and not loading.has_text_form(model)
            if not isinstance(prompt, str) and (is_given or is_needed):
                tokenizer, prompt = (
                    self._load_processor(),
                    [m | {"content": as_parts(m.get("content"))} for m in prompt],
                )
            return encode(tokenizer, prompt, where, self._chat_template_kwargs)
        if not loading.sees_images(model):
            raise ValueError(
                f"{where} has an image, but {type(unwrap(model)).__name__} takes text alone. Load a vision-language "
                "model, as AutoModelForImageTextToText does"
            )
        processor = self._load_processor()
        if isinstance(prompt, str) and str(getattr(processor, "image_token", None)) not in prompt:
            prompt, _ = take_images([{"role": "user", "content": prompt}], images, where)
        row = ImagePrompt(prompt, images, where, processor, self._chat_template_kwargs, unwrap(model).dtype)
        row.check()
        return row

    def _settings(self, model: Any, tokenizer: PreTrainedTokenizerBase, overrides: dict[str, Any]) -> dict[str, Any]:
        settings = self._generate_kwargs | overrides | {"tokenizer": tokenizer, "return_dict_in_generate": False}
        if _setting(model, settings, "pad_token_id") is None and (eos := _setting(model, settings, "eos_token_id")):
            settings["pad_token_id"] = eos if isinstance(eos, int) else eos[0]  # as stock does, but with no warning
        return settings

    def _complete(
        self, values: Any, overrides: dict[str, Any], rank: int | None = None, column: str = "", images: Any = None
    ) -> Task[Any]:
        """A task whose one output is the completions."""
        single = is_single(values)
        prompts = [checked(value, f"row {row}{column}") for row, value in enumerate([values] if single else values)]
        if not prompts:
            yield Output([])
            return
        images = [None] * len(prompts) if images is None else [images] if single else as_list(images)
        pairs = [take_images(prompt, images[row], f"row {row}{column}") for row, prompt in enumerate(prompts)]
        model, tokenizer = self._load(rank)
        settings = self._settings(model, tokenizer, overrides)
        rows = []
        for row, (prompt, own_images) in enumerate(pairs):
            rows.append(self._encode(prompt, own_images, f"row {row}{column}"))
            yield Signal.PAUSE
        client = Client(model)
        try:
            outputs = yield from complete_rows(client, rows, settings)
        except RowError as error:
            raise type(error)(error.row, f"{column} {error.detail}".lstrip()) from None
        texts = [[decode(tokenizer, tokens) for tokens in samples] for samples in outputs]
        completions = [samples if len(samples) > 1 else samples[0] for samples in texts]
        yield Output(completions[0] if single else completions, client.runtime, client.runtime.last_call.taken)

    def _start_stream(self, prompt: Prompt, overrides: dict[str, Any]) -> Task[str]:
        """Check a stream's arguments now, and return its task."""
        prompt, images = take_images(checked(prompt, "the prompt"), None, "the prompt")
        model, tokenizer = self._load()
        settings = self._settings(model, tokenizer, overrides)
        if _setting(model, settings, "num_beams", 1) > 1 or _setting(model, settings, "num_return_sequences", 1) > 1:
            raise ValueError("a stream is one sequence: use generate for beams or several samples")
        return stream_text(stream_tokens(model, self._encode(prompt, images, "the prompt"), settings), tokenizer)


def _is_from_ray(column: Any) -> bool:
    """Ray Data keeps only the columns that are returned. For `datasets`, returning them would undo `remove_columns`."""
    return isinstance(column, np.ndarray) and "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _setting(model: Any, settings: dict[str, Any], name: str, default: Any = None) -> Any:
    return generation_setting(unwrap(model), settings, name, default)
