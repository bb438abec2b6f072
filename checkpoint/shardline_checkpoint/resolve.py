"""What the flags and config.json together ask for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardline_checkpoint.config import DType, ModelConfig
from shardline_checkpoint.errors import RefusedOption, SetupError
from shardline_checkpoint.families.rope import with_scaling
from shardline_checkpoint.families.spec import DecoderSpec
from shardline_checkpoint.families.unread import ignore_unread, transformers_reads
from shardline_checkpoint.families.vendors import FAMILIES
from shardline_checkpoint.families.wrappers import text_half
from shardline_checkpoint.files import GGUF_INDEX
from shardline_checkpoint.formats import choose_format
from shardline_checkpoint.formats.base import WeightFormat
from shardline_checkpoint.images.vision import read_vision
from shardline_checkpoint.options import Options

_RECURRENT_KEYS = ("mamba", "ssm_", "state_size", "conv_", "lru_width", "linear_conv")
_RECURRENT_LAYERS = ("mamba", "linear_attention", "conv", "recurrent", "hybrid")


@dataclass(frozen=True, kw_only=True)
class Resolved:
    family: str
    spec: DecoderSpec | None  # None: transformers runs the model
    vocab_size: int
    max_positions: int | None
    dtype: DType
    format: WeightFormat


def resolve(config: ModelConfig) -> Resolved:
    options = Options.read(config.folder)
    spec = _native_spec(config, options)
    if spec is None and (config.folder / GGUF_INDEX).exists():
        raise SetupError("A GGUF file runs only on the native model. Leave out --model-impl.")
    if spec is None:
        _refuse_what_cannot_work(options)
    if config.draft_head and not (spec and spec.draft_head):
        raise SetupError(
            f"--draft-head: this `{options.get('model_type', str)}` model has no multi-token head "
            "that Shardline can run. Use --draft-model-id or --speculate."
        )
    if spec and not config.draft_head:
        spec = replace(spec, draft_head=None)
    # Last, since its advice assumes that the rest works.
    form = choose_format(config.folder, options, config.quantize, config.quantize_head)
    return Resolved(
        family=options.get("model_type", str),
        spec=spec,
        vocab_size=spec.vocab_size if spec else options.get("vocab_size", int),
        max_positions=spec.max_positions if spec else _max_positions(config, options),
        dtype=config.dtype or _default_dtype(options),
        format=form,
    )


def rope_override(config: ModelConfig) -> dict[str, Any] | None:
    """--rope-scaling and --rope-factor, as config.json would spell them."""
    if config.rope_scaling is None and config.rope_factor == 1:
        return None
    if not 1 <= config.rope_factor < float("inf"):
        raise SetupError(f"--rope-factor must be at least 1, but it is {config.rope_factor}.")
    return {"rope_type": config.rope_scaling or "linear", "factor": config.rope_factor}


def _native_spec(config: ModelConfig, options: Options) -> DecoderSpec | None:
    family, values = text_half(options)
    if values.get("index_topk"):
        raise cannot_serve(family, "its attention has a sparse pattern")
    if config.impl == "transformers" or (config.impl == "auto" and family not in FAMILIES):
        return None
    if family not in FAMILIES:
        raise SetupError(
            f"There is no native model for `{family}`, only for {', '.join(FAMILIES)}. "
            "Use --model-impl auto or transformers."
        )
    for name in map(str, options.get("architectures", list, [])):
        # A tied embedding would pass for the head that a reward model or a tagger does not have.
        if "For" in name and not any(task in name for task in ("CausalLM", "Generation")):
            raise cannot_serve(family, f"{name} does not generate text")
    values = {**FAMILIES[family].defaults, **values}
    try:
        spec = _read_spec(family, values, config.folder)
    except RefusedOption as error:
        falls_back = FAMILIES[family].falls_back and family == options.get("model_type", str)
        if config.impl == "auto" and falls_back and transformers_reads(error.key):
            return None
        raise
    pairs = next((len(each.rope.speeds) for each in spec.attentions if each.rope), 0)
    vision = None
    if config.takes_images:
        vision = read_vision(options, values, pairs, config.folder, config.max_image_tokens)
    if (override := rope_override(config)) is None:
        return replace(spec, vision=vision)
    if not any(attention.rope for attention in spec.attentions):
        raise SetupError(f"`{family}` has no rotary embedding. Leave out --rope-scaling.")
    parameters = with_scaling(values.get("rope_parameters") or {}, override)
    stretched = values | {"rope_parameters": parameters, "rope_scaling": None}
    scaled = _read_spec(family, stretched, config.folder)
    positions = int(Options(values).get("max_position_embeddings", int) * config.rope_factor)
    return replace(scaled, max_positions=positions, vision=vision)


def _read_spec(family: str, values: Mapping[str, Any], folder: Path) -> DecoderSpec:
    options = Options(values)
    spec = FAMILIES[family].read(options)
    return replace(spec, ignored_options=ignore_unread(options, folder, spec.max_positions))


def _default_dtype(options: Options) -> DType:
    family, text = text_half(options)
    types = (each.get(key) for each in (options.values, text) for key in ("dtype", "torch_dtype"))
    stored = next(filter(None, types), None)
    wide = stored == "bfloat16" or (family in FAMILIES and FAMILIES[family].needs_bfloat16)
    return "bfloat16" if wide else "float16"


def _max_positions(config: ModelConfig, options: Options) -> int | None:
    for key in ("max_position_embeddings", "n_positions", "max_seq_len"):
        if positions := options.optional(key, int):
            return int(positions * config.rope_factor) if rope_override(config) else positions
    return None


def _refuse_what_cannot_work(options: Options) -> None:
    """What config.json gives away, before any download. A shard looks again at the model."""
    values, family = options.values, options.get("model_type", str)
    classes = [str(name) for name in options.get("architectures", list, [])]
    layers = [str(kind) for kind in options.get("layer_types", list, [])]
    reason = None
    if values.get("is_encoder_decoder"):
        reason = "it is an encoder-decoder"
    elif values.get("is_causal") is False:
        reason = "its attention is not causal"
    elif values.keys() & {"vision_config", "audio_config"} or any(
        name.endswith("ForConditionalGeneration") for name in classes
    ):
        reason = "it takes images or sound"
    elif any(key.startswith(_RECURRENT_KEYS) and values[key] for key in values) or any(
        kind.startswith(_RECURRENT_LAYERS) for kind in layers
    ):
        reason = "it keeps recurrent state, which only the native families can"
    elif classes and not any("CausalLM" in name or "LMHead" in name for name in classes):
        reason = f"{classes[0]} does not generate text"
    if reason:
        raise cannot_serve(family, reason)


def cannot_serve(family: str, reason: str) -> SetupError:
    return SetupError(f"This `{family}` model cannot be served: {reason}.")
