"""Each slot's sampling parameters, kept so that one index gathers them for a batch."""

import numpy as np

from shardline_proto import shard_pb2
from shardline_shards.hardware.base import Array

_FLOATS = (
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "share_penalty",
    "temperature",
    "top_p",
    "min_p",
    "typical_p",
)
_RECORD = np.dtype(
    [
        *((name, np.float32) for name in _FLOATS),
        ("seed", np.uint64),
        ("top_k", np.int64),
        ("top_n", np.int64),
        ("logprobs", np.int64),
        ("prompt_length", np.int64),
        ("scored_below", np.int64),  # the logits of earlier positions score the prompt
        ("endless_below", np.int64),  # the logits of earlier positions may not end the sequence
        ("biased", np.bool_),
        ("penalised", np.bool_),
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

    def join(self, join: shard_pb2.Join) -> None:
        sampling, slot = join.sampling, join.slot
        bias = {id: value for id, value in sampling.logit_bias.items() if id < self._vocab_size}
        end_ids = [id for id in sampling.end_ids if id < self._vocab_size]
        self.bias_ids[slot] = np.array(list(bias), np.int64)
        self.biases[slot] = np.array(list(bias.values()), np.float32)
        self.end_ids[slot] = np.array(end_ids, np.int64)

        subtracted = sampling.frequency_penalty, sampling.presence_penalty, sampling.share_penalty
        penalised = sampling.repetition_penalty != 1 or any(subtracted)
        logprobs = sampling.logprobs or (shard_pb2.LOGPROBS_RAW if sampling.top_n else 0)
        wishes = bias, penalised, logprobs, sampling.min_new_tokens, sampling.temperature
        self.records[slot] = (
            *(min(getattr(sampling, name), np.finfo(np.float32).max) for name in _FLOATS),
            sampling.seed,
            sampling.top_k if sampling.top_k < self._vocab_size else 0,
            min(sampling.top_n, self._vocab_size),
            logprobs,
            join.prompt_length,
            join.prompt_length - 1 if join.score_prompt else 0,
            join.prompt_length - 1 + sampling.min_new_tokens,
            bool(bias),
            penalised,
            not any(wishes),
        )
