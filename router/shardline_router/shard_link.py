"""The router's streams to the ranks of one shard group, and its watch over them."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Protocol, Self

import grpc

from shardline_proto import shard_pb2 as pb

RUN_METHOD = f"/{pb.DESCRIPTOR.services_by_name['Shard'].full_name}/Run"
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
    ("grpc.use_local_subchannel_pool", 1),  # new shards must not inherit an old connection
    ("grpc.enable_http_proxy", 0),
)
LOADING_PATIENCE = 120.0  # seconds of silence allowed to a rank that is starting
SUPERVISOR_HEAD_START = 0.3  # seconds; it knows better than a broken stream how a rank died


class ShardsLost(Exception):
    """The group is unusable. The message names the rank and its error."""

    def __init__(self, message: str, *, out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.out_of_memory = out_of_memory


class Supervisor(Protocol):
    """Whatever owns the processes of one shard group."""

    async def started(self) -> None:
        """Wait until new processes have been started, and any earlier ones are gone."""

    async def died(self) -> str:
        """Wait until one of those processes ends, and say which and how."""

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
        self._steps_owed = 0
        # Counted by the watch and not read from a clock, so that a pause of the router's own
        # is not blamed on the shards.
        self._silence = [0.0] * len(addresses)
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
        self._steps_owed += command.HasField("step")
        data = command.SerializeToString()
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

    async def _talk(self, rank: int) -> None:
        async with grpc.aio.insecure_channel(self._addresses[rank], CHANNEL_OPTIONS) as channel:
            # Not the generated stub, which would serialise each command once for every rank.
            run: grpc.aio.StreamStreamMultiCallable[bytes, pb.Reply]
            run = channel.stream_stream(RUN_METHOD, None, pb.Reply.FromString)
            call = run(wait_for_ready=True)
            writer = asyncio.create_task(self._write(call, self._outboxes[rank]))
            try:
                async for reply in call:
                    self._receive(rank, reply)
                cause = "it closed its stream"
            except grpc.aio.AioRpcError as error:
                cause = error.details() or error.code().name
            finally:
                writer.cancel()
        await asyncio.sleep(SUPERVISOR_HEAD_START)
        self._lose(ShardsLost(f"rank {rank} is gone: {cause}"))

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
                causes = (self._silent_rank(), f"rank {rank} failed: {reply.failure.message}")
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
        return f"rank {self._silence.index(longest)} has not answered for {longest:.3g} s"

    async def _mourn(self) -> None:
        self._lose(ShardsLost(await self._supervisor.died()))

    def _lose(self, loss: ShardsLost) -> None:
        self._loss = self._loss or loss
        self._wake()
