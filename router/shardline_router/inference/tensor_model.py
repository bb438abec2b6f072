"""An ONNX graph, or a Python function in a process of its own: tensors in, and tensors out."""

import json
import logging
from time import monotonic

from shardline_proto import shard_pb2 as pb
from shardline_proto import tensors as wire
from shardline_router.engine.lifecycle import LOADING
from shardline_router.errors import GenerationError, InvalidRequest, RequestError, Unavailable
from shardline_router.inference.batching import Ticket
from shardline_router.inference.request import Inference
from shardline_router.inference.tensors import (
    Tensors,
    conform_outputs,
    join,
    row_count,
    same_rows,
    take,
)
from shardline_router.inference.worker_model import WorkerModel
from shardline_router.scheduling.batcher import RowBatch

log = logging.getLogger(__name__)


class TensorModel(WorkerModel[Tensors]):
    """Unless it batches, a whole request is one row to the batcher, and runs alone."""

    @property
    def _batches(self) -> bool:
        return self.signature.has_rows and self.limits.max_batch_size is not None

    def take(self, worker: int, result: pb.StepResult) -> None:
        try:
            outputs = self._outputs(result, self.batching.batcher.running[worker].rows)
        except RequestError as error:
            self.batching.blame(worker, error)
            self.batching.batcher.retry(worker, monotonic())
            self.batching.plan()
        else:
            self.batching.finish(worker, outputs)

    async def _prepare(self) -> None:
        log.info("Limits of %s: %s", self.name, self.limits.describe())

    async def _run(self, inputs: Tensors, inference: Inference) -> Tensors:
        if not self.ready.is_set():
            raise Unavailable.because(LOADING)
        if not self._batches:
            outputs = await self.batching.run(_with_axis(inputs), [0], inference, object())
            return _without_axis(outputs)
        inputs = same_rows(inputs)
        shapes = tuple((name, tensor.shape[1:]) for name, tensor in inputs.items())
        kind = shapes, _parameters(inference)
        return await self.batching.run(inputs, [0] * row_count(inputs), inference, kind)

    def _command(self, batch: RowBatch[Ticket[Tensors]]) -> pb.Command:
        inputs = join([take(part.job.payload.rows, part.rows) for part in batch.parts])
        message = pb.TensorBatch(
            inputs=wire.encode(inputs if self._batches else _without_axis(inputs)),
            parameters=_parameters(batch.parts[0].job.payload.inference),
        )
        return pb.Command(tensors=message)

    def _outputs(self, result: pb.StepResult, rows: int) -> Tensors:
        if result.error:
            raise (InvalidRequest if result.input_is_invalid else GenerationError)(result.error)
        outputs, specs = wire.decode(result.outputs), self.signature.outputs
        if self._batches:
            return conform_outputs(self.name, outputs, specs, rows)
        return _with_axis(conform_outputs(self.name, outputs, specs))


def _parameters(inference: Inference) -> str:
    return json.dumps(dict(inference.parameters), sort_keys=True, default=str)


def _with_axis(tensors: Tensors) -> Tensors:
    return {name: tensor[None] for name, tensor in tensors.items()}


def _without_axis(tensors: Tensors) -> Tensors:
    return {name: tensor[0, ...] for name, tensor in tensors.items()}
