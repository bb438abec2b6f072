"""The [pipelines.NAME] tables of --config: read, checked, and wired to the models' tensors."""

import ast
from collections.abc import Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from symtable import symtable
from typing import Any

from shardline_launcher.config.config_file import ConfigFile, Place, suggestion
from shardline_launcher.config.limits import queue_limits
from shardline_proto.flags import Flags, LimitFlags, ShardFlags, declared
from shardline_router.config import Function, PipelineConfig, Step
from shardline_router.signature import DATATYPES, TEXT, Signature, TensorSpec

_OF_THE_BATCHER = ("max_queue_delay_ms", "max_queued_requests", "queue_timeout", "num_replicas")
_OF_THE_PROCESS = ("step_timeout", "max_restarts")
_FLAGS = {
    name: (declared(LimitFlags) | declared(ShardFlags))[name]
    for name in ("max_concurrent_requests", "max_batch_size", *_OF_THE_BATCHER, *_OF_THE_PROCESS)
}
_BODY = ("steps", "function", "inputs", "outputs", "own_process")


class Pipelines:
    """Making one checks all that needs no model. `wire` checks the rest."""

    def __init__(self, file: ConfigFile, defaults: Flags) -> None:
        self._file = file
        self._configs = {name: self._read(name, defaults) for name in file.pipelines}
        calls = {
            name: [] if isinstance(config.body, Function) else [s.model for s in config.body]
            for name, config in self._configs.items()
        }
        try:
            self._order = [n for n in TopologicalSorter(calls).static_order() if n in calls]
        except CycleError as error:
            circle = error.args[1]
            file.refuse(("pipelines", circle[0]), f"it calls itself: {' <- '.join(circle)}")

    def wire(self, models: Mapping[str, Signature]) -> dict[str, PipelineConfig]:
        signatures = dict(models)
        for name in self._order:
            config = self._configs[name]
            if not isinstance(config.body, Function):
                wiring = _Wiring(self._file, ("pipelines", name), config.body, signatures)
                config = replace(config, body=wiring.steps, signature=wiring.signature())
                if config.limits.max_batch_size and not config.signature.has_rows:
                    self._file.refuse(("pipelines", name), "a step has no batch axis to batch on")
            self._configs[name], signatures[name] = config, config.signature
        return self._configs

    def _read(self, name: str, defaults: Flags) -> PipelineConfig:
        file, place = self._file, ("pipelines", name)
        keys, values = file.keys(place, [*_FLAGS, *_BODY]), file.flags(place, _FLAGS, _BODY)
        apart = "own_process" in keys and file.value(keys["own_process"], bool, "true or false")
        for key in () if apart else keys.keys() & _OF_THE_PROCESS:
            file.refuse(keys[key], "it applies only with `own-process = true`")
        if apart and "steps" in keys:
            file.refuse(keys["own_process"], "only a `function` can have a process of its own")
        for key in () if apart or "max_batch_size" in keys else keys.keys() & _OF_THE_BATCHER:
            file.refuse(keys[key], "without a max-batch-size a pipeline has no queue of its own")
        if ("steps" in keys) == ("function" in keys):
            file.refuse(place, "it needs either `steps` or a `function`")
        body: tuple[Step, ...] | Function
        if "steps" in keys:
            if "inputs" in keys:
                file.refuse(keys["inputs"], "with `steps`, the inputs are what no step gives")
            if not (steps := file.value(keys["steps"], list, "a list of tables")):
                file.refuse(keys["steps"], "it needs at least one step")
            body = tuple(self._step((*keys["steps"], index)) for index in range(len(steps)))
            signature = Signature({}, {})
        else:
            body = self._function(keys["function"], may_block=apart)
            signature = Signature(*(self._specs((*place, side)) for side in ("inputs", "outputs")))
        replicas = values.pop("num_replicas", 1)
        own = {key: values.pop(key, getattr(defaults.shards, key)) for key in _OF_THE_PROCESS}
        limits = queue_limits(replace(replace(defaults.limits, max_batch_size=None), **values))
        return PipelineConfig(
            body=body,
            signature=signature,
            limits=limits,
            replicas=replicas,
            process=ShardFlags(**own) if apart else None,
        )

    def _step(self, place: Place) -> Step:
        file = self._file
        keys = file.keys(place, ("model", "input_map", "output_map", "parameters"))
        served = [*file.models, *file.pipelines]
        model = file.value((*place, "model"), str, "the name of a model or a pipeline")
        if model not in served:
            file.refuse(keys["model"], f"there is no `{model}`. {suggestion(model, served)}")
        inputs, outputs = (
            {key: file.value((*at, key), str, "a tensor's name") for key in file.table(at)}
            for at in (keys.get(side, (*place, side)) for side in ("input_map", "output_map"))
        )
        table = file.table((*place, "parameters"))
        parameters = {key.replace("-", "_"): value for key, value in table.items()}
        return Step(model=model, input_map=inputs, output_map=outputs, parameters=parameters)

    def _function(self, place: Place, may_block: bool) -> Function:
        file = self._file
        where, _, name = file.value(place, str, '"FILE.py:NAME"').rpartition(":")
        if not where.endswith(".py") or not name.isidentifier():
            file.refuse(place, 'it must have the form "FILE.py:NAME"')
        path = file.beside(Path(where))
        try:
            source = ast.unparse(tree := ast.parse(path.read_bytes(), str(path)))
            names = symtable(source, str(path), "exec").get_identifiers()
        except OSError as error:
            file.refuse(place, f"cannot read {path}: {error.strerror}")
        except (SyntaxError, ValueError) as error:
            file.refuse(place, f"{path} is not valid Python: {error}")
        if name not in names:
            file.refuse(place, f"{path} has no `{name}`")
        if any(_cannot_be_called(node, name, may_block) for node in tree.body):
            file.refuse(place, f"`{name}` must be defined with `async def {name}(inputs, call)`")
        return Function(path, name)

    def _specs(self, place: Place) -> dict[str, TensorSpec]:
        if not (names := self._file.table(place)):
            self._file.refuse(place, 'a function declares its tensors, as in { text = "BYTES" }')
        return {name: self._spec((*place, name)) for name in names}

    def _spec(self, place: Place) -> TensorSpec:
        file = self._file
        datatype: Any = file.value(place, (str, dict), "a datatype, or a table with one")
        dims, binary = [], False
        if isinstance(datatype, dict):
            keys = file.keys(place, ("datatype", "dims", "binary"))
            if "dims" in keys:
                dims = file.value(keys["dims"], list, "a list of sizes")
            binary = "binary" in keys and file.value(keys["binary"], bool, "true or false")
            datatype = file.value((*place, "datatype"), str, "a datatype")
        if datatype not in DATATYPES:
            file.refuse(place, f"the datatypes are {', '.join(DATATYPES)}, and not {datatype!r}")
        if any(type(size) is not int or (size < 1 and size != -1) for size in dims):
            file.refuse((*place, "dims"), "each size must be above 0, or -1 for any")
        if binary and datatype != TEXT:
            file.refuse((*place, "binary"), f"it applies only to {TEXT}")
        return TensorSpec(datatype, tuple(dims), binary=binary)


