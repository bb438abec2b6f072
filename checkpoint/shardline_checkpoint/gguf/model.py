"""One model's GGUF files, checked as far as their heads allow."""

import struct
from collections.abc import Iterator, Sequence
from hashlib import sha256

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.formats.gguf import FLOAT_TYPES, TYPES
from shardline_checkpoint.gguf.architectures import ARCHITECTURES
from shardline_checkpoint.gguf.header import Source, Stored, read_header
from shardline_checkpoint.options import Options

# These go into config.json, so no shard reads them.
ROPE_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
ORIGINAL = "Serve the checkpoint that it was converted from"


class GgufModel:
    def __init__(self, sources: Sequence[Source]) -> None:
        """`sources` are a file, or all the parts of a split one, of which the first has the
        metadata. What that rules out is refused before the other parts are read."""
        first = read_header(sources[0])
        self.name = first.source.name
        self.metadata = Options(first.metadata, self.name)
        if (kind := self.metadata.get("general.type", str, "model")) != "model":
            raise SetupError(f"{self.name} is not a whole model: its type is `{kind}`.")
        if (count := self.metadata.nonzero("split.count", int) or 1) != len(sources):
            raise SetupError(
                f"{self.name} is one of {count} parts. Keep them in one folder, under the names "
                f"that they were published with, which end as in -00001-of-{count:05}.gguf."
            )
        self.prefix = self.metadata.get("general.architecture", str)
        if self.prefix not in ARCHITECTURES:
            raise SetupError(
                f"{self.name} has the architecture `{self.prefix}`, and GGUF files load only for "
                f"{', '.join(ARCHITECTURES)}. {ORIGINAL}."
            )
        self.architecture = ARCHITECTURES[self.prefix]
        self.headers = [first, *map(read_header, sources[1:])]
        self.tensors = {name: t for part in self.headers for name, t in part.tensors.items()}
        self.digest = sha256("".join(part.digest for part in self.headers).encode()).hexdigest()
        self._check_parts()
        self._check_tensors()

    @property
    def head_size(self) -> int:
        get, prefix = self.metadata.get, self.prefix
        usual = get(f"{prefix}.embedding_length", int) // get(f"{prefix}.attention.head_count", int)
        return get(f"{prefix}.attention.key_length", int, usual)

    def weights(self) -> Iterator[tuple[int, str, str, Stored]]:
        """For each tensor: the number of its file, its name there, the family's name, and it."""
        for part, header in enumerate(self.headers):
            for name, stored in header.tensors.items():
                if renamed := self.architecture.rename(name):
                    yield part, name, renamed, stored

    def factors(self, name: str) -> list[float] | None:
        for header in self.headers:
            if stored := header.tensors.get(name):
                return [
                    value for (value,) in struct.iter_unpack("<f", header.source.read(stored.span))
                ]
        return None

    def _check_parts(self) -> None:
        numbers = [part.metadata.get("split.no", 0) for part in self.headers]
        held = sum(len(part.tensors) for part in self.headers)
        totals = {part.metadata.get("split.tensors.count", held) for part in self.headers}
        if numbers != list(range(len(numbers))) or totals | {held} != {len(self.tensors)}:
            raise SetupError(
                f"The parts of {self.name} do not belong together. Download them all again."
            )

    def _check_tensors(self) -> None:
        if others := sorted({stored.type for stored in self.tensors.values()} - {*TYPES}):
            raise SetupError(
                f"{self.name} has tensors in {' and '.join(others)}, and only {', '.join(TYPES)} "
                "load. Choose another file of the model, such as Q4_K_M or Q8_0."
            )
        for name, stored in self.tensors.items():
            if name in ROPE_FACTORS:
                fits = stored.type == "F32" and len(stored.shape) == 1
            elif renamed := self.architecture.rename(name):
                dimensions = (
                    (3,) if "{}" in renamed else (1, 2) if stored.type in FLOAT_TYPES else (2,)
                )
                fits = len(stored.shape) in dimensions
            else:
                fits = False
            if not fits:
                raise SetupError(
                    f"{self.name} has a tensor {name}, of shape {list(stored.shape)} in "
                    f"{stored.type}, for which `{self.prefix}` has no place here. {ORIGINAL}."
                )
        if "token_embd.weight" not in self.tensors:
            raise SetupError(f"{self.name} is not a whole model: it has no token_embd.weight.")
