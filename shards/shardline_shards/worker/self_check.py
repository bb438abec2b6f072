"""Compares each operation of a backend with the reference, on this machine and a small input."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import sqrt
from typing import get_args

import torch
from torch import Tensor

from shardline_checkpoint.activations import ClampedSwiglu
from shardline_checkpoint.blocks.attention import Sight
from shardline_checkpoint.formats.base import FLOATS, WeightFormat
from shardline_checkpoint.formats.packed import PackedFormat
from shardline_checkpoint.packing import PackedLayout
from shardline_checkpoint.routing import Routing
from shardline_shards.backends.base import Activation, AnyBackend, Attention, Norm, Rotary
from shardline_shards.backends.lora import Delta, LoraShape
from shardline_shards.backends.mixture import Experts, Router, Routes
from shardline_shards.backends.packed import Weight
from shardline_shards.backends.recurrence import GatedNorm
from shardline_shards.backends.reference import ReferenceBackend
from shardline_shards.backends.samples import random_packed, random_recurrence
from shardline_shards.inputs.synthetic import Prompt, synthetic_batch

log = logging.getLogger(__name__)

_WIDTH = 512  # whole groups and super-groups of every layout
_ROUNDED_TOLERANCES = {torch.float8_e4m3fn: 1 / 8, torch.int8: 3 / 127}  # by activations' type
# The positions of two sequences in three steps. The first is long enough for a backend to split.
_STEPS = (
    (range(560), range(15)),  # prompts
    (range(560, 579), range(15, 16)),  # a mixed step
    (range(579, 580), range(16, 17)),  # decodes
)
# The state that each of two sequences reads, and those that its tokens write.
_STATE_STEPS = (
    ((-1, [*[-1] * 8, 2, -1, 0]), (-1, [1])),  # prompts, one with a snapshot
    ((2, [-1, 0]), (1, [1, 3])),  # from the snapshot, beside a draft
    ((0, [0]), (3, [3])),  # decodes
)


Findings = Iterator[tuple[str, str | None]]  # each operation's name, and its fault if it has one
Operations = dict[str, Callable[["_Bench"], list[Tensor]]]


def check(backend: AnyBackend, form: WeightFormat = FLOATS) -> Findings:
    """The operations of a dense model, and those on the matrices that a model in `form` has."""
    tables = form.of("embed_tokens", "embedding"), form.of("lm_head", "head")  # it may be tied
    products = {
        f"{name} product": partial(_Bench.linear, layouts=layouts)
        for name, layouts in _layouts([*form.members, *tables]).items()
    }
    lookups = {
        f"{name} lookup": partial(_Bench.embed, layouts=layouts)
        for name, layouts in _layouts(tables).items()
    }
    return _compare(backend, _OPERATIONS | products | lookups)


def check_adapters(backend: AnyBackend) -> Findings:
    return _compare(backend, {"adapters": _Bench.add_lora})


def check_mixtures(backend: AnyBackend, form: WeightFormat = FLOATS) -> Findings:
    layouts = [each for named in _layouts(form.members).values() for each in named]
    return _compare(
        backend,
        {"routing": _Bench.route, "experts": partial(_Bench.mix, layouts=layouts or [None])},
    )


def check_layouts(backend: AnyBackend, layouts: Mapping[str, PackedLayout]) -> Findings:
    for name, layout in layouts.items():
        operations: Operations = {
            f"{name} product": partial(_Bench.linear, layouts=[layout]),
            f"{name} lookup": partial(_Bench.embed, layouts=[layout]),
        }
        yield from _compare(backend, operations)


def operations_in(finding: str) -> tuple[str, ...]:
    """The backend's methods that the finding of this name depends on."""
    sample = _OPERATIONS.get(finding) or _OTHER_SAMPLES[finding.split()[-1]]
    return _METHODS[sample.func if isinstance(sample, partial) else sample]


def _layouts(forms: Iterable[WeightFormat]) -> dict[str | None, list[PackedLayout]]:
    """By the formats' names, which several may share."""
    found: dict[str | None, list[PackedLayout]] = {}
    for form in dict.fromkeys(forms):
        if isinstance(form, PackedFormat):
            found.setdefault(form.name, []).append(form.layout_for(_WIDTH))
    return found


