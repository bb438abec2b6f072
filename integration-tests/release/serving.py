"""What shows on running servers. A release's own files are served, on tiny checkpoints."""

import csv
import json
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from release.replies import EXAMPLE, ONE_MODEL, PIPELINES, Replies
from release.surface import BOUNDS, Surface
from servers import SMOL, Server

from tests.checkpoints import make_checkpoint
from tests.encoder_checkpoints import make_embedder, make_reranker

KEY = "from-the-environment"
COMMIT = "0" * 40
ORIGIN = "http://pages.example"
# Dashboards select on the values of these labels.
_KEYWORD_LABELS = ("le", "err", "method", "reason", "stage", "outcome", "flag")
_CONFIGURED = (
    *("model_dtype", "max_concurrent_requests", "max_batch_size", "max_input_tokens"),
    *("max_total_tokens", "max_batch_total_tokens", "waiting_served_ratio"),
)


def observe_servers(installation, release, scratch):
    """Surfaces by name. `shardline bench` leaves its results in `scratch`."""
    names = ("routes", "requests", "metrics", "logs", "variables", "files")
    seen = {name: Surface() for name in names} | {"replies": Replies()}
    cache = _hub_cache(scratch / "home/hub")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(cache.parent)}
    no_other_cache = ("env", "-u", "HF_HUB_CACHE", "-u", "HUGGINGFACE_HUB_CACHE")
    command = (*no_other_cache, installation.bin / "shardline", "serve")
    serve = {"command": command, "env": offline, "wait": False}
    with ExitStack() as stack:
        collector, exports = stack.enter_context(_collector())
        sockets = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        environment = {
            "SHARD_UDS_PATH": str(sockets / "run"),
            "HF_HUB_OFFLINE": "1",
            "HF_HOME": str(scratch / "empty"),
            "HUGGINGFACE_HUB_CACHE": str(cache),
            "HOSTNAME": "127.0.0.1",
            "SERVED_MODEL_NAME": "tiny",
            "API_KEY": KEY,
            "CORS_ALLOW_ORIGIN": ORIGIN,
            "COMPUTE_TYPE": "abacus",
            "OTLP_ENDPOINT": collector,
            "OTLP_SERVICE_NAME": "guarded",
        }
        tgi = {"command": (installation.bin / "text-generation-launcher",), "env": environment}
        servers = (
            Server("--config", release / "configs/one-model.toml", wait=False, **tgi),
            Server("--config", release / "examples/rag/shardline.toml", **serve),
            Server("--config", release / "configs/pipelines.toml", **serve),
        )
        one, example, pipelines = map(stack.enter_context, servers)
        for server in servers:
            server.wait_for_log("Connected")
        one.client.headers["authorization"] = "Bearer from-the-file"

        # Before any request, since dashboards count on every series being there from the start.
        _add_metrics(seen["metrics"], one.client.get("/metrics").text, "")
        _add_metrics(seen["metrics"], example.client.get("/metrics").text, " (several models)")
        _add_openapi(seen, one.client.get("/api-doc/openapi.json").json())
        _add_variables(seen["variables"], one)
        _add_read(
            seen["variables"],
            HF_HOME=example.client.get("/info").json().get("model_sha") == COMMIT,
            SHARD_UDS_PATH=any(sockets.iterdir()),
            SHARD_TLS_CA=_router_reads_ca(installation, offline, collector),
        )
        replies = seen["replies"]
        info = replies.send_all(one, ONE_MODEL)["GET /info"].json()
        replies.send_with_headers(one)
        replies.call_grpc(one, f"Bearer {KEY}")
        replies.send_all(example, EXAMPLE)
        seen["files"].add("one-model.toml", *(f"{key}={info.get(key)}" for key in _CONFIGURED))
        for name, reply in replies.send_all(pipelines, PIPELINES).items():
            if "defect" not in name:
                seen["files"].add(name, *(f"{key}={item}" for key, item in reply.json().items()))
        _run_bench(installation, one, scratch)
        replies.overload_and_drain(one)
        one.process.wait(120)

    for line in one.log.splitlines():
        if line.startswith("{"):
            record = json.loads(line)
            is_request = record.get("fields", {}).get("message") == "Request"
            if is_request or "Serving" in line:
                seen["logs"].add_json("Request" if is_request else "Any line", record)
    _add_read(seen["variables"], OTLP_ENDPOINT=exports, OTLP_SERVICE_NAME="guarded" in str(exports))
    return seen


def results_surface(folder):
    surface = Surface()
    surface.add_json("bench.json", json.loads((folder / "bench.json").read_text()))
    with (folder / "bench.csv").open(newline="") as file:
        columns = next(csv.reader(file))
    surface.add("bench.csv", *(re.sub(r"^server_ms\.\w+", "server_ms.*", c) for c in columns))
    return surface


