"""Finds a draft model, and checks that it can guess for the model that is served."""

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import ModelFacts, describe_model
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.hub import Checkpoint, locate
from shardline_launcher.config.files import read_vocabulary
from shardline_proto.flags import ModelFlags

DEFAULT_GUESSES = 6
_SHARED_TOKENS = 0.9  # sizes of one family may name a few special tokens differently


def settle_draft(
    flags: ModelFlags, model: ModelConfig, facts: ModelFacts, ranks: int, cpu_backend: bool
) -> tuple[Checkpoint, ModelConfig]:
    assert flags.draft_model_id
    try:
        if facts.spec and facts.spec.encoder:
            raise SetupError("an encoder-decoder takes no draft model")
        found = locate(flags.draft_model_id, flags.draft_revision, flags.huggingface_hub_cache)
        draft = ModelConfig(
            folder=found.folder,
            dtype=facts.dtype,
            kv_cache_dtype=model.kv_cache_dtype,
            takes_images=False,
        )
        own = describe_model(draft, ranks, cpu_backend)
        if not (own.spec and own.cache_groups) or own.spec.encoder:
            raise SetupError("it must be a decoder of a native family")
        if own.cache_groups[0][-1].recurrent:
            raise SetupError("it has recurrent layers, which cannot take a guess back")
        ours, theirs = read_vocabulary(model.folder), read_vocabulary(found.folder)
        if ours and len(ours.items() & theirs.items()) < _SHARED_TOKENS * len(theirs):
            raise SetupError(f"its tokens are not those of {flags.model_id}")
    except SetupError as error:
        raise SetupError(f"--draft-model-id {flags.draft_model_id}: {error}") from None
    return found, draft
