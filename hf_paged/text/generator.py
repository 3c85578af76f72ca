"""`TextGenerator`: text in, text out, for `datasets.map`, scripts and services."""

import itertools
import os
import warnings
from collections.abc import AsyncGenerator, Generator, Mapping
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from hf_paged.options import Options
from hf_paged.pickles import Versioned
from hf_paged.session import Row, RowInput, Session
from hf_paged.session.pickling import PickledState, portable
from hf_paged.session.prompts import Prompt, as_list, encode_pair, is_single
from hf_paged.session.settings import Settings, merged, split
from hf_paged.text import dataset

RUNNING = ("_session", "_hinted", "_num_mapped", "_layout")  # and so not pickled
ADDED_LATER = dict.fromkeys(("_processor_source", "_image_column", "_settings_column"))  # than the first pickles


class TextGenerator(Versioned):
    """Completes strings and chats, and returns the completions without their prompts.

    Args:
        model_or_name: A model, which is enabled unless it already is, or a name or folder to load on first use.
        tokenizer: A tokenizer or its name. By default it is loaded from where the model came from.
        processor: For a model that sees images, its processor or the name of that, with the same default. One that
            is given as `tokenizer` counts as this.
        input_column: The column of prompts, when this is given to `map`.
        settings_column: A column of dicts, each with its row's own settings. A value of None is not set.
        image_column: A column with an image or a list of them for each row, beside those that its chat holds.
        output_column: The column to add. With `num_return_sequences` above 1, each row of it is a list.
        model_kwargs: For `from_pretrained`, with a name.
        paged_options: For `hf_paged.enable`.
        chat_template_kwargs: For `apply_chat_template`.
        **generate_kwargs: The shared settings. Each method takes more, for that call. They are the arguments of
            `generate`, and details, logprobs, seed, presence_penalty, frequency_penalty, json_schema, regex, adapter
            and on_error.
    """

    _hinted: bool
    _layout: dataset.ColumnLayout | None  # of the column that a `map` is making

    def __init__(
        self,
        model_or_name: PreTrainedModel | str,
        tokenizer: PreTrainedTokenizerBase | str | None = None,
        *,
        processor: ProcessorMixin | str | None = None,
        input_column: str = "prompt",
        settings_column: str | None = None,
        image_column: str | None = None,
        output_column: str = "completion",
        model_kwargs: Mapping[str, Any] | None = None,
        paged_options: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **generate_kwargs: Any,
    ) -> None:
        self._source = os.fspath(model_or_name) if isinstance(model_or_name, os.PathLike) else model_or_name
        self._tokenizer_source, self._processor_source, self._image_column = tokenizer, processor, image_column
        self._input_column, self._output_column, self._settings_column = input_column, output_column, settings_column
        self._model_kwargs = dict(model_kwargs or {})
        self._paged_options = dict(paged_options or {})
        self._chat_template_kwargs = dict(chat_template_kwargs or {})
        self._generate_kwargs = generate_kwargs
        self._start_afresh()
        Options(**self._paged_options)  # refuse bad ones now, not in a worker
        Settings(**split(generate_kwargs)[0])
        if not isinstance(self._source, str):
            if model_kwargs:
                raise ValueError("model_kwargs are for loading a model by name, and this one is loaded: drop them")
            # Encoding clears a tokenizer's padding and truncation, which would change our fingerprint later on.
            self._session.tokenizer("")

    def __call__(self, batch: Any, rank: int | None = None) -> Any:
        """Add the completions to a batch of a dataset. With `rank`, a model given by name goes to that GPU."""
        if not hasattr(batch, "keys") and not hasattr(batch, "column_names"):
            raise TypeError("a TextGenerator is called with a batch of a dataset. For prompts, use its generate method")
        columns = list(batch.column_names if hasattr(batch, "column_names") else batch.keys())
        names = {
            "input_column": self._input_column,
            "settings_column": self._settings_column,
            "image_column": self._image_column,
        }
        for setting, name in names.items():
            if name is not None and name not in columns:
                raise ValueError(f"there is no column {name!r}, only {columns}: set {setting}")
        single = is_single(values := as_list(batch[self._input_column]))
        if single and not self._hinted:
            self._hinted = True
            warnings.warn("hf_paged: pass batched=True to map, or rows are generated one at a time", stacklevel=2)
        prompts = [values] if single else values
        settings, images = (
            [None] * len(prompts) if name is None else [batch[name]] if single else as_list(batch[name])
            for name in (self._settings_column, self._image_column)
        )
        places = dataset.places_in_map(len(prompts)) or [next(self._num_mapped) for _ in prompts]
        values = zip(prompts, settings, images, dataset.of_this_worker(places), strict=True)
        where = f" of column {self._input_column!r}"
        inputs = [RowInput(n, prompt, own, image, where, place) for n, (prompt, own, image, place) in enumerate(values)]
        rows = self._session.complete(inputs, self._shared({}), rank)
        if self._settings_column is None or not places or places[0] == 0:
            self._layout = None
        self._layout = dataset.layout_of(rows, settings, self._layout) if rows else None
        column = dataset.as_column(rows, self._layout) if self._layout else []
        return dataset.with_column(batch, self._output_column, column[0] if single else column, self._input_column)

    def generate(self, prompts: Any, settings: Any = None, **generate_kwargs: Any) -> Any:
        """Complete a list of prompts in one continuous batch, or a single prompt. `settings` has each one's own."""
        inputs, single = _inputs(prompts, settings)
        return _results(self._session.complete(inputs, self._shared(generate_kwargs)), single)

    def score(self, contexts: Any, continuations: Any, *, adapter: str | None = None) -> Any:
        """Return the `Score` of each continuation after its context. One context may stand for all."""
        contexts, continuations = as_list(contexts), as_list(continuations)
        single = is_single(continuations)
        continuations = [continuations] if single else continuations
        contexts = [contexts] * len(continuations) if is_single(contexts) else contexts
        if len(contexts) != len(continuations):
            raise ValueError(f"there are {len(contexts)} contexts for {len(continuations)} continuations: pair them up")
        own = {"on_error": "raise"} | ({"adapter": adapter} if adapter else {})
        batch, pairs = self._session.batch(self._shared(own)), []
        for number, (context, continuation) in enumerate(zip(contexts, continuations, strict=True)):
            if not number or context != contexts[number - 1]:
                row = batch.make(RowInput(number, context))
            if not isinstance(row.prompt, list):
                raise ValueError(f"row {number} has an image, but score takes text alone")
            pairs.append(encode_pair(self._session.tokenizer, context, row.prompt, continuation, f"row {number}"))
        scores = batch.score(pairs, row.params.adapter) if pairs else []
        return scores[0] if single else scores

    def stream(self, prompt: Prompt, **generate_kwargs: Any) -> Generator[str, None, None]:
        """Yield the completion in pieces. Closing or dropping the iterator ends the work and frees its blocks."""
        return self._session.stream_text(prompt, self._shared(_for_stream(generate_kwargs)))

    async def agenerate(self, prompts: Any, settings: Any = None, **generate_kwargs: Any) -> Any:
        """As `generate`. Concurrent calls share one batch, and cancelling one frees its blocks."""
        inputs, single = _inputs(prompts, settings)
        return _results(await self._session.acomplete(inputs, self._shared(generate_kwargs)), single)

    def astream(self, prompt: Prompt, **generate_kwargs: Any) -> AsyncGenerator[str, None]:
        """As `stream`."""
        return self._session.astream_text(prompt, self._shared(_for_stream(generate_kwargs)))

    def __getstate__(self) -> dict[str, Any]:
        """What `datasets` fingerprints and sends to workers: the settings and the weights, but nothing that runs."""
        state = {name: value for name, value in vars(self).items() if name not in RUNNING}
        schema: Any = self._generate_kwargs.get("json_schema")
        if hasattr(schema, "model_json_schema"):
            # A pydantic class pickles differently in each process.
            state["_generate_kwargs"] = self._generate_kwargs | {"json_schema": schema.model_json_schema()}
        if not isinstance(self._source, str):
            state["_source"] = portable(self._source)
        elif os.path.isdir(self._source):
            files = sorted(path for path in Path(self._source).iterdir() if path.is_file())
            state["_files"] = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        return PickledState(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(ADDED_LATER | state)
        self._start_afresh()

    def _start_afresh(self) -> None:
        sources = self._source, self._tokenizer_source, self._processor_source
        self._session = Session(*sources, self._model_kwargs, self._paged_options)
        self._num_mapped = itertools.count()  # numbers the rows of batches that do not come from `datasets`
        self._layout = None
        self._hinted = False

    def _shared(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        return merged({**self._generate_kwargs, "chat_template_kwargs": self._chat_template_kwargs}, overrides)


def _inputs(prompts: Any, settings: Any) -> tuple[list[RowInput], bool]:
    """Return the rows of `generate`, and whether it was given a single prompt."""
    single = is_single(prompts := as_list(prompts))
    prompts, settings = [prompts] if single else prompts, as_list(settings)
    if single and isinstance(settings, Mapping):
        settings = [settings]
    if settings is not None and (not isinstance(settings, list) or len(settings) != len(prompts)):
        raise ValueError(
            f"settings must be a list with a dict or None for each of the {len(prompts)} prompts. Pass those that all "
            "share as keyword arguments"
        )
    places = dataset.of_this_worker(dataset.places_in_map(len(prompts)) or range(len(prompts)))
    rows = enumerate(zip(prompts, settings or [None] * len(prompts), places, strict=True))
    return [RowInput(number, prompt, own, place=place) for number, (prompt, own, place) in rows], single


def _results(rows: list[Row], single: bool) -> Any:
    results = []
    for row in rows:
        values = [each if row.params.settings.has_details else each.text for each in row.completions()]
        results.append(values if len(values) > 1 else values[0])
    return results[0] if single else results


def _for_stream(settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("details") or settings.get("logprobs") is not None:
        raise ValueError("a stream is text alone: use generate for details or logprobs")
    return settings
