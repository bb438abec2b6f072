"""The text that stands for an image, as the model's processor writes it.

It follows from the image's size alone. The pixels are left to the shards.
"""

from dataclasses import dataclass, field
from hashlib import sha256

from tokenizers import Tokenizer

from shardline_checkpoint.images.pixels import read_pixels
from shardline_checkpoint.images.vision import Vision
from shardline_router.config import ServedModel

_AROUND_A_TILE = "<fake_token_around_image>"


@dataclass(frozen=True)
class Picture:
    file: bytes = field(repr=False)
    digest: bytes  # of its pixels
    text: str  # in place of the template's placeholder
    runs: tuple[int, ...]  # their lengths
    width: int = 0  # of its grid, if the model has positions on several axes


class Placeholders:
    def __init__(self, model: ServedModel, vision: Vision, tokenizer: Tokenizer) -> None:
        from transformers import AutoImageProcessor  # slow, so not at import

        self._processor = vision.bound(
            AutoImageProcessor.from_pretrained(model.folder, backend="pil")
        )
        self._vision = vision
        ids = vision.image_id, vision.opening_id, vision.closing_id
        self._token, self._opening, self._closing = (
            "" if each is None else str(tokenizer.id_to_token(each)) for each in ids
        )
        # What a chat template writes for an image, and the part of that which is replaced.
        self.marker = self._opening if vision.tiling == "square" else self._token
        framed = f"{self._opening}{self._token}{self._closing}"
        self.written = framed if vision.tiling == "grid" else self.marker

    def read(self, file: bytes, most_pixels: int) -> Picture:
        """Raises ValueError, whose message completes "The image ..."."""
        image = read_pixels(file, most_pixels)
        digest = sha256(repr(image.size).encode())
        digest.update(image.tobytes())
        layouts = {
            "tiles": self._tiles,
            "grid": self._grid,
            "square": self._square,
            "bounded": self._bounded,
        }
        try:
            return Picture(file, digest.digest(), *layouts[self._vision.tiling](*image.size[::-1]))
        except (ValueError, ZeroDivisionError) as error:
            raise ValueError(f"has a shape that this model cannot take: {error}") from None

    def _tiles(self, height: int, width: int) -> tuple[str, tuple[int, ...], int]:
        """Row after row, and then the whole image in small."""
        _, rows, columns = self._processor.get_number_of_image_patches(height, width)
        tile, lines = self._token * self._vision.run_length, []
        for row in range(1, rows + 1):
            names = (f"<row_{row}_col_{column}>" for column in range(1, columns + 1))
            lines.append("".join(_AROUND_A_TILE + name + tile for name in names) + "\n")
        whole = f"{_AROUND_A_TILE}<global-img>{tile}{_AROUND_A_TILE}"
        text = "".join(lines) + "\n" * bool(lines) + whole
        return text, (self._vision.run_length,) * (rows * columns + 1), 0

    def _grid(self, height: int, width: int) -> tuple[str, tuple[int, ...], int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side, size = self._processor.patch_size * self._processor.merge_size, self._processor.size
        height, width = smart_resize(height, width, side, size.shortest_edge, size.longest_edge)
        count = height // side * (width // side)
        return self._token * count, (count,), width // side

    def _square(self, height: int, width: int) -> tuple[str, tuple[int, ...], int]:
        count = self._vision.run_length
        return f"\n\n{self._opening}{self._token * count}{self._closing}\n\n", (count,), 0

    def _bounded(self, height: int, width: int) -> tuple[str, tuple[int, ...], int]:
        from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma4

        patch, pool = self._processor.patch_size, self._processor.pooling_kernel_size
        most = self._processor.max_soft_tokens * pool**2
        height, width = gemma4.get_aspect_ratio_preserving_size(height, width, patch, most, pool)
        count = height * width // (patch * pool) ** 2
        return f"{self._opening}{self._token * count}{self._closing}", (count,), 0
