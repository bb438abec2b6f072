"""The standard workloads. Prompts are random token ids, and every reply runs to its full length."""

import random
from dataclasses import dataclass

_ORDINARY_IDS = range(300, 30_000)  # clear of the special tokens of common vocabularies


@dataclass(frozen=True, kw_only=True)
class Workload:
    name: str
    clients: int  # each sends its next request as soon as it has its reply
    requests: int
    prompt_tokens: int
    reply_tokens: int
    prefix_tokens: int = 0  # how much of the prompt all requests have in common

    def prompts(self, rng: random.Random) -> list[list[int]]:
        prefix = rng.choices(_ORDINARY_IDS, k=self.prefix_tokens)
        rest = self.prompt_tokens - self.prefix_tokens
        return [prefix + rng.choices(_ORDINARY_IDS, k=rest) for _ in range(self.requests)]

    @property
    def counted_tokens(self) -> int:
        """What a speed counts: the replies, or the prompts if nothing is decoded."""
        return self.requests * (self.prompt_tokens if self.reply_tokens == 1 else self.reply_tokens)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(name="single", clients=1, requests=3, prompt_tokens=32, reply_tokens=128),
        Workload(name="chat8", clients=8, requests=16, prompt_tokens=64, reply_tokens=128),
        Workload(name="chat32", clients=32, requests=32, prompt_tokens=64, reply_tokens=128),
        Workload(name="prefill", clients=1, requests=3, prompt_tokens=1024, reply_tokens=1),
        Workload(
            name="prefix",
            clients=16,
            requests=16,
            prompt_tokens=1024,
            reply_tokens=64,
            prefix_tokens=1000,
        ),
        Workload(name="long", clients=1, requests=1, prompt_tokens=8000, reply_tokens=128),
    )
}
