"""Makes a row's prompt and settings of its fields."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hf_paged.jobs.records import JobError, NoValue, as_text, find_column, to_json
from hf_paged.jobs.tables import no_column
from hf_paged.session.prompts import MAX_PROMPT, text_size
from hf_paged.session.settings import of_row

CHAT_COLUMNS = ("messages", "conversations")
DEFAULT_COLUMNS = ("prompt", *CHAT_COLUMNS)
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}
SHAREGPT_ROLES |= {role: role for role in ("system", "user", "assistant", "tool")}
TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
CHAT_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value|name)["']""")
SAVE_CHATS = "From pandas, save chats with to_json(orient='records', lines=True)"
SAMPLING_ONLY = ("top_k", "top_p", "min_p")
BRACES = "For a brace itself, write {{ or }}"


@dataclass(frozen=True)
class Prompts:
    """The options of a job that say what is made of a row. Its fields have the names of the command's arguments."""

    input_column: str | None = None
    template: str | None = None
    settings_column: str | None = None
    image_column: str | None = None
    chat: bool = False
    system: str | None = None
    final_answer: str | None = None

    @cached_property
    def columns(self) -> list[str]:
        """Those that a prompt may come from."""
        if self.template is None:
            return [self.input_column] if self.input_column else list(DEFAULT_COLUMNS)
        if self.input_column:
            raise JobError("--template and --input-column each say where the prompts come from: keep one")
        parts = list(TEMPLATE_PART.finditer(self.template))
        if any(len(part[0]) == 1 for part in parts):
            raise JobError(f"--template has a brace that encloses no column's name. {BRACES}")
        if not (names := [part[1] for part in parts if part[1] is not None]):
            raise JobError("--template names no column: put one in braces, as in 'Translate: {text}'")
        return list(dict.fromkeys(names))

    @property
    def sources(self) -> list[str]:
        """All the columns that an answer depends on."""
        return [*self.columns, *filter(None, (self.settings_column, self.image_column))]

    def check_columns(self, path: Path, names: Collection[str]) -> None:
        """`names` are those of all the rows."""
        missing, known = [name for name in self.columns if not find_column(name, names)], f"{list(names)!r:.300}"
        if self.template is not None and missing:
            raise JobError(f"--template names {missing[0]!r}, but {path} has only the columns {known}. {BRACES}")
        if missing == self.columns:
            raise no_column(path, self.columns, list(names))
        for column in (self.settings_column, self.image_column):
            if column is not None and column not in names:
                raise JobError(f"{path} has no column {column!r}, only {known}")

    def read(self, number: int, fields: dict[str, Any], is_table: bool, is_arrow: bool) -> tuple[Any, dict[str, Any]]:
        """Return a row's prompt and settings. A `ValueError` fails that row; one that is ambiguous stops the job."""
        prompt = self._of_column(number, fields, is_table) if self.template is None else self._of_template(fields)
        if (size := text_size(prompt)) > MAX_PROMPT:
            raise ValueError(f"has a prompt of {size:,} characters, and the limit is {MAX_PROMPT:,}")
        try:
            given = json.loads(to_json(fields.get(self.settings_column or "")))
            settings = with_sampling(of_row(given, is_data=True, is_arrow=is_arrow))
        except (ValueError, TypeError) as error:
            raise ValueError(f"has a bad setting: {error}") from None
        settings.pop("on_error", None)  # which is the job's to say
        if isinstance(prompt, str) and (self.chat or self.system):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list) and prompt:
            prompt = list(map(_of_sharegpt, prompt))
            if "continue_final_message" not in settings.get("chat_template_kwargs", ()):
                prompt = self._without_answer(number, prompt)
            prompt = [{"role": "system", "content": self.system}, *prompt] if self.system else prompt
        return prompt, settings

    def _of_column(self, number: int, fields: dict[str, Any], is_table: bool) -> Any:
        columns = list(filter(None, (find_column(name, fields) for name in self.columns)))
        filled = [name for name in columns if fields[name] not in (None, "", [])]
        if len(filled) > 1:
            raise JobError(
                f"row {number} has both {filled[0]!r} and {filled[1]!r}: name the one to complete with --input-column"
            )
        prompt = fields[column] if (column := next(iter(filled + columns), "")) else None
        if prompt is None or (is_table and not str(prompt).strip()):
            raise ValueError(f"has no {column or 'prompt'}")
        if isinstance(prompt, NoValue):
            raise ValueError(prompt.fault(column))
        is_chat_column = find_column(column, CHAT_COLUMNS) is not None
        if isinstance(prompt, str) and (is_chat_column or is_table) and CHAT_START.match(prompt):
            try:
                return json.loads(prompt)
            except (ValueError, RecursionError) as error:
                raise ValueError(f"has a chat in {column} that is not JSON ({error}). {SAVE_CHATS}") from None
        if isinstance(prompt, str) and is_chat_column and is_table:
            raise ValueError(f"has {column} that are no list of messages in JSON. {SAVE_CHATS}")
        return str(prompt) if is_table else prompt

    def _of_template(self, fields: dict[str, Any]) -> str:
        def filled(part: re.Match[str]) -> str:
            if part[1] is None:
                return part[0][0]
            value = fields[column] if (column := find_column(part[1], fields)) else None
            if value is None or value != value:
                raise ValueError(f"has no {part[1]}")
            if isinstance(value, NoValue):
                raise ValueError(value.fault(part[1]))
            return to_json(value) if isinstance(value, int | float | list | dict) else as_text(value)

        return TEMPLATE_PART.sub(filled, self.template or "")

    def _without_answer(self, number: int, chat: list[Any]) -> list[Any]:
        if self.final_answer == "continue" or not _is_answer(chat[-1]):
            return chat
        if self.final_answer is None:
            raise JobError(
                f"the chat of row {number} ends with an assistant's message. If that is a reference answer, pass "
                "--final-answer replace for a new one. If it is the start of the answer, pass --final-answer continue"
            )
        while chat and _is_answer(chat[-1]):
            chat = chat[:-1]
        if not chat:
            raise ValueError("has only an assistant's messages, and so nothing to answer")
        return chat


def with_sampling(settings: dict[str, Any]) -> dict[str, Any]:
    """In a job, a temperature above 0 samples, and one of 0 does not."""
    if settings.get("temperature") == 0:
        return settings | {"do_sample": False, "temperature": 1.0}
    return {"do_sample": True} | settings if "temperature" in settings else settings


def lacks_temperature(settings: Mapping[str, Any]) -> str | None:
    """Name a setting that would have no effect, as nothing says whether to sample."""
    is_said = "temperature" in settings or settings.get("do_sample")
    return None if is_said else next((name for name in SAMPLING_ONLY if name in settings), None)


def _is_answer(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") == "assistant"


def _of_sharegpt(turn: Any) -> Any:
    if not isinstance(turn, dict) or turn.get("role") or "from" not in turn:
        return turn
    if (role := SHAREGPT_ROLES.get(str(turn["from"]).lower())) is None:
        raise ValueError(f"has a turn from {turn['from']!r:.60}, which is none of {', '.join(SHAREGPT_ROLES)}")
    return {"role": role, "content": turn.get("value")}
