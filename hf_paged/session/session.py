"""`Session`: one model and its tokenizer, which it loads and enables on first use."""

import threading
import time
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import aclosing, closing
from functools import cached_property
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from hf_paged.api import enable
from hf_paged.errors import Refusal, UnsupportedError
from hf_paged.fork import call_after_fork, go_serial_if_forked
from hf_paged.patches import compat
from hf_paged.patches.generate import tasks
from hf_paged.patches.generate.call import eos_tokens, generation_setting
from hf_paged.patches.generate.submitter import Submitter
from hf_paged.patches.generate.tasks import Result, Signal, Task
from hf_paged.patches.model.adapters import adapter_names
from hf_paged.patches.model.tokens import vocabulary_size
from hf_paged.patches.route import prepare_model
from hf_paged.patches.runtime import Load, PreparedModel, installed, require_runtime, unwrap
from hf_paged.session import loading
from hf_paged.session.async_driver import AsyncDriver
from hf_paged.session.batch import RowBatch, RowInput
from hf_paged.session.grammars import Grammars
from hf_paged.session.images import ImagePrompt, as_parts, take_images
from hf_paged.session.params import KeptCalls, Resolver
from hf_paged.session.prompts import TokenIds, checked, encode, with_plain_text
from hf_paged.session.row import Row


