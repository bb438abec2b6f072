"""Stand-ins for the router and for a model, to drive a Runner with."""

import itertools
from dataclasses import dataclass, field, replace

import torch

from shardline_checkpoint.cache import CacheGroup
from shardline_checkpoint.config import ModelConfig
from shardline_proto import shard_pb2 as pb
from shardline_proto.sampling import Sampling
from shardline_proto.shard_config import ShardConfig
from shardline_shards.backends.cpu import CpuBackend
from shardline_shards.collectives.base import Alone
from shardline_shards.hardware.base import Hardware
from shardline_shards.hardware.cpu import Cpu, Moment
from shardline_shards.hardware.cuda import pack, unpack
from shardline_shards.inputs.synthetic import Prompt, synthetic_batch
from shardline_shards.models.base import Model
from shardline_shards.worker.runner import Runner

BLOCK = 16


def bounds(**fields):
    defaults = {"max_sequences": 64, "max_sequence_tokens": 256, "max_step_tokens": 256}
    return pb.Start(**defaults | fields)


def shard_config(folder, private, rank=0, world_size=1, dtype="float32", **fields):
    return replace(
        ShardConfig.alone(ModelConfig(folder=folder, dtype=dtype), "cpu"),
        rank=rank,
        world_size=world_size,
        address=f"unix:{private}/{rank}",
        rendezvous=f"file://{private}/rendezvous",
        **{"backend": "reference", "collectives": "gloo", "threads": 1} | fields,
    )


class TableModel(Model):
    """The logits after token t are row t of a table, wrapping round."""

    impl, weight_bytes, cache_groups = "native", 0, (CacheGroup(None, 1000),)
    bit_exact, replayable = True, True

    def __init__(self, table):
        self.table, self.vocab_size = table, table.shape[1]
        self.batches, self.logit_rows, self.allocations = [], [], []

    def allocate(self, blocks, max_positions):
        self.allocations.append((blocks, max_positions))

    def forward(self, batch):
        self.batches.append(batch)
        return batch.token_ids[:, None]

    def logits(self, hidden):
        self.logit_rows.append(len(hidden))
        return self.table[hidden[:, 0].long() % len(self.table)]


def random_table(rows, vocab_size, spread=3.0):
    return torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(1)) * spread


class LateMark(Moment):
    def __init__(self, copies):
        super().__init__()
        self.copies, self.reached = copies, False

    def query(self):
        return self.reached

    def synchronize(self):
        for landing, packed in self.copies:
            landing.numpy()[:] = packed.numpy()
        self.reached = True


class LateDevice(Cpu):
    """Like a GPU: it selects with torch, and a download holds rubbish until it is waited for."""

    asynchronous = True
    argmax, largest = Hardware.argmax, Hardware.largest

    def __init__(self):
        super().__init__()
        self.copies = []

    def download(self, tensors):
        if not tensors:
            return []
        packed = pack(tensors)
        self.copies.append((torch.full_like(packed, 0x7F), packed))
        return unpack(self.copies[-1][0], tensors)

    def mark(self):
        copies, self.copies = self.copies, []
        return LateMark(copies)


def runner_for(model, hardware=None, collectives=None, threads=1, **fields):
    backend = CpuBackend(torch.float32, threads)
    parts = hardware or Cpu(), collectives or Alone(), bounds(**fields), backend
    return Runner(model, model.forward, *parts)


def accelerated(model, backend, blocks, longest):
    """With that many blocks in each cache group, and a spare one."""
    model.allocate([blocks + 1] * len(model.cache_groups), longest)
    idle = Prompt.held_in(model.cache_groups, [blocks], [0], 0)
    return backend.accelerate(
        model.forward, lambda size: synthetic_batch([idle] * size, backend.device, BLOCK, longest)
    )


@dataclass
class Steps:
    """Writes steps as the router does. Blocks are given out in a scattered order."""

    block_count: int = 1 << 20
    cache_groups: int = 1  # of keys and values
    recurrent: bool = False  # then a slot's state is in the block of that number
    step: pb.Step = field(default_factory=pb.Step)
    computed: dict = field(default_factory=dict)
    given: itertools.count = field(default_factory=itertools.count)

    def join(self, slot, tokens, prompt_length=None, score_prompt=False, **fields):
        self.step.joins.add(
            slot=slot,
            token_ids=tokens,
            prompt_length=prompt_length or len(tokens),
            score_prompt=score_prompt,
            seed=fields.pop("seed", 0),
            sampling=Sampling(**fields).encode(),
        )
        self.computed[slot] = 0
        return self

    def row(self, slot, length=1, samples=1, drafts=(), allowed=None):
        start = self.computed[slot]
        self.computed[slot] = end = start + length + len(drafts)
        for column in range(-(-start // BLOCK), -(-end // BLOCK)):
            for group in range(self.cache_groups):
                block = next(self.given) * 7919 % self.block_count
                self.step.new_blocks.extend([slot, group, column, block])
        if allowed is not None:
            bits = sum(1 << id for id in allowed)
            mask = bits.to_bytes(-(-bits.bit_length() // 8), "little")
            self.step.masks.add(chunk=len(self.step.slots), allowed=mask)
        if self.recurrent:
            self.step.state_reads.append(slot if start else -1)
            self.step.state_writes.extend([len(self.step.slots), end - 1, slot])
        self.step.slots.append(slot)
        self.step.starts.append(start)
        self.step.lengths.append(end - start)
        self.step.sample_counts.append(samples + len(drafts))
        self.step.draft_ids.extend(drafts)
        return self

    def prompt(self, slot, tokens, drafts=(), allowed=None, **fields):
        return self.join(slot, tokens, **fields).row(slot, len(tokens), 1, drafts, allowed)

    def take(self):
        step, self.step = self.step, pb.Step(id=self.step.id + 1, epoch=self.step.epoch)
        return step

    def run(self, runner):
        return runner.launch(self.take()).result()


def by_row(result):
    """Each row's (ids, logprobs, details without the row number)."""
    details = {
        detail.chunk: pb.ChunkDetails.FromString(detail.SerializeToString())
        for detail in result.details
    }
    for detail in details.values():
        detail.ClearField("chunk")
    ends = list(itertools.accumulate(result.token_counts))
    return [
        (result.token_ids[start:end], result.logprobs[start:end], details.get(row))
        for row, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
    ]
