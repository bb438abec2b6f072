"""The model's tokenizer, and everything that is built on it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokenizers import Encoding, Tokenizer

from shardline_checkpoint.images.vision import has_extra
from shardline_router.chat.format import ChatFormat
from shardline_router.config import ServedModel
from shardline_router.errors import InvalidRequest
from shardline_router.request import Candidate, Request
from shardline_router.text.decoding import Detokenizer, TextStream
from shardline_router.text.end_tokens import end_ids
from shardline_router.text.grammar import Grammars
from shardline_router.text.long_texts import enough_of
from shardline_router.text.tokenizer import load_tokenizer
from shardline_router.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import TokenizersBackend

    from shardline_router.images.placeholders import Placeholders


class Codec:
    """Safe to use from several threads. Only `stream` is cheap enough for the event loop."""

    def __init__(
        self,
        tokenizer: "TokenizersBackend",
        end_ids: frozenset[int],
        vocab_size: int,
        reasoning_parser: str | None = None,
    ) -> None:
        self._tokenizer: Tokenizer = tokenizer.backend_tokenizer
        self.end_ids = frozenset(token_id for token_id in end_ids if 0 <= token_id < vocab_size)
        self.placeholders: Placeholders | None = None  # of a model that can be sent images
        self.vocabulary = Vocabulary(self._tokenizer)
        self.grammars = Grammars(self._tokenizer, self.end_ids, vocab_size)
        self.chat = ChatFormat(
            tokenizer, self.vocabulary, self.grammars, self.end_ids, reasoning_parser
        )

    @classmethod
    def load(cls, model: ServedModel) -> "Codec":
        tokenizer = load_tokenizer(model)
        ends = end_ids(model.folder, tokenizer)
        codec = cls(tokenizer, ends, model.vocab_size, model.reasoning_parser)
        if model.vision and has_extra():
            from shardline_router.images.placeholders import Placeholders

            codec.placeholders = Placeholders(model, model.vision, codec._tokenizer)
        return codec

    def encode(
        self, text: str, add_special_tokens: bool = False, offsets: bool = False
    ) -> Encoding:
        # The batch forms release the GIL.
        encode = self._tokenizer.encode_batch if offsets else self._tokenizer.encode_batch_fast
        encoding: Encoding = encode([text], add_special_tokens=add_special_tokens)[0]
        return encoding

    def truncated(self, text: str, length: int) -> list[int]:
        """At most `length` tokens: the end of the text, inside those that the tokenizer adds."""
        if length < (added := self._tokenizer.num_special_tokens_to_add(False)):
            rule = f"must be at least {added}, the special tokens that this model adds"
            raise InvalidRequest(f"`truncate` {rule}. Given: {length}", "truncate")
        # The library's truncation is a setting, which all threads would share.
        text = enough_of(text, length, self.encode, end=True)
        encoding = self.encode(text, add_special_tokens=True)
        ids: list[int] = encoding.ids
        if len(ids) > length:
            start = encoding.special_tokens_mask.index(0)
            del ids[start : start + len(ids) - length]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode_batch([ids], skip_special_tokens=False)[0]
        return text

    def token_names(self, ids: Sequence[int]) -> list[str]:
        return [self._tokenizer.id_to_token(token_id) or "" for token_id in ids]

    def token_texts(self, prompt_ids: Sequence[int]) -> list[str]:
        """What each token of a prompt says in its place."""
        detokenizer = Detokenizer(self.vocabulary)
        return [
            self.vocabulary.label(token_id)
            if self.vocabulary[token_id].special
            else detokenizer.step(token_id)
            for token_id in prompt_ids
        ]

    def stream(self, request: Request, candidate: Candidate) -> TextStream:
        return TextStream(self.vocabulary, request, candidate)
