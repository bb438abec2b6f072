"""GGUF files from the `gguf` package's writer, and the checkpoints that its unpacker makes of them.

Tensors are named by that package's own map. integration-tests/test_gguf_converter.py holds
llama.cpp's converter to the same oracle.
"""

import io
import json
import re
import shutil
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.checkpoints import CHAT_TEMPLATE, EOS_TOKEN_ID, SPECIAL_TOKENS

ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
ARCHITECTURES |= {"gemma3_text": "gemma3"}
# Where a K-quant's block has its float16 factors, and a size for them that suits a tiny model.
K_QUANTS = {
    "Q2_K": ((80, 82), 4e-3),
    "Q3_K": ((108,), 1e-3),
    "Q4_K": ((0, 2), 2e-4),
    "Q5_K": ((0, 2), 1e-4),
    "Q6_K": ((208,), 4e-5),
}
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")
_FACTORS = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}  # the mean code, so that weights average 0
_NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
_WIDE = {"intermediate_size": 768}  # three super-groups, which two shards must cut
_GEMMA = {**_WIDE, "query_pre_attn_scalar": 64}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_TRAINED = {"original_max_position_embeddings": 32}
_LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + i / 16 for i in range(24)],
    "long_factor": [1.0 + i for i in range(24)],
}
# Changes to tests/checkpoints.py's families: less what GGUF cannot record, and with rope scaling.
FAMILIES = {
    "llama": {**_WIDE, "rope_scaling": _LLAMA3 | _TRAINED},
    "mistral": {**_WIDE, "sliding_window": None, "head_dim": 128, "tie_word_embeddings": True},
    "mixtral": {"intermediate_size": 256, "sliding_window": None},
    "qwen2": {
        **_WIDE,
        **_NO_WINDOW,
        "rope_scaling": {"rope_type": "yarn", "factor": 16.0} | _TRAINED,
    },
    "qwen3": {**_WIDE, **_NO_WINDOW},
    "qwen3_moe": {**_WIDE, "norm_topk_prob": True, "mlp_only_layers": []},
    "gemma2": _GEMMA,
    "gemma3_text": {**_GEMMA, "sliding_window_pattern": 6, "num_hidden_layers": 6},
    # transformers changes factors with each prompt's length, so even the shortest must be long.
    "phi3": {**_WIDE, "rope_scaling": _LONGROPE, "original_max_position_embeddings": 4},
    "gpt2": {"n_inner": 1024, "n_ctx": 512},
}


