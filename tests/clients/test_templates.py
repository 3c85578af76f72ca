"""On every real template that TRL ships, all of a chat reaches the prompt, or the request is refused by name."""

import functools
import re
from collections import Counter
from pathlib import Path

import pytest

pytest.importorskip("trl")

import trl
from tokenizers import AddedToken
from trl.chat_template_utils import add_response_schema

from hf_paged.server.chats import Chats
from hf_paged.server.protocol import ApiError, ChatBody, validated
from hf_paged.session import Session
from tests.support.models import byte_tokenizer, text_model

TEMPLATES = {path.stem: path for path in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts", "parameters": PARAMETERS}}]


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def calls(*cities):
    return [
        {"id": f"call_{c}_0123", "function": {"name": "weather", "arguments": f'{{"city": "{c}"}}'}} for c in cities
    ]


def result(city, text):
    return said("tool", text, tool_call_id=f"call_{city}_0123")


CHATS = {
    "one call": [
        said("system", "Terse"),
        said("user", "Rain?"),
        said("assistant", None, tool_calls=calls("Oslo")),
        result("Oslo", "Sleet"),
    ],
    "all at once": [
        said("developer", "Terse"),
        said("system", "Kindly"),
        said("user", "Rain?", name="Kari"),
        said("user", "Snow?"),
        said("assistant", "Looking", tool_calls=calls("Oslo", "Lima")),
        result("Lima", "Drizzle"),
        result("Oslo", "Sleet"),
        said("system", "Later"),
        said("user", "Thanks"),
    ],
}
WORDS = re.compile("weather|Forecasts|Terse|Kindly|Rain|Kari|Snow|Looking|Oslo|Lima|Sleet|Drizzle|Later|Thanks")
model = functools.cache(text_model)


def tokenizer_of(name):
    """Its control tokens are the tags of the template."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATES[name].read_text("utf-8")
    tags = re.findall(r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|</?think>|</?tool_call>|\[/?[A-Z_]+\]", tokenizer.chat_template)
    tokenizer.add_tokens([AddedToken(tag, special="think" not in tag, normalized=False) for tag in sorted(set(tags))])
    try:
        return add_response_schema(tokenizer)
    except ValueError:
        return tokenizer


def outcomes(name):
    chats = Chats(Session(model(), tokenizer := tokenizer_of(name)))
    for kind, messages in CHATS.items():
        try:
            tokens = chats.read(validated(ChatBody, {"messages": messages, "tools": TOOLS}), None, 10**6).prompt
        except ApiError as error:
            yield kind, f"refused: {error}"
            continue
        prompt = tokenizer.decode(tokens)
        yield kind, sorted(set(WORDS.findall(str([messages, TOOLS]))) - set(WORDS.findall(prompt))) or "whole"


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_is_dropped(name):
    for kind, outcome in outcomes(name):
        assert outcome == "whole" or (str(outcome).startswith("refused") and "messages" in outcome), kind


@pytest.mark.parametrize(
    "name", ["phi3", "phi4_mini", "cohere2", "olmo3_think", "gemma3", "mistral_nemo", "deepseekv3"]
)
def test_these_are_not_even_refused(name):
    assert {outcome for _, outcome in outcomes(name)} == {"whole"}


if __name__ == "__main__":
    print(Counter((kind, str(outcome)) for name in TEMPLATES for kind, outcome in outcomes(name)))
