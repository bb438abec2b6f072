"""Everything in which one native decoder differs from another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from shardline_checkpoint.blocks.attention import AttentionSpec
from shardline_checkpoint.blocks.base import BlockSpec
from shardline_checkpoint.blocks.latent_attention import LatentAttentionSpec
from shardline_checkpoint.images.vision import Vision
from shardline_checkpoint.options import Options


@dataclass(frozen=True)
class Fusion:
    """How a multi-token head begins: one matrix over an embedding and a state, side by side."""

    norms: tuple[str, str]  # of each of the two
    matrix: str


@dataclass(frozen=True, kw_only=True)
class Names:
    """A checkpoint's names outside its layers, without `model.` before or `.weight` after."""

    embedding: str = "embed_tokens"
    positions: str | None = None  # learned
    final_norm: str = "norm"
    head: str = "lm_head"
    layers: str = "layers"
    first_layer: int = 0
    fusion: Fusion | None = None  # of a multi-token head, which has its model's embedding and head
    transposed: bool = False  # a layer's matrices are stored as [inputs, outputs]

    def layer(self, index: int) -> str:
        """How the names of its tensors begin."""
        return f"{self.layers}.{self.first_layer + index}."


@dataclass(frozen=True)
class Sublayer:
    """Adds `norm_after(block(norm(stream)))` to the residual stream."""

    norm: str | None
    block: BlockSpec
    norm_after: str | None = None
    stream_scale: str | None = None  # one value, which then multiplies the whole stream


Layer = tuple[Sublayer, ...]


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    names: Names = Names()
    vocab_size: int
    width: int
    max_positions: int | None
    layers: tuple[Layer, ...]
    tied: bool
    norm_eps: float
    layer_norm: bool = False  # centred and with a bias, instead of RMS
    norm_offset: float = 0.0  # added to each norm's stored weight
    embedding_scale: float = 1.0
    block_scale: float = 1.0  # of what each sublayer adds
    logit_scale: float = 1.0
    logit_cap: float | None = None
    # The layers that read the prompt, in an encoder-decoder. They share the embedding.
    encoder: "DecoderSpec | None" = None
    start_id: int = 0  # the first token that such a decoder is given
    vision: Vision | None = None
    draft_head: "DecoderSpec | None" = (
        None  # its multi-token head; `resolve` keeps it only if asked
    )
    unused: tuple[str, ...] = ()  # how the names start of layers' tensors that need no loading
    ignored_options: tuple[str, ...] = ()  # of config.json

    @property
    def blocks(self) -> list[BlockSpec]:
        return [sublayer.block for layer in self.layers for sublayer in layer]

    @property
    def has_experts(self) -> bool:
        return any(block.has_experts for block in self.blocks)

    @property
    def attentions(self) -> list[AttentionSpec | LatentAttentionSpec]:
        return [b for b in self.blocks if isinstance(b, AttentionSpec | LatentAttentionSpec)]


@dataclass(frozen=True)
class Family:
    read: Callable[[Options], DecoderSpec]
    defaults: Mapping[str, object]  # transformers'; published configs leave such values out
    wrappers: tuple[str, ...] = ()  # model types that hold this one beside a tower
    needs_bfloat16: bool = False  # its activations can pass float16's limit
    falls_back: bool = False  # to transformers, for an option that only that implements
