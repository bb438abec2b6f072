"""Gemma 2 and 3."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from shardline_checkpoint.blocks.attention import AttentionSpec
from shardline_checkpoint.families import common
from shardline_checkpoint.families.rope import read_rope
from shardline_checkpoint.families.spec import DecoderSpec, Family, Sublayer
from shardline_checkpoint.options import Options


def _gemma2(options: Options) -> DecoderSpec:
    attention = _attention(options, soft_cap=options.optional("attn_logit_softcapping", float))
    return _decoder(options, common.with_windows(options, attention, lambda i: i % 2 == 0))


def _gemma3(options: Options) -> DecoderSpec:
    attention = _attention(options, head_norms=common.HEAD_NORMS)
    assert attention.rope
    given = Options(options.get("rope_parameters", dict, {})).get(common.SLIDING, dict, {})
    local = {"rope_theta": options.get("rope_local_base_freq", float, 10_000.0), **given}
    rope = read_rope(local, attention.head_size, attention.rope.reach)
    period = options.get("sliding_window_pattern", int, 6)
    attentions = common.with_windows(options, attention, lambda i: (i + 1) % period > 0)
    return _decoder(options, (replace(a, rope=rope) if a.window else a for a in attentions))


def _attention(options: Options, **changes: Any) -> AttentionSpec:
    options.dismiss("sliding_window_size")
    scale = options.get("query_pre_attn_scalar", float) ** -0.5
    return common.read_attention(options, bias=True, scale=scale, **changes)


def _decoder(options: Options, attentions: Iterable[AttentionSpec]) -> DecoderSpec:
    activation = options.choice("hidden_activation", common.ACTIVATIONS, "gelu_pytorch_tanh")
    mlp = common.read_mlp(options, activation=activation)
    second = Sublayer("pre_feedforward_layernorm", mlp, "post_feedforward_layernorm")
    return common.read_decoder(
        options,
        ((Sublayer("input_layernorm", a, "post_attention_layernorm"), second) for a in attentions),
        norm_offset=1.0,
        embedding_scale=options.get("hidden_size", int) ** 0.5,
        logit_cap=options.optional("final_logit_softcapping", float),
    )


_SHAPE = common.shape(256_000, 2304, 9216, 26, 8, 8192) | {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA2 = _SHAPE | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GEMMA3 = _SHAPE | {"vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6}

FAMILIES = {
    "gemma2": Family(_gemma2, _GEMMA2, needs_bfloat16=True),
    "gemma3_text": Family(_gemma3, _GEMMA3, wrappers=("gemma3",), needs_bfloat16=True),
}
