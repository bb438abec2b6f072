"""A gated delta-net or Mamba-2 layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardline_checkpoint.blocks.recurrence import RecurrenceLayout
from shardline_checkpoint.split import as_slice
from shardline_shards.backends.recurrence import GatedNorm, Recurrence
from shardline_shards.inputs.batch import Batch
from shardline_shards.models.blocks.base import Builder, RecurrentBlock


class RecurrenceBlock(RecurrentBlock):
    def __init__(self, layout: RecurrenceLayout, builder: Builder) -> None:
        spec, share, hold = layout.spec, layout.share, builder.loader.hold

        def saved(name: str, *shape: int, is_there: bool = True) -> Tensor:
            name = f"{builder.prefix}{spec.module}.{name}"
            return (
                builder.loader.tensors.view(name, *shape).float()
                if is_there
                else torch.zeros(shape)
            )

        self._backend, self._collectives = builder.backend, builder.collectives
        self._inputs, self._out = builder.matrix(layout.inputs), builder.matrix(layout.out)
        heads, channels, count = as_slice(share.heads), list(layout.channels), spec.channel_count
        self._layer = Recurrence(
            delta_rule=spec.delta_rule,
            heads=len(share.heads),
            groups=len(share.kv_heads),
            key_size=spec.key_size,
            value_size=spec.value_size,
            filter=hold(saved("conv1d.weight", count, 1, spec.taps)[channels, 0].T),
            filter_bias=hold(saved("conv1d.bias", count, is_there=spec.filter_bias)[channels]),
            # In float32, exp would round differently on each processor.
            rate=hold(-saved("A_log", spec.heads)[heads].double().exp().float()),
            step_bias=hold(saved("dt_bias", spec.heads)[heads]),
            skip=hold(saved("D", spec.heads, is_there=not spec.delta_rule)[heads]),
            step_limits=spec.step_limits,
        )
        self.state_shapes = self._layer.state_shapes
        size, width = spec.value_size, spec.heads * spec.value_size
        if spec.delta_rule:  # each head alone, and all with one weight
            weight, group_size = saved("norm.weight", size).repeat(spec.heads), size
        else:
            weight, group_size = saved("norm.weight", width), width // spec.groups
        self._gathered = layout.out.gathered  # before the norm, whose groups may span ranks
        spans_ranks = not spec.delta_rule and builder.collectives.size > spec.groups
        self._shares_groups = spans_ranks and not self._gathered
        self._norm = GatedNorm(
            weight=hold(weight[as_slice(layout.out.columns)]),
            eps=builder.spec.norm_eps,
            group_size=group_size,
            gate_first=not spec.delta_rule,
            group=share.kv_heads.start if self._shares_groups else 0,
            groups=spec.groups if self._shares_groups else 1,
        )

    def bind(self, cache_group: int, pools: Sequence[Tensor]) -> None:
        self._cache_group, self._pools = cache_group, pools

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        backend, squares = self._backend, None
        inputs = backend.linear(x, self._inputs)
        y = backend.recur(inputs, self._pools, batch, self._cache_group, self._layer)
        if shares := self._gathered:  # the inputs begin with the gates
            y, inputs = (self._collectives.gather_columns(each, shares) for each in (y, inputs))
        if self._shares_groups:
            squares = self._collectives.sum(backend.group_squares(y, inputs, self._norm))
        return backend.linear(backend.gated_norm(y, inputs, self._norm, squares), self._out)
