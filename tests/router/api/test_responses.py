import json
from dataclasses import replace

import openai
import pytest
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from shardline_router.errors import GenerationError, QueueTimeout
from tests.router.agent_model import CITY, call, named_events, prompt_of
from tests.router.fake_engine import eventually, raw_post, read_until

PATH = "/v1/responses"
EVENT = TypeAdapter(ResponseStreamEvent)
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
TIME = {"type": "function", "name": "time"}
PARIS = call("weather", city="Paris")
EDITS = """
start: edit+ "done"
edit: ("put " | "cut ") /[a-z"]+/ LF
%import common.LF
"""


@pytest.fixture
def client(agent):
    with openai.OpenAI(
        base_url=f"{agent.url}/v1", api_key="-", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


def respond(server, **body):
    return Response.model_validate(server.ok(PATH, **{"input": "Hi"} | body))


def stream(server, **body):
    events = named_events(server.post(PATH, **{"input": "Hi"} | body, stream=True))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return [EVENT.validate_python(event) for event in events]


def refusal(server, status=400, **body):
    response = server.post(PATH, **{"input": "Hi"} | body)
    assert response.status_code == status, response.text
    return response.json()["error"]


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


def custom(syntax, definition):
    form = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"type": "custom", "name": "edit", "format": form}


def test_a_reply_is_the_chat_completion_of_the_same_conversation(agent):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    settings = {"temperature": 0.5, "top_p": 0.9, "seed": 3, "min_p": 0.1, "priority": 2}
    usage = agent.ok("/v1/chat/completions", messages=messages, max_tokens=9, **settings)["usage"]
    expected = agent.request
    reply = respond(agent, instructions="Be brief.", max_output_tokens=9, **settings)
    assert (agent.request.candidates, agent.request.sampling, agent.request.priority) == (
        expected.candidates,
        expected.sampling,
        2,
    )
    assert (reply.status, reply.output_text, reply.temperature) == ("completed", "Hello there", 0.5)
    assert reply.usage.input_tokens == usage["prompt_tokens"]
    assert reply.usage.total_tokens == usage["total_tokens"]
    assert reply.usage.input_tokens_details.cached_tokens == 1


def test_the_events_of_a_text(agent):
    types = [event.type.removeprefix("response.") for event in stream(agent)]
    assert list(dict.fromkeys(types)) == [
        "created",
        "in_progress",
        "output_item.added",
        "content_part.added",
        "output_text.delta",
        "output_text.done",
        "content_part.done",
        "output_item.done",
        "completed",
    ]


@pytest.mark.parametrize(
    ("script", "types"),
    [
        ("", ["message"]),
        ("café 猫 🦊", ["message"]),
        (f"{PARIS}\n{call('time')}", ["function_call", "function_call"]),
        (f"Let me see.{PARIS}", ["message", "function_call"]),
        ("<think>Hm.</think>Yes.", ["reasoning", "message"]),
        (f"<think>Hm.</think>{PARIS}", ["reasoning", "function_call"]),
    ],
)
def test_a_stream_adds_up_to_the_whole_reply(agent, client, script, types):
    agent.engine.script = script
    whole = respond(agent, tools=[WEATHER, TIME])
    assert [item.type for item in whole.output] == types
    events = stream(agent, tools=[WEATHER, TIME])
    final = events[-1].response
    assert (without_ids(final), final.usage) == (without_ids(whole), whole.usage)
    assert [e.item for e in events if e.type == "response.output_item.done"] == final.output
    for item in final.output:
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(deltas) == text
    with client.responses.stream(model="any", input="Hi", tools=[WEATHER, TIME]) as helper:
        assert helper.get_final_response().output_text == whole.output_text


def test_a_call_and_its_result_reach_the_next_prompt_however_they_are_sent(agent, client):
    agent.engine.script = f"<think>I need a tool.</think>{PARIS}"
    first = client.responses.create(model="any", input="Weather?", tools=[WEATHER])
    thought, made = first.output
    assert thought.content[0].text == "I need a tool."
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    assert (made.name, json.loads(made.arguments)) == ("weather", {"city": "Paris"})
    question = {"role": "user", "content": "Weather?"}
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "Sunny"}
    references = [{"id": thought.id}, {"type": "item_reference", "id": made.id}]
    for way in (
        {"input": [result], "previous_response_id": first.id},
        {"input": [question, *first.output, result]},
        {"input": [question, *references, result]},
        {"input": [question, {"type": "reasoning", "id": thought.id, "summary": []}, made, result]},
    ):
        client.responses.create(model="any", tools=[WEATHER], **way)
        assert prompt_of(agent).endswith(
            f"<s>user\nWeather?</s>\n<s>assistant\n<think>I need a tool.</think>{PARIS}</s>\n"
            "<s>tool\nSunny</s>\n<s>assistant\n"
        )


