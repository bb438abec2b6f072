"""GGUF's tensor types. `shardline_checkpoint.gguf` writes the config that names each matrix's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from shardline_checkpoint.formats.base import WeightFormat
from shardline_checkpoint.formats.packed import PackedFormat
from shardline_checkpoint.layout import Role
from shardline_checkpoint.options import Options
from shardline_checkpoint.packing import PackedLayout

_plain = partial(PackedLayout, group_size=32, scale_type="float16")
_k_quant = partial(PackedLayout, scale_type="int8", super_type="float16", super_size=256)
_LAYOUTS = {
    "Q8_0": _plain(bits=8, zero=128),
    "Q5_0": _plain(bits=5, zero=16),
    "Q5_1": _plain(bits=5, has_minimums=True),
    "Q4_0": _plain(bits=4, zero=8),
    "Q4_1": _plain(bits=4, has_minimums=True),
    "Q6_K": _k_quant(bits=6, group_size=16, zero=32),
    "Q5_K": _k_quant(bits=5, group_size=32, has_minimums=True),
    "Q4_K": _k_quant(bits=4, group_size=32, has_minimums=True),
    "Q3_K": _k_quant(bits=3, group_size=16, zero=4),
    "Q2_K": _k_quant(bits=2, group_size=16, has_minimums=True, scale_type="uint4"),
}
FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
TYPES = (*FLOAT_TYPES, *_LAYOUTS)
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")


def marker(kind: str) -> str:
    """How a matrix's tensor ends. Only its name can tell the types of blocks apart."""
    return f".weight_{kind}"


@dataclass(frozen=True, kw_only=True)
class GgufMatrix(WeightFormat):
    """As it stands, of floats. Each is [outputs, inputs], whatever its family's habit."""

    kind: str
    interleaved: int | None = None  # a head's size, if its rows 2i and 2i + 1 turn together
    saved: bool = True


@dataclass(frozen=True, kw_only=True)
class GgufBlocks(GgufMatrix, PackedFormat):
    alternative: str = "the model's F16 file"


@dataclass(frozen=True, kw_only=True)
class Gguf(WeightFormat):
    matrices: Mapping[str, GgufMatrix] = field(hash=False)  # with `{}` for an expert's number

    def of(self, name: str, role: Role) -> WeightFormat:
        if form := self.matrices.get(_EXPERT.sub("{}", name)):
            return form
        # A tied head is saved as the embedding, which comes first.
        return next(iter(self.matrices.values())) if role == "head" else self.of_floats(role)

    @property
    def members(self) -> tuple[WeightFormat, ...]:
        return tuple(map(_matrix, sorted({form.kind for form in self.matrices.values()})))


def recognize(saved: Options) -> WeightFormat:
    types, interleaved = saved.get("types", dict), saved.get("interleaved", dict)
    if not types or any(kind not in TYPES for kind in types.values()):
        saved.refuse("types", f"the types are {', '.join(TYPES)}")
    forms = {kind: _matrix(kind) for kind in set(types.values())}
    matrices = {
        name: replace(forms[kind], interleaved=interleaved.get(name))
        for name, kind in types.items()
    }
    return Gguf(
        name="gguf", matrices=matrices, group_size=max(f.group_size for f in forms.values())
    )


def _matrix(kind: str) -> GgufMatrix:
    if (layout := _LAYOUTS.get(kind)) is None:
        return GgufMatrix(name=kind, kind=kind, markers=(marker(kind),))
    return GgufBlocks(
        name=kind,
        kind=kind,
        markers=(marker(kind),),
        layout=layout,
        group_size=layout.group_size or 1,
    )
