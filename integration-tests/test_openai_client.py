"""OpenAI's client and LangChain, changed in nothing but the base URL."""

import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest
from langchain_openai import ChatOpenAI, OpenAI
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "any", "temperature": 0, "max_tokens": 12}
ROOMY = GREEDY | {"max_tokens": 60}

# The client warns of every call to /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class Weather(pydantic.BaseModel):
    """Look up the weather in a city."""

    city: Literal["Paris", "Oslo"]
    celsius: bool


@pytest.fixture(scope="module")
def client(smol):
    with openai.OpenAI(base_url=f"{smol.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def validated(shape, reply):
    """The client does not check what it receives, so this does."""
    return shape.model_validate(reply.to_dict(), strict=True)


def test_chat_is_the_same_whole_and_streamed(client):
    options = {"messages": QUESTION, "logprobs": True, "top_logprobs": 2, **GREEDY}
    reply = validated(ChatCompletion, client.chat.completions.create(**options))
    stream = client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = (validated(ChatCompletionChunk, chunk) for chunk in stream)
    text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert "Paris" in text
    assert text == reply.choices[0].message.content
    assert last.usage.total_tokens == reply.usage.total_tokens


def test_async_client_and_its_streaming_helper(smol):
    async def ask():
        async with openai.AsyncOpenAI(base_url=f"{smol.url}/v1", api_key="none") as client:
            whole = await client.chat.completions.create(messages=QUESTION, **GREEDY)
            async with client.chat.completions.stream(messages=QUESTION, **GREEDY) as stream:
                return whole, await stream.get_final_completion()

    whole, joined = asyncio.run(ask())
    assert "Paris" in joined.choices[0].message.content == whole.choices[0].message.content
    assert joined.choices[0].message.role == "assistant"


def test_a_stop_string_is_left_out(client):
    options = {"prompt": "1, 2, 3, 4,", "stop": " 6, 7", **GREEDY}
    (choice,) = validated(Completion, client.completions.create(**options)).choices
    chunks = client.completions.create(**options, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text == " 5,"
    assert choice.finish_reason == "stop"


def test_a_seed_repeats_and_no_seed_varies(client):
    def texts(**options):
        reply = client.completions.create(model="any", prompt="Once", n=3, max_tokens=8, **options)
        return [choice.text for choice in reply.choices]

    assert texts(seed=0) == texts(seed=0) == texts(seed=0)
    assert len({*texts(seed=0), *texts(), *texts()}) > 6


def test_alternatives_come_from_the_unfiltered_distribution(client):
    def first(**options):
        reply = client.chat.completions.create(
            model="any", messages=QUESTION, max_tokens=1, logprobs=True, top_logprobs=4, **options
        )
        return {top.token: top.logprob for top in reply.choices[0].logprobs.content[0].top_logprobs}

    filtered = first(top_p=0.1, temperature=0.5)
    assert len(filtered) == 4
    assert filtered == pytest.approx(first(), abs=1e-3)


def test_bias_and_length_controls(client, smol):
    (token,) = smol.client.post("/tokenize", json={"inputs": " cat"}).json()
    biased = client.completions.create(prompt="a", logit_bias={token["id"]: 100}, **GREEDY)
    assert biased.choices[0].text == " cat" * 12
    for extra, tokens in [({}, 1), ({"min_tokens": 3}, 4), ({"ignore_eos": True}, 12)]:
        ending = {"logit_bias": {"2": 100}, "extra_body": extra}  # 2 is SmolLM2's end token
        reply = client.completions.create(prompt="a", **ending, **GREEDY)
        assert reply.usage.completion_tokens == tokens


def test_a_salt_keeps_cached_prefixes_apart(client):
    def cached(salt):
        reply = client.completions.create(
            model="any", prompt=list(range(500, 600)), max_tokens=1, extra_body={"cache_salt": salt}
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    first, again, other = cached("one"), cached("one"), cached("two")
    assert first == other == 0 < again


def test_parse_gives_the_pydantic_model(client):
    reply = client.chat.completions.parse(messages=QUESTION, response_format=Weather, **ROOMY)
    assert isinstance(reply.choices[0].message.parsed, Weather)


def test_a_tool_is_called_and_the_conversation_goes_on(client):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    options = {"tools": [openai.pydantic_function_tool(Weather)], **ROOMY}
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    whole = client.chat.completions.create(messages=messages, **forced, **options)
    (choice,) = validated(ChatCompletion, whole).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments)["city"]) == (
        "tool_calls",
        "Oslo",
    )

    with client.chat.completions.stream(messages=messages, **forced, **options) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.parsed_arguments == Weather.model_validate_json(
        call.function.arguments
    )

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Snow"}]
    answer = client.chat.completions.create(messages=messages, tool_choice="none", **options)
    assert answer.choices[0].message.content
    assert answer.choices[0].message.tool_calls is None


def test_errors_become_the_clients_exceptions(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="any", messages=QUESTION, top_p=2, stream=True)
    assert refusal.value.param == "top_p"
    (model,) = client.models.list()
    assert client.models.retrieve(model.id) == model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_langchain(smol):
    settings = {"base_url": f"{smol.url}/v1", "api_key": "none", **ROOMY}
    chat, question = ChatOpenAI(**settings), QUESTION[0]["content"]
    text = chat.invoke(question).content
    assert "Paris" in text == "".join(chunk.content for chunk in chat.stream(question))
    for method in ("json_schema", "function_calling"):
        structured = chat.with_structured_output(Weather, method=method)
        assert isinstance(structured.invoke("What is the weather in Oslo?"), Weather)
    assert OpenAI(**settings).invoke("1, 2, 3, 4,", stop=[" 6"]) == " 5,"
