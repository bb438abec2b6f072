"""--quantize int4, int8, eetq and fp8, and --quantize-head."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from compressed_tensors.quantization import QuantizationArgs, fake_quantize

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.formats import QUANTIZED
from shardline_proto.shard_config import ShardConfig
from shardline_shards.weights.formats import quantize
from shardline_shards.worker.select import fast_backend
from tests.checkpoints import oracle
from tests.shards.backends.cpu.cases import SAME_BITS
from tests.shards.models.harness import Group, assert_close, expected_logits, make_backend


def packed(name, weight, columns=None):
    return quantize(QUANTIZED[name], weight, columns or range(weight.shape[1]), make_backend())


def rounded(name, weight):
    """8 bits by compressed-tensors. No other library has our 4 bits."""
    if name == "int4":
        return packed(name, weight).unpack()
    kind, largest = ("float", 448) if name == "fp8" else ("int", 127)
    scales = weight.abs().amax(1, keepdim=True) / largest
    return fake_quantize(weight, scales, None, QuantizationArgs(type=kind, strategy="channel"))


@pytest.mark.parametrize(
    ("family", "impl", "layers", "head"),
    [
        ("llama", "native", "eetq", None),
        ("qwen2", "native", "int4", "int8"),  # its embedding is tied
        ("mixtral", "native", "fp8", "int4"),
        ("qwen2", "transformers", None, "fp8"),
    ],
)
def test_every_shard_count_holds_the_weights_of_the_whole_matrix(tiny, family, impl, layers, head):
    folder, _ = tiny(family)
    model = oracle(folder)
    for name, parameter in model.named_parameters():
        if layers and "_proj" in name and parameter.ndim > 1:
            parameter.data = rounded(layers, parameter.data.flatten(0, -2)).view_as(parameter)
    if head:
        model.lm_head.weight.data = rounded(head, model.lm_head.weight.data)
    expected, flags = expected_logits(model), {"quantize": layers, "quantize_head": head}
    for ranks, backend in [(1, "cpu"), (2, "cpu"), (3, "reference")]:
        group = Group(folder, ranks, backend, impl=impl, **flags)
        assert_close(group.logits(), expected)
    facts = describe_model(ModelConfig(folder=folder, dtype="float32", **flags), 3)
    if impl == "native":
        assert facts.weight_bytes == tuple(model.weight_bytes for model in group.models)


@pytest.mark.skipif(not SAME_BITS, reason="no build for this processor has fixed point")
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_8_bit_activations_follow_the_flag_and_not_the_shard_count(tiny, family):
    folder, _ = tiny(family)
    default = replace(ShardConfig.alone(ModelConfig(folder=folder), "cpu"), threads=1)

    def logits(config, ranks):
        backend = partial(fast_backend, config, torch.device("cpu"))
        return torch.cat(Group(folder, ranks, backend, "bfloat16", quantize="int4").logits())

    alone = logits(default, 1)
    assert torch.equal(logits(default, 2), alone)
    assert not torch.equal(logits(replace(default, int8_activations=False), 1), alone)


@pytest.mark.parametrize("tails", [1, 1.5])
def test_int4_has_little_more_than_half_of_nf4s_error_in_the_same_memory(tails):
    normal = torch.randn(64, 4096, generator=torch.Generator().manual_seed(0))
    weight = normal.sign() * normal.abs() ** tails
    ours, (codes, state) = packed("int4", weight), quantize_4bit(weight, quant_type="nf4")
    assert ours.nbytes < 1.005 * (codes.nbytes + state.absmax.nbytes)
    nf4_error = (dequantize_4bit(codes, state) - weight).square().sum()
    assert (ours.unpack() - weight).square().sum() < 0.6 * nf4_error


@pytest.mark.parametrize("name", ["int4", "int8", "fp8"])
def test_a_slice_is_exactly_that_part_of_the_whole(name):
    weight = torch.randn(37, 320, generator=torch.Generator().manual_seed(0))
    weight[3], weight[4, :16], weight[5, 7], weight[6] = 0, 0, 6e4, weight[6] * 1e-35
    whole = packed(name, weight).unpack()
    assert torch.equal(packed(name, weight[2:9], range(80, 192)).unpack(), whole[2:9, 80:192])
    assert whole.isfinite().all()
    assert not whole[3].any()
    assert not whole[4, :16].any()
