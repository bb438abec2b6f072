"""A shard without a model. It follows shard.proto, and checks every read of its cache."""

from zlib import crc32

from shardline_proto.sampling import Sampling
from shardline_router.config import KeyConfig, Limits
from shardline_router.request import Candidate, ImageRun, Request
from shardline_router.scheduling.accounts import Account
from shardline_router.scheduling.cache.manager import CacheSpec
from shardline_router.scheduling.replica import Capacity
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.steps import record

VOCABULARY = 5
END = 4


def next_token(seed, tokens, mask=None):
    """Depends on the whole text, yet repeats itself often enough for drafts to hit."""
    draw = crc32(bytes([seed, *tokens]))
    token = tokens[-2] if len(tokens) > 1 and draw % 3 else draw // 3 % VOCABULARY
    return token if mask is None or token in mask else mask[0]


def mask_after(tokens):
    return bytes([len(tokens) % 4, sum(tokens) % 4])


def alone(sequence):
    """What a sequence has to generate, whatever else goes on."""
    tokens = sequence.tokens[: sequence.prompt_length]
    while len(tokens) < sequence.max_length:
        mask = mask_after(tokens) if sequence.request.grammar else None
        tokens.append(next_token(sequence.seed, tokens, mask))
        if tokens[-1] in sequence.request.sampling.end_ids:
            break
    return tokens[sequence.prompt_length :]


class PretendShard:
    def __init__(self, capacity):
        self.capacity = capacity
        self.cache = {}  # (group, block, offset) -> the salt and the text that its key came from
        self.slots = {}
        self.adapters, self.adapter_slots = {}, {}
        self.images = {}  # the tokens of each, by key

    def run(self, plan, failing_chunk=None):
        self.adapters |= plan.adapter_loads
        for key in plan.dropped_runs:
            del self.images[key]
        for run in plan.encodes:
            assert run.key not in self.images
            self.images[run.key] = len(run.places)
        for join in plan.joins:
            self.adapter_slots[join.slot] = join.adapter_slot
            self.slots[join.slot] = (join.sequence, list(join.token_ids), {})
        for start in range(0, len(plan.new_blocks), 4):
            slot, group, column, block = plan.new_blocks[start : start + 4]
            assert 0 <= block < self.capacity.caches[group].block_count
            self.slots[slot][2][group, column] = block
        assert len(set(plan.slots)) == len(plan.slots)
        chunks = list(zip(plan.slots, plan.starts, plan.lengths, plan.sample_counts, strict=True))
        drafts = iter(plan.draft_ids)
        written = set()
        for slot, start, length, samples in chunks:
            sequence, tokens, _ = self.slots[slot]
            assert self.adapters.get(self.adapter_slots[slot]) is sequence.request.adapter
            for run in sequence.images:
                if start < run.places.stop and run.places.start < start + length:
                    assert run.key in self.images
            assert not any(span.start < start + length < span.stop for span in sequence.spans)
            if samples > 1:
                tokens[start + 1 :] = [next(drafts) for _ in range(samples - 1)]
            assert length > 0 and start + length <= len(tokens)
            for place, content in self._entries(slot, start, length, with_context=False):
                assert place not in written
                written.add(place)
                self.cache[place] = content
        if self.capacity.states:
            self._run_states(plan)
        counts, token_ids = [], []
        for chunk, (slot, start, length, samples) in enumerate(chunks):
            for place, content in self._entries(slot, start, length, with_context=True):
                assert self.cache.get(place) == content
            sampled = self._sample(slot, start + length, samples, plan.masks.get(chunk))
            sampled = [] if chunk == failing_chunk else sampled
            counts.append(len(sampled))
            token_ids += sampled
        return counts, token_ids

    def _run_states(self, plan):
        writes = list(zip(*[iter(plan.state_writes)] * 3, strict=True))
        writers = {block: chunk for chunk, _, block in writes}
        assert len(writers) == len(writes) and set(writers) <= set(range(self.capacity.states))
        for chunk, (slot, start, read) in enumerate(
            zip(plan.slots, plan.starts, plan.state_reads, strict=True)
        ):
            assert writers.get(read, chunk) == chunk
            assert self.cache["state", read] == self._content(slot, start) if start else read == -1
            assert (chunk, start + plan.lengths[chunk] - 1) in {each[:2] for each in writes}
        for chunk, position, block in writes:
            assert 0 <= position - plan.starts[chunk] < plan.lengths[chunk]
            self.cache["state", block] = self._content(plan.slots[chunk], position + 1)

    def _entries(self, slot, start, length, with_context):
        """In every cache group, what a chunk writes, or all that it reads."""
        table = self.slots[slot][2]
        for group, (_, window) in enumerate(self.capacity.caches):
            first = max(start + 1 - (window or start + 1), 0) if with_context else start
            for position in range(first, start + length):
                column, offset = divmod(position, self.capacity.block_size)
                content = self._content(slot, position + 1)
                yield (group, table[group, column], offset), content

    def _content(self, slot, length):
        sequence, tokens, _ = self.slots[slot]
        images = [run.key for run in sequence.images if run.places.start < length]
        return sequence.request.cache_salt, sequence.request.adapter, tokens[:length], images

    def _sample(self, slot, end, samples, mask):
        sequence, tokens, _ = self.slots[slot]
        sampled = []
        for length in range(end - samples + 1, end + 1):
            sampled.append(next_token(sequence.seed, tokens[:length], mask))
            guess = tokens[length : length + 1]
            tokens[length : length + 1] = sampled[-1:]
            if guess != sampled[-1:]:
                break
        return sampled


