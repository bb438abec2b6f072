"""Runs a model on several ranks, with a thread for each."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from shardline_checkpoint.config import ModelConfig
from shardline_shards.backends.reference import ReferenceBackend
from shardline_shards.collectives.base import Collectives
from shardline_shards.inputs.synthetic import Prompt, synthetic_batch
from shardline_shards.models.load import load_model
from tests.checkpoints import VOCAB_SIZE, oracle_logits

BACKENDS = ["reference", "cpu"]
_generator = torch.Generator().manual_seed(1)
PROMPTS = [torch.randint(VOCAB_SIZE, (n,), generator=_generator).tolist() for n in (45, 70, 7)]
PROMPTS[0][:2] = [VOCAB_SIZE - 1, 0]
# The tokens that each prompt adds in each step: whole prompts, chunks, decodes and all three.
STEPS = [(40, 17, 0), (1, 33, 3), (1, 17, 1), (1, 1, 1), (1, 1, 1), (1, 1, 1)]


class Threads(Collectives):
    name = "threads"
    bit_exact = True

    def __init__(self, rank, board, barrier):
        self.rank, self.size, self._board, self._barrier = rank, len(board), board, barrier

    def gather(self, x):
        self._board[self.rank] = x
        self._barrier.wait()
        everyone = torch.stack(self._board)
        self._barrier.wait()
        return everyone

    def sum(self, x):
        return sum(self.gather(x).float().unbind()).to(x.dtype)

    def broadcast(self, x):
        return self.gather(x)[0]


def make_backend(name="reference", dtype=torch.float32, cache_dtype=None):
    if name == "reference":
        return ReferenceBackend(torch.device("cpu"), dtype, cache_dtype)
    if callable(name):
        return name(dtype)
    from shardline_shards.backends.cpu import CpuBackend

    return CpuBackend(dtype, threads=1, cache_dtype=cache_dtype)


class Group:
    """A loaded model: `models` has each rank's share."""

    def __init__(
        self, folder, ranks=1, backend="reference", dtype="float32", cache_dtype=None, **flags
    ):
        config = ModelConfig(folder=folder, dtype=dtype, **flags)
        board, self._barrier = [None] * ranks, threading.Barrier(ranks, timeout=120)
        self.backends = [
            make_backend(backend, getattr(torch, dtype), cache_dtype) for _ in range(ranks)
        ]
        self.collectives = [Threads(rank, board, self._barrier) for rank in range(ranks)]
        self.models = self._on_every_rank(
            lambda rank: load_model(config, self.backends[rank], self.collectives[rank])
        )

    def logits(self, prompts=PROMPTS, steps=STEPS, max_positions=None):
        """Each prompt's logits at every position, on which all the ranks must agree."""
        block_size, longest = self.backends[0].block_size, max(map(len, prompts))
        width = -(-longest // block_size)
        blocks = len(prompts) * width
        shuffled = torch.randperm(blocks, generator=torch.Generator().manual_seed(2))
        # Each cache group has a table of its own.
        tables = [[own, own[::-1]] for own in shuffled.view(len(prompts), width).tolist()]

        def run(rank):
            model, done, found = self.models[rank], [0] * len(prompts), [[] for _ in prompts]
            model.allocate([blocks] * len(model.cache_groups), max_positions or longest)
            groups = sum(not group.recurrent for group in model.cache_groups)
            states = [own[0] if model.cache_groups[-1].recurrent else None for own, _ in tables]
            for step in steps:
                spans = {i: range(done[i], done[i] + n) for i, n in enumerate(step) if n}
                parts = [
                    Prompt(prompts[i][: span.stop], span.start, tables[i][:groups], state=states[i])
                    for i, span in spans.items()
                ]
                batch = synthetic_batch(parts, self.backends[rank].device, block_size)
                logits = model.logits(model.forward(batch))
                for i, rows in zip(spans, logits.split([n for n in step if n]), strict=True):
                    found[i].append(rows.clone())
                    done[i] += len(rows)
            return [torch.cat(rows) for rows in found]

        first, *others = self._on_every_rank(run)
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0)
        return first

    def _on_every_rank(self, work):
        def guarded(rank):
            try:
                with torch.inference_mode():
                    return work(rank)
            except BaseException:
                self._barrier.abort()
                raise

        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # or each rank would spin up a pool of its own
        with ThreadPoolExecutor(len(self.backends)) as pool:
            futures = [pool.submit(guarded, rank) for rank in range(len(self.backends))]
        torch.set_num_threads(threads)
        # Report the rank that failed, not one that it left waiting.
        for error in (future.exception() for future in futures):
            if error and not isinstance(error, threading.BrokenBarrierError):
                raise error
        return [future.result() for future in futures]


def expected_logits(model):
    return [oracle_logits(model, prompt) for prompt in PROMPTS]


def assert_close(found, expected, within=1e-4):
    torch.testing.assert_close(found, expected, rtol=0, atol=within)


def cache_bytes_per_token(model):
    return sum(group.bytes_per_token for group in model.cache_groups)
