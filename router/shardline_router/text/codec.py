"""The model's tokenizer, and everything that is built on it."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import Encoding, Tokenizer

from shardline_router.config import ServedModel
from shardline_router.request import Candidate, Request
from shardline_router.text.chat import ChatTemplate
from shardline_router.text.decoding import Decoder, TextStream
from shardline_router.text.grammar import Grammars
from shardline_router.text.tools import Tools
from shardline_router.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import TokenizersBackend


def prepare_process() -> None:
    """Call once, before `Codec.load`, in a process that will never use torch.

    transformers imports torch wherever it can find it, which costs 3 s and 230 MB.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the shards'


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
        decoder = Decoder(self.vocabulary)
        return [
            self.vocabulary.label(token_id)
            if self.vocabulary[token_id].special
            else decoder.step(token_id)
            for token_id in prompt_ids
        ]

    def stream(self, request: Request, candidate: Candidate) -> TextStream:
        return TextStream(self.vocabulary, request, candidate)


def load_tokenizer(model: ServedModel) -> "TokenizersBackend":
    from transformers import AutoTokenizer, TokenizersBackend  # slow, so not at import

    tokenizer = AutoTokenizer.from_pretrained(
        model.folder,
        trust_remote_code=model.trust_remote_code,
        mistral_format=False,  # or having mistral-common installed would choose its tokenizer
        **_overrides(model),
    )
    if not isinstance(tokenizer, TokenizersBackend):
        raise ValueError(
            f"{model.id} has only a Python tokenizer ({type(tokenizer).__name__}); "
            "Shardline needs one that the tokenizers library can run (tokenizer.json)"
        )
    return tokenizer


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _end_ids(path: Path) -> set[int | None]:
    ends = _read_json(path).get("eos_token_id")
    return set(ends if isinstance(ends, list) else [ends]) - {None}


def _overrides(model: ServedModel) -> dict[str, Any]:
    """What --tokenizer-config-path, or else an older chat_template.json, says about chat."""
    config = _read_json(model.folder / "chat_template.json")
    if model.tokenizer_config_path is not None:
        config |= json.loads(model.tokenizer_config_path.read_bytes())
    return {
        name: value["content"] if isinstance(value, dict) and "content" in value else value
        for name in ("chat_template", "bos_token", "eos_token")
        if (value := config.get(name))
    }
