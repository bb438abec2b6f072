"""How a checkpoint's vision tower joins its decoder."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

from shardline_checkpoint.options import Options, read_json

# How an image becomes tokens: as tiles of one size, as a grid that follows its size, as one square,
# or as a grid of bounded area.
Tiling = Literal["tiles", "grid", "square", "bounded"]
Bidirectional = Literal["never", "always", "in_windows"]


@dataclass(frozen=True, kw_only=True)
class Vision:
    tiling: Tiling
    image_id: int  # a placeholder for one embedding
    opening_id: int | None  # stand before and after an image
    closing_id: int | None
    run_length: int  # the placeholders of a tile or of a square
    pad_id: int  # stands in for a placeholder, in a table of each layer's own
    axes: tuple[int, ...]  # for each rotary pair: time, height or width. Empty for plain positions
    bidirectional: Bidirectional  # the layers in which an image's tokens see all of it
    levels: int  # an embedding has further ones, which the first layers add
    most_tokens: int  # of a grid

    def bound(self, processor: Any) -> Any:
        """Has transformers' image processor scale a grid down to that."""
        if self.tiling == "grid":
            most = self.most_tokens * (processor.patch_size * processor.merge_size) ** 2
            processor.size = replace(
                processor.size,
                shortest_edge=min(processor.size.shortest_edge, most),  # both are areas
                longest_edge=min(processor.size.longest_edge, most),
            )
        return processor


class _Kind(NamedTuple):
    """With transformers' defaults."""

    tiling: Tiling
    ids: Mapping[str, int]  # the names of the placeholder, and of the opening and the closing
    sections: tuple[int, ...] = ()
    interleaved: bool = False


_QWEN = {
    "image_token_id": 151_655,
    "vision_start_token_id": 151_652,
    "vision_end_token_id": 151_653,
}
_QWEN_3_5 = dict(zip(_QWEN, (248_056, 248_053, 248_054), strict=True))
_KINDS = {
    "idefics3": _Kind("tiles", {"image_token_id": 128_257}),
    "smolvlm": _Kind("tiles", {"image_token_id": 128_257}),
    "qwen2_5_vl": _Kind("grid", _QWEN, (16, 24, 24)),
    "qwen3_vl": _Kind("grid", _QWEN, (24, 20, 20), interleaved=True),
    "qwen3_5": _Kind("grid", _QWEN_3_5, (11, 11, 10), interleaved=True),
    "qwen3_5_moe": _Kind("grid", _QWEN_3_5, (11, 11, 10), interleaved=True),
    "gemma3": _Kind(
        "square",
        {"image_token_index": 262_144, "boi_token_index": 255_999, "eoi_token_index": 256_000},
    ),
    "gemma4": _Kind(
        "bounded", {"image_token_id": 258_880, "boi_token_id": 255_999, "eoi_token_id": 258_882}
    ),
}
NO_EXTRA = "this server lacks the extra `images`: pip install 'shardline[images]'"


def has_extra() -> bool:
    return find_spec("PIL") is not None


def read_vision(
    options: Options, text: Mapping[str, Any], pairs: int, folder: Path, most_tokens: int
) -> Vision | None:
    """`text` is the decoder's config, and `pairs` how many values of a head it rotates."""
    family, tower = options.get("model_type", str), options.optional("vision_config", dict)
    if family not in _KINDS or tower is None or not _has_processor(folder):
        return None
    kind = _KINDS[family]
    image_id, *frame = (options.get(key, int, usual) for key, usual in kind.ids.items())
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    sections = rope.get("mrope_section", kind.sections)
    bidirectional: Bidirectional = "always" if family == "gemma3" else "never"
    if text.get("use_bidirectional_attention") == "vision":
        bidirectional = "in_windows"
    added = tower.get("deepstack_visual_indexes", (8, 16, 24)) if family == "qwen3_vl" else ()
    return Vision(
        tiling=kind.tiling,
        image_id=image_id,
        opening_id=frame[0] if frame else None,
        closing_id=frame[1] if frame else None,
        run_length=_run_length(kind.tiling, options, Options(tower)),
        pad_id=text.get("pad_token_id") or 0,
        axes=_axes(sections, kind.interleaved, pairs) if kind.sections else (),
        bidirectional=bidirectional,
        levels=1 + len(added),
        most_tokens=most_tokens,
    )


def _has_processor(folder: Path) -> bool:
    if (folder / "preprocessor_config.json").is_file():
        return True
    whole = folder / "processor_config.json"
    return whole.is_file() and "image_processor" in read_json(whole)


def _run_length(tiling: Tiling, options: Options, tower: Options) -> int:
    if tiling == "tiles":
        side = tower.get("image_size", int, 224) // tower.get("patch_size", int, 32)
        return side**2 // options.get("scale_factor", int, 2) ** 2
    return options.get("mm_tokens_per_image", int, 256) if tiling == "square" else 0


def _axes(sections: list[int], interleaved: bool, pairs: int) -> tuple[int, ...]:
    if interleaved:
        return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))
    return tuple(axis % 3 for axis, count in enumerate(sections) for _ in range(count))
