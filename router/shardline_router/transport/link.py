"""The router's streams to the ranks of one replica, and its watch over them."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import NamedTuple, Protocol, Self

import grpc

from shardline_proto import shard_pb2 as pb
from shardline_proto.handshake import REFUSALS, Handshake

log = logging.getLogger(__name__)

RUN_METHOD = f"/{pb.DESCRIPTOR.services_by_name['Shard'].full_name}/Run"
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),  # new shards must not inherit an old connection
    ("grpc.enable_http_proxy", 0),
)
REDIAL_SECONDS = (0.05, 1.0)  # at first, and after the quiet attempts
QUIET_ATTEMPTS = 100
LOADING_PATIENCE = 120.0  # seconds of silence allowed to a rank that is starting
SUPERVISOR_HEAD_START = 0.3  # seconds; it knows better than a broken stream how a rank died


class ShardsLost(Exception):
    """The replica is unusable. The message names the rank and its error."""

    def __init__(self, message: str, *, out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.out_of_memory = out_of_memory


class Prepared(NamedTuple):
    """Other weights, checked and held."""

    id: int
    sha: str | None
    fit_beside: bool  # there is memory for one more replica


class Replacer(Protocol):
    """Replaces one replica's processes with others. A server makes one call at a time."""

    async def prepare(self, source: str, revision: str | None, cache: tuple[int, int]) -> Prepared:
        """`cache` is a replica's tokens and recurrent states. Raises SetupError."""

    async def successor(self, weights: int | None) -> "tuple[tuple[str, ...], Supervisor]":
        """Start processes, on those weights or on this replica's own. Give their addresses."""

    async def stop(self) -> None:
        """Return once this replica's processes are gone for good."""

    async def release(self) -> None:
        """Let go of the weights that no replica serves."""


class Supervisor(Protocol):
    """Whatever owns the processes of one replica."""

    start_seconds: float  # that they may take, after `started`, before they count as silent
    handshake: Handshake | None
    trusted_certificates: bytes | None  # None means no TLS
    replacer: Replacer | None

    async def started(self) -> None:
        """Wait until new processes have been started, and any earlier ones are gone."""

    async def died(self) -> str:
        """Wait until one of those processes ends, and say which and how."""

    def kill(self) -> None:
        """End those processes, and start none until `restart`."""

    def restart(self) -> None: ...


