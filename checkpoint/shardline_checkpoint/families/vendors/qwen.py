"""Qwen2 and Qwen3."""

from dataclasses import replace

from shardline_checkpoint.blocks.attention import AttentionSpec
from shardline_checkpoint.families import common, mixtures
from shardline_checkpoint.families.spec import DecoderSpec, Family
from shardline_checkpoint.options import Options


def _qwen2(options: Options) -> DecoderSpec:
    attention = common.read_attention(options, qkv_bias=True)
    return _decoder(options, _windows(options, attention), common.read_mlp(options))


def _qwen3(options: Options) -> DecoderSpec:
    return _decoder(options, _windows(options, _attention(options)), common.read_mlp(options))


def _qwen3_moe(options: Options) -> DecoderSpec:
    attention = _attention(options)
    if common.flag(options, "use_sliding_window"):  # whatever `max_window_layers` says
        attention = replace(attention, window=options.optional("sliding_window", int))
    return _decoder(options, _windows(options, attention), mixtures.qwen_mlps(options))


def _attention(options: Options) -> AttentionSpec:
    if not options.get("use_qk_norm", bool, True):
        options.refuse("use_qk_norm", "this family always normalises queries and keys")
    return common.read_attention(options, bias=True, head_norms=common.HEAD_NORMS)


def _windows(options: Options, attention: AttentionSpec) -> common.Blocks:
    options.dismiss("sliding_window", "max_window_layers", "layer_types")
    if not common.flag(options, "use_sliding_window"):
        return attention
    first = options.nonzero("max_window_layers", int) or 0
    return common.with_windows(options, attention, lambda i: i >= first)


def _decoder(options: Options, attentions: common.Blocks, mlps: common.Blocks) -> DecoderSpec:
    spec = common.read_decoder(options, common.pairs(options, attentions, mlps))
    if chunks := options.optional("dual_chunk_attention_config", dict):
        # Within its first chunk, dual chunk attention is the plain kind. Serve that far.
        size = Options(chunks, "dual_chunk_attention_config in config.json").get("chunk_size", int)
        spec = replace(spec, max_positions=min(spec.max_positions or size, size))
    return spec


_DENSE = common.shape(151_936, 4096, 22_016, 32, 32, 32_768) | {
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_SPARSE = common.shape(151_936, 2048, 6144, 24, 32, 32_768) | {
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
_OLDER_VL = common.shape(152_064, 8192, 29_568, 80, 64, 32_768) | {
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "max_window_layers": 80,
}
_VL = {"head_dim": 128, "max_position_embeddings": 128_000, "rope_theta": 500_000.0}

FAMILIES = {
    "qwen2": Family(_qwen2, _DENSE),
    "qwen2_5_vl_text": Family(_qwen2, _OLDER_VL, wrappers=("qwen2_5_vl",)),
    "qwen3": Family(_qwen3, _DENSE | {"head_dim": 128}),
    "qwen3_vl_text": Family(_qwen3, _DENSE | _VL, wrappers=("qwen3_vl",)),
    "qwen3_moe": Family(_qwen3_moe, _SPARSE),
}
