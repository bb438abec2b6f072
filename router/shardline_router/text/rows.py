"""From texts to an encoder's rows, exactly as transformers would tokenise and cut them.

The texts are tokenised bare and framed here. That way a query is tokenised once for all its
documents, and cutting two long texts does not build every pair of their overflows.
"""

from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from tokenizers import Tokenizer, normalizers

from shardline_router.config import EncoderConfig
from shardline_router.errors import ContextTooLong, InvalidRequest
from shardline_router.text.long_texts import enough_of, excess
from shardline_router.text.tokenizer import load_encoder_tokenizer
from shardline_router.workers import stop_if_abandoned

_TEXTS_AT_ONCE = 128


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
        counts = range(1, len(config.signature.inputs) + 1)  # of the texts in a row
        self._frames = {count: _frame(self._tokenizer, count, has_types) for count in counts}
        self._rooms = {
            count: config.max_input_tokens - sum(piece.text is None for piece in frame)
            for count, frame in self._frames.items()
        }
        if self._rooms[counts[-1]] < counts[-1]:
            raise ValueError(
                f"--max-input-tokens {config.max_input_tokens} leaves no room for text"
            )

    def rows(
        self, columns: Sequence[Sequence[str]], truncate: bool, longest_last: int | None = None
    ) -> list[Row]:
        """`columns` holds the texts, or the first of each pair and then the second.

        For a classifier, an empty second text means none. `longest_last` cuts a row's last text.
        """
        if prompt := self._config.prompt:
            prompted = {text: prompt + text for text in columns[0]}
            columns = [[prompted[text] for text in columns[0]], *columns[1:]]
        texts = list({text: None for column in columns for text in column})
        if truncate:
            parts = [enough_of(t, self._rooms[1], self._encode, end=self._keeps_end) for t in texts]
        else:
            self._refuse_the_far_too_long(texts, columns)
            parts = texts
        ids = dict(zip(texts, self._encode_all(parts), strict=True))
        whole_length = cache(lambda text: len(self._encode(text)))
        rows = []
        for index, row in enumerate(zip(*columns, strict=True)):
            row = row[:1] if self._config.labels and not row[-1] else row
            own = [*(ids[text] for text in row[:-1]), ids[row[-1]][:longest_last]]
            lengths, room = list(map(len, own)), self._rooms[len(row)]
            if len(row) == 2 and min(lengths) > room and room % 2 and not longest_last:
                lengths = list(map(whole_length, row))  # the longer text gets the odd token
            rows.append(self._row(own, lengths, index, truncate))
        return rows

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

    def _encode(self, text: str) -> list[int]:
        return next(self._encode_all([text]))

    def _encode_all(self, texts: list[str]) -> Iterator[list[int]]:
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            stop_if_abandoned()
            some = texts[start : start + _TEXTS_AT_ONCE]
            for encoding in self._tokenizer.encode_batch_fast(some, add_special_tokens=False):
                yield encoding.ids

    def _refuse_the_far_too_long(self, texts: list[str], columns: Sequence[Sequence[str]]) -> None:
        for text in texts:
            if tokens := excess(text, self._config.max_input_tokens, self._encode):
                index = min(column.index(text) for column in columns if text in column)
                raise self._too_long(index, tokens)

    def _row(self, texts: list[list[int]], lengths: list[int], index: int, truncate: bool) -> Row:
        room = self._rooms[len(texts)]
        if (over := sum(lengths) - room) > 0:
            if not truncate:
                raise self._too_long(index, self._config.max_input_tokens + over)
            kept = zip(texts, _shares(lengths, room), strict=True)
            texts = [ids[len(ids) - n :] if self._keeps_end else ids[:n] for ids, n in kept]
        row = Row(array("I"), array("I"))
        for text, token_id, type_id in self._frames[len(texts)]:
            ids = [token_id] if text is None else texts[text]
            row.token_ids.extend(ids)
            row.type_ids.extend([type_id] * len(ids))
        if not row.token_ids:
            raise InvalidRequest(f"row {index} has no tokens")
        return row

    def _too_long(self, index: int, tokens: int | str) -> ContextTooLong:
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