def test_reasoning_comes_back_in_whichever_field_a_client_keeps(agent):
    agent.engine.script = "<think>Où?</think>Here."
    reply = respond(agent, store=False, include=["reasoning.encrypted_content"])
    for kept in (
        {"encrypted_content": reply.output[0].encrypted_content},
        {"summary": [{"type": "summary_text", "text": "Où?"}], "encrypted_content": "gAAAA"},
    ):
        answer = {"role": "assistant", "content": "Here."}
        ask = {"role": "user", "content": "So?"}
        turns = [ask, {"type": "reasoning", **kept}, answer, ask]
        respond(agent, input=turns)
        sent = agent.request.candidates[0].prompt_ids
        agent.ok("/v1/chat/completions", messages=[ask, answer | {"reasoning_content": "Où?"}, ask])
        assert sent == agent.request.candidates[0].prompt_ids


def test_a_client_that_asks_for_a_summary_gets_the_reasoning_there(agent):
    agent.engine.script = "<think>Hm, so.</think>Yes."
    events = stream(agent, reasoning={"summary": "auto"})
    deltas = [e.delta for e in events if e.type == "response.reasoning_summary_text.delta"]
    assert "".join(deltas) == events[-1].response.output[0].summary[0].text == "Hm, so."


def test_chats_fields_can_hide_the_reasoning_or_leave_it_in_the_text(agent):
    agent.engine.script = "<think>Hm.</think>Yes."
    assert [item.type for item in respond(agent, include_reasoning=False).output] == ["message"]
    assert respond(agent, separate_reasoning=False).output_text == agent.engine.script


def test_reasoning_effort_reaches_the_template(agent):
    respond(agent, reasoning={"effort": "none"})
    assert prompt_of(agent).endswith("<think></think>")
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}}
    respond(agent, reasoning={"effort": "none"}, input=[update, {"role": "user", "content": "Hi"}])
    assert prompt_of(agent) == "<s>user\nHi</s>\n<s>assistant\n"


@pytest.mark.parametrize(
    ("tool", "good", "bad"),
    [
        (custom("lark", EDITS), 'put "a"\ncut b\ndone', "put a\nmove b\ndone"),
        (custom("regex", r"\d+ [a-z]+"), "12 cats", "twelve cats"),
    ],
    ids=["lark", "regex"],
)
def test_a_custom_tools_grammar_is_enforced(agent, tool, good, bad):
    agent.engine.script = call("edit", input=good)
    events = stream(agent, tools=[tool])
    (made,) = events[-1].response.output
    assert (made.type, made.name, made.input) == ("custom_tool_call", "edit", good)
    assert "".join(e.delta for e in events if e.type.endswith("tool_call_input.delta")) == good
    result = {"type": "custom_tool_call_output", "call_id": made.call_id, "output": "Edited"}
    respond(agent, tools=[tool], input=[result], previous_response_id=events[0].response.id)
    assert f"{agent.engine.script}</s>\n<s>tool\nEdited" in prompt_of(agent)
    agent.engine.script = call("edit", input=bad)
    assert "the grammar forbids" in refusal(agent, 424, tools=[tool])["message"]


def test_a_broken_grammar_names_its_tool(agent):
    assert "edit" in refusal(agent, tools=[custom("lark", "start: missing")])["message"]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", **WEATHER}]},
    ],
)
def test_tool_choice_rules_out_text_and_other_tools(agent, choice):
    body = {"tools": [WEATHER, TIME], "tool_choice": choice}
    for agent.engine.script in ("Hello", call("time")):
        refusal(agent, 424, **body)
    agent.engine.script = PARIS
    assert respond(agent, **body).output[0].name == "weather"


def test_parallel_calls_and_all_calls_can_be_turned_off(agent):
    agent.engine.script = f"{PARIS}\n{PARIS}"
    refusal(agent, 424, tools=[WEATHER], parallel_tool_calls=False)
    agent.engine.script = "Hello"
    respond(agent, tools=[WEATHER], tool_choice="none")
    assert "weather" not in prompt_of(agent)


