"""The one validated request type, which every dialect translates into."""

from dataclasses import dataclass, field
from typing import Protocol

from shardline_checkpoint.adapters.adapter import Adapter
from shardline_proto.sampling import Sampling


class Guide(Protocol):
    """One sequence's place in a grammar. It is called off the event loop, one call at a time."""

    def next_mask(self, token_id: int | None) -> bytes:
        """Consume the token just generated, if any, and return the tokens allowed after it.

        Bit (id % 8) of byte (id // 8). A complete text allows end tokens. Raises RequestError.
        """


class Grammar(Protocol):
    def start(self) -> Guide: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageRun:
    """Neighbouring placeholders whose embeddings are made together: an image, or one tile."""

    key: bytes  # the same for the same pixels
    file: bytes = field(repr=False)
    index: int  # among the runs of its image
    places: range  # in the prompt
    width: int = 0  # of its grid, if the model has positions on several axes


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    """One sequence to generate: a request has one for each prompt and each of `n` or `best_of`."""

    prompt_ids: tuple[int, ...]  # not empty, inside the vocabulary, within max_input_tokens
    max_new_tokens: int  # at least 1, and with the prompt within max_total_tokens
    seed: int  # unsigned, 64 bits
    images: tuple[ImageRun, ...] = ()  # in order; each fits the cache of embeddings
    # Tokens that see each other, so that no chunk may end inside. Each fits the prefill budget.
    spans: tuple[range, ...] = ()
    start_id: int | None = None  # follows a prompt that an encoder reads


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    candidates: tuple[Candidate, ...]
    sampling: Sampling = Sampling()  # noqa: RUF009 (frozen)
    stop: tuple[str, ...] = ()
    keep_stop_text: bool = False  # TGI leaves the stop string in the output; OpenAI cuts it
    skip_special_tokens: bool = True
    shown_ids: frozenset[int] = frozenset()  # special tokens that are not skipped even so
    continues_prompt: bool = True  # the output is decoded as the rest of the prompt's text
    score_prompt: bool = False
    grammar: Grammar | None = None
    allows_prose: bool = False  # the grammar holds only tool calls, and leaves other text free
    priority: int = 0  # lower is sooner
    cache_salt: str = ""  # only requests with the same salt share cached prefixes
    adapter: Adapter | None = None
