"""The contract between the decoder and its blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardline_checkpoint.families.spec import DecoderSpec
from shardline_checkpoint.layout import Projection
from shardline_shards.backends.base import AnyBackend, Attention, Norm
from shardline_shards.collectives.base import Collectives
from shardline_shards.inputs.batch import Batch
from shardline_shards.layers.cache import Shape
from shardline_shards.layers.positions import PositionTables
from shardline_shards.weights.loader import Loader


class Block(ABC):
    is_whole = False  # its result is the same on every rank, and is not combined

    @abstractmethod
    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """This rank's part of the result. The decoder normalises `x`, and combines the parts."""

    def warm_up(self) -> None:  # noqa: B027
        """As a model's."""


class CachingBlock(Block):
    """A block that keeps keys and values."""

    attention: Attention

    @abstractmethod
    def bind(self, attention: Attention, cache: Any, tables: PositionTables) -> None:
        """Take a new cache, and `attention` again, which now names its cache group."""


class RecurrentBlock(Block):
    """A block that keeps a state for each sequence."""

    state_shapes: Sequence[Shape]  # of its float32 parts

    @abstractmethod
    def bind(self, cache_group: int, pools: Sequence[Tensor]) -> None:
        """Take a new cache: for each shape, an uninitialised [blocks, *shape]."""


@dataclass(frozen=True)
class Builder:
    """Loads the tensors whose names follow `prefix`."""

    spec: DecoderSpec
    loader: Loader
    collectives: Collectives
    embed: Callable[[Batch], Tensor]  # this rank's term of a batch's embeddings, unscaled
    stream: Sequence[range]  # each rank's columns of a block's result, unless results are summed
    prefix: str = ""

    @property
    def backend(self) -> AnyBackend:
        return self.loader.backend

    def matrix(self, projection: Projection) -> Any:
        return self.loader.matrix(projection)

    def second(self, projection: Projection) -> Callable[[Tensor], Tensor]:
        """From this rank's share of the inputs to its part of the result."""
        matrix, shares = self.matrix(projection), projection.gathered

        def multiply(x: Tensor) -> Tensor:
            inputs = self.collectives.gather_columns(x, shares) if shares else x
            return self.backend.linear(inputs, matrix)

        return multiply

    def combine(self, part: Tensor) -> Tensor:
        if self.stream:
            return self.collectives.gather_columns(part, self.stream)
        return self.collectives.sum(part)

    def vector(self, name: str, length: int) -> Tensor:
        return self.loader.vector(self.prefix + name, length)

    def norm(self, name: str, width: int) -> Norm:
        """With no name, it has no weight."""
        spec = self.spec
        if not name:
            return Norm(torch.ones(width, device=self.backend.device), None, spec.norm_eps, False)
        weight = self.vector(f"{name}.weight", width) + spec.norm_offset
        bias = self.vector(f"{name}.bias", width) if spec.layer_norm else None
        return Norm(weight, bias, spec.norm_eps, centered=spec.layer_norm)
