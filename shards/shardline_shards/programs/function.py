"""A pipeline's function that has asked for a process of its own."""

import asyncio
import inspect
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from traceback import format_tb
from typing import Any, NoReturn

import numpy as np

from shardline_checkpoint.errors import SetupError
from shardline_proto import shard_pb2
from shardline_proto.functions import Function, load_function
from shardline_shards.programs.base import Arrays, BatchError, Program

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Caller:
    """The function's second argument."""

    parameters: Mapping[str, Any]

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise BatchError("a function with `own-process` cannot call a model: make both steps")


class PythonFunction(Program):
    def __init__(self, function: Function) -> None:
        try:
            self._function = load_function(function)
        except (Exception, SystemExit) as error:
            log.exception("%s did not load", function.path)
            raise SetupError(f"{function.path} raised {type(error).__name__}: {error}") from None
        self._name = function.name
        self._loop = asyncio.new_event_loop()
        self.facts = shard_pb2.Ready(model_impl="python")

    def run(self, inputs: Arrays, parameters: Mapping[str, Any]) -> Arrays:
        try:
            outputs = self._function(inputs, _Caller(parameters))
            if inspect.isawaitable(outputs):
                outputs = self._loop.run_until_complete(outputs)
        except BatchError:
            raise
        except Exception as error:
            raise self._fault(error) from None
        if not isinstance(outputs, Mapping):
            raise BatchError(f"{self._name} must return a dict, not {type(outputs).__name__}")
        return {str(name): self._array(name, value) for name, value in outputs.items()}

    def _fault(self, error: Exception) -> BatchError:
        if getattr(error, "kind", None) == "validation":  # the router's InvalidRequest
            return BatchError(str(error), input_is_invalid=True)
        kind, frames = type(error).__name__, "".join(format_tb(error.__traceback__))
        log.error("%s raised %s:\n%s", self._name, kind, frames)
        log.debug("Its message, which may quote a request: %s", error)
        return BatchError(f"{self._name} raised {kind}; the server's log says where")

    def _array(self, name: object, value: object) -> Any:
        try:
            if (array := np.asarray(value)).dtype.kind in "biuf":
                return array
            array = np.asarray(value, object)  # numpy's own strings lose their trailing zeros
            if any(all(isinstance(each, kind) for each in array.flat) for kind in (str, bytes)):
                return array
        except (ValueError, TypeError, RuntimeError):
            pass
        raise BatchError(f"{self._name} gave a wrong output: `{name}` is not a regular array")
