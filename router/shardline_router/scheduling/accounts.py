"""What one API key has used of all the models, and its own limits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import ceil, inf

from shardline_router.config import KeyConfig
from shardline_router.errors import InvalidRequest, RateLimited
from shardline_router.request import Request


class Account:
    """A key's identity. It lasts for as long as the key does: a reload replaces only `config`.

    Tokens a minute are a bucket that holds one minute's worth. A prompt has to fit what is in it.
    Outputs are never cut short, so they may overdraw it, and the key then waits that much longer.
    """

    def __init__(self, config: KeyConfig, salt: str = "") -> None:
        self.config = config
        self.outcomes: Counter[str] = Counter()  # of its clients' requests
        self.sequences = 0  # of those that are open
        self.prompt_tokens = 0
        self._salt = salt  # of its own prefix cache; no client knows it
        self._places: dict[object, int] = {}  # by request
        # Each open request's counts, which it keeps anyway. So a token costs nothing here.
        self._outputs: dict[object, Sequence[int]] = {}
        self._ended_outputs = 0
        self._bucket = inf
        self._settled_at = 0.0
        self._settled_tokens = 0  # the total that has been taken from the bucket

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def generated_tokens(self) -> int:
        return self._ended_outputs + sum(map(sum, self._outputs.values()))

    @property
    def cache_salt(self) -> str:
        return self._salt if self.config.private_cache else ""

    def configure(self, config: KeyConfig, now: float) -> None:
        self._settle(now)
        self.config = config

    def bound(self, priority: int) -> int:
        best = self.config.best_priority
        return priority if best is None else max(priority, best)

    def restrict(self, request: Request) -> Request:
        """To the key's best priority, and to its own prefix cache."""
        priority, salt = self.bound(request.priority), self.cache_salt
        if priority == request.priority and not salt:
            return request
        return replace(request, priority=priority, cache_salt=salt + request.cache_salt)

    def enter(self, request: object, places: int, now: float) -> None:
        """Take a request's places under the key's limits, or raise RequestError."""
        if (limit := self.config.max_concurrent_requests) is not None:
            rule = f"max-concurrent-requests of the key {self.name} is {limit}"
            if places > limit:
                raise InvalidRequest(f"the request needs {places} sequences, and {rule}")
            if self.sequences + places > limit:
                raise RateLimited(rule)
        self.check_tokens(1, now)  # spares the tokenising of what cannot be paid for
        self._places[request] = places
        self.sequences += places

    def check_tokens(self, tokens: int, now: float) -> None:
        """Raise RequestError unless the bucket holds these."""
        if (limit := self.config.tokens_per_minute) is None:
            return
        rule = f"tokens-per-minute of the key {self.name} is {limit}"
        if tokens > limit:
            raise InvalidRequest(f"the request has {tokens} tokens of input, and {rule}")
        self._settle(now)
        if tokens > self._bucket:
            raise RateLimited(rule, ceil(60 * (tokens - self._bucket) / limit))

    def charge(self, prompt_tokens: int, generated_tokens: int, now: float) -> None:
        if self.config.tokens_per_minute:
            self._settle(now)  # or time spent with a full bucket would pay for these
        self.prompt_tokens += prompt_tokens
        self._ended_outputs += generated_tokens
        if self.config.tokens_per_minute:
            self._settle(now)

    def follow(self, request: object, generated: Sequence[int]) -> None:
        """Charge these counts as they grow, until the request leaves."""
        self._outputs[request] = generated

    def leave(self, request: object, now: float) -> None:
        """Also after a refusal."""
        self.sequences -= self._places.pop(request, 0)
        self._ended_outputs += sum(self._outputs.pop(request, ()))
        if self.config.tokens_per_minute:
            self._settle(now)

    def _settle(self, now: float) -> None:
        total, limit = self.prompt_tokens + self.generated_tokens, self.config.tokens_per_minute
        if limit is None:
            self._bucket = inf
        else:
            gained = (now - self._settled_at) * limit / 60 - (total - self._settled_tokens)
            self._bucket = min(self._bucket + gained, limit)
        self._settled_at, self._settled_tokens = now, total


Key = Account | None  # None on a server that has no keys


def weight_of(key: Key) -> float:
    return key.config.weight if key else 1.0
