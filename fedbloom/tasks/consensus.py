"""A task whose data is spread over real sites, which must agree on classes and preparation."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data import columns, labels, readers, splits, withholding
from fedbloom.data.examples import Data, Examples, Split
from fedbloom.data.holdings import Findings, Holdings
from fedbloom.data.listing import Listing, Reading, joined
from fedbloom.data.problems import Problems
from fedbloom.data.records import Records
from fedbloom.data.schema import Schema
from fedbloom.errors import DataError, RefusalError
from fedbloom.models.named import decoding_size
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
        everyone = np.arange(len(listing))
        _check_enough(whose := withholding.patients(listing, everyone, settings), settings)
        self._told = Holdings.of(listing, how)
        classes = tuple(map(labels.clean, settings.classes)) or self._told.classes
        if self._told.classes:
            named = withholding.named_classes(listing, [(everyone, whose)], settings.min_examples)
            common = tuple(name for name in classes if labels.value_of(name) in named)
            fewer = {"classes": common, "withheld": len(classes) - len(common)}
            self._told = self._told.model_copy(update=fewer)
        plain = withholding.without_rare_units(listing, whose, settings.min_examples)
        self._told = self._told.model_copy(update={"features": plain})
        if schema:
            listing, classes = self._as_agreed(listing, schema, how), schema.classes
        size = decoding_size(settings, schema)
        self._all = Records.of(listing, classes, "is not among the run's classes", size, how)
        how.problems.stop()
        self.records = replace(self._all, listing=listing.named_as(schema)) if schema else self._all
        rows = self._all.order
        self.patients = withholding.patients(listing, rows, settings)
        if how.old:
            self.split = splits.at_client(np.arange(len(rows)), client, settings)
        else:
            self.split = splits.at_site(self._all.links(None), rows, client)
        self._trained = rows[self.split.trained], self.patients[self.split.trained]
        self._counts = counted(Split(*(self.patients[part] for part in self.split)), settings)

    def _as_agreed(self, listing: Listing, schema: Schema, how: Reading) -> Listing:
        """The server's schema can order a site's features and leave some out, but never add one."""
        offered = [name for name in listing.columns if listing.left_out.get(name) != "ignored"]
        if not all(columns.match(schema.features, offered)):
            raise RefusalError(
                "The server names other columns than this site's folder lets it read."
            )
        if how.old:
            return listing
        listed = tuple(map(labels.clean, how.settings.classes))
        told = {*map(labels.value_of, self._told.classes)}
        dropped = schema.classes and not told <= {*map(labels.value_of, schema.classes)}
        if listed not in ((), schema.classes) or dropped:
            raise RefusalError("The server names other classes than this site's folder.")
        # Under privacy, the server has no say in who counts as one patient.
        listing = listing.agreeing(schema.but(identifiers=()) if how.settings.private else schema)
        return (
            listing if listed or schema.label else withholding.of_classes(listing, schema.classes)
        )

    def holdings(self) -> Holdings:
        """Without its count, which beside the later one would show how many it withholds."""
        shape = images.pixels.shape[1:] if (images := self.records.images) else ()
        return self._told.model_copy(update={"shape": shape, "count": 0})

    def findings(self, draft: Schema | None) -> Findings:
        found = self.records.findings(*self._trained, draft) if draft else Findings()
        return found.model_copy(update=self._counts.model_dump(exclude_defaults=True))

    def moments(self, names: Sequence[str], windows: Vector) -> Vector:
        return self.records.moments(*self._trained, names, windows)

    def task(self, settings: Settings, schema: Schema) -> Task:
        examples, clients = self.records.examples(schema), settings.num_clients
        self.records.how.problems.stop()
        members, none = [np.arange(len(examples))] * clients, examples.take(np.arange(0))
        own = self.records.listing.columns  # whose withheld units `predict` needs here
        units = {n: c.form.unit for n, c in own.items() if c.form.unit and not schema.form(n).unit}
        forms = {n: schema.form(n).model_copy(update={"unit": unit}) for n, unit in units.items()}
        data = Data(
            schema.but(forms=schema.forms | forms),
            examples,
            none,
            members,
            [self.split] * clients,
            [self.patients] * clients,
            by_site=True,
        )
        return Supervised(settings, data)


def counted(whose: Split, settings: Settings) -> Findings:
    """Given whose each example is, in each part of a site's data."""
    _check_enough(whose.trained, settings)
    return Findings(
        count=sum(map(len, whose)),
        held=len(whose.held),
        scored=withholding.count(whose.held) >= settings.min_examples,
        validation=len(whose.validation),
        validated=withholding.count(whose.validation) >= settings.min_examples,
        patients=withholding.count(whose.trained),
    )


def _check_enough(whose: Vector, settings: Settings) -> None:
    if withholding.count(whose) < settings.min_examples:
        raise RefusalError(
            f"This site trains on fewer patients than its min-examples, {settings.min_examples}, "
            "so it sends nothing. Those whom it holds out do not count, nor those of a class that "
            "no site names."
        )


def own_task_at_site(settings: Settings, path: str) -> Task:
    task = workload.own_task(settings)
    task.site_data, task.by_site = Path(path), True
    return task


def task_at_server(settings: Settings, schema: Schema | None) -> Task:
    if schema is None:
        return workload.own_task(settings)
    test = nothing = Examples.whole(np.zeros(0), np.zeros(0, np.int64))
    if settings.test_data:
        how = Reading(settings, Problems(), schema)
        listing = joined(readers.source(settings.test_data).for_testing().testing(how), schema)
        size, lacks = decoding_size(settings, schema), "is not among the run's classes"
        test = Records.of(listing, schema.classes, lacks, size, how).examples(schema)
        how.problems.stop()
    return Supervised(settings, Data(schema, nothing, test))
