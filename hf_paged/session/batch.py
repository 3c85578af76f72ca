"""The rows of one call, job or request: they are made, checked and run here."""

import bisect
import hashlib
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, NamedTuple

from hf_paged.errors import BadRowError, Refusal, RowError
from hf_paged.patches.generate import tasks
from hf_paged.patches.generate.row_options import RowOptions
from hf_paged.patches.generate.tasks import Task
from hf_paged.patches.runtime import PreparedModel
from hf_paged.session import settings as settings_module
from hf_paged.session.async_driver import AsyncDriver
from hf_paged.session.images import ImagePrompt
from hf_paged.session.ordered import complete_in_order
from hf_paged.session.params import Resolver, RowParams, SharedSettingsError
from hf_paged.session.prompts import TokenIds
from hf_paged.session.results import Score
from hf_paged.session.row import Row
from hf_paged.session.scoring import Pair, model_for_scoring, score_pairs
from hf_paged.session.settings import Settings
from hf_paged.session.stream import Stream
from hf_paged.session.text import StopTexts


class RowInput(NamedTuple):
    """A row as a front end has it."""

    number: int | None  # None for the only prompt
    prompt: Any  # a string, a chat or `TokenIds`
    settings: Any = None  # its own: a dict, or the JSON of one
    images: Any = None
    column: str = ""  # follows the number in an error
    place: int | None = None  # among all rows of a dataset, if that is not its number. It decides the row's samples
    stop: StopTexts | None = None

    @property
    def name(self) -> str:
        return "the prompt" if self.number is None else f"row {self.number}{self.column}"


Encode = Callable[[RowInput, Mapping[str, Any]], list[int] | ImagePrompt]  # with the arguments of a chat template


class RowBatch:
    """Its rows have one owner, so together they get one share of the engine."""

    def __init__(self, resolver: Resolver, encode: Encode, driver: AsyncDriver) -> None:
        self._resolver, self._encode, self._driver = resolver, encode, driver
        self._submitter, self._tokenizer = resolver.submitter, resolver.grammars.tokenizer

    @property
    def is_on_kernels(self) -> bool:
        return isinstance(self._submitter.prepared(), PreparedModel)

    def make(self, given: RowInput) -> Row:
        """All that can be wrong with a row is found here, and raised or recorded as its settings say."""
        row = self._blank(given.number or 0, given.column, given.settings)
        try:
            try:
                own = settings_module.of_row(given.settings, is_data=bool(given.column), is_arrow=bool(given.column))
                row.params, row.max_new_tokens, seed = self._resolver.resolve(own)
            except (ValueError, TypeError) as error:
                raise ValueError(f"{given.name} has a bad setting: {error}") from None
            row.prompt = self._encode(given, row.params.settings.chat_template_kwargs)
            self._add_options(row, given, seed)
            if isinstance(row.prompt, list):
                row.num_prompt_tokens = len(row.prompt)
                if isinstance(prepared := self._submitter.prepared(may_mix=False), PreparedModel):
                    prepared.engine.check_rows(prepared.packed, [row.prompt])
        except (ValueError, TypeError, RowError) as error:
            row.fail(error)
        except SharedSettingsError as error:
            raise error.__cause__ or error from None
        return row

    def failed(self, number: int, detail: str) -> Row:
        """Return a row that could not even be read, or raise its error."""
        row = self._blank(number)
        row.fail(BadRowError(number, detail))
        return row

    def longest(self, prompt_len: int, context: int) -> int:
        """The length to which a row can grow: within the context, the pool, and the limits of its route."""
        if not isinstance(prepared := self._submitter.prepared(may_mix=False), PreparedModel):
            return context
        capacity = prepared.engine.runner.capacity
        end = bisect.bisect(range(1, context + 1), False, key=lambda length: capacity.refusal(0, length) is not None)
        return min([end, *(limit for limit in prepared.packed.limits if limit > prompt_len)])

    def map(self, rows: Iterable[Row], total: int, is_long: bool = False) -> Generator[Row, None, None]:
        """Yield each row in its order once it is done. Rows are read only somewhat ahead of those that run.

        Those that need a slower route run together at the end, or if the run `is_long`, a batch at a time.
        """
        return tasks.run(self.completing(rows, total, is_long))

    def completing(self, rows: Iterable[Row], total: int, is_long: bool = False) -> Task[Row]:
        window = self._submitter.runtime.options.running_limit if is_long else None
        return complete_in_order(self._submitter, rows, total, window)

    def stream(self, rows: list[Row], is_incremental: bool = True, scores_prompts: int | None = None) -> Stream:
        for row in rows:  # now, so that the engine's thread finds it done
            if template := row.params.call.template:
                self._submitter.plan(template, row.options)
        return Stream(self._submitter, self._driver, rows, is_incremental, scores_prompts)

    def can_score(self, pairs: list[Pair]) -> bool:
        """On the kernels. `score` takes any."""
        return not isinstance(model_for_scoring(self._submitter, pairs), Refusal)

    def score(self, pairs: list[Pair], adapter: str | None = None) -> list[Score]:
        (scores,) = tasks.run(score_pairs(self._submitter, pairs, adapter))
        return scores

    def _blank(self, number: int, column: str = "", given: Any = None) -> Row:
        settings = self._resolver.shared
        if isinstance(given, Mapping) and given.get("on_error") in ("raise", "record"):  # also for its other settings
            settings = Settings(details=settings.has_details, on_error=given["on_error"])
        return Row(RowParams(settings, self._resolver.num_samples), self._tokenizer, number, column)

    def _add_options(self, row: Row, given: RowInput, own_seed: int | None) -> None:
        params, settings, seed = row.params, row.params.settings, None
        if params.do_sample and (own_seed is not None or settings.seed is not None):
            place = row.number if given.place is None else given.place
            source = (settings.seed, place) if own_seed is None else (own_seed, None)
            seed = int.from_bytes(hashlib.sha256(repr(source).encode()).digest()[:8]) >> 2
        is_seq2seq = self._submitter.runtime.model.config.is_encoder_decoder
        row.continues_prompt = isinstance(given.prompt, str | TokenIds) and not is_seq2seq
        row.grammar = params.grammar.after(row.prompt_tokens()) if params.grammar else None
        row.stop = given.stop
        penalties = settings.presence_penalty, settings.frequency_penalty
        options = RowOptions(seed, settings.logprobs, *penalties, row.grammar, given.stop, params.adapter)
        row.options = None if options == RowOptions() else options
