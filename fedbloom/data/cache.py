"""Decodes a set of images once, into a file that every process then maps into memory."""

import contextlib
import hashlib
import shutil
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from filelock import FileLock
from rich.console import Console
from rich.progress import track

from fedbloom.core.wire import Vector
from fedbloom.data import pixels
from fedbloom.data.examples import checksum
from fedbloom.data.framing import Framing
from fedbloom.data.listing import Images, Listing, Problems
from fedbloom.errors import DataError

_DECODER = 1  # raise this when `pixels.decode` changes what it gives


@dataclass(frozen=True)
class Size:
    """The shape to decode to: the one given, or else one that suits the images."""

    shape: tuple[int, ...] = ()
    side: int = 0
    largest: int = 64
    framing: Framing | None = field(default=None, repr=False)

    def suiting(self, found: list[tuple[int, int, int]]) -> tuple[int, ...]:
        channels, sides = max(shape[0] for shape in found), {shape[1:] for shape in found}
        if self.shape:
            return self.shape
        if not self.side and len(sides) == 1 and max(found[0][1:]) <= self.largest:
            return (channels, *sides.pop())
        usual = statistics.median_low(max(shape[1:]) for shape in found)
        side = self.framing.crop if self.framing else self.side or min(usual, self.largest)
        return channels, side, side


def decoded(
    listing: Listing, size: Size, folder: Path, problems: Problems
) -> tuple[Vector, Vector]:
    """The images as (n, channels, height, width) bytes, and a checksum of each."""
    images = listing.inputs
    assert isinstance(images, Images)
    key = listing.source, size, *(size.framing or ())
    name = hashlib.sha256(ascii(key).encode()).hexdigest()[:16]
    path = folder / f"{name}-{_DECODER}-{images.stamp[:24]}.npy"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # the images may be private
    with FileLock(folder / f"{name}.lock"):
        with contextlib.suppress(OSError, ValueError, EOFError):  # absent or damaged
            return _open(path)
        for stale in folder.glob(f"{name}-*"):
            with contextlib.suppress(PermissionError):  # Windows keeps a file that is mapped
                stale.unlink()
        draft = path.with_suffix(".part")
        try:
            np.save(path.with_suffix(".sums.npy"), _write(draft, listing, images, size, problems))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        return _open(path)


def _open(path: Path) -> tuple[Vector, Vector]:
    return np.asarray(np.load(path, mmap_mode="r")), np.load(path.with_suffix(".sums.npy"))


def _write(path: Path, listing: Listing, images: Images, size: Size, problems: Problems) -> Vector:
    count, known = len(images.names), len(problems.found)
    found = {i: s for i in range(count) if (s := problems.reading(listing, i, pixels.measure))}
    if not found:
        problems.stop()
    shape = size.suiting(list(found.values()))
    if (needed := count * int(np.prod(shape))) > shutil.disk_usage(path.parent).free:
        raise DataError(
            f"The decoded images need {needed:,} bytes in {path.parent}, which has less room. "
            "Set a smaller image-size or another data-dir."
        )
    sums = np.zeros(count, np.uint32)
    with path.open("wb") as out:  # in sequence, so that memory does not grow with the set
        header = {"descr": "|u1", "fortran_order": False, "shape": (count, *shape)}
        np.lib.format.write_array_header_1_0(out, header)
        for i in _with_progress(list(found), f"Decoding {count:,} images"):
            image = problems.reading(listing, i, lambda f: pixels.decode(f, shape, size.framing))
            if image is not None:
                sums[i] = checksum(image)
                out.write(image.tobytes())
    if len(problems.found) > known:
        problems.stop()
    return sums


def _with_progress(items: list[int], text: str) -> Iterable[int]:
    console = Console(stderr=True)
    if console.is_terminal:
        return track(items, text, console=console, transient=True)
    if len(items) >= 1000:
        console.print(text)
    return items
