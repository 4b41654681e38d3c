"""Finds image files: in a folder with a subfolder for each class, or beside a list of them."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import numpy as np

from fedbloom.data import identifiers
from fedbloom.data.listing import Images, Listing, Reading, Texts
from fedbloom.data.problems import Problems
from fedbloom.errors import DataError
from fedbloom.settings import Settings

Parts: TypeAlias = tuple[str, ...]  # of an image's path, within the set

# Anything else must be an image, so that none is passed over in silence.
_NOT_IMAGES = {".txt", ".md", ".csv", ".json", ".xml", ".db", ".ini", ".tsv", ".xlsx", ".parquet"}
_IMAGES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".tif",
    ".tiff",
    ".bmp",
    ".gif",
    ".webp",
    ".ppm",
    ".pgm",
    ".jp2",
}
_FOLDER = "folder"  # as a column, the first folder in each image's path
_DEPTH = 4  # of the folders in which a list's images are looked for


def by_split(paths: Sequence[Path]) -> list[list[Path]]:
    """Those that are named for training, for testing and for validation."""
    return [
        [p for p in paths if re.search(rf"(^|[\W_])({words})(set|data)?($|[\W_])", p.name.lower())]
        for words in ("train(ing)?", "test(ing)?|eval", "val|valid(ation)?")
    ]


def splits(root: Path) -> tuple[Path, Path | None]:
    """The folder of the training images, and that of the test images if there is one."""
    inside = [path for path in visible(root) if path.is_dir()]
    train, test, validation = by_split(inside)
    if not any(path.is_dir() for folder in train for path in visible(folder)):
        return root, None  # "train" may be a class
    if others := [
        path.name for path in inside if path not in {train[0], *test[:1], *validation[:1]}
    ]:
        raise DataError(
            f"{root} has {others[0]!r} beside {train[0].name!r}. Give the folders that are meant "
            "as dataset and test-data."
        )
    return train[0], next(iter(test + validation), None)


def read(root: Path, how: Reading) -> Listing:
    files: list[Path] = []
    for entry in visible(root):
        if entry.is_dir():
            files += files_under(entry)
        elif entry.suffix.lower() not in _NOT_IMAGES:
            how.problems.add(str(entry), "it is in no class's subfolder.")
    if not files:
        raise DataError(f"{root} has no images in subfolders. It needs one subfolder a class.")
    paths, owners = [file.parts[len(root.parts) :] for file in files], None
    if not how.old and _by_client(root, paths, how.settings):
        owners, paths = Texts.of(parts[0] for parts in paths), [parts[1:] for parts in paths]
    labels = [parts[0] for parts in paths]
    train, test, validation = by_split([root / name for name in set(labels)])
    if train and test + validation and not how.old:
        raise DataError(
            f"{train[0]} and {(test + validation)[0]} have no subfolders for the classes. Give as "
            "dataset the table that lists each image with its label."
        )
    numbers = None
    with suppress(ValueError):
        asked = how.settings.label_kind == "number"
        numbers = np.array(labels, np.float64) if asked else None
    names = [str(file) for file in files]
    listing = Listing(str(root), names, Texts.of(labels), image_files(files), numbers, owners)
    lists = [entry.name for entry in visible(root) if entry.suffix.lower() in (".csv", ".xlsx")]
    remarks = [
        f"the classes are the subfolders; to take them from {name}, give that" for name in lists
    ]
    return replace(listing, identifiers=_subfolders(paths) | _patients(paths), remarks=remarks)


def _by_client(root: Path, paths: Sequence[Parts], settings: Settings) -> bool:
    """Whether the first folders are clients, and the classes are within them."""
    if not all(len(parts) > 2 for parts in paths) or settings.label_column == _FOLDER:
        return False
    if settings.client_column == _FOLDER:
        return True
    pairs = {parts[:2] for parts in paths}
    outer, inner = {first for first, _ in pairs}, Counter(second for _, second in pairs)
    everywhere = sorted(name for name, count in inner.items() if count == len(outer) > 1)
    if len(everywhere) >= max(2, len(inner) / 2):
        raise DataError(
            f"All folders in {root}, such as {min(outer)!r}, have the subfolders {everywhere[0]!r} "
            f"and {everywhere[1]!r}. If those are the classes, and the folders are sites, set "
            f"client-column to {_FOLDER}. If the folders are the classes, set label-column to that."
        )
    return False


def _subfolders(paths: Sequence[Parts]) -> dict[str, Texts]:
    """Many folders within a class are patients, or series, whose images belong together."""
    within = Counter(parts[0] for parts in {parts[:2] for parts in paths if len(parts) > 2})
    names = Texts.of(parts[1] if parts[2:] and within[parts[0]] >= 5 else "" for parts in paths)
    return {"subfolder": names} if len(names.values) > 1 else {}


def _patients(paths: Sequence[Parts]) -> dict[str, Texts]:
    """Those that the paths name, unless that is only how a class numbers its images."""
    ids = [identifiers.in_path("/".join(parts[1:])) for parts in paths]
    named = [(parts[0], id_) for parts, id_ in zip(paths, ids, strict=True) if id_]
    return {"patient": Texts.of(ids)} if len(set(named)) < len(named) else {}


class Finder:
    """Finds what a list names: a path from the list, or an id without folder or extension."""

    def __init__(self, listed_in: Path) -> None:
        self.root, self.split = listed_in.parent, by_split([listed_in])

    def find(self, name: str) -> list[Path]:
        path = self.root / (name := name.replace("\\", "/"))
        if os.path.isfile(path):  # noqa: PTH113 - it takes any text
            return [path]
        parts = Path(name).parts
        alike = self._by_name.get("/".join(parts[-2:]), ())
        found = [other for other in alike if other.parts[-len(parts) : -1] == parts[:-1]]
        # train.csv and test.csv may both number their images from 1.
        own = [p for p in found if self._in_own_split(p)] if len(found) > 1 else []
        return own or found

    def _in_own_split(self, path: Path) -> bool:
        folders = [*map(Path, path.relative_to(self.root).parent.parts)]
        return any(a and b for a, b in zip(self.split, by_split(folders), strict=True))

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        index = defaultdict[str, list[Path]](list)
        for folder, inner, names in os.walk(self.root, followlinks=True):
            deep = len(Path(folder).parts) - len(self.root.parts) >= _DEPTH
            inner[:] = [] if deep else sorted(n for n in inner if n[0] != "." and n != "__MACOSX")
            for name in names:
                if (path := Path(folder, name)).suffix.lower() in _IMAGES:
                    for end in (name, path.stem):
                        index[end].append(path)
                        index[f"{path.parent.name}/{end}"].append(path)
        return index


def listed(names: Sequence[str], path: Path, places: Sequence[str], problems: Problems) -> Images:
    finder, files = Finder(path), []
    for row, name in enumerate(names):
        first, *others = finder.find(name) or [path.parent / name.replace("\\", "/")]
        files.append(first)
        for other in others[:1]:
            problems.add(places[row], f"{name!r} may be {first} or {other}. Give its whole path.")
    return image_files(files)


def has_images(folder: Path) -> bool:
    walked = os.walk(folder, followlinks=True)
    return any(Path(name).suffix.lower() in _IMAGES for *_, names in walked for name in names)


def files_under(folder: Path) -> list[Path]:
    files = []
    for entry in visible(folder):
        if entry.is_dir():
            files += files_under(entry)
        elif entry.suffix.lower() not in _NOT_IMAGES:
            files.append(entry)
    return files


def image_files(files: Sequence[Path]) -> Images:
    return Images([str(file) for file in files], lambda i: files[i].open("rb"), stamp(files))


def stamp(files: Sequence[Path]) -> str:
    """It changes when any of them does."""
    digest = hashlib.sha256()
    for file in files:
        try:
            stat = file.stat()
            seen = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        except (OSError, ValueError):
            seen = (0, 0, 0)  # decoding will say what is wrong
        digest.update(os.fsencode(f"{file}{seen}"))
    return digest.hexdigest()


def visible(folder: Path) -> list[Path]:
    """Without hidden files, and the lock that Excel keeps beside an open workbook."""
    entries = (p for p in folder.iterdir() if not p.name.startswith((".", "~$", "__MACOSX")))
    return sorted(entries, key=lambda path: path.name)
