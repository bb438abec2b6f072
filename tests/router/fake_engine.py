"""The real HTTP server, in a thread, in front of an engine that says what it is told to."""

import asyncio
import json
import random
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import httpx
import uvloop

from shardline_router.api.app import create_app
from shardline_router.api.context import Context
from shardline_router.api.registry import ModelRegistry
from shardline_router.api.text_to_text import TextToTextModel
from shardline_router.config import ApiConfig, Limits
from shardline_router.errors import Overloaded, RequestError
from shardline_router.events import PromptReport, Token
from shardline_router.http.server import HttpServer
from shardline_router.inference.statistics import Statistics
from shardline_router.telemetry.journal import Journal
from shardline_router.telemetry.request_trace import Timing
from tests.router.tokenizers_for_tests import EOS

LIMITS = Limits(
    max_concurrent_requests=16,
    max_queued_requests=None,
    max_batch_size=None,
    max_input_tokens=1000,
    max_total_tokens=1200,
    max_batch_prefill_tokens=1000,
    max_batch_total_tokens=8000,
    waiting_served_ratio=0.3,
    max_waiting_tokens=20,
    queue_timeout=None,
)
API = ApiConfig(
    max_best_of=3,
    max_stop_sequences=4,
    max_top_n_tokens=5,
    max_client_batch_size=4,
    validation_workers=2,
    payload_limit=500_000,
    disable_grammar_support=False,
    cors_allow_origin=(),
    api_keys=(),
    send_timeout=30,
    receive_timeout=30,
    max_connections=100,
    compute_type=None,
)
CACHED_TOKENS = 1


