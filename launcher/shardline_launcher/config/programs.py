"""The settings of models that are not transformers': ONNX graphs, and Python functions."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.hub import Checkpoint
from shardline_checkpoint.onnx.graph import Graph, GraphTensor, read_graph
from shardline_launcher.config.hardware import Placement
from shardline_launcher.config.limits import DEFAULT_BATCH_ROWS, queue_limits
from shardline_launcher.config.model_settings import ModelSettings
from shardline_launcher.config.parsing import fill, given
from shardline_proto.flags import Flags, ModelFlags
from shardline_proto.functions import Function
from shardline_proto.shard_config import OnnxModel
from shardline_router.config import PipelineConfig, RowLimits, ServedModel, WorkerConfig
from shardline_router.signature import Signature, TensorSpec

log = logging.getLogger(__name__)

_REFUSED = (
    "--dtype",
    "--quantize",
    "--quantize-head",
    "--lora-adapters",
    "--enable-lora",
    "--exact",
    "--draft-model-id",
    "--draft-head",
)
_HONOURED = (
    *("--model-id", "--revision", "--served-model-name", "--served-model-alias"),
    *("--huggingface-hub-cache", "--onnx-provider", "--onnx-batch-axis"),
    *("--num-shard", "--num-replicas", "--device", "--threads", "--step-timeout", "--max-restarts"),
    *("--max-concurrent-requests", "--max-batch-size", "--max-queued-requests"),
    *("--queue-timeout", "--max-queue-delay-ms"),
)


def settle_onnx(
    flags: Flags, placement: Placement, name: str | None, checkpoint: Checkpoint, file: str
) -> ModelSettings:
    _check_flags(flags)
    graph = read_graph(checkpoint.folder / file)
    files = file, *(str(PurePosixPath(file).parent / each) for each in graph.data_files)
    if checkpoint.download:
        checkpoint = replace(checkpoint, download=replace(checkpoint.download, files=files))
    elif absent := [each for each in files if not (checkpoint.folder / each).is_file()]:
        raise SetupError(f"{file} keeps weights in {checkpoint.folder / absent[0]}: put it there")
    has_rows = _has_rows(graph, flags.model.onnx_batch_axis)
    if not has_rows:
        log.info("%s has no batch axis, so each request runs alone", flags.model.model_id)
    rows = (flags.limits.max_batch_size or DEFAULT_BATCH_ROWS) if has_rows else 1
    on_gpus = flags.shards.device == "cuda"
    providers = tuple(map(_provider, flags.model.onnx_provider or ["cuda"] * on_gpus))
    router = _router(
        flags,
        flags.model.served_model_name or name or flags.model.model_id,
        checkpoint,
        replace(queue_limits(flags.limits), max_batch_size=rows),
        Signature(_specs(graph.inputs, has_rows), _specs(graph.outputs, has_rows)),
        "onnxruntime_onnx",
    )
    placement = replace(placement, world_size=1)
    if all(each.lower().startswith("cpu") for each, _ in providers):
        placement = replace(placement, device="cpu", gpus=())
    model = ModelConfig(folder=checkpoint.folder)
    return ModelSettings(flags, placement, checkpoint, model, router, OnnxModel(files, providers))


def settle_function(defaults: Flags, name: str, pipeline: PipelineConfig) -> ModelSettings:
    """One that has a process of its own. It is dealt no GPU, and sees them all."""
    function, shards = pipeline.body, pipeline.process
    assert isinstance(function, Function) and shards
    flags = replace(defaults, model=ModelFlags(model_id=name), shards=shards)
    checkpoint = Checkpoint(function.path.parent)
    router = _router(flags, name, checkpoint, pipeline.limits, pipeline.signature, "python")
    placement = Placement("cpu", world_size=1, replicas=pipeline.replicas, gpus=())
    model = ModelConfig(folder=checkpoint.folder)
    return ModelSettings(flags, placement, checkpoint, model, router, function)


def _router(
    flags: Flags,
    name: str,
    checkpoint: Checkpoint,
    limits: RowLimits,
    signature: Signature,
    platform: str,
) -> WorkerConfig:
    served = fill(
        ServedModel,
        flags.model,
        id=flags.model.model_id,
        name=name,
        folder=checkpoint.folder,
        sha=checkpoint.sha,
        pipeline_tag=checkpoint.pipeline_tag,
        vocab_size=0,
    )
    return fill(
        WorkerConfig,
        flags.shards,
        model=served,
        limits=limits,
        signature=signature,
        platform=platform,
        shard_addresses=(),
    )


def _check_flags(flags: Flags) -> None:
    what = f"{flags.model.model_id}, which is an ONNX graph"
    if (flags.shards.num_shard or 1) > 1 or flags.shards.sharded:
        raise SetupError(f"{what}, runs on one shard. Use --num-replicas for more devices.")
    for name in given(flags.model) | given(flags.shards) | given(flags.limits):
        if name in _REFUSED:
            raise SetupError(f"{name} is not supported for {what}")
        if name not in _HONOURED:
            log.warning("%s has no effect on %s.", name, what)


def _has_rows(graph: Graph, asked: bool | None) -> bool:
    if asked and not graph.has_free_first_axis:
        raise SetupError("--onnx-batch-axis true needs a free first axis on every tensor")
    return graph.shares_first_axis if asked is None else asked


def _specs(tensors: Mapping[str, GraphTensor], has_rows: bool) -> dict[str, TensorSpec]:
    """An input that the graph has a value for is a weight, in the way of older exporters."""
    return {
        name: TensorSpec(
            tensor.datatype,
            tuple(-1 if isinstance(axis, str) else axis for axis in tensor.shape[has_rows:]),
            has_rows=has_rows,
        )
        for name, tensor in tensors.items()
        if not tensor.optional
    }


def _provider(text: str) -> tuple[str, dict[str, str]]:
    name, _, listed = text.partition(":")
    pairs = [each.partition("=") for each in listed.split(",") if each]
    if "," in name or not all(sign for _, sign, _ in pairs):
        raise SetupError(f"--onnx-provider must be NAME or NAME:OPTION=VALUE,..., not {text!r}")
    return name, {option: value for option, _, value in pairs}
