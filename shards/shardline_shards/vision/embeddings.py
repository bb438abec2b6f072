"""The embeddings of the runs that the router has had encoded, on the host of every rank.

Rank 0 has the tower, and sends the others what it makes.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shardline_checkpoint.errors import first_line
from shardline_checkpoint.images.vision import Vision
from shardline_proto import shard_pb2
from shardline_proto.shard_config import ShardConfig
from shardline_shards.backends.base import AnyBackend
from shardline_shards.collectives.base import Collectives
from shardline_shards.inputs.images import Piece

if TYPE_CHECKING:
    from shardline_shards.vision.tower import Inputs, Tower

log = logging.getLogger(__name__)

_PROBE_SIDE, _LARGE_SIDE = 256, 4096  # pixels


class ImageEmbeddings:
    def __init__(
        self,
        config: ShardConfig,
        vision: Vision,
        width: int,
        backend: AnyBackend,
        collectives: Collectives,
    ) -> None:
        self._levels, self._width = vision.levels, width
        self._like = torch.empty(0, dtype=backend.activation_dtype, device=backend.device)
        self._collectives, self._threads = collectives, config.thread_count
        self._held: dict[bytes, Tensor] = {}  # [levels, tokens, width], by key
        self._latest: tuple[bytes, Inputs] | None = None  # an image's tiles take several steps
        self._tower: Tower | None = None
        self.facts = shard_pb2.Ready()
        if collectives.rank == 0:
            self._load(config, vision)

    def update(self, step: shard_pb2.Step) -> None:
        for key in step.dropped_runs:
            del self._held[key]
        for file in step.encodes:
            for run in file.runs:
                shape = self._levels, run.length, self._width
                values = self._like.new_empty(shape)
                if self._tower:
                    values = self._encode(file.data, run.index).to(values)
                if values.shape != shape:
                    raise ValueError(f"the tower made {list(values.shape)} for {run.length} tokens")
                self._held[run.key] = self._collectives.broadcast(values).cpu()

    def gather(self, pieces: list[Piece]) -> Tensor:
        values = torch.cat([self._held[key][:, rows] for key, rows in pieces], 1)
        return values.to(self._like.device, non_blocking=True)

    def rehearse(self) -> None:
        """Takes the memory that the largest image would."""
        from PIL import Image

        if self._tower:
            self._tower.encode(self._tower.prepare(Image.new("RGB", (_LARGE_SIDE,) * 2)), 0)

    def _encode(self, file: bytes, run: int) -> Tensor:
        from shardline_checkpoint.images.pixels import read_pixels

        assert self._tower
        with self._every_core():
            if self._latest is None or self._latest[0] != file:
                self._latest = file, self._tower.prepare(read_pixels(file))
            return self._tower.encode(self._latest[1], run)

    @torch.inference_mode()
    def _load(self, config: ShardConfig, vision: Vision) -> None:
        """A tower that does not work leaves a model that serves text."""
        try:
            from PIL import Image

            from shardline_shards.vision.tower import Tower

            with self._every_core():
                tower = Tower(config.model.folder, vision, self._like.device, self._like.dtype)
                inputs = tower.prepare(Image.new("RGB", (_PROBE_SIDE, _PROBE_SIDE), "teal"))
                began = perf_counter()
                tokens = tower.encode(inputs, 0).cpu().shape[1]
        except Exception as error:
            self.facts.image_refusal = f"the vision tower did not load: {first_line(error)}"
            log.warning("Images are refused, since %s", self.facts.image_refusal)
            return
        self.facts.cost.image_token_seconds = (perf_counter() - began) / tokens
        self.facts.weight_bytes, self._tower = tower.weight_bytes, tower

    @contextmanager
    def _every_core(self) -> Iterator[None]:
        """The backend's own threads are idle meanwhile."""
        before = torch.get_num_threads()
        torch.set_num_threads(self._threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)
