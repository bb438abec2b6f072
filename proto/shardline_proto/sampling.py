"""The sampling parameters of a request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """How a token is chosen and what is reported about it. shard.proto defines each field."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    share_penalty: float = 0.0
    min_new_tokens: int = 0
    end_ids: frozenset[int] = frozenset()  # any of these ends a sequence; empty under ignore_eos
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    logprobs: Literal["none", "raw", "processed"] = "none"
    top_n: int = 0
