"""Mistral's Tekken tokenizer: its own file, and the wrong regex in early conversions of it."""

import json
import logging
from pathlib import Path

from tokenizers import Regex, Tokenizer, pre_tokenizers, processors

log = logging.getLogger(__name__)

FILE = "tekken.json"
BOS, EOS = "<s>", "</s>"
# The first files do not list their special tokens.
_FIRST_SPECIAL_TOKENS = (
    *("<unk>", BOS, EOS, "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
_SPECIAL_IDS = 1000  # the 256 bytes follow them, in order
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
REGEX = (
    f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def convert(source: Path, folder: Path) -> None:
    """Write `folder`/tokenizer.json."""
    from transformers.integrations.mistral.tokenizer import MistralConverter

    values = json.loads(source.read_bytes())
    values["special_tokens"] = values.get("special_tokens") or [
        {"rank": rank, "token_str": token} for rank, token in enumerate(_FIRST_SPECIAL_TOKENS)
    ]
    (path := folder / "tokenizer.json").write_text(json.dumps(values))
    tokenizer = MistralConverter(str(path)).converted()
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{BOS} $A", special_tokens=[(BOS, tokenizer.token_to_id(BOS))]
    )
    tokenizer.save(str(path), pretty=False)


def correct_regex(tokenizer: Tokenizer, family: str) -> None:
    """A Mistral model with Tekken's vocabulary was trained with Tekken's regex."""
    places = [tokenizer.token_to_id(letter) for letter in "!Az"]
    if "tral" not in family or places != [_SPECIAL_IDS + byte for byte in b"!Az"]:
        return
    right = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(REGEX), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    probe = "'The' it's camelCase 12345 a.\n/b"
    found = tokenizer.pre_tokenizer
    if found is None or found.pre_tokenize_str(probe) != right.pre_tokenize_str(probe):
        log.warning("tokenizer.json does not split text as Mistral does: using Mistral's regex")
        tokenizer.pre_tokenizer = right
