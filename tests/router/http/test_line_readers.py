"""Streams as the line readers of requests and httpx see them."""

import json

import pytest
import requests

TEXT = "café 进入 \u2028 \u2029 \x85 \x1c \x0b \r 🙂 end"
HI = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/generate_stream": ({"inputs": "a"}, lambda e: e["generated_text"]),
    "/v1/completions": ({"prompt": "a", "max_tokens": 99}, lambda e: e["choices"][0]["text"]),
    "/v1/chat/completions": ({"messages": HI}, lambda e: e["choices"][0]["delta"].get("content")),
    "/v1/responses": ({"input": "a"}, lambda e: e.get("delta")),
    "/v1/messages": ({"messages": HI, "max_tokens": 99}, lambda e: e.get("delta", {}).get("text")),
    "/v2/models/tiny/generate_stream": (
        {"text_input": "a", "max_tokens": 99},
        lambda e: e["text_output"],
    ),
}


def with_requests(server, path, body):
    with requests.Session() as session:
        session.trust_env = False
        response = session.post(server.url + path, json=body, stream=True, timeout=20)
        return list(response.iter_lines(decode_unicode=True))


def with_httpx(server, path, body):
    with server.http.stream("POST", path, json=body) as response:
        return list(response.iter_lines())


@pytest.mark.parametrize("read", [with_requests, with_httpx])
@pytest.mark.parametrize("path", ROUTES)
def test_text_in_any_script_comes_through(server, path, read):
    server.engine.script = TEXT
    body, text_of = ROUTES[path]
    lines = read(server, path, body | {"stream": True})
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    assert "".join(text_of(event) or "" for event in events) == TEXT
