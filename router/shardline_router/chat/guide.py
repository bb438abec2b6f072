"""Follows a reply's grammar token by token, and closes the thinking when its budget is spent."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from shardline_router.chat.parser import ReplyParser
from shardline_router.text.decoding import Detokenizer
from shardline_router.text.grammar import CompiledGrammar, MatcherGuide
from shardline_router.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Budget:
    tokens: int
    closing: Sequence[int]
    vocabulary: Vocabulary
    parser: Callable[[], ReplyParser]


@dataclass(frozen=True)
class ReplyGrammar:
    compiled: CompiledGrammar
    # llguidance matches no text with a tag that is a token. These ordinary tokens spell each.
    spellings: Mapping[int, list[int]]
    budget: Budget | None

    def start(self) -> "ReplyGuide":
        return ReplyGuide(self)


class ReplyGuide:
    def __init__(self, grammar: ReplyGrammar) -> None:
        self._guide = MatcherGuide(grammar.compiled)
        self._spellings = grammar.spellings
        self._thinking = grammar.budget and _Thinking(grammar.budget)

    def next_mask(self, token_id: int | None) -> bytes:
        if token_id is not None and token_id in self._spellings:
            *letters, last = self._spellings[token_id]
            self._guide.matcher.consume_tokens(letters)
            mask = bytearray(self._guide.next_mask(last))
        else:
            mask = bytearray(self._guide.next_mask(token_id))
        for tag, spelling in self._spellings.items():
            if _has(mask, spelling[0]):
                fits = self._guide.matcher.validate_tokens(spelling) == len(spelling)
                mask[tag // 8] |= fits << tag % 8
        forced = self._thinking.forced_after(token_id) if self._thinking else None
        if forced is not None and _has(mask, forced):  # it has not, inside a character
            mask = bytearray(len(mask))
            mask[forced // 8] = 1 << forced % 8
        return bytes(mask)


def _has(mask: bytearray, token_id: int) -> bool:
    return bool(mask[token_id // 8] >> token_id % 8 & 1)


class _Thinking:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._parser = budget.parser()
        self._text = Detokenizer(budget.vocabulary, at_start=False)
        self._spent = 0
        self._closed = 0  # how many of the closing tokens were the last to be written

    def forced_after(self, token_id: int | None) -> int | None:
        closing = self._budget.closing
        if token_id is not None:
            self._spent += self._parser.is_thinking
            self._parser.feed(self._text.step(token_id), is_last=False)
            goes_on = token_id == closing[self._closed]
            self._closed = (self._closed + 1) % len(closing) if goes_on else 0
        is_due = self._parser.is_thinking and self._spent >= self._budget.tokens
        return closing[self._closed] if is_due else None
