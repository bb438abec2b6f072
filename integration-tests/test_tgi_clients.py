"""The two clients that were written for TGI."""

import asyncio
import json
import re

import pytest
import text_generation
from huggingface_hub import InferenceClient, errors
from text_generation.types import Grammar

COUNTING = "1, 2, 3, 4,"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")


@pytest.fixture(scope="module")
def client(smol):
    return text_generation.Client(smol.url, timeout=120)


@pytest.fixture(scope="module")
def hub(smol):
    return InferenceClient(base_url=smol.url, token="none")


def test_generate_with_every_detail(client):
    reply = client.generate(
        COUNTING, stop_sequences=[" 6"], decoder_input_details=True, top_n_tokens=3
    )
    details = reply.details
    assert (reply.generated_text, details.finish_reason) == (" 5, 6", "stop_sequence")
    assert "".join(token.text for token in details.prefill) == COUNTING
    assert [token.logprob is None for token in details.prefill[:2]] == [True, False]
    assert [top[0] for top in details.top_tokens] == details.tokens


def test_streams_sync_and_async(client, smol):
    async def stream():
        events = text_generation.AsyncClient(smol.url, timeout=120).generate_stream(
            COUNTING, max_new_tokens=5
        )
        return [event async for event in events]

    for events in (list(client.generate_stream(COUNTING, max_new_tokens=5)), asyncio.run(stream())):
        assert "".join(event.token.text for event in events) == events[-1].generated_text == " 5, 6"
        assert events[-1].details.finish_reason == "length"


def test_best_of_and_the_seed_that_it_reports(client):
    options = {"do_sample": True, "typical_p": 0.9, "repetition_penalty": 1.1, "max_new_tokens": 6}
    best = client.generate("Once", best_of=2, **options)
    (other,) = best.details.best_of_sequences
    means = [sum(t.logprob for t in run.tokens) / len(run.tokens) for run in (best.details, other)]
    assert means[0] >= means[1]
    assert (
        client.generate("Once", seed=other.seed, **options).generated_text == other.generated_text
    )


def test_grammar_chat_and_errors(client):
    phone = Grammar(type="regex", value=r"\d{3}-\d{4}")
    assert re.fullmatch(phone.value, client.generate("Call ", grammar=phone).generated_text)
    assert "Paris" in client.chat(QUESTION, temperature=0, max_tokens=12).choices[0].message.content
    with pytest.raises(text_generation.errors.ValidationError, match="top_n_tokens"):
        list(client.generate_stream(COUNTING, top_n_tokens=1000))


def test_inference_client_generates(hub):
    # It posts to /, where TGI too puts the prompt first unless told otherwise.
    assert hub.text_generation(COUNTING, max_new_tokens=5) == f"{COUNTING} 5, 6"
    assert "".join(hub.text_generation(COUNTING, max_new_tokens=5, stream=True)) == " 5, 6"
    grammar = {"type": "json", "value": FLAG}
    reply = hub.text_generation(COUNTING, details=True, grammar=grammar, return_full_text=False)
    assert json.loads(reply.generated_text).keys() == {"ok"}
    assert reply.details.finish_reason == "eos_token"
    with pytest.raises(errors.ValidationError, match="max_new_tokens"):
        hub.text_generation(COUNTING, max_new_tokens=10**6)


def test_inference_client_chats_and_calls_tools(hub):
    options = {"temperature": 0, "max_tokens": 30}
    text = hub.chat_completion(QUESTION, **options).choices[0].message.content
    chunks = hub.chat_completion(QUESTION, stream=True, **options)
    assert "Paris" in text == "".join(chunk.choices[0].delta.content for chunk in chunks)
    tools = [{"type": "function", "function": {"name": "report", "parameters": FLAG}}]
    reply = hub.chat_completion(QUESTION, tools=tools, tool_choice="required", **options)
    call = reply.choices[0].message.tool_calls[0].function
    assert (call.name, json.loads(call.arguments).keys()) == ("report", {"ok"})
