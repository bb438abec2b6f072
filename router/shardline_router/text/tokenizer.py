"""Loads a checkpoint's tokenizer."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardline_router.config import ServedModel

if TYPE_CHECKING:
    from transformers import TokenizersBackend


def prepare_process() -> None:
    """Call once, before `load_tokenizer`, in a process that will never use torch.

    transformers imports torch wherever it can find it, which costs 3 s and 230 MB.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the shards'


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
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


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
