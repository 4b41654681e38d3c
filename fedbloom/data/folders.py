"""Reads an image folder, which has a subfolder for each class."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from fedbloom.data.listing import Images, Listing, Problems
from fedbloom.errors import DataError

# Anything else must be an image, so that none is passed over in silence.
_NOT_IMAGES = {".txt", ".md", ".csv", ".json", ".xml", ".db", ".ini"}


def splits(root: Path) -> tuple[Path, Path | None]:
    """The folder of the training images, and that of the test images if there is one."""
    inside = [path for path in _visible(root) if path.is_dir()]
    train, test, validation = (
        [
            path
            for path in inside
            if re.search(rf"(^|[\W_])({words})(set|data)?($|[\W_])", path.name.lower())
        ]
        for words in ("train(ing)?", "test(ing)?|eval", "val|valid(ation)?")
    )
    if not any(path.is_dir() for folder in train for path in _visible(folder)):
        return root, None  # "train" may be a class
    if others := [
        path.name for path in inside if path not in {train[0], *test[:1], *validation[:1]}
    ]:
        raise DataError(
            f"{root} has {others[0]!r} beside {train[0].name!r}. Give the folders that are meant "
            "as dataset and test-data."
        )
    return train[0], next(iter(test + validation), None)


def read(root: Path, problems: Problems) -> Listing:
    files: list[Path] = []
    labels: list[str] = []
    for entry in _visible(root):
        if entry.is_dir():
            files += files_under(entry)
            labels += [entry.name] * (len(files) - len(labels))
        elif entry.suffix.lower() not in _NOT_IMAGES:
            problems.add(str(entry), "it is in no class's subfolder.")
    if not files:
        raise DataError(f"{root} has no images in subfolders. It needs one subfolder a class.")
    return Listing(str(root), [str(file) for file in files], labels, image_files(files))


def files_under(folder: Path) -> list[Path]:
    files = []
    for entry in _visible(folder):
        if entry.is_dir():
            files += files_under(entry)
        elif entry.suffix.lower() not in _NOT_IMAGES:
            files.append(entry)
    return files


def image_files(files: Sequence[Path]) -> Images:
    stamp = hashlib.sha256()
    for file in files:
        try:
            stat = file.stat()
            seen = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        except (OSError, ValueError):
            seen = (0, 0, 0)  # decoding will say what is wrong
        stamp.update(os.fsencode(f"{file}{seen}"))
    return Images([str(file) for file in files], lambda i: files[i].open("rb"), stamp.hexdigest())


def _visible(folder: Path) -> list[Path]:
    entries = (p for p in folder.iterdir() if p.name[0] != "." and p.name != "__MACOSX")
    return sorted(entries, key=lambda path: path.name)
