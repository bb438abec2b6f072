"""Gemma 4."""

from dataclasses import replace

from shardline_checkpoint.blocks.attention import AttentionSpec
from shardline_checkpoint.blocks.layer_embedding import LayerEmbeddingSpec
from shardline_checkpoint.blocks.mlp import MlpSpec
from shardline_checkpoint.blocks.mlp_and_mixture import MlpAndMixtureSpec
from shardline_checkpoint.families import common, mixtures
from shardline_checkpoint.families.common import FULL, SLIDING, flag
from shardline_checkpoint.families.rope import read_rope
from shardline_checkpoint.families.spec import DecoderSpec, Family, Layer, Sublayer
from shardline_checkpoint.options import Options

_ROPES: dict[str, dict[str, object]] = {
    SLIDING: {"rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _gemma4(options: Options) -> DecoderSpec:
    if options.raw("use_bidirectional_attention") not in (None, "vision"):
        options.refuse("use_bidirectional_attention", "such a model does not generate text")
    count = common.depth(options)
    kinds = common.layer_kinds(options, (FULL, SLIDING), lambda i: SLIDING if (i + 1) % 6 else FULL)
    kinds = [*kinds[:-1], FULL]  # whatever the config says, as in transformers
    own = count - (options.nonzero("num_kv_shared_layers", int) or 0)
    if own < 1 or set(kinds[:own]) != set(kinds):
        options.refuse("num_kv_shared_layers", "each kind of layer needs one with its own keys")
    layers = [
        _layer(options, i, replace(_attention(options, i, kind), shares_cache=i >= own))
        for i, kind in enumerate(kinds)
    ]
    unused = ("k_proj", "v_proj", "k_norm", "v_norm")
    return common.read_decoder(
        options,
        layers,
        embedding_scale=options.get("hidden_size", int) ** 0.5,
        logit_cap=options.optional("final_logit_softcapping", float),
        unused=tuple(f"layers.{i}.self_attn.{name}" for i in range(own, count) for name in unused),
    )


def _attention(options: Options, index: int, kind: str) -> AttentionSpec:
    keys_as_values = flag(options, "attention_k_eq_v") and kind == FULL
    heads = options.optional("num_global_key_value_heads", int) if keys_as_values else None
    options.dismiss("num_global_key_value_heads")
    own = {"head_dim": options.get("global_head_dim", int, 512), "num_key_value_heads": heads}
    own = own if kind == FULL else {}
    if (by_layer := options.optional("per_layer_config", dict)) is not None:
        numbered = Options({key.lstrip("0") or "0": each for key, each in by_layer.items()})
        own = numbered.get(str(index), dict, {})
        if own.keys() - {"head_dim", "num_key_value_heads"}:
            options.refuse("per_layer_config", "only the heads may differ between layers")
    options.dismiss("head_dim", "num_key_value_heads", "num_attention_heads", "attention_bias")
    layer = Options({**options.values, **{key: n for key, n in own.items() if n is not None}})
    spec = common.read_attention(
        layer, bias=True, rope=None, scale=1.0, head_norms=common.HEAD_NORMS
    )
    parameters = Options(options.get("rope_parameters", dict, _ROPES)).get(kind, dict, _ROPES[kind])
    window = options.get("sliding_window", int)
    return replace(
        spec,
        rope=read_rope(parameters, spec.head_size, options.get("max_position_embeddings", int)),
        window=window if kind == SLIDING else None,
        value_norm=True,
        values_from_keys=keys_as_values,
    )


def _layer(options: Options, index: int, attention: AttentionSpec) -> Layer:
    activation = options.choice("hidden_activation", common.ACTIVATIONS, "gelu_pytorch_tanh")
    doubled = flag(options, "use_double_wide_mlp") and attention.shares_cache
    mlp = MlpSpec(
        width=options.get("intermediate_size", int) * (1 + doubled), activation=activation
    )
    layer = [
        Sublayer("input_layernorm", attention, "post_attention_layernorm"),
        Sublayer("pre_feedforward_layernorm", mlp, "post_feedforward_layernorm"),
    ]
    options.dismiss("num_experts", "top_k_experts", "moe_intermediate_size")
    if flag(options, "enable_moe_block"):
        sparse = mixtures.mixture(
            mixtures.read_routing(options, "top_k_experts", renormalize=True),
            replace(mlp, width=options.get("moe_intermediate_size", int)),
            "experts",
            router="router.proj",
            expert_scales="router.per_expert_scale",
        )
        layer[1] = replace(layer[1], norm=None, block=MlpAndMixtureSpec(mlp, sparse))
    vocab_size = options.nonzero("vocab_size_per_layer_input", int)
    if (size := options.nonzero("hidden_size_per_layer_input", int)) and vocab_size:
        embedding = LayerEmbeddingSpec(
            layer=index,
            layers=common.depth(options),
            size=size,
            vocab_size=vocab_size,
            activation=activation,
        )
        layer.append(Sublayer(None, embedding, "post_per_layer_input_norm"))
    return *layer[:-1], replace(layer[-1], stream_scale="layer_scalar")


_DEFAULTS = common.shape(262_144, 2304, 9216, 30, 8, 131_072) | {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
}

FAMILIES = {"gemma4_text": Family(_gemma4, _DEFAULTS, wrappers=("gemma4",), needs_bfloat16=True)}
