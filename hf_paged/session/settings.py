"""Reads a row's own settings, and checks those that `generate` does not have."""

import inspect
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, cast

from torch.utils._pytree import tree_leaves
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_paged.session.prompts import as_list

MAX_LOGPROBS = 100
INTEGERS = {"max_new_tokens", "min_new_tokens", "max_length", "min_length", "top_k", "num_beams", "seed", "logprobs"}
INTEGERS |= {"num_return_sequences", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"}
INTEGERS |= {"prompt_lookup_num_tokens", "max_matching_ngram_size"}
REALS = {"temperature", "top_p", "min_p", "typical_p", "repetition_penalty", "length_penalty"}
REALS |= {"presence_penalty", "frequency_penalty", "encoder_repetition_penalty", "max_time", "guidance_scale"}
REALS |= {"top_h", "epsilon_cutoff", "eta_cutoff"}
COUNTS = {"num_beams", "num_return_sequences"}
SHARES = {"top_p", "min_p", "typical_p"}  # Transformers takes one above 1 for "off"
INDEXING = ("bad_words_ids", "sequence_bias", "forced_bos_token_id", "forced_eos_token_id")  # into the logits
TYPES: dict[str, Any] = {
    "do_sample": bool,
    "details": bool,
    "regex": str,
    "adapter": str,
    "chat_template_kwargs": Mapping,
}


@dataclass(frozen=True)
class Settings:
    details: bool = False
    logprobs: int | None = None
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    json_schema: Any = None
    regex: str | None = None
    adapter: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    on_error: str = "raise"

    def __post_init__(self) -> None:
        if self.on_error not in ("raise", "record"):
            raise ValueError(f"on_error is {self.on_error!r:.60}, but it must be 'raise' or 'record'")
        if self.logprobs is not None and not 0 <= self.logprobs <= MAX_LOGPROBS:
            raise ValueError(f"logprobs is {self.logprobs}, but it must be from 0 to {MAX_LOGPROBS}")
        if self.json_schema is not None and self.regex is not None:
            raise ValueError("json_schema and regex are both set: keep one")

    @property
    def has_details(self) -> bool:
        return self.details or self.logprobs is not None


OWN_NAMES = {each.name for each in fields(Settings)}
GRAMMARS = {"json_schema", "regex"}
# All that data may set. Others name code, files or models, as `custom_generate` does.
IN_DATA = {
    *(OWN_NAMES | INTEGERS | REALS),
    *INDEXING,
    *("do_sample", "stop_strings", "early_stopping", "renormalize_logits", "remove_invalid_values"),
    *("eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id"),
    *("suppress_tokens", "begin_suppress_tokens", "exponential_decay_length_penalty"),
}
FOR_TEMPLATES = {"tools", "documents", "add_generation_prompt", "continue_final_message"}


def split(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return those of our own settings that are set, checked, and the arguments for `generate`."""
    own = {name: _typed(name, value) for name, value in given.items() if name in OWN_NAMES and value is not None}
    return own, {name: value for name, value in given.items() if name not in OWN_NAMES}


def merged(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A row's grammar of either kind replaces the shared one, and its template's arguments add to those."""
    result = {name: value for name, value in shared.items() if name not in GRAMMARS or GRAMMARS.isdisjoint(own)} | dict(
        own
    )
    if all(isinstance(each.get("chat_template_kwargs"), Mapping) for each in (shared, own)):
        result["chat_template_kwargs"] = {**shared["chat_template_kwargs"], **own["chat_template_kwargs"]}
    return result


def of_row(given: Any, is_data: bool = False, is_arrow: bool = False) -> dict[str, Any]:
    """A row's settings, less those that are not set. They are a dict, or the JSON of one, which counts as data."""
    if _is_unset(given) or (isinstance(given, str) and not given.strip()):
        return {}
    if isinstance(given, str):
        try:
            given, is_data, is_arrow = json.loads(given), True, False
        except (ValueError, RecursionError) as error:
            raise ValueError(f"its settings are text, but not JSON ({error})") from None
    if not isinstance(given, Mapping):
        raise TypeError(f"its settings are a {type(given).__name__}, but they must be a dict or None")
    given = _without_unset(given) if is_arrow else given
    settings = {name: _typed(name, value) for name, value in given.items() if not _is_unset(value)}
    if is_data:
        _check_data(settings)
    return settings


def _check_data(settings: dict[str, Any]) -> None:
    """Data is never code: it may set only some names, and only to plain values."""
    for name, value in settings.items():
        if name not in IN_DATA:
            raise ValueError(f"{name!r:.60} is not among the settings that a file or a column may hold")
        if not all(isinstance(leaf, str | Real | None) for leaf in tree_leaves(value)):
            raise ValueError(f"{name} holds an object, but a file or a column may hold only numbers and text")
    check_template_variables(settings.get("chat_template_kwargs", {}))


def check_template_variables(names: Iterable[str]) -> None:
    """Refuse the arguments of `apply_chat_template` itself, among which is the template's code."""
    methods = PreTrainedTokenizerBase.apply_chat_template, ProcessorMixin.apply_chat_template
    for name in set(names) - FOR_TEMPLATES:
        if any(name in inspect.signature(method).parameters for method in methods):
            raise ValueError(f"chat_template_kwargs may hold only a template's variables here, and {name} is none")


def check_token_ids(arguments: Mapping[str, Any], vocab_size: int) -> None:
    """Transformers would find such an id only in the step that uses it."""
    for name in INDEXING:
        value = arguments.get(name)
        for token in tree_leaves(list(value) if isinstance(value, Mapping) else value):
            if isinstance(token, Integral) and int(token) >= vocab_size:
                raise ValueError(
                    f"{name} holds the token id {token}, but the model's vocabulary is 0 to {vocab_size - 1}: use the "
                    "model's own tokenizer"
                )


def _without_unset(value: Any) -> Any:
    """Arrow gives every dict in a column the keys of all the others, at any depth, as None."""
    if isinstance(value := as_list(value), Mapping):
        value = {key: _without_unset(item) for key, item in value.items() if not _is_unset(item)}
        if isinstance(value.get("properties"), dict) and isinstance(required := value.get("required"), list):
            own = value["properties"]  # in the order of some other row's
            value["properties"] = {name: own[name] for name in [*required, *own] if name in own}
        return value
    return list(map(_without_unset, value)) if isinstance(value, list) else value


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _typed(name: str, value: Any) -> Any:
    """JSON and Arrow do not keep whole numbers and floats apart, and Transformers insists on each."""
    is_number = isinstance(value, Real) and not isinstance(value, bool) and abs(cast(float, value)) < math.inf
    if name == "seed" and isinstance(value, float) and abs(value) >= 1 << 24:
        raise ValueError(f"seed={value!r} is a float, and may have been rounded: give every row an integer, or JSON")
    if name == "stop_strings" and "" in (value if isinstance(value, list | tuple) else [value]):
        raise ValueError("stop_strings holds an empty string: leave that out")
    if name in COUNTS and is_number and value < 1:
        raise ValueError(f"{name}={value!r} is below 1")
    if name in INTEGERS and is_number and (isinstance(value, Integral) or float(value).is_integer()):
        return int(value)
    if name in SHARES and is_number and not 0 <= value <= 1:
        raise ValueError(f"{name}={value!r} is not between 0 and 1")
    if name in REALS and is_number:
        return float(value)
    wanted = "a whole number" if name in INTEGERS else "a finite number" if name in REALS else None
    if wanted or not isinstance(value, TYPES.get(name, object)):
        raise ValueError(f"{name} is {value!r:.60}, but it must be {wanted or 'a ' + TYPES[name].__name__}")
    return value
