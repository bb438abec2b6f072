"""All that one server offers: its models by name, and what their routes share."""

from collections.abc import Callable

from shardline_router.api.context import Context
from shardline_router.config import ApiConfig, ServedModel
from shardline_router.http.body import given
from shardline_router.http.keys import ApiKeys
from shardline_router.http.wire import HttpError
from shardline_router.inference.model import Model
from shardline_router.workers import Workers


class ModelRegistry:
    def __init__(self, api: ApiConfig, render_metrics: Callable[[], bytes]) -> None:
        self.api = api
        self.render_metrics = render_metrics
        self.workers = Workers(api.validation_workers)
        self.models: dict[str, Model] = {}
        self.checkpoints: dict[str, ServedModel] = {}  # of those that are not pipelines
        self.contexts: dict[str, Context] = {}  # of those that generate
        self.keys = ApiKeys(api.api_keys)

    @property
    def unready_reason(self) -> str | None:
        return next(filter(None, (model.unready_reason for model in self.models.values())), None)

    def find(self, name: str) -> Model:
        """By its name here, or by a name or the id of its checkpoint."""
        if name in self.models:
            return self.models[name]
        for key, checkpoint in self.checkpoints.items():
            if name in (checkpoint.name, checkpoint.id, *checkpoint.served_model_alias):
                return self.models[key]
        served = ", ".join(self.models)
        raise HttpError(404, "model_not_found", f"this server has {served}. {given(name)}")

    def choose(self, name: object, task: str, suits: Callable[[Model], bool]) -> Model:
        """For a route of one task. Clients send any name, so the only model answers to all."""
        models = [model for model in self.models.values() if suits(model)]
        if not models:
            raise HttpError(404, "model_not_found", f"this server has no model for {task}")
        if len(self.models) == 1 or not isinstance(name, str):
            return models[0]
        try:
            model = self.find(name)
        except HttpError:
            if len(models) > 1:
                raise
            return models[0]
        if model not in models:
            others = ", ".join(each.name for each in models)
            raise HttpError(404, "model_not_found", f"{model.name} is not for {task}: use {others}")
        return model

    def context(self, name: object) -> Context:
        model = self.choose(name, "generation", lambda model: model.name in self.contexts)
        return self.contexts[model.name]
