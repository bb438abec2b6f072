"""The law: what a template writes for a turn is allowed by the grammar, and parses back to it."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest

from shardline_router.chat.conversation import Conversation, CustomTool, FunctionTool
from tests.router.chat.models import (
    MODELS,
    PUBLISHED,
    Chatter,
    Forbidden,
    Model,
    Turn,
    names,
    own_template,
)
from tests.router.fake_engine import allowed_ids

HI = [{"role": "user", "content": "Hi"}]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
EDIT = {"type": "object", "properties": {"old": STRING, "new": STRING, "all": {"type": "boolean"}}}
TOOLS = [
    FunctionTool(
        "read_file",
        "Reads",
        {"properties": {"path": STRING, "offset": INTEGER, "limit": INTEGER}, "required": ["path"]},
    ),
    FunctionTool("read", "Takes nothing"),
    FunctionTool(
        "edit.v2",
        "Edits",
        {
            "type": "object",
            "properties": {
                "text": STRING,
                "edits": {"type": "array", "items": {"$ref": "#/$defs/edit"}},
                "tags": {"type": "array", "items": STRING},
                "ratio": {"type": "number"},
                "dry": {"type": "boolean"},
                "mode": {"enum": ["fast", "safe"]},
                "note": {"anyOf": [STRING, {"type": "null"}]},
                "extra": {"type": "object"},
            },
            "$defs": {"edit": EDIT},
        },
    ),
]
CHAT = Conversation(HI, TOOLS, template_variables={"enable_thinking": True})
READ = ("read_file", {"limit": 5, "path": "a.py", "offset": -2})
AWKWARD = [
    {"text": 'if (a) {\n\tsay("}\\n", [1]);\n}', "dry": True, "ratio": -0.5},
    {"text": "it's <b>café</b> 🦊, <think> </tool_call> print('x')", "note": None, "dry": False},
    {"text": "123", "note": "a note", "mode": "safe"},
    {"text": "", "tags": ["a, b", "it's", ""], "extra": {}},
    {"text": " true \n", "edits": [{"all": True, "new": 'a"]}', "old": "b\n"}, {}], "tags": []},
    {"extra": {"deep": {"list": [1, 2.5, None, "x"], "a key": False}}},
]


def written(model, turn):
    """What the template writes for `turn` after the prompt, up to the token that ends it."""
    calls = [
        {"id": f"abcdefgh{n}", "type": "function", "function": {"name": name, "arguments": values}}
        for n, (name, values) in enumerate(turn.calls)
    ]
    message = {"role": "assistant", "content": turn.content}
    message |= {"tool_calls": calls} if calls else {}
    if turn.reasoning:
        message |= {"reasoning_content": turn.reasoning, "thinking": turn.reasoning}
    prompt = model.render(HI, add_generation_prompt=True, enable_thinking=True).partition("Hi")[2]
    whole = model.render([*HI, message], enable_thinking=True).partition("Hi")[2]
    if not whole.startswith(prompt):  # the prompt opens a thinking that the template then drops
        header, opened, _ = prompt.partition("<think>")
        assert opened
        assert whole.startswith(header)
        whole = prompt + "</think>" + whole.removeprefix(header).rpartition("</think>")[2]
    reply = whole.removeprefix(prompt)
    return min((reply.partition(end)[0] for end in model.ends), key=len)


def check(model, turn, chat=CHAT):
    text, plan = written(model, turn), model.plan(chat)
    assert model.reply(chat, text, plan=plan) == turn
    assert model.reply(chat, text, by_letter=True, plan=plan) == turn


def test_every_published_template_is_tested():
    assert {path.stem for path in PUBLISHED.glob("*.jinja")} <= MODELS.keys()


@pytest.mark.parametrize("name", names())
def test_text(chatter, name):
    for text in ["Hello <b>there</b>.\n\n[1] 🦊", '{"name": "Bob", "parameters": {}}', "[read"]:
        check(chatter(name), Turn(text))


@pytest.mark.parametrize("name", names("calls"))
def test_one_call(chatter, name):
    for call in [READ, ("read", {})]:
        check(chatter(name), Turn(calls=[call]))
        check(chatter(name), Turn(calls=[call]), replace(CHAT, requires_call=True))


@pytest.mark.parametrize("name", names("calls"))
def test_awkward_values(chatter, name):
    for arguments in AWKWARD:
        check(chatter(name), Turn(calls=[("edit.v2", arguments)]))


@pytest.mark.parametrize("name", names("several"))
def test_several_calls(chatter, name):
    turn = Turn(calls=[READ, ("read", {}), READ])
    check(chatter(name), turn)
    with pytest.raises(Forbidden):
        check(chatter(name), turn, replace(CHAT, parallel_calls=False))


@pytest.mark.parametrize("name", names("calls"))
def test_text_beside_a_call(chatter, name):
    model, turn = chatter(name), Turn("Let me look.", calls=[READ])
    text = written(model, turn)
    if turn.content not in text:  # the template drops it, but a model may still write it
        thinking, close, call = text.rpartition("</think>")
        text = thinking + close + turn.content + call
    is_reasoning = name == "gpt-oss"  # as its template has it
    assert model.reply(CHAT, text) == (Turn("", turn.content, [READ]) if is_reasoning else turn)


@pytest.mark.parametrize("name", names("reasoning"))
def test_reasoning(chatter, name):
    thought = 'Shall I write <tool_call>, or {"name": "read"?\n\nYes.'
    check(chatter(name), Turn(reasoning=thought, calls=[READ]))
    check(chatter(name), Turn(reasoning=thought, calls=[READ]), replace(CHAT, requires_call=True))
    if name != "Gemma-4":  # which writes reasoning only before a call
        check(chatter(name), Turn("Hello.", thought))


@pytest.mark.parametrize("name", names("calls"))
def test_arguments_are_held_to_the_schema(chatter, name):
    for arguments in [{"offset": 1}, {"path": "a", "limit": "many"}, {"path": "a", "other": 1}]:
        with pytest.raises(Forbidden):
            check(chatter(name), Turn(calls=[("read_file", arguments)]))


STRICT = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "size": {"type": "integer", "minimum": 3, "maximum": 12},
        "kind": {"enum": ["x", "2", 1, None]},
        "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
        "inner": {"$ref": "#/$defs/inner"},
    },
    "required": ["code", "size", "kind", "inner"],
    "$defs": {"inner": {"type": "object", "properties": {"a": {"const": "b"}}, "required": ["a"]}},
}


@pytest.mark.parametrize("name", names())
@pytest.mark.parametrize("strict", [True, False])
def test_a_required_call_is_valid_whatever_the_model_draws(chatter, name, strict):
    model, schema = chatter(name), STRICT
    if not strict:  # where strings are unescaped, only a strict tool's pattern is enforced
        schema = STRICT | {"properties": STRICT["properties"] | {"code": {"enum": ["ab", "c"]}}}
    tool = FunctionTool("f", parameters=schema, strict=strict)
    plan = model.plan(
        Conversation(HI, [tool], requires_call=True, parallel_calls=False, thinking_budget=0)
    )
    rng = random.Random(0)
    for _ in range(3):
        guide, ids = plan.grammar.start(), [None]
        while ids[-1] not in model.codec.end_ids:
            allowed = allowed_ids(guide.next_mask(ids[-1]))
            if len(allowed) > 200:  # it is free text, so cut that short
                ids += model.ids(model.chat.form.reasoning.close)
                for id in ids[-len(model.ids(model.chat.form.reasoning.close)) : -1]:
                    guide.next_mask(id)
            else:
                ids.append(rng.choice(allowed))
        ((called, arguments),) = model.read(plan, ids[1:]).calls
        assert called == "f"
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("name", names("calls"))
def test_a_reply_may_be_cut_short_anywhere(chatter, name):
    model = chatter(name)
    ids = model.ids(written(model, Turn(calls=[("edit.v2", AWKWARD[4])])))
    plan = model.plan(CHAT)
    whole = model.read(plan, ids).calls[0][1]
    for length in range(1, len(ids), 3):
        for _, arguments, _ in model.read(plan, ids[:length]).calls:
            assert whole.startswith(arguments[: arguments.rfind(" ") + 1])


_CALL = '{"name": "read_file", "arguments": {"path": "a"}}'
_PATH = [("read_file", {"path": "a"})]
_NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "text", "turn"),
    [
        ("Granite-3.3", f"<|tool_call|>[{_CALL}, {_CALL}]", Turn(calls=_PATH * 2)),
        ("Mistral-Nemo", f"[TOOL_CALLS][{_CALL}]", Turn(calls=_PATH)),
        ("Mistral-Small-3.2", '[TOOL_CALLS]read_file[ARGS]{"path":"a"}', Turn(calls=_PATH)),
        (
            "Llama-3.1-Instruct",
            "<|python_tag|>" + _CALL.replace("arguments", "parameters"),
            Turn(calls=_PATH),
        ),
        (
            "LFM2.5",
            '<|tool_call_start|>[read_file(path="\\u0061")]<|tool_call_end|>',
            Turn(calls=_PATH),
        ),
        (
            "gpt-oss",
            f"<|channel|>analysis<|message|>Hm.{_NEXT}<|channel|>commentary<|message|>Wait.{_NEXT}"
            '<|channel|>commentary to=functions.read_file <|constrain|>json<|message|>{"path":"a"}',
            Turn("Wait.", "Hm.", _PATH),
        ),
        ("Qwen3", "\n\n".join([f"<tool_call>\n{_CALL}\n</tool_call>"] * 2), Turn(calls=_PATH * 2)),
        (
            "Qwen3-Coder",
            "So.\n<function=read_file>\n<parameter=path>\na\n</parameter>\n</function>\n</tool_call>",
            Turn("So.", "", _PATH),
        ),
        (
            "Llama-3.1-Instruct",
            '{"type": "function", "name": "read_file", "parameters": {"path": "a"}}',
            Turn(calls=_PATH),
        ),
        ("SmolLM3", f"<think>\n{_CALL}\n</think>\n\n{_CALL}", Turn("", _CALL, _PATH)),
        ("Gemma-3", f"Let me look.\n{_CALL}\n{_CALL}", Turn("Let me look.", "", _PATH * 2)),
        ("Gemma-3", f"Sure:\n```json\n{_CALL}\n```", Turn("Sure:", "", _PATH)),
        (
            "Phi-3.5",
            '```\n{\n  "name": "read_file",\n  "arguments": {\n    "path": "a"\n  }\n}\n```',
            Turn(calls=_PATH),
        ),
        ("Phi-3.5", '```json\n{"name": "read_on"}\n```', Turn('```json\n{"name": "read_on"}\n```')),
    ],
)
def test_what_models_write_and_their_templates_do_not(chatter, name, text, turn):
    assert chatter(name).reply(CHAT, text) == turn


PATCH = r"""
start: "*** Begin" LF hunk+ "*** End" LF?  // a comment
?hunk: "*** Add: " name LF line+
name: /(.+)/
line: ("+" | "-") /(.*)/ LF -> change
%import common.LF
"""
SUMS = 'start: sum\nsum: INT | "(" sum "+" sum ")"\n%import common.INT\n%ignore " "'


@pytest.mark.parametrize("name", names("calls"))
@pytest.mark.parametrize(
    ("syntax", "definition", "good", "bad"),
    [
        ("text", "", 'a "b" \\n\n🦊', None),
        ("regex", r'\d+ "[^a]*"\s\w', '12 "\\\n"\tx', '12 "a" x'),
        ("regex", r"^(?i:a/b)\.\p{L}+$", "A/B.é", "a/b.1"),
        ("lark", PATCH, '*** Begin\n*** Add: a\n+f("\\n")\n-\n*** End', "*** Begin\n+a\n*** End"),
        ("lark", SUMS, "(1 + (2+3))", "(1 + 2"),
    ],
)
def test_custom_tools(chatter, name, syntax, definition, good, bad):
    model, chat = chatter(name), replace(CHAT, tools=[CustomTool("run", "", syntax, definition)])

    def reply(text):
        reply = written(model, Turn(calls=[("run", {"input": text})]))
        if model.chat.form.calls.syntax == "python" and syntax != "text":  # it has to be as in JSON
            head, _, tail = written(model, Turn(calls=[("run", {"input": "?"})])).partition("'?'")
            reply = head + json.dumps(text, ensure_ascii=False) + tail
        return model.reply(chat, reply)

    assert reply(good) == Turn(calls=[("run", good)])
    if bad:
        with pytest.raises(Forbidden):
            reply(bad)


def test_a_template_that_writes_only_ids_gets_ids_with_names():
    model = Chatter(
        "", Model("</s>", template=own_template("<do>{{ c.id }} {{ f.arguments | tojson }}"))
    )
    assert model.reply(CHAT, '<do>functions.read_file:12 {"path": "a"}') == Turn(calls=_PATH)


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        ({"open": "<act>", "close": "</act>", "content": "json"}, f"<act>{_CALL}</act>"),
        (
            {
                "open_pattern": r"\s*<act=(?P<name>[^>]+)>",
                "close": "</act>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<p=(?P<key>\w+)>\s*(?P<value>.*?)\s*</p>"},
                "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
            },
            "<act=read_file>\n<p=path>\na\n</p>\n</act>",
        ),
    ],
)
def test_a_response_template_wins_over_the_chat_template(calls, text):
    fields = {"thinking": {"open": "<mull>", "close": "</mull>"}, "content": {"close": "</s>"}}
    fields["tool_calls"] = calls | {"repeats": True}
    model = Chatter("own-json", response_template={"start_anchor": "assistant\n", "fields": fields})
    assert model.chat.form.summary()["tool_calls"]["source"] == "response_template"
    assert model.reply(CHAT, f"<mull>Hm.</mull>So.{text}") == Turn("So.", "Hm.", _PATH)


@pytest.mark.parametrize(
    ("name", "family"), [("Qwen3", "qwen3"), ("Qwen3.5", "qwen3_5"), ("Gemma-4", "gemma4")]
)
def test_transformers_own_response_templates_agree(name, family):
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS as declared

    (response_template,) = (each for families, each in declared.items() if family in families)
    model = Chatter(name, response_template=response_template)
    assert model.chat.form.source == "response_template"
    check(model, Turn(reasoning="Hm.", calls=[READ, READ]))


def test_a_faulty_response_template_is_passed_over(caplog):
    model = Chatter("own-json", response_template={"fields": {"tool_calls": "<act>"}})
    assert model.chat.form.source == "chat_template"
    assert "response_template is not used" in caplog.text
