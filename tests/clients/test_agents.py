"""Agent libraries at their defaults complete a tool call, its next turn and a typed result."""

import asyncio
from typing import Literal

import pydantic
import pytest

pytest.importorskip("agents")
pytest.importorskip("pydantic_ai")

import agents
import pydantic_ai

from tests.server.support import CONTINUOUS, force, serving
from tests.server.test_messages import CALL, tool_tokenizer
from tests.support.models import text_model

agents.set_tracing_disabled(True)


class Forecast(pydantic.BaseModel):
    is_cold: bool


@pytest.fixture
def server(monkeypatch):
    force(model := text_model(max_position_embeddings=2048), f"<think>So</think>{CALL}")
    model.generation_config.temperature = 0.0
    with serving(model, tool_tokenizer()) as running:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{running.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        yield running
        assert running.routes == CONTINUOUS


def tool_of(server, asked, answer):
    def weather(unit: Literal["C", "F"]) -> str:
        """Tell the temperature."""
        asked.append(unit)
        force(server.model, answer)
        return f"3 {unit}"

    return weather


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("is_typed", [False, True])
def test_openai_agents(server, is_typed, is_streamed):
    asked, answer = [], '{"is_cold": true}' if is_typed else "Cold."
    if is_typed:  # no free text may come first
        force(server.model, CALL)
    tools = [agents.function_tool(tool_of(server, asked, answer))]
    agent = agents.Agent("forecaster", model="default", tools=tools, output_type=Forecast if is_typed else None)

    async def run():
        agents.set_default_openai_client(client := server.async_client(), use_for_tracing=False)
        async with client:
            if not is_streamed:
                return await agents.Runner.run(agent, "Is it cold?")
            result = agents.Runner.run_streamed(agent, "Is it cold?")
            assert [event async for event in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output == (Forecast(is_cold=True) if is_typed else "Cold.") and asked == ["C"]


@pytest.mark.parametrize("name", ["openai:default", "openai-chat:default"])
@pytest.mark.parametrize("is_typed", [False, True])
def test_pydantic_ai(server, name, is_typed):
    asked, final = [], '<call>{"name": "final_result", "arguments": {"is_cold": true}}</call>'
    if is_typed:
        force(server.model, CALL)
    tools = [tool_of(server, asked, final if is_typed else "Cold.")]
    agent = pydantic_ai.Agent(name, tools=tools, output_type=Forecast if is_typed else str)
    assert agent.run_sync("Is it cold?").output == (Forecast(is_cold=True) if is_typed else "Cold.") and asked == ["C"]
