"""Bodies as people send them, keys, probes, and clients that are slow, many or gone."""

import json
import logging
import socket
import tomllib
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import httpx
import pytest
from jsonschema import Draft202012Validator

from shardline_router.api.openai.schema import ChatBody, CompletionBody
from shardline_router.api.tgi.schema import Parameters
from shardline_router.http import connection, sse
from tests.router.fake_engine import LIMITS, eventually, raw_post, read_until

BODY = '{"inputs": "é", "parameters": {"max_new_tokens": 16.0, "unknown": [1]}}'
PROBES = ["/health", "/ping", "/", "/live", "/metrics", "/v2/health/live", "/v2/health/ready"]
PAGES = ("/ui", "/docs")  # they and their files hold no data: a page itself asks for the key


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("content_type", ["", "application/x-www-form-urlencoded", "text/plain"])
def test_bodies_as_people_send_them(server, encoding, content_type):
    headers = {"content-type": content_type} if content_type else {}
    response = server.http.post("/generate", content=BODY.encode(encoding), headers=headers)
    assert response.json() == {"generated_text": "Hello there"}
    assert server.request.candidates[0].max_new_tokens == 16


def test_null_is_absent_for_every_optional_field(server):
    server.ok("/generate", inputs="a", parameters=dict.fromkeys(Parameters.model_fields))
    server.ok("/v1/completions", **dict.fromkeys(CompletionBody.model_fields) | {"prompt": "a"})
    messages = [{"role": "user", "content": "a", "name": None, "tool_calls": None}]
    server.ok(
        "/v1/chat/completions", **dict.fromkeys(ChatBody.model_fields) | {"messages": messages}
    )


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'{"inputs":\n "a",}', "line 2 column 6"),
        (b"", "line 1 column 0"),
        (b'{"inputs": "\xff"}', "line 1 column"),
        (b'{"inputs": "\\ud800"}', "line 1 column"),
        (b'{"inputs": "a", "x": NaN}', "line 1 column 22"),
        (b"[1]", "must be a JSON object"),
        (b'{"x":' + b"[" * 64 + b"]" * 64 + b"}", "64 levels"),
        (b"[" * 100_000, "64 levels"),
    ],
    ids=range(8),
)
def test_broken_json_is_a_400_in_the_routes_own_shape(server, body, words):
    native, openai = (server.http.post(path, content=body) for path in ["/", "/v1/completions"])
    assert native.status_code == openai.status_code == 400
    assert words in native.json()["error"] == openai.json()["error"]["message"]


def test_the_deepest_allowed_body_is_served(server):
    server.ok("/generate", inputs="a", x=json.loads("[" * 63 + "]" * 63))


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_is_a_413(server, chunked):
    body = b" " * 3_000_000
    response = server.http.post("/generate", content=iter([body]) if chunked else body)
    assert response.status_code == 413
    assert "500000 bytes (--payload-limit)" in response.json()["error"]


@pytest.mark.parametrize("ending", [b"", b"\r\n\r\n"])
def test_a_large_head_is_a_431(server, ending):
    with server.connect(b"GET /live HTTP/1.1\r\nx: " + b"a" * 66_000 + ending) as link:
        assert b" 431 " in read_until(link, b"\r\n")


def test_so_is_a_large_trailer(server):
    head = b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\nexpect: 100-continue\r\n\r\n"
    with server.connect(head) as link:
        assert b" 100 " in read_until(link, b"\r\n\r\n")
        link.sendall(b"0\r\nx: " + b"a" * 66_000)
        assert b" 431 " in read_until(link, b"\r\n")


def test_an_offer_of_http2_does_not_lose_the_body(server):
    offer = "connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAEAAEAA\r\n"
    with server.connect(raw_post("/generate", offer, inputs="a")) as link:
        assert b'"Hello there"' in read_until(link, b"}")


def test_unknown_routes_and_methods_answer_in_json(server):
    assert server.http.get("/nothing").json()["error_type"] == "not_found"
    assert server.http.get("/v1/nothing").json()["error"]["code"] == "not_found"
    response = server.http.get("/generate")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert server.http.head("/health").status_code == 200


def test_probes_while_loading(start_server):
    server = start_server(loaded=False)
    server.engine.unready_reason = "loading"
    health = server.http.get("/health")
    assert (health.status_code, health.json()["reason"]) == (503, "loading")
    assert [server.http.get(p).status_code for p in ["/live", "/metrics", "/info"]] == [200] * 3
    assert server.post("/tokenize", inputs="a").status_code == 503


def test_the_metrics_port_serves_nothing_else(server):
    assert server.http.get(server.metrics_url + "/metrics").text == "tgi_queue_size 0\n"
    assert (
        server.http.post(server.metrics_url + "/generate", json={"inputs": "a"}).status_code == 404
    )


def test_keys_guard_every_route_but_the_probes(start_server):
    server = start_server(api_keys=("first", "sécond"))

    def status(method, path, key=None):
        headers = {"authorization": key.encode()} if key else {}
        return server.http.request(method, path, headers=headers).status_code

    for key in ["Bearer first", "bearer sécond"]:
        assert status("GET", "/info", key) == 200
    for key in ["Bearer FIRST", "Bearer firs", "Bearer", "Basic first", "first"]:
        assert status("GET", "/info", key) == 401
    document = server.http.get("/api-doc/openapi.json", headers={"authorization": "Bearer first"})
    for path, methods in (document.json()["paths"] | {"/api-doc/openapi.json": ["get"]}).items():
        for method in methods:
            is_open = method == "get" and (path in PROBES or path.startswith(PAGES))
            assert status(method, path) in ((200, 307) if is_open else (401,))


