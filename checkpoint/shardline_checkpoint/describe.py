"""What a model will need, from its small files alone."""

from collections import Counter
from dataclasses import dataclass, replace
from operator import add

from shardline_checkpoint.cache import CacheGroup, with_draft
from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.formats.base import FLOAT32, WeightFormat
from shardline_checkpoint.layout import Projection
from shardline_checkpoint.model_layout import Layout
from shardline_checkpoint.resolve import Resolved, cannot_serve, resolve

_FIXED_BLOCK = 64  # weights
_FIXED_BLOCK_BYTES = _FIXED_BLOCK * 12 // 8 + 2  # 12 bits each, and a bfloat16 scale


@dataclass(frozen=True, kw_only=True)
class ModelFacts(Resolved):
    # For each rank. None for a model that transformers runs, which must be built to be measured.
    weight_bytes: tuple[int, ...] | None
    cache_groups: tuple[tuple[CacheGroup, ...], ...] | None
    # These are empty for such a model.
    decode_bytes: tuple[int, ...] = ()  # of the weights that a step of one token reads
    activation_bytes: tuple[int, ...] = ()  # for each token of a step

    @property
    def cache_bytes_per_token(self) -> tuple[int, ...] | None:
        if self.cache_groups is None:
            return None
        return tuple(sum(group.bytes_per_token for group in own) for own in self.cache_groups)

    @property
    def quantize(self) -> str | None:
        return self.format.name


def describe_model(config: ModelConfig, world_size: int, cpu_backend: bool = False) -> ModelFacts:
    """That backend cuts matrices in its own way, and holds bfloat16 ones in fixed point."""
    model = resolve(config)
    facts = _describe(model, config, world_size, cpu_backend)
    if not (facts.spec and facts.weight_bytes and facts.cache_groups):
        return facts
    if config.draft:
        draft = _describe(resolve(config.draft), config.draft, world_size, cpu_backend)
    elif config.draft_head:
        head = replace(model, spec=facts.spec.draft_head)
        draft = _describe(head, config, world_size, cpu_backend)
    else:
        return facts
    assert draft.weight_bytes and draft.cache_groups
    return replace(
        facts,
        weight_bytes=tuple(map(add, facts.weight_bytes, draft.weight_bytes)),
        cache_groups=tuple(map(with_draft, facts.cache_groups, draft.cache_groups)),
    )


def _describe(
    model: Resolved, config: ModelConfig, world_size: int, cpu_backend: bool
) -> ModelFacts:
    _check_packages(model)
    weights = cache = None
    decode = activations = tuple[int, ...]()
    if spec := model.spec:
        if not spec.attentions:
            raise cannot_serve(model.family, "none of its layers has attention")
        item = FLOAT32 if model.dtype == "float32" else 2
        fixed = cpu_backend and model.dtype == "bfloat16"
        layouts = [
            Layout(spec, rank, world_size, model.format.group_size, cpu_backend)
            for rank in range(world_size)
        ]
        weights = tuple(
            layout.vector_values() * FLOAT32
            + layout.derived_values() * item
            + sum(_matrix_bytes(each, item, model.format, fixed) for each in layout.projections())
            for layout in layouts
        )
        decode = tuple(
            sum(_matrix_bytes(each, item, model.format, fixed) for each in own.decode_projections())
            for own in layouts
        )
        activations = tuple(layout.activation_values() * item for layout in layouts)
        cached = item if config.kv_cache_dtype == "auto" else 1
        cache = tuple(_cache_groups(layout, cached) for layout in layouts)
    return ModelFacts(
        **vars(model),
        weight_bytes=weights,
        cache_groups=cache,
        decode_bytes=decode,
        activation_bytes=activations,
    )


def _cache_groups(layout: Layout, item: int) -> tuple[CacheGroup, ...]:
    paged = tuple(CacheGroup(window, n * item) for window, n in layout.cache_values().items())
    return (*paged, CacheGroup(None, 0, layout.state_bytes)) if layout.state_bytes else paged


def _check_packages(model: Resolved) -> None:
    if missing := model.format.missing_packages():
        raise SetupError(
            f"Weights in {model.format.name} need {' and '.join(missing)}: "
            f"pip install {' '.join(missing)}"
        )


def _matrix_bytes(projection: Projection, item: int, form: WeightFormat, fixed: bool) -> int:
    heights: Counter[WeightFormat] = Counter()
    for piece in projection.pieces:
        heights[form.of(piece.name, projection.role)] += piece.height
    total, columns = projection.rows * FLOAT32 * projection.adds_bias, len(projection.columns)
    for own, rows in heights.items():
        own.check_cut(projection)
        if fixed and own.name is None and columns % _FIXED_BLOCK == 0:
            total += rows * columns // _FIXED_BLOCK * _FIXED_BLOCK_BYTES
        else:
            total += own.matrix_bytes(rows, projection.inputs, projection.columns, item)
    return total