@pytest.fixture(scope="module", autouse=True)
def scratch(tmp_path_factory):
    """Serving a file leaves a folder in the temporary one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("scratch")))
        yield


def quantize(values, kind, random):
    """The package only unpacks K-quants, so those are random blocks."""
    if kind not in K_QUANTS:
        return gguf.quants.quantize(values, Type[kind])
    (places, size), (weights, length) = K_QUANTS[kind], gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = random.integers(256, size=(values.size // weights, length), dtype=np.uint8)
    scales = random.uniform(size / 2, size * 2, (len(blocks), 1))
    for place, factor in zip(places, (1, _FACTORS.get(kind)), strict=False):
        blocks[:, place : place + 2] = (scales * factor).astype(np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


class Conversion:
    """How llama.cpp's converter treats each of a checkpoint's tensors."""

    def __init__(self, folder):
        self.folder, self.config = folder, AutoConfig.from_pretrained(folder)
        self.name = ARCHITECTURES.get(self.config.model_type, self.config.model_type)
        number = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}[self.name]
        self._names = gguf.get_tensor_name_map(number, self.config.num_hidden_layers)
        self.tensors = load_file(folder / "model.safetensors")
        width, heads = self.config.hidden_size, self.config.num_attention_heads
        self.head_size = getattr(self.config, "head_dim", None) or width // heads

    def place(self, name):
        """A tensor's name in the file, and its index there."""
        index = (int(match[1]),) if (match := _EXPERT.search(name)) else ()
        name = _EXPERT.sub("", name).replace("block_sparse_moe.experts", "feed_forward.experts")
        bare = name.removeprefix("model.").removeprefix("transformer.")
        found = (self._names.get_name(each, (".weight", ".bias")) for each in (name, bare))
        return next(filter(None, found)), index

    def change(self, name, values, back=False):
        if self.name == "llama" and re.search(r"[qk]_proj", name):
            order = np.arange(len(values)).reshape(-1, 2, self.head_size // 2).swapaxes(1, 2)
            return values[order.flatten().argsort() if back else order.flatten()]
        if self.name.startswith("gemma") and name.endswith("norm.weight"):
            return values + (-1 if back else 1)
        return values.T if re.search(r"\.c_\w+\.weight", name) else values

    def converted(self):
        found = {}
        for name, tensor in self.tensors.items():
            place, index = self.place(name)
            found.setdefault(place, {})[index] = self.change(name, tensor.numpy())
        tensors = {
            place: parts[()] if () in parts else np.stack([parts[i] for i in sorted(parts)])
            for place, parts in found.items()
        }
        return tensors | self._rope_factors()

    def metadata(self):
        get = lambda *keys: next(filter(None, (getattr(self.config, k, None) for k in keys)), None)  # noqa: E731
        ropes = get("rope_parameters") or {}
        rope = ropes.get("full_attention", ropes)
        kind, trained = rope.get("rope_type"), rope.get("original_max_position_embeddings")
        stretch = get("max_position_embeddings") / (trained or 1)
        values = {
            "block_count": get("num_hidden_layers"),
            "context_length": get("max_position_embeddings"),
            "embedding_length": get("hidden_size"),
            "feed_forward_length": get("intermediate_size", "n_inner"),
            "attention.head_count": get("num_attention_heads"),
            "attention.head_count_kv": get("num_key_value_heads"),
            "attention.key_length": get("head_dim"),
            "attention.layer_norm_rms_epsilon": get("rms_norm_eps"),
            "attention.layer_norm_epsilon": get("layer_norm_epsilon"),
            "attention.sliding_window": get("sliding_window"),
            "attn_logit_softcapping": get("attn_logit_softcapping"),
            "final_logit_softcapping": get("final_logit_softcapping"),
            "expert_count": get("num_local_experts", "num_experts"),
            "expert_used_count": get("num_experts_per_tok"),
            "expert_feed_forward_length": get("moe_intermediate_size"),
            "rope.freq_base": rope.get("rope_theta"),
            "rope.dimension_count": int(self.head_size * rope.get("partial_rotary_factor", 1)),
            "rope.scaling.original_context_length": trained,
        }
        if kind in ("linear", "yarn"):
            values |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
        if kind == "longrope":
            values["rope.scaling.attn_factor"] = float(
                np.sqrt(1 + np.log(stretch) / np.log(trained))
            )
        return {f"{self.name}.{key}": value for key, value in values.items()}

    def _rope_factors(self):
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "llama3":
            plain = rope["rope_theta"] ** -(np.arange(0, self.head_size, 2) / self.head_size)
            scaled = ROPE_INIT_FUNCTIONS["llama3"](self.config, "cpu")[0].numpy()
            return {"rope_freqs.weight": (plain / scaled).astype(np.float32)}
        return {
            f"rope_factors_{each}.weight": np.float32(rope[f"{each}_factor"])
            for each in ("short", "long")
            if f"{each}_factor" in rope
        }


def write_gguf(folder, path, kinds=("F32",), metadata=None, tensors=None, **splitting) -> Path:
    """Convert a checkpoint. Its matrices take the `kinds` in turn. `metadata` and `tensors` change
    what is written, with None for leaving out. Returns the first file."""
    conversion, random = Conversion(folder), np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, conversion.name, **splitting)
    add_metadata(writer, conversion.metadata() | bpe_metadata(folder) | (metadata or {}))
    turn = 0
    for name, values in (conversion.converted() | (tensors or {})).items():
        if values is None:
            continue
        kind = "F32"
        if isinstance(values, tuple):
            kind, data = values
        else:
            if values.ndim > 1 and not re.search("gate_inp|position", name):
                kind, turn = kinds[turn % len(kinds)], turn + 1
            data = quantize(np.ascontiguousarray(values), kind, random)
        writer.add_tensor(name, data, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def add_metadata(writer, values):
    for key, value in values.items():
        if value is not None:
            writer.kv_data[0].pop(key, None)
            kind = gguf.GGUFValueType.get_type(value)
            if kind == gguf.GGUFValueType.INT32:  # llama.cpp takes only unsigned ones
                kind = gguf.GGUFValueType.UINT32
            writer.add_key_value(key, value, kind)


def bpe_metadata(folder):
    """Of tests/checkpoints.py's tokenizer."""
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in SPECIAL_TOKENS else 1 for token in tokens],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in model["merges"]],
        "tokenizer.ggml.eos_token_id": EOS_TOKEN_ID,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def train_sentencepiece(vocab_size=400, **options) -> bytes:
    """A model with Llama 2's settings."""
    from pydoc_data.topics import topics

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["specialnames"].splitlines()),
        model_writer=model,
        vocab_size=vocab_size,
        model_type="bpe",
        byte_fallback=True,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def texts(count=300):
    """Awkward on purpose."""
    words = [
        *(
            "the",
            "The",
            "object",
            "METHOD",
            "camelCase",
            "it's",
            "WE'LL",
            "café",
            "进入",
            "Ж",
            "🦙",
        ),
        *("7", "1907", "3.14159", "٣", "...", "(", "):", "/", "_", "\\", "\u200d", "\xa0"),
        *(" ", " ", " ", "  ", " " * 7, " " * 19, "\n", "\n\n", "\r\n", "\t"),
    ]
    random = np.random.default_rng(0)
    return ["".join(random.choice(words, random.integers(1, 12))) for _ in range(count)]


def unpacked(folder, paths, target) -> Path:
    """A copy of a checkpoint, with the weights that `gguf` finds in the files made from it."""
    found = {
        tensor.name: gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        for path in paths
        for tensor in gguf.GGUFReader(path).tensors
    }
    conversion, tensors = Conversion(folder), {}
    for name in conversion.tensors:
        place, index = conversion.place(name)
        values = conversion.change(name, found[place][index], back=True)
        tensors[name] = torch.tensor(values, dtype=torch.float32).contiguous()
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors", "*.gguf"))
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target