class ShardLink:
    """Lives as long as one set of shard processes. `wake` is called when there is news."""

    def __init__(
        self,
        addresses: tuple[str, ...],
        supervisor: Supervisor,
        step_timeout: float,
        wake: Callable[[], None],
    ) -> None:
        self._addresses = addresses
        self._supervisor = supervisor
        self._step_timeout = step_timeout
        self._wake = wake
        self._outboxes: list[asyncio.Queue[bytes]] = [asyncio.Queue() for _ in addresses]
        self._tasks: list[asyncio.Task[None]] = []
        self._ready: dict[int, pb.Ready] = {}
        self._results: deque[pb.StepResult] = deque()
        self._loss: ShardsLost | None = None
        self._start: bytes | None = None
        self._steps_owed = 0
        # Counted by the watch and not read from a clock, so that a pause of the router's own
        # is not blamed on the shards.
        self._silence = [-supervisor.start_seconds] * len(addresses)
        self._step_age = 0.0

    async def __aenter__(self) -> Self:
        await self._supervisor.started()
        talks = [self._talk(rank) for rank in range(len(self._addresses))]
        self._tasks = [asyncio.create_task(each) for each in (*talks, self._watch(), self._mourn())]
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    def send(self, command: pb.Command) -> None:
        """Never waits, so that nothing can interrupt a step that has reached only some ranks."""
        self._steps_owed += command.WhichOneof("kind") in ("step", "rows", "tensors")
        data = command.SerializeToString()
        if command.HasField("start"):
            self._start = data
        for outbox in self._outboxes:
            outbox.put_nowait(data)

    def reports(self) -> list[pb.Ready] | None:
        """Every rank's answer to Start, once all have come. Raises ShardsLost."""
        if self._loss:
            raise self._loss
        if len(self._ready) < len(self._addresses):
            return None
        return [report for _, report in sorted(self._ready.items())]

    def take_result(self) -> pb.StepResult | None:
        """Raises ShardsLost, after the results that came before the loss."""
        if self._results:
            return self._results.popleft()
        if self._loss:
            raise self._loss
        return None

    def _name(self, index: int) -> str:
        """torchrun numbers its ranks as it likes, so those are known by their addresses."""
        remote = self._supervisor.handshake is not None
        return f"the shard at {self._addresses[index]}" if remote else f"rank {index}"

    async def _talk(self, rank: int) -> None:
        """Until a rank is ready, its address may be closed or held by its dying forerunner."""
        for attempt in count():
            code, cause = await self._call(rank)
            if rank in self._ready or code in REFUSALS:
                break
            if attempt % QUIET_ATTEMPTS == 0 and attempt:
                log.warning("Waiting for %s: %s", self._name(rank), cause)
            await asyncio.sleep(REDIAL_SECONDS[attempt >= QUIET_ATTEMPTS])
            if self._supervisor.start_seconds:  # it may have answered, and be starting anew
                self._silence[rank] = -self._supervisor.start_seconds
            self._outboxes[rank] = asyncio.Queue()
            if self._start:
                self._outboxes[rank].put_nowait(self._start)
        await asyncio.sleep(SUPERVISOR_HEAD_START)
        what = "refused the router" if code in REFUSALS else "is gone"
        self._lose(ShardsLost(f"{self._name(rank)} {what}: {cause}"))

    async def _call(self, rank: int) -> tuple[grpc.StatusCode, str]:
        """Hold one stream, and return how it ended."""
        handshake = self._supervisor.handshake
        async with self._dial(self._addresses[rank]) as channel:
            # Not the generated stub, which would serialise each command once for every rank.
            run: grpc.aio.StreamStreamMultiCallable[bytes, pb.Reply]
            run = channel.stream_stream(RUN_METHOD, None, pb.Reply.FromString)
            call = run(metadata=handshake.metadata() if handshake else None)
            writer = asyncio.create_task(self._write(call, self._outboxes[rank]))
            try:
                async for reply in call:
                    self._receive(rank, reply)
            except grpc.aio.AioRpcError as error:
                return error.code(), error.details() or error.code().name
            finally:
                writer.cancel()
        return grpc.StatusCode.OK, "it closed its stream"

    def _dial(self, address: str) -> grpc.aio.Channel:
        if trusted := self._supervisor.trusted_certificates:
            credentials = grpc.ssl_channel_credentials(trusted)
            return grpc.aio.secure_channel(address, credentials, CHANNEL_OPTIONS)
        return grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)

    @staticmethod
    async def _write(
        call: "grpc.aio.StreamStreamCall[bytes, pb.Reply]", outbox: asyncio.Queue[bytes]
    ) -> None:
        try:
            while True:
                await call.write(await outbox.get())
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            return  # the reader reports it

    def _receive(self, rank: int, reply: pb.Reply) -> None:
        self._silence[rank] = 0.0
        match reply.WhichOneof("kind"):
            case "result" if not self._loss:
                self._steps_owed -= 1
                self._step_age = 0.0
                self._results.append(reply.result)
                self._wake()
            case "ready":
                self._ready[rank] = reply.ready
                self._wake()
            case "failure":
                causes = (
                    self._silent_rank(),
                    f"{self._name(rank)} failed: {reply.failure.message}",
                )
                message = ", and ".join(filter(None, causes))
                self._lose(ShardsLost(message, out_of_memory=reply.failure.out_of_memory))

    async def _watch(self) -> None:
        tick = min(1.0, self._step_timeout / 8)
        while True:
            self.send(pb.Command(ping=pb.Ping()))
            await asyncio.sleep(tick)
            self._silence = [seconds + tick for seconds in self._silence]
            self._step_age = self._step_age + tick if self._steps_owed else 0.0
            loading = len(self._ready) < len(self._addresses)
            patience = max(self._step_timeout, LOADING_PATIENCE if loading else 0.0)
            if max(*self._silence, self._step_age) > patience:
                cause = self._silent_rank() or "every rank answers, but a step has not ended"
                self._lose(ShardsLost(f"{cause} (--step-timeout is {self._step_timeout:g})"))
                return

    def _silent_rank(self) -> str | None:
        longest = max(self._silence)
        if longest <= self._step_timeout / 2:
            return None
        return f"{self._name(self._silence.index(longest))} has not answered for {longest:.3g} s"

    async def _mourn(self) -> None:
        self._lose(ShardsLost(await self._supervisor.died()))

    def _lose(self, loss: ShardsLost) -> None:
        self._loss = self._loss or loss
        self._wake()