class Session:
    def __init__(
        self,
        model: PreTrainedModel | str,
        tokenizer: PreTrainedTokenizerBase | str | None = None,
        processor: ProcessorMixin | str | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        paged_options: Mapping[str, Any] | None = None,
        is_private: bool = False,
    ) -> None:
        """Each of the three is an object or a name. A tokenizer with an image processor counts as the processor.

        A model `is_private` if nobody else holds it, as when it is given by name. Its weights then need no watching.
        """
        self._is_private = is_private or isinstance(model, str)
        if processor is None and hasattr(tokenizer, "image_processor"):
            tokenizer, processor = None, tokenizer
        self._model, self._tokenizer, self._processor = model, tokenizer, processor  # as they were given
        self._model_kwargs, self._paged_options = dict(model_kwargs or {}), dict(paged_options or {})
        self._loaded: tuple[Any, PreTrainedTokenizerBase] | None = None
        self._checked: tuple[float, PreparedModel | Refusal | None] = 0.0, None
        self._known: tuple[object, Grammars, KeptCalls] | None = None  # for the tokenizer as it is
        self._driver = AsyncDriver()
        self._renew_locks()
        call_after_fork(self._renew_locks)

    def _renew_locks(self) -> None:
        self._loading, self._checking = threading.Lock(), threading.Lock()

    # The model

    def load(self, rank: int | None = None) -> tuple[Any, PreTrainedTokenizerBase]:
        """With `rank`, a model that was given by name goes to that GPU."""
        go_serial_if_forked()
        with self._loading:
            if self._loaded is None:
                model, tokenizer = self._model, self._tokenizer
                if tokenizer is None and self._processor is not None:
                    tokenizer = self.processor.tokenizer
                tokenizer = loading.load_beside("tokenizer", tokenizer, model, self._model_kwargs)
                if isinstance(model, str):
                    model = loading.load_model(model, self._model_kwargs, rank)
                self._loaded = model, tokenizer
            if installed(unwrap(self._loaded[0])) is None:
                enable(self._loaded[0], **self._paged_options)
                require_runtime(self._loaded[0]).guard.is_private = self._is_private
            return self._loaded

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return (self._loaded or self.load())[1]

    @property
    def base(self) -> PreTrainedModel:
        """The model, without any wrapper such as PEFT's."""
        return unwrap((self._loaded or self.load())[0])

    @cached_property
    def processor(self) -> Any:
        """Loaded only when it is needed: some want packages that text does not."""
        return loading.load_beside("processor", self._processor, self._model, self._model_kwargs)

    @property
    def chat_formatter(self) -> Any:
        """What has the template for a chat with no image: the tokenizer, or the processor."""
        is_needed = self._tokenizer is None and not loading.has_text_form(self.base)
        return self.processor if self._processor is not None or is_needed else loading.with_template(self.tokenizer)

    def set_chat_template(self, template: str) -> None:
        """For a session whose tokenizer is its own."""
        for owner in (self.tokenizer, *([self.processor] if loading.sees_images(self.base) else [])):
            owner.chat_template = template
        try:
            self.chat_formatter.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
        except Exception as error:
            raise ValueError(f"the chat template cannot render a chat: {error}") from None

    def warm_up(self) -> None:
        """Probe the model and compile its kernels now, and not in the first request."""
        prepared = prepare_model(runtime := require_runtime(self.load()[0]))
        if isinstance(prepared, Refusal) and (option := runtime.options.lossy):
            raise UnsupportedError(f"{option} cannot be honoured, as {prepared.reason}. Or drop {option}")

    @property
    def context_length(self) -> int | None:
        return getattr(self.base.config.get_text_config(decoder=True), "max_position_embeddings", None)

    @property
    def vocabulary_size(self) -> int:
        return vocabulary_size(self.base)

    @property
    def adapter_names(self) -> list[str]:
        return list(adapter_names(self.base))

    @property
    def response_template(self) -> dict[str, Any] | None:
        return compat.response_template(self.tokenizer, self.base.config)

    @property
    def eos_tokens(self) -> list[int]:
        return eos_tokens(self.base, {})

    def response_parser(self, template: dict[str, Any], prefix: list[int], tools: list[Any]) -> tuple[Any, bool]:
        """Return Transformers' parser, and whether it takes token ids in place of text."""
        return compat.response_parser(self.tokenizer, template, prefix, tools)

    def stalled_seconds(self) -> float:
        """For how long async calls have waited for a step that has not ended."""
        return self._driver.stalled_seconds()

    def default(self, name: str, otherwise: Any = None) -> Any:
        """A setting of the model's generation config."""
        return generation_setting(self.base, {}, name, otherwise)

    def glance(self) -> Load:
        return require_runtime(self.base).glance()

    # Its work

    def batch(
        self,
        shared: Mapping[str, Any],
        rank: int | None = None,
        mixes_adapters: bool = False,
        arrived_at: float | None = None,
        cache_salt: bytes = b"",
    ) -> RowBatch:
        """For the rows of one call, job or request. A fault of their `shared` settings is raised at once.

        With `mixes_adapters`, rows with no adapter of their own share steps with those that have one. Callers that say
        when they `arrived_at` share any check for a changed model that began later. Rows share prefixes only
        with those of the same `cache_salt`.
        """
        model, prepared = self.load(rank)[0], None
        if arrived_at is not None:
            with self._checking:
                if self._checked[0] <= arrived_at:
                    self._checked = time.monotonic(), prepare_model(require_runtime(model))
                prepared = self._checked[1]
        submitter = Submitter(model, prepared)
        submitter.mixes_adapters, submitter.cache_salt = mixes_adapters, cache_salt
        return RowBatch(Resolver(submitter, *self._for_tokenizer(), shared), self._encode, self._driver)

    def complete(self, inputs: Sequence[RowInput], shared: Mapping[str, Any], rank: int | None = None) -> list[Row]:
        (rows,) = tasks.run(self._complete(inputs, shared, rank))
        return rows

    async def acomplete(self, inputs: Sequence[RowInput], shared: Mapping[str, Any]) -> list[Row]:
        (rows,) = [each async for each in self._driver.run(self._complete(inputs, shared, None))]
        return rows

    def stream_text(self, prompt: Any, shared: Mapping[str, Any]) -> Generator[str, None, None]:
        """The arguments are checked now. Nothing is computed but what is read."""
        return tasks.run(self._start_text(prompt, shared))

    async def astream_text(self, prompt: Any, shared: Mapping[str, Any]) -> AsyncGenerator[str, None]:
        def task() -> Task[str]:
            yield from self._start_text(prompt, shared)  # loading a model must not hold up the event loop

        async with aclosing(self._driver.run(task())) as pieces:
            async for piece in pieces:
                yield piece

    def _complete(self, inputs: Sequence[RowInput], shared: Mapping[str, Any], rank: int | None) -> Task[list[Row]]:
        if shared.get("on_error") != "record" and not any(each.settings for each in inputs):
            for each in inputs:  # before a model is loaded
                checked(each.prompt, each.name)
        if not inputs:
            yield Result([])
            return
        batch, rows = self.batch(shared, rank), []
        for each in inputs:
            rows.append(batch.make(each))
            yield Signal.PAUSE
        with closing(batch.completing(rows, len(rows))) as items:
            yield from (item for item in items if not isinstance(item, Result))
        runtime = require_runtime(self.base)
        yield Result(rows, runtime, runtime.last_call.taken)

    def _start_text(self, prompt: Any, shared: Mapping[str, Any]) -> Task[str]:
        given = RowInput(None, prompt)
        checked(prompt, given.name)
        batch = self.batch({**shared, "on_error": "raise", "logprobs": None})
        row = batch.make(given)
        if row.params.num_beams > 1 or row.params.num_samples > 1:
            raise ValueError("a stream is one sequence: use generate for beams or several samples")
        return batch.stream([row]).texts()

    def _for_tokenizer(self) -> tuple[Grammars, KeptCalls]:
        """Both start afresh when it gets new tokens. Those are quick to list, and its whole length is not."""
        tokenizer = self.tokenizer
        added = frozenset(getattr(tokenizer, "added_tokens_decoder", ())), tuple(tokenizer.all_special_ids)
        if (known := self._known) is None or known[0] != added:
            known = self._known = added, Grammars(tokenizer), KeptCalls()
        return known[1], known[2]

    def _encode(self, given: RowInput, template_kwargs: Mapping[str, Any]) -> list[int] | ImagePrompt:
        if isinstance(given.prompt, TokenIds):
            return list(given.prompt)
        where, model = given.name, self.base
        prompt, images = take_images(checked(given.prompt, where), given.images, where)
        if isinstance(prompt, str) and not images:
            return encode(self.tokenizer, prompt, where, template_kwargs)
        if not isinstance(prompt, str) and not images:
            if (formatter := self.chat_formatter) is self.tokenizer:
                return encode(formatter, with_plain_text(prompt), where, template_kwargs)
            chat = [message | {"content": as_parts(message.get("content"))} for message in prompt]
            return encode(formatter, chat, where, template_kwargs)
        if not loading.sees_images(model):
            raise ValueError(
                f"{where} has an image, but {type(model).__name__} takes text alone. Load a vision-language model, as "
                "AutoModelForImageTextToText does"
            )
        if isinstance(prompt, str) and str(getattr(self.processor, "image_token", None)) not in prompt:
            prompt, _ = take_images([{"role": "user", "content": prompt}], images, where)
        row = ImagePrompt(prompt, images, where, self.processor, template_kwargs, model.dtype)
        row.check()
        return row
