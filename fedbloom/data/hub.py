"""Reads a Hugging Face data set, and partitions with Flower Datasets. Needs the extra `hf`."""

import copy
import importlib
import io
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedbloom import references
from fedbloom.core.wire import Vector
from fedbloom.data import folders
from fedbloom.data.columns import find_all
from fedbloom.data.listing import Images, Listing, Read, Reading
from fedbloom.errors import DataError, SettingsError, explained
from fedbloom.settings import Settings


def _import(module: str) -> Any:
    with explained(SettingsError, "This needs the extra hf", 'In fedbloom: pip install ".[hf]"'):
        return importlib.import_module(module)


def splits(name: str) -> tuple[Read, Read | None]:
    """`name` is a data set on the hub, or a folder. Returns its train and test splits."""
    datasets = _import("datasets")
    saved = any(Path(name, file).exists() for file in ("dataset_dict.json", "state.json"))
    with explained(DataError, f"Cannot load hf:{name}"):
        found = datasets.load_from_disk(name) if saved else datasets.load_dataset(name)
    found = found if isinstance(found, dict) else {"train": found}
    if "train" not in found:
        raise DataError(f"hf:{name} has no split 'train', only {', '.join(found)}.")
    read = {split: partial(_listing, found[split], f"hf:{name}, {split}") for split in found}
    tests = [split for split in ("test", "validation") if split in found]
    tests = [split for split in tests if not _withheld(found[split], found["train"])]
    return read["train"], read[tests[0]] if tests else None


def _withheld(split: Any, train: Any) -> bool:
    """A benchmark keeps its test labels to itself, and writes -1 for each."""
    whole = [n for n, kind in split.features.items() if "int" in str(getattr(kind, "dtype", ""))]
    first = [name for name in whole if len(split) and split[name][0] == -1]
    return any(split.unique(n) == [-1] and train.unique(n) != [-1] for n in first)


def _listing(split: Any, source: str, how: Reading) -> Listing:
    import pyarrow as pa

    from fedbloom.data import typed
    from fedbloom.data.contents import Contents

    datasets, settings = _import("datasets"), how.settings
    pictures = [name for name, kind in split.features.items() if isinstance(kind, datasets.Image)]
    if settings.path_column and pictures:
        pictures = [pictures[find_all([settings.path_column], pictures, source, "path-column")[0]]]
    pictures = [name for name in pictures if name not in settings.ignore_columns]
    if len(pictures) > 1:
        raise DataError(f"{source} has the images {pictures}. Say which is meant with path-column.")
    names = [name for name in split.column_names if name not in pictures]
    table = split.select_columns(names).with_format("arrow")[:]
    cells = [table[name] for name in names]
    for i, name in enumerate(names):
        classes = getattr(split.features[name], "names", None)
        if classes and not (how.known and how.old and name in how.known.features):
            numbers = cells[i].fill_null(-1).to_numpy()  # -1 is no class
            cells[i] = pa.array(np.array([*classes, ""], object)[numbers], pa.string())
    sheet = typed.sheet(source, names, cells)
    images = _images(split, pictures[0], sheet.places) if pictures else None
    how = replace(how, settings=settings.replace(path_column=""))
    return Contents(sheet, how, images=images).listing()


def _images(split: Any, column: str, places: Sequence[str]) -> Images:
    raw = split.select_columns(column).cast_column(column, _import("datasets").Image(decode=False))

    def open_image(index: int) -> IO[bytes]:
        entry = raw[index][column]
        return io.BytesIO(entry["bytes"]) if entry["bytes"] else Path(entry["path"]).open("rb")

    linked = raw.data.column(column).chunks
    files = [path for chunk in linked for path in chunk.field("path").to_pylist() if path]
    files += [file["filename"] for file in split.cache_files]
    return Images(places, open_image, folders.stamp([*map(Path, files)]))


def partition(labels: Vector, owners: Vector | None, settings: Settings) -> list[Vector]:
    """The partitioner sees the class numbers as "label", and any client-column."""
    partitioner = references.find(settings, "partition")
    if not isinstance(partitioner, _import("flwr_datasets.partitioner").Partitioner):
        raise SettingsError(f"partition: {settings.partition} is no Flower Datasets Partitioner.")
    table = dict.fromkeys(["label", settings.label_column or "label"], labels)
    if owners is not None:
        table[settings.client_column or "client"] = owners
    with explained(SettingsError, "partition: the partitioner failed"):
        partitioner = copy.deepcopy(partitioner)  # it takes a data set only once
        rows = {"fedbloom-row": np.arange(len(labels))}
        partitioner.dataset = _import("datasets").Dataset.from_dict(table | rows)
        parts = map(partitioner.load_partition, range(partitioner.num_partitions))
        return [np.array(part["fedbloom-row"][:], np.int64) for part in parts]
