"""OpenAI's completions, chat and embeddings."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from shardline_bench.traffic.client import Api
from shardline_bench.traffic.prompts import Prompt
from shardline_bench.traffic.sample import LoadError, Sample


class OpenAi(Api):
    marks_the_end = True

    async def discover(self) -> None:
        try:
            self.model = (
                self.asking.model or (await self.client.read("/v1/models"))["data"][0]["id"]
            )
        except (LookupError, TypeError):
            raise LoadError(f"{self.client.url} lists no model: name one with --model") from None

    def take(self, message: Any, sample: Sample) -> bool:
        if usage := message.get("usage"):
            sample.prompt_tokens = usage.get("prompt_tokens")
            sample.output_tokens = usage.get("completion_tokens")
            sample.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        choices = message.get("choices") or ()
        sample.is_finished |= any(choice.get("finish_reason") for choice in choices)
        return any(map(_has_output, choices))

    def _generating(self, prompt: Prompt) -> dict[str, object]:
        asking = self.asking
        body: dict[str, object] = {
            "model": self.model,
            "max_tokens": prompt.max_tokens or asking.max_tokens,
            "temperature": 0,
        }
        if asking.stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body | ({"ignore_eos": True} if asking.ignore_eos else {})


class Completions(OpenAi):
    path = "/v1/completions"

    def body(self, prompts: Iterator[Prompt]) -> dict[str, object]:
        prompt = next(prompts)
        return {"prompt": _not_messages(prompt), **self._generating(prompt)}


class Chat(OpenAi):
    path = "/v1/chat/completions"

    def body(self, prompts: Iterator[Prompt]) -> dict[str, object]:
        prompt = next(prompts)
        content = prompt.content
        if isinstance(content[0], int):
            raise LoadError("the file holds token ids, which need --api completions")
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return {"messages": messages, **self._generating(prompt)}


class Embeddings(OpenAi):
    path = "/v1/embeddings"
    can_stream = False

    def body(self, prompts: Iterator[Prompt]) -> dict[str, object]:
        rows = list(map(_not_messages, islice(prompts, self.asking.rows)))
        return {"model": self.model, "input": rows, "encoding_format": "base64"}


def _has_output(choice: dict[str, Any]) -> bool:
    """Not the chunk that only names the role, nor the one that only says why the reply ended."""
    if "delta" in choice:
        return any(value for name, value in choice["delta"].items() if name != "role")
    return bool(choice.get("text")) or not choice.get("finish_reason")


def _not_messages(prompt: Prompt) -> object:
    if isinstance(prompt.content[0], dict):
        raise LoadError("the file holds chat messages, which need --api chat")
    return prompt.content
