"""Decodes one image file, of any size, depth and orientation, to bytes of a given shape."""

import os
import warnings
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedbloom.core.wire import Vector
from fedbloom.data.framing import Framing

MAX_PIXELS = 120_000_000
MAX_BYTES = 2**29
_GREY = ("1", "L", "LA", "I", "F")
_FORMATS = ["PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM", "JPEG2000"]


def measure(file: IO[bytes]) -> tuple[int, int, int]:
    """(channels, height, width), from the header."""
    image = _open(file)
    width, height = image.size
    # TIFF has turned its size already; for PNG, `getexif` would decode the whole image.
    if "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) >= 5:
        width, height = height, width
    return 1 if image.mode.partition(";")[0] in _GREY else 3, height, width


def decode(file: IO[bytes], shape: tuple[int, ...], framing: Framing | None = None) -> Vector:
    """Images that are kept at another size than the framing's are framed batch by batch."""
    channels, height, width = shape
    image = _open(file)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":  # `convert` would clip these to 255
        top, values = 1 if image.mode == "F" else 65535, np.asarray(image, np.float32)
        if not 0 <= values.min() <= values.max() <= top:
            raise ValueError(f"its values are not within 0 to {top}")
        image = Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if framing and height == width == framing.crop:
        image = framing.apply(image)
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def _open(file: IO[bytes]) -> Image.Image:
    if (size := file.seek(0, os.SEEK_END)) > MAX_BYTES:
        raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}")
    file.seek(0)
    too_large = ValueError(f"it has more pixels than the limit of {MAX_PIXELS:,}")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError(f"it is not in one of the formats {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise too_large from None
    if image.width * image.height > MAX_PIXELS:
        raise too_large
    return image
