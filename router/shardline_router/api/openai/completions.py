"""POST /v1/completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from shardline_router.api.context import Context, refuse_if
from shardline_router.api.exchange import mean_logprob
from shardline_router.api.openai.common import FINISH_REASONS, ChoicesReply, finite
from shardline_router.api.openai.schema import CompletionBody
from shardline_router.chat.conversation import Json
from shardline_router.events import Token, TopTokens
from shardline_router.request import Candidate, Request


def _translate(body: CompletionBody, context: Context) -> Request:
    prompts, ranks = body.prompts, body.samples > body.n
    refuse_if(body.suffix, "suffix", "is not supported")
    refuse_if("" in prompts, "prompt", "cannot be empty")
    reads_prompt = body.echo or body.prompt_logprobs is not None
    refuse_if(body.max_tokens == 0 and not reads_prompt, "max_tokens", "of 0 needs `echo`")
    refuse_if((body.best_of or body.n) < body.n, "best_of", "must be at least `n`")
    refuse_if(ranks and body.stream, "best_of", "above `n` cannot be streamed")
    reports = body.logprobs is not None
    top_n = context.top_n(body.logprobs or 0, "logprobs") if reports or ranks else None
    add_special_tokens = body.add_special_tokens
    request = body.completion_request(context, prompts, add_special_tokens, body.samples, top_n)
    return body.scoring(replace(request, score_prompt=body.echo and reports), context)


class _Entry(NamedTuple):
    """One token, of the prompt or the output, in a table of logprobs."""

    id: int
    width: int  # the characters that it adds to the choice's text
    logprob: float | None
    top: TopTokens


class _Echo(NamedTuple):
    text: str
    widths: list[int]


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, context: Context) -> None:
        super().__init__(body, context)
        self.request = _translate(body, context)
        self.samples = body.samples
        self.prompt_characters = sum(len(p) for p in body.prompts if isinstance(p, str))
        self.counts_output = body.max_tokens != 0
        self._body = body
        self._codec = context.codec
        self.says_only_text = not (body.echo or body.return_token_ids) and body.logprobs is None
        self._offsets: dict[int, int] = {}  # for each candidate that has begun
        firsts = zip(body.prompts, self.request.candidates[:: self.samples], strict=True)
        self._echoes = [self._echo(prompt, first) for prompt, first in firsts if body.echo]

    def chunk_choice(self, token: Token) -> Json:
        if not self.says_only_text:
            return self._choice(token.index, [token])
        finish = FINISH_REASONS[token.finish_reason]
        return {
            "index": token.index,
            "text": token.delta,
            "logprobs": None,
            "finish_reason": finish,
        }

    def choices(self, outputs: Sequence[list[Token]]) -> list[Json]:
        kept: list[list[Token]] = []
        for start in range(0, len(outputs), self.samples):
            group = outputs[start : start + self.samples]
            if self.samples > self._body.n:
                group = sorted(group, key=mean_logprob, reverse=True)[: self._body.n]
            kept += group
        return [self._choice(index, tokens) for index, tokens in enumerate(kept)]

    def _echo(self, prompt: str | list[int], candidate: Candidate) -> _Echo:
        texts = self._codec.token_texts(candidate.prompt_ids)
        if not isinstance(prompt, str) or self._was_cut(prompt, candidate):
            return _Echo("".join(texts), [len(text) for text in texts])
        # A special token that the tokenizer added takes no room in the client's text.
        widths, offset = [], 0
        for token_id, text in zip(candidate.prompt_ids, texts, strict=True):
            added = self._codec.vocabulary[token_id].special and not prompt.startswith(text, offset)
            widths.append(0 if added else len(text))
            offset += widths[-1]
        return _Echo(prompt, widths)

    def _was_cut(self, prompt: str, candidate: Candidate) -> bool:
        if self._body.truncate_prompt_tokens is None:
            return False
        whole = self._codec.encode(prompt, self._body.add_special_tokens)
        return len(whole) > len(candidate.prompt_ids)

    def _choice(self, index: int, tokens: list[Token]) -> Json:
        """A run of one candidate's tokens, after the echo if the run is its first."""
        first, text, entries = tokens[0], "", []
        if self._echoes and first.index not in self._offsets:
            echo = self._echoes[first.index // self.samples]
            text, entries = echo.text, self._prompt_entries(first, echo)
        self._offsets.setdefault(first.index, 0)
        finish: str | None = "length"
        if self.counts_output:
            text += "".join(token.delta for token in tokens)
            entries += [_Entry(t.id, self._width(t), t.logprob, t.top) for t in tokens]
            finish = FINISH_REASONS[tokens[-1].finish_reason]
        table = None if self._body.logprobs is None else self._table(first.index, entries)
        choice = {"index": index, "text": text, "logprobs": table, "finish_reason": finish}
        if self._body.return_token_ids:
            choice["token_ids"] = [token.id for token in tokens if self.counts_output]
        return choice | self._body.prompt_fields(self.request, self._codec.vocabulary, first)

    def _width(self, token: Token) -> int:
        hidden = self._body.skip_special_tokens and self._codec.vocabulary[token.id].special
        return 0 if hidden else len(token.text)

    def _prompt_entries(self, first: Token, echo: _Echo) -> list[_Entry]:
        if not (self.request.score_prompt and first.prompt):
            return []
        ids = self.request.candidates[first.index].prompt_ids
        tops = first.prompt.top or ((),) * (len(ids) - 1)
        columns = zip(ids, echo.widths, (None, *first.prompt.logprobs), ((), *tops), strict=True)
        return [_Entry(*row) for row in columns]

    def _table(self, candidate: int, entries: list[_Entry]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[candidate])
            self._offsets[candidate] += entry.width
        return {
            "tokens": [self._label(entry.id) for entry in entries],
            "token_logprobs": [entry.logprob and finite(entry.logprob) for entry in entries],
            "top_logprobs": [self._alternatives(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _alternatives(self, entry: _Entry) -> dict[str, float] | None:
        if entry.logprob is None:
            return None
        alternatives: dict[str, float] = {}
        for token_id, logprob in (*entry.top[: self._body.logprobs], (entry.id, entry.logprob)):
            # Two tokens can have one text. The better stays: lm-eval looks for the maximum here.
            alternatives.setdefault(self._label(token_id), finite(logprob))
        return alternatives

    def _label(self, token_id: int) -> str:
        return self._body.label(self._codec.vocabulary, token_id)
