"""Sizes and allocates the cache, and measures what a step costs. Every rank does the same steps."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from shardline_checkpoint.errors import SetupError
from shardline_proto import shard_pb2
from shardline_shards.backends.base import AnyBackend, Forward
from shardline_shards.collectives.base import Collectives
from shardline_shards.errors import is_out_of_memory
from shardline_shards.hardware.base import Hardware
from shardline_shards.models.base import Model
from shardline_shards.worker.runner import Runner

_MAX_CACHE_TOKENS = 2**31 - 1  # a place in the cache is an int32
_TIMINGS = 2  # of each probe; the first also pays for page faults and compilation

_GREEDY = shard_pb2.Sampling(repetition_penalty=1, top_p=1, typical_p=1)
_COSTLIEST = shard_pb2.Sampling(
    repetition_penalty=1.1,
    temperature=1,
    top_k=50,
    top_p=0.9,
    min_p=0.01,
    typical_p=0.9,
    logprobs=shard_pb2.LOGPROBS_RAW,
    top_n=5,
)
# A stage copies its rows unless every row asks for it, so a mixed batch takes the most memory.
_EXCEPTIONS = (
    _GREEDY,
    shard_pb2.Sampling(
        repetition_penalty=1,
        temperature=1,
        top_p=1,
        typical_p=1,
        logprobs=shard_pb2.LOGPROBS_PROCESSED,
    ),
)


@contextmanager
def _if_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise SetupError(advice) from error


class WarmUp:
    def __init__(
        self,
        model: Model,
        backend: AnyBackend,
        hardware: Hardware,
        collectives: Collectives,
        bounds: shard_pb2.Start,
    ) -> None:
        self._model = model
        self._backend = backend
        self._hardware = hardware
        self._collectives = collectives
        self._bounds = bounds

    def run(self) -> tuple[int, Forward, shard_pb2.StepCost]:
        """Returns the router's block count, the forward pass to serve with, and its cost."""
        model, longest = self._model, self._bounds.max_sequence_tokens
        with _if_out_of_memory(self._advice()):
            model.allocate(1, longest)
            blocks = self._block_count(self._hardware.spare_bytes(self._largest_step))
        # From here a smaller step would not help: the cache would grow to take what it freed.
        with _if_out_of_memory(
            f"A cache of {blocks * self._backend.block_size} tokens leaves too little memory for "
            "the steps. Set --max-batch-total-tokens below that."
        ):
            model.allocate(blocks + 1, longest)
            forward: Forward = model.forward
            if model.replayable:
                forward = self._backend.accelerate(forward, blocks, longest)
            self._hardware.settle(self._largest_step)
            return blocks, forward, self._measure(forward)

    def _advice(self) -> str:
        tokens = self._bounds.max_step_tokens
        return (
            f"There is too little memory for the model, a cache and a step of {tokens} tokens. "
            f"Lower --max-batch-prefill-tokens (try {max(tokens // 4, 1)}), "
            "--max-batch-size or --max-batch-total-tokens, or use more shards or --quantize."
        )

    def _block_count(self, spare_bytes: int) -> int:
        bounds, size = self._bounds, self._backend.block_size
        if bounds.again:
            return bounds.max_cache_tokens // size
        if not bounds.max_cache_tokens:
            spare_bytes -= self._hardware.restart_margin_bytes
        own = min(spare_bytes // max(self._model.cache_bytes_per_token, 1), _MAX_CACHE_TOKENS)
        everyone = self._collectives.gather(self._hardware.upload(np.array([max(own, 0)])))
        fitting = int(everyone.min()) // size - 1  # less the spare block
        if fitting < 1:
            raise SetupError(self._advice())
        sequence = -(-bounds.max_sequence_tokens // size)
        wanted = bounds.max_cache_tokens // size
        if not bounds.max_cache_tokens:
            wanted = int(fitting * self._hardware.cache_share)
        blocks = min(max(wanted, sequence), bounds.max_sequences * sequence)
        if bounds.max_cache_tokens and blocks > fitting:
            raise SetupError(
                f"--max-batch-total-tokens is {bounds.max_cache_tokens}, but memory has room for "
                f"a cache of {fitting * size} tokens."
            )
        return min(blocks, fitting)

    def _largest_step(self) -> None:
        """As many tokens and rows as a step may have, the first row as deep as one may be."""
        bounds = self._bounds
        count = min(bounds.max_sequences, bounds.max_step_tokens)
        spare, rows = bounds.max_step_tokens - count, []
        for _ in range(count):
            extra = min(spare, bounds.max_sequence_tokens - 1)
            spare -= extra
            rows.append((1 + extra, 1 + extra))
        rows[0] = rows[0][0], bounds.max_sequence_tokens
        step = self._step(rows, _COSTLIEST)
        step.joins[0].score_prompt = True
        for join, sampling in zip(step.joins[1:], _EXCEPTIONS, strict=False):
            join.sampling.CopyFrom(sampling)
        self._runner(self._model.forward).launch(step).done.synchronize()

    def _measure(self, forward: Forward) -> shard_pb2.StepCost:
        bounds, runner = self._bounds, self._runner(forward)
        deep = min(self._hardware.probe_context, bounds.max_sequence_tokens)
        tokens = min(self._hardware.probe_tokens, bounds.max_step_tokens, max(deep // 2, 1))
        chunk = self._seconds(runner, tokens, tokens)
        deep_chunk = self._seconds(runner, tokens, deep)
        single = self._seconds(runner, 1, 1)
        # Noise must not make any part look free.
        pair = max(deep_chunk - chunk, chunk / 100) / (tokens * max(deep - tokens, 1))
        token = max((chunk - single) / max(tokens - 1, 1) - pair * tokens / 2, chunk / tokens / 10)
        return shard_pb2.StepCost(
            step_seconds=max(single - token, single / 10), token_seconds=token, pair_seconds=pair
        )

    def _seconds(self, runner: Runner, tokens: int, end: int) -> float:
        step, timings = self._step([(tokens, end)], _GREEDY), []
        for _ in range(_TIMINGS):
            began = time.perf_counter()
            runner.launch(step).done.synchronize()
            timings.append(time.perf_counter() - began)
        return min(timings)

    def _runner(self, forward: Forward) -> Runner:
        return Runner(
            self._model,
            forward,
            self._hardware,
            self._collectives,
            self._bounds,
            self._backend.block_size,
        )

    def _step(
        self, rows: Sequence[tuple[int, int]], sampling: shard_pb2.Sampling
    ) -> shard_pb2.Step:
        """A step of (tokens, end) rows. They use block 0 alone, so no other page is touched."""
        step = shard_pb2.Step()
        for slot, (tokens, end) in enumerate(rows):
            step.joins.add(slot=slot, token_ids=[0] * end, prompt_length=end, sampling=sampling)
            blocks = -(-end // self._backend.block_size)
            step.grown_slots.extend([slot] * blocks)
            step.grown_blocks.extend([0] * blocks)
            step.slots.append(slot)
            step.starts.append(end - tokens)
            step.lengths.append(tokens)
            step.sample_counts.append(1)
        return step
