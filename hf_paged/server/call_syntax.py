"""Learns how a model writes tool calls, from what its templates make of trial ones."""

import operator
import re
from collections.abc import Callable, Collection
from itertools import takewhile
from typing import Any

from hf_paged.server.control_tokens import ControlTokens
from hf_paged.server.forms import in_form
from hf_paged.server.templates import FUNCTION, KEY, TRIAL_TOOLS, VALUE, Template, calling, turn
from hf_paged.session.calls import PLAIN_CALL, CallSyntax

ARGUMENTS = re.compile(rf'\{{\s*"{KEY}":\s*"{VALUE}"\s*\}}')
TAG = re.compile(r"<[^<>=\"\n]+>|\[[A-Z_]+\]|<\w+ (?=name=)")


def learn_syntax(
    template: Template, control: ControlTokens, ends: Collection[str], field: Any, is_parsed: Callable[[str], bool]
) -> CallSyntax | None:
    """`ends` end a turn. `field` is the response template's for calls, if `is_parsed` can find a call in a text."""
    single, double = (_written_calls(template, control, ends, count) for count in (1, 2))
    if field and not (single and is_parsed(single)):
        opening, closing = (_literal(field.get(name)) for name in ("open", "close"))
        if opening:
            single = opening + PLAIN_CALL.written(FUNCTION, f'{{"{KEY}": "{VALUE}"}}') + closing
            double = single * 2 if closing else None
    if not single or not (start := single.partition(FUNCTION)[0].lstrip()):
        return None
    # What any turn may have opens no call.
    usual = template.try_rendering(in_form([turn("user"), turn("assistant")], template.for_tools, None), {}) or ""
    tags = [tag for tag in (*control.split(start), *TAG.findall(start)) if len(tag) > 1 and tag not in usual]
    tag = min(tags, key=start.index, default=None)
    start = start[start.index(tag) :] if tag else start
    between, *end = ARGUMENTS.split(single.partition(FUNCTION)[2])
    if len(end) != 1 or single.count(FUNCTION) > 1:
        # Only JSON can be held to a schema. So after the model's own tag, its call goes on in that.
        last = tag and re.search(r"(</[^<>]+>|<[\w|]*call[\w|]*>)$", single)
        closing = last[0] if last else ""
        own = f"{tag}{PLAIN_CALL.start}", PLAIN_CALL.between, PLAIN_CALL.end + closing
        return CallSyntax(*own, own[2] + own[0] if closing else None, tag) if tag else None
    parts = ARGUMENTS.split(double or "")
    separator = parts[1].removesuffix(FUNCTION + between) if len(parts) == 3 else FUNCTION
    return CallSyntax(start, between, end[0], None if FUNCTION in separator else separator, tag)


def _written_calls(template: Template, control: ControlTokens, ends: Collection[str], count: int) -> str | None:
    """What an assistant's turn with so many calls has, that one with only text has not."""
    form = template.for_tools._replace(tools_as_text=False)
    arguments = {} if template.for_tools.tools_as_text else {"tools": TRIAL_TOOLS}
    texts = [
        template.try_rendering(in_form([turn("user", "zqaskedqz"), answer], form, None), arguments) or ""
        for answer in (calling(count), turn("assistant", "Zq"))
    ]
    calls, plain = (control.split(text.rpartition("zqaskedqz")[2]) for text in texts)
    if form.calls == "text" or not plain:
        return None
    calls = calls[_count_alike(calls, plain) :]
    text = "".join(calls[: len(calls) - _count_alike(calls[::-1], plain[::-1])])
    ending = "".join(plain).rpartition("Zq")[2]
    if ending and not "".join(calls).endswith(ending):  # the two only happen to end alike
        text = "".join(calls)
    text = re.split("|".join(map(re.escape, ends)) or "(?!)", text)[0].rstrip()
    return text if text.count(FUNCTION) >= count else None


def _count_alike(first: list[str], second: list[str]) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))


def _literal(given: Any) -> str:
    return str(given[0] if isinstance(given, list) else given or "")
