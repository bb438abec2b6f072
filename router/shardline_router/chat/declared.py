"""Reads a checkpoint's `response_template`, transformers' description of how to parse a reply.

Its patterns cannot be enforced as they are. They are turned into samples, and transformers' own
parser then judges whether a form agrees with them.
"""

import json
import logging
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from shardline_router.chat.conversation import Json
from shardline_router.chat.forms import Calls, Reasoning
from shardline_router.chat.samples import NAME, WORDS, Writer, learn_calls

if TYPE_CHECKING:
    from transformers import TokenizersBackend

logger = logging.getLogger(__name__)

_CALL = {"name": NAME, "arguments": WORDS}
_SYNTAX = re.compile(r"\(\?P<(\w+)>(?:\\.|[^\\)])*\)|\\s[*+?]?|\\(.)")


class Declared:
    def __init__(self, tokenizer: "TokenizersBackend") -> None:
        self._tokenizer = tokenizer
        self._fields: dict[str, Json] = {}
        if declared := tokenizer.response_template:
            try:
                tokenizer.get_response_parser(prefix="")
                self._fields = declared["fields"]
            except ValueError as error:
                logger.warning("The checkpoint's response_template is not used: %s", error)

    def reasoning(self) -> Reasoning | None:
        for name in ("reasoning_content", "reasoning", "thinking"):
            field = self._fields.get(name, {})
            found = Reasoning(_anchor(field, "open"), _anchor(field, "close"))
            sample = f"{found.before}thought{found.after}"
            if found.open and found.close and self._parse(sample).get(name) == "thought":
                return found
        return None

    def calls(self, write: Writer) -> Calls | None:
        """As the chat template's `write` has them, if that agrees: it knows the whitespace."""
        for writer in (write, self._write) if "tool_calls" in self._fields else ():
            parsed = self._parse(writer([(NAME, WORDS)])).get("tool_calls")
            call = parsed[0] if isinstance(parsed, list) and parsed else None
            agrees = isinstance(call, dict) and call.get("function", call) == _CALL
            if agrees and (calls := learn_calls(writer)):
                return calls
        return None

    def _write(self, calls: Sequence[tuple[str, Json]]) -> str:
        field = self._fields["tool_calls"]
        written = []
        for name, arguments in calls if field.get("repeats") else calls[:1]:
            head = _anchor(field, "open", name=name)
            if pair := field.get("content_args", {}).get("tag_pattern"):
                pairs = (_example(pair, key=k, value=str(v)) for k, v in arguments.items())
                body = "\n" + "".join(f"{pair}\n" for pair in pairs)
            else:
                whole = {"name": name, "arguments": arguments}
                body = json.dumps(arguments if name in head else whole)
            written.append(head.lstrip() + body + _anchor(field, "close"))
        return "\n".join(written)

    def _parse(self, reply: str) -> Json:
        try:
            return dict(self._tokenizer.parse_response(reply, prefix=""))
        except Exception:  # the template is the checkpoint's, and so are its faults
            return {}


def _anchor(field: Json, key: str, **groups: str) -> str:
    literal = field.get(key) or _example(field.get(f"{key}_pattern", ""), **groups)
    return literal if isinstance(literal, str) else literal[0]


def _example(pattern: str, **groups: str) -> str:
    """A text that a simple pattern matches."""

    def fill(found: re.Match[str]) -> str:
        if found[1]:
            return groups.get(found[1], "")
        return "\n" if found[2] in (None, "n") else found[2]

    return _SYNTAX.sub(fill, pattern)
