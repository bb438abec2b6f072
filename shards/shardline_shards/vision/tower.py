"""transformers' own image processor and vision tower, without the decoder that follows them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.images.vision import Vision

_OTHER_PARTS = ("language_model", "text_model", "audio_tower", "embed_audio")
_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_position_ids")

Inputs = Mapping[str, Tensor]


class Tower:
    def __init__(
        self, folder: Path, vision: Vision, device: torch.device, dtype: torch.dtype
    ) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._vision, self._device = vision, device
        processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        self._processor = vision.bound(processor)
        self._model = _load(folder, dtype).to(device).eval()
        for tensor in (*self._model.parameters(), *self._model.buffers()):
            tensor.data = tensor.data.clone()  # or a write to the file would change it
        self.weight_bytes: int = sum(each.nbytes for each in self._model.parameters())

    def prepare(self, image: Image) -> Inputs:
        made = self._processor(images=[image], return_tensors="pt")
        return {name: made[name] for name in _INPUTS if name in made}

    def encode(self, inputs: Inputs, run: int) -> Tensor:
        """[levels, tokens, width]. A run is always encoded alone, so load cannot change it."""
        if self._vision.tiling == "tiles":
            inputs = {name: tiles[:, run : run + 1] for name, tiles in inputs.items()}
        moved = {name: tensor.to(self._device) for name, tensor in inputs.items()}
        moved["pixel_values"] = moved["pixel_values"].to(self._model.dtype)
        output = self._model.get_image_features(**moved, return_dict=True)
        levels = output.pooler_output, *(getattr(output, "deepstack_features", None) or ())
        return torch.stack([level[0] for level in levels])


def _load(folder: Path, dtype: torch.dtype) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)  # publishers quantise only the decoder
    whole: Any = transformers.MODEL_MAPPING[type(config)]

    def build(self: Any, config: Any) -> None:
        whole.__init__(self, config)
        for name in _OTHER_PARTS:
            if hasattr(self, name):
                setattr(self, name, None)
        self.all_tied_weights_keys = {}

    # transformers finds how to rename a checkpoint's tensors by the class's name and module.
    part: Any = type(whole.__name__, (whole,), {"__init__": build, "__module__": whole.__module__})
    model, report = part.from_pretrained(
        folder, config=config, dtype=dtype, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise SetupError(
            f"the checkpoint lacks {len(missing)} of its weights, such as {missing[0]}"
        )
    own = tuple(f"{name}." for name, _ in model.named_children())
    for name in sorted(report["unexpected_keys"]):
        if name.removeprefix("model.").startswith(own) and "scale" in name.rpartition(".")[2]:
            raise SetupError(f"it is quantised, as {name} shows")
    return model
