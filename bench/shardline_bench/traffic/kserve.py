"""KServe v2 over HTTP, as Triton and Shardline serve it."""

import random
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from math import prod
from typing import Any
from urllib.parse import quote

from shardline_bench.traffic.client import Api, Statistics
from shardline_bench.traffic.prompts import Prompt
from shardline_bench.traffic.sample import LoadError, Sample

_STAGES = ("queue", "compute_input", "compute_infer", "compute_output")


class KServe(Api):
    _config: dict[str, Any]

    async def discover(self) -> None:
        self.model = self.asking.model or await self._only_model()
        self._config = {}
        with suppress(LoadError):  # an extension, which not every server has
            self._config = await self.client.read(f"{_route(self.model)}/config")

    async def statistics(self) -> Statistics:
        """An ensemble books its queueing on its steps' models, so those are read instead."""
        steps = self._config.get("ensemble_scheduling", {}).get("step", ())
        prefixes = {step["model_name"]: f"{step['model_name']}." for step in steps}
        totals: Statistics = {}
        with suppress(LoadError, LookupError):
            for model, prefix in (prefixes or {self.model: ""}).items():
                totals |= {prefix + each: await self._total(model, each) for each in _STAGES}
            totals["total"] = await self._total(self.model, "success")
        return totals

    async def _total(self, model: str, entry: str) -> tuple[int, int]:
        versions = (await self.client.read(f"{_route(model)}/stats"))["model_stats"]
        entries = [version["inference_stats"][entry] for version in versions]
        return sum(int(e["count"]) for e in entries), sum(int(e["ns"]) for e in entries)

    async def _only_model(self) -> str:
        index = await self.client.read("/v2/repository/index", "POST")
        names = list(dict.fromkeys(str(entry["name"]) for entry in index))
        if len(names) != 1:
            raise LoadError(f"choose a model with --model: the server has {names}")
        return names[0]


class Infer(KServe):
    """Text inputs take the prompts. Floats are random, and other numbers are 1."""

    can_stream = False

    async def discover(self) -> None:
        await super().discover()
        self.path = f"{_route(self.model)}/infer"
        optional = {each["name"] for each in self._config.get("input", ()) if each.get("optional")}
        inputs = (await self.client.read(_route(self.model)))["inputs"]
        if unknown := set(self.asking.shapes) - {each["name"] for each in inputs}:
            raise LoadError(f"--shape names {unknown}, and the model's inputs are {inputs}")
        wanted = [each for each in inputs if each["name"] not in optional - set(self.asking.shapes)]
        self._tensors = list(map(self._tensor, wanted or inputs[:1]))

    def body(self, prompts: Iterator[Prompt]) -> dict[str, object]:
        def filled(tensor: dict[str, Any]) -> dict[str, Any]:
            if tensor["datatype"] != "BYTES":
                return tensor
            return tensor | {"data": list(map(_text, islice(prompts, prod(tensor["shape"]))))}

        inputs = list(map(filled, self._tensors))
        return {"inputs": inputs, "parameters": {"binary_data_output": True}}

    def _tensor(self, spec: dict[str, Any]) -> dict[str, Any]:
        name, datatype, shape = spec["name"], spec["datatype"], list(spec["shape"])
        is_batched = shape[:1] == [-1] and self._config.get("max_batch_size", 1) > 0
        rows = [self.asking.rows] if is_batched else []
        if not rows and self.asking.rows > 1:
            raise LoadError(f"the input {name!r} has no batch axis, so --rows must be 1")
        rest = self.asking.shapes.get(name, shape[len(rows) :])
        if -1 in rest and datatype != "BYTES":
            raise LoadError(f"the input {name!r} has shape {shape}: give --shape {name}:SIZES")
        shape = rows + [abs(size) for size in rest]
        data: list[object] = [True if datatype == "BOOL" else 1] * prod(shape)
        if "FP" in datatype:
            data = [round(random.random(), 3) for _ in data]
        return {"name": name, "datatype": datatype, "shape": shape, "data": data}


class Generate(KServe):
    async def discover(self) -> None:
        await super().discover()
        self.path = f"{_route(self.model)}/generate" + "_stream" * self.asking.stream

    def body(self, prompts: Iterator[Prompt]) -> dict[str, object]:
        prompt, asking = next(prompts), self.asking
        options = {"max_tokens": prompt.max_tokens or asking.max_tokens, "stream": asking.stream}
        options |= {"ignore_eos": True} if asking.ignore_eos else {}
        return {"text_input": _text(prompt), "parameters": options}

    def take(self, message: Any, sample: Sample) -> bool:
        return "text_output" in message


def _route(model: str) -> str:
    return f"/v2/models/{quote(model)}"


def _text(prompt: Prompt) -> str:
    if not isinstance(prompt.content, str):
        raise LoadError("KServe takes prompts as text, not as messages or token ids")
    return prompt.content
