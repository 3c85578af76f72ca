"""Resolves settings to `RowParams`. Transformers checks and prepares each distinct value once."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hf_paged.patches.generate.call import eos_tokens, generation_setting
from hf_paged.patches.generate.submitter import Submitter, Template
from hf_paged.patches.model import adapters
from hf_paged.patches.model.inventory import PLAIN
from hf_paged.session import settings as settings_module
from hf_paged.session.grammars import Grammars
from hf_paged.session.matchers import Grammar
from hf_paged.session.settings import Settings

MAX_KEPT = 1024  # distinct settings


class CheckedCall(NamedTuple):
    arguments: dict[str, Any]  # for `generate`; one object for all rows that differ at most in `max_new_tokens`
    template: Template | None = None


KeptCalls = dict[Hashable, CheckedCall]


@dataclass(frozen=True, eq=False)
class RowParams:
    """All the settings of a row but its seed and its `max_new_tokens`."""

    settings: Settings
    num_samples: int
    call: CheckedCall = field(default_factory=lambda: CheckedCall({}))
    num_beams: int = 1
    do_sample: bool = False
    eos: tuple[int, ...] = ()
    grammar: Grammar | None = None
    adapter: str | None = None
    added_tokens: frozenset[int] = frozenset()  # of the tokenizer


class Resolved(NamedTuple):
    params: RowParams
    max_new_tokens: int | None
    seed: int | None  # the row's own


class SharedSettingsError(Exception):
    """Its cause is no row's fault."""


