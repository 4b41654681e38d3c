"""A task whose data is spread over real sites, which must agree on classes and preprocessing."""

import statistics
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from fedbloom.data import columns, labels, own
from fedbloom.data.cache import Size
from fedbloom.data.examples import Data, Examples, Schema
from fedbloom.data.listing import Images, Listing, Problems
from fedbloom.data.sheets import key
from fedbloom.errors import DataError, RefusalError
from fedbloom.models import named
from fedbloom.settings import Settings
from fedbloom.tasks import workload
from fedbloom.tasks.classification import Classification
from fedbloom.tasks.task import Task


class Holdings(BaseModel):
    """What a site tells the server of its data."""

    count: NonNegativeInt
    classes: tuple[str, ...] = ()  # only if the settings list none
    shape: tuple[int, ...] = ()
    features: tuple[str, ...] = ()


def read(
    source: str, settings: Settings, schema: Schema | None, test: bool = False
) -> tuple[Holdings, Examples]:
    """The examples at `source`: as `schema` has them, or as they come while there is none."""
    problems = Problems()
    chosen = schema.features if schema and test else None  # by the server, for its own file
    listing, apart = own.read(source, settings, problems, chosen)
    listing = apart if test and apart else listing
    given = tuple(map(labels.clean, settings.classes))
    if schema:
        listing = listing if test else _in_order(listing, schema)
        if given and given != schema.classes:
            raise RefusalError("The server names other classes than this site's folder.")
        given = schema.classes
    classes = given or labels.classes_of(listing, problems)
    numbers = labels.number(listing, classes, "is not among the run's classes", problems)
    if schema and schema.images != isinstance(listing.inputs, Images):
        raise DataError(f"{source} is not of one kind with the other sites' data.")
    size = named.decoding_size(settings, schema)
    found = own.examples(listing, numbers, size, settings, problems)
    if schema and schema.decoded not in ((), found.inputs.shape[1:]):
        size = Size(schema.decoded, framing=schema.framing)
        found = own.examples(listing, numbers, size, settings, problems)
    problems.stop()
    told = () if given else classes
    shape, features = found.inputs.shape[1:], listing.features
    return Holdings(count=len(found), classes=told, shape=shape, features=features), found


def _in_order(listing: Listing, schema: Schema) -> Listing:
    """The server's schema can order a site's features, but never choose them."""
    ours, theirs = list(listing.features), schema.features
    if sorted(map(key, ours)) != sorted(map(key, theirs)):
        raise RefusalError("The server names other columns than this site's folder lets it read.")
    if isinstance(listing.inputs, Images):
        return listing
    order = columns.positions(ours, theirs)
    return replace(listing, inputs=listing.inputs.take(order, axis=1), features=theirs)


def agree(sites: Mapping[str, Holdings], settings: Settings) -> Schema:
    """One schema for all sites, not yet scaled or fitted to the model."""
    (first, sample), *_ = sites.items()
    for name, site in sites.items():
        if len(site.shape) != len(sample.shape):
            raise DataError(f"Of {first} and {name}, one has images and the other a table.")
        if odd := {*map(key, site.features)} ^ {*map(key, sample.features)}:
            raise DataError(f"Only one of {first} and {name} has the columns {sorted(odd)}.")
    named = labels.ordered(name for site in sites.values() for name in site.classes)
    spellings: dict[str, str] = {}
    for name in named:
        if (other := spellings.setdefault(labels.loosely(name), name)) != name:
            raise DataError(f"The sites have {other!r} and {name!r}. Mend one, or set classes.")
    classes = tuple(map(labels.clean, settings.classes)) or named
    if len(classes) < 2:
        raise DataError(f"The sites have only the classes {classes}; they need two or more.")
    schema = Schema(
        classes=classes, shape=sample.shape, features=sample.features, clients=(*sites,)
    )
    if not schema.images:
        return schema
    shapes = [site.shape for site in sites.values()]
    sides = sample.shape[1:]
    if any(shape[1:] != sides for shape in shapes):
        sides = (statistics.median_low(max(shape[1:]) for shape in shapes),) * 2
    shape = (max(shape[0] for shape in shapes), *sides)
    return schema.but(shape=shape, decoded=shape)


def task_at_site(settings: Settings, schema: Schema | None, data: str) -> Task:
    if settings.task:
        task = workload.own_task(settings)
        task.site_data = Path(data)
        return task
    assert schema is not None
    _, examples = read(data, settings, schema)
    own_data = Data(schema, examples, examples.take(np.arange(0)))
    return Classification(settings, own_data, [np.arange(len(examples))] * settings.num_clients)


def task_at_server(settings: Settings, schema: Schema | None) -> Task:
    if schema is None:
        return workload.own_task(settings)
    test = nothing = Examples.whole(np.zeros(0), np.zeros(0, np.int64))
    if settings.test_data:
        _, test = read(settings.test_data, settings, schema, test=True)
    return Classification(settings, Data(schema, nothing, test), [])
