"""Tells what kind of data a path holds, and which of its parts are for training and for testing."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedbloom.data import arrays, folders, hub, labels
from fedbloom.data.listing import Listing, Read, Reading
from fedbloom.errors import DataError, legible
from fedbloom.settings import HUB

TABLES = (".csv", ".tsv", ".tab", ".data", ".txt", ".xlsx", ".xlsm", ".xls", ".parquet", ".pq")
FILES = (*TABLES, ".npz", ".json")
_NO_EXAMPLES = r"readme|licen[cs]e|notes|citation|.*(submission|dictionary|codebook).*"


@dataclass(frozen=True)
class Source:
    train: dict[str, Read]  # by name. If there are several, each is a client
    test: Sequence[Read] = ()
    remarks: Sequence[str] = ()

    def training(self, how: Reading) -> dict[str, Listing]:
        with _legibly():
            return {name: read(how) for name, read in self.train.items()}

    def testing(self, how: Reading) -> list[Listing]:
        with _legibly():
            return [read(how) for read in self.test]

    def for_testing(self) -> "Source":
        """What is given as test data is all for testing, unless it sets some apart itself."""
        return Source({}, self.test or list(self.train.values()), self.remarks)


def source(name: str) -> Source:
    with _legibly():
        if name.startswith(HUB):
            return _pair(name, *hub.splits(name.removeprefix(HUB)))
        if (path := Path(name)).is_dir():
            return _folder(path)
        if path.suffix.lower() == ".npz":
            return _pair(name, *arrays.npz(path))
        return Source({name: _file(path)})


def _pair(name: str, train: Read, test: Read | None) -> Source:
    return Source({name: train}, [test] if test else [])


def _file(path: Path) -> Read:
    if path.suffix.lower() == ".json":
        return partial(arrays.leaf, [path])
    from fedbloom.data import tables  # its libraries are slow to import

    return partial(tables.read, path)


def _folder(root: Path) -> Source:
    inside = folders.visible(root)
    pictured = [path for path in inside if path.is_dir() and folders.has_images(path)]
    results = [path for path in pictured if any(path.rglob("config.toml"))]  # with their plots
    if len(pictured) - len(results) < 2 and not folders.by_split(pictured)[0]:
        files = [path for path in inside if path.is_file()]
        tables = [
            p
            for p in files
            if p.suffix.lower() in TABLES and not re.fullmatch(_NO_EXAMPLES, p.stem.lower())
        ]
        if tables:
            return _tables(tables, [path.name for path in inside if path not in tables])
        if leaf := _leaf(root, inside):
            return leaf
    train, test = folders.splits(root)
    return Source(
        {str(root): partial(folders.read, train)}, [partial(folders.read, test)] if test else []
    )


def _tables(paths: Sequence[Path], others: Sequence[str]) -> Source:
    train, test, validation = folders.by_split(paths)
    apart = (test or validation) if train else []
    unused = [path.name for path in validation if train and test]
    files = {legible(p.stem): p for p in paths if not (train and p in test + validation)}
    if twin := next((p for p in paths if files.get(legible(p.stem), p) != p), None):
        raise DataError(f"{twin} and {files[legible(twin.stem)]} would be one client. Remove one.")
    passed = [*others, *unused]
    return Source(
        {name: _file(files[name]) for name in labels.ordered(files)},
        [*map(_file, apart)],
        [f"passed over {', '.join(passed[:5])}{', ...' * (len(passed) > 5)}"] * bool(passed),
    )


def _leaf(root: Path, inside: Sequence[Path]) -> Source | None:
    """LEAF writes many files, in train/ and test/ once they are split."""

    def files(paths: Sequence[Path]) -> list[Path]:
        found = (file for p in paths for file in (folders.visible(p) if p.is_dir() else [p]))
        return [file for file in found if file.suffix.lower() == ".json"]

    train, test, validation = map(files, folders.by_split(inside))
    apart = (test or validation) if train else []
    if not (train := train or files([path for path in inside if path.is_file()])):
        return None
    return _pair(
        str(root), partial(arrays.leaf, train), partial(arrays.leaf, apart) if apart else None
    )


@contextmanager
def _legibly() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error