def test_the_kinds_of_tool_that_codex_sends(agent):
    search = {"type": "tool_search", "execution": "client", "parameters": CITY}
    maps = {"type": "namespace", "name": "maps", "description": "About places.", "tools": [WEATHER]}
    tools = [TIME, search, {"type": "web_search", "external_web_access": False}]
    agent.engine.script = call("tool_search", city="Paris")
    first = stream(agent, tools=tools)[-1].response
    assert [tool.type for tool in first.tools] == ["function", "tool_search"]
    (made,) = first.output
    assert (made.type, made.arguments) == ("tool_search_call", {"city": "Paris"})

    agent.engine.script = call("maps__weather", city="Paris")
    for item in (
        {"type": "tool_search_output", "call_id": made.call_id, "tools": [maps]},
        {"type": "additional_tools", "role": "developer", "tools": [maps]},
    ):
        second = respond(agent, tools=tools, input=[item], previous_response_id=first.id)
        assert (second.output[0].namespace, second.output[0].name) == ("maps", "weather")
        assert "About places." in prompt_of(agent)
        ResponseItemList.model_validate(agent.http.get(f"{PATH}/{second.id}/input_items").json())
    respond(agent, tools=tools, input="More", previous_response_id=second.id)
    assert agent.engine.script in prompt_of(agent)


def test_structured_output(agent, client):
    class Place(BaseModel):
        city: str

    agent.engine.script = '<think>Easy.</think>{"city": "Paris"}'
    reply = client.responses.parse(model="any", input="Where?", text_format=Place)
    assert reply.output_parsed == Place(city="Paris")
    agent.engine.script = '{"town": "Paris"}'
    refusal(agent, 424, text={"format": {"type": "json_schema", "name": "p", "schema": CITY}})
    assert respond(agent, text={"format": {"type": "json_object"}}).status == "completed"


def test_logprobs_are_those_of_the_text(agent):
    agent.engine.script = "<think>Hm.</think>Hello 🦊"
    events = stream(agent, include=["message.output_text.logprobs"], top_logprobs=2)
    entries = events[-1].response.output[1].content[0].logprobs
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "Hello 🦊"
    assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_a_reply_that_is_cut_short_is_incomplete(agent):
    agent.engine.script = call("weather", city="Llanfairpwllgwyngyll")
    tokens = respond(agent, tools=[WEATHER]).usage.output_tokens
    last = stream(agent, tools=[WEATHER], max_output_tokens=tokens - 12)[-1]
    assert (last.type, last.response.output[0].status) == ("response.incomplete", "incomplete")
    assert last.response.incomplete_details.reason == "max_output_tokens"


def test_max_output_tokens_may_exceed_the_context(agent):
    reply = respond(agent, max_output_tokens=100_000)
    room = agent.engine.limits.max_total_tokens - reply.usage.input_tokens
    assert agent.request.candidates[0].max_new_tokens == room


def test_a_failed_stream_says_so_and_finishes_no_call(agent, client):
    agent.engine.script = call("weather", city="Llanfairpwllgwyngyll")
    tokens = respond(agent, tools=[WEATHER]).usage.output_tokens
    agent.engine.fail_at = (tokens - 12, GenerationError("the model failed"))
    *events, error, failed = stream(agent, tools=[WEATHER])
    assert not [event for event in events if event.type.endswith(".done")]
    assert (error.message, failed.response.error.message) == ("the model failed",) * 2
    assert [item.status for item in failed.response.output] == ["incomplete"]
    assert client.responses.retrieve(failed.response.id).status == "failed"
    assert agent.engine.outcomes[-1] == "generation"
    with pytest.raises(openai.APIError, match="the model failed"):
        list(client.responses.create(model="any", input="Hi", tools=[WEATHER], stream=True))


def test_compaction_is_refused_by_name(client):
    with pytest.raises(openai.NotFoundError, match="compaction is not supported"):
        client.responses.compact(model="any", input="Hi")


def test_a_queue_timeout_is_a_status(agent):
    agent.engine.admission_error = QueueTimeout("waited too long")
    assert refusal(agent, 503, stream=True)["code"] == "timeout"


def test_a_client_that_leaves_frees_its_place(agent):
    agent.engine.pause_at = 1
    with agent.connect(raw_post(PATH, input="Hi", stream=True)) as link:
        read_until(link, b"output_text.delta")
    eventually(lambda: agent.engine.outcomes == ["dropped"])


