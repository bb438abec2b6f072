"""The load tool counts only work that was done, and its ratios and shares are the right way up."""

import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from shardline_bench.compare import report
from shardline_bench.limits import ModelSize, Work
from shardline_bench.load import Measurement, measure
from shardline_bench.traffic.sample import LoadError
from shardline_bench.workloads import WORKLOADS, Workload
from shardline_checkpoint.config import ModelConfig
from tests.checkpoints import make_checkpoint, oracle
from tests.quantized import fp8_blocks, save_quantized

SMALL = Workload(name="small", clients=2, requests=4, prompt_tokens=9, reply_tokens=6)


class Completions(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, json.dumps({"data": [{"id": "model"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.closing.add(self.headers["Connection"])
        self.server.prompts.append(tuple(body["prompt"]))
        count = min(body["max_tokens"], self.server.most_tokens)
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": count}
        chunks = [{"choices": [{"text": "a"}]}] * count + [{"choices": [], "usage": usage}]
        events = [*map(json.dumps, chunks), "[DONE]"]
        self.answer(self.server.status, "".join(f"data: {event}\n\n" for event in events))

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def peer():
    with ThreadingHTTPServer(("127.0.0.1", 0), Completions) as server:
        server.prompts, server.most_tokens, server.status = [], 100, 200
        server.closing = set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_every_run_sends_new_prompts_and_counts_the_replies(peer):
    runs = [measure(peer.url, SMALL) for _ in range(2)]
    assert len({prompt for prompt in peer.prompts if len(prompt) == 9}) == 8
    assert all(run.tokens_per_second * run.seconds == pytest.approx(24) for run in runs)
    assert peer.closing == {"close"}


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"most_tokens": 5}, r"6 out, but reports \(9, 5\)"), ({"status": 429}, "HTTP 429")],
)
def test_a_server_that_does_less_gets_no_figure(peer, fault, message):
    vars(peer).update(fault)
    with pytest.raises(LoadError, match=message):
        measure(peer.url, SMALL)


def test_prefix_prompts_share_their_start_only():
    prompts = WORKLOADS["prefix"].prompts(random.Random(0))
    assert len({tuple(prompt[:1000]) for prompt in prompts}) == 1
    assert len({tuple(prompt[1000:]) for prompt in prompts}) == 16


def test_least_work():
    work = ModelSize(step_bytes=1000, layer_weights=100, head_weights=10).least_work(SMALL)
    assert work == Work(bytes_read=2 * 6 * 1000, operations=2 * (4 * 14 * 100 + 24 * 10))


def test_weights_are_counted_alike_however_they_are_packed(tmp_path):
    plain = make_checkpoint(tmp_path / "plain")
    packed = save_quantized(plain, tmp_path / "packed", fp8_blocks)
    model = oracle(plain)
    layers = sum(each.numel() for each in model.model.layers.parameters() if each.ndim == 2)
    for folder in (plain, packed):
        size = ModelSize.of(ModelConfig(folder=folder), held_bytes=1000)
        assert (size.layer_weights, size.head_weights) == (layers, model.lm_head.weight.numel())


def test_ratios_pair_each_run_with_its_neighbour():
    def runs(*seconds):
        return [Measurement(took, 100 / took, 0.01, 0.02) for took in seconds]

    measured = {"shardline": runs(1, 2, 4), "peer": runs(3, 2, 12)}
    ours, theirs = report("small", measured, [Work(100, 1000)] * 3, Work(100, 500))
    assert ours.split() == ["small", "shardline", "50.0", "10", "ms", "20", "ms", "50%", "25%"]
    assert theirs.split()[:4] == ["small", "peer", "33.3", "3.00"]
