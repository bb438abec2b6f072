"""From the library's arguments to a command line, and to the bodies of /v1."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Integral
from typing import Any

from shardline._results import Json
from shardline_launcher.config.parsing import option, sections
from shardline_proto.flag_values import BOOLEAN
from shardline_proto.flags import declared
from shardline_router.api.openai.schema import ChatBody, CompletionBody

# The results are read from these, and `echo` would mix the prompt into them.
_FIXED = {"return_token_ids": True, "return_tokens_as_token_ids": True}
_RESERVED = {*_FIXED, "prompt", "messages", "echo", "stream", "stream_options"}


def command_line(flags: Mapping[str, object]) -> list[str]:
    """A name that is not declared may be vLLM's, so it is left to the parser."""
    known = {name: f for section in sections().values() for name, f in declared(section).items()}
    words = []
    for name, value in flags.items():
        flag = known.get(name)
        if isinstance(value, bool) and not (flag and flag.kind is BOOLEAN):
            words += [option(name)] if value else [] if flag else [option(f"no_{name}")]
        elif isinstance(value, list | tuple):
            texts = map(str, value) if flag and flag.repeats else [",".join(map(str, value))]
            words += [f"{option(name)}={text}" for text in texts]
        elif value is not None:
            words.append(f"{option(name)}={value}")
    return words


@dataclass(frozen=True)
class Route:
    path: str
    shape: type[CompletionBody | ChatBody]
    logprobs: int | bool  # how it is asked for each token's own
    is_part: Callable[[object], bool]  # of one prompt, as against a prompt among several

    def prompts(self, given: str | Iterable[Any]) -> tuple[list[Any], bool]:
        """The prompts, and whether there was just one and not a list of them."""
        if isinstance(given, str):
            return [given], True
        items = list(given)
        return ([items], True) if items and self.is_part(items[0]) else (items, False)

    def options(self, options: Mapping[str, Any]) -> Json:
        """The server ignores a key that it does not know, which here would hide a typing error."""
        names = self.shape.model_fields.keys() - _RESERVED
        for name in sorted(options.keys() - names):
            advice = "".join(f". Did you mean {n!r}?" for n in get_close_matches(name, names, 1))
            raise TypeError(f"there is no option {name!r}{advice}")
        return {**options, "logprobs": options.get("logprobs") or self.logprobs, **_FIXED}

    def body(self, prompt: str | Iterable[Any], options: Json) -> Json:
        if self.shape is ChatBody:
            asked = [{"role": "user", "content": prompt}]
            turns: Iterable[Any] = asked if isinstance(prompt, str) else prompt
            return {"messages": [dict(turn) for turn in turns], **options}
        return {"prompt": prompt if isinstance(prompt, str) else list(map(int, prompt)), **options}


GENERATE = Route("/v1/completions", CompletionBody, 0, lambda part: isinstance(part, Integral))
CHAT = Route("/v1/chat/completions", ChatBody, True, lambda part: isinstance(part, Mapping))
