"""Decodes a set of images once, into a file that every process then maps into memory."""

import contextlib
import hashlib
import shutil
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from filelock import FileLock
from rich.console import Console
from rich.progress import track

from fedbloom.core.wire import Vector
from fedbloom.data import pixels
from fedbloom.data.examples import checksum
from fedbloom.data.framing import Framing
from fedbloom.data.listing import Images, Listing, Picture
from fedbloom.data.problems import Problems
from fedbloom.errors import DataError

T = TypeVar("T")
_DECODER = 3  # raise this when `pixels.decode` changes what it gives
OUT_OF_RANGE = "its values are outside 0 to 65535, or as floats 0 to 1, and no range is fitted."
_FACTS = np.dtype([("sum", "u4"), ("print", "u4"), ("extremes", "f4", 2), ("clipped", bool)])


@dataclass(frozen=True)
class Size:
    """The shape to decode to: the one given, or else one that suits the images."""

    shape: tuple[int, ...] = ()
    side: int = 0
    largest: int = 64
    framing: Framing | None = field(default=None, repr=False)
    levels: tuple[float, ...] = ()  # and `old`: as for `pixels.decode`
    old: bool = False

    def decode(self, picture: Picture, shape: tuple[int, ...]) -> pixels.Pixels:
        return pixels.decode(picture, shape, self.framing, self.levels, self.old)

    def suiting(self, found: list[tuple[int, int, int]]) -> tuple[int, ...]:
        channels, sides = max(shape[0] for shape in found), {shape[1:] for shape in found}
        if self.shape:
            return self.shape
        if not self.side and len(sides) == 1 and max(found[0][1:]) <= self.largest:
            return (channels, *sides.pop())
        usual = statistics.median_low(max(shape[1:]) for shape in found)
        side = self.framing.crop if self.framing else self.side or min(usual, self.largest)
        return channels, side, side


class Decoded(NamedTuple):
    pixels: Vector  # (n, channels, height, width), in 16 bits if any image is deep
    sums: Vector  # a checksum of each
    prints: Vector  # one that does not depend on the levels
    extremes: Vector
    clipped: Vector


def decoded(listing: Listing, size: Size, folder: Path, problems: Problems) -> Decoded:
    images = listing.inputs
    assert isinstance(images, Images)
    key = listing.source, size, *(size.framing or ())
    name = hashlib.sha256(ascii(key).encode()).hexdigest()[:16]
    path = folder / f"{name}-{_DECODER}-{images.stamp[:24]}.npy"
    if found := _open(path):  # the folder may be read-only
        return found
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # the images may be private
        with FileLock(folder / f"{name}.lock"):
            if not (found := _open(path)):
                _renew(path, name, lambda draft: _write(draft, listing, size, problems))
    except OSError as error:
        raise DataError(
            f"Cannot keep the decoded images in {folder}: {error.strerror}. Set another data-dir."
        ) from error
    if not (found := found or _open(path)):
        raise DataError(f"{path} does not hold what was written. Set another data-dir.")
    return found


def reading(
    listing: Listing, index: int, read: Callable[[Picture], T], problems: Problems
) -> T | None:
    """Apply `read` to one of the listing's images, and note it if that fails."""
    assert isinstance(listing.inputs, Images)
    try:
        picture = listing.inputs.open(index)
        with contextlib.nullcontext() if isinstance(picture, np.ndarray) else picture:
            return read(picture)
    except Exception as error:  # noqa: BLE001 - decoders fail in many ways
        place, name = listing.places[index], listing.inputs.names[index]
        image = "the image" if name == place else f"the image {name!r}"
        problems.add(place, f"{image} cannot be read: {getattr(error, 'strerror', None) or error}.")
        return None


def _open(path: Path) -> Decoded | None:
    """Nothing if it is absent or damaged."""
    with contextlib.suppress(OSError, ValueError, EOFError):
        images, facts = np.asarray(np.load(path, mmap_mode="r")), np.load(_beside(path))
        if np.array_equal([*map(checksum, images)], facts["sum"]):
            return Decoded(images, *(facts[name] for name in _FACTS.names or ()))
    return None


def _beside(path: Path) -> Path:
    return path.with_suffix(".sums.npy")


def _renew(path: Path, name: str, write: Callable[[Path], Vector]) -> None:
    for stale in path.parent.glob(f"{name}-*"):
        with contextlib.suppress(PermissionError):  # Windows keeps a file that is mapped
            stale.unlink()
    draft = path.with_suffix(".part")
    try:
        np.save(_beside(path), write(draft))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _write(path: Path, listing: Listing, size: Size, problems: Problems) -> Vector:
    count, known = len(listing), len(problems.found)
    found = {i: m for i in range(count) if (m := reading(listing, i, pixels.measure, problems))}
    if not found:
        problems.stop()
    shape = size.suiting([measures.shape for measures in found.values()])
    kind = np.dtype("<u2" if any(m.deep for m in found.values()) and not size.old else "u1")
    if (needed := count * int(np.prod(shape)) * kind.itemsize) > shutil.disk_usage(
        path.parent
    ).free:
        raise DataError(
            f"The decoded images need {needed:,} bytes in {path.parent}, which has less room. "
            "Set a smaller image-size or another data-dir."
        )
    facts = np.zeros(count, _FACTS)
    with path.open("wb") as out:  # in sequence, so that memory does not grow with the set
        header = {"descr": kind.str, "fortran_order": False, "shape": (count, *shape)}
        np.lib.format.write_array_header_1_0(out, header)
        for i in _with_progress(list(found), f"Decoding {count:,} images"):
            if image := reading(listing, i, lambda picture: size.decode(picture, shape), problems):
                values = image.values if image.values.dtype == kind else widened(image.values)
                total = checksum(values)
                facts[i] = total, image.fingerprint or total, image.extremes, image.clipped
                out.write(values.tobytes())
    if len(problems.found) > known:
        problems.stop()
    return facts


def widened(values: Vector) -> Vector:
    """In 16 bits, with white still white."""
    return values.astype(np.uint16) * np.uint16(257) if values.dtype == np.uint8 else values


def _with_progress(items: list[int], text: str) -> Iterable[int]:
    console = Console(stderr=True)
    if console.is_terminal:
        return track(items, text, console=console, transient=True)
    if len(items) >= 1000:
        console.print(text)
    return items
