"""An ONNX graph, run by onnxruntime."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from shardline_checkpoint.errors import SetupError, first_line
from shardline_checkpoint.fingerprint import fingerprint
from shardline_proto import shard_pb2
from shardline_proto.shard_config import OnnxModel
from shardline_shards.programs.base import Arrays, BatchError, Program

_CPU = "CPUExecutionProvider"
_ONLY_FATAL = 4  # its messages about a failed run may quote a request


class OnnxSession(Program):
    def __init__(self, model: OnnxModel, folder: Path, threads: int) -> None:
        graph, *data = files = [folder / name for name in model.files]
        providers = [(_provider(name), options) for name, options in model.providers]
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        # Between batches, spinning threads would take the cores of the router and of other steps.
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        # The held files are links, which onnxruntime would not follow out of the graph's folder.
        buffers = [np.memmap(path, mode="r") for path in data]
        if data:
            names = [str(path.relative_to(graph.parent)) for path in data]
            lengths = list(map(len, buffers))
            settings.add_external_initializers_from_files_in_memory(names, buffers, lengths)
        try:
            self._session = onnxruntime.InferenceSession(
                graph, settings, providers or [(_CPU, {})], enable_fallback=False
            )
        except Exception as error:
            raise SetupError(f"onnxruntime cannot load {graph}: {first_line(error)}") from None
        running = self._session.get_providers()
        for name, _ in providers:
            if name not in running:  # onnxruntime only warns, and goes on without it
                raise SetupError(f"{name} is installed, but did not start. The log says why.")
        self._names = [output.name for output in self._session.get_outputs()]
        self._quiet = onnxruntime.RunOptions()
        self._quiet.log_severity_level = _ONLY_FATAL
        self.facts = shard_pb2.Ready(
            device="cpu" if running[0] == _CPU else "cuda",
            backend=",".join(running),
            model_impl="onnxruntime",
            weight_bytes=sum(path.stat().st_size for path in files),
            weights_fingerprint=fingerprint(folder, files),
        )

    def run(self, inputs: Arrays, parameters: Mapping[str, Any]) -> Arrays:
        try:
            return dict(zip(self._names, self._session.run(None, inputs, self._quiet), strict=True))
        except (errors.InvalidArgument, errors.Fail, errors.RuntimeException) as error:
            if "CUDA failure" in str(error):  # the device cannot be used again by this process
                raise
            message = f"onnxruntime failed: {first_line(error)}"
            raise BatchError(message, isinstance(error, errors.InvalidArgument)) from None


def _provider(name: str) -> str:
    available: list[str] = onnxruntime.get_available_providers()
    for each in available:
        if name.lower() in (each.lower(), each.lower().removesuffix("executionprovider")):
            return each
    raise SetupError(
        f"--onnx-provider {name} is not in this onnxruntime, which has {', '.join(available)}. "
        "CUDA and TensorRT come with onnxruntime-gpu."
    )
