"""One server with every kind of model, driven by tritonclient and by plain HTTP."""

import asyncio
import gzip
import json
import os
import queue
import re
import signal
import struct
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from openai import OpenAI
from sentence_transformers import CrossEncoder, SentenceTransformer
from servers import Server, wait_until
from tritonclient.utils import InferenceServerException

from shardline_bench.rows import closed_loop, request
from tests.encoder_checkpoints import make_embedder

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
KEY = {"authorization": "Bearer sesame"}
TEXTS = [
    *("The cat sat on the mat.", "", "Ünïcödé ☃ 日本語", "x", "  spaces\tand\nlines "),
    *("word " * 600, "Berlin has 3.5 million people.", "How many people live in Berlin?"),
]
CONFIG = """
api-key = "sesame"
grpc-port = 0
log-level = "debug"
payload-limit = 200_000
max-concurrent-requests = 1000

[models.embed]
model-id = "{embedder}"
max-batch-size = 12

[models.rerank]
model-id = "{reranker}"

[models.held]
model-id = "held"
max-batch-size = 400
max-queue-delay-ms = 3000

[models.chat]
model-id = "{generator}"

[pipelines.wrapped]
steps = [{{ model = "embed" }}]

[pipelines.batched]
steps = [{{ model = "embed" }}]
max-batch-size = 2

[pipelines.story]
outputs = ["text", "embedding"]
[[pipelines.story.steps]]
model = "chat"
output-map = {{ text_output = "text" }}
parameters = {{ max_tokens = 6 }}
[[pipelines.story.steps]]
model = "embed"

[pipelines.narrow]
function = "steps.py:narrow"
inputs = {{ text = "BYTES" }}
outputs = {{ same = "BYTES" }}
max-batch-size = 10

[pipelines.late]
function = "steps.py:late"
inputs = {{ same = "BYTES" }}
outputs = {{ size = "INT32" }}

[pipelines.two]
steps = [{{ model = "narrow" }}, {{ model = "late" }}]
"""
STEPS = """
import asyncio

async def narrow(inputs, call):
    await asyncio.sleep(0.04)
    return {"same": inputs["text"]}

async def late(inputs, call):
    await asyncio.sleep(0.2)
    return {"size": [len(text) for text in inputs["same"]]}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("kserve")
    make_embedder(folder / "held")
    (folder / "steps.py").write_text(STEPS)
    config = CONFIG.format(embedder=EMBEDDER, reranker=RERANKER, generator=tiny)
    (folder / "all.toml").write_text(config)
    with Server("--config", folder / "all.toml") as server:
        server.client.headers.update(KEY)
        yield server


@pytest.fixture(scope="module")
def expected():
    oracle = SentenceTransformer(EMBEDDER)
    return np.stack([oracle.encode(text) for text in TEXTS])


class Triton:
    """The same calls on either of tritonclient's clients."""

    def __init__(self, server, protocol):
        self.is_grpc = protocol == "grpc"
        self.api = getattr(tritonclient, protocol)
        if self.is_grpc:
            address = re.search(r"gRPC is at (\S+)", server.log)[1]
            self.client = self.api.InferenceServerClient(address)
        else:
            self.client = self.api.InferenceServerClient(server.url[7:], concurrency=80)

    def read(self, method, *arguments):
        options = {"as_json": True} if self.is_grpc else {}
        return getattr(self.client, method)(*arguments, headers=dict(KEY), **options)

    def tensor(self, name, values, datatype="BYTES", **options):
        array = np.array(values, tritonclient.utils.triton_to_np_dtype(datatype))
        tensor = self.api.InferInput(name, list(array.shape), datatype)
        return tensor.set_data_from_numpy(array, **options)

    def infer(self, model, headers=KEY, **columns):
        inputs = [self.tensor(name, values) for name, values in columns.items()]
        return self.client.infer(model, inputs, headers=dict(headers))  # it adds to them

    def start(self, model, texts):
        """Return a function that waits for the result."""
        inputs = [self.tensor("text", texts)]
        if not self.is_grpc:
            return self.client.async_infer(model, inputs, headers=dict(KEY)).get_result
        done = queue.Queue()
        self.client.async_infer(
            model, inputs, lambda result, error: done.put(result or error), headers=dict(KEY)
        )
        return done.get

    def batches(self, model):
        (stats,) = self.read("get_inference_statistics", model)["model_stats"]
        entries = stats.get("batch_stats", [])
        return {int(each["batch_size"]): int(each["compute_infer"]["count"]) for each in entries}


@pytest.fixture(params=["http", "grpc"])
def triton(request, server):
    triton = Triton(server, request.param)
    yield triton
    triton.client.close()


