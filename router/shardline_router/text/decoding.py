"""Turns a sequence's tokens into text as they arrive."""

from codecs import utf_8_decode
from collections.abc import Sequence
from itertools import repeat

from shardline_router.events import FinishReason
from shardline_router.request import Candidate, Request
from shardline_router.text.stops import Finder
from shardline_router.text.vocabulary import Vocabulary

_LONGEST_PARTIAL_CHARACTER = 3  # bytes, and so tokens


class Detokenizer:
    """The texts of successive tokens. A character comes with the token that completes it."""

    __slots__ = ("_at_start", "_partial", "_vocabulary")

    def __init__(self, vocabulary: Vocabulary, at_start: bool = True) -> None:
        self._vocabulary = vocabulary
        self._at_start = at_start
        self._partial = b""

    def step(self, token_id: int) -> str:
        if self._at_start:
            self._at_start = not self._vocabulary[token_id].data
            data, text, _ = self._vocabulary.opening(token_id)
        else:
            data, text, _ = self._vocabulary[token_id]
        if text is None or self._partial:
            data = self._partial + data
            text, used = utf_8_decode(data, "replace", False)
            self._partial = data[used:]
        return text

    @property
    def is_between_characters(self) -> bool:
        return not (self._at_start or self._partial)

    def follow(self, prompt_ids: Sequence[int]) -> None:
        """Take up where a prompt leaves off, which may be inside a character."""
        if all(self._vocabulary[token_id].special for token_id in reversed(prompt_ids)):
            return
        self._at_start = False
        for token_id in prompt_ids[-_LONGEST_PARTIAL_CHARACTER:]:
            self.step(token_id)

    def flush(self) -> str:
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")


class TextStream:
    """One sequence's output: what each token says, and what the reply grows by."""

    __slots__ = (
        "_detokenizer",
        "_keep_stop",
        "_shown",
        "_skip_special",
        "_stops",
        "_unstoppable",
        "_vocabulary",
    )

    def __init__(self, vocabulary: Vocabulary, request: Request, candidate: Candidate) -> None:
        self._vocabulary = vocabulary
        # A grammar has matched every byte of the output, a leading space included.
        is_free = request.grammar is None or request.allows_prose
        self._detokenizer = Detokenizer(vocabulary, at_start=is_free)
        if request.continues_prompt and candidate.start_id is None:
            self._detokenizer.follow(candidate.prompt_ids)
        self._skip_special = request.skip_special_tokens
        self._shown = request.shown_ids
        self._stops = Finder(request.stop) if request.stop else None
        self._keep_stop = request.keep_stop_text
        self._unstoppable = request.sampling.min_new_tokens  # tokens still to come

    def extend(self, token_ids: list[int]) -> tuple[list[str], list[str]]:
        """Texts and growths of some tokens before the last, for a request with no stop strings."""
        texts = list(map(self._vocabulary.ordinary_texts.get, token_ids, repeat("")))
        if all(texts) and self._detokenizer.is_between_characters:
            return texts, texts
        pushed = [self.push(token_id, None) for token_id in token_ids]
        return [text for text, _, _ in pushed], [delta for _, delta, _ in pushed]

    def push(self, token_id: int, reason: FinishReason | None) -> tuple[str, str, str | None]:
        """Return the token's text, the reply's growth, and the stop string that matched."""
        piece = self._vocabulary[token_id]
        hidden = reason == "eos_token" or (
            piece.special and self._skip_special and token_id not in self._shown
        )
        if hidden:
            text = piece.data.decode(errors="replace")
            delta = self._detokenizer.flush() if reason else ""
        else:
            text = self._detokenizer.step(token_id)
            if reason:
                text += self._detokenizer.flush()
            delta = text
        if self._stops is None:
            return text, delta, None
        self._unstoppable -= 1
        if self._unstoppable >= 0:
            return text, delta, None

        if hidden and reason != "eos_token":  # clients stop at the likes of <|im_start|>
            before, match = self._stops.match_with(text)
            if match:
                return text, "" if self._keep_stop else before, match.found

        clear, match = self._stops.feed(delta)
        if self._keep_stop:  # nothing needs holding back: only what follows a match is cut
            kept = delta.removesuffix(match.rest) if match else delta
            return text if hidden else kept, kept, match.found if match else None
        return text, clear + self._stops.held if reason else clear, match.found if match else None
