"""What changes the logits before the temperature: biases, a watermark, penalties, bans, masks."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from shardline_shards.hardware.base import Array, Hardware
from shardline_shards.inputs.chunks import Points
from shardline_shards.inputs.slots import Slots
from shardline_shards.sampling.bans import ban
from shardline_shards.sampling.settings import Settings
from shardline_shards.sampling.subset import Subset
from shardline_shards.sampling.watermark import mark

_LARGEST = torch.finfo(torch.float32).max


class Adjuster:
    def __init__(self, hardware: Hardware, settings: Settings, slots: Slots) -> None:
        self._hardware = hardware
        self._settings = settings
        self._slots = slots
        bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
        self._byte_biases = hardware.upload(np.where(bits, 0, -np.inf).astype(np.float32))

    def apply(
        self, logits: Tensor, points: Points, records: Array, masks: Mapping[int, bytes]
    ) -> Tensor:
        """It may overwrite `logits`. `masks` is by chunk of the step."""
        if rows := Subset(self._hardware, records["biased"]):
            slots = points.slots[rows.indices]
            biases = self._hardware.upload(np.concatenate(self._settings.biases[slots]))
            cells = _cells(logits, rows, self._settings.bias_ids[slots])
            logits.view(-1).index_add_(0, cells, biases)
        if rows := Subset(self._hardware, records["green_count"]):
            logits = mark(self._hardware, self._slots, logits, rows, points, records)
        if rows := Subset(self._hardware, records["penalised"]):
            logits = rows.put(logits, self._penalise(rows.take(logits), rows, points, records))
        if rows := Subset(self._hardware, points.positions < records["endless_below"]):
            cells = _cells(logits, rows, self._settings.end_ids[points.slots[rows.indices]])
            logits.view(-1).index_fill_(0, cells, -np.inf)
        if rows := Subset(self._hardware, records["has_bans"]):
            bans = {row: self._settings.bans[points.slots[row]] for row in rows.indices.tolist()}
            ban(self._hardware, self._slots, logits, points, records, bans)
        if rows := Subset(self._hardware, records["has_allowed_mask"]):
            allowed = self._settings.allowed_masks[points.slots[rows.indices]].tolist()
            logits = rows.put(logits, self._mask(rows.take(logits), allowed))
        if masks and (rows := Subset(self._hardware, np.isin(points.chunks, list(masks)))):
            allowed = [masks[chunk] for chunk in points.chunks[rows.indices].tolist()]
            logits = rows.put(logits, self._mask(rows.take(logits), allowed))
        return logits

    def _penalise(self, logits: Tensor, rows: Subset, points: Points, records: Array) -> Tensor:
        """Only the logits of tokens in the sequence are read and written."""
        longest = int(points.positions[rows.indices].max()) + 1
        history = self._slots.tokens_at(points.slots[rows.indices], slice(longest))
        lengths = rows.column(points.positions + 1)
        positions = torch.arange(longest, device=logits.device)
        windows = records["penalty_window"]
        firsts = np.where(windows > 0, points.positions + 1 - windows, 0)
        starts = rows.column(np.maximum(firsts, self._slots.source_lengths[points.slots]))
        present = (positions < lengths) & (positions >= starts)
        generated = present & (positions >= rows.column(records["prompt_length"]))
        ids = torch.where(present, history, history.gather(1, lengths.long() - 1)).long()

        def occurrences(counted: Tensor) -> Tensor:
            return torch.zeros_like(logits).scatter_add_(1, ids, counted.float()).gather(1, ids)

        values, repetition = logits.gather(1, ids), rows.column(records["repetition_penalty"])
        values = torch.where(values < 0, values * repetition, values / repetition)
        in_output = occurrences(generated)
        values -= in_output * rows.column(records["frequency_penalty"])
        values -= in_output.clamp(max=1) * rows.column(records["presence_penalty"])
        values -= occurrences(present) / lengths * rows.column(records["share_penalty"])
        # A token that occurs twice is written twice, with one value.
        return logits.scatter_(1, ids, values.clamp_(-_LARGEST, _LARGEST))

    def _mask(self, logits: Tensor, allowed: list[bytes]) -> Tensor:
        rows, vocab_size = logits.shape
        width = -(-vocab_size // 8)
        packed = np.array(allowed, f"S{width}").view(np.uint8)  # cut, or filled with zeros
        biases = self._byte_biases.index_select(0, self._hardware.upload(packed).int())
        return logits.add_(biases.view(rows, -1)[:, :vocab_size])


def _cells(logits: Tensor, rows: Subset, ids: Array) -> Tensor:
    """Flat indices into `logits`, for an array of ids in each of the rows."""
    owners = rows.indices.repeat(list(map(len, ids)))
    return rows.hardware.upload(owners * logits.shape[-1] + np.concatenate(list(ids)))
