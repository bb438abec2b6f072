"""Tokenises no more of a long text than is needed to refuse it, or to cut it."""

import re
from collections.abc import Callable, Sized

from shardline_router.workers import stop_if_abandoned

PIECE_CHARACTERS = 16 * 1024  # a text of one piece is always tokenised whole
_CUT_TOKENS = 64  # far more than cutting a text changes its tokens, on either side
_CHARACTERS_PER_TOKEN = 6  # more than ordinary text has
_WORD_END = re.compile(r"(?<=\w)(?=[ \n])|(?<=[^\W_])(?=[。、\uff0c])")


def _may_exceed(text: str, tokens: int) -> bool:
    """Whether the text is so long that tokenising all of it is likely to be wasted."""
    return len(text) > max(PIECE_CHARACTERS, _CHARACTERS_PER_TOKEN * tokens)


def excess(text: str, limit: int, encode: Callable[[str], Sized]) -> str | None:
    """How it is known to have more than `limit` tokens, if a beginning of it shows that."""
    if not _may_exceed(text, limit):
        return None
    tokens = 0
    for start in range(0, len(text) - PIECE_CHARACTERS, PIECE_CHARACTERS):
        stop_if_abandoned()
        stop = start + PIECE_CHARACTERS
        tokens += len(encode(text[start:stop])) - _CUT_TOKENS
        if tokens > limit:
            return f"over {tokens} in the first {stop} of {len(text)} characters"
    return None


def enough_of(text: str, tokens: int, encode: Callable[[str], Sized], *, end: bool) -> str:
    """A beginning of the text, or an `end`, that has more than `tokens` of its outermost tokens.

    It is cut only after a word: where a run of digits or letters begins decides all its tokens.
    """
    if not _may_exceed(text, tokens):
        return text
    length = _CHARACTERS_PER_TOKEN * (tokens + _CUT_TOKENS)
    while 2 * length < len(text):
        stop_if_abandoned()
        start = len(text) - length if end else length
        if cut := _WORD_END.search(text, start, start + length // 2):
            part = text[cut.start() :] if end else text[: cut.start()]
            if len(encode(part)) > tokens + _CUT_TOKENS:
                return part
        length *= 2
    return text
