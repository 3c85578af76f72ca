"""`TextGenerator`: text in, text out, for `datasets.map`, scripts and services."""

import itertools
import os
import threading
import warnings
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import aclosing, closing
from pathlib import Path
from typing import Any

from hf_paged.api import enable
from hf_paged.engine.turns import call_after_fork, go_serial_if_forked
from hf_paged.options import Options
from hf_paged.patches.generate.batching import Client
from hf_paged.patches.runtime import installed, unwrap
from hf_paged.text import dataset, loading, tasks
from hf_paged.text.completion import complete_rows
from hf_paged.text.grammars import Grammars
from hf_paged.text.images import ImagePrompt, as_parts, take_images
from hf_paged.text.pickling import State, portable
from hf_paged.text.prompts import Prompt, as_list, checked, encode, encode_pair, is_single
from hf_paged.text.rows import Row, RowMaker
from hf_paged.text.scoring import score_pairs
from hf_paged.text.settings import Settings, merged, split
from hf_paged.text.streaming import stream_text, stream_tokens
from hf_paged.text.tasks import AsyncDriver, Output, Signal, Task

RUNNING = (
    "_loaded",
    "_processor",
    "_grammars",
    "_lock",
    "_hinted",
    "_num_mapped",
    "_layout",
    "_driver",
)  # and so not pickled


