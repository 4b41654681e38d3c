"""A task whose data is spread over real sites, which must agree on classes and preparation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data import columns, labels, readers, splits
from fedbloom.data.examples import Data, Examples, Split
from fedbloom.data.holdings import Findings, Holdings
from fedbloom.data.listing import Listing, Reading, joined
from fedbloom.data.problems import Problems
from fedbloom.data.records import Records
from fedbloom.data.schema import Schema
from fedbloom.errors import DataError, RefusalError
from fedbloom.models import named
from fedbloom.settings import Settings
from fedbloom.tasks import workload
from fedbloom.tasks.supervised import Supervised
from fedbloom.tasks.task import Task


class SiteData:
    """A site's examples: as the `schema` has them, or as they come while there is none."""

    def __init__(self, path: str, client: int, settings: Settings, schema: Schema | None) -> None:
        how = Reading(settings, Problems(), schema if schema and schema.format == 1 else None)
        source = readers.source(path)
        if len(source.train) > 1:
            raise DataError(f"{path} has several tables. A site trains on one: join them.")
        (listing,) = source.training(how).values()
        self.told = Holdings.of(listing, how)
        classes = tuple(map(labels.clean, settings.classes))
        if schema and classes not in ((), schema.classes) and not how.old:
            raise RefusalError("The server names other classes than this site's folder.")
        if schema:
            _check_choice(schema, listing)
            listing = listing.agreeing(schema)
        classes = schema.classes if schema else classes or self.told.classes
        size = named.decoding_size(settings, schema)
        self._all = Records.of(listing, classes, "is not among the run's classes", size, how)
        how.problems.stop()
        self.records = replace(self._all, listing=listing.named_as(schema)) if schema else self._all
        self._client = client

    @cached_property
    def split(self) -> Split:
        how, rows = self._all.how, self._all.order
        if how.old:
            return splits.at_client(np.arange(len(rows)), self._client, how.settings)
        return splits.at_site(self._all.links(None), rows, self._client)

    @property
    def trained(self) -> Vector:
        return np.sort(self._all.order[self.split[0]])

    def holdings(self) -> Holdings:
        images = self.records.images
        return self.told.model_copy(update={"shape": images.pixels.shape[1:] if images else ()})

    def findings(self, draft: Schema) -> Findings:
        found = self.records.findings(self.trained, np.zeros_like(self.trained), draft)
        return found.model_copy(update={"held": len(self.split[1])})

    def moments(self, names: Sequence[str], windows: Vector) -> Vector:
        return self.records.moments(self.trained, names, windows)


def _check_choice(schema: Schema, listing: Listing) -> None:
    """The server's schema can order a site's features and leave some out, but never add one."""
    offered = [name for name in listing.columns if listing.left_out.get(name) != "ignored"]
    if not all(columns.match(schema.features, offered)):
        raise RefusalError("The server names other columns than this site's folder lets it read.")


def task_at_site(settings: Settings, schema: Schema | None, path: str, client: int) -> Task:
    if settings.task:
        task = workload.own_task(settings)
        task.site_data = Path(path)
        return task
    assert schema is not None
    site, clients = SiteData(path, client, settings, schema), settings.num_clients
    examples = site.records.examples(schema)
    site.records.how.problems.stop()
    members, none = [np.arange(len(examples))] * clients, examples.take(np.arange(0))
    return Supervised(settings, Data(schema, examples, none, members, [site.split] * clients))


def task_at_server(settings: Settings, schema: Schema | None) -> Task:
    if schema is None:
        return workload.own_task(settings)
    test = nothing = Examples.whole(np.zeros(0), np.zeros(0, np.int64))
    if settings.test_data:
        how = Reading(settings, Problems(), schema)
        listing = joined(readers.source(settings.test_data).for_testing().testing(how), schema)
        size, lacks = named.decoding_size(settings, schema), "is not among the run's classes"
        test = Records.of(listing, schema.classes, lacks, size, how).examples(schema)
        how.problems.stop()
    return Supervised(settings, Data(schema, nothing, test))
