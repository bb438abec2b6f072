"""Agent frameworks in their default modes, against the real routes and a scripted model.

Each is imported in its own test: they take seconds to import, and read the environment as they do.
"""

import asyncio
import json
from dataclasses import replace

import pytest
from pydantic import BaseModel

from tests.router.agent_model import CITY, agent_model, call, prompt_of
from tests.router.fake_engine import LIMITS, FakeServer

THOUGHT = "<think>I need a tool.</think>"
CALL = THOUGHT + call("weather", city="Paris")
QUESTION = "What is the weather in Paris?"
LOCAL_ONLY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_OFFLINE_MODE": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
    "LITELLM_MODE": "PRODUCTION",  # or it reads a .env file
}


class Forecast(BaseModel):
    sky: str


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    model = agent_model(tmp_path_factory.mktemp("thinker"))
    with FakeServer(*model, api_keys=("secret",)) as server, pytest.MonkeyPatch.context() as patch:
        settings = {
            "OPENAI_BASE_URL": f"{server.url}/v1",
            "OPENAI_API_KEY": "secret",
            "ANTHROPIC_BASE_URL": server.url,
            "ANTHROPIC_API_KEY": "secret",
        }
        for name, value in (LOCAL_ONLY | settings).items():
            patch.setenv(name, value)
        yield server


@pytest.fixture
def server(shared):
    shared.engine.reset()
    shared.engine.limits = replace(LIMITS, max_input_tokens=4000, max_total_tokens=5000)
    shared.engine.script = CALL
    return shared


def weather_tool(server, then):
    """Once it has run, the model says `then`."""

    def weather(city: str) -> str:
        """The weather in a city."""
        server.engine.script = then
        return f"Sunny in {city}"

    return weather


def assert_the_model_saw_its_turn_and_the_result(server):
    assert f"<s>assistant\n{CALL}</s>\n<s>tool\nSunny in Paris</s>" in prompt_of(server)
    assert server.engine.outcomes == ["success", "success"]


@pytest.mark.parametrize("mode", ["whole", "streamed", "stored"])
def test_openai_agents(server, mode):
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool
    from openai import AsyncOpenAI

    tool = function_tool(weather_tool(server, '{"sky": "clear"}'))
    agent = Agent("Forecaster", model="any", tools=[tool], output_type=Forecast)

    async def run():
        async with AsyncOpenAI(_strict_response_validation=True) as client:
            provider = OpenAIProvider(openai_client=client)
            config = RunConfig(model_provider=provider, tracing_disabled=True)
            if mode != "streamed":
                stores = mode == "stored"
                return await Runner.run(
                    agent, QUESTION, run_config=config, auto_previous_response_id=stores
                )
            result = Runner.run_streamed(agent, QUESTION, run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    assert asyncio.run(run()).final_output == Forecast(sky="clear")
    assert_the_model_saw_its_turn_and_the_result(server)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("model", ["openai:any", "openai-chat:any", "anthropic:any"])
def test_pydantic_ai(server, model, streams):
    from pydantic_ai import Agent

    if model.startswith("anthropic"):  # where thinking is off by default
        settings = {"anthropic_thinking": {"type": "adaptive"}}
    else:
        settings = None
    tool = weather_tool(server, call("final_result", sky="clear"))
    agent = Agent(model, tools=[tool], output_type=Forecast, model_settings=settings)

    async def run():
        async with agent:
            if not streams:
                return (await agent.run(QUESTION)).output
            async with agent.run_stream(QUESTION) as result:
                return await result.get_output()

    assert asyncio.run(run()) == Forecast(sky="clear")
    assert_the_model_saw_its_turn_and_the_result(server)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("model", ["openai/any", "openai/responses/any", "anthropic/any"])
def test_litellm(server, model, streams):
    import litellm

    litellm.telemetry = False
    messages = [{"role": "user", "content": QUESTION}]
    options = {"tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]}
    if model.startswith("anthropic"):
        options |= {"thinking": {"type": "enabled", "budget_tokens": 1024}}
        options |= {"allowed_openai_params": ["thinking"]}

    def ask():
        reply = litellm.completion(model, messages, stream=streams, **options)
        return (litellm.stream_chunk_builder(list(reply)) if streams else reply).choices[0]

    first = ask()
    (made,) = first.message.tool_calls
    assert first.finish_reason == "tool_calls"
    result = weather_tool(server, "It is sunny.")(**json.loads(made.function.arguments))
    messages += [first.message, {"role": "tool", "tool_call_id": made.id, "content": result}]
    assert ask().message.content == "It is sunny."
    assert_the_model_saw_its_turn_and_the_result(server)


def test_litellm_knows_a_prompt_that_is_too_long(server):
    import litellm

    server.engine.limits = replace(LIMITS, max_input_tokens=5)
    for model in ("openai/responses/any", "anthropic/any"):
        with pytest.raises(litellm.ContextWindowExceededError):
            litellm.completion(model, [{"role": "user", "content": QUESTION}])
