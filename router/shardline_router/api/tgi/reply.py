"""From tokens to TGI's replies."""

from collections.abc import Sequence

from shardline_router.api.context import Context
from shardline_router.api.exchange import Reply, cached_tokens, mean_logprob
from shardline_router.api.tgi.schema import GenerateBody
from shardline_router.api.tgi.translate import to_request
from shardline_router.chat.conversation import Json
from shardline_router.events import Token
from shardline_router.http.wire import event


class GenerateReply(Reply):
    def __init__(
        self,
        body: GenerateBody,
        context: Context,
        *,
        streamed: bool,
        full_text_by_default: bool = False,
        in_list: bool = False,
    ) -> None:
        self.request = to_request(body, context, streamed)
        self.streamed = streamed
        self.prompt_characters = len(body.inputs)
        self.samples = body.parameters.best_of
        self._options = body.parameters
        self._codec = context.codec
        self._in_list = in_list
        full_text = body.parameters.return_full_text
        self._lead = (
            body.inputs if (full_text_by_default if full_text is None else full_text) else ""
        )
        self._deltas: list[str] = []
        self._cached_tokens = 0

    def event(self, token: Token) -> bytes:
        self._deltas.append(token.delta)
        if token.prompt:
            self._cached_tokens = token.prompt.cached_tokens
        data: Json = {
            "index": len(self._deltas),
            "token": self._token(token),
            "generated_text": None,
            "details": None,
        }
        if token.top:
            data["top_tokens"] = self._alternatives(token)
        if token.finish_reason:
            data["generated_text"] = self._lead + "".join(self._deltas)
            if self._options.details:
                data["details"] = self._summary(token, len(self._deltas), self._cached_tokens)
                data["details"]["input_length"] = self.prompt_tokens
        return event(data)

    def whole(self, outputs: Sequence[list[Token]]) -> object:
        best, *others = sorted(outputs, key=mean_logprob, reverse=True)
        data: Json = {"generated_text": self._text(best)}
        if self._options.details or self._options.decoder_input_details:
            data["details"] = self._details(best)
            if others:
                data["details"]["best_of_sequences"] = [
                    {"generated_text": self._text(tokens), **self._details(tokens)}
                    for tokens in others
                ]
        return [data] if self._in_list else data

    def _text(self, tokens: list[Token]) -> str:
        return self._lead + "".join(token.delta for token in tokens)

    def _summary(self, last: Token, count: int, cached: int) -> Json:
        candidate = self.request.candidates[last.index]
        return {
            # TGI tests the length first, so the last allowed token always reports it.
            "finish_reason": "length" if count == candidate.max_new_tokens else last.finish_reason,
            "generated_tokens": count,
            "seed": candidate.seed if self._options.samples else None,
            "cached_tokens": cached,
        }

    def _details(self, tokens: list[Token]) -> Json:
        details = self._summary(tokens[-1], len(tokens), cached_tokens(tokens[0]))
        details["prefill"] = self._prefill(tokens[0])
        details["tokens"] = [self._token(token) for token in tokens]
        if self._options.top_n_tokens:
            details["top_tokens"] = [self._alternatives(token) for token in tokens]
        return details

    def _prefill(self, first: Token) -> list[Json]:
        if not (self.request.score_prompt and first.prompt):
            return []
        ids = self.request.candidates[first.index].prompt_ids
        columns = zip(
            ids, self._codec.token_texts(ids), (None, *first.prompt.logprobs), strict=True
        )
        return [{"id": id, "text": text, "logprob": logprob} for id, text, logprob in columns]

    def _token(self, token: Token) -> Json:
        # Clients print what is not special, and an end token is no part of the text.
        special = self._codec.vocabulary[token.id].special or token.finish_reason == "eos_token"
        return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": special}

    def _alternatives(self, token: Token) -> list[Json]:
        pieces = [(id, logprob, self._codec.vocabulary[id]) for id, logprob in token.top]
        return [
            {
                "id": id,
                "text": data.decode(errors="replace"),
                "logprob": logprob,
                "special": special,
            }
            for id, logprob, (data, _, special) in pieces
        ]
