"""`shardline bench` against servers that are not Shardline, and whose delays are known."""

import asyncio
import csv
import json
import random
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from shardline_bench.cli import main
from shardline_bench.traffic.arrivals import poisson
from shardline_bench.traffic.figures import summarise
from shardline_bench.traffic.sample import Sample, parse_server_timing
from shardline_bench.traffic.windows import Level, Load, Method, Run, Window, is_stable

FIRST, GAP = 0.05, 0.02
DONE = b"data: [DONE]\r\n\r\n"
STEP_MS = {"embed": 7, "rank": 11, "chain": 20}


class Peer(BaseHTTPRequestHandler):
    """Serves one request at a time, as OpenAI's chat and as an ensemble of Triton's."""

    def do_GET(self):
        model = self.path.split("/")[-2]
        spent = {"count": len(self.server.bodies) + 5}
        spent["ns"] = len(self.server.bodies) * STEP_MS.get(model, 0) * 10**6 + 999
        stages = ("success", "queue", "compute_input", "compute_infer", "compute_output")
        inputs = [
            {"name": "text", "datatype": "BYTES", "shape": [-1, 1]},
            {"name": "x", "datatype": "FP32", "shape": [-1, -1]},
            {"name": "hint", "datatype": "INT32", "shape": [-1, 1]},
        ]
        config = {
            "max_batch_size": 8,
            "input": [{"name": "hint", "optional": True}],
            "ensemble_scheduling": {"step": [{"model_name": "embed"}, {"model_name": "rank"}]},
        }
        answers = {
            "models": {"data": [{"id": "$peer^"}]},
            "chain": {"inputs": inputs},
            "config": config,
            "stats": {"model_stats": [{"inference_stats": dict.fromkeys(stages, spent)}]},
        }
        self.answer(200, "application/json", json.dumps(answers[self.path.split("/")[-1]]))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        if len(self.server.bodies) in self.server.refused:
            return self.answer(429, "text/plain", "busy\x1b[2J")
        if self.path.endswith("/infer"):
            return self.answer(200, "application/octet-stream", "\0")
        self.answer(200, "text/event-stream", "")
        self.event(choices=[{"delta": {"role": "assistant", "content": ""}}])
        with self.server.turn:
            for pause in (FIRST, GAP, GAP):
                time.sleep(pause)
                self.event(choices=[{"delta": {"content": "a"}}])
        self.event(choices=[], usage={"prompt_tokens": 9, "completion_tokens": 3})
        return self.wfile.write(self.server.endings.get(len(self.server.bodies), DONE))

    def answer(self, status, kind, text):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def event(self, **fields):
        self.wfile.write(f"data: {json.dumps(fields)}\r\n\r\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def peer():
    with ThreadingHTTPServer(("127.0.0.1", 0), Peer) as server:
        server.bodies, server.refused, server.turn = [], (), threading.Lock()
        server.endings = {}  # by the number of the request
        server.handle_error = lambda *_: None  # a level ends by hanging up
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bench(peer, tmp_path):
    def run(flags, status=0):
        url, path = f"127.0.0.1:{peer.server_port}/v1/", tmp_path / "out.json"
        assert main(["--url", url, "--json", str(path), *flags.split()]) == status
        return json.loads(path.read_text()) if path.exists() else None

    return run


def test_a_sweep_finds_the_known_delays_and_the_highest_load_within_the_goal(
    bench, tmp_path, capsys
):
    result = bench(
        "--api chat --concurrency 1,5 --warm-up 0 --window 0.1 --max-windows 3 --api-key secret "
        f"--goal latency:p50=0.3s --csv {tmp_path}/out.csv --plot {tmp_path}/out.png"
    )
    alone, crowded = result["levels"]
    service = FIRST + 2 * GAP
    assert alone["latency_ms"]["first_token"]["p50"] >= 1000 * FIRST  # not the role's chunk
    assert alone["latency_ms"]["latency"]["p50"] >= 1000 * service
    assert crowded["requests"] == 15
    assert crowded["tokens_per_second"] == pytest.approx(3 * crowded["requests_per_second"])
    assert crowded["tokens_per_second"] < 3.1 / service
    in_flight = crowded["requests_per_second"] * crowded["latency_ms"]["latency"]["mean"] / 1000
    assert in_flight == pytest.approx(5, rel=0.2)  # Little's law
    assert (result["format_version"], result["highest_load_meeting_goals"]) == (1, 1)
    assert "secret" not in json.dumps(result)
    assert "The highest concurrency that met latency:p50=300 is 1" in capsys.readouterr().out
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [(r["concurrency"], r["meets_goals"]) for r in rows] == [("1", "True"), ("5", "False")]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_the_figures_of_known_samples():
    samples = [
        Sample(0.0, 0.5, 4.0, chunks=[1.0, 2.0, 4.0], output_tokens=7, stages={"a": 6, "b": 2}),
        Sample(2.0, 2.0, 4.0, chunks=[2.5, 3.5], stages={"a": 2}),
        Sample(1.0, 1.0, 1.1, error="HTTP 429"),
    ]
    figures = summarise(Run(Load("rate", 1), [Window(0, 4, samples=samples)], True, True))
    assert (figures.requests_per_second, figures.tokens_per_second) == (2 / 4, (7 + 2) / 4)
    assert figures.latency_ms["latency"] == pytest.approx(
        {"mean": 3000, "p50": 3000, "p90": 3800, "p95": 3900, "p99": 3980, "max": 4000}
    )
    means = {name: each["mean"] for name, each in (figures.latency_ms | figures.server_ms).items()}
    assert means == pytest.approx(
        {"latency": 3000, "first_token": 750, "per_token": 750, "between_chunks": 4000 / 3}
        | {"a": 4, "b": 1}
    )
    assert figures.send_lag_ms["max"] == 500


def test_a_stream_that_is_cut_short_is_a_failure(bench, peer):
    finish = b'data: {"choices": [{"delta": {}, "finish_reason": "length"}]}\n\n'
    peer.endings = {2: b"", 3: finish, 4: DONE.strip(), 5: b'data: {"choi'}
    (level,) = bench("--api chat --requests 4")["levels"]
    assert (level["requests"], level["errors"]) == (2, {"cut short": 1, "bad reply": 1})


@pytest.mark.parametrize(("places", "served"), [(1, True), (0, False)])
def test_quick_refusals_do_not_hide_slow_replies(places, served):
    room = asyncio.Semaphore(places)

    async def send(prompts, planned):
        sample = Sample(planned, time.perf_counter(), error="HTTP 429" if room.locked() else None)
        if not sample.error:
            async with room:
                await asyncio.sleep(0.8)
        sample.ended = time.perf_counter()
        return sample

    api = SimpleNamespace(send=send, statistics=lambda: asyncio.sleep(0, {}))
    level = Level(api, Load("concurrency", 2), Method(warm_up=0, window=0.01, max_windows=3))
    figures = summarise(asyncio.run(level.run(iter(()), random.Random(0))))
    assert figures.errors["HTTP 429"]
    assert bool(figures.requests) == served


def test_a_server_that_is_not_there_is_named(bench, peer, capsys):
    peer.shutdown()
    peer.server_close()
    assert bench("", status=1) is None
    assert f"cannot reach http://127.0.0.1:{peer.server_port}/v1/models" in capsys.readouterr().err


def test_a_rate_that_the_server_cannot_hold_meets_no_goal(bench):
    flags = "--api chat --rate 60 --seed 1 --warm-up 0 --window 0.15 --max-windows 3"
    (level,) = bench(f"{flags} --goal latency=100s", status=3)["levels"]
    assert (level["kept_up"], level["stable"], level["meets_goals"]) == (False, False, False)


def test_refusals_are_counted_apart_and_fail_the_goals(bench, peer, capsys):
    peer.refused = (3,)
    (level,) = bench("--api chat --requests 3 --goal latency=100s", status=3)["levels"]
    assert (level["requests"], level["errors"]) == (2, {"HTTP 429": 1})
    assert "HTTP 429: busy\\x1b[2J" in capsys.readouterr().err


def test_a_server_that_refuses_the_first_request_is_not_measured(bench, peer, capsys):
    peer.refused = (1,)
    assert bench("--api chat", status=1) is None
    assert "failed with HTTP 429" in capsys.readouterr().err


def test_an_ensemble_is_broken_down_by_step(bench, peer, capsys):
    bench("--api kserve --model chain", status=1)
    assert "--shape x:SIZES" in capsys.readouterr().err
    (level,) = bench("--api kserve --model chain --rows 2 --shape x:3 --requests 4")["levels"]
    sent = [(each["name"], each["shape"], len(each["data"])) for each in peer.bodies[0]["inputs"]]
    assert sent == [("text", [2, 1], 2), ("x", [2, 3], 6)]
    means = {stage: spread["mean"] for stage, spread in level["server_ms"].items()}
    assert (means["embed.queue"], means["rank.compute_infer"], means["total"]) == (7, 11, 20)


@pytest.mark.parametrize(
    "flags",
    [
        *(
            "--concurrency 0",
            "--concurrency 1.5",
            "--concurrency 4:1",
            "--rate nan",
            "--rate 1:2:0",
        ),
        *("--rate 1 --concurrency 2", "--goal speed=1", "--no-stream --goal first_token=1"),
        *("--plot a.txt", "--csv /no/such/folder/a.csv", "--extra []", "--url ftp://a", "--rows 2"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_sent(bench, peer, flags):
    with pytest.raises(SystemExit, match="2"):
        bench(flags)
    assert not peer.bodies


def test_poisson_arrivals_keep_their_plan_through_a_stall():
    planned, late = [], []

    async def send(due):
        planned.append(due)
        late.append(time.perf_counter() - due)
        if len(planned) == 1:
            time.sleep(0.2)  # noqa: ASYNC251

    asyncio.run(poisson(send, 10_000, iter(range(2000)), random.Random(0)))
    assert planned[-1] - planned[0] == pytest.approx(0.2, rel=0.1)
    assert late[10] > 0.19
    counts = Counter(int(1000 * (due - planned[0])) for due in planned).values()
    variance = sum((count - 10) ** 2 for count in counts) / len(counts)
    assert variance == pytest.approx(10, rel=0.3)  # it equals the mean only for Poisson's


def test_a_level_is_stable_when_three_windows_agree_on_speed_and_latency():
    def stable(*windows):
        made = [Window(0, 1, samples=[Sample(0, 0, took)] * count) for count, took in windows]
        return is_stable(Load("concurrency", 1), made, 0.1)

    assert stable((100, 1.0), (109, 1.09), (104, 1.0))
    assert not stable((100, 1.0), (100, 1.0))
    assert not stable((100, 1.0), (111, 1.0), (104, 1.0))
    assert not stable((100, 1.0), (100, 1.11), (100, 1.0))
    assert not stable((100, 1.0), (0, 1.0), (100, 1.0))


def test_server_timing_as_others_write_it():
    header = 'miss, db;desc="a, b;dur=9";dur=53, app ; dur = "4.5", db;dur=1, bad;dur=x'
    assert parse_server_timing(header) == {"db": 54, "app": 4.5}
