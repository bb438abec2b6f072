"""Every model and pipeline of one router: built from the config, and run."""

import asyncio
import gc
import logging
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from shardline_router.api.context import Context
from shardline_router.api.registry import ModelRegistry
from shardline_router.api.text_to_text import TextToTextModel
from shardline_router.chat.codec import Codec
from shardline_router.config import EncoderConfig, GeneratorConfig, RouterConfig, ServedModel
from shardline_router.engine.engine import Engine
from shardline_router.engine.lifecycle import Lifecycle
from shardline_router.errors import CannotServe
from shardline_router.inference.encoder import Encoder
from shardline_router.inference.model import RowModel
from shardline_router.inference.pipeline import Pipeline
from shardline_router.inference.statistics import Statistics
from shardline_router.inference.tensor_model import TensorModel
from shardline_router.inference.worker_model import WorkerModel
from shardline_router.telemetry.instruments import MetricRegistry
from shardline_router.telemetry.journal import Journal, Telemetry
from shardline_router.telemetry.metrics import Series
from shardline_router.telemetry.usage import declare_usage
from shardline_router.text.rows import RowTokenizer
from shardline_router.transport.link import Supervisor
from shardline_router.transport.outages import Outages

log = logging.getLogger(__name__)

T = TypeVar("T")
Run = Callable[[], Coroutine[Any, Any, None]]


class Catalog:
    """`supervisors` has one for each replica, model after model."""

    def __init__(
        self, config: RouterConfig, supervisors: Sequence[Supervisor], journal: Journal
    ) -> None:
        metrics = MetricRegistry()
        self.registry = ModelRegistry(config.api, metrics.render)
        self.lifecycles: list[Lifecycle[Any]] = []  # one for each model and pipeline
        self.series = Series(metrics)  # of the server as a whole
        self._set_limits: dict[str, Callable[[Mapping[str, Any]], None]] = {}
        self._runs: list[tuple[Run, asyncio.Event]] = []  # each with the sign that it is ready
        self._outages: list[Outages] = []
        self._loading = asyncio.Lock()  # transformers' lazy imports are not safe in two threads

        def telemetry(name: str, labelled: bool = True) -> Telemetry:
            return Telemetry(journal, Series(metrics, **{"model": name} if labelled else {}))

        declare_usage(self.series, lambda: self.registry.keys.accounts)
        meaning = "Lines of output that nothing read in time"
        self.series.total("shardline_dropped_lines_total", meaning, config.dropped_lines)
        remaining = iter(supervisors)
        for name, model in config.models.items():
            own = list(islice(remaining, len(model.shard_addresses)))
            self.registry.checkpoints[name] = served = model.model
            if isinstance(model, GeneratorConfig):  # alone, its series are exactly TGI's
                self._add_engine(name, model, own, telemetry(name, len(config.models) > 1))
            elif isinstance(model, EncoderConfig):
                tokenizer = asyncio.create_task(self._load(served, partial(RowTokenizer, model)))
                workers = self.registry.workers
                self._add_worker(Encoder(name, model, workers, telemetry(name), tokenizer), own)
            else:
                self._add_worker(TensorModel(name, model, telemetry(name)), own)
        for outages in self._outages:
            outages.all_models = self._outages
        for name, pipeline in config.pipelines.items():
            self._add(Pipeline(name, pipeline, self.registry.models, telemetry(name)))

    async def run(self) -> None:
        """Serve until cancelled, or raise CannotServe in an exception group."""
        async with asyncio.TaskGroup() as tasks:
            for run, _ in self._runs:
                tasks.create_task(run())
            for _, ready in self._runs:
                await ready.wait()
            log.info("Connected")  # TGI's word for ready, which start-up scripts wait for

    def resume(self) -> None:
        for context in self.registry.contexts.values():
            context.engine.control.resume()

    def set_limits(self, name: str, values: Mapping[str, Any]) -> None:
        self._set_limits[name](values)

    def _add(self, model: RowModel) -> None:
        self._set_limits[model.name] = model.set_limits
        self.registry.models[model.name] = model
        self.lifecycles.append(model)

    def _add_worker(self, model: WorkerModel[Any], supervisors: list[Supervisor]) -> None:
        self._add(model)
        self._runs.append((partial(model.run, supervisors), model.ready))
        self._outages.append(model.outages)

    def _add_engine(
        self,
        name: str,
        config: GeneratorConfig,
        supervisors: list[Supervisor],
        telemetry: Telemetry,
    ) -> None:
        registry, served = self.registry, config.model
        engine = Engine(
            config.limits, config.engine, config.shard_addresses, served.name, telemetry
        )

        async def load() -> Codec:
            if adapters := registry.contexts[name].adapters:
                await adapters.load_given(registry.names_a_model)
            return await self._load(served, partial(Codec.load, served))

        codec = asyncio.create_task(load())
        statistics = Statistics()
        engine.dispatcher.listeners += statistics.count, statistics.count_as_batch
        registry.contexts[name] = Context(served, registry.api, registry.workers, engine, codec)
        registry.models[name] = TextToTextModel(name, registry.contexts[name], statistics)
        self._set_limits[name] = engine.set_limits
        self.lifecycles.append(engine.dispatcher)
        self._runs.append((partial(engine.run, supervisors, codec), engine.ready))
        self._outages.append(engine.outages)

    async def _load(self, model: ServedModel, load: Callable[[], T]) -> T:
        try:
            async with self._loading:
                loaded = await asyncio.to_thread(load)
        except Exception as error:
            raise CannotServe(f"the tokenizer of {model.id} did not load: {error}") from error
        gc.freeze()  # or every full collection would walk the imported libraries, and pause streams
        return loaded
