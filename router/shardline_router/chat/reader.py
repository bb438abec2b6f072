"""Turns the tokens of one reply into events."""

from collections.abc import Iterable

from shardline_router.chat.conversation import Event, TextDelta
from shardline_router.chat.tool_calls import CallReader
from shardline_router.events import Token


class ReplyReader:
    def __init__(self, calls: CallReader | None) -> None:
        self._calls = calls
        self.reasoning_tokens = 0  # so far

    @property
    def made_whole_calls(self) -> bool:
        """Whether the reply has calls, and none of them is cut short."""
        return self._calls is not None and self._calls.made_whole_calls

    def read(self, tokens: Iterable[Token]) -> list[Event]:
        """What the next tokens add. Neighbours of one kind, or of one call, are joined."""
        tokens = list(tokens)
        text = "".join(token.delta for token in tokens)
        if self._calls is None:
            return [TextDelta(text)] if text else []
        return self._calls.feed(text, is_last=tokens[-1].finish_reason is not None)
