"""Runs steps: tokens in, forward pass, samples out. A launch waits only for guesses."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from shardline_proto import shard_pb2
from shardline_shards.backends.base import AnyBackend, Forward
from shardline_shards.collectives.base import Collectives
from shardline_shards.hardware.base import Array, Hardware
from shardline_shards.inputs.batch import Batch
from shardline_shards.inputs.chunks import Chunks, Points, integers
from shardline_shards.inputs.slots import Sampled, Slots
from shardline_shards.models.base import Model
from shardline_shards.sampling.sampler import Picks, Sampler
from shardline_shards.sampling.settings import Settings
from shardline_shards.speculation.base import Drafting
from shardline_shards.vision.embeddings import ImageEmbeddings
from shardline_shards.worker.results import Launched, Reading

Pick = Callable[[Tensor, Points, int], Picks[Tensor]]


class Runner:
    def __init__(
        self,
        model: Model,
        forward: Forward,
        hardware: Hardware,
        collectives: Collectives,
        bounds: shard_pb2.Start,
        backend: AnyBackend,
        images: ImageEmbeddings | None = None,
        drafting: Drafting | None = None,
    ) -> None:
        self._images = images
        self._drafting = drafting
        self._model = model
        self._forward = forward
        self._hardware = hardware
        self._collectives = collectives
        self._slots = Slots(
            hardware.upload,
            bounds.max_sequences,
            bounds.max_sequence_tokens,
            backend.block_size,
            sum(not group.recurrent for group in model.cache_groups),
        )
        self._settings = Settings(bounds.max_sequences, model.vocab_size)
        self._sampler = Sampler(hardware, backend.reductions, self._settings, self._slots)

    def launch(self, step: shard_pb2.Step) -> Launched:
        began = self._hardware.mark()
        chunks = Chunks.of(step)
        self._slots.begin(step, chunks)
        for join in step.joins:
            self._settings.join(join)
        drafts = integers(step.draft_ids)
        if not step.slots:
            return Launched(step, chunks, drafts, None, None, began, began, began)

        if self._drafting:
            self._drafting.guess(chunks, self._slots, self._choose_drafts)
            drafts = self._slots.guesses(chunks)
        if images := self._images:
            images.update(step)
        hidden = self._forward(
            Batch.of(chunks, self._slots, None, images.gather if images else None)
        )
        forwarded = self._hardware.mark()

        def logits(points: Points) -> Tensor:
            nonlocal forwarded  # the output head counts as part of the forward pass
            values = self._logits(self._model, hidden, chunks, points)
            forwarded = self._hardware.mark()
            return values

        scores = chunks.below(self._settings.records["scored_below"][chunks.slots])
        scored = self._pick(scores, logits, self._sampler.score)
        samples, masks = chunks.samples(), {mask.chunk: mask.allowed for mask in step.masks}
        sampled = self._pick(samples, logits, partial(self._sampler.sample, masks=masks))

        ids = self._share(sampled, len(samples.chunks))
        arrays = iter(self._hardware.download([*ids, *(sampled or ()), *(scored or ())]))
        done = self._hardware.mark()
        if ids:
            self._slots.end(Sampled(samples, ids[0], next(arrays), done))
        if self._drafting:
            self._drafting.follow(chunks, self._slots, hidden, ids[0] if ids else None)
        return Launched(
            step,
            chunks,
            drafts,
            self._reading(samples, arrays) if sampled else None,
            self._reading(scores, arrays) if scored else None,
            began,
            forwarded,
            done,
        )

    def _choose_drafts(self, hidden: Tensor, chunks: Chunks) -> Array:
        """With the request's own settings and draws, so that a seeded guess is often right too."""
        assert self._model.draft
        points, logits = chunks.samples(), partial(self._logits, self._model.draft, hidden, chunks)
        picked = self._pick(points, logits, partial(self._sampler.sample, masks={}))
        (ids,) = self._hardware.download(self._share(picked, len(points.chunks)))
        self._hardware.mark().synchronize()
        return ids

    def _logits(self, model: Model, hidden: Tensor, chunks: Chunks, points: Points) -> Tensor:
        if adapters := self._model.adapters:
            adapters.slots = self._slots.upload(self._slots.adapters[points.slots])
        if len(points.chunks) < len(hidden):
            hidden = hidden.index_select(0, self._hardware.upload(chunks.batch_indices(points)))
        return model.logits(hidden).contiguous()

    def _pick(
        self, points: Points, logits: Callable[[Points], Tensor], pick: Pick
    ) -> Picks[Tensor] | None:
        """Every rank has a part in the logits, a bounded piece at a time. Rank 0 reads them."""
        if not len(points.chunks):
            return None
        top_n = int(self._settings.records["top_n"][points.slots].max())
        # Penalties lay out each point's history beside its logits.
        width = max(self._model.vocab_size, int(points.positions.max()))
        size = max(self._hardware.max_logits // width, 1)
        pieces = []
        for start in range(0, len(points.chunks), size):
            piece = points.piece(slice(start, start + size))
            values = logits(piece)
            if self._collectives.rank == 0:
                pieces.append(pick(values, piece, top_n))
        if len(pieces) > 1:
            return Picks(*map(torch.cat, zip(*pieces, strict=True)))
        return pieces[0] if pieces else None

    def _share(self, sampled: Picks[Tensor] | None, count: int) -> list[Tensor]:
        """Rank 0's ids on every rank, if the step samples any."""
        if not count:
            return []
        device = self._hardware.device
        ids = sampled.ids[:, 0] if sampled else torch.empty(count, dtype=torch.int64, device=device)
        return [self._collectives.broadcast(ids)]

    def _reading(self, points: Points, arrays: Iterator[Array]) -> Reading:
        top_n = self._settings.records["top_n"][points.slots]
        return Reading(points, top_n, Picks(*(next(arrays) for _ in Picks._fields)))
