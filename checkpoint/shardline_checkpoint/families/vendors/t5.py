"""T5 and flan-T5."""

from dataclasses import replace

from shardline_checkpoint.blocks.attention import AttentionSpec, DistanceBias
from shardline_checkpoint.blocks.base import BlockSpec
from shardline_checkpoint.blocks.cross_attention import CrossAttentionSpec
from shardline_checkpoint.blocks.mlp import MlpSpec
from shardline_checkpoint.families import common
from shardline_checkpoint.families.spec import DecoderSpec, Family, Layer, Names, Sublayer
from shardline_checkpoint.options import Options


def _t5(options: Options) -> DecoderSpec:
    options.dismiss("is_encoder_decoder", "n_positions", "initializer_factor")
    depth, width = options.get("num_layers", int), options.get("d_model", int)
    reads = replace(_self_attention(options, "encoder"), sees="span")
    writes = replace(_self_attention(options, "decoder"), sees="after_span")
    cross = CrossAttentionSpec(_attention(options, "layer.1.EncDecAttention"))
    tied = options.get("tie_word_embeddings", bool)
    encoder = DecoderSpec(
        names=_names("encoder"),
        vocab_size=options.get("vocab_size", int),
        width=width,
        max_positions=None,
        layers=tuple(_layer(options, replace(reads, borrows_cache=i > 0)) for i in range(depth)),
        tied=tied,
        norm_eps=options.get("layer_norm_epsilon", float, 1e-6),
    )
    return replace(
        encoder,
        names=_names("decoder"),
        layers=(_layer(options, writes, cross),) * options.get("num_decoder_layers", int, depth),
        logit_scale=width**-0.5 if options.get("scale_decoder_outputs", bool, tied) else 1.0,
        unused=("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias",),
        encoder=encoder,
        start_id=options.nonzero("decoder_start_token_id", int) or 0,
    )


def _names(stack: str) -> Names:
    return Names(
        embedding="shared", final_norm=f"{stack}.final_layer_norm", layers=f"{stack}.block"
    )


def _layer(options: Options, *attentions: BlockSpec) -> Layer:
    kind = options.get("feed_forward_proj", str)
    gated = options.get("is_gated_act", bool, kind.startswith("gated-"))
    usual = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    mlp = MlpSpec(
        width=options.get("d_ff", int),
        activation=options.choice("dense_act_fn", common.ACTIVATIONS, usual),
        up=("wi_0", "wi_1") if gated else ("wi",),
        down="wo",
    )
    blocks = *attentions, mlp.under(f"layer.{len(attentions)}.DenseReluDense")
    return tuple(Sublayer(f"layer.{i}.layer_norm", block) for i, block in enumerate(blocks))


def _self_attention(options: Options, stack: str) -> AttentionSpec:
    bias = DistanceBias(
        f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
        options.get("relative_attention_num_buckets", int, 32),
        options.get("relative_attention_max_distance", int, 128),
        both_ways=stack == "encoder",
    )
    return replace(_attention(options, "layer.0.SelfAttention"), distance_bias=bias)


def _attention(options: Options, module: str) -> AttentionSpec:
    heads = options.get("num_heads", int)
    return AttentionSpec(
        heads=heads,
        kv_heads=heads,
        head_size=options.get("d_kv", int),
        scale=1.0,
        rope=None,
        qkv=(f"{module}.q", f"{module}.k", f"{module}.v"),
        out=f"{module}.o",
    )


_DEFAULTS = {
    "vocab_size": 32_128,
    "d_model": 512,
    "d_kv": 64,
    "d_ff": 2048,
    "num_layers": 6,
    "num_heads": 8,
    "feed_forward_proj": "relu",
    "tie_word_embeddings": True,
}

FAMILIES = {"t5": Family(_t5, _DEFAULTS, needs_bfloat16=True)}
