"""Phi-3 and Phi-4."""

from shardline_checkpoint.families import common
from shardline_checkpoint.families.spec import DecoderSpec, Family
from shardline_checkpoint.options import Options


def _phi3(options: Options) -> DecoderSpec:
    attention = common.read_attention(
        options,
        partial_rotary=True,
        rope_aliases={"su": "longrope", "yarn": "longrope"},
        qkv=("self_attn.qkv_proj",) * 3,
    )
    attentions = common.with_windows(options, attention, lambda _: True)
    mlp = common.read_mlp(options, up=("mlp.gate_up_proj",) * 2)
    return common.read_decoder(options, common.pairs(options, attentions, mlp))


_DEFAULTS = common.shape(32_064, 3072, 8192, 32, 32, 4096) | {
    "rms_norm_eps": 1e-5,
    "original_max_position_embeddings": 4096,
}

FAMILIES = {"phi3": Family(_phi3, _DEFAULTS)}
