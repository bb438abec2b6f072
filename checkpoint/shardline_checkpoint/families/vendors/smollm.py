"""SmolLM3."""

from dataclasses import replace

from shardline_checkpoint.families import common
from shardline_checkpoint.families.spec import DecoderSpec, Family
from shardline_checkpoint.options import Options


def _smollm3(options: Options) -> DecoderSpec:
    options.dismiss("max_window_layers")
    turns, slides = common.rope_layers(options), common.flag(options, "use_sliding_window")
    attention = common.read_attention(options, bias=True)
    windowed = common.with_windows(options, attention, lambda i: slides and not turns[i])
    attentions = [
        a if turn else replace(a, rope=None) for a, turn in zip(windowed, turns, strict=True)
    ]
    mlp = common.read_mlp(options, biased=common.flag(options, "mlp_bias"))
    return common.read_decoder(options, common.pairs(options, attentions, mlp))


_DEFAULTS = common.shape(128_256, 2048, 11_008, 36, 16, 32_768)
_DEFAULTS |= {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}

FAMILIES = {"smollm3": Family(_smollm3, _DEFAULTS, falls_back=True)}