def _compare(backend: AnyBackend, operations: Operations) -> Findings:
    reference = ReferenceBackend(torch.device("cpu"), backend.dtype, backend.cache_dtype)
    for name, operation in operations.items():
        try:
            with torch.inference_mode():
                found = operation(bench := _Bench(backend, backend.activation_dtype))
                expected = operation(_Bench(reference, backend.activation_dtype))
                fault = _difference(found, expected, bench.tolerance)
        except Exception as error:  # a kernel that does not compile can raise anything
            log.exception("The self-check could not run %s.", name)
            last_line = str(error).strip().rpartition("\n")[2]
            fault = f"raised {type(error).__name__}: {last_line}"
        yield name, fault


def _difference(found: list[Tensor], expected: list[Tensor], tolerance: float) -> str | None:
    for own, right in zip(found, expected, strict=True):
        if own.shape != right.shape:
            return f"has shape {list(own.shape)} instead of {list(right.shape)}"
        error = float((own.cpu().float() - right.float()).abs().max() / right.abs().max())
        if not error <= tolerance:  # NaN fails too
            return f"is off by {error:.2g} of its largest value, where {tolerance:.2g} is allowed"
    return None


class _Bench:
    """Runs operations on one backend. Two benches make the same random inputs."""

    def __init__(self, backend: AnyBackend, activation_dtype: torch.dtype) -> None:
        self._backend = backend
        self._activation_dtype = activation_dtype
        self._generator = torch.Generator().manual_seed(0)
        self.tolerance = max(4 * torch.finfo(backend.dtype).eps, 1e-4)

    def embed(self, layouts: Sequence[PackedLayout | None] = (None,)) -> list[Tensor]:
        tables = (self._backend.matrix(self._weight(layout, 37)) for layout in layouts)
        ids = torch.tensor([0, 10, 25, 46, 47], dtype=torch.int32, device=self._backend.device)
        return [self._backend.embed(ids, table, 10) for table in tables]

    def add_norm(self) -> list[Tensor]:
        rows = partial(self._activations, 3, _WIDTH)
        first = self._backend.add_norm(rows(), None, self._norm(_WIDTH, centered=True))
        return [*first, *self._backend.add_norm(rows(), rows(), self._norm(_WIDTH))]

    def linear(
        self,
        activation: Activation | None = None,
        gated: bool = False,
        layouts: Sequence[PackedLayout | None] = (None,),
    ) -> list[Tensor]:
        results = []
        for layout in layouts:
            matrix = self._backend.matrix(self._weight(layout, 128), self._random(128), gated=gated)
            inputs = (self._activations(rows, _WIDTH) for rows in (1, 67))
            results += [self._backend.linear(x, matrix, activation) for x in inputs]
        return results

    def attend(self, every_option: bool) -> list[Tensor]:
        size = 128 if every_option else 64
        angles = self._random(_STEPS[-1][0].stop, 32).to(self._backend.device)
        cos, sin, normed_keys = angles.cos(), angles.sin(), every_option
        if self._backend.cache_dtype.itemsize == 1:
            # Keys must be exact: two that differ in their last bit may round to different bytes.
            cos, sin, normed_keys = (2 * cos).round() / 2, (2 * sin).round() / 2, False
        attention = Attention(
            heads=3,
            kv_heads=1,
            head_size=size,
            scale=size**-0.5,
            rotary=Rotary(cos, sin),
            window=40 if every_option else None,
            soft_cap=2.0 if every_option else None,
            query_norm=self._norm(size) if every_option else None,
            key_norm=self._norm(size) if normed_keys else None,
        )
        return self._attend(attention)

    def attend_otherwise(self, latent: bool) -> list[Tensor]:
        """With sinks, gains and chunks; and over latents, or else with a norm on the values."""
        device, is_exact = self._backend.device, self._backend.cache_dtype.itemsize == 1
        turns = (self._random(2, _STEPS[-1][0].stop, 8) / 2).round().to(device)
        attention = Attention(
            heads=2,
            kv_heads=1,
            head_size=80 if latent else 64,
            scale=0.1,
            rotary=Rotary(*turns),
            window=100,
            chunked=True,
            key_norm=None if is_exact else self._norm(64),
            value_norm=None if is_exact or latent else self._norm(64),
            query_gains=1 + self._random(len(turns[0])).to(device) / 8,
            sinks=self._random(2).to(device) + 3,
            latent=64 * latent,
        )
        return self._attend(attention)

    def attend_to_spans(self) -> list[Tensor]:
        """With a bias. Each sequence begins with a span of 12 tokens."""
        bias = self._random(2, 41).to(self._backend.device)
        sights = get_args(Sight)[1:]
        attentions = (Attention(2, 1, 64, 0.1, sees=each, distance_bias=bias) for each in sights)
        steps = (range(30), range(15)), (range(30, 31), range(15, 16))
        return [y for each in attentions for y in self._attend(each, steps, span_end=12)]

    def by_head(self) -> list[Tensor]:
        backend = self._backend
        matrices = backend.head_matrices(self._random(3, 40, 64) / 8)
        y = backend.multiply(backend.linear_by_head(self._activations(5, 192), matrices), 1.5)
        return [backend.multiply(y, self._activations(5, 120))]

    def soft_cap(self) -> list[Tensor]:
        return [self._backend.soft_cap(self._random(2, 37).to(self._backend.device) * 30, 30.0)]

    def reduce(self) -> list[Tensor]:
        """The weights of the threshold add up exactly, so no rounding can move it."""
        reductions, device = self._backend.reductions, self._backend.device
        x, shares = (self._random(2, 5000) * 3).to(device), torch.tensor([[0.1], [0.9]])
        weights = x.abs().round() / 2**14
        return [
            *(each(x) for each in (reductions.softmax, reductions.log_softmax, reductions.total)),
            reductions.threshold(x, weights, shares.to(device)),
        ]

    def _attend(
        self, attention: Attention, steps: Sequence[tuple[range, range]] = _STEPS, span_end: int = 0
    ) -> list[Tensor]:
        width = -(-steps[-1][0].stop // self._backend.block_size)
        tables = torch.randperm(2 * width, generator=self._generator).view(2, width).tolist()
        cache = self._backend.cache(2 * width, 1, attention.head_size, not attention.latent)
        results = []
        for spans in steps:
            pairs = zip(spans, tables, strict=True)
            prompts = [Prompt([0] * span.stop, span.start, [table]) for span, table in pairs]
            batch = synthetic_batch(prompts, self._backend.device, self._backend.block_size)
            batch.span_ends.fill_(span_end)
            qkv = self._activations(len(batch.positions), attention.inputs)
            results.append(self._backend.attend(qkv, cache, batch, attention))
        return results

    def recur(self, delta_rule: bool) -> list[Tensor]:
        """With its norm. Mamba-2's is that of a rank which holds half of a group."""
        backend, device, results = self._backend, self._backend.device, []
        layer = random_recurrence(
            delta_rule, 2, 1, 128, 64, 4, generator=self._generator, device=device
        )
        norm = GatedNorm(
            weight=self._norm(layer.width).weight,
            eps=1e-5,
            group_size=layer.value_size if delta_rule else 2 * layer.width,
            gate_first=not delta_rule,
        )
        pools = [torch.full((4, *shape), torch.nan, device=device) for shape in layer.state_shapes]
        blocks = partial(torch.tensor, dtype=torch.int32, device=device)
        for chunks in _STATE_STEPS:
            prompts = [Prompt([0] * len(writes), 0, [[0]]) for _, writes in chunks]
            batch = replace(
                synthetic_batch(prompts, device, backend.block_size),
                block_tables=(blocks([[read] for read, _ in chunks]),),
                cache_slots=(blocks([block for _, writes in chunks for block in writes]),),
            )
            x = self._activations(len(batch.positions), layer.inputs)
            y = backend.recur(x, pools, batch, 0, layer)
            squares = None if delta_rule else backend.group_squares(y, x, norm)
            results += [y, backend.gated_norm(y, x, norm, squares)]
        return results

    def add_lora(self) -> list[Tensor]:
        lora = self._backend.lora(LoraShape(2, 32, _WIDTH, (40, 40), gated=True))
        for slot, rank in enumerate((20, 3)):
            delta = Delta(self._random(rank, _WIDTH) / sqrt(_WIDTH), self._random(40, rank), 0.25)
            lora.store(slot, [delta, None if slot else delta])
        slots = torch.tensor([0, 0, -1, 1], dtype=torch.int32, device=self._backend.device)
        return [lora.add(self._activations(4, _WIDTH), self._activations(4, 80), slots, "silu")]

    def route(self) -> list[Tensor]:
        """The logits are exact and far apart, so no rounding can change a choice."""
        backend, results = self._backend, list[Tensor]()
        matrix = backend.matrix(torch.eye(24, _WIDTH))
        x = torch.stack([torch.randperm(_WIDTH, generator=self._generator) for _ in range(5)])
        x = (x / 128 - 2).to(backend.device, self._activation_dtype)
        plain = Routing(count=24, chosen=3, renormalize=False)
        grouped = replace(plain, renormalize=True, sigmoid=True, groups=4, chosen_groups=2)
        correction = (self._random(24) / 4).to(backend.device)
        for router in (Router(matrix, plain), Router(matrix, grouped, correction)):
            results += backend.route(x, router)
        return results

    def mix(self, layouts: Sequence[PackedLayout | None]) -> list[Tensor]:
        backend, results = self._backend, []
        chosen = torch.tensor([[0, 1], [1, 0], [1, 5]], dtype=torch.int32, device=backend.device)
        routes = Routes(chosen, self._random(3, 2).to(backend.device))
        for layout in layouts:
            ups = [backend.matrix(self._weight(layout, 2 * _WIDTH), gated=True) for _ in range(2)]
            downs = [backend.matrix(self._weight(layout, _WIDTH)) for _ in range(2)]
            experts = backend.experts(Experts(ups, downs, ClampedSwiglu(1.702, 1.5)))
            y = backend.mix(self._activations(3, _WIDTH), experts, routes)
            results.append(
                backend.add_gated(y, self._activations(3, _WIDTH), self._activations(3, 1))
            )
        return results

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _weight(self, layout: PackedLayout | None, rows: int) -> Weight:
        if layout is None:
            return self._random(rows, _WIDTH) / sqrt(_WIDTH)
        if rounded := self._backend.rounds_activations_to(layout):
            self.tolerance = max(self.tolerance, _ROUNDED_TOLERANCES[rounded])
        return random_packed(layout, rows, _WIDTH, self._generator)

    def _activations(self, rows: int, width: int) -> Tensor:
        return self._random(rows, width).to(self._backend.device, self._activation_dtype)

    def _norm(self, width: int, centered: bool = False) -> Norm:
        weight, bias = (self._random(2, width) / 4).to(self._backend.device)
        return Norm(weight + 1, bias if centered else None, 1e-5, centered)


_OPERATIONS: Operations = {
    "embedding": _Bench.embed,
    "norm": _Bench.add_norm,
    "product": _Bench.linear,
    "gated silu": partial(_Bench.linear, activation="silu", gated=True),
    "gelu": partial(_Bench.linear, activation="gelu"),
    "gated tanh gelu": partial(_Bench.linear, activation="gelu_tanh", gated=True),
    "attention": partial(_Bench.attend, every_option=False),
    "windowed attention": partial(_Bench.attend, every_option=True),
    "attention over spans": _Bench.attend_to_spans,
    "relu": partial(_Bench.linear, activation="relu"),
    "squared relu": partial(_Bench.linear, activation="relu2"),
    "sigmoid": partial(_Bench.linear, activation="sigmoid"),
    "attention with sinks": partial(_Bench.attend_otherwise, latent=False),
    "latent attention": partial(_Bench.attend_otherwise, latent=True),
    "products by head": _Bench.by_head,
    "gated delta-net": partial(_Bench.recur, delta_rule=True),
    "Mamba-2": partial(_Bench.recur, delta_rule=False),
    "soft cap": _Bench.soft_cap,
    "sampling": _Bench.reduce,
}
_OTHER_SAMPLES: Mapping[str, Callable[..., list[Tensor]]] = {  # by a finding's last word
    "product": _Bench.linear,
    "lookup": _Bench.embed,
    "adapters": _Bench.add_lora,
    "routing": _Bench.route,
    "experts": _Bench.mix,
}
_METHODS: Mapping[Callable[..., list[Tensor]], tuple[str, ...]] = {
    _Bench.embed: ("embed",),
    _Bench.add_norm: ("add_norm",),
    _Bench.linear: ("linear",),
    _Bench.attend: ("attend",),
    _Bench.attend_otherwise: ("attend",),
    _Bench.attend_to_spans: ("attend",),
    _Bench.by_head: ("linear_by_head", "multiply"),
    _Bench.recur: ("recur", "group_squares", "gated_norm"),
    _Bench.soft_cap: ("soft_cap",),
    _Bench.reduce: ("reductions",),
    _Bench.add_lora: ("lora",),
    _Bench.route: ("route",),
    _Bench.mix: ("experts", "mix", "add_gated"),
}
