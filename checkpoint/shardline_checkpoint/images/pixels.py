"""A picture's file, as a person sees it. The router and the shards must read it alike."""

from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # some other decoders start programs
_NAMES = "JPEG, PNG, WebP, GIF or BMP"
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_pixels(file: bytes, most_pixels: int | None = None) -> Image.Image:
    """Upright RGB, on white where it is transparent; of an animation, the first frame.

    Raises ValueError, whose message completes "The image ...".
    """
    try:
        image = Image.open(BytesIO(file), formats=FORMATS)
        if most_pixels is None or image.width * image.height <= most_pixels:
            # Not `exif_transpose`, which writes the other tags back and fails on an odd one.
            turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
            return _as_rgb(image) if turn is None else _as_rgb(image).transpose(turn)
        size = f"{image.width} by {image.height} pixels"
    except Image.DecompressionBombError:
        size = f"over {2 * (Image.MAX_IMAGE_PIXELS or 0)} pixels"
    except UnidentifiedImageError:
        raise ValueError(f"is not {_NAMES}") from None
    except Exception as error:  # a decoder may raise anything
        raise ValueError(f"is damaged: {str(error)[:100]}") from None
    raise ValueError(f"has {size}, and --max-image-pixels is {most_pixels}")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip and not scale
        values, clear = np.asarray(image, np.int32), image.info.get("transparency", -1)
        image = Image.fromarray(np.where(values == clear, 255, (values + 128) // 257).astype("u1"))
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
