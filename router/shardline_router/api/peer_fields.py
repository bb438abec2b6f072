"""What the clients of vLLM, SGLang and llama.cpp send to /v1 under names that are not ours.

A field is another name for one of ours, asks for structured output (`peer_constraints.py`), or is
refused unless its value turns it off. One that only tunes a refused field, such as `mirostat_tau`,
or that cannot change the reply, such as `cache_prompt`, is ignored like any unknown key.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from pydantic import AliasChoices, AliasGenerator, ConfigDict, model_validator

from shardline_router.errors import InvalidRequest
from shardline_router.http.body import Fields, given

_OFF: tuple[object, ...] = (False, "", [], {})  # False equals 0


class Synonym(NamedTuple):
    """Beside our own name it wins, as in llama.cpp, unless it has its neutral value."""

    of: str
    neutral: object
    implies: Mapping[str, object] = {}  # the defaults that it has where it comes from


class Unsupported(NamedTuple):
    neutral: tuple[object, ...] = _OFF  # besides null
    instead: str = ""


SYNONYMS = {
    "n_predict": Synonym("max_tokens", -1),
    "max_new_tokens": Synonym("max_tokens", -1),
    "min_new_tokens": Synonym("min_tokens", 0),
    "n_cmpl": Synonym("n", 1),
    "no_stop_trim": Synonym("include_stop_str_in_output", False),
    "repeat_penalty": Synonym("repetition_penalty", 1, {"repeat_last_n": 64}),
    "sampling_seed": Synonym("seed", -1),
    "thinking_budget_tokens": Synonym("thinking_budget", -1),
}

_SAMPLERS = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc"]
_DEFAULT_ORDERS = (
    [*_SAMPLERS, "temperature"],
    [*_SAMPLERS[:2], *_SAMPLERS[3:], "temperature"],
    *("edskypmxt", "edkypmxt", "dkypmxt"),
)

UNSUPPORTED = {
    # vLLM
    "use_beam_search": Unsupported(instead="`best_of` on /v1/completions"),
    "best_of": Unsupported((1,), "it to /v1/completions"),
    "prompt_logprobs": Unsupported((), "it to /v1/completions"),
    "logprob_token_ids": Unsupported(),
    "return_token_ids": Unsupported(instead="it to /v1/completions"),
    "return_tokens_as_token_ids": Unsupported(instead="it to /v1/completions"),
    "prompt_embeds": Unsupported(),
    "logits_processors": Unsupported(),
    "vllm_xargs": Unsupported(),
    "repetition_detection": Unsupported(),
    "watermarking": Unsupported(),
    "structural_tag": Unsupported(instead="`tools`"),
    "guided_whitespace_pattern": Unsupported(),
    "chat_template": Unsupported(),
    "documents": Unsupported(instead="them in `chat_template_kwargs`"),
    # SGLang
    "stop_regex": Unsupported(instead="`stop`"),
    "lora_path": Unsupported(instead="the adapter's name as `model`"),
    "session_params": Unsupported(),
    "custom_logit_processor": Unsupported(),
    "return_hidden_states": Unsupported(),
    "return_routed_experts": Unsupported(),
    "watermark": Unsupported((*_OFF, {"enabled": False}), "it to /generate"),
    # llama.cpp
    "mirostat": Unsupported(),
    "mirostat_mode": Unsupported(),
    "dry_multiplier": Unsupported(),
    "xtc_probability": Unsupported(),
    "dynatemp_range": Unsupported(),
    "top_n_sigma": Unsupported((-1, 0)),
    "adaptive_target": Unsupported((-1,)),
    "tfs_z": Unsupported((1,)),
    "min_keep": Unsupported((0, 1)),
    "samplers": Unsupported(_DEFAULT_ORDERS),
    "grammar_lazy": Unsupported(),
    "n_indent": Unsupported(),
    "t_max_predict_ms": Unsupported((-1, 0)),
    "n_probs": Unsupported(instead="`logprobs`"),
    "post_sampling_probs": Unsupported(),
    "response_fields": Unsupported(),
    "lora": Unsupported(instead="the adapter's name as `model`"),
}

# vLLM's chat has these, with other meanings than completions and KServe give them.
UNSUPPORTED_IN_CHAT = UNSUPPORTED | {"echo": Unsupported(), "add_special_tokens": Unsupported()}


def _names(field: str) -> str | AliasChoices:
    others = [name for name, synonym in SYNONYMS.items() if synonym.of == field]
    return AliasChoices(field, *others) if others else field


class PeerFields(Fields):
    """Applies the tables. A body that declares a field of its own is not refused it."""

    model_config = ConfigDict(alias_generator=AliasGenerator(validation_alias=_names))
    unsupported: ClassVar[Mapping[str, Unsupported]] = UNSUPPORTED

    @model_validator(mode="before")
    @classmethod
    def _read_peer_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name in sorted(data.keys() & cls.unsupported.keys()):
            value, (neutral, instead) = data[name], cls.unsupported[name]
            if value not in (None, *neutral) and name not in cls.model_fields:
                advice = instead and f": send {instead}"
                raise InvalidRequest(f"`{name}` is not supported{advice}. {given(value)}", name)
        for name in sorted(data.keys() & SYNONYMS.keys()):
            synonym = SYNONYMS[name]
            if data[name] not in (None, synonym.neutral):
                sent = {key: value for key, value in data.items() if value is not None}
                sent.pop(synonym.of, None)
                data = {**synonym.implies, **sent}
        return data
