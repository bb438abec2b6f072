"""Any history that an agent sends renders on any template, with nothing dropped."""

import random
import re
from dataclasses import replace
from itertools import count

import pytest

from shardline_router.api.context import refuse_if
from shardline_router.chat.conversation import Conversation, FunctionTool, past_call
from tests.router.chat.models import OWN, Chatter, Model, Turn, names
from tests.router.chat.test_forms import CHAT, HI, TOOLS, written

WORD = re.compile(r"word\d+x")


def history(shape):
    """By letter: system, user, assistant, empty, call, 2 calls, text and call, result."""
    words, messages, waiting = (f"word{n}x" for n in count()), [], []
    for letter in shape:
        if letter in "c2t":
            waiting = [f"call_{len(messages)}_{n}" for n in range(2 if letter == "2" else 1)]
            calls = [past_call(id, "read_file", {"path": next(words)}) for id in waiting]
            content = next(words) if letter == "t" else ""
            messages.append({"role": "assistant", "content": content, "tool_calls": calls})
        elif letter == "r":  # in the reverse order of the calls, or for none of them
            id = waiting.pop() if waiting else "lost"
            messages.append({"role": "tool", "tool_call_id": id, "content": next(words)})
        else:
            role = {"s": "system", "u": "user"}.get(letter, "assistant")
            messages.append({"role": role, "content": "" if letter == "e" else next(words)})
    return messages


SHAPES = [
    "ucru",
    "ssu",
    "suasu",
    "sucr",
    "su2rrtrau",
    "uu",
    "uaau",
    "sau",
    "s",
    "uacr",
    "ur",
    "ucu",
]


@pytest.mark.parametrize("name", names())
def test_nothing_is_dropped(chatter, name):
    rng = random.Random(0)
    drawn = ["".join(rng.choices("suuaec2trr", k=rng.randint(1, 8))) for _ in range(40)]
    for shape in SHAPES + drawn:
        messages = history(shape)
        for tools in (TOOLS[:1], ()):
            prompt = chatter(name).chat.prompt(Conversation(messages, tools))
            assert sorted(WORD.findall(prompt)) == sorted(WORD.findall(str(messages))), shape
            assert prompt.count("Reads") == len(tools), shape
            assert "None" not in prompt


@pytest.mark.parametrize("name", names())
def test_a_plain_history_is_the_templates_own(chatter, name):
    model, messages = chatter(name), history("suau")
    expected = model.tokenizer.apply_chat_template(
        messages, chat_template=model.template, add_generation_prompt=True, tokenize=False
    )
    assert model.chat.prompt(Conversation(messages)) == expected


@pytest.mark.parametrize("name", names("calls"))
def test_results_follow_in_the_order_of_their_calls(chatter, name):
    prompt = chatter(name).chat.prompt(Conversation(history("u2rr"), TOOLS))
    assert prompt.index("word4x") < prompt.index("word3x")
    assert "returned:" not in prompt


@pytest.mark.parametrize("name", names())
def test_arguments_that_were_cut_short_are_kept(chatter, name):
    messages = history("ucr")
    messages[1]["tool_calls"] = [past_call("call_1_0", "read_file", '{"path": "word9x')]
    assert "word9x" in chatter(name).chat.prompt(Conversation(messages, TOOLS))


@pytest.mark.parametrize("name", [*names("reasoning"), "SmolLM3", "DeepSeek-V3.1"])
def test_reasoning_that_is_sent_back_is_rendered(chatter, name):
    messages = history("utr")
    messages[1]["reasoning_content"] = "I should look."
    assert chatter(name).chat.prompt(Conversation(messages, TOOLS)).count("I should look.") == 1


def test_r1s_template_drops_reasoning_wherever_it_stands(chatter):
    model, inline = chatter("DeepSeek-R1-Distill"), "<think>Hm.</think>So."
    for message in history("ac"):
        assert "Hm." not in model.render(
            [*HI, message | {"content": inline, "reasoning_content": "Hm."}]
        )


@pytest.mark.parametrize("field", ["reasoning_content", "thinking"])
def test_text_before_a_call_is_no_final_answer(chatter, field):
    published = chatter("gpt-oss")
    template = published.template.replace("reasoning_content", field)
    model, messages = Chatter("", replace(published.model, template=template)), history("utr")
    assert "<|channel|>final" not in model.chat.prompt(Conversation(messages, TOOLS))
    messages[1]["reasoning_content"] = "Hm."
    parts = ["<|channel|>analysis<|message|>Hm.", "<|channel|>commentary<|message|>word2x", " to="]
    prompt = model.chat.prompt(Conversation(messages, TOOLS))
    assert "<|end|><|start|>assistant".join(parts) in prompt


ODD = [
    {"type": "string", "pattern": "(?<=a)b", "format": "odd"},
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"type": ["string", "null", 3], "description": 5},
    {"type": "array", "items": [True], "minItems": 3, "maxItems": "two"},
    {"type": "object", "properties": [1], "required": "a", "additionalProperties": 3},
    {"type": "integer", "minimum": 2, "maximum": 1},
    {"$ref": "#/properties/odd"},
    {"$ref": 7},
    {"anyOf": [{"type": "array", "items": {"$ref": "#/properties/odd"}}, {"$ref": "#"}]},
    {"allOf": [], "not": {}, "enum": []},
    {"enum": ["\0", "\x7f", ""]},
    False,
    None,
]


@pytest.mark.parametrize("name", ["own-json", "own-python", "Qwen3-Coder", "Gemma-4", "gpt-oss"])
def test_a_tool_that_is_not_strict_never_fails(chatter, name):
    model, turn = chatter(name), Turn(calls=[("read_file", {"path": "a"})])
    for odd in ODD:
        whole = [odd] if isinstance(odd, dict) else []
        for schema in [{"properties": {"odd": odd, "": odd}, "required": ["odd"]}, *whole]:
            chat = replace(CHAT, tools=[TOOLS[0], FunctionTool("odd", "Is odd", schema)])
            assert "Is odd" in model.chat.prompt(chat)
            assert model.reply(chat, written(model, turn)) == turn


def test_text_parts_and_both_kinds_of_instruction_are_kept_apart(server):
    parts = [{"type": "text", "text": text} for text in ("First.", "Second.")]
    messages = [{"role": role, "content": parts} for role in ("system", "developer")]
    prompt = server.ok("/chat_tokenize", messages=[*messages, *HI])["templated_text"]
    assert prompt.count("First.\nSecond.") == 2


def test_tools_that_are_too_large_together_keep_their_arguments_types(chatter):
    model, compiled = chatter("own-tagged"), []

    def compile(lark, param):
        compiled.append(lark)
        refuse_if(len(lark) > 3000, param, "is too large")
        return model.codec.grammars.compile(lark, param)

    schemas = [{"properties": {"a": {"enum": [f"{n}{m}" for m in range(50)]}}} for n in range(9)]
    chat = Conversation(HI, [FunctionTool(f"f{n}", "", schema) for n, schema in enumerate(schemas)])
    model.chat.plan(chat, "", compile, "format")
    compiled.clear()
    plan, turn = model.chat.plan(chat, "", compile, "format"), Turn(calls=[("f1", {"a": "12"})])
    assert model.reply(chat, written(model, turn), plan=plan) == turn
    assert len(compiled) == 1


def test_a_result_is_introduced_where_the_template_would_pass_it_off_as_the_users():
    template = OWN["own-json"].template.replace("m.role }}", "m.role | replace('tool', 'user') }}")
    prompt = Chatter("", Model("</s>", template=template)).chat.prompt(Conversation(history("ucr")))
    assert "read_file returned: word2x" in prompt
