"""Each slot's sampling parameters, kept so that one index gathers them for a batch."""

from dataclasses import fields, replace

import numpy as np

from shardline_proto import shard_pb2
from shardline_proto.sampling import Sampling
from shardline_shards.hardware.base import Array
from shardline_shards.sampling.bans import Bans

_LARGEST = float(np.finfo(np.float32).max)
_FLOATS = [each.name for each in fields(Sampling) if each.type is float]
_INTEGERS = [each.name for each in fields(Sampling) if each.type in (int, bool)]
_RECORD = np.dtype(
    [
        *((name, np.float32) for name in _FLOATS),
        *((name, np.int64) for name in _INTEGERS),
        ("seed", np.uint64),
        ("prompt_length", np.int64),
        ("scored_below", np.int64),  # the logits of earlier positions score the prompt
        ("endless_below", np.int64),  # the logits of earlier positions may not end the sequence
        ("green_count", np.int64),  # the tokens that the watermark favours
        ("raw_logprobs", np.bool_),
        ("processed_logprobs", np.bool_),
        ("biased", np.bool_),
        ("penalised", np.bool_),
        ("has_bans", np.bool_),
        ("has_allowed_mask", np.bool_),
        ("plain", np.bool_),  # wants the model's best token and nothing else
    ],
    align=True,
)


class Settings:
    def __init__(self, slots: int, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self.records = np.zeros(slots, _RECORD)
        # An array in each cell.
        self.bias_ids: Array = np.empty(slots, object)
        self.biases: Array = np.empty(slots, object)
        self.end_ids: Array = np.empty(slots, object)
        self.allowed_masks: Array = np.empty(slots, object)  # bytes
        self.bans: dict[int, Bans] = {}  # by slot

    def join(self, join: shard_pb2.Join) -> None:
        sampling, slot, size = Sampling.decode(join.sampling), join.slot, self._vocab_size
        bias = {id: value for id, value in sampling.logit_bias.items() if id < size}
        self.bias_ids[slot] = np.array(list(bias), np.int64)
        self.biases[slot] = np.array(list(bias.values()), np.float32)
        self.end_ids[slot] = np.array([id for id in sampling.end_ids if id < size], np.int64)
        self.allowed_masks[slot] = sampling.allowed_mask
        if banned := [ids for ids in sampling.banned_sequences if ids[-1] < size]:
            self.bans[slot] = Bans.of(banned)

        top_k, top_n = sampling.top_k if sampling.top_k < size else 0, min(sampling.top_n, size)
        sampling = replace(sampling, end_ids=frozenset(), top_k=top_k, top_n=top_n)
        subtracted = sampling.frequency_penalty, sampling.presence_penalty, sampling.share_penalty
        self.records[slot] = (
            *(min(getattr(sampling, name), _LARGEST) for name in _FLOATS),
            *(getattr(sampling, name) for name in _INTEGERS),
            join.seed,
            join.prompt_length,
            join.prompt_length - 1 if join.score_prompt else 0,
            join.prompt_length - 1 + sampling.min_new_tokens,
            int(size * min(sampling.watermark_gamma, 1)),
            sampling.logprobs == "raw" or (sampling.logprobs == "none" and top_n > 0),
            sampling.logprobs == "processed",
            bool(bias),
            sampling.repetition_penalty != 1 or any(subtracted),
            bool(banned),
            bool(sampling.allowed_mask),
            sampling == Sampling(),
        )
