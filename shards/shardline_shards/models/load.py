"""From a checkpoint's folder to this rank's share of the model."""

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.families.spec import DecoderSpec
from shardline_checkpoint.formats import check_saved_format
from shardline_checkpoint.resolve import resolve
from shardline_shards.backends.base import AnyBackend
from shardline_shards.collectives.base import Collectives
from shardline_shards.models.base import Model
from shardline_shards.models.decoder import Decoder
from shardline_shards.models.draft import Draft
from shardline_shards.models.draft_head import DraftHead
from shardline_shards.weights.adapters import AdaptingLoader
from shardline_shards.weights.experts import name_in_expert, separate_experts
from shardline_shards.weights.leftovers import in_layers, significant
from shardline_shards.weights.loader import Loader
from shardline_shards.weights.tensors import CheckpointTensors, refuse_leftovers


def load_model(config: ModelConfig, backend: AnyBackend, collectives: Collectives) -> Model:
    model = _load(config, backend, collectives)
    if config.draft:
        model.draft = Draft(_load(config.draft, backend, collectives), model)
    if model.draft:
        model.cache_groups = model.draft.cache_groups
        model.weight_bytes += model.draft.weight_bytes
    return model


def _load(config: ModelConfig, backend: AnyBackend, collectives: Collectives) -> Model:
    resolved = resolve(config)
    tensors = CheckpointTensors.open(config.folder)  # every file is checked before any is read
    spec = resolved.spec and separate_experts(tensors, resolved.spec)
    check_saved_format(map(name_in_expert, tensors), resolved.format)
    if spec is None:
        # transformers takes seconds and hundreds of megabytes to import.
        from shardline_shards.models.transformers_backend.model import load_with_transformers

        return load_with_transformers(config, resolved, tensors, backend, collectives)
    if spec.draft_head:
        _check_head(spec.draft_head, tensors)
    loader = (AdaptingLoader if config.takes_adapters else Loader)(
        tensors, backend, resolved.format
    )
    model = Decoder(spec, loader, collectives)
    refuse_leftovers(significant(in_layers(tensors.unused(), spec), tensors, resolved.format))
    if spec.draft_head:
        plain = Loader(tensors, backend, resolved.format)
        head = DraftHead(separate_experts(tensors, spec.draft_head), plain, collectives, model)
        model.draft = Draft(head, model, is_head=True)
    return model


def _check_head(spec: DecoderSpec, tensors: CheckpointTensors) -> None:
    if f"{spec.names.final_norm}.weight" not in tensors:
        raise SetupError(
            f"These weights were saved without their multi-token head: {spec.names.final_norm} is "
            "missing. Leave out --draft-head."
        )
