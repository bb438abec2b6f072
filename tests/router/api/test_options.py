"""What every dialect shares on the way to a `Request`."""

import pytest

from shardline_router.api.openai.chat import ChatReply
from shardline_router.api.openai.completions import CompletionReply
from shardline_router.api.openai.schema import ChatBody, CompletionBody
from shardline_router.api.tgi.schema import GenerateBody, Parameters
from shardline_router.api.tgi.translate import to_request

HI = [{"role": "user", "content": "Hi"}]
KSERVE = "/v2/models/tiny/generate"


@pytest.mark.parametrize(
    ("shape", "reply"), [(ChatBody, ChatReply), (CompletionBody, CompletionReply)]
)
def test_a_new_field_of_v1_reaches_sampling_by_its_name(server, shape, reply):
    class Extended(shape):
        share_penalty: float = 0.0

    data = {"messages": HI, "prompt": "Hi", "share_penalty": 0.25}
    assert reply(shape(**data), server.context).request.sampling.share_penalty == 0
    assert reply(Extended(**data), server.context).request.sampling.share_penalty == 0.25


def test_a_new_field_of_tgi_reaches_sampling_by_its_name(server):
    class Extended(Parameters):
        min_p: float | None = None

    def min_p(parameters):
        body = GenerateBody(inputs="Hi", parameters=parameters)
        return to_request(body, server.context, streamed=False).sampling.min_p

    assert min_p(Extended(min_p=0.25)) == 0.25
    assert min_p(Extended()) == min_p(Parameters(min_p=0.25)) == 0


def test_kserve_chat_is_rendered_with_its_template_options(server):
    options = {"chat": True, "chat_template_kwargs": {"opening": "So"}, "max_completion_tokens": 7}
    server.ok(KSERVE, text_input="Hi", parameters=options)
    (candidate,) = server.request.candidates
    prompt = "".join(server.engine.codec.token_texts(candidate.prompt_ids))
    assert (prompt, candidate.max_new_tokens) == ("<s>user\nHi</s>\n<s>assistant\nSo", 7)


def test_kserve_chat_writes_a_call_as_text(server):
    server.engine.script = None
    tools = [{"function": {"name": "now"}}]
    options = {"chat": True, "tools": tools, "tool_choice": "now", "seed": 0}
    reply = server.ok(KSERVE, text_input="Hi", parameters=options)
    assert reply["text_output"] == '{"name": "now", "arguments": {}}'


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("", {}, "`prompt` cannot be empty"),
        ("Hi", {"suffix": "x"}, "`suffix` is not supported"),
        ("Hi", {"n": 2}, "`n` is not supported here"),
        ("Hi", {"chat": True, "functions": [{}]}, "`functions` is not supported"),
    ],
)
def test_kserve_refuses_what_it_cannot_honour(server, text, options, words):
    response = server.post(KSERVE, text_input=text, parameters=options)
    assert response.status_code == 400
    assert words in response.json()["error"]
