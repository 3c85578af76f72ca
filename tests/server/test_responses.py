"""`/v1/responses`, through the official client."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.server.support import CONTINUOUS, chat_ids, serving, stock_text
from tests.server.test_messages import CALL, STRICT, TOOLS, writing

FLAT = [{"type": "function", **tool["function"]} for tool in STRICT]
SETTINGS = {"model": "default", "temperature": 0}


def both_ways(server, **settings):
    """Each is checked against the client's own types."""
    yield Response.model_validate(server.http.post("/v1/responses", json=SETTINGS | settings).json())
    lines = server.http.post("/v1/responses", json=SETTINGS | settings | {"stream": True}).text.splitlines()
    events = [pydantic.TypeAdapter(ResponseStreamEvent).validate_json(line[6:]) for line in lines[1::3]]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == events[-1].response.output_text
    yield events[-1].response


def test_text_is_that_of_a_chat():
    with serving() as server:
        chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "one"}]
        for response in both_ways(server, instructions="Be brief", input="one", max_output_tokens=16):
            assert response.output_text == stock_text(server.stock, chat_ids(chat), 16)
            assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
            assert (response.usage.input_tokens, response.usage.output_tokens) == (len(chat_ids(chat)), 16)
        assert server.routes == CONTINUOUS


def test_reasoning_a_call_and_the_next_turn():
    with writing(f"<think>It is cold</think>I look. {CALL}") as server:
        for response in both_ways(server, input="one", tools=FLAT):
            reasoning, message, call = response.output
            assert (reasoning.content[0].text, message.content[0].text) == ("It is cold", "I look.")
            assert (call.name, json.loads(call.arguments), response.status) == ("weather", {"unit": "C"}, "completed")
        question = {"role": "user", "content": "one"}
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
        with server.client.responses.stream(
            input=[question, *response.output, result], tools=FLAT, **SETTINGS
        ) as stream:
            usage = stream.get_final_response().usage
        asked = server.chat([question], tools=TOOLS, max_tokens=200).choices[0].message
        chat = [question, asked, {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "3"}]
        assert usage.input_tokens == server.chat(chat, tools=TOOLS).usage.prompt_tokens


def test_structured_output_and_what_would_need_a_store():
    class Answer(pydantic.BaseModel):
        flag: bool

    with serving() as server:
        assert type(server.client.responses.parse(input="one", text_format=Answer, **SETTINGS).output_parsed) is Answer
        with pytest.raises(openai.BadRequestError, match="stores nothing, so it knows no previous_response_id"):
            server.client.responses.create(input="one", previous_response_id="resp_1", **SETTINGS)
        with pytest.raises(openai.BadRequestError, match=r"tools\.0"):
            server.client.responses.create(input="one", tools=[{"type": "web_search"}], **SETTINGS)
