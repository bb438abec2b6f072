from dataclasses import replace

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from shardline_router.errors import GenerationError, Overloaded, QueueTimeout
from tests.router.agent_model import CITY, call, named_events, prompt_of
from tests.router.fake_engine import eventually, raw_post, read_until

PATH = "/v1/messages"
EVENT = TypeAdapter(RawMessageStreamEvent)
HI = {"role": "user", "content": "Hi"}
ASK = {"model": "any", "max_tokens": 500, "messages": [HI]}
THINKING = {"type": "enabled", "budget_tokens": 400}
TOOLS = [{"name": "weather", "input_schema": CITY}, {"name": "time", "input_schema": {}}]
PARIS = call("weather", city="Paris")


def client_of(server, **options):
    options = options or {"api_key": "-"}
    return anthropic.Anthropic(
        base_url=server.url, max_retries=0, _strict_response_validation=True, **options
    )


@pytest.fixture
def client(agent):
    with client_of(agent) as client:
        yield client


def answer(server, **body):
    return Message.model_validate(server.ok(PATH, **ASK | body))


def refusal(server, status=400, **body):
    response = server.post(PATH, **ASK | body)
    assert response.status_code == status, response.text
    return ErrorResponse.model_validate(response.json()).error


def without_ids(message):
    return [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def test_a_reply_is_the_chat_completion_of_the_same_conversation(agent, client):
    messages = [{"role": "system", "content": "Be\nbrief."}, HI]
    settings = {"temperature": 0.5, "top_k": 7, "seed": 3, "max_tokens": 9}
    chat = agent.ok("/v1/chat/completions", messages=messages, reasoning_effort="none", **settings)
    expected = agent.request
    texts = ["x-anthropic-billing-header: cch=1;", "Be", "brief."]
    system = [{"type": "text", "text": t, "cache_control": {"type": "ephemeral"}} for t in texts]
    reply = answer(agent, system=system, **settings)
    assert agent.request.candidates == expected.candidates
    assert agent.request.sampling == expected.sampling
    assert (reply.content[0].text, reply.stop_reason) == ("Hello there", "end_turn")
    prompt = chat["usage"]["prompt_tokens"]
    assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens) == (prompt - 1, 1)
    assert reply.usage.output_tokens == chat["usage"]["completion_tokens"]
    count = client.messages.count_tokens(model="any", system=system, messages=[HI])
    assert count.input_tokens == prompt


@pytest.mark.parametrize(
    ("script", "types", "reason"),
    [
        ("", ["text"], "end_turn"),
        ("café 猫 🦊", ["text"], "end_turn"),
        (f"{PARIS}\n{call('time')}", ["tool_use", "tool_use"], "tool_use"),
        ("<think>Hm.</think>Yes.", ["thinking", "text"], "end_turn"),
        (f"<think>Hm.</think>So.{PARIS}", ["thinking", "text", "tool_use"], "tool_use"),
    ],
)
def test_a_stream_adds_up_to_the_whole_reply(agent, client, script, types, reason):
    agent.engine.script = script
    body = ASK | {"tools": TOOLS, "thinking": THINKING}
    whole = client.messages.create(**body)
    assert ([block.type for block in whole.content], whole.stop_reason) == (types, reason)
    with client.messages.stream(**body) as stream:
        final = stream.get_final_message()
    assert without_ids(final) == without_ids(whole)
    assert (final.stop_reason, final.usage) == (reason, whole.usage)
    events = [EVENT.validate_python(e) for e in named_events(agent.post(PATH, **body, stream=True))]
    assert [event.type for event in events if event.type != "content_block_delta"] == [
        "message_start",
        *["content_block_start", "content_block_stop"] * len(types),
        "message_delta",
        "message_stop",
    ]
    assert events[0].message.usage.cache_read_input_tokens == 1


