"""ONNX graphs, functions in processes of their own, and classifiers, with their real clients."""

import io
import os
import runpy
import signal
import sys
from pathlib import Path

import cohere
import numpy as np
import onnxruntime
import pytest
import transformers
import tritonclient.grpc
import tritonclient.http
from huggingface_hub import hf_hub_download
from PIL import Image
from sentence_transformers import CrossEncoder
from servers import Server, wait_until
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.encoder_checkpoints import make_reranker
from tests.onnx_files import TABLE, write_graph

EXAMPLE = Path(__file__).parents[1] / "examples/onnx"
MINILM = "Xenova/all-MiniLM-L6-v2"
CONFIG = """
[models.lookup]
model-id = "./lookup"
num-replicas = 2
max-batch-size = 6
max-queue-delay-ms = 300

[models.total]
model-id = "total.onnx"

[models.running]
model-id = "running.onnx"
onnx-batch-axis = false

[models.mood]
model-id = "mood"

[models.rerank]
model-id = "rerank"

[pipelines.shrink]
function = "apart.py:shrink"
own-process = true
inputs = { image = { datatype = "BYTES", binary = true } }
outputs = { small = { datatype = "BYTES", binary = true }, mean = "FP32" }

[pipelines.risky]
function = "apart.py:risky"
own-process = true
max-batch-size = 3
max-queue-delay-ms = 300
inputs = { order = "BYTES" }
outputs = { same = "BYTES" }
"""
APART = """
import io, os, signal

import numpy as np
from PIL import Image

from shardline_router.errors import InvalidRequest


def shrink(inputs, call):
    import torch

    images = [Image.open(io.BytesIO(data)) for data in inputs["image"]]
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files):
        image.reduce(call.parameters.get("factor", 2)).save(file, "PNG")
    means = torch.tensor([np.array(image).mean() for image in images])
    return {"small": [file.getvalue() for file in files], "mean": means}


async def risky(inputs, call):
    if "crash" in inputs["order"]:
        os.kill(os.getpid(), signal.SIGSEGV)
    if "refuse" in inputs["order"]:
        raise InvalidRequest("no")
    if "call" in inputs["order"]:
        await call("total", {})
    return {"same": inputs["order"], **({"extra": 1} if "extra" in inputs["order"] else {})}
"""
LABELS = {0: "sad", 1: "calm", 2: "glad"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    write_graph(folder / "lookup/1/model.onnx", "lookup", external=True)
    for name in ("total", "running"):
        write_graph(folder / f"{name}.onnx", name)
    make_reranker(folder / "mood", num_labels=3, id2label=LABELS)
    make_reranker(folder / "rerank")
    (folder / "apart.py").write_text(APART)
    (folder / "steps.py").write_text((EXAMPLE / "steps.py").read_text())
    (folder / "shardline.toml").write_text((EXAMPLE / "shardline.toml").read_text() + CONFIG)
    with Server("--config", folder / "shardline.toml", "--grpc-port", 0) as server:
        server.folder = folder
        yield server


def infer(server, model, module=tritonclient.http, parameters=None, **arrays):
    is_http = module is tritonclient.http
    address = server.url[7:] if is_http else server.wait_for_log(r"gRPC is at ([\d.]+:\d+)")[1]
    inputs = []
    for name, array in arrays.items():
        inputs.append(module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    with module.InferenceServerClient(address) as client:
        return client.infer(model, inputs, parameters=parameters).as_numpy


def post(server, model, **inputs):
    return server.client.post(f"/v2/models/{model}/generate", json=inputs)


both = pytest.mark.parametrize("module", [tritonclient.http, tritonclient.grpc])


@both
def test_the_example_equals_onnxruntime_called_directly(server, module):
    texts = ["The cat sat on the mat.", "", "Ünïcödé ☃ 日本語", "word " * 600]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    inputs = dict(tokenizer(texts, padding=True, truncation=True, max_length=256))
    inputs = {name: np.array(rows) for name, rows in inputs.items()}
    session = onnxruntime.InferenceSession(hf_hub_download(MINILM, "onnx/model.onnx"))
    (states,) = session.run(None, inputs)
    assert np.array_equal(infer(server, "minilm", module, **inputs)("last_hidden_state"), states)
    sums = (states * inputs["attention_mask"][:, :, None]).sum(1)
    found = infer(server, "embed", module, text=np.array(texts, object))("embedding")
    np.testing.assert_allclose(found, sums / np.linalg.norm(sums, axis=1)[:, None], atol=1e-6)


def test_the_examples_client(server, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["client.py", server.url[7:]])
    runpy.run_path(EXAMPLE / "client.py")
    same, near, far = (float(line.split()[0]) for line in capsys.readouterr().out.splitlines())
    assert 1 == same > near > 0.5 > far


def test_tensors_are_read_from_the_graph(server):
    lookup, total = (server.client.get(f"/v2/models/{name}").json() for name in ("lookup", "total"))
    assert lookup["outputs"] == [{"name": "rows", "datatype": "FP32", "shape": [-1, -1, 4]}]
    assert [each["shape"] for each in total["inputs"]] == [[2, -1], []]
    assert server.client.get("/v2/models/total/config").json()["max_batch_size"] == 0


def test_requests_share_a_batch_and_a_bad_one_fails_alone(server, clients):
    ids = [[1, 2], [3, 4], [5, 999], [7, 8], [9, 10], [11, 12]]
    replies = list(clients.map(lambda row: post(server, "lookup", ids=row), ids))
    assert (replies.pop(2).status_code, ids.pop(2)) == (400, [5, 999])
    assert [reply.json()["rows"] for reply in replies] == [TABLE[r].ravel().tolist() for r in ids]
    assert server.metrics()['shardline_batches_total{model="lookup",reason="retry"}'] > 1


@both
def test_a_graph_with_no_batch_axis_runs_each_request_whole(server, module):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert infer(server, "total", module, x=x, scale=np.array(2, np.float32))("total") == 30
    steps = np.ones(9000, np.float32)
    assert infer(server, "running", module, x=steps)("y").tolist() == list(range(1, 9001))
    with pytest.raises(InferenceServerException, match=r"`x` must be FP32 \[2, -1\]"):
        infer(server, "total", module, x=x.T.copy(), scale=np.array(2, np.float32))


def test_a_killed_worker_loses_no_request_though_its_files_are_gone(server, clients):
    for path in (server.folder / "lookup/1").iterdir():
        path.unlink()
    names = "shard-lookup-0-0", "shard-lookup-1-0"
    with server.paused(names[0]), server.paused(names[1]):
        reply = clients.submit(infer, server, "lookup", ids=np.arange(30).reshape(15, 2))
        wait_until(lambda: server.metrics()['shardline_concurrent_requests{model="lookup"}'])
        for name in names:
            os.kill(server.pid(name), signal.SIGKILL)
    assert np.array_equal(reply.result()("rows"), TABLE[:30].reshape(15, 2, 4))


@both
def test_a_function_apart_takes_a_jpeg_and_imports_torch(server, module):
    Image.new("L", (32, 16), 200).save(jpeg := io.BytesIO(), "JPEG")
    image = np.array([jpeg.getvalue()], object)
    outputs = infer(server, "shrink", module, {"factor": 4}, image=image)
    assert Image.open(io.BytesIO(outputs("small")[0])).size == (8, 4)
    assert outputs("mean").tolist() == [200]
    with pytest.raises(InferenceServerException, match="must hold text in UTF-8"):
        infer(server, "risky", module, order=image)


def test_a_function_that_crashes_fails_only_the_request_at_fault(server, clients):
    orders = ["a", "crash", "b"]
    first, crashed, last = clients.map(lambda order: post(server, "risky", order=order), orders)
    assert (first.json()["same"], last.json()["same"]) == ("a", "b")
    assert (crashed.status_code, "SIGSEGV" in crashed.text) == (500, True)
    assert post(server, "risky", order="c").json()["same"] == "c"


@pytest.mark.parametrize(
    ("order", "status", "words"),
    [("refuse", 400, "no"), ("call", 500, "cannot call a model"), ("extra", 500, "wrong output")],
)
def test_its_errors_reach_the_client(server, order, status, words):
    reply = post(server, "risky", order=order)
    assert (reply.status_code, words in reply.json()["error"]) == (status, True)


def test_a_function_that_blocks_holds_up_nothing_else(server, clients):
    with server.paused("shard-risky-0"):
        blocked = clients.submit(post, server, "risky", order="later")
        assert len(post(server, "embed", text="now").json()["embedding"]) == 384
        assert not blocked.done()
    assert blocked.result().json()["same"] == "later"


def test_predict_gives_what_transformers_pipeline_gives(server):
    theirs = transformers.pipeline("text-classification", str(server.folder / "mood"), top_k=None)
    expected = [theirs({"text": "a b", "text_pair": "c"}), theirs("fine day")[0]]
    expected = [
        [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in row]
        for row in expected
    ]

    def predict(inputs):
        return server.client.post("/predict", json={"inputs": inputs})

    assert predict([["a b", "c"], ["fine day"]]).json() == expected
    assert [predict(["a b", "c"]).json(), predict("fine day").json()] == expected
    assert predict(["a", "b", "c"]).status_code == predict([]).status_code == 422


def test_coheres_client_reranks(server):
    documents = ["a b c d e f", "g h", "i j k"]
    client = cohere.ClientV2(api_key="any", base_url=server.url)
    reply = client.rerank(model="rerank", query="q", documents=documents, max_tokens_per_doc=2)
    scores = CrossEncoder(str(server.folder / "rerank")).predict([("q", d[:3]) for d in documents])
    assert [each.index for each in reply.results] == np.argsort(-scores).tolist()
    found = [each.relevance_score for each in reply.results]
    assert found == pytest.approx(sorted(scores, reverse=True), abs=1e-4)


def test_probes_have_the_bodies_that_kserves_client_reads(server):
    paths = "/v2/health/live", "/v2/health/ready", "/v2/models/total/ready"
    wait_until(lambda: server.client.get(paths[1]).is_success)
    bodies = [server.client.get(path).json() for path in paths]
    assert bodies == [{"live": True}, {"ready": True}, {"name": "total", "ready": True}]
