"""Reads a Hugging Face data set, and partitions with Flower Datasets. Needs the extra `hf`."""

import copy
import importlib
import io
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedbloom import references
from fedbloom.core.wire import Vector
from fedbloom.data import columns, folders
from fedbloom.data.examples import Data
from fedbloom.data.listing import Images, Listing, Problems
from fedbloom.errors import DataError, SettingsError, explained
from fedbloom.settings import Settings


def _import(module: str) -> Any:
    with explained(SettingsError, "This needs the extra hf", 'In fedbloom: pip install ".[hf]"'):
        return importlib.import_module(module)


def read(name: str, settings: Settings, problems: Problems) -> tuple[Listing, Listing | None]:
    """`name` is a data set on the hub, or a folder. Returns its train and test splits."""
    datasets = _import("datasets")
    saved = any(Path(name, file).exists() for file in ("dataset_dict.json", "state.json"))
    with explained(DataError, f"Cannot load hf:{name}"):
        found = datasets.load_from_disk(name) if saved else datasets.load_dataset(name)
    found = found if isinstance(found, dict) else {"train": found}
    if "train" not in found:
        raise DataError(f"hf:{name} has no split 'train', only {', '.join(found)}.")
    train = _listing(found["train"], f"hf:{name}, train", settings, None, problems)
    for split in ("test", "validation"):
        if split in found:
            where = f"hf:{name}, {split}"
            return train, _listing(found[split], where, settings, train.features, problems)
    return train, None


def _listing(
    split: Any,
    source: str,
    settings: Settings,
    features: tuple[str, ...] | None,
    problems: Problems,
) -> Listing:
    datasets, names = _import("datasets"), split.column_names
    pictures = [name for name in names if isinstance(split.features[name], datasets.Image)]
    if len(pictures) == 1 and not settings.path_column:
        settings = settings.replace(path_column=pictures[0])
    where = columns.assign(names, settings, source, features)
    if where.label is None:
        raise DataError(f"{source} has the columns {names}. Set label-column to one of them.")
    places = [f"{source} row {i}" for i in range(len(split))]

    def texts(column: int) -> list[str]:
        named = dict(enumerate(getattr(split.features[names[column]], "names", ())))
        return ["" if v is None else str(named.get(v, v)) for v in split[names[column]][:]]

    inputs: Images | Vector
    if where.path is None:
        inputs = np.zeros((len(split), len(where.features)))
        for j, name in enumerate(names[i] for i in where.features):
            try:
                inputs[:, j] = split[name][:]
            except (ValueError, TypeError):
                problems.add(source, f"column {name!r} is not numbers. Name it in ignore-columns.")
        for i, j in np.argwhere(~np.isfinite(inputs)):
            problems.add(places[i], f"column {names[where.features[j]]!r} is empty or not finite.")
    else:
        inputs = _images(split, names[where.path], places)
    owners = None if where.client is None else texts(where.client)
    used = features or tuple(names[i] for i in where.features)
    return Listing(source, places, texts(where.label), inputs, used, owners)


def _images(split: Any, column: str, places: list[str]) -> Images:
    raw = split.select_columns(column).cast_column(column, _import("datasets").Image(decode=False))

    def open_image(index: int) -> IO[bytes]:
        entry = raw[index][column]
        return io.BytesIO(entry["bytes"]) if entry["bytes"] else Path(entry["path"]).open("rb")

    linked = raw.data.column(column).chunks
    files = [path for chunk in linked for path in chunk.field("path").to_pylist() if path]
    files += [file["filename"] for file in split.cache_files]
    return Images(places, open_image, folders.image_files([*map(Path, files)]).stamp)


def partition(data: Data, settings: Settings) -> list[Vector]:
    """The partitioner sees the class numbers as "label", and any client-column."""
    partitioner = references.find(settings, "partition")
    if not isinstance(partitioner, _import("flwr_datasets.partitioner").Partitioner):
        raise SettingsError(f"partition: {settings.partition} is no Flower Datasets Partitioner.")
    table = dict.fromkeys(["label", settings.label_column or "label"], data.train.labels)
    if data.owners is not None:
        table[settings.client_column] = data.owners
    with explained(SettingsError, "partition: the partitioner failed"):
        partitioner = copy.deepcopy(partitioner)  # it takes a data set only once
        rows = {"fedbloom-row": np.arange(len(data.train))}
        partitioner.dataset = _import("datasets").Dataset.from_dict(table | rows)
        parts = map(partitioner.load_partition, range(partitioner.num_partitions))
        return [np.array(part["fedbloom-row"][:], np.int64) for part in parts]
