"""Whole shards, over real sockets. Threads stand in for their processes."""

import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue

import grpc
import psutil
import pytest
import torch

from shardline_checkpoint.errors import SetupError
from shardline_proto import shard_pb2 as pb
from shardline_proto.shard_pb2_grpc import ShardStub
from shardline_shards.collectives.distributed import Distributed
from shardline_shards.worker import main, shard
from shardline_shards.worker.runner import Runner
from tests.checkpoints import make_checkpoint, oracle, oracle_logits
from tests.shards.worker.harness import LateDevice, LateMark, Steps, bounds, shard_config

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("llama"))


class Rank:
    def __init__(self, config, pool):
        self.ended = pool.submit(main.run, config)
        self.channel = grpc.insecure_channel(
            config.address,
            [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_receive_message_length", -1)],
        )
        self.outbox = SimpleQueue()
        self.replies = ShardStub(self.channel).Run(iter(self.outbox.get, None), wait_for_ready=True)

    def send(self, **command):
        self.outbox.put(pb.Command(**command))

    def ask(self, **command):
        self.send(**command)
        return next(self.replies)

    def close(self):
        self.outbox.put(None)
        self.channel.close()


@contextmanager
def shards(folder, count=1, **fields):
    with ExitStack() as stack:
        private = stack.enter_context(tempfile.TemporaryDirectory())
        pool = stack.enter_context(ThreadPoolExecutor(count))
        configs = [shard_config(folder, private, rank, count, **fields) for rank in range(count)]
        ranks = [Rank(config, pool) for config in configs]
        for rank in ranks:
            stack.callback(rank.close)
        yield ranks


def start(ranks):
    for rank in ranks:
        rank.send(start=bounds(max_cache_tokens=1024))
    return [next(rank.replies).ready for rank in ranks]


@pytest.mark.parametrize(("count", "late"), [(1, False), (2, False), (2, True)])
def test_shards_give_transformers_tokens(folder, count, late, monkeypatch):
    monkeypatch.setenv("HOSTNAME", "3f2a9c.invalid")
    if late:
        monkeypatch.setattr(shard, "choose_hardware", lambda _: LateDevice())
    prompt, steps = list(range(10, 45)), Steps(block_count=64)
    with shards(folder, count) as ranks:
        for ready in start(ranks):
            assert (ready.block_count, ready.backend, ready.dtype) == (64, "reference", "float32")
            assert ready.asynchronous == late
            assert ready.cost.token_seconds > 0
        steps.join(3, prompt, logprobs="raw").row(3, 20, samples=0)
        for step in [
            steps.take(),
            steps.row(3, 15).take(),
            *(steps.row(3).take() for _ in range(15)),
        ]:
            for rank in ranks:
                rank.send(step=step)
        results = [next(ranks[0].replies).result for _ in range(17)]
        for rank in ranks:
            rank.outbox.put(None)
            assert list(rank.replies) == []
            rank.ended.result()
    assert [result.id for result in results] == list(range(17))
    ids = [id for result in results for id in result.token_ids]
    best = oracle_logits(oracle(folder), prompt + ids)[len(prompt) - 1 : -1].log_softmax(-1).max(-1)
    assert ids == best.indices.tolist()
    logprobs = [value for result in results for value in result.logprobs]
    assert logprobs == pytest.approx(best.values.tolist(), abs=1e-4)


def hold(monkeypatch, owner, name):
    """Makes a function wait for leave. Returns events for its being called and for that leave."""
    called, leave, original = threading.Event(), threading.Event(), getattr(owner, name)

    def held(*args):
        called.set()
        assert leave.wait(60)
        return original(*args)

    monkeypatch.setattr(owner, name, held)
    return called, leave


def test_pings_are_answered_while_loading_and_stepping(folder, monkeypatch):
    loading, load = hold(monkeypatch, shard, "load_model")
    with shards(folder) as [rank]:
        assert loading.wait(60)
        assert rank.ask(ping=pb.Ping()).HasField("ping")
        load.set()
        start([rank])
        stepping, step = hold(monkeypatch, Runner, "launch")
        big = Steps(block_count=64).prompt(0, [1], allowed=[5, 50_000_000]).take()
        assert big.ByteSize() > 4 << 20  # gRPC's default limit
        rank.send(step=big)
        assert stepping.wait(60)
        assert rank.ask(ping=pb.Ping()).HasField("ping")
        with pytest.raises(grpc.RpcError, match="has a router already"):
            list(ShardStub(rank.channel).Run(iter([])))
        step.set()
        assert next(rank.replies).result.token_ids == [5]
    rank.ended.result()  # a router that vanishes ends the shard too


def test_the_next_step_is_launched_while_a_result_is_awaited(folder, monkeypatch):
    monkeypatch.setattr(shard, "choose_hardware", lambda _: LateDevice())
    steps = Steps(block_count=64)
    with shards(folder) as [rank]:
        start([rank])
        waiting, finish = hold(monkeypatch, LateMark, "synchronize")
        rank.send(step=steps.prompt(0, [1]).take())
        assert waiting.wait(60)
        launched, go_on = hold(monkeypatch, LateDevice, "download")  # a launch's last act
        go_on.set()
        rank.send(step=steps.row(0).take())
        assert launched.wait(30)
        finish.set()
        assert [next(rank.replies).result.id for _ in range(2)] == [0, 1]


@pytest.mark.parametrize(
    ("owner", "name", "error", "out_of_memory"),
    [
        (Runner, "launch", torch.OutOfMemoryError("CUDA out of memory."), True),
        (LateMark, "synchronize", RuntimeError("an illegal memory access"), False),
    ],
)
def test_a_failure_is_sent_before_the_shard_dies(
    folder, owner, name, error, out_of_memory, monkeypatch
):
    def fail(*_):
        raise error

    monkeypatch.setattr(shard, "choose_hardware", lambda _: LateDevice())
    with shards(folder) as [rank]:
        start([rank])
        monkeypatch.setattr(owner, name, fail)
        failure = rank.ask(step=Steps(block_count=64).prompt(0, [1]).take()).failure
        assert str(error) in failure.message
        assert failure.out_of_memory == out_of_memory
        assert rank.ended.exception() is error


def test_a_collective_has_the_step_timeout_once_serving(folder):
    with shards(folder, 2, step_timeout=0.3) as ranks:
        start(ranks)
        failure = ranks[0].ask(step=Steps(block_count=64).prompt(0, [1]).take()).failure
        assert "Timed out waiting 300ms" in failure.message


@pytest.fixture
def without_kernels(monkeypatch):
    for module in ("backends.cpu", "collectives.shm"):
        monkeypatch.setitem(sys.modules, f"shardline_shards.{module}", None)


def test_without_kernels_the_slow_path_is_announced(folder, without_kernels, caplog):
    with shards(folder, 2, backend="auto", collectives="auto") as ranks:
        ready, _ = start(ranks)
    assert (ready.backend, ready.collectives, ready.bit_exact) == ("reference", "gloo", False)
    assert len(ready.fallbacks) == 2
    assert all(f"SLOW PATH: {fallback}" in caplog.text for fallback in ready.fallbacks)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"backend": "cpu"}, "--backend cpu needs"),
        ({"backend": "cuda"}, "--backend cuda cannot run on --device cpu"),
        ({"collectives": "shm"}, "--collectives shm needs"),
        ({"collectives": "nccl"}, "--collectives nccl cannot"),
    ],
)
def test_a_choice_that_cannot_be_honoured_is_refused(
    folder, fields, message, without_kernels, tmp_path
):
    with ThreadPoolExecutor(2) as pool:
        configs = [shard_config(folder, tmp_path, rank, 2, **fields) for rank in range(2)]
        for loaded in [pool.submit(shard.Shard.load, config) for config in configs]:
            with pytest.raises(SetupError, match=message):
                loaded.result()


def test_gloo_sums_gathers_and_broadcasts_on_loopback_only():
    def listeners():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    before, store = listeners(), torch.distributed.HashStore()

    def rank(index):
        group = Distributed.gloo(store, index, 3, 60)
        assert {address.ip for address in listeners() - before} == {"127.0.0.1"}
        own = torch.tensor([[index + 1, 10]])
        results = group.gather(own), group.sum(own.float()), group.broadcast(own.clone())
        return [result.tolist() for result in results], group

    with ThreadPoolExecutor(3) as pool:
        for results, _ in list(pool.map(rank, range(3))):
            assert results == [[[[1, 10]], [[2, 10]], [[3, 10]]], [[6, 30]], [[1, 10]]]
