"""The options of /v1 that favour or forbid particular tokens."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field, Strict

from shardline_router.api.context import Context, check_limit
from shardline_router.http import bounds
from shardline_router.http.body import Fields, Integer, Items


def _not_true(value: bool) -> bool:
    if value:
        raise ValueError("must be a number or false")
    return value


# Literal[False] would take 0 too.
Bias = Annotated[float, Field(ge=-100, le=100)] | Annotated[bool, AfterValidator(_not_true)]
TokenIdText = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
Word = Annotated[str, Field(min_length=1, max_length=bounds.STOP_CHARACTERS)]
BiasMap = Annotated[dict[TokenIdText, Bias], Field(fail_fast=True)]
BiasPair = Annotated[tuple[Integer | Word, Bias], Strict(False)]  # JSON has only lists
_FEW = Field(max_length=bounds.TOKEN_ID_ENTRIES)


class TokenOptions(Fields):
    logit_bias: Annotated[BiasMap, _FEW] | Annotated[Items[BiasPair], _FEW] = Field(
        {}, description="By token id, or as pairs of an id or a text and a bias. false forbids."
    )
    allowed_token_ids: Items[Integer] = Field([], description="No other token is generated.")
    bad_words: Items[Word] = Field(
        [], max_length=bounds.TOKEN_ID_ENTRIES, description="Their tokens never come in a row."
    )

    def token_sampling(self, context: Context) -> dict[str, Any]:
        """The fields of `Sampling` that these options set."""
        biases: defaultdict[int, float] = defaultdict(float)
        for token_id, bias in self._biases(context):
            biases[token_id] += bias
        context.check_token_ids(biases, "logit_bias")
        check_limit("logit_bias", len(biases), bounds.TOKEN_ID_ENTRIES, "tokens")
        banned = {(token_id,) for token_id, bias in biases.items() if bias == -math.inf}
        return {
            "logit_bias": {id: bias for id, bias in biases.items() if bias != -math.inf},
            "banned_sequences": tuple(sorted(banned | self._bad_sequences(context))),
            "allowed_mask": self._allowed_mask(context),
        }

    def _biases(self, context: Context) -> Iterator[tuple[int, float]]:
        pairs = self.logit_bias
        if isinstance(pairs, dict):
            pairs = [(int(token_id), bias) for token_id, bias in pairs.items()]
        for key, bias in pairs:
            for token_id in context.codec.encode(key, False).ids if isinstance(key, str) else [key]:
                yield token_id, -math.inf if bias is False else bias

    def _bad_sequences(self, context: Context) -> set[tuple[int, ...]]:
        """A word has other tokens after a space than at the start of a text."""
        words = {word.lstrip() or word for word in self.bad_words}
        texts = [*words, *(f" {word}" for word in words if not word.isspace())]
        sequences = {tuple(context.codec.encode(text, False).ids) for text in texts} - {()}
        check_limit("bad_words", sum(map(len, sequences)), bounds.BAD_WORD_TOKENS, "tokens in all")
        context.check_token_ids([id for ids in sequences for id in ids], "bad_words")
        return sequences

    def _allowed_mask(self, context: Context) -> bytes:
        if not self.allowed_token_ids:
            return b""
        context.check_token_ids(self.allowed_token_ids, "allowed_token_ids")
        return np.packbits(np.bincount(self.allowed_token_ids) > 0, bitorder="little").tobytes()
