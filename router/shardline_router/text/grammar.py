"""Structured output: llguidance turns a grammar into a mask of allowed tokens at each step.

Every constraint is written in llguidance's Lark dialect, so that they can be combined.
"""

import json
import logging
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from tokenizers import Tokenizer

from shardline_router.errors import GenerationError, InvalidRequest
from shardline_router.text.schema_faults import lenient_rule
from shardline_router.text.schemas import as_rule
from shardline_router.text.trial import check_affordable, reason, start_matcher
from shardline_router.workers import stop_if_abandoned

logger = logging.getLogger(__name__)

CACHED_GRAMMARS = 64


def json_rule(schema: dict[str, Any], strict: bool = True) -> str:
    """The body of a rule that matches JSON which is valid under `schema`.

    Unless `strict`, it blocks, leaves out what cannot be enforced, and always compiles.
    """
    return as_rule(schema) if strict else lenient_rule(schema)


def regex_rule(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def choice_rule(choices: Iterable[str]) -> str:
    literals = (json.dumps(choice, ensure_ascii=False) for choice in choices)
    return f"({' | '.join(literals)})".replace("\x7f", "\\u007f")


class CompiledGrammar:
    def __init__(self, matcher: LLMatcher, end_ids: frozenset[int]) -> None:
        self.matcher = matcher  # stays at the start; guides work on copies
        self.end_ids = end_ids

    def start(self) -> "MatcherGuide":
        return MatcherGuide(self)


class MatcherGuide:
    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar = grammar

    @cached_property
    def matcher(self) -> LLMatcher:
        return self._grammar.matcher.deep_copy()  # on first use, which is off the event loop

    def next_mask(self, token_id: int | None) -> bytes:
        # Under ignore_eos a sequence outlives its end token, which leaves the text as it was.
        if token_id is not None and token_id not in self._grammar.end_ids:
            self.matcher.consume_token(token_id)
        mask = self.matcher.compute_bitmask()
        if self.matcher.is_error():
            raise GenerationError(f"the grammar cannot go on: {reason(self.matcher)}")
        return mask


class Grammars:
    """Compiles grammars for one tokenizer, and keeps the most recent, refused ones too."""

    def __init__(self, tokenizer: Tokenizer, end_ids: frozenset[int], vocab_size: int) -> None:
        self._end_ids = end_ids
        self._compile = lru_cache(CACHED_GRAMMARS)(self._compile_or_explain)
        self._tokenizer: LLTokenizer | None = None
        # Built now, because building holds the GIL and would pause every stream.
        try:
            self._tokenizer = LLTokenizer(
                tokenizer.to_str(),
                n_vocab=max(vocab_size, tokenizer.get_vocab_size()),
                eos_token=sorted(end_ids),
            )
        except ValueError as error:
            logger.warning("Structured output and tool calls are off for this tokenizer: %s", error)

    def compile(self, lark: str, param: str) -> CompiledGrammar:
        """Blocks, but releases the GIL. `param` is the field to blame for a bad grammar."""
        if isinstance(compiled := self._compile(lark), str):
            raise InvalidRequest(f"`{param}` cannot be enforced: {compiled}", param)
        return compiled

    def is_control_token(self, token_id: int) -> bool:
        """Whether a grammar must name this token by id, because text never matches it."""
        return self._tokenizer is not None and self._tokenizer.is_special_token(token_id)

    def spelling(self, text: str) -> list[int]:
        """Ordinary tokens that make up `text`."""
        return self._tokenizer.greedy_tokenize(text) if self._tokenizer else []

    def _compile_or_explain(self, lark: str) -> CompiledGrammar | str:
        try:
            return self._compile_afresh(lark)
        except ValueError as error:
            return str(error)

    def _compile_afresh(self, lark: str) -> CompiledGrammar:
        stop_if_abandoned()
        if self._tokenizer is None:
            raise ValueError("this model's tokenizer does not support grammars")
        check_affordable(lark)
        matcher = start_matcher(self._tokenizer, lark)
        if matcher.is_error():
            raise ValueError(reason(matcher))
        return CompiledGrammar(matcher, self._end_ids)
