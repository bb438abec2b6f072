"""The library's one class."""

import asyncio
import os
import secrets
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import aclosing
from queue import SimpleQueue
from typing import Any, Self, overload

from tqdm.auto import tqdm

from shardline._client import Client
from shardline._errors import RequestError
from shardline._requests import CHAT, GENERATE, Route, command_line
from shardline._results import Json, Output, Result, read_output, read_result
from shardline._server import serving
from shardline._thread import ClientThread

Prompt = str | Sequence[int]
Messages = str | Sequence[Mapping[str, Any]]  # a string is one message from the user


class LLM:
    """Starts the engine, as `shardline serve` would, and returns when it is ready.

    `flags` are those of that command, such as `num_shard=2`. The `options` of a call are the
    fields of /v1/completions or /v1/chat/completions, such as `max_tokens=64`. One prompt gives
    one result, and a list gives a list. Any thread or event loop may call any method.
    """

    def __init__(self, model_id: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        self.api_key = secrets.token_urlsafe()
        words = command_line({"model_id": model_id and os.fspath(model_id), **flags})
        self._thread = ClientThread(serving(words, self.api_key))
        self._close = weakref.finalize(self, self._thread.close)  # also as Python exits
        try:
            self.url = self._thread.client.result().url
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop the engine, and wait until its processes are gone."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await asyncio.to_thread(self.close)

    @overload
    def generate(self, prompts: Prompt, **options: Any) -> Result: ...
    @overload
    def generate(self, prompts: Iterable[Prompt], **options: Any) -> list[Result]: ...
    def generate(self, prompts: Any, **options: Any) -> Result | list[Result]:
        """Continue texts, or lists of token ids. `progress=False` hides the progress bar."""
        return _wait(self._submit(GENERATE, prompts, options))

    @overload
    def chat(self, messages: Messages, **options: Any) -> Result: ...
    @overload
    def chat(self, messages: Iterable[Messages], **options: Any) -> list[Result]: ...
    def chat(self, messages: Any, **options: Any) -> Result | list[Result]:
        """Answer conversations, through the model's chat template."""
        return _wait(self._submit(CHAT, messages, options))

    @overload
    async def agenerate(self, prompts: Prompt, **options: Any) -> Result: ...
    @overload
    async def agenerate(self, prompts: Iterable[Prompt], **options: Any) -> list[Result]: ...
    async def agenerate(self, prompts: Any, **options: Any) -> Result | list[Result]:
        return await asyncio.wrap_future(self._submit(GENERATE, prompts, options))

    @overload
    async def achat(self, messages: Messages, **options: Any) -> Result: ...
    @overload
    async def achat(self, messages: Iterable[Messages], **options: Any) -> list[Result]: ...
    async def achat(self, messages: Any, **options: Any) -> Result | list[Result]:
        return await asyncio.wrap_future(self._submit(CHAT, messages, options))

    def generate_stream(self, prompt: Prompt, **options: Any) -> Iterator[Output]:
        """A piece for each token. Leaving the loop cancels the request."""
        return self._stream(GENERATE, prompt, options)

    def chat_stream(self, messages: Messages, **options: Any) -> Iterator[Output]:
        return self._stream(CHAT, messages, options)

    def agenerate_stream(self, prompt: Prompt, **options: Any) -> AsyncIterator[Output]:
        return self._astream(GENERATE, prompt, options)

    def achat_stream(self, messages: Messages, **options: Any) -> AsyncIterator[Output]:
        return self._astream(CHAT, messages, options)

    def _submit(self, route: Route, given: Any, options: Json) -> Future[Result | list[Result]]:
        prompts, is_one = route.prompts(given)
        shows_progress = options.pop("progress", not is_one)
        fields = route.options(options)

        async def run(client: Client) -> Result | list[Result]:
            async def answer(index: int) -> Result:
                reply = await client.post(route.path, route.body(prompts[index], fields))
                if failure := reply.failure:
                    raise RequestError(failure if is_one else f"prompt {index}: {failure}")
                bar.update()
                return read_result(reply.body)

            with tqdm(total=len(prompts), unit="prompt", disable=not shows_progress) as bar:
                async with aclosing(client.in_order(answer, range(len(prompts)))) as answers:
                    results = [result async for result in answers]
            return results[0] if is_one else results

        return self._thread.submit(run)

    def _stream(self, route: Route, prompt: Any, options: Json) -> Iterator[Output]:
        events: SimpleQueue[Json | None] = SimpleQueue()
        request = self._open(route, prompt, options, events.put)
        try:
            while event := events.get():
                yield read_output(event["choices"][0])
            request.result()
        finally:
            request.cancel()

    async def _astream(self, route: Route, prompt: Any, options: Json) -> AsyncIterator[Output]:
        events: asyncio.Queue[Json | None] = asyncio.Queue()
        soon = asyncio.get_running_loop().call_soon_threadsafe
        request = self._open(route, prompt, options, lambda event: soon(events.put_nowait, event))
        try:
            while event := await events.get():
                yield read_output(event["choices"][0])
            request.result()
        finally:
            request.cancel()

    def _open(
        self, route: Route, prompt: Any, options: Json, put: Callable[[Json | None], Any]
    ) -> Future[None]:
        """`put` gets each event, and None at the end."""
        body = route.body(prompt, route.options(options))
        request = self._thread.submit(lambda client: client.stream(route.path, body, put))
        request.add_done_callback(lambda _: put(None))
        return request


def _wait(request: Future[Result | list[Result]]) -> Result | list[Result]:
    try:
        return request.result()
    finally:
        request.cancel()  # after Ctrl-C, so that the engine is free for the next call
