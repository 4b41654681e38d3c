"""Decodes one image, of any size, depth and orientation, to values of a given shape."""

import os
import warnings
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedbloom.core.wire import Vector
from fedbloom.data.examples import checksum
from fedbloom.data.framing import Framing
from fedbloom.data.listing import Picture

MAX_PIXELS = 120_000_000
MAX_BYTES = 2**29
_GREY = ("1", "L", "LA", "I", "F")
_FORMATS = ["PNG", "JPEG", "TIFF", "BMP", "GIF", "WEBP", "PPM", "JPEG2000"]
_ALPHA = ((1,), (2,))  # what a TIFF says of a band that is transparency


class Measures(NamedTuple):
    shape: tuple[int, int, int]  # (channels, height, width)
    deep: bool  # it has more than 8 bits


class Pixels(NamedTuple):
    values: Vector  # (channels, height, width), in 16 bits if the image is deep
    extremes: tuple[float, float] = (np.nan, np.nan)  # of a deep image, as its file has them
    clipped: bool = False
    fingerprint: int | None = None  # of a deep image, before it is clipped


def measure(picture: Picture) -> Measures:
    """From the header."""
    image = _open(picture)
    width, height = image.size
    # TIFF has turned its size already; for PNG, `getexif` would decode the whole image.
    if "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) >= 5:
        width, height = height, width
    channels = 1 if image.mode.partition(";")[0] in _GREY else 3
    return Measures((channels, height, width), image.mode[0] in "IF")


def decode(
    picture: Picture,
    shape: tuple[int, ...],
    framing: Framing | None = None,
    levels: tuple[float, ...] = (),
    old: bool = False,
) -> Pixels:
    """A deep image spans `levels`, or else its type's range. For an `old` run it gets 8 bits.

    Images that are kept at another size than the framing's are framed batch by batch.
    """
    channels, height, width = shape
    image, told = _open(picture), Pixels(np.zeros(0))
    if not old:
        _check_whole(image)
    ImageOps.exif_transpose(image, in_place=True)
    if deep := image.mode[0] in "IF":  # `convert` would clip these to 255
        image, told = _levelled(image, levels, old)
    if old or not deep:
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
    if framing and height == width == framing.crop:
        image = framing.apply(image)
    values = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    if image.mode == "F":
        values = np.rint(values.clip(0, 1) * 65535).astype(np.uint16)[..., None].repeat(channels, 2)
    return told._replace(values=values.reshape(height, width, channels).transpose(2, 0, 1))


def _levelled(
    image: Image.Image, levels: tuple[float, ...], old: bool
) -> tuple[Image.Image, Pixels]:
    black, white = levels or (0, 1 if image.mode == "F" else 65535)
    values = np.asarray(image, np.float32)
    low, high, whole = float(values.min()), float(values.max()), None if old else checksum(values)
    clipped = not black <= low <= high <= white
    if not np.isfinite([low, high]).all() or (old and clipped):
        raise ValueError(f"its values are not within {black} to {white}")
    if old:
        values = np.rint(values * (255 / white)).astype(np.uint8)
    else:
        values = ((values - black) / (white - black or 1)).clip(0, 1)
    return Image.fromarray(values), Pixels(values[:0], (low, high), clipped, whole)


def _check_whole(image: Image.Image) -> None:
    """Refuse an image of which the model would see only a part."""
    if image.format != "MPO" and (pages := getattr(image, "n_frames", 1)) > 1:
        image.seek(1)
        preview = getattr(image, "tag_v2", {}).get(254, 0) & 1
        image.seek(0)
        if not preview:
            raise ValueError(f"it has {pages} pages or frames. Save each as an image of its own")
    tags, raw = getattr(image, "tag_v2", {}), str(getattr(image, "tile", ""))
    bands = tags.get(ExifTags.Base.SamplesPerPixel, 1)
    if bands > (1 if image.mode[0] in "1LIFP" else 3) and image.mode != "CMYK":
        alpha = np.asarray(image.getchannel("A")) if "A" in image.mode else np.ones(1)
        if tags.get(338) not in _ALPHA or (alpha % 255 > 0).mean() > 0.25:
            raise ValueError(f"it has {bands} bands, and only one or three can be read")
    if ";16" in raw and image.mode[0] == "R" and np.asarray(image)[..., :3].max() < 16:
        raise ValueError("it is in colour, and uses only the low bits of 16. Save it in 8 bits")


def _open(picture: Picture) -> Image.Image:
    if isinstance(picture, np.ndarray):
        return Image.fromarray(picture)
    return _from_file(picture)


def _from_file(file: IO[bytes]) -> Image.Image:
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
