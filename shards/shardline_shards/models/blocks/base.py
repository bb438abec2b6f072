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
    is_whole = False  # its result is the same on every rank, and is not summed

    @abstractmethod
    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """This rank's term of the result. The decoder normalises `x`, and sums the terms."""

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
    prefix: str = ""

    @property
    def backend(self) -> AnyBackend:
        return self.loader.backend

    def matrix(self, projection: Projection) -> Any:
        return self.loader.matrix(projection)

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