def allowed_ids(mask):
    return [id for id in range(8 * len(mask)) if mask[id // 8] >> id % 8 & 1]


class FakeEngine:
    def __init__(self, codec):
        self.codec = codec
        self.facts = {"model_device_type": "cpu", "device_name": "Some CPU", "num_shard": 2}
        self.reset()

    def reset(self):
        self.limits = LIMITS
        self.unready_reason = None
        self.script = "Hello there"  # then an end token; None draws tokens at random
        self.pause_at = None  # waits before this token until `pause_at` is cleared
        self.steps_at_once = 1  # whose tokens a reader gets together
        self.fail_at = None  # (token count, error)
        self.admission_error = None
        self.places = 0
        self.requests = []
        self.outcomes = []

    @contextmanager
    def reserve(self, sequences, trace=None):
        if self.places + sequences > self.limits.max_concurrent_requests:
            raise Overloaded("Model is overloaded: no place")
        generation, outcome = FakeGeneration(self), "dropped"
        self.places += sequences
        try:
            yield generation
            outcome = "success"
        except RequestError as error:
            outcome = error.kind
            raise
        finally:
            self.places -= sequences
            self.outcomes.append(outcome)

    def render_metrics(self):
        return b"tgi_queue_size 0\n"


class FakeGeneration:
    timing = Timing(validation=0.0025, queue=0.0305, inference=0.4)
    fingerprint = ""

    def __init__(self, engine):
        self.engine = engine

    def submit(self, request):
        self.engine.requests.append(request)
        self.sequences = [self.tokens(request, i) for i in range(len(request.candidates))]
        self.count = 0

    async def admitted(self):
        if self.engine.admission_error:
            raise self.engine.admission_error

    def __aiter__(self):
        return self

    async def __anext__(self):
        await asyncio.sleep(0)
        while self.engine.pause_at == self.count:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        if self.engine.fail_at and self.engine.fail_at[0] == self.count:
            raise self.engine.fail_at[1]
        self.count += 1
        turns = self.sequences * self.engine.steps_at_once
        if tokens := [token for sequence in turns if (token := next(sequence, None))]:
            return tokens
        raise StopAsyncIteration

    def tokens(self, request, index):
        candidate, top_n = request.candidates[index], request.sampling.top_n
        stream = self.engine.codec.stream(request, candidate)
        for count, id in enumerate(self.ids(request, candidate), 1):
            finish = "length" if count == candidate.max_new_tokens else None
            finish = "eos_token" if id in request.sampling.end_ids else finish
            text, delta, stop = stream.push(id, finish)
            finish = "stop_sequence" if stop else finish
            logprob = -1 / (index + 2)  # the last candidate is the likeliest
            top = tuple((id + rank, logprob - rank) for rank in range(top_n))
            report = prompt_report(request, candidate) if count == 1 else None
            yield Token(index, id, logprob, text, delta, finish, top, report, stop)
            if finish:
                return

    def ids(self, request, candidate):
        guide, id = request.grammar and request.grammar.start(), None
        script, rng = self.engine.script, random.Random(candidate.seed)
        if isinstance(script, str):
            script = self.engine.codec.encode(script, add_special_tokens=False).ids
        planned = iter(script or ())
        while True:
            allowed = allowed_ids(guide.next_mask(id)) if guide else range(256)
            id = rng.choice(allowed) if script is None else next(planned, EOS)
            if guide and id not in allowed:
                raise RequestError("the grammar forbids the script")
            yield id


def prompt_report(request, candidate):
    if not request.score_prompt:
        return PromptReport(CACHED_TOKENS)
    scored = candidate.prompt_ids[1:]
    ranks = range(request.sampling.top_n)
    top = tuple(tuple((id + 1 + rank, -0.1 - rank) for rank in ranks) for id in scored if ranks)
    logprobs = tuple(-float(place) for place in range(1, len(scored) + 1))
    return PromptReport(0, logprobs, top, (len(ranks) + 7,) * len(scored))


class FakeServer:
    """A running server. `engine` steers what it generates."""

    def __init__(self, model, codec, loaded=True, **api):
        self.engine = FakeEngine(codec)
        self.sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
        self.address, metrics_address = (bound.getsockname() for bound in self.sockets)
        self.url, self.metrics_url = (
            f"http://127.0.0.1:{a[1]}" for a in (self.address, metrics_address)
        )
        self.loop = uvloop.new_event_loop()
        future = self.loop.create_future()
        if loaded:
            future.set_result(codec)
        registry = ModelRegistry(replace(API, **api), self.engine.render_metrics)
        self.context = context = Context(model, registry.api, registry.workers, self.engine, future)
        registry.contexts["tiny"], registry.checkpoints["tiny"] = context, model
        registry.models["tiny"] = TextToTextModel("tiny", context, Statistics())
        app = create_app(registry, Journal())
        self.listener = HttpServer(app, registry.api, self.sockets[:1], self.sockets[1:])
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.http = httpx.Client(base_url=self.url, trust_env=False, verify=False, timeout=20)

    def __enter__(self):
        self.thread.start()
        self.run(self.listener.start()).result()
        return self

    def __exit__(self, *_):
        self.http.close()
        self.run(self.listener.stop(0)).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def ok(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        response = self.post(path, **body, stream=True)
        assert response.status_code == 200, response.text
        assert response.headers["content-type"] == "text/event-stream"
        lines = [line.removeprefix("data: ") for line in response.text.split("\n\n")[:-1]]
        if path.startswith("/v1"):
            assert lines.pop() == "[DONE]"
        return [json.loads(line) for line in lines]

    def connect(self, data=b""):
        link = socket.create_connection(self.address, timeout=10)
        link.sendall(data)
        return link

    @property
    def request(self):
        return self.engine.requests[-1]


def raw_post(path, headers="", **body):
    content = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nhost: test\r\n{headers}content-length: {len(content)}\r\n\r\n"
    return (head + content).encode()


def read_until(link, marker=None):
    """Everything up to the marker, or up to the end of the connection."""
    data = b""
    while (marker is None or marker not in data) and (chunk := link.recv(65536)):
        data += chunk
    return data


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
