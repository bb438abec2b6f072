"""Moves a transformers model onto a backend, keeping only this rank's share."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardline_checkpoint.formats.base import WeightFormat
from shardline_checkpoint.layout import Piece, Projection, table
from shardline_checkpoint.split import shifted, split
from shardline_shards.backends.base import AnyBackend
from shardline_shards.collectives.base import Collectives
from shardline_shards.layers.gather import gather_columns
from shardline_shards.layers.mlp import Mlp, mix
from shardline_shards.models.transformers_backend.modules import Call, Lookup, Rowwise, chain
from shardline_shards.models.transformers_backend.plan import Cut, linear_shape, plan_cuts
from shardline_shards.weights.loader import Loader
from shardline_shards.weights.tensors import CheckpointTensors

# transformers' marks of a mixture whose experts are plain gated MLPs, and their values there.
_PLAIN_EXPERTS = {
    "has_gate": True,
    "has_bias": False,
    "is_transposed": False,
    "is_concatenated": True,
}


class Converter:
    def __init__(self, backend: AnyBackend, collectives: Collectives, form: WeightFormat) -> None:
        self.bytes_held = 0
        self._backend, self._collectives, self._format = backend, collectives, form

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
            elif _has_plain_experts(module):
                model.set_submodule(name, self._experts(module, name))
        backend = self._backend
        for parameter in model.parameters():
            parameter.data = parameter.data.to(backend.device, backend.activation_dtype, copy=True)
            self.bytes_held += parameter.nbytes
        model.to(backend.device)  # its buffers, which keep their precision

    def _convert_vocabulary(self, model: Any) -> None:
        """Split the head and the embedding, unless one does more than its plain kind."""
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        backend, collectives, matrix = self._backend, self._collectives, None
        if shape := linear_shape(head):
            matrix, shares = self._split_table(head, *shape)
            gather = partial(gather_columns, shares=shares, collectives=collectives)
            product = partial(backend.linear, matrix=matrix)
            model.set_output_embeddings(Rowwise(chain([product, gather]), backend))
        if type(embedding) is nn.Embedding:
            if matrix is None or embedding.weight is not head.weight:
                matrix, shares = self._split_table(embedding, *embedding.weight.shape)
            look_up = partial(backend.embed, table=matrix, first_id=shares[collectives.rank].start)
            model.set_input_embeddings(Lookup(chain([look_up, collectives.sum]), backend))

    def _split_table(self, module: nn.Module, tokens: int, width: int) -> tuple[Any, list[range]]:
        shares, tensors = split(tokens, self._collectives.size), module.state_dict(prefix="table.")
        own = table("table", tokens, width, shares[self._collectives.rank])
        return self._load(tensors, replace(own, biased="table.bias" in tensors)), shares

    def _linear(
        self, module: nn.Module, name: str, shape: tuple[int, int], cut: Cut | None
    ) -> nn.Module:
        rows, columns = map(range, shape)
        before: list[Callable[[Tensor], Tensor]] = []
        after: list[Callable[[Tensor], Tensor]] = []
        if cut and cut.axis == "rows":
            rows = cut.shares[self._collectives.rank]
            if not cut.paired:
                after = [partial(gather_columns, shares=cut.shares, collectives=self._collectives)]
        elif cut:
            columns, after = cut.shares[self._collectives.rank], [self._collectives.sum]
            if not cut.paired:
                before = [lambda x: x.narrow(1, columns.start, len(columns)).contiguous()]
        projection = Projection(
            (Piece(name, shape[0], rows),),
            shape[1],
            columns,
            biased=module.bias is not None,
            role="layer",
            transposed=isinstance(module, Conv1D),
        )
        matrix = self._load(module.state_dict(prefix=f"{name}."), projection)
        product = partial(self._backend.linear, matrix=matrix)
        return Rowwise(chain([*before, product, *after]), self._backend)

    def _experts(self, module: Any, name: str) -> nn.Module:
        _, width, inner = module.down_proj.shape
        own = split(inner, self._collectives.size, self._format.group_size)[self._collectives.rank]
        halves = (Piece(name, 2 * inner, own), Piece(name, 2 * inner, shifted(own, inner)))
        up = Projection(halves, width, range(width), gated=True, role="layer")
        down = Projection((Piece(name, width, range(width)),), inner, own, role="layer")
        experts = [
            Mlp(
                self._backend,
                self._load({f"{name}.weight": up_weight}, up),
                self._load({f"{name}.weight": down_weight}, down),
                "silu",
            )
            for up_weight, down_weight in zip(module.gate_up_proj, module.down_proj, strict=True)
        ]
        collectives = self._collectives

        def run(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            return collectives.sum(mix(hidden_states, experts, top_k_index, top_k_weights))

        return Call(run)

    def _load(self, tensors: dict[str, Tensor], projection: Projection) -> Any:
        loader = Loader(CheckpointTensors.of(tensors), self._backend, self._format)
        matrix = loader.matrix(projection)
        self.bytes_held += loader.bytes_held
        return matrix


def _has_plain_experts(module: Any) -> bool:
    return (
        all(getattr(module, mark, None) is value for mark, value in _PLAIN_EXPERTS.items())
        and not getattr(module, "has_post_expert_norm", False)
        and module._apply_gate.__name__ == "_default_apply_gate"
        and "SiLU" in type(module.act_fn).__name__
    )