def _cannot_be_called(node: ast.stmt, name: str, may_block: bool) -> bool:
    """Whether it defines that function wrongly. A decorator may make anything of one."""
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return False
    if node.name != name or node.decorator_list:
        return False
    most = len(node.args.posonlyargs) + len(node.args.args)
    takes_two = most - len(node.args.defaults) <= 2 and (most >= 2 or node.args.vararg)
    return (isinstance(node, ast.FunctionDef) and not may_block) or not takes_two


class _Wiring:
    """Fills in the steps' maps: a tensor that is not mapped keeps its name."""

    def __init__(
        self,
        file: ConfigFile,
        place: Place,
        steps: tuple[Step, ...],
        signatures: Mapping[str, Signature],
    ) -> None:
        self._file = file
        self._place = place
        self._signatures = signatures
        self.steps = tuple(self._filled(index, step) for index, step in enumerate(steps))
        self._sources: dict[str, int] = {}  # the step that gives each tensor
        self._given: dict[str, TensorSpec] = {}
        for index, step in enumerate(self.steps):
            for theirs, ours in step.output_map.items():
                if ours in self._sources:
                    self._refuse(index, f"`{ours}` is given twice: rename one in an output-map")
                self._sources[ours] = index
                self._given[ours] = signatures[step.model].outputs[theirs]

    def signature(self) -> Signature:
        taken: dict[str, TensorSpec] = {}
        for index, step in enumerate(self.steps):
            for theirs, ours in step.input_map.items():
                wanted = self._signatures[step.model].inputs[theirs]._replace(optional=False)
                there = taken.setdefault(ours, self._given.get(ours, wanted))
                if there.datatype != wanted.datatype or not wanted.admits(there.shape):
                    self._refuse(index, f"`{ours}` is {there}, and {step.model} takes {wanted}")
        self._check_order()
        inputs = {name: spec for name, spec in taken.items() if name not in self._given}
        return Signature(inputs, {name: self._given[name] for name in self._outputs(taken)})

    def _filled(self, index: int, step: Step) -> Step:
        inputs, outputs = self._signatures[step.model]
        for mapped, specs in ((step.input_map, inputs), (step.output_map, outputs)):
            for name in mapped.keys() - specs.keys():
                self._refuse(index, f"{step.model} has no `{name}` there, only {', '.join(specs)}")
        needed = {name: name for name, spec in inputs.items() if not spec.optional}
        return replace(
            step,
            input_map={**needed, **step.input_map},
            output_map={name: step.output_map.get(name, name) for name in outputs},
        )

    def _check_order(self) -> None:
        needs = {
            index: [self._sources[name] for name in step.input_map.values() if name in self._given]
            for index, step in enumerate(self.steps)
        }
        try:
            TopologicalSorter(needs).prepare()
        except CycleError as error:
            self._refuse(error.args[1][0], "it waits for its own output: rename it in a map")

    def _outputs(self, taken: Mapping[str, TensorSpec]) -> list[str]:
        """Those that are listed, or else those that no step takes."""
        place = (*self._place, "outputs")
        if "outputs" not in self._file.table(self._place):
            return [name for name in self._given if name not in taken]
        names: list[str] = self._file.value(place, list, "a list of tensors' names")
        if not names or any(not isinstance(name, str) or name not in self._given for name in names):
            self._file.refuse(place, f"it must list some of {', '.join(self._given)}")
        return names

    def _refuse(self, index: int, message: str) -> None:
        self._file.refuse((*self._place, "steps", index), message)
