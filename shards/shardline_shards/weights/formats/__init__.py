"""Each weight format's tensor work, chosen by the class of the format."""

from functools import singledispatch

from shardline_shards.weights.formats import (
    awq,
    bitsandbytes,
    compressed_tensors,
    floats,
    fp4,
    fp8,
    gguf,
    gptq,
    rounded,
)

read = singledispatch(floats.read)
read.register(awq.read)
read.register(bitsandbytes.read)
read.register(compressed_tensors.read)
read.register(fp4.read)
read.register(fp8.read)
read.register(gguf.read_blocks)
read.register(gguf.read_floats)
read.register(gptq.read)
quantize = singledispatch(floats.quantize)
quantize.register(bitsandbytes.quantize)
quantize.register(rounded.to_eight_bits)
quantize.register(rounded.to_four_bits)
