"""Moves a transformers model onto a backend, keeping only this rank's share."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardline_checkpoint.layout import Piece, Projection, Role, table
from shardline_checkpoint.split import shifted, split
from shardline_shards.backends.mixture import Experts, Routes
from shardline_shards.collectives.base import Collectives
from shardline_shards.layers.mixture import RoutedExperts
from shardline_shards.models.transformers_backend.attention import Unsupported
from shardline_shards.models.transformers_backend.modules import Call, Lookup, Rowwise, chain
from shardline_shards.models.transformers_backend.placeholders import Placeholders, is_placeholder
from shardline_shards.models.transformers_backend.plan import (
    Cut,
    has_plain_experts,
    linear_shape,
    plan_cuts,
)
from shardline_shards.weights.experts import FUSED_DOWN, FUSED_UP, divide_fused, is_fused
from shardline_shards.weights.loader import Loader
from shardline_shards.weights.tensors import CheckpointTensors


class Converter:
    def __init__(
        self, loader: Loader, placeholders: Placeholders, collectives: Collectives
    ) -> None:
        self.bytes_held = 0
        self.experts: list[RoutedExperts] = []
        self._tensors, self._backend, self._format = loader.tensors, loader.backend, loader.format
        self._saved, self._collectives = placeholders, collectives

    def convert(self, model: Any) -> None:
        ranks = self._collectives.size
        cuts = plan_cuts(model, ranks, self._format.group_size) if ranks > 1 else {}
        self._convert_vocabulary(model)
        for name in [name for name, _ in model.named_modules()]:
            try:
                module = model.get_submodule(name)
            except AttributeError:  # it was part of a module that has been replaced
                continue
            if shape := linear_shape(module):
                model.set_submodule(name, self._linear(module, name, shape, cuts.get(name)))
            elif has_plain_experts(module):
                model.set_submodule(name, self._experts(module, name))
        backend = self._backend
        for name, parameter in model.named_parameters():
            _check_floats(name, parameter)
            parameter.data = parameter.data.to(backend.device, backend.activation_dtype, copy=True)
            self.bytes_held += parameter.nbytes
        for buffer in model.buffers():  # these keep their precision, and may be mapped files too
            buffer.data = buffer.data.to(backend.device, copy=True)

    def _convert_vocabulary(self, model: Any) -> None:
        """Split the head and the embedding, unless one does more than its plain kind."""
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        backend, collectives, matrix = self._backend, self._collectives, None
        names = {module: name for name, module in model.named_modules()}
        if shape := linear_shape(head):
            matrix, shares = self._split_table(head, names[head], "head", *shape)
            gather = partial(collectives.gather_columns, shares=shares)
            product = partial(backend.linear, matrix=matrix)
            model.set_output_embeddings(Rowwise(chain([product, gather]), backend))
        if type(embedding) is nn.Embedding:
            apart = matrix is None or f"{names[head]}.weight" in self._saved.matrices
            if apart or embedding.weight is not head.weight:
                size = embedding.weight.shape
                matrix, shares = self._split_table(embedding, names[embedding], "embedding", *size)
            look_up = partial(backend.embed, table=matrix, first_id=shares[collectives.rank].start)
            model.set_input_embeddings(Lookup(chain([look_up, collectives.sum]), backend))

    def _split_table(
        self, module: nn.Module, name: str, role: Role, tokens: int, width: int
    ) -> tuple[Any, list[range]]:
        shares = split(tokens, self._collectives.size)
        tensors, name = self._source(module, name)
        own = table(name, tokens, width, shares[self._collectives.rank], role)
        biased = getattr(module, "bias", None) is not None
        return self._load(tensors, replace(own, biased=biased)), shares

    def _source(self, module: Any, name: str) -> tuple[CheckpointTensors, str]:
        """Where a module's matrix is, and under what name."""
        if saved := self._saved.matrices.get(f"{name}.weight"):
            return self._tensors, saved[0]
        _check_floats(name, module.weight)
        return CheckpointTensors.of(module.state_dict(prefix=f"{name}.")), name

    def _linear(
        self, module: nn.Module, name: str, shape: tuple[int, int], cut: Cut | None
    ) -> nn.Module:
        rows, columns = map(range, shape)
        before: list[Callable[[Tensor], Tensor]] = []
        after: list[Callable[[Tensor], Tensor]] = []
        if cut and cut.axis == "rows":
            rows = cut.shares[self._collectives.rank]
            if not cut.paired:
                after = [partial(self._collectives.gather_columns, shares=cut.shares)]
        elif cut:
            columns, after = cut.shares[self._collectives.rank], [self._collectives.sum]
            if not cut.paired:
                before = [lambda x: x.narrow(1, columns.start, len(columns)).contiguous()]
        tensors, name = self._source(module, name)
        projection = Projection(
            (Piece(name, shape[0], rows),),
            shape[1],
            columns,
            biased=module.bias is not None,
            role="layer",
            transposed=isinstance(module, Conv1D),
        )
        matrix = self._load(tensors, projection)
        product = partial(self._backend.linear, matrix=matrix)
        return Rowwise(chain([*before, product, *after]), self._backend)

    def _experts(self, module: Any, name: str) -> nn.Module:
        count, width, inner = module.down_proj.shape
        own = split(inner, self._collectives.size, self._format.group_size)[self._collectives.rank]
        tensors, ups, down = self._expert_sources(module, name)
        halves = [(2 * inner, own), (2 * inner, shifted(own, inner))]
        ups, halves = (ups * 2, halves) if len(ups) == 1 else (ups, [(inner, own)] * 2)

        def expert(i: int) -> tuple[Any, Any]:
            pieces = tuple(Piece(up.format(i), *half) for up, half in zip(ups, halves, strict=True))
            first = Projection(pieces, width, range(width), gated=True, role="layer")
            whole = (Piece(down.format(i), width, range(width)),)
            second = Projection(whole, inner, own, role="layer")
            return self._load(tensors, first), self._load(tensors, second)

        firsts, seconds = zip(*map(expert, range(count)), strict=True)
        experts = RoutedExperts(self._backend, Experts(firsts, seconds, "silu"), width)
        self.experts.append(experts)
        collectives = self._collectives

        def run(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            routes = Routes(top_k_index.int().contiguous(), top_k_weights.float().contiguous())
            return collectives.sum(experts(hidden_states.contiguous(), routes))

        return Call(run)

    def _expert_sources(self, module: Any, name: str) -> tuple[CheckpointTensors, list[str], str]:
        """Where the experts are, and the names of an expert's first matrices and of its last."""
        up, down = (self._saved.matrices.get(f"{name}.{part}") for part in (FUSED_UP, FUSED_DOWN))
        if up and down:
            tensors, experts = self._tensors, down[0].partition("{}")[0]
            names = [each for each in self._saved.withheld if each.startswith(experts)]
        else:
            held = {f"experts.{part}": getattr(module, part) for part in (FUSED_UP, FUSED_DOWN)}
            tensors, names = CheckpointTensors.of(held), list(held)
            up, down = [f"experts.{{}}.{FUSED_UP}"], [f"experts.{{}}.{FUSED_DOWN}"]
        for fused in filter(is_fused, names):
            divide_fused(tensors, fused, len(module.down_proj))
        return tensors, up, down[0]

    def _load(self, tensors: CheckpointTensors, projection: Projection) -> Any:
        loader = Loader(tensors, self._backend, self._format)
        matrix = loader.matrix(projection)
        self.bytes_held += loader.bytes_held
        return matrix


def _check_floats(name: str, tensor: Tensor) -> None:
    if is_placeholder(tensor):
        raise Unsupported(f"{name} shares the weights of a quantised matrix")
