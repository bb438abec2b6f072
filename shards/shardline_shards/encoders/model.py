"""A transformers model with its pooling and its head: padded rows in, one vector a row out."""

import inspect
from collections.abc import Callable

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.encoders import Dense, EncoderLayout
from shardline_checkpoint.errors import SetupError, first_line
from shardline_checkpoint.files import local_weight_files
from shardline_shards.weights.pretrained import from_pretrained


def _total(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights).sum(1)


def _weighted_mean(states: Tensor, mask: Tensor) -> Tensor:
    return _total(states, weights := mask * mask.cumsum(1)) / weights.sum(1)


# states [rows, tokens, width] and mask [rows, tokens, 1], padded on the right
_POOLERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": lambda states, mask: _total(states, mask) / mask.sum(1),
    "mean_sqrt_len_tokens": lambda states, mask: _total(states, mask) / mask.sum(1).sqrt(),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, mask: states.take_along_dim(mask.sum(1, True) - 1, 1)[:, 0],
}


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


class EncoderModel(nn.Module):
    def __init__(
        self, config: ModelConfig, layout: EncoderLayout, device: torch.device, dtype: str
    ) -> None:
        super().__init__()
        self.body = _load_body(config, layout, dtype)
        self.head = nn.Sequential(
            *(
                _load_dense(each) if isinstance(each, Dense) else _Normalize()
                for each in layout.head
            )
        )
        self.pad_id: int = getattr(self.body.config, "pad_token_id", None) or 0
        self._pooling = layout.pooling
        self._takes_types = "token_type_ids" in inspect.signature(self.body.forward).parameters
        self.to(device).eval()

    def forward(self, ids: Tensor, types: Tensor, mask: Tensor) -> Tensor:
        """Each argument is [rows, tokens]. The result is [rows, width] in float32."""
        extra = {"token_type_ids": types} if self._takes_types else {}
        output = self.body(input_ids=ids, attention_mask=mask, **extra)
        if not self._pooling:
            logits: Tensor = output.logits
            return logits.float()
        states = output.last_hidden_state.float()
        pooled = [_POOLERS[mode](states, mask[:, :, None]) for mode in self._pooling]
        vectors: Tensor = self.head(torch.cat(pooled, -1))
        return vectors


def _load_body(
    config: ModelConfig, layout: EncoderLayout, dtype: str
) -> transformers.PreTrainedModel:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    trust = config.trust_remote_code
    try:
        settings = transformers.AutoConfig.from_pretrained(config.folder, trust_remote_code=trust)
        settings.use_cache = False
        kind: type = transformers.AutoModel
        if layout.task != "embedding":
            kind = transformers.AutoModelForSequenceClassification
        elif settings.model_type in ("t5", "mt5", "umt5"):
            kind = transformers.AutoModelForTextEncoding
        body, report = from_pretrained(
            kind,
            config.folder,
            config=settings,
            dtype=dtype,
            trust_remote_code=trust,
            output_loading_info=True,
        )
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(f"transformers cannot load {config.folder}: {first_line(error)}") from None
    unused = ("pooler.",) if layout.pooling else ()
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise SetupError(f"{config.folder} lacks {len(missing)} weights, such as {missing[0]}.")
    model: transformers.PreTrainedModel = body
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()  # or a write to the file would change the running model
    return model


def _load_dense(dense: Dense) -> nn.Module:
    path = local_weight_files(dense.folder)[0]
    saved = load_file(path) if path.suffix != ".bin" else torch.load(path, "cpu", weights_only=True)
    linear = nn.Linear(dense.inputs, dense.outputs, dense.bias)
    try:
        linear.load_state_dict({key.removeprefix("linear."): saved[key] for key in saved})
    except RuntimeError:
        raise SetupError(f"{path} does not match the config.json beside it.") from None
    return nn.Sequential(linear, getattr(nn, dense.activation)())
