"""Sends a request of every kind, and notes the shape of each reply."""

import json
import re
import signal

import grpc
from google.protobuf.json_format import MessageToDict, ParseDict
from release.surface import Surface
from servers import wait_until
from tritonclient.grpc import service_pb2, service_pb2_grpc

_TRANSPORT_HEADERS = {"date", "server", "content-length", "transfer-encoding", "connection", "vary"}

TGI = {"inputs": "one two", "parameters": {"max_new_tokens": 3}}
DETAILS = {"max_new_tokens": 3, "details": True, "top_n_tokens": 2, "do_sample": True}
BEST_OF = DETAILS | {"best_of": 2, "decoder_input_details": True}
COMPLETION = {"prompt": "one two", "max_tokens": 3, "temperature": 0, "ignore_eos": True}
MESSAGES = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0}
CHAT = MESSAGES | {"max_tokens": 3, "ignore_eos": True}
LOGPROBS = {"logprobs": True, "top_logprobs": 2}
ARGUMENTS = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
TOOLS = [{"type": "function", "function": {"name": "switch", "parameters": ARGUMENTS}}]
CALL = MESSAGES | {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
YES = {"type": "regex", "value": "yes"}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
GENERATE = {"text_input": "one two", "max_tokens": 3, "ignore_eos": True}
QUESTION = {"question": "How much is a late book?"}


def tensor(name, *texts):
    return {"name": name, "datatype": "BYTES", "shape": [len(texts)], "data": texts}


def tgi(**parameters):
    return {"inputs": "one two", "parameters": parameters}


# "METHOD path (case)": the body
ONE_MODEL = {
    "POST /generate": TGI,
    "POST /generate (best_of)": tgi(**BEST_OF, grammar=YES),
    "POST /generate (end)": tgi(details=True, grammar=YES),
    "POST /generate (stop)": tgi(details=True, grammar=YES, stop=["e"]),
    "POST /generate (invalid)": tgi(temperature=-1),
    "POST /generate (not JSON)": b"{",
    "POST /generate (too large)": {"inputs": "x" * 21_000},
    "POST /generate_stream": tgi(**DETAILS, seed=1, grammar=YES),
    "POST /": TGI,
    "POST / (stream)": TGI | {"stream": True},
    "POST /invocations (inputs)": TGI,
    "POST /invocations (messages)": CHAT,
    "POST /invocations (prompt)": COMPLETION,
    "POST /tokenize": TGI,
    "POST /chat_tokenize": CHAT,
    "POST /v1/completions": COMPLETION | {"logprobs": 2, "echo": True},
    "POST /v1/completions (stream)": COMPLETION | STREAM | {"logprobs": 2},
    "POST /v1/completions (too long)": COMPLETION | {"max_tokens": 5000},
    "POST /v1/chat/completions": CHAT | LOGPROBS,
    "POST /v1/chat/completions (stream)": CHAT | LOGPROBS | STREAM,
    "POST /v1/chat/completions (end)": MESSAGES | {"response_format": YES},
    "POST /v1/chat/completions (tools)": CALL,
    "POST /v1/chat/completions (tools, stream)": CALL | STREAM,
    "POST /v1/chat/completions (invalid)": CHAT | {"top_p": 2},
    "POST /v1/chat/completions (not JSON)": b"{",
    "POST /v2/models/tiny/generate": GENERATE,
    "POST /v2/models/tiny/generate (chat)": GENERATE | {"chat": True},
    "POST /v2/models/tiny/generate_stream": GENERATE,
    "POST /v2/models/tiny/versions/1/infer": {"id": "1", "inputs": [tensor("text_input", "a")]},
    "POST /v2/models/tiny/infer (invalid)": {"inputs": []},
    "POST /v2/repository/index": {},
} | dict.fromkeys(
    f"GET {path}"
    for path in (
        *("/", "/health", "/ping", "/live", "/metrics", "/info", "/docs", "/ui", "/no-such"),
        *("/v1/models", "/v1/models/tiny", "/v1/no-such"),
        *("/v2", "/v2/health/live", "/v2/health/ready", "/v2/models/no-such"),
        *(f"/v2/models/tiny{end}" for end in ("", "/ready", "/config", "/stats")),
        *("/debug/status", "/debug/requests", "/debug/requests/no-such"),
    )
)
EXAMPLE = {
    "POST /v2/models/rag/generate": QUESTION,
    "POST /v2/models/rag/generate_stream": QUESTION,
    "POST /v2/models/retrieve/infer": {"inputs": [tensor("question", "When?", "Where?")]},
    "POST /v2/models/embed/infer": {"inputs": [tensor("text", "a", "b")]},
    "POST /v2/models/embed/infer (binary)": {
        "inputs": [tensor("text", "a")],
        "parameters": {"binary_data_output": True},
    },
    "POST /v2/models/rerank/infer": {"inputs": [tensor("query", "a"), tensor("text", "b", "c")]},
    "POST /v1/embeddings": {"input": ["a", "b"], "dimensions": 4},
    "POST /v1/embeddings (base64)": {"input": "a", "encoding_format": "base64"},
    "POST /v1/embeddings (too long)": {"input": "a " * 99, "truncate": False},
    "POST /rerank": {"query": "a", "texts": ["b", "c"], "return_text": True},
    "POST /rerank (invalid)": {"query": "a"},
    "POST /v1/rerank": {"query": "a", "documents": ["b", "c"], "return_documents": True},
    "GET /info (several models)": None,
    "GET /v1/models (several models)": None,
    "GET /debug/status (several models)": None,
    "GET /v2/models/stats": None,
    "GET /v2/models/rag/stats": None,
    "GET /v2/models/embed/config": None,
    "GET /v2/models/retrieve": None,
    "GET /v2/models/retrieve/config": None,
}
PIPELINES = {
    "POST /v2/models/wrapped/generate": {"text": "ab", "times": 2},
    "POST /v2/models/chain/generate": {"short": "ab"},
    "POST /v2/models/repeat/generate (InvalidRequest)": {"text": ""},
    "POST /v2/models/measure/generate (InvalidRequest)": {"text": ""},
    "POST /v2/models/repeat/generate (defect)": {"text": "defect"},
}
GENERATING = {
    "/generate": TGI,
    "/v1/completions": COMPLETION,
    "/v2/models/tiny/generate": GENERATE,
}
_TEXT = {"name": "text_input", "datatype": "BYTES", "shape": [1]}
_INFER = {"model_name": "tiny", "id": "1"}
_INFER["inputs"] = [_TEXT | {"contents": {"bytes_contents": ["YQ=="]}}]
GRPC = {
    **dict.fromkeys(("ServerLive", "ServerReady", "ServerMetadata", "RepositoryIndex"), ()),
    **{f"Model{end}": {"name": "tiny"} for end in ("Ready", "Metadata", "Config", "Statistics")},
    "ModelMetadata (no such model)": {"name": "no-such"},
    "ModelInfer": _INFER,
    "ModelInfer (invalid)": {"model_name": "tiny"},
    "ModelStreamInfer": _INFER,
}


class Replies(Surface):
    def send(self, server, name, body=None, path=None, **options):
        method, named_path = name.split()[:2]
        options["content" if isinstance(body, bytes) else "json"] = body
        reply = server.client.request(method, path or named_path, **options)
        kind = reply.headers.get("content-type", "none").partition(";")[0]
        headers = reply.headers.keys() - _TRANSPORT_HEADERS - {"content-type"}
        self.add(name, f"status={reply.status_code}", f"content-type={kind}", *headers)
        if kind == "application/json":
            self.add_json(name, reply.json())
        elif kind == "text/event-stream":
            for data in re.findall(r"^data: ?(.*)", reply.text, re.MULTILINE):
                if data == "[DONE]":
                    self.add(name, data)
                else:
                    self.add_json(name, json.loads(data))
            self.add(name, *re.findall(r"^: ?(server-timing)", reply.text, re.MULTILINE))
        return reply

    def send_all(self, server, requests):
        return {name: self.send(server, name, body) for name, body in requests.items()}

    def send_with_headers(self, server):
        headers = {"prefer": "server-timing", "x-request-id": "mine"}
        reply = self.send(server, "POST /generate_stream (Prefer)", TGI, headers=headers)
        path = f"/debug/requests/{reply.headers.get('x-request-id')}"
        self.send(server, "GET /debug/requests/{id}", path=path)
        for path, body in GENERATING.items():
            self.send(server, f"POST {path} (wrong key)", body, headers={"authorization": "no"})
        for path in ("/health", "/ping", "/", "/live", "/metrics", "/ui", "/v2/health/ready"):
            self.send(server, f"GET {path} (wrong key)", headers={"authorization": "no"})

    def call_grpc(self, server, key):
        address = server.wait_for_log(r"gRPC is at ([\d.]+:\d+)")[1]
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            for name, fields in GRPC.items():
                method, streams = name.split()[0], "Stream" in name
                kind = getattr(service_pb2, f"{method.replace('Stream', '')}Request")
                request = ParseDict(dict(fields), kind())
                try:
                    reply = getattr(stub, method)(
                        iter([request]) if streams else request, metadata=[("authorization", key)]
                    )
                    for each in reply if streams else [reply]:
                        message = MessageToDict(each, preserving_proto_field_name=True)
                        self.add_json(f"gRPC {name}", message)
                    self.add(f"gRPC {name}", "status=OK")
                except grpc.RpcError as error:
                    self.add(f"gRPC {name}", f"status={error.code().name}")

    def overload_and_drain(self, server):
        """The server takes two sequences at once. It is stopping when this returns."""
        body = COMPLETION | {"stream": True, "n": 2, "max_tokens": 1000}
        with server.paused(), server.client.stream("POST", "/v1/completions", json=body) as held:
            assert held.status_code == 200, held.read()
            path = f"/debug/requests/{held.headers.get('x-request-id')}"
            self.send(server, "GET /debug/requests/{id} (running)", path=path)
            for path, body in GENERATING.items():
                self.send(server, f"POST {path} (overloaded)", body)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: server.client.get("/health").status_code != 200)
            for path, body in GENERATING.items():
                self.send(server, f"POST {path} (draining)", body)
            for path in ("/health", "/live", "/v2/health/ready"):
                self.send(server, f"GET {path} (draining)")
