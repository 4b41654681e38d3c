"""Turns a user's files into `Data`: read them, split them, and fit the preparation to the rest."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data import account, cache, fitting, labels, leaks, partitions, readers, splits
from fedbloom.data.examples import Data, Split
from fedbloom.data.groups import Groups, Links, in_order
from fedbloom.data.holdings import Holdings, agree, check_names
from fedbloom.data.listing import Listing, Reading, Texts, joined
from fedbloom.data.problems import Problems
from fedbloom.data.records import Records
from fedbloom.data.schema import Schema
from fedbloom.errors import DataError
from fedbloom.settings import Settings


def load(
    settings: Settings,
    size: cache.Size,
    stored: Schema | None,
    for_model: Callable[[Schema], Schema],
    earlier: Schema | None = None,
) -> tuple[Data, Settings]:
    """A `stored` run keeps its schema, and a table the features of an `earlier` one.

    Returns the settings with the partition that "auto" stood for.
    """
    how = Reading(settings, Problems(), stored if stored and stored.format == 1 else None)
    source = readers.source(settings.dataset)
    parts = source.training(how)
    told = {name: Holdings.of(part, how) for name, part in parts.items()}
    draft = how.known or _agreed(told, how)
    draft = draft.but(classes=stored.classes) if stored else draft
    if len(parts) > 1 and not settings.client_column:
        parts = {n: replace(part, owners=Texts.same(n, len(part))) for n, part in parts.items()}
    listing = joined(list(parts.values()), draft)
    clients, owners = labels.owners_of(listing, how.problems)
    if settings.partition == "auto":
        settings = settings.replace(partition="natural" if clients else "dirichlet")
    natural = settings.partition == "natural" and owners is not None

    train = Records.of(listing, draft.classes, "is not among classes", size, how)
    if train.images:
        draft = draft.but(shape=(shape := train.images.pixels.shape[1:]), decoded=shape)
    test, tests = _test_records(source, draft, train, size)
    how.problems.stop()

    links, rows = train.links(owners), train.order
    groups = Groups.singles(len(rows)) if how.old else links.among(rows)
    held, remarks = np.zeros(len(rows), bool), list(source.remarks)
    if test is None:
        whose = None if owners is None else owners[rows]
        held = splits.for_test(train.labels[rows], groups.numbers, whose, settings)
    kept = rows[~held]
    kept_groups = replace(groups, numbers=in_order(groups.numbers[~held]))
    whose = None if owners is None else owners[kept]
    if natural and whose is not None:
        members = partitions.members(whose, len(clients))
    else:
        members = partitions.deal(train.labels[kept], kept_groups, whose, settings)
    at_sites = links if natural and not how.old else None
    held_out = _held_out(members, kept, kept_groups, at_sites, settings)

    if stored:
        schema = stored
    else:
        trained = _trained(members, held_out, kept)
        sites = owners[trained] if natural and owners is not None else None
        found, measure = [train.findings(trained, sites)], partial(train.moments, trained)
        label = next(iter(told.values())).label
        schema = for_model(fitting.fitted(draft, found, measure, label, settings, earlier))
    schema = schema.but(clients=clients)
    examples = train.examples(schema)
    testing = examples.take(held) if test is None else test.examples(schema)
    if test is not None and not how.old:
        known, said = leaks.in_test(train, test)
        testing, remarks = testing.take(~known[test.order]), remarks + said
    how.problems.stop()
    data = Data(schema, examples.take(~held), testing, members, held_out)
    lines = account.of_files(data, [*parts.values()], tests, told, draft, groups, remarks)
    return replace(data, account=lines), settings


def _agreed(told: dict[str, Holdings], how: Reading) -> Schema:
    try:
        check_names(told, how.settings)
        return agree(told, how.settings)
    except DataError:
        how.problems.stop()  # they come first, and may be the cause
        raise


def _test_records(
    source: readers.Source, schema: Schema, train: Records, size: cache.Size
) -> tuple[Records | None, list[Listing]]:
    settings = train.how.settings
    if settings.test_data:
        source = readers.source(settings.test_data)
        paths = [Path(settings.dataset).resolve(), Path(settings.test_data).resolve()]
        if paths[0] == paths[1] and not source.test and not train.how.old:
            raise DataError(
                "dataset and test-data are the same, so the model would be tested on what it was "
                "trained on. Leave test-data out, and a part is held out."
            )
        source = source.for_testing()
    if empty := {name for name, form in schema.forms.items() if form.kind == "empty"}:
        schema = schema.with_features(
            {n: schema.form(n) for n in schema.features if n not in empty}
        )
    how = replace(train.how, known=schema)
    if not (parts := source.testing(how)):
        return None, []
    if train.images:
        size = cache.Size(train.images.pixels.shape[1:], framing=size.framing)
    lacks = "is not in the training data"
    return Records.of(joined(parts, schema), schema.classes, lacks, size, how), parts


def _held_out(
    members: Sequence[Vector], rows: Vector, groups: Groups, sites: Links | None, s: Settings
) -> list[Split]:
    """Under the natural partition, each client finds its own groups, as a site would."""
    if not s.fraction_evaluate:
        return []
    return [
        splits.at_site(sites, rows[own], client)
        if sites
        else splits.at_client(in_order(groups.numbers[own]), client, s)
        for client, own in enumerate(members)
    ]


def _trained(members: Sequence[Vector], held_out: Sequence[Split], rows: Vector) -> Vector:
    parts = [own[kept] for own, (kept, _) in zip(members, held_out, strict=False)] or members
    chosen = np.zeros(len(rows), bool)
    chosen[np.concatenate(parts)] = True
    return rows[chosen]