def limits(**changes):
    defaults = {
        "max_concurrent_requests": 128,
        "max_queued_requests": None,
        "max_batch_size": None,
        "max_input_tokens": 499,
        "max_total_tokens": 500,
        "max_batch_prefill_tokens": 4096,
        "max_batch_total_tokens": None,
        "waiting_served_ratio": 0.3,
        "max_waiting_tokens": 20,
        "queue_timeout": None,
    }
    return Limits(**defaults | changes)


def account(name, **settings):
    return Account(KeyConfig(name=name, **settings))


def sequence(prompt=(1, 2, 3), new=100, seed=0, now=0.0, ends=False, key=None, **fields):
    """Each letter of `pictures` is an image of three tokens, as far as the prompt has room."""
    places = (range(start, start + 3) for start in range(1, len(prompt) - 3, 4))
    pairs = zip(fields.pop("pictures", ""), places, strict=False)
    runs = tuple(ImageRun(key=a.encode(), file=b"", index=0, places=own) for a, own in pairs)
    spans = tuple(run.places for run in runs) if fields.pop("spans", False) else ()
    candidate = Candidate(
        prompt_ids=tuple(prompt), max_new_tokens=new, seed=seed, images=runs, spans=spans
    )
    sampling = Sampling(end_ids=frozenset([END] if ends else []))
    request = Request(candidates=(candidate,), sampling=sampling, **fields)
    return Sequence(request, candidate, now, key)


class Rig:
    """A scheduler with pretend shards, and a clock on which a step takes a second."""

    def __init__(self, capacity=None, replicas=1, **changes):
        capacity = {"block_count": 4096, "block_size": 4} | (capacity or {})
        self.capacity = Capacity(**{"caches": (CacheSpec(capacity["block_count"]),)} | capacity)
        self.scheduler = Scheduler(limits(**changes), replicas)
        self.replica = self.scheduler.replicas[0]
        self.shards = {}
        self.now = 0.0
        for replica in self.scheduler.replicas:
            self.open(replica)

    def open(self, replica):
        replica.open(self.capacity)
        self.shards[replica] = PretendShard(self.capacity)

    def submit(self, *args, count=1, **fields):
        sequences = [sequence(*args, now=self.now, **fields) for _ in range(count)]
        self.scheduler.reserve(count, sequences[0].key)
        self.scheduler.unreserve(count, sequences[0].key)
        self.scheduler.submit(sequences, self.now)
        return sequences[0]

    def step(self, times=1):
        """Return the last plan of the first replica."""
        for _ in range(times):
            plans = [self.scheduler.plan(replica, self.now) for replica in self.scheduler.replicas]
            self.now += 1
            for replica, plan in zip(self.scheduler.replicas, plans, strict=True):
                if plan:
                    record(replica, *self.shards[replica].run(plan), self.now)
        return plans[0]

    def finish(self):
        for _ in range(10_000):
            if not self.scheduler.concurrent:
                return
            self.step()
        raise AssertionError("the scheduler is stuck")
