"""The one native decoder. A family is a spec; nothing here names one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shardline_checkpoint.families.rope import Rope
from shardline_checkpoint.families.spec import DecoderSpec, LayerSpec
from shardline_checkpoint.layout import LayerLayout, Layout
from shardline_shards.backends.base import Attention, Norm, Rotary
from shardline_shards.collectives.base import Collectives
from shardline_shards.inputs.batch import Batch
from shardline_shards.layers.cache import Caches
from shardline_shards.layers.gather import gather_columns
from shardline_shards.layers.mlp import Mixture, Mlp
from shardline_shards.models.base import Model
from shardline_shards.weights.loader import Loader


@dataclass(slots=True, kw_only=True)
class _Layer:
    attention_norm: Norm
    qkv: Any
    attention: Attention
    out: Any
    after_attention: Norm | None
    mlp_norm: Norm
    mlp: Mlp | Mixture
    after_mlp: Norm | None


class Decoder(Model):
    impl = "native"
    bit_exact = True

    def __init__(self, spec: DecoderSpec, loader: Loader, collectives: Collectives) -> None:
        self._spec, self._backend, self._collectives = spec, loader.backend, collectives
        layout = Layout(spec, collectives.rank, collectives.size, loader.format.group_size)
        self._vocabulary = layout.vocabulary
        # The largest matrices go first, while there is most room for the copy that loading makes.
        self._embedding, self._head = loader.embedding_and_head(
            layout.embedding, layout.head, spec.tied
        )
        self._positions = loader.matrix(layout.positions) if layout.positions else None
        builder = _Builder(spec, layout, loader)
        self._layers = [
            builder.layer(*pair) for pair in zip(spec.layers, layout.layers, strict=True)
        ]
        self._final_norm = builder.reading_norm(spec.names.final_norm)

        self.vocab_size = spec.vocab_size
        self.weight_bytes = loader.bytes_held
        self._caches = Caches(self._backend, (layer.attention for layer in self._layers))
        self.cache_groups = self._caches.groups
        self.replayable = all(layer.experts is None for layer in spec.layers)

    def allocate(self, blocks: Sequence[int], max_positions: int) -> None:
        self._caches.allocate(blocks)
        ropes = [layer.rope for layer in self._spec.layers]
        tables = {r: _rotary(r, max_positions, self._backend.device) for r in set(ropes) if r}
        for layer, grouped, rope in zip(self._layers, self._caches.attentions, ropes, strict=True):
            layer.attention = replace(grouped, rotary=tables[rope] if rope else None)

    def forward(self, batch: Batch) -> Tensor:
        backend, first_id = self._backend, self._vocabulary[self._collectives.rank].start
        x = self._collectives.sum(backend.embed(batch.token_ids, self._embedding, first_id))
        residual = None
        if self._positions is not None:
            residual = backend.embed(batch.positions, self._positions)
        for layer, cache in zip(self._layers, self._caches.layers, strict=True):
            x, residual = backend.add_norm(x, residual, layer.attention_norm)
            x = backend.attend(backend.linear(x, layer.qkv), cache, batch, layer.attention)
            x = self._join(backend.linear(x, layer.out), layer.after_attention)
            x, residual = backend.add_norm(x, residual, layer.mlp_norm)
            x = self._join(layer.mlp(x), layer.after_mlp)
        return backend.add_norm(x, residual, self._final_norm)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        own = self._backend.linear(hidden, self._head)
        logits = gather_columns(own, self._vocabulary, self._collectives).float()
        if (cap := self._spec.logit_cap) is None:
            return logits
        logits = logits / cap
        # torch may round an element by where it lies in a tensor; alone, a row lies the same way.
        for rows in logits.split(1) if self._backend.bit_exact else [logits]:
            rows.tanh_()
        return logits.mul_(cap)

    def _join(self, term: Tensor, norm: Norm | None) -> Tensor:
        total = self._collectives.sum(term)
        return total if norm is None else self._backend.add_norm(total, None, norm)[0]


@dataclass(frozen=True)
class _Builder:
    """Loads layers.

    A scale on the embeddings is not applied: the whole residual stream runs that much smaller.
    The norms that write to it shrink their weights to match, and those that read it their epsilon.
    That is the same function with one operation fewer, and further from float16's limit.
    """

    spec: DecoderSpec
    layout: Layout
    loader: Loader

    def layer(self, layer: LayerSpec, layout: LayerLayout) -> _Layer:
        names, prefix = self.spec.names, layout.prefix
        after = [self._writing_norm(prefix + name) for name in names.output_norms or ()]
        return _Layer(
            attention_norm=self.reading_norm(prefix + names.attention_norm),
            qkv=self.loader.matrix(layout.qkv),
            attention=self._attention(layer, prefix),
            out=self.loader.matrix(layout.out),
            after_attention=after[0] if after else None,
            mlp_norm=self.reading_norm(prefix + names.mlp_norm),
            mlp=self._mlp(layer, layout),
            after_mlp=after[1] if after else None,
        )

    def reading_norm(self, name: str) -> Norm:
        norm = self._norm(name, self.spec.width)
        return replace(norm, eps=norm.eps / self.spec.embedding_scale**2)

    def _writing_norm(self, name: str) -> Norm:
        norm = self._norm(name, self.spec.width)
        return replace(norm, weight=norm.weight / self.spec.embedding_scale)

    def _norm(self, name: str, width: int) -> Norm:
        spec = self.spec
        weight = self.loader.vector(f"{name}.weight", width) + spec.norm_offset
        bias = self.loader.vector(f"{name}.bias", width) if spec.layer_norm else None
        return Norm(weight, bias, spec.norm_eps, centered=spec.layer_norm)

    def _attention(self, layer: LayerSpec, prefix: str) -> Attention:
        spec, share = self.spec, self.layout.share
        norms = [self._norm(prefix + name, spec.head_size) for name in spec.names.head_norms or ()]
        return Attention(
            heads=len(share.heads),
            kv_heads=len(share.kv_heads),
            head_size=spec.head_size,
            scale=layer.scale,
            window=layer.window,
            soft_cap=spec.attention_cap,
            query_norm=norms[0] if norms else None,
            key_norm=norms[1] if norms else None,
        )

    def _mlp(self, layer: LayerSpec, layout: LayerLayout) -> Mlp | Mixture:
        backend, load = self.loader.backend, self.loader.matrix
        mlps = [
            Mlp(backend, load(up), load(down), self.spec.activation) for up, down in layout.mlps
        ]
        if layer.experts and layout.router:
            return Mixture(backend, load(layout.router), mlps, layer.experts)
        return mlps[0]


def _rotary(rope: Rope, positions: int, device: torch.device) -> Rotary:
    # Angles are rounded to float32, as they were in training.
    speeds = torch.tensor(rope.speeds_for(positions), dtype=torch.float32).to(device)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32, device=device), speeds)
    return Rotary(angles.cos() * rope.amplitude, angles.sin() * rope.amplitude)
