"""Mistral and Mixtral."""

from shardline_checkpoint.blocks.base import BlockSpec
from shardline_checkpoint.blocks.mixture import Fused
from shardline_checkpoint.families import common, mixtures
from shardline_checkpoint.families.spec import DecoderSpec, Family
from shardline_checkpoint.options import Options


def _mistral(options: Options, mlp: BlockSpec | None = None) -> DecoderSpec:
    attentions = common.with_windows(options, common.read_attention(options), lambda _: True)
    layers = common.pairs(options, attentions, mlp or common.read_mlp(options))
    return common.read_decoder(options, layers)


def _mixtral(options: Options) -> DecoderSpec:
    expert = common.read_mlp(options, up=("w1", "w3"), down="w2")
    sparse = mixtures.mixture(
        mixtures.read_routing(options, renormalize=True),
        expert,
        "block_sparse_moe.experts",
        router="block_sparse_moe.gate",
        fused=(Fused("mlp.experts.gate_up_proj", "mlp.experts.down_proj", router="mlp.gate"),),
    )
    return _mistral(options, sparse)


_SHAPE = common.shape(32_000, 4096, 14_336, 32, 32, 131_072) | {"num_key_value_heads": 8}
_MIXTRAL = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2}

FAMILIES = {
    "mistral": Family(_mistral, _SHAPE | {"sliding_window": 4096}),
    "mixtral": Family(_mixtral, _SHAPE | _MIXTRAL),
}
