"""Makes a prompt and its settings into a row that is ready to run. All that can be wrong with it is found here."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_map

from hf_paged.errors import BadRowError, RowError
from hf_paged.patches.generate.batching import Client
from hf_paged.patches.generate.continuous import Sample
from hf_paged.patches.generate.entry import prepare_call
from hf_paged.patches.generate.extras import Extras
from hf_paged.patches.generate.stock_loop import generation_setting
from hf_paged.patches.model import adapters
from hf_paged.patches.model.inventory import PLAIN
from hf_paged.patches.route import refuse_early
from hf_paged.patches.runtime import PreparedModel
from hf_paged.text import settings as settings_module
from hf_paged.text.grammars import Grammars, is_complete
from hf_paged.text.images import ImagePrompt
from hf_paged.text.prompts import decode
from hf_paged.text.results import Completion, TopLogprob
from hf_paged.text.settings import Settings

MAX_REMEMBERED = 1024  # different settings for `generate`
# Of a prompt, its images, its name in an error, and the arguments of the chat template.
Encode = Callable[[Any, Any, str, Mapping[str, Any]], list[int] | ImagePrompt]


@dataclass(eq=False)
class Row:
    prompt: list[int] | ImagePrompt = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)  # for `generate`; one object for rows with the same
    extras: Extras | None = None
    settings: Settings = field(default_factory=Settings)
    number: int = 0
    column: str = ""  # follows the number in an error
    num_samples: int = 1
    # Its outcome
    num_prompt_tokens: int = 0
    samples: list[Sample] | None = None
    error: str | None = None

    @property
    def is_done(self) -> bool:
        return self.samples is not None or self.error is not None

    def inputs(self, device: torch.device | str = "cpu") -> dict[str, Any]:
        inputs = one_row(self.prompt, device) if isinstance(self.prompt, list) else self.prompt.inputs(device)
        self.num_prompt_tokens = inputs["input_ids"].shape[1]
        return inputs

    def finish(self, samples: list[Sample]) -> None:
        try:
            if self.extras and self.extras.grammar:
                grammar = self.extras.grammar
                samples = [s if is_complete(grammar, s.tokens) else s._replace(reason="length") for s in samples]
            self.samples = samples
        except ValueError as error:
            self.fail(BadRowError(0, f"cannot go on: {error}"))

    def fail(self, error: Exception) -> None:
        """Record an error, or raise it, as the row's settings say. One of the engine gets the row's own number."""
        if isinstance(error, RowError):
            error = type(error)(self.number, f"{self.column} {error.detail}".lstrip())
        if self.settings.on_error == "raise":
            raise error from error.__cause__
        self.error = str(error) or repr(error)

    def completions(self, tokenizer: Any) -> list[Completion]:
        if self.samples is None:
            return [Completion(None, [], self.num_prompt_tokens, "error", error=self.error)] * self.num_samples
        completions = []
        for tokens, reason, logprobs in self.samples:
            values, best = None if logprobs is None else [each.value for each in logprobs], None
            if logprobs is not None and self.settings.logprobs:
                best = [
                    [TopLogprob(token_id=t, token=tokenizer.decode([t]), logprob=v) for t, v in e.best]
                    for e in logprobs
                ]
            completions.append(
                Completion(decode(tokenizer, tokens), tokens, self.num_prompt_tokens, reason, values, best)
            )
        return completions


def one_row(prompt: list[int], device: torch.device | str = "cpu") -> dict[str, Any]:
    input_ids = torch.tensor([prompt], device=device)
    return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}


class RowMaker:
    """For the rows of one call or job. A fault of the shared settings is raised at once, as no row is to blame."""

    def __init__(self, client: Client, encode: Encode, grammars: Grammars, shared: Mapping[str, Any]) -> None:
        self.client, self.encode, self.grammars = client, encode, grammars
        self._own, self._arguments = settings_module.split(shared)
        self._shared, self._known = Settings(**self._own), {"{}": self._completed({})}
        self._extras(self._shared, self._known["{}"], 0)
        if "on_error" in self._own:
            self._try(self._known["{}"])

    def make(
        self,
        number: int,
        prompt: Any,
        given: Any = None,
        images: Any = None,
        column: str = "",
        place: int | None = None,
    ) -> Row:
        """`place` is the row's among all of a dataset, and decides its stream under a shared seed."""
        where = f"row {number}{column}" if number >= 0 else "the prompt"
        row = Row(settings=self._shared, number=max(number, 0), column=column)
        row.num_samples = self.setting(self._known["{}"], "num_return_sequences", 1)
        try:
            try:
                self._configure(row, given, number if place is None else place)
            except (ValueError, TypeError) as error:
                raise ValueError(f"{where} has a bad setting: {error}") from None
            row.prompt = self.encode(prompt, images, where, row.settings.chat_template_kwargs)
            if isinstance(row.prompt, list):
                row.num_prompt_tokens = len(row.prompt)
                if isinstance(prepared := self.client.prepared(may_mix=False), PreparedModel):
                    prepared.engine.check_rows(prepared.packed, [row.prompt])
        except (ValueError, TypeError, RowError) as error:
            row.fail(error)
        return row

    def failed(self, number: int, detail: str) -> Row:
        """Return a row that could not even be read, or raise its error."""
        num_samples = self.setting(self._known["{}"], "num_return_sequences", 1)
        row = Row(settings=self._shared, number=number, num_samples=num_samples)
        row.fail(BadRowError(number, detail))
        return row

    def setting(self, arguments: dict[str, Any], name: str, default: Any = None) -> Any:
        return generation_setting(self.client.runtime.model, arguments, name, default)

    def _configure(self, row: Row, given: Any, place: int) -> None:
        if isinstance(given, Mapping) and given.get("on_error") in ("raise", "record"):  # also for its other settings
            row.settings = Settings(details=self._shared.has_details, on_error=given["on_error"])
        own, arguments = settings_module.split(settings_module.of_row(given, bool(row.column)))
        row.settings = Settings(**settings_module.merged(self._own, own)) if own else self._shared
        row.arguments = self._known.get(key := _key(arguments)) or self._checked(arguments)
        if len(self._known) < MAX_REMEMBERED:
            self._known[key] = row.arguments
        row.num_samples = self.setting(row.arguments, "num_return_sequences", 1)
        row.extras = self._extras(row.settings, row.arguments, None if "seed" in own else place)
        if row.extras and row.extras.grammar and not self.eos(row.arguments):
            row.arguments = row.arguments | {"eos_token_id": self.grammars.tokenizer.eos_token_id}

    def _completed(self, arguments: dict[str, Any]) -> dict[str, Any]:
        result = self._arguments | arguments | {"tokenizer": self.grammars.tokenizer, "return_dict_in_generate": False}
        if self.setting(result, "pad_token_id") is None and (eos := self.setting(result, "eos_token_id")):
            result["pad_token_id"] = eos if isinstance(eos, int) else eos[0]  # as stock does, but with no warning
        return result

    def _checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Have Transformers check a row's arguments. If it fails, name those without which it does not."""
        try:
            return self._try(self._completed(arguments))
        except Exception as error:
            culprits = [name for name in arguments if self._passes({n: v for n, v in arguments.items() if n != name})]
            named = ", ".join(f"{name}={arguments[name]!r:.60}" for name in culprits or arguments)
            raise ValueError(f"{named}. {error}") from None

    def _passes(self, arguments: dict[str, Any]) -> bool:
        try:
            self._try(self._completed(arguments))
        except Exception:
            return False
        return True

    def _try(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A call that only stock can prepare is checked when it runs."""
        call, runtime = one_row([0]) | arguments, self.client.runtime
        is_plain = "streamer" not in call and self.client.reaches_our_generate(call)
        if is_plain and not refuse_early(runtime, call, False):
            prepare_call(runtime, (), call, on_host=True)
        # Not `vocabulary_size`: these ids index the logits, whose number may differ from the input embeddings'.
        if vocab_size := getattr(runtime.model.config.get_text_config(decoder=True), "vocab_size", None):
            settings_module.check_token_ids(arguments, vocab_size)
        return arguments

    def eos(self, arguments: dict[str, Any]) -> tuple[int, ...]:
        ids = torch.as_tensor(self.setting(arguments, "eos_token_id", []), device="cpu").flatten().tolist()
        return tuple(token for token in ids if 0 <= token < len(self.grammars.tokenizer))

    def _extras(self, settings: Settings, arguments: dict[str, Any], place: int | None) -> Extras | None:
        """With no `place`, the seed is the row's own."""
        seed = grammar = None
        if settings.seed is not None and self.setting(arguments, "do_sample"):
            seed = int.from_bytes(hashlib.sha256(repr((settings.seed, place)).encode()).digest()[:8]) >> 2
        if settings.json_schema is not None or settings.regex is not None:
            if not (eos := self.eos(arguments) or tuple({self.grammars.tokenizer.eos_token_id} - {None})):
                raise ValueError("json_schema and regex need a token to end with: set eos_token_id")
            grammar = self.grammars.matcher(settings, eos)
        adapter = self._adapter(settings.adapter)
        penalties = settings.presence_penalty, settings.frequency_penalty
        extras = Extras(seed, settings.logprobs, *penalties, grammar, adapter=adapter)
        return None if extras == Extras() else extras

    def _adapter(self, name: str | None) -> str | None:
        model = self.client.runtime.model
        names = adapters.adapter_names(model)
        if name is None or (name == adapters.BASE and not names):
            return None
        if name not in (adapters.BASE, *names):
            known = f"only {', '.join(map(repr, names))}, and {adapters.BASE!r} for none" if names else "none"
            raise ValueError(f"there is no adapter {name!r}: the model has {known}. Load it with load_adapter")
        if not self.client.mixes_adapters and adapters.is_merged(model):
            raise ValueError(f"adapter is {name!r}, but an adapter is merged into the weights: call unmerge_adapter()")
        self.client.mixes_adapters = True
        return name


def _key(arguments: dict[str, Any]) -> str:
    """An object counts by its identity, as its `repr` may leave things out."""
    return repr(
        {name: tree_map(lambda x: x if type(x) in PLAIN else id(x), value) for name, value in arguments.items()}
    )
