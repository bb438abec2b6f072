"""config.json, read so that an option which nothing asked for is noticed."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from shardline_checkpoint.errors import RefusedOption, SetupError

T = TypeVar("T")

# Bookkeeping, training and decoding settings: none of them changes a causal model's logits.
_INERT = re.compile(
    r"""_.* | .*_version | .*_token_(id|index) | .*dropout.* | .*_pdrop | return_dict.*
    | output_(attentions|hidden_states|past|router_logits|scores)
    | summary_.* | unsloth.* | architectures | auto_map | model_name | name_or_path | model_type
    | (torch_)?dtype | quantization_config | transformers\.js_config | is_llama_config
    | use_cache | cache_implementation | attn_implementation | use_flash_att.* | pretraining_tp
    | initializer_range | gradient_checkpointing | router_aux_loss_coef | router_jitter_noise
    | chunk_size_feed_forward | torchscript | use_bfloat16 | tf_legacy_loss | is_decoder
    | id2label | label2id | num_labels | problem_type | finetuning_task | task_specific_params
    | tokenizer_class | (max|min)_length | max_new_tokens | max_sequence_length | do_sample
    | temperature | top_[kp] | typical_p | .*_penalty | num_beams | num_beam_groups
    | early_stopping | .*no_repeat_ngram_size | num_return_sequences | remove_invalid_values
    | bad_words_ids | .*suppress_tokens | loss_type | ignore_keys_at_rope_validation""",
    re.VERBOSE,
)


class Options:
    """Typed access to one JSON object. A null counts as absent, except in `optional`."""

    def __init__(self, values: Mapping[str, Any], where: str = "config.json") -> None:
        self.values = values
        self.where = where
        self._asked: set[str] = set()

    @classmethod
    def read(cls, folder: Path) -> "Options":
        return cls(read_json(folder / "config.json"))

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """The option, which is required if there is no default. Numbers must be positive."""
        value = self.optional(key, kind)
        if value is not None:
            return value
        if default is None:
            raise SetupError(f"{self.where} has no `{key}`. Restore it from the model's source.")
        return default

    def optional(self, key: str, kind: type[T], default: T | None = None) -> T | None:
        value = self.raw(key, default)
        if value is None:
            return None
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            self.refuse(key, f"it must be of type {kind.__name__}")
        if kind in (int, float) and not 0 < value < math.inf:  # type: ignore[operator]
            self.refuse(key, "it must be above 0")
        return value

    def nonzero(self, key: str, kind: type[T]) -> T | None:
        """Like `optional`, for a number that may be 0 to mean none."""
        return None if self.raw(key) == 0 else self.optional(key, kind)

    def choice(self, key: str, choices: Mapping[str, T], default: str) -> T:
        name = self.get(key, str, default)
        if name not in choices:
            self.refuse(key, f"the choices are {', '.join(choices)}")
        return choices[name]

    def raw(self, key: str, default: object = None) -> Any:
        self._asked.add(key)
        return self.values.get(key, default)

    def assume(self, key: str, value: object) -> None:
        """A default that depends on other options."""
        self.values = {**self.values, key: value}

    def dismiss(self, *keys: str) -> None:
        """Accept options that are known to have no effect on this family."""
        self._asked.update(keys)

    def refuse(self, key: str, reason: str) -> NoReturn:
        shown = json.dumps(self.values.get(key))[:80]
        raise RefusedOption(f"{self.where} sets `{key}` to {shown}, but {reason}.", key)

    def unread(self) -> dict[str, Any]:
        """The options that are set, that nothing has asked for, and that could have an effect."""
        return {
            key: value
            for key, value in self.values.items()
            if key not in self._asked and value is not None and not _INERT.fullmatch(key)
        }

    def refuse_the_rest(self) -> None:
        """For an object in which every option bears on the results."""
        for key in self.unread():
            self.refuse(key, "that is not implemented. Remove it if it has no effect")


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(
            f"Cannot read {path}: {error.strerror}. "
            "--model-id must name a checkpoint in transformers' format."
        ) from None
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON ({error}). Download it again.") from None
    if not isinstance(values, dict):
        raise SetupError(f"{path} does not hold a JSON object. Download it again.")
    return values
