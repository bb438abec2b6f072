"""The multi-token heads that checkpoints carry. Of several, the first serves for every guess."""

from collections.abc import Sequence
from dataclasses import replace

from shardline_checkpoint.families.common import depth
from shardline_checkpoint.families.spec import DecoderSpec, Fusion, Layer, Names
from shardline_checkpoint.options import Options

_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers")


def deepseek(spec: DecoderSpec, options: Options) -> DecoderSpec:
    """Heads are saved as further layers, of the last one's kind."""
    counts = [options.nonzero(key, int) for key in _COUNTS]
    own = [f"layers.{depth(options) + i}." for i in range(max(n or 1 for n in counts))]
    spec = replace(spec, unused=tuple(own))
    if 0 in map(options.raw, _COUNTS) and not any(counts):
        return spec
    names = Names(
        first_layer=depth(options), final_norm=f"{own[0]}shared_head.norm", fusion=_in(own[0])
    )
    return _with_head(spec, spec.layers[-1:], names)


def qwen(spec: DecoderSpec, options: Options, layer: Layer) -> DecoderSpec:
    if options.raw("mtp_num_hidden_layers") == 0 or options.raw("mtp_use_dedicated_embeddings"):
        return spec
    fusion = Fusion(("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"), "mtp.fc")
    return _with_head(
        spec, [layer], Names(layers="mtp.layers", final_norm="mtp.norm", fusion=fusion)
    )


def nemotron(spec: DecoderSpec, options: Options, layers: Sequence[Layer]) -> DecoderSpec:
    if not (options.raw("num_nextn_predict_layers") and layers):
        return spec
    final_norm = f"mtp.layers.{len(layers) - 1}.final_layernorm"
    names = Names(layers="mtp.layers", final_norm=final_norm, fusion=_in("mtp.layers.0."))
    return _with_head(spec, layers, names)


def _in(prefix: str) -> Fusion:
    return Fusion((f"{prefix}enorm", f"{prefix}hnorm"), f"{prefix}eh_proj")


def _with_head(spec: DecoderSpec, layers: Sequence[Layer], names: Names) -> DecoderSpec:
    return replace(spec, draft_head=replace(spec, layers=tuple(layers), names=names))
