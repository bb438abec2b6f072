"""Tiny checkpoints with a multi-token head, saved under the names that the published ones use."""

import re
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import edit_config, make_checkpoint, random_model

_FURTHER_LAYER = {
    "layers": "model.layers.{after}.",
    "ends": [
        f"model.layers.{{depth}}.{name}"
        for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")
    ],
}
_QWEN = {
    "layers": "mtp.layers.{own}.",
    "ends": ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"],
    "options": {"layer_types": ["full_attention"]},
}
_SPARSE = {"options": {"first_k_dense_replace": 0}}
HEADS = {
    "deepseek_v3": _FURTHER_LAYER | _SPARSE,
    "glm4_moe": _FURTHER_LAYER | _SPARSE,
    "glm4_moe_lite": _FURTHER_LAYER | {"options": {"mlp_layer_types": ["sparse"]}},
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN,
    "qwen3_next": _QWEN,
    "nemotron_h": {
        "layers": "mtp.layers.{own}.",
        "ends": [
            f"mtp.layers.{end}" for end in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")
        ],
        "options": {"layers_block_type": ["full_attention", "moe"], "num_hidden_layers": 2},
    },
}


def with_head(folder, family, depth=2):
    """Writes the checkpoint, and returns the head as a function of embeddings and states.

    Its layers and last norm are a whole small model of transformers'.
    """
    form = HEADS[family]
    donor = random_model(family, **{"num_hidden_layers": 1} | form["options"])
    donor.set_attn_implementation("eager")
    body, generator = donor.base_model, torch.Generator().manual_seed(3)
    last_norm = body.norm_f if family == "nemotron_h" else body.norm
    width = donor.config.hidden_size
    eps = getattr(donor.config, "rms_norm_eps", None) or donor.config.layer_norm_epsilon
    ends = [
        *(type(last_norm)(width, eps=eps) for _ in range(2)),
        torch.nn.Linear(2 * width, width, bias=False),
    ]
    for module in ends:
        noise = torch.randn(module.weight.shape, generator=generator)
        module.weight.data = noise * 0.06 if noise.ndim > 1 else module.weight.data + noise * 0.3

    tensors = load_file(
        path := make_checkpoint(folder, family, num_hidden_layers=depth) / "model.safetensors"
    )
    with TemporaryDirectory() as scratch:
        donor.save_pretrained(scratch)
        for name, tensor in load_file(f"{scratch}/model.safetensors").items():
            if found := re.search(r"layers\.(\d)\.(.*)", name):
                prefix = form["layers"].format(own=found[1], after=depth + int(found[1]))
                tensors[prefix + found[2]] = tensor.clone()
    for name, module in zip(form["ends"], [*ends, last_norm], strict=True):
        tensors[f"{name.format(depth=depth)}.weight"] = module.weight.data
    save_file(tensors, path, {"format": "pt"})
    if family == "nemotron_h":
        edit_config(folder, num_nextn_predict_layers=1)

    def head(embeddings, states):
        fused = ends[2](torch.cat([ends[0](embeddings), ends[1](states)], -1))
        return body(inputs_embeds=fused, use_cache=False).last_hidden_state

    return head
