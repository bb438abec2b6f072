"""Sizes and allocates the cache, and measures what a step costs. Every rank does the same steps."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from shardline_checkpoint.cache import blocks_for
from shardline_checkpoint.cache_sizing import CacheSizer
from shardline_checkpoint.errors import SetupError
from shardline_proto import shard_pb2
from shardline_proto.sampling import Sampling
from shardline_shards.backends.base import AnyBackend, Forward
from shardline_shards.collectives.base import Collectives
from shardline_shards.errors import is_out_of_memory
from shardline_shards.hardware.base import Hardware
from shardline_shards.inputs.batch import Batch
from shardline_shards.inputs.synthetic import Prompt, synthetic_batch, synthetic_step
from shardline_shards.models.base import Model
from shardline_shards.speculation.base import Drafting
from shardline_shards.speculation.by_head import HeadDrafting
from shardline_shards.speculation.by_model import ModelDrafting
from shardline_shards.vision.embeddings import ImageEmbeddings
from shardline_shards.worker.runner import Runner

_TIMINGS = 2  # of each probe; the first also pays for page faults and compilation
_SLOW_STEP_SECONDS = 0.1  # beside such a step those are little, and a second timing is dear

_COSTLIEST = Sampling(
    repetition_penalty=1.1,
    temperature=1.0,
    top_p=0.9,
    min_p=0.01,
    typical_p=0.9,
    logprobs="raw",
    top_n=5,
)
# A stage copies its rows unless every row asks for it, so a mixed batch takes the most memory.
_MIXED = (_COSTLIEST, Sampling(), Sampling(temperature=1.0, logprobs="processed"))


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
        images: ImageEmbeddings | None = None,
    ) -> None:
        self._images = images
        self._model = model
        self._models = [model, model.draft] if model.draft else [model]
        self._backend = backend
        self._hardware = hardware
        self._collectives = collectives
        self._bounds = bounds
        self._step_tokens = bounds.max_step_tokens - bounds.withheld_tokens

    def run(self) -> tuple[Runner, shard_pb2.Ready]:
        """Returns the runner to serve with, and the cache's size and a step's cost."""
        model, longest = self._model, self._bounds.max_sequence_tokens
        with _if_out_of_memory(self._advice()):
            if model.adapters:
                model.adapters.allocate(self._bounds.adapter_slots, self._bounds.adapter_rank)
            for each in self._models:
                each.allocate([1] * len(model.cache_groups), longest)
            blocks, counts = self._size_cache(self._hardware.spare_bytes(self._rehearse))
        # From here a smaller step would not help: the cache would grow to take what it freed.
        with _if_out_of_memory(
            f"A cache of {blocks * self._backend.block_size} tokens leaves too little memory for "
            "the steps. Set --max-batch-total-tokens below that."
        ):
            for each in self._models:
                each.allocate([count + 1 for count in counts], longest)
                each.warm_up()
            forwards = self._accelerated(counts)
            self._hardware.settle(self._largest_step)
            cost, *others = map(self._measure, map(self._runner, self._models, forwards))
        ready, drafting = shard_pb2.Ready(block_count=blocks, cost=cost), None
        if model.draft:
            ready.cost.draft.CopyFrom(others[0])
            drafting = self._drafting(model.draft, forwards[1], max(counts))
        for group, count in zip(model.cache_groups, counts, strict=True):
            ready.caches.add(block_count=count, window=group.window, recurrent=group.recurrent)
        return self._runner(model, forwards[0], drafting), ready

    def _drafting(self, draft: Model, forward: Forward, blocks: int) -> Drafting:
        if draft.is_head:
            return HeadDrafting(forward, self._bounds.max_sequences, self._bounds.max_drafts)
        return ModelDrafting(forward, blocks, self._step_tokens)

    def _rehearse(self) -> list[Forward]:
        """All that takes memory besides the cache. The graphs are made again once that exists."""
        forwards = self._accelerated([0] * len(self._model.cache_groups))
        self._largest_step()
        if self._images:
            self._images.rehearse()
        return forwards

    def _accelerated(self, spare_blocks: list[int]) -> list[Forward]:
        padding = partial(self._padding, spare_blocks)
        return [each.accelerated(self._backend, padding) for each in self._models]

    def _padding(self, spare_blocks: list[int], size: int) -> Batch:
        tables = [[block] for block in spare_blocks]
        state = tables.pop()[0] if self._model.cache_groups[-1].recurrent else None
        prompts = [Prompt([0], 0, tables, state=state)] * size
        backend, longest = self._backend, self._bounds.max_sequence_tokens
        return synthetic_batch(prompts, backend.device, backend.block_size, longest)

    def _advice(self) -> str:
        tokens = self._step_tokens
        return (
            f"There is too little memory for the model, a cache and a step of {tokens} tokens. "
            f"Lower --max-batch-prefill-tokens (try {max(tokens // 4, 1)}), "
            "--max-batch-size or --max-batch-total-tokens, or use more shards or --quantize."
        )

    def _size_cache(self, memory: int) -> tuple[int, list[int]]:
        """In blocks: the cache's size, and each group's."""
        bounds = self._bounds
        if bounds.block_counts:
            return bounds.max_cache_tokens // self._backend.block_size, list(bounds.block_counts)
        sizer = CacheSizer(
            groups=self._model.cache_groups,
            max_sequences=bounds.max_sequences,
            max_step_tokens=bounds.max_step_tokens,
            max_sequence_tokens=bounds.max_sequence_tokens,
            least_sequence_tokens=bounds.least_sequence_tokens,
            max_cache_tokens=bounds.max_cache_tokens,
            max_states=bounds.max_states,
            share=self._hardware.cache_share,
            margin=self._hardware.restart_margin_bytes,
            least_of_ranks=self._least_of_ranks,
        )
        blocks, counts = sizer.size(memory)
        if not counts:
            raise SetupError(self._advice())
        return blocks, counts

    def _least_of_ranks(self, values: list[int]) -> list[int]:
        return self._collectives.gather(self._hardware.upload(np.array(values))).amin(0).tolist()

    def _largest_step(self) -> None:
        """As many tokens and sequences as a step may have, the first as deep as one may be."""
        longest = self._bounds.max_sequence_tokens
        count = min(self._bounds.max_sequences, self._step_tokens)
        spare, prompts = self._step_tokens - count, []
        for index in range(count):
            extra = min(spare, longest - 1)
            spare -= extra
            sampling = _MIXED[index] if index < len(_MIXED) else _COSTLIEST
            if sampling is _COSTLIEST:  # so large a top_k sorts the vocabulary
                sampling = replace(sampling, top_k=self._model.vocab_size // 2)
            prompts.append(self._prompt(1 + extra, 1 + extra if index else longest, sampling))
        step = _step_from_zeros(prompts)
        step.joins[0].score_prompt = True
        draft = self._model.draft
        drafting = self._drafting(draft, draft.forward, 1) if draft else None
        self._runner(self._model, self._model.forward, drafting).launch(step)
        self._hardware.mark().synchronize()

    def _measure(self, runner: Runner) -> shard_pb2.StepCost:
        deep = min(self._hardware.probe_context, self._bounds.max_sequence_tokens)
        tokens = min(self._hardware.probe_tokens, self._step_tokens, max(deep // 2, 1))
        single = self._seconds(runner, 1, 1, _TIMINGS)
        (timings,) = self._least_of_ranks([_TIMINGS if single < _SLOW_STEP_SECONDS else 1])
        chunk, deep_chunk = (self._seconds(runner, tokens, end, timings) for end in (tokens, deep))
        # Noise must not make any part look free.
        pair = max(deep_chunk - chunk, chunk / 100) / (tokens * max(deep - tokens, 1))
        token = max((chunk - single) / max(tokens - 1, 1) - pair * tokens / 2, chunk / tokens / 10)
        return shard_pb2.StepCost(
            step_seconds=max(single - token, single / 10), token_seconds=token, pair_seconds=pair
        )

    def _seconds(self, runner: Runner, tokens: int, end: int, count: int) -> float:
        step, timings = _step_from_zeros([self._prompt(tokens, end, Sampling())]), []
        for _ in range(count):
            began = time.perf_counter()
            runner.launch(step).done.synchronize()
            timings.append(time.perf_counter() - began)
        return min(timings)

    def _runner(self, model: Model, forward: Forward, drafting: Drafting | None = None) -> Runner:
        return Runner(
            model,
            forward,
            self._hardware,
            self._collectives,
            self._bounds,
            self._backend,
            self._images,
            drafting,
        )

    def _prompt(self, tokens: int, end: int, sampling: Sampling) -> Prompt:
        """It uses block 0 alone, so no other page is touched."""
        groups, blocks = self._model.cache_groups, [0] * blocks_for(end)
        prompt = Prompt.held_in(groups, blocks, [0] * end, end - tokens)
        source = end - 1 if self._model.has_encoder and tokens == end else 0
        return prompt._replace(sampling=sampling, source_length=source)


def _step_from_zeros(prompts: list[Prompt]) -> shard_pb2.Step:
    """No chunk reads a state, since none has been written."""
    step = synthetic_step(prompts)
    step.state_reads[:] = [-1] * len(step.state_reads)
    return step
