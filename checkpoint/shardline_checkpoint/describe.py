"""What a model will need, from its small files alone."""

from dataclasses import dataclass
from importlib.util import find_spec

from shardline_checkpoint.config import DType, ModelConfig, Quantize
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.families.spec import DecoderSpec
from shardline_checkpoint.layout import Layout, Projection
from shardline_checkpoint.resolve import Resolved, resolve
from shardline_checkpoint.split import EDGE

_FLOAT32 = 4  # bytes; biases, scales and norms are kept in this type


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    vocab_size: int
    max_positions: int | None
    dtype: DType
    quantize: Quantize | None
    # For each rank. None for a model that transformers runs, which must be built to be measured.
    weight_bytes: tuple[int, ...] | None
    cache_bytes_per_token: tuple[int, ...] | None


def describe_model(config: ModelConfig, world_size: int) -> ModelFacts:
    model = resolve(config)
    _check_packages(model)
    weights = cache = None
    if spec := model.spec:
        item = _FLOAT32 if model.dtype == "float32" else 2
        layouts = [Layout(spec, rank, world_size) for rank in range(world_size)]
        weights = tuple(
            _norm_bytes(spec)
            + sum(_matrix_bytes(matrix, item, model.quantize) for matrix in layout.projections())
            for layout in layouts
        )
        cache = tuple(layout.cache_values_per_token() * item for layout in layouts)
    return ModelFacts(
        vocab_size=model.vocab_size,
        max_positions=model.max_positions,
        dtype=model.dtype,
        quantize=model.quantize,
        weight_bytes=weights,
        cache_bytes_per_token=cache,
    )


def check_blocks(projection: Projection) -> None:
    """Refuse a 4-bit slice that would cut a block, since its weights would then differ."""
    name, columns = projection.pieces[0].name, projection.columns
    if projection.inputs % EDGE:
        raise SetupError(
            f"4-bit weights come in blocks of {EDGE}, but the rows of {name} have "
            f"{projection.inputs} values. Use --quantize bitsandbytes (int8) or no quantisation."
        )
    if columns.start % EDGE or columns.stop % EDGE:
        raise SetupError(
            f"4-bit weights come in blocks of {EDGE}, and this many shards would cut {name} inside "
            "one. Lower --num-shard, or use --quantize bitsandbytes (int8)."
        )


def _check_packages(model: Resolved) -> None:
    # A checkpoint that is saved quantised needs it too, for its CUDA kernels.
    if model.quantize and find_spec("bitsandbytes") is None:
        raise SetupError(
            f"Weights in {model.quantize} need bitsandbytes: pip install bitsandbytes accelerate"
        )
    if model.saved_quantized and model.spec is None and find_spec("accelerate") is None:
        raise SetupError(
            "transformers needs accelerate to read a quantised checkpoint: pip install accelerate."
        )


def _matrix_bytes(projection: Projection, item: int, quantize: Quantize | None) -> int:
    values = projection.rows * len(projection.columns)
    bias = projection.rows * _FLOAT32 * projection.adds_bias
    if quantize is None or not projection.quantizable:
        return values * item + bias
    if quantize == "bitsandbytes":
        return values + projection.rows * _FLOAT32 + bias
    check_blocks(projection)
    return values // 2 + (values // EDGE + 16) * _FLOAT32 + bias  # codes, scales and codebook


def _norm_bytes(spec: DecoderSpec) -> int:
    per_layer = spec.width * (4 if spec.names.output_norms else 2)
    per_layer += 2 * spec.head_size if spec.names.head_norms else 0
    return (len(spec.layers) * per_layer + spec.width) * _FLOAT32 * (2 if spec.layer_norm else 1)
