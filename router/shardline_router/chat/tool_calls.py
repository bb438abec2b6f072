"""How models write tool calls, and a reader that takes them out of text as it arrives.

A grammar forces the exact spelling of a call, so the reader only has to find known strings and the
end of a JSON object.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from shardline_router.chat.conversation import CallDelta, Event, TextDelta
from shardline_router.text.stops import Finder

_STRUCTURE = re.compile(r'[\\"{}]')


@dataclass(frozen=True)
class CallFormat:
    """Calls are written: marker, lead, call (separator, call)..., end.

    With no marker they are the whole reply. With one, prose may come first.
    """

    marker: str = ""
    lead: str = ""
    separator: str | None = "\n"  # None if a turn holds one call at most
    end: str = ""
    arguments_key: str = "arguments"

    def head(self, name: str) -> str:
        """A call up to its arguments. A closing brace follows them."""
        return f'{{"name": {json.dumps(name)}, "{self.arguments_key}": '

    def write(self, calls: Iterable[tuple[str, object]]) -> str:
        written = [
            f"{self.head(name)}{json.dumps(arguments, ensure_ascii=False)}}}"
            for name, arguments in calls
        ]
        return self.marker + self.lead + (self.separator or "\n").join(written) + self.end


PLAIN = CallFormat()
KNOWN_FORMATS = (
    # Hermes, Qwen, SmolLM3
    CallFormat("<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
    # Mistral
    CallFormat("[TOOL_CALLS]", " [", ", ", "]"),
    # Llama 3
    CallFormat(separator=None, arguments_key="parameters"),
)


class CallReader:
    """Splits one reply into content and calls. How the text is cut does not change the result.

    Unless `allows_prose`, a marker counts only at the start: a formatted answer may quote it.
    """

    def __init__(
        self, format: CallFormat, names: Iterable[str], required: bool, allows_prose: bool
    ) -> None:
        self._names = {format.head(name): name for name in names}
        self._heads = Finder(list(self._names))
        self._openings = [format.marker] if format.marker else list(self._names)
        self._opening = ""  # the reply so far, while it may become one of those
        self._marker = Finder([format.marker]) if format.marker and allows_prose else None
        self._state = self._read_prose if self._marker else self._read_opening
        if required:
            self._state = self._read_between
        self._content = ""
        self._deltas: list[CallDelta] = []
        self._calls = 0
        self._depth = 0  # of braces, in the arguments
        self._in_string = False
        self._escaped = False

    @property
    def made_whole_calls(self) -> bool:
        return self._calls > 0 and self._state == self._read_between

    def feed(self, text: str, is_last: bool) -> list[Event]:
        """What `text` adds to the reply, in order, with at most one delta for each call."""
        while text:
            text = self._state(text)
        if is_last and self._state in (self._read_prose, self._read_opening):
            self._content += self._marker.held if self._marker else self._opening
        events: list[Event] = [TextDelta(self._content)] if self._content else []
        events += self._deltas
        self._content, self._deltas = "", []
        return events

    # Each state reads what it can of a text, and returns the rest.

    def _read_prose(self, text: str) -> str:
        assert self._marker is not None
        clear, match = self._marker.feed(text)
        self._content += clear
        if match is None:
            return ""
        self._state = self._read_between
        return match.rest

    def _read_opening(self, text: str) -> str:
        """The reply is calls only if it starts with one, perhaps after a space."""
        self._opening += text
        bare = self._opening.removeprefix(" ")
        if any(map(bare.startswith, self._openings)):
            self._state = self._read_between
        elif any(opening.startswith(bare) for opening in self._openings):
            return ""
        else:
            self._state = self._read_content
        return self._opening

    def _read_content(self, text: str) -> str:
        self._content += text
        return ""

    def _read_between(self, text: str) -> str:
        _, match = self._heads.feed(text)
        if match is None:
            return ""
        self._deltas.append(CallDelta(self._calls, self._names[match.found], ""))
        self._calls += 1
        self._state = self._read_arguments
        return match.rest

    def _read_arguments(self, text: str) -> str:
        end = self._end_of_arguments(text)
        if end is not None:
            self._state = self._read_between
        if not self._deltas:
            self._deltas.append(CallDelta(self._calls - 1, None, ""))
        last = self._deltas[-1]
        self._deltas[-1] = replace(last, arguments=last.arguments + text[:end])
        return "" if end is None else text[end:]

    def _end_of_arguments(self, text: str) -> int | None:
        place = int(self._escaped)  # an escaped character means nothing
        while found := _STRUCTURE.search(text, place):
            place = found.end()
            if found[0] == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                place += found[0] == "\\"
            else:
                self._depth += 1 if found[0] == "{" else -1
                if self._depth == 0:
                    self._escaped = False
                    return place
        self._escaped = place > len(text)
        return None
