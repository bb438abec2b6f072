import json
import random
from dataclasses import replace

import httpx
import pytest
from openai.types.chat import ChatCompletion

from shardline_router.api.constraint import Constraint
from shardline_router.chat.codec import Codec
from shardline_router.chat.conversation import Conversation, FunctionTool
from tests.router.chat.models import Forbidden, Turn, names
from tests.router.fake_engine import FakeServer, allowed_ids
from tests.router.tokenizers_for_tests import PLAIN_TEMPLATE, byte_level, write_model

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
JSON = Constraint.model_validate({"type": "json_object"})
THINKS = {"template_variables": {"enable_thinking": True}}
# What each kind of model writes before its thinking, and between that and its answer.
AROUND = {
    "own-json": ("[HM]", "[/HM]"),
    "DeepSeek-R1-Distill": ("", "\n</think>\n\n"),
    "DeepSeek-V3.1": ("", "</think>"),
    "GLM-4.6": ("\n<think>", "</think>\n"),
    "Gemma-4": ("<|channel>thought\n", "\n<channel|>"),
    "LFM2.5": ("<think>", "</think>"),
    "Qwen3": ("<think>\n", "\n</think>\n\n"),
    "Qwen3.5": ("", "\n</think>\n\n"),
    "SmolLM3": ("<think>\n", "\n</think>\n"),
    "gpt-oss": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
}


@pytest.mark.parametrize("name", AROUND)
def test_a_format_begins_after_the_thinking(chatter, name):
    model, (before, after) = chatter(name), AROUND[name]
    chat = Conversation(HI, format=JSON, **THINKS)
    assert model.reply(chat, f'{before}No {{JSON.{after}{{"a": 1}}') == Turn(
        '{"a": 1}', "No {JSON."
    )
    with pytest.raises(Forbidden):
        model.reply(chat, f"{before}Hm.{after}Words")
    if not before:
        with pytest.raises(Forbidden):
            model.reply(chat, '{"a": 1}')


@pytest.mark.parametrize("name", AROUND)
def test_effort_none_leaves_no_thinking_open(chatter, name):
    model, (before, after) = chatter(name), AROUND[name]
    chat = Conversation(HI, format=JSON, reasoning_effort="none")
    header = "<|channel|>final<|message|>" if name == "gpt-oss" else ""
    assert model.reply(chat, header + "{}") == Turn("{}")
    with pytest.raises(Forbidden):
        model.reply(chat, f"{before}Hm.{after}{{}}")


def test_a_model_that_thinks_although_the_prompt_closed_the_thinking(chatter):
    chat = Conversation(HI, [FunctionTool("f")])
    assert chatter("Gemma-4").reply(chat, "<|channel>thought\nHm.<channel|>So") == Turn("So", "Hm.")


def test_effort_reaches_the_template(chatter):
    assert "Reasoning: high" in chatter("gpt-oss").chat.prompt(
        Conversation(HI, reasoning_effort="high")
    )
    prompt = chatter("DeepSeek-V3.1").chat.prompt(Conversation(HI, reasoning_effort="low"))
    assert prompt.endswith("<think>")


@pytest.mark.parametrize("name", [name for name in names() if name not in AROUND])
def test_a_plain_chat_needs_no_grammar_and_no_reader(chatter, name):
    plan = chatter(name).plan(Conversation(HI))
    assert (plan.grammar, plan.is_plain) == (None, True)


@pytest.mark.parametrize("name", AROUND)
@pytest.mark.parametrize("budget", [0, 7])
def test_a_budget_closes_the_thinking(chatter, name, budget):
    model, rng = chatter(name), random.Random(0)
    plan = model.plan(Conversation(HI, thinking_budget=budget, separates_reasoning=True, **THINKS))
    guide, ids = plan.grammar.start(), model.ids(AROUND[name][0].rstrip())
    for id in [None, *ids][:-1]:
        guide.next_mask(id)
    letters = model.ids("abc", by_letter=True)
    for _ in range(budget + 20):  # a model that would think for ever
        allowed = allowed_ids(guide.next_mask(ids[-1] if ids else None))
        ids.append(rng.choice(letters) if letters[1] in allowed else allowed[0])
    assert len(model.read(plan, ids).reasoning) == budget
    assert model.chat.form.reasoning.close in model.tokenizer.decode(ids)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    template = "{# </think> #}" + PLAIN_TEMPLATE
    folder = tmp_path_factory.mktemp("thinker")
    model = write_model(folder, byte_level(), template, ("<think>", "</think>"))
    with FakeServer(model, Codec.load(model)) as server:
        yield model, server


