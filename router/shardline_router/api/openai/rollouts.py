"""vLLM's fields for training and evaluation: token ids in the reply, and the prompt's scores."""

from dataclasses import replace

from pydantic import Field

from shardline_router.api.context import Context, refuse_if
from shardline_router.api.options import GenerationOptions
from shardline_router.chat.conversation import Json
from shardline_router.events import PromptReport, Token
from shardline_router.http.body import Integer
from shardline_router.request import Request
from shardline_router.text.vocabulary import Vocabulary


class RolloutOptions(GenerationOptions):
    return_token_ids: bool = Field(False, description="Add `prompt_token_ids` and `token_ids`.")
    return_tokens_as_token_ids: bool = Field(
        False, description="In logprobs, write each token as token_id:N."
    )
    prompt_logprobs: Integer | None = Field(
        None, ge=0, description="Score the prompt, with this many alternatives for each token."
    )

    def scoring(self, request: Request, context: Context) -> Request:
        """The engine reports one number of alternatives, so a reply cuts each list to its own."""
        if self.prompt_logprobs is None:
            return request
        refuse_if(self.stream, "prompt_logprobs", "cannot be streamed")
        top_n = max(context.top_n(self.prompt_logprobs, "prompt_logprobs"), request.sampling.top_n)
        return replace(request, score_prompt=True, sampling=replace(request.sampling, top_n=top_n))

    def label(self, vocabulary: Vocabulary, token_id: int) -> str:
        as_id = self.return_tokens_as_token_ids
        return f"token_id:{token_id}" if as_id else vocabulary.label(token_id)

    def prompt_fields(self, request: Request, vocabulary: Vocabulary, token: Token) -> Json:
        """What was asked about the prompt. Empty for any token but a sequence's first."""
        fields: Json = {}
        if token.prompt:
            ids = request.candidates[token.index].prompt_ids
            if self.return_token_ids:
                fields["prompt_token_ids"] = ids
            if (count := self.prompt_logprobs) is not None:
                fields["prompt_logprobs"] = _scores(ids, token.prompt, count, vocabulary)
        return fields


def _scores(
    ids: tuple[int, ...], report: PromptReport, count: int, vocabulary: Vocabulary
) -> list[Json | None]:
    def entry(token_id: int, logprob: float, rank: int) -> Json:
        text = vocabulary.label(token_id)
        return {str(token_id): {"logprob": logprob, "rank": rank, "decoded_token": text}}

    scores: list[Json | None] = [None]  # nothing predicts the first token
    for place, own in enumerate(zip(ids[1:], report.logprobs, report.ranks, strict=True)):
        score = entry(*own)
        for rank, alternative in enumerate(report.top[place][:count] if count else (), 1):
            score |= entry(*alternative, rank)
        scores.append(score)
    return scores
