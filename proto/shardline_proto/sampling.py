"""The sampling parameters, declared once: the wire and the shards' tables follow from this."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """Applied in this order, with a grammar's mask just before the temperature.

    Each default is the value that turns its stage off.
    """

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    watermark_gamma: float = 0.0  # the share of the vocabulary that the last token makes green
    watermark_delta: float = 0.0  # added to the logits of the green tokens
    repetition_penalty: float = 1.0  # over prompt and output
    frequency_penalty: float = 0.0  # OpenAI's: times the occurrences in the output
    presence_penalty: float = 0.0  # OpenAI's: once for any token in the output
    share_penalty: float = 0.0  # TGI's frequency penalty: times the token's share of the sequence
    penalty_window: int = 0  # the penalties count only this many of the latest tokens
    min_new_tokens: int = 0  # end_ids cannot be sampled until the output is this long
    end_ids: frozenset[int] = frozenset()  # any of these ends a sequence
    # The last token of each cannot be sampled while the output ends with the others.
    banned_sequences: tuple[tuple[int, ...], ...] = ()
    allowed_mask: bytes = b""  # the only tokens that can be sampled: bit id % 8 of byte id // 8
    temperature: float = 0.0  # 0 takes the best token
    top_k: int = 0  # ties with the k-th logit survive
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    # Of the model's own distribution, or of the one that the token was drawn from.
    logprobs: Literal["none", "raw", "processed"] = "none"
    top_n: int = 0  # alternatives to report beside each sampled or scored token

    def encode(self) -> str:
        values = {name: getattr(self, name) for name in self.__slots__}
        return json.dumps(values | {"allowed_mask": self.allowed_mask.hex()}, default=list)

    @classmethod
    def decode(cls, text: str) -> Self:
        values = json.loads(text)
        values["logit_bias"] = {int(id): bias for id, bias in values["logit_bias"].items()}
        values["end_ids"] = frozenset(values["end_ids"])
        values["banned_sequences"] = tuple(map(tuple, values["banned_sequences"]))
        values["allowed_mask"] = bytes.fromhex(values["allowed_mask"])
        return cls(**values)