@pytest.mark.parametrize(("display", "shown"), [("summarized", "A tool."), ("omitted", "")])
def test_thinking_a_call_and_its_result_reach_the_next_prompt(agent, client, display, shown):
    agent.engine.script = f"<think>A tool.</think>{PARIS}"
    body = ASK | {"tools": TOOLS, "thinking": THINKING | {"display": display}}
    with client.messages.stream(**body) as stream:
        first = stream.get_final_message()
    thought, use = first.content
    assert (thought.thinking, use.name, use.input) == (shown, "weather", {"city": "Paris"})
    assert first.usage.output_tokens_details.thinking_tokens > 0
    failed = [{"type": "text", "text": "No such city"}]
    result = {"type": "tool_result", "tool_use_id": use.id, "content": failed, "is_error": True}
    turns = [HI, first.to_param(), user(result, {"type": "text", "text": "Well?"})]
    client.messages.create(**body | {"messages": turns})
    assert prompt_of(agent).endswith(
        f"<s>assistant\n<think>A tool.</think>{PARIS}</s>\n"
        "<s>tool\nError: No such city</s>\n<s>user\nWell?</s>\n<s>assistant\n"
    )


@pytest.mark.parametrize(
    ("body", "thinks"),
    [
        ({}, False),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, False),
        ({"thinking": {"type": "adaptive"}}, True),
        ({"output_config": {"effort": "high"}}, True),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
)
def test_thinking_is_off_unless_it_is_asked_for(agent, body, thinks):
    answer(agent, **body)
    assert prompt_of(agent).endswith("</think>") != thinks


def test_the_thinking_budget_is_enforced(agent):
    agent.engine.script = f"<think>{'Hm. ' * 20}</think>Yes."
    assert answer(agent, thinking=THINKING).content[1].text == "Yes."
    assert "forbids" in refusal(agent, 424, thinking=THINKING | {"budget_tokens": 10}).message


