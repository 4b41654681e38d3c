"""Turns a user's files into `Data`: read, check, number the labels, and hold a test set out."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedbloom import seeds
from fedbloom.core.wire import Vector
from fedbloom.data import cache, columns, folders, hub, labels, tables
from fedbloom.data.examples import Data, Examples, Schema, checksum
from fedbloom.data.listing import Images, Listing, Problems
from fedbloom.errors import DataError
from fedbloom.settings import HUB, Settings


def load(settings: Settings, size: cache.Size) -> Data:
    problems = Problems()
    listed, listed_test = read(settings.dataset, settings, problems)
    if settings.test_data:
        first, second = read(settings.test_data, settings, problems, listed.features)
        listed_test = second or first
    classes = tuple(map(labels.clean, settings.classes)) or labels.classes_of(listed, problems)
    numbers = labels.number(listed, classes, "is not among classes", problems)
    clients, owners = labels.owners_of(listed, problems)
    if listed_test:
        if isinstance(listed_test.inputs, Images) != isinstance(listed.inputs, Images):
            raise DataError(f"{listed_test.source} must be of one kind with {listed.source}.")
        test_numbers = labels.number(listed_test, classes, "is not in the training data", problems)
    train = examples(listed, numbers, size, settings, problems)
    shape = train.inputs.shape[1:]
    if listed_test:
        alike = cache.Size(shape, framing=size.framing)
        test = examples(listed_test, test_numbers, alike, settings, problems)
    problems.stop()
    if len(classes) < 2:
        raise DataError(f"{listed.source} has only the class {classes[0]!r}; it needs two or more.")

    owners = None if owners is None else owners[train.rows]
    if not listed_test:
        held = _held_out(train.labels, owners, settings)
        train, test = train.take(~held), train.take(held)
        owners = None if owners is None else owners[~held]
    schema = Schema(classes=classes, shape=shape, features=listed.features, clients=clients)
    if schema.images:
        return Data(schema.but(decoded=shape), train, test, owners)
    return Data(scaled(schema, settings, moments(train)), train, test, owners)


def read(
    source: str, settings: Settings, problems: Problems, features: tuple[str, ...] | None = None
) -> tuple[Listing, Listing | None]:
    """The examples at `source`, and its test examples if it sets some apart."""
    if source.startswith(HUB):
        return hub.read(source.removeprefix(HUB), settings, problems)
    path = Path(source)
    try:
        if not path.is_dir():
            return tables.read(path, settings, problems, features), None
        train, test = folders.splits(path)
        return folders.read(train, problems), folders.read(test, problems) if test else None
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def examples(
    listing: Listing, numbers: Vector, size: cache.Size, settings: Settings, problems: Problems
) -> Examples:
    if not isinstance(listing.inputs, Images):
        return Examples.whole(listing.inputs, numbers)
    folder = Path(settings.data_dir).expanduser() / "images"
    pixels, sums = cache.decoded(listing, size, folder, problems)
    # Ordered by content, so that the same images train alike however they are named or listed.
    rows = np.lexsort((sums, numbers))
    return Examples(pixels, rows, numbers[rows], checksum(sums[rows], numbers[rows]))


def with_schema(data: Data, schema: Schema) -> Data:
    """A table gets the schema's columns, in its order."""
    if schema.features == data.schema.features:
        return replace(data, schema=schema)
    order = columns.positions(data.schema.features, schema.features)
    train, test = (
        replace(part, inputs=part.inputs.take(order, 1), checksum=checksum(part.checksum, order))
        for part in (data.train, data.test)
    )
    return Data(schema, train, test, data.owners)


def moments(table: Examples) -> Vector:
    """For each feature: the count, the sum, and the sum of squares. Sites' moments add up."""
    values = table.inputs[table.rows]
    return np.stack([np.full(values.shape[1], len(values)), values.sum(0), (values**2).sum(0)])


def scaled(schema: Schema, settings: Settings, sums: Vector | None) -> Schema:
    """`sums` are the training data's `moments`; only standard scaling needs them."""
    if settings.scaling != "standard" or sums is None:
        return schema.but(log=settings.scaling == "log")
    mean = sums[1] / sums[0]
    variance = sums[2] / sums[0] - mean**2
    varies = variance > 1e-13 * mean**2  # below that it is rounding
    std = np.where(varies, np.sqrt(abs(variance)), np.maximum(1, 1e-6 * abs(mean)))
    return schema.but(mean=mean.tolist(), std=std.tolist())


def _held_out(classes: Vector, owners: Vector | None, settings: Settings) -> Vector:
    """A seeded share of each class. Every class and every client keeps an example to train on."""
    order = seeds.generator(settings.seed, "test set").permutation(len(classes))
    free = np.ones(len(classes), bool)
    for groups in (classes, classes if owners is None else owners):
        free[np.unique(groups[order], return_index=True)[1]] = False
    held = np.zeros(len(classes), bool)
    for label, count in zip(*np.unique(classes, return_counts=True), strict=True):
        candidates = order[free & (classes[order] == label)]
        held[candidates[: round(count * settings.test_fraction)]] = True
    return held