@pytest.fixture
def grpc(server):
    triton = Triton(server, "grpc")
    yield triton
    triton.client.close()


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def growth(server, before, *names):
    now = server.metrics()
    return [now[name] - before[name] for name in names]


def test_health_metadata_and_config(triton):
    client = triton.client
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("embed", "1", KEY) and not client.is_model_ready("no", "", KEY)
    assert "statistics" in triton.read("get_server_metadata")["extensions"]
    metadata = triton.read("get_model_metadata", "wrapped")
    tensors = [
        (each["name"], each["datatype"], list(map(int, each["shape"])))
        for each in metadata["inputs"] + metadata["outputs"]
    ]
    assert tensors == [("text", "BYTES", [-1, 1]), ("embedding", "FP32", [-1, 384])]
    held, wrapped = (triton.read("get_model_config", name) for name in ("held", "wrapped"))
    held, wrapped = (held["config"], wrapped["config"]) if triton.is_grpc else (held, wrapped)
    assert (held["max_batch_size"], held["input"][0]["data_type"]) == (400, "TYPE_STRING")
    assert int(held["dynamic_batching"]["max_queue_delay_microseconds"]) == 3_000_000
    assert wrapped["ensemble_scheduling"]["step"][0]["input_map"] == {"text": "text"}
    assert "READY" in str(triton.read("get_model_repository_index"))


@pytest.mark.parametrize(("requests", "together"), [(20, 20), (40, 10), (80, 5)])
def test_n_requests_of_n_rows_run_in_full_batches_and_say_so(server, triton, requests, together):
    metrics, sizes = server.metrics(), triton.batches("held")
    for wait in [triton.start("held", [["a b"]] * requests) for _ in range(requests)]:
        assert wait().as_numpy("embedding").shape == (requests, 32)
    count = requests // together
    assert triton.batches("held") == sizes | {400: sizes.get(400, 0) + count}
    assert growth(
        server,
        metrics,
        'shardline_batches_total{model="held",reason="full"}',
        f'shardline_batch_requests_bucket{{le="{together}",model="held"}}',
        'shardline_batch_requests_sum{model="held"}',
    ) == [count, count, requests]
    assert (
        f'Batch model="held" rows=400 requests={together} tokens=1600 reason="full"' in server.log
    )


def test_80_requests_of_one_row_inside_the_delay_are_one_batch(server, triton):
    metrics, sizes = server.metrics(), triton.batches("held")
    for wait in [triton.start("held", ["a"]) for _ in range(80)]:
        wait().as_numpy("embedding")
    assert triton.batches("held") == sizes | {80: sizes.get(80, 0) + 1}
    delayed = 'shardline_batches_total{model="held",reason="delay_over"}'
    assert growth(server, metrics, delayed) == [1]


def test_embeddings_match_whatever_they_are_batched_with(triton, expected):
    picks = [list(range(8)), [6, 0], list(range(8))[::-1], [0, 1, 2, 3, 4, 6, 7] * 4, [3]]
    waits = [triton.start("wrapped", [TEXTS[row] for row in rows]) for rows in picks]
    for rows, wait in zip(picks, waits, strict=True):
        close(wait().as_numpy("embedding"), expected[rows])


def test_json_tensors_and_compression(server, expected):
    triton = Triton(server, "http")
    result = triton.client.infer(
        EMBEDDER,
        [triton.tensor("text", TEXTS[:3], binary_data=False)],
        outputs=[triton.api.InferRequestedOutput("embedding", binary_data=False)],
        request_id="mine",
        headers=dict(KEY),
        request_compression_algorithm="deflate",
    )
    assert result.get_response()["id"] == "mine" and "data" in result.get_output("embedding")
    close(result.as_numpy("embedding"), expected[:3])


def test_the_openai_client_in_both_encodings(server, expected):
    create = OpenAI(base_url=f"{server.url}/v1", api_key="sesame").embeddings.create
    for options in ({}, {"encoding_format": "float"}):
        reply = create(model="embed", input=TEXTS, **options)
        close([each.embedding for each in reply.data], expected)
    reply = create(model="embed", input=[101, 1060, 102], dimensions=16)  # "x"
    assert (reply.usage.prompt_tokens, reply.model) == (3, "embed")
    close(reply.data[0].embedding, expected[3, :16] / np.linalg.norm(expected[3, :16]))


