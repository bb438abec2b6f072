"""Quantised checkpoints, packed and unpacked by each format's own library.

A packer takes a float checkpoint's tensors and returns a `Packing`. Weights are rounded to the
nearest code, without the calibration that gives AWQ and GPTQ their quality.
"""

import importlib
import importlib.util
import json
import shutil
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.checkpoints import edit_config


@dataclass
class Packing:
    config: dict
    tensors: dict = field(default_factory=dict)  # what the checkpoint has for the packed matrices
    unpacked: dict = field(default_factory=dict)  # those, in float32, under their former names
    file: str | None = None  # that holds `config`, if config.json does not

    def add(self, name, tensors, unpacked):
        self.tensors |= {f"{name}.{key}": tensor for key, tensor in tensors.items()}
        self.unpacked[f"{name}.weight"] = unpacked


def save_quantized(source: Path, folder: Path, packer, unpacked: Path | None = None) -> Path:
    """`unpacked` gets a float checkpoint of what the quantised one stands for."""
    floats = {name: t.clone() for name, t in load_file(source / "model.safetensors").items()}
    with torch.no_grad():
        packing = packer(floats)
    assert packing.unpacked
    kept = {name: tensor for name, tensor in floats.items() if name not in packing.unpacked}
    _save(source, folder, kept | packing.tensors)
    if packing.file:
        (folder / packing.file).write_text(json.dumps(packing.config))
    else:
        edit_config(folder, quantization_config=packing.config)
    if unpacked:
        _save(source, unpacked, kept | packing.unpacked)
    return folder


def _save(source, folder, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    for path in source.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    own = {name: t.detach().contiguous().clone() for name, t in tensors.items()}
    save_file(own, folder / "model.safetensors")


def _matrices(floats, skip=()):
    """The layers' matrices, but for a mixture's router."""
    for name, tensor in floats.items():
        own = name.removesuffix(".weight")
        in_layer = (".layers." in name or ".h." in name) and not own.endswith(".gate")
        if tensor.ndim == 2 and in_layer and not any(word in own for word in skip):
            yield own, (tensor.T if ".h." in name else tensor).float()


def _linear(weight):
    module = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    module.weight = nn.Parameter(weight.contiguous().clone(), requires_grad=False)
    return module


def _bare(package):
    """The packers of autoawq and auto-round need only torch. Their packages' __init__ files need
    much more, and are not run."""
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return sys.modules[package]


def _round(weight, bits, groups, symmetric):
    """Codes [outputs, inputs], and scales and zero points [outputs, groups]."""
    top, index = 2**bits - 1, groups.long().expand_as(weight)
    start = torch.zeros(len(weight), int(groups.max()) + 1)
    low, high = (start.scatter_reduce(1, index, weight, way) for way in ("amin", "amax"))
    scales = (2 * torch.maximum(high, -low) if symmetric else high - low) / top
    scales = scales.clamp(min=1e-5).half().float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    zeros = zeros.clamp(1, top)  # GPTQ's first convention cannot hold 0
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes, scales, zeros


def awq(floats, group_size=64, skip=()):
    _bare("awq")
    gemm = importlib.import_module("awq.modules.linear.gemm")
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
    packing = Packing(config | {"zero_point": True, "modules_to_not_convert": list(skip) or None})
    for name, weight in _matrices(floats, skip):
        size = weight.shape[1] if group_size == -1 else group_size
        groups = torch.arange(weight.shape[1]) // size
        codes, scales, zeros = _round(weight, 4, groups, symmetric=False)
        rounded = _linear((codes - zeros[:, groups]) * scales[:, groups])
        layer = gemm.WQLinear_GEMM.from_linear(rounded, 4, size, scales=scales.T, zeros=zeros.T)
        unpacked = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size)
        packing.add(name, layer.state_dict(), unpacked.T)
    return packing


def gptq(floats, *, dynamic=None, v2=False, head=False, **options):
    """Each matrix has an activation order of its own, and AutoGPTQ's bias of zeros."""
    _bare("auto_round")
    _bare("auto_round.utils").get_packing_device = torch.device
    module = importlib.import_module(
        f"auto_round_extension.torch.qlinear_torch{'' if v2 else '_zp'}"
    )
    config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
    config |= {"checkpoint_format": "gptq_v2" if v2 else "gptq", "lm_head": head, **options}
    dynamic, generator = dynamic or {}, torch.Generator().manual_seed(0)
    rules = {f"{'+' if own else '-'}:.*{word}.*": own for word, own in dynamic.items()}
    packing = Packing(config | {"dynamic": rules})
    matrices = dict(_matrices(floats, [word for word, own in dynamic.items() if not own]))
    for name, weight in (
        matrices | ({"lm_head": floats["lm_head.weight"]} if head else {})
    ).items():
        own = config | next((own for word, own in dynamic.items() if word in name), {})
        outputs, inputs = weight.shape
        layer = module.QuantLinear(
            own["bits"], own["group_size"], inputs, outputs, False, g_idx=True
        )
        if own["desc_act"]:
            layer.g_idx = layer.g_idx[torch.randperm(inputs, generator=generator)]
        codes, scales, zeros = _round(weight, own["bits"], layer.g_idx, own["sym"])
        # The packer finds the codes again from floats, and takes the groups to be in order.
        in_order = torch.arange(inputs) // layer.group_size
        rounded = _linear((codes - zeros[:, in_order]) * scales[:, in_order])
        layer.device = "cpu"
        layer.pack(rounded, scales, zeros, device="cpu")
        tensors = layer.state_dict()
        if f"{name}.bias" not in floats:
            tensors["bias"] = torch.zeros(outputs, dtype=torch.float16)
        # Its own use of g_idx drops the outputs of a tall matrix, so each input becomes a group.
        layer.scales, layer.qzeros = layer.scales[layer.g_idx].float(), layer.qzeros[layer.g_idx]
        layer.group_size = 1
        del layer.g_idx
        unpacked = layer(torch.eye(inputs))
        packing.add(name, tensors, unpacked if ".h." in name else unpacked.T)
    return packing


