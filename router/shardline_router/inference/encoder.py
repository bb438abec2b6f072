"""An embedding or reranking model: its tokenizer, its batcher and its shards."""

import asyncio
import logging
from collections.abc import Awaitable, Mapping, Sequence
from functools import partial

import numpy as np

from shardline_router.config import EncoderConfig
from shardline_router.engine.lifecycle import LOADING
from shardline_router.errors import GenerationError, InvalidRequest, Unavailable
from shardline_router.inference.batching import Batching, Ticket
from shardline_router.inference.encoder_loop import EncoderLoop
from shardline_router.inference.model import RowModel
from shardline_router.inference.request import Inference
from shardline_router.inference.tensors import Tensors, same_rows
from shardline_router.scheduling.batcher import RowBatch
from shardline_router.scheduling.recovery import Recovery
from shardline_router.scheduling.timeline import Stage
from shardline_router.signature import RERANKING
from shardline_router.telemetry.journal import Status, Telemetry
from shardline_router.telemetry.metrics import declare_standing
from shardline_router.text.rows import Row, RowTokenizer
from shardline_router.transport.link import Supervisor
from shardline_router.transport.outages import SET_ASIDE, Outages
from shardline_router.transport.weights import ServedWeights
from shardline_router.workers import Workers

log = logging.getLogger(__name__)

_STAGES = (
    *(Stage.VALIDATION, Stage.QUEUE_BATCH_SIZE, Stage.QUEUE_DELAY, Stage.QUEUE_STEP),
    *(Stage.QUEUE_RESTART, Stage.RESTART, Stage.COMPUTE, Stage.DELIVERY),
)
_BYTES_PER_CHARACTER = 8  # tokenising a character costs about as much as parsing these
_CHARACTERS_PER_ROW = 32  # and a row as much as these, however short


class Encoder(RowModel):
    def __init__(
        self, name: str, config: EncoderConfig, workers: Workers, telemetry: Telemetry
    ) -> None:
        super().__init__(name, config.limits, telemetry, _STAGES)
        self.config = config
        self.signature = config.signature
        self.platform = "reranking" if config.signature == RERANKING else "embedding"
        self.facts: Mapping[str, object] = {}
        replicas = len(config.shard_addresses)
        self.batching: Batching[list[Row]] = Batching(
            name, config.limits, replicas, self._start, self.statistics, telemetry
        )
        self.ready = asyncio.Event()
        self.recovery = Recovery(config.max_restarts)
        self.weights = ServedWeights()
        self.outages = Outages(name, replicas, self.note_outage)
        for index in range(replicas):
            declare_standing(
                telemetry.series.labelled(replica=str(index)),
                partial(self.batching.batcher.up.__getitem__, index),
                partial(self.outages.__contains__, index),
            )
        counter = telemetry.series.counter
        self.restarts = counter("shardline_restarts_total", "Restarts of a replica")
        self.tokens = counter("shardline_row_tokens_total", "Tokens of the rows computed")
        self.padding = counter("shardline_padding_tokens_total", "Padding computed beside them")
        self._workers = workers
        self._replicas = [EncoderLoop(self, index) for index in range(replicas)]
        self._tokenizer: RowTokenizer | None = None

    @property
    def unready_reason(self) -> str | None:
        if self._tokenizer is None:
            return self.refusal or LOADING
        down = SET_ASIDE if self.outages.is_total else "restarting"
        return self.refusal or (None if any(self.batching.batcher.up) else down)

    def card(self) -> dict[str, object]:
        cut, budget = self.config.max_input_tokens, self.batching.batcher.budget.tokens
        in_force = {"max_input_tokens": cut, "max_batch_prefill_tokens": budget}
        return {**super().card(), **in_force, **self.facts}

    async def run(
        self, supervisors: Sequence[Supervisor], tokenizer: Awaitable[RowTokenizer]
    ) -> None:
        """Serve until cancelled, or raise CannotServe in an exception group."""
        async with asyncio.TaskGroup() as tasks:
            replicas = zip(self._replicas, self.config.shard_addresses, supervisors, strict=True)
            for replica, addresses, supervisor in replicas:
                tasks.create_task(replica.run(addresses, supervisor))
            loaded = await tokenizer
            for replica in self._replicas:
                await replica.has_served.wait()
            self._tokenizer = loaded
            cut = f"--max-input-tokens {self.config.max_input_tokens}"
            log.info("Limits of %s: %s %s", self.name, self.limits.describe(), cut)
            self.ready.set()

    def infer_ids(self, ids: Sequence[Sequence[int]], inference: Inference) -> Awaitable[Tensors]:
        """As `infer`, for rows that the caller has tokenised."""
        return self._serve(inference, lambda: self._run_ids(ids, inference))

    async def _run(self, inputs: Tensors, inference: Inference) -> Tensors:
        tokenizer = self._loaded()
        truncate = _switch(inference, "truncate", True)
        raw = _switch(inference, "raw_scores", False)
        columns = [tensor.tolist() for tensor in same_rows(inputs).values()]
        size = sum(len(text) + _CHARACTERS_PER_ROW for column in columns for text in column)
        rows = await self._workers.in_proportion(
            size * _BYTES_PER_CHARACTER, lambda: tokenizer.rows(columns, truncate)
        )
        outputs = await self._compute(rows, inference)
        if self.config.sigmoid and not raw:
            return {"score": np.exp(-np.logaddexp(0, -outputs["score"]))}
        return outputs

    async def _run_ids(self, ids: Sequence[Sequence[int]], inference: Inference) -> Tensors:
        tokenizer = self._loaded()
        inference.counts["rows"] = len(ids)
        size = sum(map(len, ids)) * _BYTES_PER_CHARACTER
        rows = await self._workers.in_proportion(size, lambda: tokenizer.given_rows(ids))
        return await self._compute(rows, inference)

    async def _compute(self, rows: list[Row], inference: Inference) -> Tensors:
        lengths = [len(row.token_ids) for row in rows]
        inference.counts["prompt_tokens"] = sum(lengths)
        outputs = await self.batching.run(rows, lengths, inference)
        if not all(np.isfinite(tensor).all() for tensor in outputs.values()):
            raise GenerationError("the model's output is not finite: try --dtype float32")
        return outputs

    def _status(self) -> Status:
        status = super()._status()
        return status._replace(sentence=self.outages.sentences() + status.sentence)

    def _loaded(self) -> RowTokenizer:
        if self._tokenizer is None:
            raise Unavailable.because(LOADING)
        return self._tokenizer

    def _start(self, worker: int, batch: RowBatch[Ticket[list[Row]]]) -> None:
        rows = [row for part in batch.parts for row in part.job.payload.rows[part.rows]]
        self._replicas[worker].send(rows)


def _switch(inference: Inference, name: str, default: bool) -> bool:
    value = inference.parameters.get(name, default)
    if not isinstance(value, bool):
        raise InvalidRequest(f"`{name}` must be true or false", name)
    return value
