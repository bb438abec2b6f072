"""What an operator sees of a real launcher and router, before shards that take 10 ms a step."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from servers import Server, completion, wait_until

from shardline_bench.cli import main as bench
from shardline_bench.traffic.sample import parse_server_timing

KEY = "open-sesame"
SECRET = "a prompt of my own"
MARKUP = "<img src=x onerror=alert(1)>"
SIMULATED = (sys.executable, "-m", "shardline_bench.router.simulated_server")


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.services = [], set()

    def Export(self, request, context):
        for each in request.resource_spans:
            self.services.add(attributes(each.resource)["service.name"])
            self.spans += [span for scope in each.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


@pytest.fixture(scope="module")
def collector():
    server, collector = grpc.server(ThreadPoolExecutor(1)), Collector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield collector
    server.stop(None)


@pytest.fixture(scope="module")
def server(tiny, collector):
    flags = ("--model-id", tiny, "--served-model-name", MARKUP, "--api-key", KEY, "--json-output")
    limits = ("--max-batch-size", 4, "--max-queued-requests", 20)
    traces = ("--otlp-endpoint", collector.url, "--otlp-service-name", "under-test")
    env = {"OTEL_BSP_SCHEDULE_DELAY": "100"}
    with Server(*flags, *limits, *traces, command=SIMULATED, env=env) as server:
        server.client.headers["authorization"] = f"Bearer {KEY}"
        yield server


def stages_of(header):
    stages = parse_server_timing(header)
    del stages["total"]
    return stages


def logged(server, request_id):
    server.wait_for_log(rf"{request_id}.*\n")
    (line,) = (line for line in server.log.splitlines() if request_id in line)
    return json.loads(line)["fields"]


def test_under_overload_the_stages_add_up_to_what_each_client_measured(server, clients):
    """They last at least as long as it was seen running, and at most as long as its client waited.

    A busy machine can only move these bounds apart.
    """
    first_seen, last_seen = {}, {}

    def watch():
        """Return how many clients have their replies."""
        asked = time.perf_counter()
        for each in server.client.get("/debug/requests").json():
            if each["outcome"] == "running":
                first_seen.setdefault(each["id"], time.perf_counter())
                last_seen[each["id"]] = asked
        return sum(each.done() for each in calls)

    def call(index):
        time.sleep(0.02 * index)  # or the clients' own threads would be what they wait for
        body = completion(SECRET, 70, stream=index % 2 == 0)
        began = time.perf_counter()
        reply = server.client.post("/v1/completions", json=body)
        return reply, 1000 * (time.perf_counter() - began)

    with server.paused():  # so that nothing ends before the last has arrived
        calls = [clients.submit(call, index) for index in range(28)]
        wait_until(lambda: watch() == 4)
        watch()  # all that were admitted are running now
    wait_until(lambda: watch() == 28)
    replies = [each.result() for each in calls]
    assert sorted(reply.status_code for reply, _ in replies) == [200] * 24 + [429] * 4
    for reply, latency in replies:
        record = server.client.get(f"/debug/requests/{reply.headers['x-request-id']}").json()
        assert logged(server, record["id"])["stages_ms"] == record["stages_ms"]
        if reply.headers["content-type"] == "application/json":
            assert stages_of(reply.headers["server-timing"]) == record["stages_ms"]
        if reply.status_code == 200:
            seen_for = 1000 * (last_seen[record["id"]] - first_seen[record["id"]])
            assert seen_for <= sum(record["stages_ms"].values()) <= latency
        else:
            assert (record["outcome"], list(record["stages_ms"])) == ("overloaded", ["validation"])
    assert SECRET not in server.log + server.client.get("/debug/requests").text


def test_a_slow_upload_is_validation_and_a_stream_can_end_with_its_stages(server):
    def slowly():
        time.sleep(0.3)
        yield json.dumps(completion("Hi", 3, stream=True)).encode()

    headers = {"prefer": "server-timing", "x-request-id": 'mine"\\'}
    reply = server.client.post("/v1/completions", content=slowly(), headers=headers)
    (comment,) = (line for line in reply.text.splitlines() if line.startswith(":"))
    assert stages_of(comment.removeprefix(": server-timing: "))["validation"] > 200
    assert reply.text.endswith("data: [DONE]\n\n")
    assert logged(server, reply.headers["x-request-id"])["caller_id"] == 'mine"\\'


def test_refused_waiting_and_dropped_requests_can_be_looked_up(server):
    def look_up(reply):
        return server.client.get(f"/debug/requests/{reply.headers['x-request-id']}").json()

    assert look_up(server.post_completion("Hi", "many"))["outcome"] == "validation"
    assert server.client.get("/debug/requests/none").status_code == 404
    body = completion("Hi", 400, stream=True, n=5, temperature=1)
    with server.client.stream("POST", "/v1/completions", json=body) as reply:
        wait_until(lambda: "queue_batch_size" in look_up(reply)["stages_ms"])
        assert look_up(reply)["stage"] == "queue_batch_size"
    wait_until(lambda: look_up(reply)["outcome"] == "dropped")
    assert logged(server, reply.headers["x-request-id"])["route"] == "POST /v1/completions"


def test_spans_continue_the_callers_trace_and_link_to_shared_batches(server, collector, clients):
    def call(trace_id, tokens, flags="01"):
        parent = {"traceparent": f"00-{trace_id}-00f067aa0ba902b7-{flags}"}
        return server.client.post("/v1/completions", json=completion("Hi", tokens), headers=parent)

    def spans(trace_id):
        return {span.name: span for span in collector.spans if span.trace_id.hex() == trace_id}

    long, short, unsampled = "1" * 32, "2" * 32, "3" * 32
    assert call("not-a-trace", 1).is_success
    call(unsampled, 1, "00")
    with server.paused():
        replies = [clients.submit(call, long, 30), clients.submit(call, short, 10)]
        wait_until(lambda: server.metrics()["shardline_concurrent_sequences"] == 2)
    reply = replies[0].result()
    route = "POST /v1/completions"
    wait_until(lambda: route in spans(long) and route in spans(short))

    children = spans(long)
    request = children.pop(route)
    assert request.parent_span_id.hex() == "00f067aa0ba902b7"
    assert abs(request.end_time_unix_nano / 1e9 - time.time()) < 60
    assert {span.parent_span_id for span in children.values()} == {request.span_id}
    lengths = {
        n: (s.end_time_unix_nano - s.start_time_unix_nano) / 1e6 for n, s in children.items()
    }
    for stage, duration in stages_of(reply.headers["server-timing"]).items():
        assert lengths[stage] == pytest.approx(duration, abs=0.001)
    assert logged(server, reply.headers["x-request-id"])["trace_id"] == long

    batches = {span.span_id: attributes(span) for span in collector.spans if span.name == "batch"}
    ours, theirs = ([link.span_id for link in spans(t)[route].links] for t in (long, short))
    assert sum(batches[each]["shardline.steps"] for each in ours) == 30
    assert batches[ours[0]]["shardline.method"] == "prefill"
    assert {batches[each]["shardline.sequences"] for each in set(ours) & set(theirs)} == {2}
    assert collector.services == {"under-test"}
    assert not spans(unsampled)


def test_bench_shows_where_the_time_of_too_many_clients_goes(server, tmp_path):
    flags = f"--url {server.url} --api-key {KEY} --concurrency 4,12 --requests 24 --max-tokens 10"
    assert bench([*flags.split(), "--prompt-tokens", "8", "--json", str(tmp_path / "out")]) == 0
    roomy, crowded = json.loads((tmp_path / "out").read_text())["levels"]
    assert (crowded["requests"], crowded["output_tokens"]) == (24, 10)
    assert "queue_batch_size" not in roomy["server_ms"]
    assert crowded["server_ms"]["queue_batch_size"]["mean"] > 90
