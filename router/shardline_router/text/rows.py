"""From texts to an encoder's rows, exactly as transformers would tokenise and cut them.

The texts are tokenised bare and framed here. That way a query is tokenised once for all its
documents, and cutting two long texts does not build every pair of their overflows.
"""

from array import array
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from tokenizers import Tokenizer, normalizers

from shardline_router.config import EncoderConfig
from shardline_router.errors import ContextTooLong, InvalidRequest
from shardline_router.text.tokenizer import load_encoder_tokenizer


class Row(NamedTuple):
    token_ids: "array[int]"
    type_ids: "array[int]"


class _Piece(NamedTuple):
    """Of a row's frame: one of its texts, or else one special token."""

    text: int | None
    token_id: int
    type_id: int


class RowTokenizer:
    """Safe to use from several threads."""

    def __init__(self, config: EncoderConfig) -> None:
        tokenizer = load_encoder_tokenizer(config.model)
        self._tokenizer: Tokenizer = tokenizer.backend_tokenizer
        if config.lower_case:
            steps = [normalizers.Lowercase(), self._tokenizer.normalizer]
            self._tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])
        self._config = config
        self._keeps_end = tokenizer.truncation_side == "left"
        has_types = "token_type_ids" in tokenizer.model_input_names
        self._frame = _frame(self._tokenizer, len(config.signature.inputs), has_types)
        self._room = config.max_input_tokens - sum(piece.text is None for piece in self._frame)
        if self._room < len(config.signature.inputs):
            raise ValueError(
                f"--max-input-tokens {config.max_input_tokens} leaves no room for text"
            )

    def rows(self, columns: Sequence[Sequence[str]], truncate: bool) -> list[Row]:
        """`columns` holds the texts, or the queries and then the texts."""
        if prompt := self._config.prompt:
            prompted = {text: prompt + text for text in columns[0]}
            columns = [[prompted[text] for text in columns[0]], *columns[1:]]
        texts = list({text: None for column in columns for text in column})
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        ids = {text: encoding.ids for text, encoding in zip(texts, encodings, strict=True)}
        return [
            self._row([ids[text] for text in row], index, truncate)
            for index, row in enumerate(zip(*columns, strict=True))
        ]

    def given_rows(self, rows: Sequence[Sequence[int]]) -> list[Row]:
        """Token ids are taken as they are, so they bring their own special tokens."""
        vocab_size = self._config.model.vocab_size
        for index, ids in enumerate(rows):
            if not ids or min(ids) < 0 or max(ids) >= vocab_size:
                raise InvalidRequest(
                    f"row {index} must hold token ids from 0 to {vocab_size - 1}. Ids from another "
                    "tokenizer mean nothing here: give LangChain check_embedding_ctx_length=False"
                )
            if len(ids) > self._config.max_input_tokens:
                raise self._too_long(index, len(ids))
        return [Row(array("I", ids), array("I", [0]) * len(ids)) for ids in rows]

    def _row(self, texts: list[list[int]], index: int, truncate: bool) -> Row:
        if (excess := sum(map(len, texts)) - self._room) > 0:
            if not truncate:
                raise self._too_long(index, self._config.max_input_tokens + excess)
            kept = zip(texts, _shares([len(ids) for ids in texts], self._room), strict=True)
            texts = [ids[len(ids) - n :] if self._keeps_end else ids[:n] for ids, n in kept]
        row = Row(array("I"), array("I"))
        for text, token_id, type_id in self._frame:
            ids = [token_id] if text is None else texts[text]
            row.token_ids.extend(ids)
            row.type_ids.extend([type_id] * len(ids))
        if not row.token_ids:
            raise InvalidRequest(f"row {index} has no tokens")
        return row

    def _too_long(self, index: int, tokens: int) -> ContextTooLong:
        return ContextTooLong(
            f"row {index} must have at most {self._config.max_input_tokens} tokens "
            f"(--max-input-tokens). Given: {tokens}"
        )


def _frame(tokenizer: Tokenizer, texts: int, has_types: bool) -> list[_Piece]:
    sample = tokenizer.encode("a", "a" if texts == 2 else None)
    types = sample.type_ids if has_types else [0] * len(sample)
    pieces = map(_Piece, sample.sequence_ids, sample.ids, types)
    frame: list[_Piece] = []
    for text, run in groupby(pieces, lambda piece: piece.text):
        frame += list(run)[: None if text is None else 1]
    return frame


def _shares(lengths: list[int], room: int) -> list[int]:
    """The longer text of a pair gives way first."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
