"""What a route may use, and the checks that all dialects share."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Collection, Sequence
from copy import copy
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from shardline_checkpoint.adapters.adapter import Adapter
from shardline_proto.sampling import Sampling
from shardline_router.api import pictures
from shardline_router.api.adapters import AdapterTable
from shardline_router.chat.codec import Codec
from shardline_router.chat.conversation import Conversation
from shardline_router.config import ApiConfig, ServedModel
from shardline_router.engine.client import EngineClient
from shardline_router.errors import ContextTooLong, InvalidRequest, Unavailable
from shardline_router.http import bounds
from shardline_router.http.body import Fields, given
from shardline_router.request import Candidate, ImageRun
from shardline_router.text.grammar import CompiledGrammar
from shardline_router.text.long_texts import excess
from shardline_router.workers import Workers

if TYPE_CHECKING:
    from shardline_router.images.placeholders import Picture, Placeholders

T = TypeVar("T")

_SEEDS = 2**64
_SEED_STRIDE = 0x9E3779B97F4A7C15  # keeps the samples of seed s apart from those of seed s + 1


class Context:
    """Of one model that generates."""

    def __init__(
        self,
        model: ServedModel,
        api: ApiConfig,
        workers: Workers,
        engine: EngineClient,
        codec: "asyncio.Future[Codec]",
    ) -> None:
        self.model = model
        self.api = api
        self.engine = engine
        self.off_loop = workers.off_loop
        self.adapters = AdapterTable(model.adapters) if model.adapters else None
        self.adapter: Adapter | None = None
        self._codec = codec
        self._pictures: list[Picture] = []  # of one request's prompt, in order

    def with_adapter(self, name: str) -> "Context":
        """For one request, which keeps the adapter whatever becomes of its name."""
        self.check_adapters_are_on()
        assert self.adapters
        adapted = copy(self)
        adapted.adapter, adapted.model = self.adapters.get(name), replace(self.model, name=name)
        return adapted

    async def translate(
        self, work: Callable[["Context"], T], off_loop: Callable[[Callable[[], T]], Awaitable[T]]
    ) -> T:
        """Do work that makes a prompt. If that has images, do it again once they are loaded."""
        try:
            return await off_loop(partial(work, self))
        except pictures.NotLoaded as wanted:
            urls = wanted.urls
        loaded, own = await pictures.load(self, urls), copy(self)
        own._pictures = [loaded[url] for url in urls]
        return await off_loop(partial(work, own))

    def chat_prompt(self, chat: Conversation, param: str = "messages") -> str:
        if not (urls := self.codec.chat.image_urls(chat)):
            return self.codec.chat.prompt(chat)
        marker = self._placeholders(urls, param).marker
        return pictures.expanded(self.codec.chat.prompt(chat), marker, self._pictures, param)

    def with_images(self, pieces: Sequence[str], param: str) -> str:
        """A prompt from texts and the URLs of images, by turns."""
        if len(pieces) == 1:
            return pieces[0]
        own = self._placeholders(pieces[1::2], param)
        return pictures.expanded(own.written.join(pieces[::2]), own.marker, self._pictures, param)

    def _placeholders(self, urls: Sequence[str], param: str) -> "Placeholders":
        placeholders = pictures.placeholders_of(self, len(urls), param)
        if not self._pictures:
            raise pictures.NotLoaded(urls)
        return placeholders

    @property
    def codec(self) -> Codec:
        if not self._codec.done() or self._codec.cancelled() or self._codec.exception():
            raise Unavailable("the server is loading its tokenizer")
        return self._codec.result()

    def prompt_ids(
        self, prompt: str | Sequence[int], param: str, add_special_tokens: bool = True
    ) -> tuple[int, ...]:
        """Tokenise a prompt and check it."""
        limit = self.engine.limits.max_input_tokens

        def too_long(length: int | str) -> ContextTooLong:
            rule = f"must have at most {limit} tokens (--max-input-tokens)"
            return ContextTooLong(f"`{param}` {rule}. Given: {length}", param)

        if isinstance(prompt, str) and (least := excess(prompt, limit, self.codec.encode)):
            raise too_long(least)
        tokens = (
            self.codec.encode(prompt, add_special_tokens) if isinstance(prompt, str) else prompt
        )
        if (length := len(tokens)) > limit:
            raise too_long(length)
        refuse_if(length == 0, param, "cannot be empty")
        ids = tuple(tokens if isinstance(tokens, Sequence) else tokens.ids)
        self.check_token_ids(ids, param)
        return ids

    def check_token_ids(self, ids: Collection[int], param: str) -> None:
        for token_id in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token_id < self.model.vocab_size:
                rule = f"must hold token ids from 0 to {self.model.vocab_size - 1}"
                raise InvalidRequest(f"`{param}` {rule}. {given(token_id)}", param)

    def candidates(
        self,
        prompt_ids: tuple[int, ...],
        count: int,
        seed: int | None,
        max_new_tokens: int | None,
        param: str,
    ) -> tuple[Candidate, ...]:
        """`count` samples of one prompt. `param` is the dialect's name for `max_new_tokens`.

        As in vLLM and llama.cpp, -1 is a random seed, and as many tokens as fit.
        """
        room = self.room_after(prompt_ids)
        max_new_tokens = room if max_new_tokens is None or max_new_tokens == -1 else max_new_tokens
        if max_new_tokens > room:
            raise ContextTooLong(
                f"the prompt's tokens + `{param}` must be at most {room + len(prompt_ids)} "
                f"(--max-total-tokens). Given: {len(prompt_ids)} + {max_new_tokens}",
                param,
            )
        images, spans = self._images_and_spans(prompt_ids)
        first = secrets.randbits(64) if seed is None or seed == -1 else seed
        return tuple(
            Candidate(
                prompt_ids=prompt_ids,
                max_new_tokens=max_new_tokens,
                seed=(first + sample * _SEED_STRIDE) % _SEEDS,
                images=images,
                spans=spans,
                start_id=self.model.start_id,
            )
            for sample in range(count)
        )

    def _images_and_spans(
        self, ids: Sequence[int]
    ) -> tuple[tuple[ImageRun, ...], tuple[range, ...]]:
        limits, vision = self.engine.limits, self.model.vision
        images: tuple[ImageRun, ...] = ()
        spans = [] if self.model.start_id is None else [range(len(ids))]
        if vision and self._pictures:
            images = pictures.find_runs(ids, vision.image_id, self._pictures, limits)
            spans += [run.places for run in images if vision.bidirectional != "never"]
        if (longest := max(map(len, spans), default=0)) > limits.max_batch_prefill_tokens:
            raise ContextTooLong(
                f"{longest} tokens of this prompt must be computed in one step, and "
                f"--max-batch-prefill-tokens is {limits.max_batch_prefill_tokens}"
            )
        return images, tuple(spans)

    def room_after(self, prompt_ids: Sequence[int]) -> int:
        return self.engine.limits.max_total_tokens - len(prompt_ids)

    def sampling(self, options: Fields, **derived: Any) -> Sampling:
        """An option with the name of a `Sampling` field is that field, unless it is `derived`."""
        names = {field.name for field in fields(Sampling)}
        values = {name: value for name, value in options if name in names and value is not None}
        if not 0 < values.get("top_k", 0) < self.model.vocab_size:
            values["top_k"] = 0
        return Sampling(**values | derived)

    def stops(self, stop: str | Sequence[str]) -> tuple[str, ...]:
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        check_limit("stop", len(stops), self.api.max_stop_sequences, "--max-stop-sequences")
        return stops

    def top_n(self, value: int, param: str) -> int:
        check_limit(param, value, self.api.max_top_n_tokens, "--max-top-n-tokens")
        return value

    def check_adapters_are_on(self) -> None:
        refuse_if(not self.adapters, "adapter_id", "needs --lora-adapters or --enable-lora")

    def check_grammars_are_on(self, param: str) -> None:
        disabled = self.api.disable_grammar_support
        refuse_if(disabled, param, "is turned off (--disable-grammar-support)")

    def grammar(self, lark: str, param: str) -> CompiledGrammar:
        self.check_grammars_are_on(param)
        check_grammar_size(lark, param)
        return self.codec.grammars.compile(lark, param)


def refuse_if(broken: object, param: str, rule: str) -> None:
    if broken:
        raise InvalidRequest(f"`{param}` {rule}", param)


def check_grammar_size(text: str, param: str) -> None:
    check_limit(param, len(text), bounds.GRAMMAR_CHARACTERS, "characters of grammar")


def check_limit(param: str, value: int, limit: int, source: str) -> None:
    if value > limit:
        raise InvalidRequest(f"`{param}` is limited to {limit} ({source}). {given(value)}", param)
