"""Granite 3 and 4."""

from dataclasses import replace

from shardline_checkpoint.blocks.attention import AttentionSpec
from shardline_checkpoint.blocks.base import BlockSpec
from shardline_checkpoint.families import common, mixtures
from shardline_checkpoint.families.recurrences import LINEAR, mamba
from shardline_checkpoint.families.spec import DecoderSpec, Family
from shardline_checkpoint.options import Options


def _attention(options: Options) -> AttentionSpec:
    scale = options.get("attention_multiplier", float, 1.0)
    return common.read_attention(options, bias=True, scale=scale)


def _decoder(options: Options, mixers: common.Blocks, mlp: BlockSpec) -> DecoderSpec:
    return common.read_decoder(
        options,
        common.pairs(options, mixers, mlp),
        embedding_scale=options.get("embedding_multiplier", float, 1.0),
        block_scale=options.get("residual_multiplier", float, 1.0),
        logit_scale=1 / options.get("logits_scaling", float, 1.0),
    )


def _dense(options: Options) -> DecoderSpec:
    mlp = common.read_mlp(options, biased=common.flag(options, "mlp_bias"))
    return _decoder(options, _attention(options), mlp)


def _sparse(options: Options) -> DecoderSpec:
    return _decoder(options, _attention(options), mixtures.granite_mlp(options))


def _hybrid(options: Options) -> DecoderSpec:
    options.dismiss("mamba_d_head", "mamba_chunk_size", "normalization_function", "init_method")
    attention = _attention(options)
    if options.raw("position_embedding_type") != "rope":
        attention = replace(attention, rope=None)
    width = options.get("mamba_expand", int) * options.get("hidden_size", int)
    recurrence = mamba(
        *(options, "mamba", "mamba_n_heads", "mamba_n_groups"),
        key_size=options.get("mamba_d_state", int),
        value_size=max(width // options.get("mamba_n_heads", int), 1),
        taps=options.get("mamba_d_conv", int),
        activation="hidden_act",
        biased=common.flag(options, "mamba_proj_bias"),
        filter_bias=options.get("mamba_conv_bias", bool, True),
    )
    blocks = {
        "mamba": recurrence,
        LINEAR: recurrence,
        "attention": attention,
        common.FULL: attention,
    }
    kinds = common.layer_kinds(options, list(blocks), lambda _: LINEAR)
    return _decoder(options, [blocks[kind] for kind in kinds], mixtures.granite_mlp(options))


_DENSE = common.shape(32_000, 4096, 11_008, 32, 32, 2048)
_SPARSE = _DENSE | {"num_local_experts": 8, "num_experts_per_tok": 2}
_HYBRID = _SPARSE | {"shared_intermediate_size": 1024, "mamba_expand": 2, "mamba_d_conv": 4}
_HYBRID |= {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256}

FAMILIES = {
    "granite": Family(_dense, _DENSE, falls_back=True),
    "granitemoe": Family(_sparse, _SPARSE, falls_back=True),
    "granitemoeshared": Family(_sparse, _SPARSE, falls_back=True),
    "granitemoehybrid": Family(_hybrid, _HYBRID),
}
