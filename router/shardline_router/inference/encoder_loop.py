"""One replica of an embedding or reranking model: its batches, and its restarts."""

import logging
from array import array
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TYPE_CHECKING

import numpy as np

from shardline_proto import shard_pb2 as pb
from shardline_router.scheduling.batcher import Worker
from shardline_router.text.rows import Row
from shardline_router.transport.link import ShardLink, ShardsLost
from shardline_router.transport.messages import shard_facts
from shardline_router.transport.shard_loop import PROBE_TOKENS, ShardLoop

if TYPE_CHECKING:
    from shardline_router.inference.encoder import Encoder

log = logging.getLogger(__name__)


class EncoderLoop(ShardLoop):
    """One shard process at a time, which runs one batch at a time."""

    def __init__(self, encoder: "Encoder", index: int) -> None:
        config = encoder.config
        shared = encoder.recovery, encoder.weights, encoder.outages
        super().__init__(index, config.step_timeout, *shared)
        self._encoder = encoder
        self._batching = encoder.batching
        self._link: ShardLink | None = None

    def send(self, rows: list[Row]) -> None:
        assert self._link is not None
        self._link.send(_command(rows))

    def _bounds(self) -> pb.Start:
        return pb.Start(max_sequence_tokens=self._encoder.config.max_input_tokens)

    async def _probe(
        self, reports: list[pb.Ready], run: Callable[[pb.Command], Awaitable[pb.StepResult]]
    ) -> None:
        zeros = array("I", [0]) * min(PROBE_TOKENS, self._encoder.config.max_input_tokens)
        await run(_command([Row(zeros, zeros)]))

    async def _open(self, reports: list[pb.Ready]) -> None:
        self._encoder.facts = shard_facts(reports)
        if self.has_served.is_set():
            log.info("Replica %d of %s has restarted", self._index, self._encoder.name)

    async def _serve(self, link: ShardLink) -> None:
        ((name, spec),) = self._encoder.signature.outputs.items()
        self._link = link
        self._batching.batcher.up[self._index] = True
        self._batching.plan()
        try:
            while True:
                result = await self._next(link.take_result)
                self._encoder.tokens.value += self._batching.batcher.running[self._index].tokens
                self._encoder.padding.value += result.padding_tokens
                values = np.frombuffer(bytearray(result.values), "<f4").reshape(-1, *spec.dims)
                self._batching.finish(self._index, {name: values})
        finally:
            self._batching.batcher.up[self._index] = False

    def _recover(self, loss: ShardsLost) -> bool:
        batcher, name = self._batching.batcher, self._encoder.name
        worker = Worker(batcher, self._index)
        restarts = self._judge(
            worker, loss, monotonic(), lambda part, why: self._batching.fail(part.job, why)
        )
        self._encoder.restarts.value += 1
        if restarts:
            log.warning("%s: %s. Restarting, to run its batch again", name, loss)
        if loss.out_of_memory:
            log.warning("For now, batches of %s hold %d tokens", name, batcher.budget.tokens)
        self._batching.plan()  # other replicas may take its rows
        return restarts


def _command(rows: list[Row]) -> pb.Command:
    message = pb.Rows(
        lengths=[len(row.token_ids) for row in rows],
        token_ids=b"".join(row.token_ids for row in rows),
        type_ids=b"".join(row.type_ids for row in rows),
    )
    return pb.Command(rows=message)
