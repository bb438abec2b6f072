"""A tiny model that thinks and calls tools in Qwen's form, and scripts for it."""

import json

from shardline_router.chat.codec import Codec
from tests.router.tokenizers_for_tests import byte_level, write_model

TEMPLATE = (
    "{% if tools %}<s>tools\n{{ tools | tojson }}</s>\n{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{% if not loop.first %}{{ '\\n' }}{% endif %}"
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def agent_model(folder):
    tags = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    model = write_model(folder, byte_level(), TEMPLATE, tags)
    return model, Codec.load(model)


def call(name, **arguments):
    written = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{written}\n</tool_call>"


def prompt_of(server):
    """Of the latest request, as the engine got it."""
    vocabulary = server.engine.codec.vocabulary
    return "".join(vocabulary.label(id) for id in server.request.candidates[0].prompt_ids)


def named_events(response):
    """The events of a stream in which each has a name, which its data repeats."""
    assert response.status_code == 200, response.text
    events = []
    for block in response.text.removesuffix("\n\n").split("\n\n"):
        if not block.startswith(":"):
            name, data = block.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events
