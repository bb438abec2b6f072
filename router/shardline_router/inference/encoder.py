"""An embedding model, a reranker or a classifier: texts in, and its shard's values out."""

import logging
from array import array
from collections.abc import Awaitable, Sequence

import numpy as np

from shardline_proto import shard_pb2 as pb
from shardline_router.config import EncoderConfig
from shardline_router.engine.lifecycle import LOADING
from shardline_router.errors import GenerationError, InvalidRequest, Unavailable
from shardline_router.inference.batching import Ticket
from shardline_router.inference.request import Inference
from shardline_router.inference.tensors import Tensor, Tensors, same_rows
from shardline_router.inference.worker_model import WorkerModel
from shardline_router.scheduling.batcher import RowBatch
from shardline_router.telemetry.journal import Telemetry
from shardline_router.text.rows import Row, RowTokenizer
from shardline_router.transport.shard_loop import PROBE_TOKENS
from shardline_router.workers import Workers

log = logging.getLogger(__name__)

_BYTES_PER_CHARACTER = 8  # tokenising a character costs about as much as parsing these
_CHARACTERS_PER_ROW = 32  # and a row as much as these, however short


class Encoder(WorkerModel[list[Row]]):
    config: EncoderConfig

    def __init__(
        self,
        name: str,
        config: EncoderConfig,
        workers: Workers,
        telemetry: Telemetry,
        tokenizer: Awaitable[RowTokenizer],
    ) -> None:
        super().__init__(name, config, telemetry)
        counter = telemetry.series.counter
        self.tokens = counter("shardline_row_tokens_total", "Tokens of the rows computed")
        self.padding = counter("shardline_padding_tokens_total", "Padding computed beside them")
        self._workers = workers
        self._loading = tokenizer
        self._tokenizer: RowTokenizer | None = None

    def card(self) -> dict[str, object]:
        cut, budget = self.config.max_input_tokens, self.batching.batcher.budget.tokens
        in_force = {"max_input_tokens": cut, "max_batch_prefill_tokens": budget}
        labels = {"labels": self.config.labels} if self.config.labels else {}
        return {**super().card(), **in_force, **labels}

    def infer_ids(self, ids: Sequence[Sequence[int]], inference: Inference) -> Awaitable[Tensors]:
        """As `infer`, for rows that the caller has tokenised."""
        return self._serve(inference, lambda: self._run_ids(ids, inference))

    def bounds(self) -> pb.Start:
        return pb.Start(max_sequence_tokens=self.config.max_input_tokens)

    def probe(self) -> pb.Command:
        zeros = array("I", [0]) * min(PROBE_TOKENS, self.config.max_input_tokens)
        return _rows_command([Row(zeros, zeros)])

    def take(self, worker: int, result: pb.StepResult) -> None:
        ((name, spec),) = self.signature.outputs.items()
        self.tokens.value += self.batching.batcher.running[worker].tokens
        self.padding.value += result.padding_tokens
        values = np.frombuffer(bytearray(result.values), "<f4").reshape(spec.shape)
        self.batching.finish(worker, {name: values})

    async def _prepare(self) -> None:
        self._tokenizer = await self._loading
        cut = f"--max-input-tokens {self.config.max_input_tokens}"
        log.info("Limits of %s: %s %s", self.name, self.limits.describe(), cut)

    async def _run(self, inputs: Tensors, inference: Inference) -> Tensors:
        tokenizer = self._loaded()
        truncate = _switch(inference, "truncate", True)
        raw = _switch(inference, "raw_scores", False)
        most = inference.parameters.get("max_tokens_per_doc")
        if most is not None and (type(most) is not int or most < 1):
            raise InvalidRequest("`max_tokens_per_doc` must be a whole number above 0")
        columns = [tensor.tolist() for tensor in same_rows(inputs).values()]
        size = sum(len(text) + _CHARACTERS_PER_ROW for column in columns for text in column)
        rows = await self._workers.in_proportion(
            size * _BYTES_PER_CHARACTER, lambda: tokenizer.rows(columns, truncate, most)
        )
        outputs = await self._compute(rows, inference)
        return outputs if raw else {name: self._scores(each) for name, each in outputs.items()}

    def _scores(self, values: Tensor) -> Tensor:
        if self.config.sigmoid:
            values = np.exp(-np.logaddexp(0, -values))
        elif self.config.labels:
            values = np.exp(values - np.logaddexp.reduce(values, 1, keepdims=True))
        return values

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

    def _loaded(self) -> RowTokenizer:
        if self._tokenizer is None or not self.ready.is_set():
            raise Unavailable.because(LOADING)
        return self._tokenizer

    def _command(self, batch: RowBatch[Ticket[list[Row]]]) -> pb.Command:
        return _rows_command([r for part in batch.parts for r in part.job.payload.rows[part.rows]])


def _rows_command(rows: list[Row]) -> pb.Command:
    message = pb.Rows(
        lengths=[len(row.token_ids) for row in rows],
        token_ids=b"".join(row.token_ids for row in rows),
        type_ids=b"".join(row.type_ids for row in rows),
    )
    return pb.Command(rows=message)


def _switch(inference: Inference, name: str, default: bool) -> bool:
    value = inference.parameters.get(name, default)
    if not isinstance(value, bool):
        raise InvalidRequest(f"`{name}` must be true or false", name)
    return value
