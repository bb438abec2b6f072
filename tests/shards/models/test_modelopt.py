"""Checkpoints from ModelOpt's own exporter. `make test-modelopt` installs it and runs this."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import VOCAB_SIZE, edit_config, make_checkpoint, oracle
from tests.shards.models.harness import Group, assert_close, expected_logits

pytestmark = pytest.mark.long


def unpack(recipe, codes, tensors, name):
    from modelopt.torch.quantization import qtensor

    scale = tensors[f"{name}_scale"]
    if codes.dtype == torch.uint8:
        shape = torch.Size([len(codes), 2 * codes.shape[1]])
        if "MXFP4" in recipe:
            packed = qtensor.MXFP4QTensor(shape, torch.float32, codes)
            return packed.dequantize(scale=scale.view(-1, 1), block_sizes={-1: 32})
        packed, outer = (
            qtensor.NVFP4QTensor(shape, torch.float32, codes),
            tensors[f"{name}_scale_2"],
        )
        return packed.dequantize(scale=scale, double_scale=outer, block_sizes={-1: 16})
    packed = qtensor.FP8QTensor(codes.shape, torch.float32, codes)
    if "BLOCK" in recipe:
        grid = scale.view(len(codes) // 128, -1)
        return packed.dequantize(scale=grid, block_sizes={-1: 128, -2: 128})
    return packed.dequantize(scale=scale.view(-1, 1))


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("llama", "FP8_DEFAULT_CFG"),
        ("llama", "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
        ("llama", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
        ("llama", "NVFP4_DEFAULT_CFG"),
        ("llama", "MXFP4_DEFAULT_CFG"),
        ("qwen3_moe", "NVFP4_DEFAULT_CFG"),
    ],
)
def test_what_modelopt_exports(tmp_path, family, recipe):
    from modelopt.torch import export, quantization

    source = make_checkpoint(tmp_path / "source", family, intermediate_size=384)
    model, folder = oracle(source), tmp_path / "exported"
    settings = getattr(quantization, recipe)
    cache = quantization.FP8_KV_CFG["quant_cfg"] if recipe == "FP8_DEFAULT_CFG" else []
    settings = settings | {"quant_cfg": [*settings["quant_cfg"], *cache]}
    quantization.quantize(model, settings, lambda m: m(torch.arange(VOCAB_SIZE).unsqueeze(0)))
    export.export_hf_checkpoint(model, export_dir=folder)

    tensors = load_file(folder / "model.safetensors")
    floats = {
        name: unpack(recipe, tensor, tensors, name) if tensor.itemsize == 1 else tensor.clone()
        for name, tensor in tensors.items()
        if "_scale" not in name
    }
    save_file(floats, source / "model.safetensors")
    expected = expected_logits(oracle(source))
    assert_close(Group(folder, 3).logits(), expected, within=1e-3)
    edit_config(folder, without=["quantization_config"])  # as its earlier releases left it
    assert_close(Group(folder, 2, impl="transformers").logits(), expected, within=1e-3)
