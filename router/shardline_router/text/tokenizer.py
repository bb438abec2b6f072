"""Loads a checkpoint's tokenizer."""

import json
import logging
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateSyntaxError
from tokenizers import Tokenizer

from shardline_router.config import ServedModel
from shardline_router.text import tekken

if TYPE_CHECKING:
    from transformers import TokenizersBackend

log = logging.getLogger(__name__)

# Classes that number their tokens as SentencePiece does, and begin a text with its BOS.
_PLAIN_SENTENCEPIECE = ("", "LlamaTokenizer", "GemmaTokenizer", "TokenizersBackend")
_FEWEST_TOKENS = 16  # more than transformers makes up when it finds no vocabulary


def prepare_process() -> None:
    """Call once, before `load_tokenizer`, in a process that will never use torch.

    transformers imports torch wherever it can find it, which costs 3 s and 230 MB.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the shards'


def load_tokenizer(model: ServedModel) -> "TokenizersBackend":
    """A generator's. `AutoTokenizer` is the last choice: it rebuilds what tokenizer.json says."""
    if (model.folder / "tokenizer.json").is_file():
        tokenizer = _from_tokenizer_json(model, model.folder)
    elif (model.folder / tekken.FILE).is_file():
        tokenizer = _from_tekken(model)
    elif (model.folder / "tokenizer.model").is_file():
        tokenizer = _from_sentencepiece(model)
    else:
        tokenizer = load_encoder_tokenizer(model)
    _check_size(tokenizer.backend_tokenizer, model)
    if model.chat_template:
        _replace_template(tokenizer, model.chat_template)
    return _uncut(tokenizer)


def load_encoder_tokenizer(model: ServedModel) -> "TokenizersBackend":
    """As `AutoTokenizer`, and so sentence-transformers, has it."""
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
    if tokenizer.backend_tokenizer.get_vocab_size(with_added_tokens=False) < _FEWEST_TOKENS:
        raise ValueError("it has no vocabulary. Copy in the tokenizer.json of its base model")
    return _uncut(tokenizer)


def read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _from_tokenizer_json(model: ServedModel, folder: Path) -> "TokenizersBackend":
    """transformers supplies the chat template and the special tokens' names, and nothing else."""
    from transformers import TokenizersBackend

    tokenizer: TokenizersBackend = TokenizersBackend.from_pretrained(
        folder, fix_mistral_regex=False, **_overrides(model)
    )
    config = read_json(model.folder / "config.json")
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tekken.correct_regex(backend, str(config.get("model_type")))
    _add_later_tokens(backend, tokenizer, model)
    tokenizer._tokenizer = backend
    for name in ("bos_token", "eos_token"):  # templates use them, and some classes imply them
        token_id = config.get(f"{name}_id")
        if getattr(tokenizer, name) is None and token_id in list(tokenizer.added_tokens_decoder):
            setattr(tokenizer, name, backend.id_to_token(token_id))
    return tokenizer


def _add_later_tokens(backend: Tokenizer, loaded: "TokenizersBackend", model: ServedModel) -> None:
    """Some checkpoints list their last tokens only in tokenizer_config.json."""
    listed = read_json(model.folder / "tokenizer_config.json").get("added_tokens_decoder") or {}
    ids = read_json(model.folder / "added_tokens.json")
    ids |= {token["content"]: int(token_id) for token_id, token in listed.items()}
    for _, token in sorted(loaded.added_tokens_decoder.items()):
        if backend.token_to_id(token.content) is not None or token.content not in ids:
            continue
        if ids[token.content] == backend.get_vocab_size() < model.vocab_size:
            backend.add_tokens([token])
        else:
            log.warning(
                "%r is plain text: tokenizer.json and the model have no room for it at id %d",
                *(token.content, ids[token.content]),
            )


def _from_tekken(model: ServedModel) -> "TokenizersBackend":
    with TemporaryDirectory(prefix="shardline.") as scratch:
        folder = Path(scratch)
        tekken.convert(model.folder / tekken.FILE, folder)
        for path in model.folder.iterdir():
            if path.name != tekken.FILE:
                (folder / path.name).symlink_to(path.absolute())
        tokenizer = _from_tokenizer_json(model, folder)
    for name, token in (("bos_token", tekken.BOS), ("eos_token", tekken.EOS)):
        setattr(tokenizer, name, getattr(tokenizer, name) or token)
    return tokenizer


def _from_sentencepiece(model: ServedModel) -> "TokenizersBackend":
    from sentencepiece import SentencePieceProcessor
    from transformers import TokenizersBackend

    config = read_json(model.folder / "tokenizer_config.json")
    name = str(config.get("tokenizer_class") or "").removesuffix("Fast")
    if name not in _PLAIN_SENTENCEPIECE:
        return load_encoder_tokenizer(model)
    try:
        SentencePieceProcessor(model_file=str(model.folder / "tokenizer.model"))
    except (RuntimeError, OSError):
        raise ValueError(
            "its tokenizer.model is not a SentencePiece model. Copy in the tokenizer.json of the "
            "model's release for transformers"
        ) from None
    options = {"add_bos_token": config.get("add_bos_token", True), **_overrides(model)}
    tokenizer: TokenizersBackend = TokenizersBackend.from_pretrained(model.folder, **options)
    return tokenizer


def _replace_template(tokenizer: "TokenizersBackend", template: str) -> None:
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=template)  # with no conversation, it only compiles
    except TemplateSyntaxError as error:
        raise ValueError(f"--chat-template, line {error.lineno}: {error.message}") from None
    tokenizer.chat_template = template


def _check_size(backend: Tokenizer, model: ServedModel) -> None:
    """Models pad their vocabularies a little, and tokenizers add tokens that no model knows."""
    tokens = backend.get_vocab_size(with_added_tokens=False)
    if tokens > model.vocab_size:
        raise ValueError(
            f"it has {tokens} tokens and the model only {model.vocab_size}. "
            "Take the tokenizer and the weights from the same model"
        )
    if backend.get_vocab_size() < 0.8 * model.vocab_size:
        log.warning(
            "The tokenizer of %s has %d tokens and the model %d: it may be another model's",
            *(model.id, backend.get_vocab_size(), model.vocab_size),
        )


def _uncut(tokenizer: "TokenizersBackend") -> "TokenizersBackend":
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _overrides(model: ServedModel) -> dict[str, Any]:
    """What --tokenizer-config-path, or else an older chat_template.json, says about chat."""
    config = read_json(model.folder / "chat_template.json")
    if model.tokenizer_config_path is not None:
        config |= json.loads(model.tokenizer_config_path.read_bytes())
    return {
        name: value["content"] if isinstance(value, dict) and "content" in value else value
        for name in ("chat_template", "bos_token", "eos_token")
        if (value := config.get(name))
    }
