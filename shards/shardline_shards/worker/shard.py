"""One rank: it loads its share of the model, warms up, and runs the router's steps."""

import gc
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.images.vision import has_extra
from shardline_proto import shard_pb2
from shardline_proto.shard_config import ShardConfig
from shardline_shards.backends.base import AnyBackend
from shardline_shards.collectives.ranks import Ranks
from shardline_shards.hardware.base import Hardware
from shardline_shards.models.base import Model
from shardline_shards.models.load import load_model
from shardline_shards.vision.embeddings import ImageEmbeddings
from shardline_shards.worker.results import Launched
from shardline_shards.worker.runner import Runner
from shardline_shards.worker.select import choose_backend, choose_hardware, share_cores
from shardline_shards.worker.server import RouterLink
from shardline_shards.worker.warm_up import WarmUp

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shard:
    model: Model
    backend: AnyBackend
    hardware: Hardware
    ranks: Ranks
    fallbacks: tuple[str, ...] = ()
    images: ImageEmbeddings | None = None

    @classmethod
    def load(cls, config: ShardConfig) -> "Shard":
        hardware = choose_hardware(config)
        facts = describe_model(config.model, 1)
        dtype = getattr(torch, facts.dtype)
        fallbacks: list[str] = []
        ranks = Ranks.join(config, hardware.device, fallbacks)
        has_experts = facts.spec is None or facts.spec.has_experts
        backend = choose_backend(
            config, hardware.device, dtype, facts.format, ranks, fallbacks, has_experts
        )
        for fallback in fallbacks:
            log.warning("SLOW PATH: %s", fallback)
        if config.exact and not (backend.bit_exact and facts.spec):
            cause = f"the {backend.name} backend's" if facts.spec else "transformers'"
            raise SetupError(
                " ".join([f"--exact cannot hold: {cause} results vary with the batch.", *fallbacks])
            )
        with share_cores(config, backend):
            model = load_model(config.model, backend, ranks.collectives)
        images = None
        if facts.spec and (vision := facts.spec.vision) and has_extra():
            images = ImageEmbeddings(config, vision, facts.spec.width, backend, ranks.collectives)
        return cls(model, backend, hardware, ranks, tuple(fallbacks), images)

    @torch.inference_mode()
    def serve(self, link: RouterLink, weights_fingerprint: str) -> None:
        commands = link.commands()
        if (first := next(commands, None)) is None:
            return
        if not first.HasField("start"):
            raise ValueError("A stream must begin with Start.")
        runner, ready = self.start(first.start)
        ready.weights_fingerprint = weights_fingerprint
        gc.freeze()  # a full collection of torch's and transformers' objects would stall a step
        link.send(shard_pb2.Reply(ready=ready))
        self._run_steps(runner, commands, link)

    def start(self, bounds: shard_pb2.Start) -> tuple[Runner, shard_pb2.Ready]:
        self.ranks.meet("loaded")  # asleep, where a collective would spin
        collectives = self.ranks.collectives
        warm_up = WarmUp(self.model, self.backend, self.hardware, collectives, bounds, self.images)
        runner, ready = warm_up.run()
        self.ranks.begin_serving()
        sums_are_exact = self.backend.gathers or collectives.bit_exact
        facts = shard_pb2.Ready(
            block_size=self.backend.block_size,
            asynchronous=self.hardware.asynchronous,
            device=self.hardware.device.type,
            device_name=self.hardware.name,
            dtype=str(self.backend.dtype).removeprefix("torch."),
            kv_cache_dtype=str(self.backend.cache_dtype).removeprefix("torch."),
            backend=self.backend.name,
            collectives=collectives.name,
            model_impl=self.model.impl,
            bit_exact=self.model.bit_exact and self.backend.bit_exact and sums_are_exact,
            weight_bytes=self.model.weight_bytes,
            fallbacks=self.fallbacks,
        )
        if self.images:
            ready.MergeFrom(self.images.facts)
            facts.weight_bytes += self.images.facts.weight_bytes
        ready.MergeFrom(facts)
        return runner, ready

    def _run_steps(
        self, runner: Runner, commands: Iterator[shard_pb2.Command], link: RouterLink
    ) -> None:
        def answer(launched: Launched) -> None:
            try:
                link.send(shard_pb2.Reply(result=launched.result()))
            except Exception as error:
                link.interrupt(error)
                raise

        # Another thread waits for the device, so that this one can launch the next step.
        waiter = ThreadPoolExecutor(1, "step-results")
        for command in commands:
            if command.HasField("adapter") and self.model.adapters:
                self.model.adapters.load(command.adapter)
                continue
            if not command.HasField("step"):
                raise ValueError("Only steps, adapters and pings may follow Start.")
            launched = runner.launch(command.step)
            if self.ranks.collectives.rank > 0:
                continue
            if self.hardware.asynchronous:
                waiter.submit(answer, launched)
            else:
                answer(launched)
        waiter.shutdown()
