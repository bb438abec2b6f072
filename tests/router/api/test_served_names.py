"""--served-model-alias and --chat-template, as clients see them."""

from dataclasses import replace

import pytest

from shardline_router.chat.codec import Codec
from tests.router.agent_model import TEMPLATE, agent_model, call, prompt_of

HELLO = [{"role": "user", "content": "Hello"}]


def test_every_name_is_listed_and_found_and_replies_have_the_first(start_server, tiny):
    server = start_server((replace(tiny[0], served_model_alias=("b", "org/c", "b")), tiny[1]))
    listed = [card["id"] for card in server.http.get("/v1/models").json()["data"]]
    assert listed == ["tests/tiny", "b", "org/c"]
    for name in listed:
        assert server.http.get(f"/v1/models/{name}").json()["id"] == name
        assert server.ok("/v1/completions", model=name, prompt="a")["model"] == "tests/tiny"
        assert server.ok(f"/v2/models/{name}/generate", text_input="a")["text_output"]
    assert server.http.get("/v1/models/d").status_code == 404


def test_the_given_template_writes_the_prompt_and_decides_the_form_of_calls(start_server, tmp_path):
    model, _ = agent_model(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("the checkpoint's {{ messages[0].content }}")
    model = replace(model, chat_template="Mine. " + TEMPLATE)
    server = start_server((model, Codec.load(model)))
    server.engine.script = call("wave")
    reply = server.ok(
        "/v1/chat/completions", messages=HELLO, tools=[{"function": {"name": "wave"}}]
    )
    assert prompt_of(server).startswith("Mine. <s>tools")
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "wave"


def test_a_template_that_does_not_parse_stops_the_start(tiny):
    with pytest.raises(ValueError, match=r"--chat-template, line 2: .*endfor"):
        Codec.load(replace(tiny[0], chat_template="a\n{% for m in messages %}"))
