"""What the flags ask of a checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shardline_checkpoint.formats import Quantize as Quantize
from shardline_checkpoint.formats import QuantizeHead as QuantizeHead

DType = Literal["float16", "bfloat16", "float32"]
KvCacheDType = Literal["auto", "fp8_e4m3fn", "fp8_e5m2"]
ModelImpl = Literal["auto", "native", "transformers"]
RopeScaling = Literal["linear", "dynamic"]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Which weights to load, and in what form."""

    folder: Path
    dtype: DType | None = None  # None: the checkpoint's if it has 16 bits, else float16
    quantize: Quantize | None = None
    quantize_head: QuantizeHead | None = None
    kv_cache_dtype: KvCacheDType = "auto"  # auto: that of `dtype`
    impl: ModelImpl = "auto"
    rope_scaling: RopeScaling | None = None
    rope_factor: float = 1.0
    trust_remote_code: bool = False
    takes_adapters: bool = False
    takes_images: bool = True  # if it can
    max_image_tokens: int = 4096
    draft: "ModelConfig | None" = None  # a smaller model that guesses its tokens
    draft_head: bool = False  # or its own multi-token head does
