"""GPT-2."""

from dataclasses import replace

from shardline_checkpoint.blocks.attention import AttentionSpec
from shardline_checkpoint.blocks.mlp import MlpSpec
from shardline_checkpoint.families.common import ACTIVATIONS, flag
from shardline_checkpoint.families.spec import DecoderSpec, Family, Names, Sublayer
from shardline_checkpoint.options import Options


def _gpt2(options: Options) -> DecoderSpec:
    options.dismiss("n_ctx", "predict_special_tokens", "reorder_and_upcast_attn")
    width, heads = options.get("n_embd", int), options.get("n_head", int)
    if width % heads:
        options.refuse("n_head", f"that does not divide the width of {width}")
    scale = (width // heads) ** -0.5 if options.get("scale_attn_weights", bool, True) else 1.0
    by_depth = flag(options, "scale_attn_by_inverse_layer_idx")
    attention = AttentionSpec(
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        scale=scale,
        rope=None,
        qkv=("attn.c_attn",) * 3,
        out="attn.c_proj",
        qkv_bias=True,
        out_bias=True,
    )
    mlp = MlpSpec(
        width=options.get("n_inner", int, 4 * width),
        activation=options.choice("activation_function", ACTIVATIONS, "gelu_new"),
        biased=True,
        up=("mlp.c_fc",),
        down="mlp.c_proj",
    )
    attentions = (
        replace(attention, scale=scale / (i + 1)) if by_depth else attention
        for i in range(options.get("n_layer", int))
    )
    return DecoderSpec(
        names=Names(
            embedding="wte", positions="wpe", final_norm="ln_f", layers="h", transposed=True
        ),
        vocab_size=options.get("vocab_size", int),
        width=width,
        max_positions=options.get("n_positions", int),
        layers=tuple((Sublayer("ln_1", each), Sublayer("ln_2", mlp)) for each in attentions),
        tied=options.get("tie_word_embeddings", bool, True),
        norm_eps=options.get("layer_norm_epsilon", float, 1e-5),
        layer_norm=True,
    )


_DEFAULTS = {"vocab_size": 50_257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}

FAMILIES = {"gpt2": Family(_gpt2, _DEFAULTS)}
