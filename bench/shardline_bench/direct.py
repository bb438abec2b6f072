"""One shard, driven with no router or HTTP."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from shardline_checkpoint.cache import BLOCK_SIZE, blocks_for
from shardline_checkpoint.config import ModelConfig
from shardline_proto import shard_pb2
from shardline_proto.shard_config import ShardConfig
from shardline_shards.inputs.synthetic import Prompt, synthetic_decodes, synthetic_step
from shardline_shards.worker.results import Launched
from shardline_shards.worker.shard import Shard


class DirectShard:
    """It has room for so many sequences, each of a prompt and then so many decoded tokens."""

    def __init__(
        self,
        model: ModelConfig,
        sequences: int,
        context: int,
        decoded: int,
        prompts_at_once: int = 1,
        exact: bool = False,
    ) -> None:
        self._sequences, self._context, self._at_once = sequences, context, prompts_at_once
        self._blocks = blocks_for(context + decoded)
        config = ShardConfig.alone(model, "cuda" if torch.cuda.is_available() else "cpu")
        self.shard = Shard.load(replace(config, exact=exact))
        room = sequences * self._blocks * BLOCK_SIZE
        self.runner, self.ready = self.shard.start(
            shard_pb2.Start(
                max_sequences=sequences,
                max_sequence_tokens=context + decoded,
                max_step_tokens=room,  # so no window is cut short
                withheld_tokens=room - max(sequences, context * prompts_at_once),
                max_cache_tokens=room,
                max_states=sequences,
            )
        )

    def prompts(self) -> Iterator[shard_pb2.Step]:
        count, prompts = self._sequences, []
        for slot in range(count):
            ids = [(slot + position) % 256 for position in range(self._context)]
            table = range(slot, count * self._blocks, count)  # interleaved, as in a busy server
            prompts.append(Prompt.held_in(self.shard.model.cache_groups, table, ids, 0))
        for first in range(0, count, self._at_once):
            yield synthetic_step(prompts[first : first + self._at_once], first)

    def decodes(self, size: int, count: int) -> list[shard_pb2.Step]:
        """The steps that follow the first `size` prompts."""
        groups = self.shard.model.cache_groups
        return [synthetic_decodes(groups, size, self._context + n) for n in range(count)]

    def run(self, steps: Iterable[shard_pb2.Step]) -> float:
        """Seconds until the last result, with as many steps in flight as a router would have."""
        began, flying = time.perf_counter(), deque[Launched]()
        for step in steps:
            flying.append(self.runner.launch(step))
            if len(flying) > self.ready.asynchronous:
                flying.popleft().result()
        for launched in flying:
            launched.result()
        return time.perf_counter() - began
