"""The tokens that end a reply, from every place in which a checkpoint declares them."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardline_router.text.tokenizer import read_json

if TYPE_CHECKING:
    from transformers import TokenizersBackend


def end_ids(folder: Path, tokenizer: "TokenizersBackend") -> frozenset[int]:
    config = read_json(folder / "config.json")
    ends = _ids(read_json(folder / "generation_config.json"), "generation_config.json")
    in_config = _ids(config, "config.json") | _ids(config.get("text_config") or {}, "config.json")
    if ends:  # a config class's default, such as Llama's 2, is `#` in another vocabulary
        in_config &= tokenizer.added_tokens_decoder.keys()
    if (own := tokenizer.backend_tokenizer.token_to_id(tokenizer.eos_token or "")) is not None:
        ends.add(own)
    return frozenset(ends | in_config)


def _ids(values: dict[str, Any], where: str) -> set[int]:
    given = values.get("eos_token_id")
    ids = [each for each in (given if isinstance(given, list) else [given]) if each is not None]
    if any(type(each) is not int for each in ids):
        raise ValueError(f"`eos_token_id` in {where} must be a token id or a list of them")
    return set(ids)