def test_scores_match_on_every_route(server, grpc):
    scores = CrossEncoder(RERANKER).predict([(TEXTS[7], text) for text in TEXTS])
    close(grpc.infer("rerank", query=TEXTS[7:], text=TEXTS).as_numpy("score"), scores)
    ranked = server.client.post("/rerank", json={"query": TEXTS[7], "texts": TEXTS}).json()
    assert [each["index"] for each in ranked] == list(np.argsort(-scores))
    close([each["score"] for each in ranked], np.sort(scores)[::-1])
    body = {"query": TEXTS[7], "documents": TEXTS[:7], "top_n": 1, "return_documents": True}
    (best,) = server.client.post("/v1/rerank", json=body).json()["results"]
    assert best["document"] == {"text": TEXTS[6]}


def test_a_generator_gives_the_same_text_by_every_way(server, grpc):
    text = server.post_completion("Hello", 6, ignore_eos=False).json()["choices"][0]["text"]
    body = {"text_input": "Hello", "parameters": {"max_tokens": 6}}
    assert server.client.post("/v2/models/chat/generate", json=body).json()["text_output"] == text
    asks_to_stream = body | {"sampling_parameters": '{"stream": true}', "id": "x", "seed": None}
    reply = server.client.post("/v2/models/chat/generate", json=asks_to_stream).json()
    assert reply == {"model_name": "chat", "model_version": "1", "id": "x", "text_output": text}
    lines = server.client.post("/v2/models/chat/generate_stream", json=body).text.split("\n\n")
    assert "".join(json.loads(line[6:])["text_output"] for line in lines if line) == text
    story = grpc.infer("story", text_input=["Hello"])
    assert story.as_numpy("text")[0].decode() == text
    close(story.as_numpy("embedding"), grpc.infer("embed", text=[text]).as_numpy("embedding"))

    replies = queue.Queue()
    grpc.client.start_stream(lambda result, error: replies.put(result or error), headers=dict(KEY))
    grpc.client.async_stream_infer("nobody", [grpc.tensor("text", ["a"])])
    assert "this server has" in str(replies.get())
    options = grpc.tensor("sampling_parameters", ['{"max_tokens": 6}'])
    inputs = [grpc.tensor("text_input", ["Hello"]), grpc.tensor("stream", [True], "BOOL"), options]
    grpc.client.async_stream_infer("chat", inputs)
    parts = [replies.get()]
    while not parts[-1].get_response().parameters["triton_final_response"].bool_param:
        parts.append(replies.get())
    grpc.client.stop_stream()
    assert b"".join(part.as_numpy("text_output")[0] for part in parts).decode() == text


def test_the_key_and_the_size_limit_cover_both_protocols(triton):
    for headers, texts, statuses in [
        ({}, ["a"], ("401", "UNAUTHENTICATED")),
        (KEY, ["a" * 200_001], ("413", "RESOURCE_EXHAUSTED")),
        (KEY, [b"\xff"], ("400", "INVALID_ARGUMENT")),
    ]:
        with pytest.raises(InferenceServerException) as refusal:
            triton.infer("embed", headers, text=texts)
        assert refusal.value.status().endswith(statuses[triton.is_grpc])
    with pytest.raises(InferenceServerException, match="API key"):
        triton.client.get_inference_statistics()


ELEMENT = struct.pack("<I", 2) + b"hi"


@pytest.mark.parametrize(
    ("tensor", "binary", "length", "message"),
    [
        ({}, ELEMENT, 9999, "Inference-Header-Content-Length must be"),
        ({}, ELEMENT, -1, "Inference-Header-Content-Length must be"),
        ({}, ELEMENT, 10, "cannot read the body as JSON"),
        ({}, ELEMENT[:-1], None, "binary_data_size of 6, and 5 bytes"),
        ({}, ELEMENT + b"!", None, "7 bytes follow the JSON"),
        ({}, struct.pack("<I", 2**32 - 1) + b"hi", None, "runs past its data"),
        ({}, struct.pack("<I", 1) + b"hi", None, "runs past its data"),
        ({"shape": [2**40, 2**40]}, ELEMENT, None, "has 1 elements"),
        ({"shape": [1, 1, 1]}, ELEMENT, None, "must be BYTES [n]"),
        ({"shape": [-1]}, ELEMENT, None, "not empty"),
        ({"datatype": "FP32"}, ELEMENT, None, "must be BYTES"),
        ({"name": "txt"}, ELEMENT, None, "no tensor `txt`, only text"),
        ({"parameters": {}, "data": [7]}, b"", None, "array of strings"),
    ],
)
def test_a_request_that_lies_gets_a_400(server, tensor, binary, length, message):
    honest = {"name": "text", "datatype": "BYTES", "shape": [1]}
    head = json.dumps({"inputs": [honest | {"parameters": {"binary_data_size": 6}} | tensor]})
    headers = {"Inference-Header-Content-Length": str(length or len(head))}
    reply = server.client.post(
        "/v2/models/embed/versions/1/infer", content=head.encode() + binary, headers=headers
    )
    assert (reply.status_code, list(reply.json())) == (400, ["error"])
    assert message in reply.json()["error"]


