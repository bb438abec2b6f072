"""Tiny random checkpoints that take images. transformers writes them, and is their oracle."""

import io
import json
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, ProcessorMixin

from tests.checkpoints import VOCAB_SIZE, randomize, tiny_config, write_tokenizer

TOWER = {"hidden_size": 32, "intermediate_size": 32}
LAYERS = {**TOWER, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_IDS = ("image_token_id", "vision_start_token_id", "vision_end_token_id")
QWEN_TOWER = {**TOWER, "depth": 2, "num_heads": 2, "out_hidden_size": 256, "patch_size": 8}
QWEN_SIZES = {"patch_size": 8, "min_pixels": 32 * 32, "max_pixels": 112 * 112}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 320}
GEMMA_TOKENS = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]


def qwen(text, sections, processor, **tower):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    return {
        "text": (text, {**GROUPED, "head_dim": 64, "rope_parameters": rope}),
        "tower": QWEN_TOWER | tower,
        "ids": QWEN_IDS,
        "tokens": QWEN_TOKENS,
        "classes": ("Qwen2VLImageProcessorPil", processor),
        "sizes": QWEN_SIZES,
        "written": "<|vision_start|><|image_pad|><|vision_end|>",
    }


VISION_FAMILIES = {
    "qwen3_vl": qwen(
        "qwen3_vl_text", [12, 10, 10], "Qwen3VLProcessor", deepstack_visual_indexes=[0, 1]
    ),
    "gemma3": {
        "text": ("gemma3_text", {}),
        "tower": {**LAYERS, "image_size": 48, "patch_size": 4},
        "ids": ("image_token_index", "boi_token_index", "eoi_token_index"),
        "tokens": GEMMA_TOKENS,
        "options": {"mm_tokens_per_image": 36},  # more than the window
        "classes": ("Gemma3ImageProcessorPil", "Gemma3Processor"),
        "sizes": {"size": {"height": 48, "width": 48}},
        "processor": {"image_seq_length": 36},
        "written": "<boi>",
    },
    "qwen2_5_vl": qwen("qwen2_5_vl_text", [8, 12, 12], "Qwen2_5_VLProcessor", window_size=32),
    "qwen3_5": qwen("qwen3_5_text", [3, 3, 2], "Qwen3VLProcessor"),
    "gemma4": {
        "text": ("gemma4_text", {"use_bidirectional_attention": "vision"}),
        "tower": {
            **LAYERS,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "position_embedding_size": 99,
        },
        "ids": ("image_token_id", "boi_token_id", "eoi_token_id"),
        "tokens": GEMMA_TOKENS | {f"{n}_token": f"<{n}>" for n in ("audio", "boa", "eoa")},
        "classes": ("Gemma4ImageProcessorPil", "Gemma4Processor"),
        "sizes": {"max_soft_tokens": 70},
        "written": "<image>",
    },
    "idefics3": {
        "text": ("llama", {}),
        "tower": {**LAYERS, "image_size": 32, "patch_size": 4},
        "ids": ("image_token_id",),
        "tokens": ["<image>", "<fake_token_around_image>", "<end_of_utterance>", *TILES],
        "options": {"scale_factor": 4},
        "classes": ("Idefics3ImageProcessorPil", "Idefics3Processor"),
        "sizes": {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
        "processor": {"image_seq_len": 4},
        "written": "<image>",
    },
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{{ p.text if p.type == 'text' else 'WRITTEN' }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def make_vision_checkpoint(folder, family):
    """Returns transformers' model and processor."""
    kind, size = VISION_FAMILIES[family], VOCAB_SIZE + 20
    write_tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=kind["tokens"])
    tokenizer.chat_template = TEMPLATE.replace("WRITTEN", kind["written"])
    tokenizer.save_pretrained(folder)
    name, options = kind["text"]
    sizes = {"vocab_size": size} | ({"vocab_size_per_layer_input": size} if "4" in family else {})
    text = json.loads(tiny_config(name, **options, **sizes).to_json_string(use_diff=False))
    tokens = kind["tokens"].values() if isinstance(kind["tokens"], dict) else kind["tokens"]
    ids = dict(zip(kind["ids"], tokenizer.convert_tokens_to_ids([*tokens]), strict=False))
    config = AutoConfig.for_model(
        family, text_config=text, vision_config={**kind["tower"]}, **ids, **kind.get("options", {})
    )
    model = randomize(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    images, whole = (getattr(transformers, name) for name in kind["classes"])
    (images := images(**kind["sizes"])).save_pretrained(folder)
    # Its parts for video and sound would need torchvision.
    absent = dict.fromkeys(set(whole.get_attributes()) - {"image_processor", "tokenizer"})
    with patch.object(ProcessorMixin, "check_argument_for_proper_class"):
        parts = {"image_processor": images, "tokenizer": tokenizer, **absent}
        return model, whole(**parts, **kind.get("processor", {}))


def by_transformers(model, processor, prompt, images, count):
    """The prompt's length, and the greedy tokens with their logprobs."""
    inputs = processor(text=[prompt], images=[images], padding=False, return_tensors="pt")
    output = model.generate(
        **inputs,
        max_new_tokens=count,
        eos_token_id=None,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logprobs, ids = torch.cat(output.logits).log_softmax(-1).max(-1)
    return inputs["input_ids"].shape[1], ids.tolist(), logprobs.tolist()


def noise(width, height, seed=0):
    """Coarse, so that it outlasts being made smaller."""
    cells = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.BILINEAR)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()
