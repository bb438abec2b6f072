"""A shard that takes a fixed time for each step, as an accelerator with room to spare would."""

import asyncio
from collections.abc import AsyncIterator
from time import monotonic
from zlib import crc32

import grpc

from shardline_checkpoint.describe import describe_model
from shardline_proto import shard_pb2 as pb
from shardline_proto.shard_config import ShardConfig
from shardline_proto.shard_pb2_grpc import ShardServicer, add_ShardServicer_to_server

STEP_SECONDS = 0.010
BLOCK_SIZE = 16
DEFAULT_CACHE_TOKENS = 1 << 20
FIRST_TOKEN = 100  # above the special tokens of most vocabularies


def simulated_token(seed: int, position: int, vocab_size: int) -> int:
    return FIRST_TOKEN + (seed + position) * 2654435761 % 2**32 % (vocab_size - FIRST_TOKEN)


class SimulatedShard(ShardServicer):
    """A step starts when it has arrived and the one before it has ended."""

    def __init__(self, vocab_size: int, step_seconds: float = STEP_SECONDS, rank: int = 0) -> None:
        self.seeds: dict[int, int] = {}  # by slot
        self._adapters: dict[int, int] = {}  # what each adds to a seed
        self._vocab_size = vocab_size
        self._step_seconds = step_seconds
        self._rank = rank
        self._free_at = 0.0

    async def listen(self, address: str) -> grpc.aio.Server:
        server = grpc.aio.server(options=[("grpc.max_receive_message_length", -1)])
        add_ShardServicer_to_server(self, server)
        server.add_insecure_port(address)
        await server.start()
        return server

    async def Run(
        self, commands: AsyncIterator[pb.Command], context: object
    ) -> AsyncIterator[pb.Reply]:
        replies: asyncio.Queue[tuple[float, pb.Reply] | None] = asyncio.Queue()

        async def read() -> None:
            async for command in commands:
                if reply := self.answer(command):
                    replies.put_nowait((self._free_at, reply))

        reader = asyncio.create_task(read())
        reader.add_done_callback(lambda _: replies.put_nowait(None))
        while entry := await replies.get():
            await asyncio.sleep(entry[0] - monotonic())
            yield entry[1]

    def answer(self, command: pb.Command) -> pb.Reply | None:
        if command.HasField("ping"):
            return pb.Reply(ping=pb.Ping())
        if command.HasField("start"):
            return pb.Reply(ready=self._ready(command.start))
        if command.HasField("adapter"):
            self._adapters[command.adapter.slot] = crc32(command.adapter.modules[0].a.values)
            return None
        self._free_at = max(self._free_at, monotonic()) + self._step_seconds
        return None if self._rank else pb.Reply(result=self._run(command.step))

    def _ready(self, start: pb.Start) -> pb.Ready:
        blocks = (start.max_cache_tokens or DEFAULT_CACHE_TOKENS) // BLOCK_SIZE
        return pb.Ready(
            block_size=BLOCK_SIZE,
            block_count=blocks,
            caches=[pb.CacheSpec(block_count=blocks)],
            cost=pb.StepCost(step_seconds=self._step_seconds),
            asynchronous=True,
            device="cpu",
            dtype="float16",
            backend="simulated",
        )

    def _run(self, step: pb.Step) -> pb.StepResult:
        for join in step.joins:
            added = self._adapters[join.adapter_slot] if join.HasField("adapter_slot") else 0
            self.seeds[join.slot] = join.seed + added
        chunks = zip(step.slots, step.starts, step.lengths, step.sample_counts, strict=True)
        token_ids = [
            simulated_token(self.seeds[slot], start + length - samples + 1, self._vocab_size)
            for slot, start, length, samples in chunks
            if samples
        ]
        return pb.StepResult(
            epoch=step.epoch,
            id=step.id,
            token_counts=[min(samples, 1) for samples in step.sample_counts],
            token_ids=token_ids,
            logprobs=[-1.0] * len(token_ids),
            forward_seconds=self._step_seconds,
        )


def run(config: ShardConfig) -> None:
    async def serve() -> None:
        shard = SimulatedShard(describe_model(config.model, 1).vocab_size, rank=config.rank)
        await (await shard.listen(config.address)).wait_for_termination()

    asyncio.run(serve())
