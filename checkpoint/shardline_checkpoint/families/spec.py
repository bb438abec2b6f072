"""Everything in which one native decoder differs from another."""

from dataclasses import dataclass
from typing import Literal

from shardline_checkpoint.families.rope import Rope

ActivationName = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True, kw_only=True)
class Names:
    """The weight map: a checkpoint's names, without `model.` before or `.weight` after.

    The defaults are Llama's. Where a tuple repeats a name, that matrix holds the parts in order.
    """

    embedding: str = "embed_tokens"
    positions: str | None = None  # learned
    final_norm: str = "norm"
    head: str = "lm_head"
    layers: str = "layers"
    # Within a layer:
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, str, str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, str] | None = None  # of queries and keys
    out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    output_norms: tuple[str, str] | None = None  # after attention and after the MLP
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # two parts make a gated MLP
    down: str = "mlp.down_proj"
    router: str = "mlp.gate"
    expert_up: tuple[str, ...] = ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj")
    expert_down: str = "mlp.experts.{}.down_proj"
    transposed: bool = False  # a layer's matrices are stored as [inputs, outputs]


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    chosen: int  # for each token
    renormalize: bool  # the chosen experts' weights add up to 1


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    scale: float  # of attention scores
    window: int | None
    rope: Rope | None
    mlp_width: int  # of each expert, if it has any
    experts: Experts | None = None


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    names: Names
    vocab_size: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    activation: ActivationName
    tied: bool
    norm_eps: float
    layer_norm: bool = False  # centred and with a bias, instead of RMS
    norm_offset: float = 0.0  # added to each norm's stored weight
    embedding_scale: float = 1.0  # needs `names.output_norms`
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    attention_cap: float | None = None
    logit_cap: float | None = None
    ignored_options: tuple[str, ...] = ()  # of config.json
