"""The contract between such a model and its worker."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from shardline_proto import shard_pb2

Arrays = dict[str, NDArray[Any]]


class BatchError(Exception):
    """Fails one batch. Its message is for the client."""

    def __init__(self, message: str, input_is_invalid: bool = False) -> None:
        super().__init__(message)
        self.input_is_invalid = input_is_invalid


class Program(ABC):
    facts: shard_pb2.Ready

    @abstractmethod
    def run(self, inputs: Arrays, parameters: Mapping[str, Any]) -> Arrays:
        """Raises BatchError."""