def test_documents_and_search_results_are_read(agent):
    text = [{"type": "text", "text": "Found"}]
    blocks = (
        {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Plain"}},
        {"type": "document", "source": {"type": "content", "content": text}},
        {"type": "search_result", "title": "Page", "source": "wiki", "content": text},
    )
    answer(agent, messages=[user(*blocks), HI])
    assert prompt_of(agent).startswith("<s>user\nNotes\nPlain\nFound\nPage\nwiki\nFound\nHi</s>")


@pytest.mark.parametrize(
    ("choice", "forbidden"),
    [
        ({"type": "any"}, "Hello"),
        ({"type": "tool", "name": "weather"}, call("time")),
        ({"type": "auto", "disable_parallel_tool_use": True}, f"{PARIS}\n{PARIS}"),
    ],
)
def test_tool_choice(agent, choice, forbidden):
    agent.engine.script = PARIS
    assert answer(agent, tools=TOOLS, tool_choice=choice).stop_reason == "tool_use"
    agent.engine.script = forbidden
    assert "forbids" in refusal(agent, 424, tools=TOOLS, tool_choice=choice).message


def test_the_stop_sequence_that_matched_is_named(agent, client):
    agent.engine.script = "1, 2, 3, 4"
    with client.messages.stream(**ASK, stop_sequences=["4", ", 3"]) as stream:
        reply = stream.get_final_message()
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", ", 3")
    assert reply.content[0].text == "1, 2"


def test_a_prefilled_turn_is_continued(agent):
    agent.engine.script = " Paris"
    reply = answer(agent, messages=[HI, {"role": "assistant", "content": "It is"}])
    assert prompt_of(agent).endswith("<s>assistant\nIt is")
    assert reply.content[0].text == " Paris"
    answer(agent, messages=[HI, {"role": "assistant", "content": []}])
    assert prompt_of(agent).count("<s>assistant") == 1


def test_structured_output(agent, client):
    class Place(BaseModel):
        city: str

    agent.engine.script = '{"city": "Paris"}'
    assert client.messages.parse(**ASK, output_format=Place).parsed_output == Place(city="Paris")
    agent.engine.script = '{"town": "Paris"}'
    refusal(agent, 424, output_config={"format": {"type": "json_schema", "schema": CITY}})


def test_the_two_ways_to_run_out_of_tokens(agent, client):
    agent.engine.script = call("weather", city="Llanfairpwllgwyngyll")
    usage = answer(agent, tools=TOOLS).usage
    few = usage.output_tokens - 12
    with client.messages.stream(**ASK | {"max_tokens": few}, tools=TOOLS) as stream:
        final = stream.get_final_message()
    assert (final.stop_reason, final.content[0].input) == ("max_tokens", {})
    agent.engine.limits = replace(agent.engine.limits, max_total_tokens=usage.input_tokens + few)
    reply = answer(agent, tools=TOOLS, max_tokens=32_000)
    assert (reply.stop_reason, reply.content[0].input) == ("model_context_window_exceeded", {})


def test_a_prompt_that_is_too_long_is_refused_but_counted(agent, client):
    agent.engine.limits = replace(agent.engine.limits, max_input_tokens=5)
    assert refusal(agent).message.startswith("prompt is too long")
    assert client.messages.count_tokens(model="any", messages=[HI]).input_tokens > 5


@pytest.mark.parametrize(
    ("error", "raised", "kind"),
    [
        (Overloaded("full"), anthropic.RateLimitError, "rate_limit_error"),
        (QueueTimeout("late"), anthropic.OverloadedError, "overloaded_error"),
    ],
)
def test_load_is_refused_with_anthropics_statuses(agent, client, error, raised, kind):
    agent.engine.admission_error = error
    with pytest.raises(raised) as caught:
        client.messages.create(**ASK, stream=True)
    assert caught.value.body["error"]["type"] == kind
    assert caught.value.response.headers["retry-after"] == "1"
    assert caught.value.request_id == caught.value.response.headers["x-request-id"]


@pytest.mark.parametrize("tokens", [0, 1])
def test_a_failed_stream_raises_in_the_client(agent, client, tokens):
    agent.engine.fail_at = (tokens, GenerationError("the model failed"))
    with pytest.raises(anthropic.APIStatusError, match="the model failed"):
        list(client.messages.create(**ASK, stream=True))
    assert agent.engine.outcomes == ["generation"]


def test_a_client_that_leaves_frees_its_place(agent):
    agent.engine.pause_at = 1
    with agent.connect(raw_post(PATH, **ASK, stream=True)) as link:
        read_until(link, b"text_delta")
    eventually(lambda: agent.engine.outcomes == ["dropped"])


def test_either_header_carries_the_key(start_server):
    server = start_server(api_keys=("secret",))
    for options in (
        {"api_key": "secret"},
        {"auth_token": "secret"},
        {"auth_token": "secret", "default_headers": {"x-api-key": "wrong"}},
    ):
        with client_of(server, **options) as client:
            assert client.messages.create(**ASK).content[0].text == "Hello there"
            (model,) = client.models.list()
            assert client.models.retrieve(model.id) == model
    with client_of(server, api_key="wrong") as client, pytest.raises(anthropic.AuthenticationError):
        client.messages.create(**ASK)
    assert refusal(server, 401).type == "authentication_error"


def test_unknown_routes_and_large_bodies_fail_in_anthropics_shape(agent):
    assert agent.post(f"{PATH}/batches").json()["error"]["type"] == "not_found_error"
    assert agent.post(PATH, system="a" * 500_000).json()["error"]["type"] == "request_too_large"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"max_tokens": None}, "`max_tokens` is required"),
        ({"mcp_servers": [{"name": "a"}]}, "`mcp_servers`"),
        ({"stop_sequences": ["a"] * 5}, "`stop_sequences`"),
        ({"thinking": {"type": "enabled"}}, "`budget_tokens`"),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, '"web_search_20250305"'),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "a"}}, "`tool_choice`"),
        ({"messages": [user({"type": "image", "source": {"type": "base64"}})]}, "only text"),
        ({"messages": [user({"type": "document", "source": {"type": "url"}})]}, '"url"'),
        ({"messages": [user({"type": "tool_result"})]}, "needs `tool_use_id`"),
        (
            {
                "messages": [HI, {"role": "assistant", "content": "{"}],
                "output_format": {"type": "json_schema", "schema": CITY},
            },
            "cannot end with an assistant's text",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(agent, body, words):
    error = refusal(agent, **body)
    assert error.type == "invalid_request_error" and words in error.message
    assert agent.engine.outcomes == ["validation"]
