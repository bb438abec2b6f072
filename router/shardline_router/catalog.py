"""Every model and pipeline of one router: built from the config, run, and stopped in order."""

import asyncio
import gc
import logging
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from shardline_router.api.context import Context
from shardline_router.api.generating_model import GeneratingModel
from shardline_router.api.site import Site
from shardline_router.config import EncoderConfig, GeneratorConfig, RouterConfig, ServedModel
from shardline_router.dispatcher import DRAINING
from shardline_router.generator import Generator
from shardline_router.inference.encoder import Encoder
from shardline_router.inference.model import RowModel, Telemetry
from shardline_router.inference.pipeline import Pipeline
from shardline_router.inference.statistics import Statistics
from shardline_router.shard_link import Supervisor
from shardline_router.shard_loop import CannotServe
from shardline_router.telemetry.instruments import Registry
from shardline_router.telemetry.journal import Journal
from shardline_router.telemetry.metrics import Series
from shardline_router.text.codec import Codec
from shardline_router.text.rows import RowTokenizer

log = logging.getLogger(__name__)

T = TypeVar("T")
Run = Callable[[], Coroutine[Any, Any, None]]


class Catalog:
    """`supervisors` has one for each replica, model after model."""

    def __init__(
        self, config: RouterConfig, supervisors: Sequence[Supervisor], journal: Journal
    ) -> None:
        registry = Registry()
        self.site = Site(config.api, registry.render)
        self._generators: list[Generator] = []
        self._row_models: list[RowModel] = []
        self._runs: list[tuple[Run, asyncio.Event]] = []  # each with the sign that it is ready
        self._loading = asyncio.Lock()  # transformers' lazy imports are not safe in two threads

        def telemetry(name: str, labelled: bool = True) -> Telemetry:
            return Telemetry(journal, Series(registry, **{"model": name} if labelled else {}))

        remaining = iter(supervisors)
        for name, model in config.models.items():
            own = list(islice(remaining, len(model.shard_addresses)))
            self.site.checkpoints[name] = model.model
            if isinstance(model, EncoderConfig):
                self._add_encoder(name, model, own, telemetry(name))
            else:  # alone, its series are exactly TGI's
                self._add_generator(name, model, own, telemetry(name, len(config.models) > 1))
        for name, pipeline in config.pipelines.items():
            self._add(Pipeline(name, pipeline, self.site.models, telemetry(name)))

    async def run(self) -> None:
        """Serve until cancelled, or raise CannotServe in an exception group."""
        async with asyncio.TaskGroup() as tasks:
            for run, _ in self._runs:
                tasks.create_task(run())
            for _, ready in self._runs:
                await ready.wait()
            log.info("Connected")  # TGI's word for ready, which start-up scripts wait for

    async def drain(self) -> None:
        """Pipelines end first, since they may yet call a generator."""
        for model in self._row_models:
            model.refusal = DRAINING
        for generator in self._generators:
            generator.dispatcher.refusal = DRAINING
        for model in self._row_models:
            if isinstance(model, Pipeline):
                await model.drained()
        await asyncio.gather(
            *(model.drained() for model in self._row_models),
            *(generator.dispatcher.drain() for generator in self._generators),
        )

    def close(self, reason: str) -> None:
        for model in self._row_models:
            model.close(reason)
        for generator in self._generators:
            generator.dispatcher.close(reason)

    def _add(self, model: RowModel) -> None:
        self.site.models[model.name] = model
        self._row_models.append(model)

    def _add_encoder(
        self, name: str, config: EncoderConfig, supervisors: list[Supervisor], telemetry: Telemetry
    ) -> None:
        self._add(encoder := Encoder(name, config, self.site.workers, telemetry))
        tokenizer = asyncio.create_task(self._load(config.model, partial(RowTokenizer, config)))
        self._runs.append((partial(encoder.run, supervisors, tokenizer), encoder.ready))

    def _add_generator(
        self,
        name: str,
        config: GeneratorConfig,
        supervisors: list[Supervisor],
        telemetry: Telemetry,
    ) -> None:
        site, served = self.site, config.model
        generator = Generator(
            config.limits, config.engine, config.shard_addresses, served.name, *telemetry
        )
        codec = asyncio.create_task(self._load(served, partial(Codec.load, served)))
        statistics = Statistics()
        generator.recorder.listeners += statistics.count, statistics.count_as_batch
        site.contexts[name] = Context(served, site.api, site.workers, generator, codec)
        site.models[name] = GeneratingModel(name, site.contexts[name], statistics)
        self._generators.append(generator)
        self._runs.append((partial(generator.run, supervisors, codec), generator.ready))

    async def _load(self, model: ServedModel, load: Callable[[], T]) -> T:
        try:
            async with self._loading:
                loaded = await asyncio.to_thread(load)
        except Exception as error:
            raise CannotServe(f"the tokenizer of {model.id} did not load: {error}") from error
        gc.freeze()  # or every full collection would walk the imported libraries, and pause streams
        return loaded
