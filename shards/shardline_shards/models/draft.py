"""A small model that guesses another's tokens. It is given that one's batches."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from shardline_checkpoint.cache import with_draft
from shardline_shards.backends.base import AnyBackend, Forward
from shardline_shards.inputs.batch import Batch, Padding
from shardline_shards.models.base import Model


class Draft(Model):
    impl = "native"
    bit_exact = True
    replayable = True

    def __init__(self, model: Model, target: Model, is_head: bool = False) -> None:
        self.is_head = is_head
        self._model = model
        self.vocab_size = target.vocab_size
        self.weight_bytes = model.weight_bytes
        self.cache_groups = with_draft(target.cache_groups, model.cache_groups)  # of both

    @property
    def _group(self) -> int:
        return sum(not group.recurrent for group in self.cache_groups) - 1

    def allocate(self, blocks: Sequence[int], max_positions: int) -> None:
        self._model.allocate([blocks[self._group]] * len(self._model.cache_groups), max_positions)

    def warm_up(self) -> None:
        self._model.warm_up()

    def forward(self, batch: Batch) -> Tensor:
        return self._model.forward(self._own(batch))

    def accelerated(self, backend: AnyBackend, padding: Padding) -> Forward:
        forward = self._model.accelerated(backend, lambda size: self._own(padding(size)))
        return lambda batch: forward(self._own(batch))

    def logits(self, hidden: Tensor) -> Tensor:
        """Models of one tokenizer may pad their vocabularies differently."""
        logits = self._model.logits(hidden)
        missing = self.vocab_size - logits.shape[1]
        return torch.nn.functional.pad(logits, (0, missing), value=-inf) if missing else logits

    def _own(self, batch: Batch) -> Batch:
        """Its layers all use one block table, whatever their windows."""
        groups = len(self._model.cache_groups)
        tables, slots = batch.block_tables[self._group], batch.cache_slots[self._group]
        return replace(batch, block_tables=(tables,) * groups, cache_slots=(slots,) * groups)
