"""Checkpoints that hold a native family beside a tower for images or sound."""

from typing import Any

from shardline_checkpoint.families.vendors import FAMILIES
from shardline_checkpoint.options import Options

_TIED = "tie_word_embeddings"


def text_half(options: Options) -> tuple[str, dict[str, Any]]:
    """The model type and the options of what generates text, which is a whole model."""
    outer, values = options.get("model_type", str), options.values
    held = [name for name, family in FAMILIES.items() if outer in family.wrappers]
    if not held:
        return outer, dict(values)
    flat = {key: values[key] for key in values.keys() - {"vision_config", "model_type"}}
    text = dict(options.get("text_config", dict, flat))
    # If the two disagree, tying is safe: the loader still takes a head that is saved.
    if _TIED in values and not text.get(_TIED):
        text[_TIED] = values[_TIED]
    inner = text.get("model_type") or outer
    if inner in held or inner == outer:
        return inner if inner in held else held[0], text
    return outer, dict(values)
