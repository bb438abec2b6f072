"""Llama 1 to 3."""

from shardline_checkpoint.families.common import (
    flag,
    pairs,
    read_attention,
    read_decoder,
    read_mlp,
    shape,
)
from shardline_checkpoint.families.spec import DecoderSpec, Family
from shardline_checkpoint.options import Options


def _llama(options: Options) -> DecoderSpec:
    mlp = read_mlp(options, biased=flag(options, "mlp_bias"))
    return read_decoder(options, pairs(options, read_attention(options, bias=True), mlp))


_DEFAULTS = shape(32_000, 4096, 11_008, 32, 32, 2048)

FAMILIES = {"llama": Family(_llama, _DEFAULTS, wrappers=("idefics3", "smolvlm"))}
