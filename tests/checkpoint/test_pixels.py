"""Pictures as people save them give the pixels that a person sees."""

import struct
from io import BytesIO

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from shardline_checkpoint.images.pixels import read_pixels
from tests.vision_checkpoints import noise, saved

UPRIGHT = noise(64, 48)
GREY = UPRIGHT.convert("L")


def turned(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be shown a quarter turn clockwise
    return saved(UPRIGHT.rotate(90, expand=True), format, exif=exif, quality=95)


@pytest.mark.parametrize(
    ("file", "seen", "within"),
    [
        (turned("JPEG"), UPRIGHT, 4),
        (turned("WEBP"), UPRIGHT, 4),
        (saved(UPRIGHT.convert("CMYK"), "JPEG", quality=95), UPRIGHT, 4),
        (saved(UPRIGHT, "JPEG", progressive=True, quality=95), UPRIGHT, 4),
        (saved(UPRIGHT, "MPO", save_all=True, append_images=[GREY], quality=95), UPRIGHT, 4),
        (saved(UPRIGHT.convert("RGBA")), UPRIGHT, 0),
        (saved(UPRIGHT.quantize()), UPRIGHT.quantize(), 0),
        (saved(UPRIGHT.quantize(), "GIF", save_all=True, append_images=[GREY]), UPRIGHT, 9),
        (saved(Image.fromarray(np.array(GREY, np.uint16) * 257)), GREY, 0),
        (saved(Image.new("I;16", (2, 2), 999), transparency=999), Image.new("L", (2, 2), 255), 0),
        (saved(UPRIGHT, "BMP"), UPRIGHT, 0),
        (saved(Image.new("1", (1, 1), 1)), Image.new("L", (1, 1), 255), 0),
        (saved(Image.new("RGBA", (2, 2), (0, 0, 0, 51))), Image.new("L", (2, 2), 204), 0),
        (saved(Image.new("P", (2, 2)), "GIF", transparency=0), Image.new("L", (2, 2), 255), 0),
    ],
    ids=lambda value: "",
)
def test_a_file_gives_what_a_person_sees(file, seen, within):
    found = read_pixels(file)
    assert (found.mode, found.size) == ("RGB", seen.size)
    assert np.abs(np.array(found, int) - np.array(seen.convert("RGB"))).mean() <= within


@pytest.mark.parametrize(
    ("file", "complaint"),
    [
        (b"", "is not JPEG, PNG"),
        (b"<svg/>", "is not JPEG, PNG"),
        (saved(UPRIGHT, "EPS"), "is not JPEG, PNG"),
        (saved(UPRIGHT, "JPEG")[:700], "is damaged"),
        (saved(UPRIGHT)[:200], "is damaged"),
        (saved(Image.new("1", (4000, 3000)))[:100], "has 4000 by 3000 pixels, and --max-image"),
    ],
    ids=lambda value: "",
)
def test_any_other_is_named(file, complaint):
    with pytest.raises(ValueError, match=complaint):
        read_pixels(file, 10_000)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_even_beside_a_tag_of_the_wrong_type(orientation):
    def with_tags(*tags):
        table = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + table + bytes(4)
        return saved(UPRIGHT, "JPEG", exif=exif)

    turn, resolution_as_text = (0x112, 3, 1, bytes([orientation])), (0x11A, 2, 3, b"72")
    expected = ImageOps.exif_transpose(Image.open(BytesIO(with_tags(turn))))
    assert np.array_equal(read_pixels(with_tags(turn, resolution_as_text)), expected)
