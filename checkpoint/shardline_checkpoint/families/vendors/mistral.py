"""Mistral, Mixtral and Mistral 3."""

from shardline_checkpoint.blocks.attention import Temperature
from shardline_checkpoint.blocks.base import BlockSpec
from shardline_checkpoint.blocks.mixture import Fused
from shardline_checkpoint.families import common, mixtures
from shardline_checkpoint.families.spec import DecoderSpec, Family
from shardline_checkpoint.options import Options


def _mistral(options: Options, mlp: BlockSpec | None = None) -> DecoderSpec:
    attentions = common.with_windows(options, common.read_attention(options), lambda _: True)
    layers = common.pairs(options, attentions, mlp or common.read_mlp(options))
    return common.read_decoder(options, layers)


def _ministral3(options: Options) -> DecoderSpec:
    options.dismiss("llama_4_scaling")  # Mistral's own copy of what follows
    key = "rope_scaling" if options.raw("rope_scaling") else "rope_parameters"
    parameters = dict(options.get(key, dict, _YARN))
    scaling = Options(dict(parameters))
    parameters.pop("llama_4_scaling_beta", None)
    options.assume(key, parameters)
    temperature = None
    if gain := scaling.nonzero("llama_4_scaling_beta", float):
        temperature = Temperature(gain, scaling.get("original_max_position_embeddings", int))
    attention = common.read_attention(options, temperature=temperature)
    attentions = common.with_windows(options, attention, lambda _: True)
    return common.read_decoder(options, common.pairs(options, attentions, common.read_mlp(options)))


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
_MINISTRAL = common.shape(131_072, 4096, 14_336, 34, 32, 262_144)
_MINISTRAL |= {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_YARN |= {"original_max_position_embeddings": 16_384, "llama_4_scaling_beta": 0.1}

FAMILIES = {
    "mistral": Family(_mistral, _SHAPE | {"sliding_window": 4096}, wrappers=("mistral3",)),
    "ministral3": Family(_ministral3, _MINISTRAL, wrappers=("mistral3",), falls_back=True),
    "mixtral": Family(_mixtral, _SHAPE | _MIXTRAL),
}
