"""Tool calls in each format, from an engine that draws any token that the grammar allows."""

import json

import httpx
import jsonschema
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from shardline_router.chat.codec import Codec
from tests.router.fake_engine import FakeServer
from tests.router.tokenizers_for_tests import TOOL_TEMPLATES, byte_level, write_model

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
SCHEMAS = {
    "weather": {
        "type": "object",
        "properties": {"city": {"$ref": "#/$defs/city"}},
        "required": ["city"],
        "$defs": {"city": {"type": "string", "maxLength": 6}},
    },
    "weather_map": {"type": "object", "properties": {}},
}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()]

_ONE = '{"name": "weather", "arguments": {"city": "P}\\"s"}}'
_TWO = '{"name": "weather_map", "arguments": {}}'
_TAGGED = f"Wait.<tool_call>\n{_ONE}\n</tool_call><tool_call>\n{_TWO}\n</tool_call>"
# The template, the tags that are tokens, and calls as such a model writes them.
STYLES = {
    "hermes": ("hermes", (), _TAGGED),
    "qwen": ("hermes", ("<tool_call>", "</tool_call>", "<think>"), "<think>" + _TAGGED),
    "mistral": ("mistral", (), f"[TOOL_CALLS] [{_ONE}, {_TWO}]"),
    "llama": ("llama", (), _ONE.replace("arguments", "parameters")),
    "plain": ("plain", (), f"{_ONE}\n{_TWO}"),
}
MARKED = ("hermes", "qwen", "mistral")


@pytest.fixture(scope="module", params=STYLES)
def styled(request, tmp_path_factory):
    template, tags, _ = STYLES[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    model = write_model(folder, byte_level(), TOOL_TEMPLATES[template], tags)
    with FakeServer(model, Codec.load(model)) as server:
        yield request.param, server


def answer(server, script, **body):
    """The one choice, which has to be the same when the client puts it together from a stream."""
    server.engine.script = script
    body = {"messages": HI, "tools": TOOLS, "seed": 0, "max_tokens": 300} | body
    (whole,) = ChatCompletion.model_validate(server.ok(CHAT, **body)).choices
    state = ChatCompletionStreamState()
    for event in server.events(CHAT, **body):
        state.handle_chunk(ChatCompletionChunk.model_validate(event))
    (joined,) = state.current_completion_snapshot.choices
    assert (calls_of(joined), joined.finish_reason) == (calls_of(whole), whole.finish_reason)
    assert (joined.message.content or "") == (whole.message.content or "")
    ids = [call.id for call in joined.message.tool_calls or []]
    assert len(set(ids)) == len(ids)
    assert all(id.count("call_") == 1 for id in ids)
    return whole


def calls_of(choice):
    return [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or []]


def test_auto_reads_the_models_own_calls(styled):
    style, server = styled
    choice = answer(server, STYLES[style][2])
    expected = [("weather", '{"city": "P}\\"s"}'), ("weather_map", "{}")]
    assert calls_of(choice) == expected[: 1 if style == "llama" else 2]
    assert choice.message.content == {"hermes": "Wait.", "qwen": "<think>Wait."}.get(style)
    assert choice.finish_reason == "tool_calls"


@pytest.mark.parametrize("prose", ['It is {"name": 1}, <tool', "[TOOL", "\nSo"])
def test_auto_lets_the_model_answer_in_words(styled, prose):
    choice = answer(styled[1], prose)
    assert (choice.message.content, choice.finish_reason, calls_of(choice)) == (prose, "stop", [])


def test_auto_cannot_call_an_unknown_tool(styled):
    style, server = styled
    server.engine.script = STYLES[style][2].replace("weather", "launch")
    if style in MARKED:
        assert "forbids" in server.post(CHAT, messages=HI, tools=TOOLS).text
    else:  # nothing has committed the reply to a call
        assert answer(server, server.engine.script).message.content == server.engine.script


def test_a_marker_spelt_letter_by_letter_does_not_escape_the_grammar(styled):
    style, server = styled
    text = STYLES[style][2].removeprefix("<think>").replace("city", "town")
    server.engine.script = [server.engine.codec.encode(letter, False).ids[0] for letter in text]
    assert "forbids" in server.post(CHAT, messages=HI, tools=TOOLS).text


def test_an_answer_in_a_response_format_may_quote_a_marker(styled):
    server, text = styled[1], '{"a": "<tool_call> or [TOOL_CALLS] opens a call"}'
    letters = [server.engine.codec.encode(letter, False).ids[0] for letter in text]
    assert answer(server, letters, response_format={"type": "json_object"}).message.content == text


def test_auto_with_a_tokenizer_that_opens_every_text_with_a_space(start_server, tiny_pieces):
    server = start_server(tiny_pieces)
    assert answer(server, "The cat").message.content == "The cat"
    choice = answer(server, _TWO)
    assert (choice.message.content, calls_of(choice)) == (None, [("weather_map", "{}")])


def test_a_result_is_named_after_the_latest_call_with_its_id(server):
    history = [*HI]
    for name, result in [("weather", "rain"), ("weather_map", "a map")]:
        call = {"id": "0", "function": {"name": name}}  # TGI gave every call this id
        history.append({"role": "assistant", "tool_calls": [call]})
        history.append({"role": "tool", "tool_call_id": "0", "content": result})
    text = server.ok("/chat_tokenize", messages=history)["templated_text"]
    assert "weather returned: rain" in text
    assert "weather_map returned: a map" in text


@pytest.mark.parametrize(
    "options",
    [
        {"tool_choice": "required"},
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
        {"tool_choice": "weather"},
    ],
)
def test_forced_calls_are_valid_whatever_the_model_draws(styled, options):
    for seed in range(3):
        choice = answer(styled[1], None, seed=seed, max_tokens=500, **options)
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        for name, arguments in calls_of(choice):
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])
            assert options["tool_choice"] == "required" or name == "weather"
        assert len(calls_of(choice)) == 1 or options == {"tool_choice": "required"}


