"""The model's tokenizer, and everything that is built on it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import Encoding, Tokenizer

from shardline_router.chat.template import ChatTemplate
from shardline_router.chat.tools import Tools
from shardline_router.config import ServedModel
from shardline_router.request import Candidate, Request
from shardline_router.text.decoding import Detokenizer, TextStream
from shardline_router.text.grammar import Grammars
from shardline_router.text.tokenizer import load_tokenizer, read_json
from shardline_router.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import TokenizersBackend


class Codec:
    """Safe to use from several threads. Only `stream` is cheap enough for the event loop."""

    def __init__(
        self, tokenizer: "TokenizersBackend", end_ids: frozenset[int], vocab_size: int
    ) -> None:
        self._tokenizer: Tokenizer = tokenizer.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.end_ids = frozenset(token_id for token_id in end_ids if 0 <= token_id < vocab_size)
        self.vocabulary = Vocabulary(self._tokenizer)
        self.template = ChatTemplate(tokenizer)
        self.grammars = Grammars(self._tokenizer, self.end_ids, vocab_size)
        self.tools = Tools(self._tokenizer, self.template, self.grammars)

    @classmethod
    def load(cls, model: ServedModel) -> "Codec":
        tokenizer = load_tokenizer(model)
        ends = _end_ids(model.folder / "generation_config.json")
        ends = ends or _end_ids(model.folder / "config.json") | {tokenizer.eos_token_id}
        return cls(tokenizer, frozenset(end for end in ends if end is not None), model.vocab_size)

    def encode(self, text: str, add_special_tokens: bool, offsets: bool = False) -> Encoding:
        # The batch forms release the GIL.
        encode = self._tokenizer.encode_batch if offsets else self._tokenizer.encode_batch_fast
        encoding: Encoding = encode([text], add_special_tokens=add_special_tokens)[0]
        return encoding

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


def _end_ids(path: Path) -> set[int | None]:
    ends = read_json(path).get("eos_token_id")
    return set(ends if isinstance(ends, list) else [ends]) - {None}