def test_retrieval_input_items_and_deletion(agent, client):
    agent.engine.script = f"<think>Hm.</think>So.{PARIS}"
    first = client.responses.create(model="any", input="One", instructions="Old", tools=[WEATHER])
    assert client.responses.retrieve(first.id) == first
    agent.engine.script = "Hello"
    items = [
        {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "Sunny"},
        {"role": "assistant", "content": "Two", "id": "same"},
        {"role": "user", "content": "Three", "id": "same"},
    ]
    count = client.responses.input_tokens.count(input=items, previous_response_id=first.id)
    second = client.responses.create(model="any", input=items, previous_response_id=first.id)
    assert count.input_tokens == second.usage.input_tokens
    assert "Old" not in prompt_of(agent)
    listed = list(client.responses.input_items.list(second.id, order="asc", limit=2))
    assert [item.id for item in listed[1:4]] == [item.id for item in first.output]
    assert [item.content[0].text for item in listed if item.type == "message"] == [
        "One",
        "So.",
        "Two",
        "Three",
    ]
    assert list(client.responses.input_items.list(second.id)) == listed[::-1]

    client.responses.delete(first.id)
    for gone in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError):
            gone(first.id)
    assert refusal(agent, previous_response_id=first.id)["code"] == "previous_response_not_found"
    respond(agent, previous_response_id=second.id)
    assert prompt_of(agent).startswith("<s>user\nOne")


@pytest.mark.parametrize("query", ["limit=0", "limit=²", "order=up", "after=nothing"])
def test_a_bad_page_is_refused(agent, query):
    response = agent.http.get(f"{PATH}/{respond(agent).id}/input_items?{query}")
    assert (response.status_code, response.json()["error"]["param"]) == (400, query.split("=")[0])


def test_a_response_says_if_it_is_not_stored(agent, start_server):
    for server, body in ((agent, {"store": False}), (start_server(response_store_bytes=0), {})):
        reply = respond(server, **body)
        assert reply.store is False
        assert server.http.get(f"{PATH}/{reply.id}").status_code == 404


def test_a_response_is_private_to_its_key(start_server):
    server = start_server(api_keys=("mine", "yours"))
    server.http.headers["authorization"] = "Bearer mine"
    reply = respond(server)
    url = f"{PATH}/{reply.id}"
    server.http.headers["authorization"] = "Bearer yours"
    for method, path in (("GET", url), ("GET", f"{url}/input_items"), ("DELETE", url)):
        assert server.http.request(method, path).status_code == 404
    refusal(server, previous_response_id=reply.id)
    refusal(server, input=[{"id": reply.output[0].id}])
    server.http.headers["authorization"] = "Bearer mine"
    assert server.http.get(url).status_code == 200


def test_stored_items_count_against_the_payload_limit(start_server):
    server = start_server(payload_limit=2000)
    references = [{"id": respond(server).output[0].id}] * 20
    assert "--payload-limit" in refusal(server, input=references)["message"]


def test_a_long_prompt_is_refused_as_chat_refuses_it(agent):
    agent.engine.limits = replace(agent.engine.limits, max_input_tokens=5)
    error = refusal(agent)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": []}, "`input` is required"),
        ({"background": True}, "`background`"),
        ({"conversation": "conv_1"}, "`conversation`"),
        ({"prompt": {"id": "pmpt_1"}}, "`prompt`"),
        ({"n": 2}, "`n`"),
        ({"seed": "one"}, "`seed`"),
        ({"tools": [WEATHER, {"type": "web_search"}]}, '"web_search"'),
        ({"tools": [{"type": "web_search", "external_web_access": True}]}, '"web_search"'),
        ({"tools": [{"type": "mcp", "server_label": "a"}]}, '"mcp"'),
        ({"tools": [{"type": "tool_search"}]}, '"tool_search"'),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "`tools[0]` of type function"),
        ({"tools": [WEATHER, WEATHER]}, "one name"),
        ({"tools": [WEATHER], "tool_choice": {"type": "file_search"}}, '"file_search"'),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "x"}}, "`tool_choice`"),
        ({"text": {"format": {"type": "json_schema"}}}, "`schema`"),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, '"compaction"'),
        ({"input": [{"type": "function_call", "name": "a"}]}, "needs `call_id`"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "`image_url`"),
        ({"input": [{"role": "user"}]}, "needs `content`"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(agent, body, words):
    assert words in refusal(agent, **body)["message"]
    assert agent.engine.outcomes == ["validation"]


def test_a_format_is_loose_unless_it_is_strict(agent):
    form = {"type": "json_schema", "name": "p", "schema": {"type": "array", "uniqueItems": True}}
    agent.engine.script = "[1]"
    assert respond(agent, text={"format": form}).output_text == "[1]"
    refusal(agent, 400, text={"format": form | {"strict": True}})
