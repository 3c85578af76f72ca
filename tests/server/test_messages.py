"""Tool calls, reasoning and images."""

import base64
import io
import json

import jsonschema
import openai
import pytest

from hf_paged import TextGenerator
from tests.server.support import CONTINUOUS, chat_ids, force, serving
from tests.support.models import byte_tokenizer, text_model
from tests.support.vision import chat, picture, tiny_llava

UNIT = {"$defs": {"unit": {"enum": ["C", "F"]}}, "properties": {"unit": {"$ref": "#/$defs/unit"}}, "required": ["unit"]}
LOUD = {"properties": {"loud": {"type": "boolean"}}, "required": ["loud"]}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": p}} for n, p in (("weather", UNIT), ("ring", LOUD))]
CALL = '<call>{"name": "weather", "arguments": {"unit": "C"}}</call>'


def tool_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}{{ 'Think.' if enable_thinking }}"
        "{% for m in messages %}<s>{{ m.role }}={{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}<s>assistant: "
    )
    call = {"type": "function", "function": "{content}"}
    fields = {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {"open": "<call>", "close": "</call>", "repeats": True, "content": "json", "transform": call},
        "content": {"close": "</s>", "content": "text"},
    }
    tokenizer.response_template = {"start_anchor": "<s>assistant: ", "fields": fields}
    return tokenizer


def writing(text):
    force(model := text_model(max_position_embeddings=1024), text)
    return serving(model, tool_tokenizer())


def both_ways(server, **settings):
    """The choice as it comes whole, and as the client puts it together from a stream."""
    yield server.chat(max_tokens=200, **settings).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.chat(max_tokens=200, stream=True, **settings):
        state.handle_chunk(chunk)
    yield state.current_completion_snapshot.choices[0]


def test_reasoning_and_a_call_go_through_the_tokenizers_parser():
    with writing(f"<think>It is cold</think>\nI will look. {CALL}") as server:
        for choice in both_ways(server, tools=TOOLS):
            (call,), message = choice.message.tool_calls, choice.message
            assert (message.reasoning_content, message.content) == ("It is cold", "I will look.")
            assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"unit": "C"})
            assert choice.finish_reason == "tool_calls"
        for choice in both_ways(server, tools=TOOLS, tool_choice="none"):
            assert not choice.message.tool_calls and CALL in choice.message.content and choice.finish_reason == "stop"
        assert server.routes == CONTINUOUS


@pytest.mark.sweep
@pytest.mark.parametrize("text", ["See <call>{not json</call> then", 'See <call>{"name": "weather", "argu', "a < b"])
def test_a_malformed_call_is_content(text):
    with writing(text) as server:
        for choice in both_ways(server, tools=TOOLS):
            assert (choice.message.content, choice.message.tool_calls) == (text, None)


def test_the_template_gets_the_tools_the_calls_and_its_options():
    with writing(CALL) as server:
        question = {"role": "user", "content": "one"}
        asked = server.chat([question], tools=TOOLS, max_tokens=200).choices[0].message
        result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "3"}
        options = {"chat_template_kwargs": {"enable_thinking": True}}
        usage = server.chat([question, asked, result], tools=TOOLS, extra_body=options).usage
        calls = [{"function": {"name": "weather", "arguments": {"unit": "C"}}}]
        messages = [question, {"role": "assistant", "content": "", "tool_calls": calls}, result]
        assert usage.prompt_tokens == len(chat_ids(messages, tool_tokenizer(), tools=TOOLS, enable_thinking=True))


@pytest.mark.parametrize("tokenizer", [tool_tokenizer(), byte_tokenizer()], ids=["with tools", "without"])
def test_a_forced_call_is_held_by_a_grammar(tokenizer):
    with serving(text_model(max_position_embeddings=1024), tokenizer) as server:
        for choice in both_ways(server, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "ring"}}):
            assert choice.message.tool_calls[0].function.name == "ring" and choice.finish_reason == "tool_calls"
        reply = server.chat(tools=TOOLS, tool_choice="required", temperature=2, n=24, seed=0, max_tokens=99)
        functions = [choice.message.tool_calls[0].function for choice in reply.choices]
        assert {function.name for function in functions} == {"weather", "ring"}
        for function in functions:
            jsonschema.validate(json.loads(function.arguments), UNIT if function.name == "weather" else LOUD)


def image_message(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return [{"role": "user", "content": parts}]


def data_url(image):
    image.save(data := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()


def test_images_come_only_as_data(tmp_path):
    model, processor = tiny_llava()
    with serving(model, processor) as server:
        texts = [server.chat(image_message(data_url(picture(seed)))).choices[0].message.content for seed in (0, 1)]
        assert server.routes == CONTINUOUS
        expected = TextGenerator(server.stock, processor, paged_options={"route": "cache"}, max_new_tokens=12)
        assert texts == expected.generate([chat("What?", picture(seed)) for seed in (0, 1)]) and len(set(texts)) == 2
        assert server.chat("no image").choices[0].message.content == expected.generate([chat("no image")])[0]
        picture(0).save(path := tmp_path / "a.png")
        for url in (str(path), path.as_uri(), f"{server.url}/health"):
            with pytest.raises(openai.BadRequestError, match="fetches no image"):
                server.chat(image_message(url))
        for url in ("data:image/png;base64,AAAA", data_url(picture(0))[:402]):
            with pytest.raises(openai.BadRequestError, match="image"):
                server.chat(image_message(url))
