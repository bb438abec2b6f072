"""Turns the tokens of one reply into events."""

from collections.abc import Iterable

from shardline_router.chat.conversation import Event
from shardline_router.chat.parser import ReplyParser, add_event
from shardline_router.events import Token


class ReplyReader:
    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser
        self._tokens = 0
        self.reasoning_tokens = 0  # so far, with those that open and close the thinking

    @property
    def made_whole_calls(self) -> bool:
        """Whether the reply has calls, and none of them is cut short."""
        return self._parser.made_whole_calls

    def read(self, tokens: Iterable[Token]) -> list[Event]:
        """What the next tokens add. Neighbours of one kind, or of one call, are joined."""
        parser = self._parser
        events: list[Event] = []
        for token in tokens:
            was_thinking, thoughts = parser.is_thinking, parser.thoughts
            for event in parser.feed(token.delta, is_last=token.finish_reason is not None):
                add_event(events, event)
            self._tokens += 1
            if was_thinking or parser.thoughts > thoughts:  # thinking comes first in a reply
                self.reasoning_tokens = self._tokens
        return events