class TextGenerator:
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
    _processor_source: Any = None  # these are absent from the pickles of earlier releases
    _image_column: str | None = None
    _settings_column: str | None = None

    def __init__(
        self,
        model_or_name: Any,
        tokenizer: Any = None,
        *,
        processor: Any = None,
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
        if processor is None and hasattr(tokenizer, "image_processor"):
            tokenizer, processor = None, tokenizer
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
            _, loaded_tokenizer = self._load()
            loaded_tokenizer("")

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
        task = self._complete(prompts, {}, settings, images, places, rank, f" of column {self._input_column!r}")
        (rows,) = tasks.run(task)
        if self._settings_column is None or not places or places[0] == 0:
            self._layout = None
        self._layout = dataset.layout_of(rows, settings, self._layout) if rows else None
        column = dataset.as_column(rows, self._layout, self._load(rank)[1]) if self._layout else []
        return dataset.with_column(batch, self._output_column, column[0] if single else column, self._input_column)

    def generate(self, prompts: Any, settings: Any = None, **generate_kwargs: Any) -> Any:
        """Complete a list of prompts in one continuous batch, or a single prompt. `settings` has each one's own."""
        task, single = self._start(prompts, settings, generate_kwargs)
        (rows,) = tasks.run(task)
        return self._results(rows, single)

    def score(self, contexts: Any, continuations: Any, *, adapter: str | None = None) -> Any:
        """Return the `Score` of each continuation after its context. One context may stand for all."""
        contexts, continuations = as_list(contexts), as_list(continuations)
        single = is_single(continuations)
        continuations = [continuations] if single else continuations
        contexts = [contexts] * len(continuations) if is_single(contexts) else contexts
        if len(contexts) != len(continuations):
            raise ValueError(f"there are {len(contexts)} contexts for {len(continuations)} continuations: pair them up")
        maker, pairs = self._row_maker({"on_error": "raise"} | ({"adapter": adapter} if adapter else {})), []
        for number, (context, continuation) in enumerate(zip(contexts, continuations, strict=True)):
            if not number or context != contexts[number - 1]:
                row = maker.make(number, context)
            if not isinstance(row.prompt, list):
                raise ValueError(f"row {number} has an image, but score takes text alone")
            pairs.append(encode_pair(self._load()[1], context, row.prompt, continuation, f"row {number}"))
        scores = (
            tasks.result_of(score_pairs(maker.client, pairs, row.extras.adapter if row.extras else None))
            if pairs
            else []
        )
        return scores[0] if single else scores

    def stream(self, prompt: Prompt, **generate_kwargs: Any) -> Generator[str, None, None]:
        """Yield the completion in pieces. Closing or dropping the iterator ends the work and frees its blocks."""
        return tasks.run(self._start_stream(prompt, generate_kwargs))

    async def agenerate(self, prompts: Any, settings: Any = None, **generate_kwargs: Any) -> Any:
        """As `generate`. Concurrent calls share one batch, and cancelling one frees its blocks."""
        task, single = self._start(prompts, settings, generate_kwargs)
        (rows,) = [each async for each in self._driver.run(task)]
        return self._results(rows, single)

    async def astream(self, prompt: Prompt, **generate_kwargs: Any) -> AsyncGenerator[str, None]:
        """As `stream`."""

        def task() -> Task[str]:
            yield from self._start_stream(prompt, generate_kwargs)  # loading a model must not hold up the event loop

        async with aclosing(self._driver.run(task())) as pieces:
            async for piece in pieces:
                yield piece

    def __getstate__(self) -> dict[str, Any]:
        """What `datasets` fingerprints and sends to workers: the settings and the weights, but nothing that runs."""
        state = {name: value for name, value in vars(self).items() if name not in RUNNING}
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
        self._grammars: Grammars | None = None
        self._num_mapped = itertools.count()  # numbers the rows of batches that do not come from `datasets`
        self._layout = None  # of the column that a `map` is making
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

    def _encode(
        self, given: Any, column: Any, where: str, template_kwargs: Mapping[str, Any]
    ) -> list[int] | ImagePrompt:
        (model, tokenizer), (prompt, images) = self._load(), take_images(checked(given, where), column, where)
        if not images:
            is_given = self._processor_source is not None
            is_needed = self._tokenizer_source is None and not loading.has_text_form(model)
            if not isinstance(prompt, str) and (is_given or is_needed):
                tokenizer = self._load_processor()
                prompt = [message | {"content": as_parts(message.get("content"))} for message in prompt]
            return encode(tokenizer, prompt, where, template_kwargs)
        if not loading.sees_images(model):
            raise ValueError(
                f"{where} has an image, but {type(unwrap(model)).__name__} takes text alone. Load a vision-language "
                "model, as AutoModelForImageTextToText does"
            )
        processor = self._load_processor()
        if isinstance(prompt, str) and str(getattr(processor, "image_token", None)) not in prompt:
            prompt, _ = take_images([{"role": "user", "content": prompt}], images, where)
        row = ImagePrompt(prompt, images, where, processor, template_kwargs, unwrap(model).dtype)
        row.check()
        return row

    def _row_maker(self, overrides: Mapping[str, Any], rank: int | None = None) -> RowMaker:
        model, tokenizer = self._load(rank)
        if self._grammars is None:
            self._grammars = Grammars(tokenizer)
        shared = merged({**self._generate_kwargs, "chat_template_kwargs": self._chat_template_kwargs}, overrides)
        return RowMaker(Client(model), self._encode, self._grammars, shared)

    def _complete(
        self,
        prompts: list[Any],
        overrides: dict[str, Any],
        settings: list[Any],
        images: list[Any],
        places: Sequence[int],
        rank: int | None = None,
        column: str = "",
    ) -> Task[list[Row]]:
        """A task whose one output is the finished rows."""
        if (self._generate_kwargs | overrides).get("on_error") != "record" and not any(settings):
            for number, prompt in enumerate(prompts):  # before a model is loaded
                checked(prompt, f"row {number}{column}")
        if not prompts:
            yield Output([])
            return
        maker, rows = self._row_maker(overrides, rank), []
        for number, prompt in enumerate(prompts):
            rows.append(maker.make(number, prompt, settings[number], images[number], column, places[number]))
            yield Signal.PAUSE
        with closing(complete_rows(maker.client, rows, len(rows))) as items:
            yield from (item for item in items if not isinstance(item, Row))
        yield Output(rows, maker.client.runtime, maker.client.runtime.last_call.taken)

    def _start(self, prompts: Any, settings: Any, overrides: dict[str, Any]) -> tuple[Task[list[Row]], bool]:
        """Return the task of `generate`, and whether it was given a single prompt."""
        single = is_single(prompts := as_list(prompts))
        prompts, settings = [prompts] if single else prompts, as_list(settings)
        if single and isinstance(settings, Mapping):
            settings = [settings]
        if settings is not None and (not isinstance(settings, list) or len(settings) != len(prompts)):
            raise ValueError(
                f"settings must be a list with a dict or None for each of the {len(prompts)} prompts. Pass those that "
                "all share as keyword arguments"
            )
        nothing, places = [None] * len(prompts), dataset.places_in_map(len(prompts)) or range(len(prompts))
        return self._complete(prompts, overrides, settings or nothing, nothing, places), single

    def _results(self, rows: list[Row], single: bool) -> Any:
        results = []
        for row in rows:
            values = [each if row.settings.has_details else each.text for each in row.completions(self._load()[1])]
            results.append(values if len(values) > 1 else values[0])
        return results[0] if single else results

    def _start_stream(self, prompt: Prompt, overrides: dict[str, Any]) -> Task[str]:
        """Check a stream's arguments now, and return its task."""
        checked(prompt, "the prompt")
        if overrides.get("details") or overrides.get("logprobs") is not None:
            raise ValueError("a stream is text alone: use generate for details or logprobs")
        maker = self._row_maker(overrides | {"on_error": "raise", "logprobs": None})
        row = maker.make(-1, prompt, place=0)
        if maker.setting(row.arguments, "num_beams", 1) > 1 or row.num_samples > 1:
            raise ValueError("a stream is one sequence: use generate for beams or several samples")
        return stream_text(stream_tokens(maker.client, row), self._load()[1])