def test_a_call_cut_short_ends_with_length(styled):
    choice = answer(styled[1], None, tool_choice="required", max_tokens=3)
    assert (choice.finish_reason, choice.message.content) == ("length", "")


def test_tools_and_a_response_format_allow_either(styled):
    style, server = styled
    json_only = {"response_format": {"type": "json_object"}}
    assert answer(server, '{"name": "Bob"}', **json_only).message.content == '{"name": "Bob"}'
    calls = STYLES[style][2].removeprefix("<think>").removeprefix("Wait.")
    assert answer(server, calls, **json_only).finish_reason == "tool_calls"


def test_the_prompt_has_the_tools_and_what_they_returned(styled):
    style, server = styled
    call = {"id": "call_1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    history = [
        *HI,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "rain"},
    ]
    text = server.ok("/chat_tokenize", messages=history, tools=TOOLS)["templated_text"]
    assert all(part in text for part in ["weather_map", '{"city": "Oslo"}', "rain"])
    assert ("<s>tools" in text) == (style != "plain")
    text = server.ok("/chat_tokenize", messages=HI, tools=TOOLS, tool_choice="none")[
        "templated_text"
    ]
    assert "weather" not in text


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tool_choice": "other"}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name"),
        (
            {
                "tools": [
                    {"function": {"name": "a", "parameters": {"type": "array"}, "strict": True}}
                ]
            },
            "tools",
        ),
        ({"tools": [{"type": "custom"}]}, "tools[0].custom"),
    ],
)
def test_bad_tools_are_refused(server, body, param):
    assert (
        server.post(CHAT, **{"messages": HI, "tools": TOOLS} | body).json()["error"]["param"]
        == param
    )


@pytest.mark.parametrize(
    ("schema", "place"),
    [
        ({"type": "array", "uniqueItems": True}, ""),
        ({"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z.]+$"}, ""),
        (
            {
                "type": "array",
                "items": {"type": "string", "format": "odd"},
                "minItems": 1,
            },
            ".items",
        ),
        ({"$ref": "other.json"}, ""),
        ({"type": "text"}, ""),
    ],
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(server, schema, place):
    def post(strict):
        parameters = {"properties": {"to": schema}, "required": ["to"]}
        tool = {"function": {"name": "mail", "parameters": parameters, "strict": strict}}
        return server.post(CHAT, messages=HI, tools=[*TOOLS, tool])

    assert post(False).status_code == 200
    message = post(True).json()["error"]["message"]
    assert f"mail cannot be enforced at `properties.to{place}" in message


@pytest.mark.parametrize(("mode", "finish"), [("auto", "stop"), ("required", "tool_calls")])
def test_allowed_tools_are_all_that_can_be_called_but_the_model_sees_the_rest(styled, mode, finish):
    style, server = styled
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "weather_map"}}]}
    choice = {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    reply = answer(server, "Hello" if mode == "auto" else None, **choice)
    assert reply.finish_reason == finish
    assert {name for name, _ in calls_of(reply)} <= {"weather_map"}
    assert (
        "city" in server.ok("/chat_tokenize", messages=HI, tools=TOOLS, **choice)["templated_text"]
    )
    if mode == "required" or style in MARKED:
        server.engine.script = STYLES[style][2]
        assert "forbids" in server.post(CHAT, messages=HI, tools=TOOLS, **choice).text


def test_a_custom_tool_gets_raw_input_that_its_grammar_allows(styled):
    server = styled[1]
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": r'"[ab]\n\\'}}
    body = {
        "tools": [{"type": "custom", "custom": {"name": "run", "format": grammar}}],
        "tool_choice": {"type": "custom", "custom": {"name": "run"}},
        "max_tokens": 200,
        "seed": 0,
    }
    server.engine.script = None
    message = ChatCompletion.model_validate(server.ok(CHAT, messages=HI, **body)).choices[0].message
    (call,) = message.tool_calls
    assert call.custom.input in ('"a\n\\', '"b\n\\')
    deltas = [event["choices"][0]["delta"] for event in server.events(CHAT, messages=HI, **body)]
    parts = [part["custom"]["input"] for delta in deltas for part in delta.get("tool_calls", [])]
    assert "".join(parts) == call.custom.input
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    history = [*HI, message.model_dump(exclude_none=True), result]
    prompt = server.ok("/chat_tokenize", messages=history, **body)["templated_text"]
    assert json.dumps(call.custom.input) in prompt


def test_a_custom_tools_bad_grammar_is_refused_by_name(server):
    grammar = {"type": "grammar", "grammar": {"syntax": "lark", "definition": "start: missing"}}
    tools = [*TOOLS, {"type": "custom", "custom": {"name": "run", "format": grammar}}]
    message = server.post(CHAT, messages=HI, tools=tools).json()["error"]["message"]
    assert "run cannot be enforced" in message
    assert "missing" in message


def test_info_says_what_was_found(styled):
    style, server = styled
    calls = httpx.get(f"{server.url}/info").json()["chat"]["tool_calls"]
    assert calls["source"] == ("prompt" if style == "plain" else "chat_template")
    assert calls["parallel"] == (style != "llama")
    assert calls["example"].startswith("[TOOL_CALLS] [") == (style == "mistral")
