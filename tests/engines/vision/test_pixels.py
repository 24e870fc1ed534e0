"""Files as people save them give the picture that they see, and any other bytes give a clear error."""

import contextlib
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from engines.vision.pixels import FORMATS, BadImage, decode
from tests.support.vision import file_of, picture

CLEAN = picture(24, 10)


def claiming(width, height):
    """A PNG whose header gives that size."""
    data = file_of(CLEAN)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def test_a_photo_that_lies_on_its_side_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert decode(file_of(CLEAN.transpose(Image.Transpose.ROTATE_90), exif=exif)).tobytes() == CLEAN.tobytes()


def test_what_is_transparent_is_white():
    clear = Image.new("RGBA", (4, 4), (9, 9, 9, 0))
    for data in (
        file_of(clear),
        file_of(clear.convert("LA")),
        file_of(Image.new("P", (4, 4)), "GIF", transparency=0),
    ):
        assert decode(data).getcolors() == [(16, (255, 255, 255))]


def test_sixteen_bits_a_level_give_the_same_greys_as_eight():
    levels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    assert np.array_equal(np.array(decode(file_of(Image.fromarray(levels * 257))))[..., 0], levels)


@pytest.mark.parametrize(
    ("mode", "format"), [("CMYK", "JPEG"), ("L", "JPEG"), ("1", "BMP"), ("RGBA", "WEBP")]
)
def test_other_modes_become_rgb(mode, format):
    decoded = decode(file_of(Image.new("RGB", (9, 5), "white").convert(mode), format))
    assert (decoded.mode, decoded.getcolors()) == ("RGB", [(45, (255, 255, 255))])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b"", "is not a PNG"),
        (b"<svg/>", "is not a PNG"),
        (file_of(CLEAN, "TIFF"), "is not a PNG"),
        (file_of(CLEAN)[:200], "is damaged or cut short"),
        (claiming(10_000, 10_000), "limit of 33,554,432 pixels"),
        (claiming(60_000, 60_000), "limit of 33,554,432 pixels"),
        (file_of(picture(402, 2)), "at most 200 times"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_explained(data, fault):
    with pytest.raises(BadImage, match=fault):
        decode(data)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_is_a_picture_or_a_bad_image(format):
    rng = random.Random(0)
    for _ in range(100):
        data = bytearray(file_of(CLEAN, format))
        data[rng.randrange(len(data))] = rng.randrange(256)
        with contextlib.suppress(BadImage):
            assert decode(bytes(data[: rng.choice([len(data), rng.randrange(len(data))])])).mode == "RGB"
