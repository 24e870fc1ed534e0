"""Decodes an image's file. The entry node does so in a sandbox, and the head only with files that passed there."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 1 << 25  # an 8K screen has a little less
MAX_ASPECT_RATIO = 200


class BadImage(ValueError):
    """Its message completes a sentence about the image, as in "is cut short"."""


def decode(data: bytes) -> Image.Image:
    """Returns the picture as a viewer shows it: upright, in RGB, and on white."""
    return _to_rgb(open_upright(data))


def open_upright(data: bytes) -> Image.Image:
    """Reads all of the picture, in its own mode, or raises BadImage. An animation gives its first frame."""
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
        _check_size(*picture.size)
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
        return picture
    except (BadImage, MemoryError):
        raise
    except UnidentifiedImageError:
        raise BadImage("is not a PNG, JPEG, WebP, GIF or BMP file") from None
    except Image.DecompressionBombError:
        raise BadImage(f"has more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # each of Pillow's decoders fails in ways of its own
        raise BadImage(f"is damaged or cut short ({error})") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadImage(f"is {width} by {height}, which is more than the limit of {MAX_PIXELS:,} pixels")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise BadImage(
            f"is {width} by {height}, and one side may be at most {MAX_ASPECT_RATIO} times the other"
        )


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode == "I;16":  # converting would clip its levels to the lowest 256
        picture = picture.point(lambda level: level / 257)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    canvas = Image.new("RGBA", picture.size, "white")
    canvas.alpha_composite(picture.convert("RGBA"))
    return canvas.convert("RGB")
