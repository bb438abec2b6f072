"""All that one server offers: its models by name, and what their routes share."""

import asyncio
from collections.abc import Callable
from copy import copy

from shardline_router.api.adapters import BASE_NAMES, no_such_adapter
from shardline_router.api.context import Context
from shardline_router.config import ApiConfig, ServedModel
from shardline_router.http.body import given
from shardline_router.http.keys import ApiKeys
from shardline_router.http.wire import HttpError
from shardline_router.inference.model import Model
from shardline_router.scheduling.accounts import Key
from shardline_router.workers import Workers


class ModelRegistry:
    def __init__(self, api: ApiConfig, render_metrics: Callable[[], bytes]) -> None:
        self.api = api
        self.render_metrics = render_metrics
        self.workers = Workers(api.validation_workers)
        self.models: dict[str, Model] = {}
        self.checkpoints: dict[str, ServedModel] = {}  # of those that are not pipelines
        self.contexts: dict[str, Context] = {}  # of those that generate
        self.keys = ApiKeys(api.api_keys, api.named_keys)
        self.changing_adapters = asyncio.Lock()
        self.changing_weights = asyncio.Lock()
        self._whole = self  # with the models that a key may not use

    def configure(self, api: ApiConfig) -> None:
        self.api = api
        self.keys.replace(api.api_keys, api.named_keys)
        for context in self.contexts.values():
            context.api = api

    def seen_by(self, key: Key) -> "ModelRegistry":
        """With only the models that the key may use. A pipeline's steps may use any."""
        if key is None or (allowed := key.config.models) is None:
            return self
        view = copy(self)
        view.models = {name: each for name, each in self.models.items() if name in allowed}
        view.contexts = {name: each for name, each in self.contexts.items() if name in allowed}
        return view

    @property
    def unready_reason(self) -> str | None:
        return next(filter(None, (model.unready_reason for model in self.models.values())), None)

    def find(self, name: str) -> Model:
        """By its name here, or by a name or the id of its checkpoint."""
        if model := self._look_up(name):
            return model
        raise self._not_found(name)

    def choose(self, name: object, task: str, suits: Callable[[Model], bool]) -> Model:
        """For a route of one task. Clients send any name, so the only model answers to all."""
        model = self._look_up(name) if isinstance(name, str) else None
        models = [model for model in self.models.values() if suits(model)]
        if not models:
            raise HttpError(404, "model_not_found", f"this server has no model for {task}")
        if model is None:
            if isinstance(name, str) and len(models) > 1:
                raise self._not_found(name)
            return models[0]
        if model not in models:
            others = ", ".join(each.name for each in models)
            raise HttpError(404, "model_not_found", f"{model.name} is not for {task}: use {others}")
        return model

    def context(self, name: object, adapter: object = None) -> Context:
        """`name` may be an adapter's. With adapters, a wrong name must not get the base."""
        if isinstance(adapter, str) and adapter and adapter not in BASE_NAMES:
            context = self.base_of(adapter) or self.context(name)
            return context.with_adapter(adapter) if context.adapters else context
        if isinstance(name, str) and name and (base := self.base_of(name)):
            return base.with_adapter(name)
        model = self.choose(name, "generation", lambda model: model.name in self.contexts)
        context = self.contexts[model.name]
        is_named = isinstance(name, str) and name not in ("", *BASE_NAMES)
        if context.adapters and is_named and not self.names_a_model(str(name)):
            raise no_such_adapter(str(name))
        return context

    def names_a_model(self, name: str) -> bool:
        return name in BASE_NAMES or self._whole._key_of(name) is not None

    def base_of(self, adapter: str) -> Context | None:
        for key, context in self._whole.contexts.items():
            if context.adapters and adapter in context.adapters:
                return self.contexts[self.find(key).name]
        return None

    def _look_up(self, name: str) -> Model | None:
        if (key := self._whole._key_of(name)) and key not in self.models:
            message = f"this API key may use only {', '.join(self.models)}. {given(name)}"
            raise HttpError(403, "model_not_allowed", message)
        return self.models[key] if key else None

    def _key_of(self, name: str) -> str | None:
        if name in self.models:
            return name
        for key, checkpoint in self.checkpoints.items():
            if name in (checkpoint.name, checkpoint.id, *checkpoint.served_model_alias):
                return key
        return None

    def _not_found(self, name: str) -> HttpError:
        served = ", ".join(self.models)
        return HttpError(404, "model_not_found", f"this server has {served}. {given(name)}")