class Resolver:
    """For rows that have some settings in common."""

    def __init__(self, submitter: Submitter, grammars: Grammars, kept: KeptCalls, shared: Mapping[str, Any]) -> None:
        """`kept` outlives this, and so gets only calls whose settings are plain values."""
        self.submitter, self.grammars, self._model = submitter, grammars, submitter.runtime.model
        self._own, self._arguments = settings_module.split(shared)
        self._kept, self._calls, self._params = kept, KeptCalls(), dict[Hashable, RowParams]()
        self.shared = Settings(**self._own)
        self.num_samples = self._setting(self._arguments, "num_return_sequences", 1)
        self._usable: set[str | None] = set()  # adapters
        self._grammar(self.shared, self._arguments), self._adapter(self.shared.adapter)
        if "on_error" in self._own:  # which must not record the same error for each row
            self._call({})

    def resolve(self, given: dict[str, Any]) -> Resolved:
        """`given` are a row's own settings, as `settings.of_row` returns them."""
        limit = given.get("max_new_tokens", self._arguments.get("max_new_tokens"))
        key = _key({name: value for name, value in _without_limit(given).items() if name != "seed"}, [])
        if (params := self._params.get(key)) is None:
            params = _keep(self._params, key, self._resolve_anew(given))
        return Resolved(params, limit, given.get("seed"))

    def _resolve_anew(self, given: dict[str, Any]) -> RowParams:
        own, arguments = settings_module.split({name: value for name, value in given.items() if name != "seed"})
        settings = Settings(**settings_module.merged(self._own, own)) if own else self.shared
        grammar = self._grammar(settings, self._arguments | arguments)
        if grammar is not None and grammar.eos != self._eos(self._arguments | arguments):
            arguments["eos_token_id"] = list(grammar.eos)
        call = self._call_or_blame(arguments)
        setting = functools.partial(self._setting, call.arguments)
        counts = setting("num_return_sequences", 1), call, setting("num_beams", 1)
        eos, adapter = self._eos(call.arguments), self._adapter(settings.adapter)
        return RowParams(
            settings, *counts, bool(setting("do_sample")), eos, grammar, adapter, self.grammars.added_tokens
        )

    def _call_or_blame(self, arguments: dict[str, Any]) -> CheckedCall:
        """If Transformers refuses a row's arguments, name those without which it does not."""
        try:
            return self._call(arguments)
        except Exception as error:
            if not arguments:
                raise SharedSettingsError from error
            culprits = [name for name in arguments if self._passes({n: v for n, v in arguments.items() if n != name})]
            named = ", ".join(f"{name}={arguments[name]!r:.60}" for name in culprits or arguments)
            raise ValueError(f"{named}. {error}") from None

    def _passes(self, arguments: dict[str, Any]) -> bool:
        try:
            self._call(arguments)
        except Exception:
            return False
        return True

    def _call(self, own: dict[str, Any]) -> CheckedCall:
        arguments, objects = _snapshot(self._arguments | own), list[Any]()
        self.submitter.reaches_our_generate(arguments)  # which brings PEFT's generation config to the model
        # Not `vocabulary_size`: some ids index the logits, whose number may differ from the input embeddings'.
        vocab_size = getattr(self._model.config.get_text_config(decoder=True), "vocab_size", None)
        defaults = _key(vars(self._model.generation_config), objects)
        key = _key(_without_limit(arguments), objects), defaults, vocab_size
        if call := self._calls.get(key) or self._kept.get(key):
            return _keep(self._calls, key, call)
        arguments |= {"tokenizer": self.grammars.tokenizer, "return_dict_in_generate": False}
        if self._setting(arguments, "pad_token_id") is None and (eos := self._setting(arguments, "eos_token_id")):
            arguments["pad_token_id"] = eos if isinstance(eos, int) else eos[0]  # as stock does, but with no warning
        call = CheckedCall(arguments, self.submitter.template(arguments))
        if vocab_size:
            settings_module.check_token_ids(arguments, vocab_size)
        # Another thread may have edited the generation config meanwhile.
        if call.template and not objects and defaults == _key(vars(self._model.generation_config), []):
            _keep(self._kept, key, call)
        return _keep(self._calls, key, call)

    def _setting(self, arguments: dict[str, Any], name: str, default: Any = None) -> Any:
        return generation_setting(self._model, arguments, name, default)

    def _eos(self, arguments: dict[str, Any]) -> tuple[int, ...]:
        ids = eos_tokens(self._model, arguments)
        return tuple(token for token in ids if 0 <= token < self.grammars.vocab_size)

    def _grammar(self, settings: Settings, arguments: dict[str, Any]) -> Grammar | None:
        if settings.json_schema is None and settings.regex is None:
            return None
        if not (eos := self._eos(arguments) or tuple({self.grammars.tokenizer.eos_token_id} - {None})):
            raise ValueError("json_schema and regex need a token to end with: set eos_token_id")
        return self.grammars.compile(settings, eos)

    def _adapter(self, name: str | None) -> str | None:
        if name not in self._usable and (reason := adapters.why_unusable(self.submitter.model, name)):
            raise ValueError(reason)
        self._usable.add(name)
        names = (
            () if name is None else adapters.adapter_names(self.submitter.model) or adapters.adapter_names(self._model)
        )
        if name is None or (name == adapters.BASE and not names):
            return None
        if name not in (adapters.BASE, *names):
            known = f"only {', '.join(map(repr, names))}, and {adapters.BASE!r} for none" if names else "none"
            raise ValueError(f"there is no adapter {name!r}: the model has {known}. Load it with load_adapter")
        if not self.submitter.mixes_adapters and adapters.is_merged(self._model):
            raise ValueError(f"adapter is {name!r}, but an adapter is merged into the weights: call unmerge_adapter()")
        self.submitter.mixes_adapters = True
        return name


def _without_limit(settings: dict[str, Any]) -> dict[str, Any]:
    """One valid `max_new_tokens` stands for all."""
    limit = settings.get("max_new_tokens")
    return settings | {"max_new_tokens": 1} if type(limit) is int and limit > 0 else settings


def _snapshot(value: Any) -> Any:
    """A copy of its lists and dicts, which their owner may edit later."""
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    return type(value)(map(_snapshot, value)) if type(value) in (list, tuple) else value


def _key(value: Any, objects: list[Any]) -> Hashable:
    """An object counts by its identity, as its `repr` may leave things out. It is added to `objects`."""
    if type(value) in PLAIN:
        return repr(value)
    if type(value) in (list, tuple, dict):
        return type(value), *(_key(item, objects) for item in (value.items() if type(value) is dict else value))
    objects.append(value)
    return id(value)


def _keep(kept: dict[Hashable, Any], key: Hashable, value: Any) -> Any:
    if len(kept) >= MAX_KEPT and key not in kept:
        kept.clear()
    return kept.setdefault(key, value)