SCRIPT = "<think>\nHm.\n</think>\n\n{}"
TOOLS = [{"function": {"name": "f"}}]


def texts(server, script=SCRIPT, **body):
    """The content and the reasoning, which a stream has to agree with, and the reasoning tokens."""
    server.engine.script = script
    body = {"messages": HI, "max_tokens": 50} | body
    reply = server.ok(CHAT, **body)
    details = ChatCompletion.model_validate(reply).usage.completion_tokens_details
    *chunks, last = server.events(CHAT, stream_options={"include_usage": True}, **body)
    message = reply["choices"][0]["message"]
    for key in ("content", "reasoning", "reasoning_content"):
        streamed = "".join(chunk["choices"][0]["delta"].get(key, "") for chunk in chunks)
        assert streamed == message.get(key, "")
    assert message.get("reasoning") == message.get("reasoning_content")
    assert last["usage"] == reply["usage"]
    return message["content"], message.get("reasoning"), details and details.reasoning_tokens


@pytest.mark.parametrize(
    "body",
    [
        {"separate_reasoning": True},
        {"tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "none"},
        {"response_format": {"type": "json_object"}},
    ],
)
def test_reasoning_is_kept_apart(thinker, body):
    server = thinker[1]
    tokens = len(server.engine.codec.encode("<think>\nHm.\n</think>", False).ids)
    assert texts(server, **body) == ("{}", "Hm.", tokens)


def test_reasoning_stays_inline_in_a_plain_chat_or_when_asked(thinker):
    assert texts(thinker[1]) == (SCRIPT, None, None)
    assert texts(thinker[1], tools=TOOLS, separate_reasoning=False)[:2] == (SCRIPT, None)


def test_reasoning_can_be_left_out(thinker):
    assert texts(thinker[1], include_reasoning=False)[:2] == ("{}", None)


def test_thinking_that_is_cut_short_is_still_reasoning(thinker):
    assert texts(thinker[1], separate_reasoning=True, max_tokens=4) == ("", "Hm", 4)


@pytest.mark.parametrize("field", ["thinking_budget", "thinking_token_budget"])
def test_the_budget_is_enforced_over_http(thinker, field):
    server = thinker[1]
    assert texts(server, separate_reasoning=True, **{field: 4})[:2] == ("{}", "Hm.")
    assert "forbids" in json.dumps(server.post(CHAT, messages=HI, **{field: 2}).json())


@pytest.mark.parametrize(("parser", "knows"), [("auto", True), ("deepseek_r1", False)])
def test_the_flag_separates_every_chat(thinker, tiny, start_server, parser, knows):
    model = replace(thinker[0] if knows else tiny[0], reasoning_parser=parser)
    server = start_server((model, Codec.load(model)))
    assert texts(server)[:2] == ("{}", "Hm.")
    assert httpx.get(f"{server.url}/info").json()["chat"]["reasoning"]["close"] == "</think>"


@pytest.mark.parametrize("kind", [" <|constrain|>json", "<|constrain|>json", " json"])
@pytest.mark.parametrize("format", [None, JSON])
def test_a_header_may_name_a_content_type(chatter, kind, format):
    text = f'<|channel|>final{kind}<|message|>{{"a": 1}}'
    assert chatter("gpt-oss").reply(Conversation(HI, format=format), text) == Turn('{"a": 1}')


@pytest.mark.parametrize(
    "header", ["", "<|channel|>other<|message|>", "<|channel|>final x<|message|>"]
)
def test_an_odd_header_stays_out_of_the_text(chatter, header):
    assert chatter("gpt-oss").reply(Conversation(HI), f"{header}Hello") == Turn("Hello")
