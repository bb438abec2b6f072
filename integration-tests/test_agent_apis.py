"""/v1/responses and /v1/messages on real servers, through OpenAI's and Anthropic's clients."""

import json
import os
import signal

import anthropic
import openai
import pytest
from servers import Server

from tests.router.agent_model import CITY

STORY = [{"role": "user", "content": "Tell me a long story about a fox."}]
QUESTION = [{"role": "user", "content": "What is the temperature in Paris?"}]
WEATHER = {"name": "weather", "description": "The weather in a city."}
RESULT = "17 degrees"
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}


def clients_of(server):
    options = {"api_key": "-", "max_retries": 0, "_strict_response_validation": True}
    return (
        openai.OpenAI(base_url=f"{server.url}/v1", timeout=900, **options),
        anthropic.Anthropic(base_url=server.url, timeout=900, **options),
    )


def test_the_three_apis_give_one_answer_and_share_the_cache(smol):
    gpt, claude = clients_of(smol)
    before = smol.metrics()["tgi_request_success"]
    chat = gpt.chat.completions.create(messages=STORY, max_tokens=8, **GREEDY)
    raw = [
        gpt.responses.with_raw_response.create(input=STORY, max_output_tokens=8, **GREEDY),
        claude.messages.with_raw_response.create(messages=STORY, max_tokens=8, **GREEDY),
    ]
    response, message = (each.parse() for each in raw)
    assert chat.choices[0].message.content == response.output_text == message.content[0].text
    cached = response.usage.input_tokens_details.cached_tokens
    assert 0 < cached == message.usage.cache_read_input_tokens
    assert message.usage.input_tokens + cached == chat.usage.prompt_tokens
    assert all("decode;dur=" in each.headers["server-timing"] for each in raw)
    assert smol.metrics()["tgi_request_success"] == before + 3


def test_a_real_model_keeps_to_a_custom_tools_regex(smol):
    form = {"type": "grammar", "syntax": "regex", "definition": r'say "(yes|no)"\n'}
    tools = [{"type": "custom", "name": "answer", "format": form}]
    gpt, _ = clients_of(smol)
    choice = {"type": "custom", "name": "answer"}
    response = gpt.responses.create(input="Is ice cold?", tools=tools, tool_choice=choice, **GREEDY)
    assert response.output[0].input in ('say "yes"\n', 'say "no"\n')


@pytest.mark.long
def test_streams_outlive_their_shard():
    with Server() as server:
        gpt, claude = clients_of(server)
        ask = {"model": "any", "extra_body": {"temperature": 0, "ignore_eos": True}}
        expected = gpt.responses.create(input=STORY, max_output_tokens=100, **ask).output_text
        with (
            gpt.responses.stream(input=STORY, max_output_tokens=100, **ask) as response,
            claude.messages.stream(messages=STORY, max_tokens=100, **ask) as message,
        ):
            next(message.text_stream)
            with server.paused():
                assert server.metrics()["tgi_batch_current_size"] == 2
                os.kill(server.pid("shard-0"), signal.SIGKILL)
            deltas = [e.delta for e in response if e.type == "response.output_text.delta"]
            assert "".join(deltas) == message.get_final_text() == expected
        assert server.log.count("Started shard-0") == 2


@pytest.fixture(scope="module")
def smollm3():
    with Server("--model-id", "HuggingFaceTB/SmolLM3-3B", "--max-total-tokens", 1024) as server:
        yield clients_of(server)


def assert_thought_called_and_answered(thought, arguments, answer):
    print(f"\nthought: {thought!r}\narguments: {arguments}\nanswer: {answer!r}")
    assert thought.strip() and "think>" not in thought + answer and "tool_call" not in answer
    assert arguments == {"city": "Paris"}
    assert "17" in answer


# The model is slow on a CPU. So it thinks briefly before its call, and not before its answer.
BRIEF, BUDGET, MOST = "Use the tools. Answer in one sentence.", 24, 80


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_smollm3_through_chat_completions(smollm3):
    tools = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
    ask = {"model": "any", "temperature": 0, "tools": tools, "max_tokens": MOST}
    ask["extra_body"] = {"thinking_token_budget": BUDGET}
    messages = [{"role": "system", "content": BRIEF}, *QUESTION]
    first = smollm3[0].chat.completions.create(messages=messages, **ask).choices[0].message
    (made,) = first.tool_calls
    messages += [first, {"role": "tool", "tool_call_id": made.id, "content": RESULT}]
    second = smollm3[0].chat.completions.create(messages=messages, reasoning_effort="none", **ask)
    assert second.choices[0].finish_reason == "stop"
    answer = second.choices[0].message.content
    assert_thought_called_and_answered(first.reasoning, json.loads(made.function.arguments), answer)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_smollm3_through_responses(smollm3):
    tools = [{"type": "function", **WEATHER, "parameters": CITY}]
    ask = {"model": "any", "temperature": 0, "tools": tools, "max_output_tokens": MOST}
    ask |= {"instructions": BRIEF, "extra_body": {"thinking_token_budget": BUDGET}}
    with smollm3[0].responses.stream(input=QUESTION, **ask) as stream:
        first = stream.get_final_response()
    thought, made = first.output[0].content[0].text, first.output[-1]
    result = {"type": "function_call_output", "call_id": made.call_id, "output": RESULT}
    ask |= {"previous_response_id": first.id, "reasoning": {"effort": "none"}}
    second = smollm3[0].responses.create(input=[result], **ask)
    assert second.status == "completed"
    assert_thought_called_and_answered(thought, json.loads(made.arguments), second.output_text)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_smollm3_through_messages(smollm3):
    ask = GREEDY | {"tools": [WEATHER | {"input_schema": CITY}], "max_tokens": MOST}
    ask |= {"system": BRIEF, "thinking": {"type": "enabled", "budget_tokens": BUDGET}}
    with smollm3[1].messages.stream(messages=QUESTION, **ask) as stream:
        first = stream.get_final_message()
    thought, use = first.content[0].thinking, first.content[-1]
    result = {"type": "tool_result", "tool_use_id": use.id, "content": RESULT}
    messages = [*QUESTION, first.to_param(), {"role": "user", "content": [result]}]
    second = smollm3[1].messages.create(messages=messages, **ask | {"thinking": anthropic.omit})
    assert second.stop_reason == "end_turn"
    assert_thought_called_and_answered(thought, use.input, second.content[-1].text)