def test_cors(start_server):
    server = start_server(cors_allow_origin=("https://app.example",), api_keys=("key",))
    asks = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    for origin, allowed in [("https://app.example", True), ("https://other.example", False)]:
        preflight = server.http.options("/generate", headers={"origin": origin, **asks})
        refusal = server.http.post("/generate", headers={"origin": origin})
        assert preflight.is_success == allowed == ("access-control-allow-origin" in refusal.headers)


def test_the_openapi_document_has_the_limits_of_fields(server):
    schemas = server.http.get("/api-doc/openapi.json").json()["components"]["schemas"]
    for field, valid, invalid in [("priority", 100, 101), ("max_new_tokens", 1, 0)]:
        validator = Draft202012Validator(schemas["Parameters"]["properties"][field])
        assert (validator.is_valid(valid), validator.is_valid(invalid)) == (True, False)


def test_a_defect_is_a_500_that_logs_neither_prompt_nor_key(start_server, caplog):
    server, prompt, key = start_server(api_keys=("k3y",)), "my diary", "k3y"
    server.engine.fail_at = (0, ValueError(prompt))
    with caplog.at_level(logging.DEBUG):
        response = server.http.post(
            "/", json={"inputs": prompt}, headers={"authorization": f"Bearer {key}"}
        )
    assert response.status_code == 500
    assert "ValueError" in caplog.text
    assert prompt not in caplog.text + response.text
    assert key not in caplog.text


@pytest.mark.parametrize("pause_at", [0, 1], ids=["queued", "running"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("pipelined", [1, 2])
def test_a_disconnect_frees_the_places(server, pause_at, stream, pipelined):
    server.engine.pause_at = pause_at
    with server.connect(raw_post("/v1/completions", prompt="a", n=2, stream=stream) * pipelined):
        eventually(lambda: server.engine.requests)
        assert server.engine.places == 2
    eventually(lambda: server.engine.outcomes)
    assert (server.engine.places, server.engine.outcomes) == (0, ["dropped"])


@pytest.mark.parametrize(("count", "answers"), [(16, {b"200": 16}), (17, {b"429": 1})])
def test_pipelining_is_limited(server, count, answers):
    request = b"GET /live HTTP/1.1\r\n%b\r\n"
    with server.connect(request % b"" * (count - 1) + request % b"connection: close\r\n") as link:
        replies = read_until(link).split(b"HTTP/1.1 ")[1:]
    assert Counter(reply[:3] for reply in replies) == answers


def test_silence_is_filled_with_comments(server, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_SECONDS", 0.02)
    server.engine.pause_at = 1
    with server.connect(raw_post("/generate_stream", inputs="a")) as link:
        assert b"\r\n:\n\n" in read_until(link, b"\r\n:\n\n")
        server.engine.pause_at = None
        assert b'"Hello there"' in read_until(link, b"\r\n0\r\n")


@pytest.mark.parametrize("sent", [0, 20, -3], ids=["nothing", "half a head", "half a body"])
def test_a_request_that_does_not_arrive_is_a_408(start_server, sent):
    with start_server(receive_timeout=0.1).connect(raw_post("/", inputs="a")[:sent]) as link:
        answer = read_until(link)
    assert answer.startswith(b"HTTP/1.1 408")
    assert b"--receive-timeout" in answer


def test_the_receive_timeout_does_not_limit_the_reply(start_server):
    server = start_server(receive_timeout=0.2)
    server.engine.pause_at = 0
    with server.connect(raw_post("/generate", inputs="a")) as link:
        with server.connect() as clock:  # its 408 shows that the timeout has passed
            read_until(clock)
        server.engine.pause_at = None
        assert b"Hello there" in read_until(link, b"}")


def test_a_client_that_reads_nothing_is_dropped(start_server):
    server = start_server(send_timeout=0.2)
    server.engine.limits = replace(LIMITS, max_total_tokens=10**6)
    server.engine.script = None
    with socket.socket() as link:
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        link.connect(server.address)
        body = {"prompt": "a", "n": 16, "max_tokens": 10**5, "ignore_eos": True, "stream": True}
        link.sendall(raw_post("/v1/completions", **body))
        eventually(lambda: server.engine.outcomes)
    assert server.engine.outcomes == ["dropped"]


def test_probes_are_answered_beyond_the_connection_limit(start_server, monkeypatch):
    monkeypatch.setattr(connection, "SPARE_CONNECTIONS", 2)
    server = start_server(max_connections=3)
    with ExitStack() as stack:
        idle = [stack.enter_context(server.connect()) for _ in range(8)]
        assert b"--max-connections" in read_until(idle[3])
        assert [server.http.get(path).status_code for path in PROBES] == [200] * len(PROBES)
        response = server.post("/v1/completions", prompt="a")
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert "3 open connections" in response.json()["error"]["message"]
    eventually(lambda: server.post("/generate", inputs="a").is_success)


def test_stopping_lets_an_open_reply_finish(start_server):
    server = start_server()
    server.engine.pause_at = 1
    with server.connect(raw_post("/generate_stream", inputs="a")) as link:
        read_until(link, b"data:")
        stopping = server.run(server.listener.stop(10))
        eventually(lambda: server.sockets[0].fileno() == -1)
        with pytest.raises(httpx.ConnectError):
            server.http.get("/live")
        server.engine.pause_at = None
        assert b'"Hello there"' in read_until(link)
    stopping.result()


def test_only_the_uvicorn_that_these_tests_run_on_can_be_installed():
    """Connection overrides its internals, which a minor version may change."""
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    major, minor = map(int, version("uvicorn").split(".")[:2])
    assert f"uvicorn>={major}.{minor},<{major}.{minor + 1}" in project["dependencies"]