def compressed(floats, *schemes, ignore=("lm_head", "re:.*\\.gate$"), packing=None):
    """A scheme is a preset's name, or a config group. Each expert's matrix is a linear layer."""
    model = nn.Module()
    for name, tensor in floats.items():
        if tensor.ndim == 2 and "embed" not in name:
            *path, last, _ = name.split(".")
            parent = model
            for part in path:
                parent = parent._modules.setdefault(part, nn.Module())
            parent.add_module(last, _linear(tensor.bfloat16()))
    groups = {
        f"group_{i}": ct.preset_name_to_scheme(s, ["Linear"]) if isinstance(s, str) else s
        for i, s in enumerate(schemes)
    }
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=groups, ignore=ignore))
    modules = {n: m for n, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    for module in modules.values():
        _calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model, packing)
    compressor.compress_model(model)
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    result = Packing(config | {"ignore": list(ignore)})
    for name, module in modules.items():
        tensors = dict(module.state_dict())
        result.add(name, tensors, _decompress(tensors, module.quantization_scheme))
    return result


def scheme(targets="Linear", **weights):
    return {"targets": [targets], "weights": weights}


def _calibrate(module):
    weight, arguments = module.weight.float(), module.quantization_scheme.weights
    rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    rows = len(weight) if arguments.strategy == "tensor" else rows
    padded = nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    outer = None
    if hasattr(module, "weight_global_scale"):
        outer = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, outer)
    for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
        if (parameter := getattr(module, name, None)) is not None:
            parameter.data = values.reshape(parameter.shape).to(parameter.dtype)
    for name, parameter in module.named_parameters():
        if name.startswith("input") and name.endswith("scale"):
            parameter.data.fill_(0.25)


def _decompress(tensors, scheme):
    """The library would round the weights to the type of the scales, and FP4 to bfloat16."""
    scales = tensors["weight_scale"]
    scales = (decompress_mx_scale(scales) if scales.dtype == torch.uint8 else scales).float()
    if scheme.weights.type == "int":
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        return compressor.decompress(tensors | {"weight_scale": scales}, scheme)["weight"]
    if (packed := tensors.get("weight_packed")) is None:
        values = tensors["weight"].float()
    else:
        values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    outer = tensors.get("weight_global_scale")
    return ct.dequantize(values, scales, args=scheme.weights, global_scale=outer)


def compressed_in_activation_order(floats):
    """`actorder: group`, which the library no longer writes: a matrix's columns are quantised in
    another order, and then put back."""
    generator = torch.Generator().manual_seed(0)
    orders = {n: torch.randperm(w.shape[1], generator=generator) for n, w in _matrices(floats)}
    shuffled = {f"{name}.weight": floats[f"{name}.weight"][:, o] for name, o in orders.items()}
    packing = compressed(shuffled, scheme(num_bits=4, group_size=64))
    packing.config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    for name, order in orders.items():
        back, weight = order.argsort(), packing.unpacked[f"{name}.weight"]
        codes = unpack_from_int32(packing.tensors[f"{name}.weight_packed"], 4, weight.shape)
        tensors = {
            "weight_packed": pack_to_int32(codes[:, back], 4),
            "weight_g_idx": back.int() // 64,
        }
        packing.add(name, tensors, weight[:, back])
    return packing


def renamed(packing, config, file=None, **changes):
    """Other names for the same bytes. A change is an ending, or that and a function."""
    tensors = {}
    for name, tensor in packing.tensors.items():
        matrix, _, ending = name.rpartition(".")
        change = changes.get(ending, ending)
        ending, convert = (change, torch.clone) if isinstance(change, str) else change
        tensors[f"{matrix}.{ending}"] = convert(tensor)
    return Packing(config, tensors, packing.unpacked, file)


FP8_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def fp8_blocks(floats):
    """As DeepSeek and Qwen publish it. transformers' own packer refuses ragged edges."""
    packing = compressed(floats, "FP8_BLOCK")
    return renamed(packing, FP8_BLOCKS, weight_scale=("weight_scale_inv", torch.Tensor.float))


def fp8_by_transformers(floats, scale_fmt="float"):
    """It packs the matrices that are whole blocks, fused experts among them."""
    settings = SimpleNamespace(weight_block_size=(128, 128), scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=settings)
    packing = Packing(FP8_BLOCKS | {"scale_fmt": scale_fmt})
    for name, weight in floats.items():
        if len(tensors := Fp8Quantize(quantizer).convert({name: weight})) == 2:
            packing.tensors |= tensors
            unpack = Fp8Dequantize(quantizer)._dequantize_one
            packing.unpacked[name] = unpack(*tensors.values(), output_dtype=torch.float32)
    return packing


def mxfp4_fused(floats, inputs_first=False):
    """Fused experts alone, in the tensors that gpt-oss has. Its floats have their inputs first."""
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    packing = Packing(config)
    for name, weight in floats.items():
        if weight.ndim == 3:
            weight = weight.mT if inputs_first else weight
            flat = compressed({"flat.weight": weight.flatten(0, 1)}, "MXFP4A16").tensors
            blocks = flat["flat.weight_packed"].view(*weight.shape[:2], -1, 16)
            scales = flat["flat.weight_scale"].view(*weight.shape[:2], -1)
            packing.tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            unpacked = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            packing.unpacked[name] = unpacked if inputs_first else unpacked.mT
    return packing
