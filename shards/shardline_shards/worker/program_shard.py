"""The one process of an ONNX graph or a Python function. It imports no torch of its own."""

import json

from shardline_proto import shard_pb2, tensors
from shardline_proto.functions import Function
from shardline_proto.shard_config import OnnxModel, ShardConfig
from shardline_shards.programs.base import BatchError, Program
from shardline_shards.programs.function import PythonFunction
from shardline_shards.worker.server import RouterLink


def serve_program(config: ShardConfig, source: OnnxModel | Function, link: RouterLink) -> None:
    program = _load(config, source)
    for command in link.commands():
        if command.HasField("start"):
            link.send(shard_pb2.Reply(ready=program.facts))
        else:
            link.send(shard_pb2.Reply(result=_run(program, command.tensors)))


def _load(config: ShardConfig, source: OnnxModel | Function) -> Program:
    if isinstance(source, Function):
        return PythonFunction(source)
    from shardline_shards.programs.onnx_session import OnnxSession

    return OnnxSession(source, config.model.folder, config.thread_count)


def _run(program: Program, batch: shard_pb2.TensorBatch) -> shard_pb2.StepResult:
    try:
        outputs = program.run(tensors.decode(batch.inputs), json.loads(batch.parameters))
    except BatchError as error:
        message = str(error).encode(errors="replace").decode() or "the model refused its input"
        return shard_pb2.StepResult(error=message, input_is_invalid=error.input_is_invalid)
    return shard_pb2.StepResult(outputs=tensors.encode(outputs))