def test_the_size_limit_holds_after_decompression(server):
    options = {"content": gzip.compress(b" " * 10**7), "headers": {"content-encoding": "gzip"}}
    assert server.client.post("/v2/models/embed/infer", **options).status_code == 413


def test_a_compressed_body_must_be_whole(server):
    headers = {"content-encoding": "gzip", "Inference-Header-Content-Length": "0"}
    whole = gzip.compress(b"the only input")
    for body, status in ((whole, 200), (whole[:-12], 400), (whole * 2, 400)):
        reply = server.client.post("/v2/models/embed/infer", content=body, headers=headers)
        assert reply.status_code == status


def test_a_batched_pipeline_counts_the_tokens_of_all_of_a_request_s_rows(server, expected):
    reply = server.client.post("/v1/embeddings", json={"model": "batched", "input": ["x"] * 5})
    assert reply.json()["usage"]["prompt_tokens"] == 5 * len(["[CLS]", "x", "[SEP]"])
    close([each["embedding"] for each in reply.json()["data"]], expected[[3] * 5])


def test_routes_choose_among_the_models(server):
    def embed(model):
        return server.client.post("/v1/embeddings", json={"model": model, "input": "a"})

    assert embed("wrapped").json()["model"] == "wrapped"
    assert embed("nobody").status_code == 404
    assert "chat is not for embedding" in embed("chat").text
    assert server.post_completion("a", 1, model="gpt-4").status_code == 200
    assert server.metrics()['tgi_request_count{model="chat"}'] > 0


def test_under_overload_a_pipeline_s_times_are_those_of_its_steps(server):
    def statistics(model):
        return server.client.get(f"/v2/models/{model}/stats").json()["model_stats"][0]

    def mean(part):
        return part["ns"] / 1e9 / part["count"]

    message = request("/v2/models/two/generate", {"text": "abc"})
    message = message.replace(b"host: x", b"host: x\r\nauthorization: Bearer sesame")
    target = SimpleNamespace(port=int(server.url.rpartition(":")[2]))
    measured = asyncio.run(closed_loop(target, 500, iter([message] * 1200)))
    two, narrow = statistics("two"), statistics("narrow")["inference_stats"]
    parts = two["inference_stats"]
    assert parts["success"]["count"] == 1200
    assert mean(parts["queue"]) == pytest.approx(mean(narrow["queue"]), rel=0.02)
    assert mean(parts["queue"]) > 1
    assert mean(parts["success"]) == pytest.approx(np.mean(measured), rel=0.05)
    names = ("queue", "compute_input", "compute_infer", "compute_output", "overhead")
    assert sum(mean(parts[name]) for name in names) == pytest.approx(mean(parts["success"]))
    computed = {name: mean(step["compute_infer"]) for name, step in two["steps"].items()}
    assert computed["late"] > 0.199 > computed["narrow"] + mean(parts["overhead"])
    assert mean(two["steps"]["late"]["queue"]) == computed["two"] == 0


def test_a_killed_shard_loses_no_request(server, clients, expected):
    def embed(row):
        reply = server.client.post("/v1/embeddings", json={"model": "embed", "input": TEXTS[row]})
        return reply.json()["data"][0]["embedding"]

    with server.paused("shard-embed-0"):
        replies = clients.map(embed, range(8))
        wait_until(lambda: server.metrics()['shardline_concurrent_requests{model="embed"}'] == 8)
        os.kill(server.pid("shard-embed-0"), signal.SIGKILL)
    assert server.post_completion("the others serve on", 1).status_code == 200
    close(list(replies), expected)
    assert server.metrics()['shardline_restarts_total{model="embed"}'] == 1


def test_shutdown_finishes_a_pipeline_and_does_not_wait_for_an_idle_stream(server, grpc, expected):
    """Last, since it stops the server."""
    replies = queue.Queue()
    grpc.client.start_stream(lambda result, error: replies.put(result or error), headers=dict(KEY))
    with server.paused("shard-embed-0"):
        grpc.client.async_stream_infer("wrapped", [grpc.tensor("text", TEXTS[:1])])
        wait_until(lambda: server.metrics()['shardline_concurrent_requests{model="embed"}'])
        server.process.terminate()
        server.wait_for_log("Draining")
        with pytest.raises(InferenceServerException, match="draining"):
            grpc.infer("rerank", query=["a"], text=["b"])
    close(replies.get().as_numpy("embedding"), expected[:1])
    assert "it is shutting down" in str(replies.get())
    assert server.process.wait() == 0
    assert "Traceback" not in server.log
