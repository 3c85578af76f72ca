"""A prompt with its settings, from when it is ready to run until it has its completions."""

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from hf_paged.errors import BadRowError, RowError
from hf_paged.patches.generate.row_options import RowOptions
from hf_paged.patches.generate.submission import Sample, Submission
from hf_paged.patches.generate.submitter import Submitter, one_row
from hf_paged.session.images import ImagePrompt
from hf_paged.session.matchers import RowGrammar
from hf_paged.session.params import RowParams
from hf_paged.session.results import Completion, TopLogprob
from hf_paged.session.text import PieceDecoder, StopTexts, TextCursor


@dataclass(eq=False)
class Row:
    params: RowParams
    tokenizer: PreTrainedTokenizerBase
    number: int = 0
    column: str = ""  # follows the number in an error
    prompt: list[int] | ImagePrompt = field(default_factory=list)
    num_prompt_tokens: int = 0
    continues_prompt: bool = False  # its text goes on from a string, and is no answer in a chat
    max_new_tokens: int | None = None
    options: RowOptions | None = None
    grammar: RowGrammar | None = None
    stop: StopTexts | None = None
    # Its outcome
    samples: list[Sample] | None = None
    error: str | None = None
    _tokens: list[int] = field(default_factory=list)  # of a prompt with images
    _processed: dict[str, Any] | None = None

    @property
    def is_done(self) -> bool:
        return self.samples is not None or self.error is not None

    @property
    def arguments(self) -> dict[str, Any]:
        """For `generate`, without the inputs."""
        own = {} if self.max_new_tokens is None else {"max_new_tokens": self.max_new_tokens}
        return self.params.call.arguments | own

    def prompt_tokens(self) -> list[int]:
        """An image is processed for this, and its pixels are kept until the row runs."""
        if isinstance(self.prompt, list):
            return self.prompt
        if not self._tokens:
            self._processed = self.inputs()
            self._tokens = self._processed["input_ids"][0].tolist()
        return self._tokens

    def inputs(self, device: torch.device | str = "cpu") -> dict[str, Any]:
        inputs, self._processed = self._processed if device == "cpu" else None, None
        if inputs is None:
            inputs = one_row(self.prompt, device) if isinstance(self.prompt, list) else self.prompt.inputs(device)
        self.num_prompt_tokens = inputs["input_ids"].shape[1]
        return inputs

    def submit(self, submitter: Submitter) -> Submission | None:
        """Return None if the row needs a slower route."""
        if (template := self.params.call.template) is None or not isinstance(self.prompt, list):
            return submitter.submit(self.inputs() | self.arguments, self.options)
        limit = self.max_new_tokens or template.max_new_tokens
        return submitter.submit_tokens(self.prompt, template, limit, self.options)

    def finish(self, samples: list[Sample]) -> None:
        """A text that is not all that its grammar asks for never ends with "stop"."""
        try:
            if grammar := self.grammar:
                samples = [s if grammar.is_complete(s.tokens) else s._replace(reason="length") for s in samples]
            self.samples = samples
        except ValueError as error:
            self.fail(BadRowError(0, f"cannot go on: {error}"))

    def fail(self, error: Exception) -> None:
        """Record an error, or raise it, as the row's settings say. One of the engine gets the row's own number."""
        if isinstance(error, RowError):
            error = type(error)(self.number, f"{self.column} {error.detail}".lstrip())
        if self.params.settings.on_error == "raise":
            raise error from error.__cause__
        self.error = str(error) or repr(error)

    def cursor(self, keeps_special: bool = False) -> TextCursor:
        """Makes the text of one of its samples, for every front end.

        Some tokenizers drop the space that starts a text. After a string, or under a grammar, that space counts.
        """
        before = self.prompt if self.continues_prompt and isinstance(self.prompt, list) else []
        keeps_special |= bool(self.grammar and self.grammar.starts_with_reasoning)  # such as the one that ends it
        is_constrained = self.grammar is not None and not self.grammar.grammar.openings
        pieces = PieceDecoder(self.tokenizer, before, keeps_special, keeps_space=is_constrained)
        return TextCursor(pieces, self.stop, self.params.eos, self.params.added_tokens, is_constrained)

    def completions(self) -> list[Completion]:
        if self.samples is None:
            return [Completion(None, [], self.num_prompt_tokens, "error", error=self.error)] * self.params.num_samples
        return list(map(self._completion, self.samples))

    def _completion(self, sample: Sample) -> Completion:
        tokens, _, logprobs = sample
        piece, values, best = self.cursor().push(tokens, None, sample.reason), None, None
        if logprobs is not None:
            values = [each.value for each in logprobs]
        if logprobs is not None and self.params.settings.logprobs:
            best = [[self._top_logprob(*pair) for pair in each.best] for each in logprobs]
        return Completion(piece.text, tokens, self.num_prompt_tokens, piece.reason or sample.reason, values, best)

    def _top_logprob(self, token: int, value: float) -> TopLogprob:
        return TopLogprob(token_id=token, token=self.tokenizer.decode([token]), logprob=value)