def _hub_cache(cache):
    """Tiny checkpoints under the ids that the release's files name, so those need no edit."""
    makers = {
        SMOL: lambda folder: make_checkpoint(folder, max_position_embeddings=2048),
        "sentence-transformers/all-MiniLM-L6-v2": make_embedder,
        "cross-encoder/ms-marco-MiniLM-L6-v2": make_reranker,
    }
    for model_id, make in makers.items():
        repository = cache / f"models--{model_id.replace('/', '--')}"
        make(repository / "snapshots" / COMMIT)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(COMMIT)
    return cache


@contextmanager
def _collector():
    exports = []

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            exports.extend(spans.resource for spans in request.resource_spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"http://127.0.0.1:{port}", exports
    finally:
        server.stop(None)


def _add_read(surface, **effects):
    for name, effect in effects.items():
        if effect:
            surface.add(name, "read")


def _add_variables(surface, server):
    """Those that take any text, so that only their effect shows."""
    headers = {"authorization": f"Bearer {KEY}", "origin": ORIGIN}
    keyed = server.client.get("/info", headers=headers)
    info = server.client.get("/info").json()
    generated = server.client.post("/generate", json=ONE_MODEL["POST /generate"])
    _add_read(
        surface,
        HUGGINGFACE_HUB_CACHE=info.get("model_sha") == COMMIT,
        HOSTNAME=server.host == "127.0.0.1",
        API_KEY=keyed.status_code == 200,
        CORS_ALLOW_ORIGIN=keyed.headers.get("access-control-allow-origin") == ORIGIN,
        SERVED_MODEL_NAME=info.get("served_model_name") == "tiny",
        COMPUTE_TYPE=generated.headers.get("x-compute-type") == "abacus",
    )


def _router_reads_ca(installation, environment, address):
    """It is read only once there is a model. The router stops there, and connects to nothing."""
    flags = ("--port", "0", "--shard-addresses", address.removeprefix("http://"))
    argv = [installation.bin / "shardline", "router", *flags]
    (output,) = installation.run([(argv, environment | {"SHARD_TLS_CA": "/no/such/file"})])
    return "/no/such/file" in output


def _add_metrics(surface, text, case):
    types = dict(re.findall(r"^# TYPE (\S+) (\S+)", text, re.MULTILINE))
    for name, labels in re.findall(r"^([\w:]+)(?:\{(.*)\})? ", text, re.MULTILINE):
        family = name if name in types else name.rpartition("_")[0]
        subject = family + case
        surface.add(subject, types.get(family, "untyped"), *name.removeprefix(family).split())
        for label, value in re.findall(r'(\w+)="([^"]*)"', labels):
            surface.add(subject, f"label={label}")
            if label in _KEYWORD_LABELS and not (case and family.startswith("tgi_")):
                surface.add(subject, f"{label}={value}")


def _add_openapi(seen, document):
    def add_fields(route, schema, path, inside=()):
        subject = f"{route} {path}"
        if (name := schema.get("$ref")) and name not in inside:
            target = document["components"]["schemas"][name.rpartition("/")[2]]
            add_fields(route, target, path, (*inside, name))
        for option in schema.get("anyOf", []) + schema.get("oneOf", []):
            add_fields(route, option, path, inside)
        if "items" in schema:
            add_fields(route, schema["items"], f"{path}[]", inside)
        for key, field in schema.get("properties", {}).items():
            add_fields(route, field, f"{path}.{key}", inside)
            if key not in schema.get("required", ()):
                fields.add(f"{subject}.{key}", "optional")
        choices = [schema["const"]] if "const" in schema else schema.get("enum", ())
        fields.add(subject, *{schema.get("type", "null")} - {"null"})
        fields.add(subject, *(f"choice={choice}" for choice in choices))
        fields.add(subject, *(f"{key}={schema[key]}" for key in BOUNDS if key in schema))
        if schema.get("default") is not None:
            fields.add(subject, f"default={json.dumps(schema['default']).removesuffix('.0')}")

    fields = seen["requests"]
    for path, operations in document["paths"].items():
        path = re.sub(r"\{\w+\}", "{}", path)
        for method, operation in operations.items():
            seen["routes"].add(path, method.upper())
            content = operation.get("requestBody", {}).get("content", {})
            if "application/json" in content:
                add_fields(path, content["application/json"]["schema"], "$")


def _run_bench(installation, server, folder):
    flags = "--concurrency 1 --requests 3 --prompt-tokens 8 --max-tokens 4 --seed 0"
    flags += " --goal latency:p90=600000 --json bench.json --csv bench.csv"
    command = [installation.bin / "shardline", "bench", "--url", server.url, *flags.split()]
    subprocess.run(command, cwd=folder, env={"API_KEY": KEY}, check=True)
