"""Reads the options that the descendants of Llama have in common."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardline_checkpoint.activations import ActivationName
from shardline_checkpoint.blocks.attention import AttentionSpec
from shardline_checkpoint.blocks.base import BlockSpec
from shardline_checkpoint.blocks.mlp import MlpSpec
from shardline_checkpoint.families.rope import Rope, read_rope, with_scaling
from shardline_checkpoint.families.spec import DecoderSpec, Layer, Sublayer
from shardline_checkpoint.options import Options

ACTIVATIONS: Mapping[str, ActivationName] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}
HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
FULL, SLIDING = "full_attention", "sliding_attention"

Blocks = BlockSpec | Sequence[BlockSpec]  # one for all layers, or one for each


def shape(
    vocabulary: int, width: int, mlp_width: int, layers: int, heads: int, positions: int
) -> dict[str, object]:
    """The start of a family's defaults."""
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": positions,
    }


def flag(options: Options, key: str) -> bool:
    return options.get(key, bool, False)


def depth(options: Options) -> int:
    return options.get("num_hidden_layers", int)


def read_decoder(options: Options, layers: Iterable[Layer], **changes: Any) -> DecoderSpec:
    spec = DecoderSpec(
        vocab_size=options.get("vocab_size", int),
        width=options.get("hidden_size", int),
        max_positions=options.get("max_position_embeddings", int),
        layers=tuple(layers),
        tied=flag(options, "tie_word_embeddings"),
        norm_eps=options.get("rms_norm_eps", float, 1e-6),
    )
    reaches = [each.rope.reach for each in spec.attentions if each.rope]
    return replace(spec, **{"max_positions": max(reaches, default=spec.max_positions), **changes})


def pairs(options: Options, mixers: Blocks, mlps: Blocks) -> list[Layer]:
    """Llama's layers: a block that mixes the tokens, then one that treats each alone."""
    each = (
        [blocks] * depth(options) if isinstance(blocks, BlockSpec) else blocks
        for blocks in (mixers, mlps)
    )
    return [
        (Sublayer("input_layernorm", mixer), Sublayer("post_attention_layernorm", mlp))
        for mixer, mlp in zip(*each, strict=True)
    ]


def read_mlp(options: Options, width: str = "intermediate_size", **changes: Any) -> MlpSpec:
    activation = options.choice("hidden_act", ACTIVATIONS, "silu")
    return replace(MlpSpec(width=options.get(width, int), activation=activation), **changes)


def read_attention(
    options: Options,
    *,
    bias: bool = False,
    partial_rotary: bool = False,
    rope_aliases: Mapping[str, str] | None = None,
    **changes: Any,
) -> AttentionSpec:
    """With `bias`, the family has the option `attention_bias`. A `rope` given is not read."""
    width, heads = options.get("hidden_size", int), options.get("num_attention_heads", int)
    kv_heads = options.get("num_key_value_heads", int, heads)
    if heads % kv_heads:
        options.refuse("num_key_value_heads", f"that does not divide the {heads} attention heads")
    if not (size := options.get("head_dim", int, width // heads)):
        options.refuse("hidden_size", f"that is too narrow for {heads} attention heads")
    biased = bias and flag(options, "attention_bias")
    rope = None if "rope" in changes else read_rotary(options, size, partial_rotary, rope_aliases)
    spec = AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        scale=size**-0.5,
        rope=rope,
        qkv_bias=biased,
        out_bias=biased,
    )
    return replace(spec, **changes)


def rope_parameters(options: Options) -> dict[str, Any]:
    """Gather the old spellings (`rope_theta`, `rope_scaling`) and the new one into one."""
    new = options.get("rope_parameters", dict, {})
    parameters = {
        "rope_theta": options.get("rope_theta", float, 10_000.0),
        **(Options(new).get(FULL, dict, {}) if FULL in new or SLIDING in new else new),
    }
    if scaling := options.optional("rope_scaling", dict):
        parameters = with_scaling(parameters, scaling)
    if trained := options.optional("original_max_position_embeddings", int):
        parameters["original_max_position_embeddings"] = trained
    return parameters


def read_rotary(
    options: Options,
    head_size: int,
    partial: bool = False,
    aliases: Mapping[str, str] | None = None,
) -> Rope:
    parameters = rope_parameters(options)
    kind = str(parameters.get("rope_type", parameters.get("type")))
    if aliases and kind in aliases:
        parameters["rope_type"] = aliases[kind]
    share = 1.0
    if partial:
        share = options.get("partial_rotary_factor", float, 1.0)
        share = Options(parameters).get("partial_rotary_factor", float, share)
        parameters.pop("partial_rotary_factor", None)
    positions = options.get("max_position_embeddings", int)
    return read_rope(parameters, int(head_size * min(share, 1)), positions)


def rope_layers(options: Options) -> list[bool]:
    """Which layers turn. For all its name, `no_rope_layers` has a 1 for those."""
    period, count = options.get("no_rope_layer_interval", int, 4), depth(options)
    given = options.get("no_rope_layers", list, []) or [(i + 1) % period for i in range(count)]
    if len(given) < count:
        options.refuse("no_rope_layers", f"there are {count} layers")
    return list(map(bool, given[:count]))


def layer_kinds(
    options: Options, kinds: Sequence[str], usual: Callable[[int], str], key: str = "layer_types"
) -> list[str]:
    """Each layer's kind as the option `key` names it, or else the family's usual one."""
    count = depth(options)
    given = options.get(key, list, [usual(i) for i in range(count)])
    if len(given) != count or any(kind not in kinds for kind in given):
        options.refuse(key, f"each of the {count} layers must be {' or '.join(kinds)}")
    return given


def with_windows(
    options: Options, attention: AttentionSpec, usually: Callable[[int], bool]
) -> list[AttentionSpec]:
    """Each layer's attention, with a window on those that slide."""
    sliding = replace(attention, window=options.optional("sliding_window", int))
    kinds = layer_kinds(options, (FULL, SLIDING), lambda i: SLIDING if usually(i) else FULL)
    return [sliding if kind == SLIDING else attention for kind in kinds]
