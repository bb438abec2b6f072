"""Each weight format's tensor work, chosen by the class of the format."""

from functools import singledispatch

from shardline_shards.weights.formats import bitsandbytes, floats

read = singledispatch(floats.read)
read.register(bitsandbytes.read)
quantize = singledispatch(floats.quantize)
quantize.register(bitsandbytes.quantize)
