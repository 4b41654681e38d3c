"""Turns a user's files into `Data`: read them, split them, and fit the preparation to the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data import (
    account,
    cache,
    fitting,
    labels,
    leaks,
    partitions,
    readers,
    splits,
    withholding,
)
from fedbloom.data.examples import Data, Split
from fedbloom.data.groups import Groups, in_order
from fedbloom.data.holdings import Holdings, agree, checked
from fedbloom.data.listing import Listing, Reading, Texts, joined
from fedbloom.data.problems import Problems
from fedbloom.data.records import Records
from fedbloom.data.schema import Schema
from fedbloom.errors import DataError
from fedbloom.settings import Settings


@dataclass(frozen=True)
class _Files:
    told: dict[str, Holdings]  # by each file, as a site would
    draft: Schema  # with nothing fitted
    train: Records
    owners: Vector | None  # each row's client, where the data names them
    test: Records | None
    remarks: list[str]
    by_site: bool  # whether its clients could be real sites, and so withhold what those would


@dataclass(frozen=True)
class _Dealt:
    groups: Groups
    for_test: Vector  # a mask, over the records in their order
    members: Sequence[Vector]  # among the others
    splits: Sequence[Split]
    rows: list[Vector]  # of each client's members


def load(
    settings: Settings,
    size: cache.Size,
    stored: Schema | None,
    for_model: Callable[[Schema], Schema],
    earlier: Schema | None = None,
) -> tuple[Data, Settings]:
    """A `stored` run keeps its schema, and a table the features of an `earlier` one.

    Returns the settings with the natural partition, if "auto" stands for that.
    """
    files = _read(settings, size, stored)
    if settings.partition == "auto" and files.owners is not None:
        settings = settings.replace(partition="natural")
    sites = files.owners if settings.partition == "natural" else None
    train, test, dealt = files.train, files.test, _deal(files, sites, settings)
    patients = _patients(files, dealt, settings)
    schema = stored or for_model(_fitted(files, dealt, patients, earlier))
    schema = schema.but(clients=files.draft.clients)

    examples, remarks = train.examples(schema), files.remarks
    testing = examples.take(dealt.for_test) if test is None else test.examples(schema)
    if test is not None and not train.how.old:
        known, said = leaks.in_test(train, test)
        testing, remarks = testing.take(~known[test.order]), remarks + said
    train.how.problems.stop()
    data = Data(
        schema,
        examples.take(~dealt.for_test),
        testing,
        dealt.members,
        dealt.splits,
        patients,
        files.by_site,
    )
    if files.by_site and dealt.splits:
        counts = [
            [withholding.count(own[part]) for part in split]
            for own, split in zip(patients, dealt.splits, strict=True)
        ]
        _, scored, validated = np.transpose(counts) >= settings.min_examples
        data = replace(data, scored=scored, validated=validated)
    lines = account.of_holdings(files.told, schema, files.draft, settings, train.labels)
    lines += account.of_split(data, dealt.groups) + account.notes(remarks)
    return replace(data, account=lines), settings


def _read(settings: Settings, size: cache.Size, stored: Schema | None) -> _Files:
    how = Reading(settings, Problems(), stored if stored and stored.format == 1 else None)
    source = readers.source(settings.dataset)
    parts = source.training(how)
    told = {name: Holdings.of(part, how) for name, part in parts.items()}
    try:
        draft = how.known or agree(told, settings)
    except DataError:
        how.problems.stop()  # they come first, and may be the cause
        raise
    if len(parts) > 1 and not settings.client_column:
        parts = {n: replace(part, owners=Texts.same(n, len(part))) for n, part in parts.items()}
    listing = joined(list(parts.values()), draft)
    clients, owners = labels.owners_of(listing, how.problems)
    sites = _sites(listing, owners, how) if draft.label_column else []  # only tables have one
    remarks = list(source.remarks)
    patients = [withholding.patients(listing, rows, settings) for rows in sites]
    sizes = [*map(withholding.count, patients)]
    if sites and min(sizes) < settings.min_examples:
        sites = []
        remarks.append(
            f"{clients[np.argmin(sizes)]} has fewer patients than min-examples and could not be a "
            "site, so no client withholds rare classes or scores"
        )
    if sites and draft.classes and not settings.classes:
        named = withholding.named_classes(
            listing, zip(sites, patients, strict=True), settings.min_examples
        )
        if rare := [name for name in draft.classes if labels.value_of(name) not in named]:
            draft = draft.but(classes=checked(tuple(c for c in draft.classes if c not in rare)))
            listing = withholding.of_classes(listing, draft.classes)
            clients, owners = labels.owners_of(listing, how.problems)
            remarks.append(
                f"left out the classes {rare[:8]}, as sites would: at none do min-examples "
                "patients have one. To keep them, list all in classes"
            )
    draft = draft.but(classes=stored.classes) if stored else draft
    train = Records.of(listing, draft.classes, "is not among classes", size, how)
    if train.images:
        size = cache.Size(shape := train.images.pixels.shape[1:], framing=size.framing)
        draft = draft.but(shape=shape, decoded=shape)

    how, test = replace(how, known=draft.without_empty()), None
    if tests := _test_listings(source, how):
        lacks = "is not in the training data"
        test = Records.of(joined(tests, draft.without_empty()), draft.classes, lacks, size, how)
    how.problems.stop()
    remarks += account.of_parts(list(parts.values()), tests, draft)
    return _Files(told, draft.but(clients=clients), train, owners, test, remarks, bool(sites))


def _sites(listing: Listing, owners: Vector | None, how: Reading) -> list[Vector]:
    """Each client's rows, if the data names as few clients as a deployment has sites."""
    s = how.settings
    if owners is None or how.old or s.partition not in ("auto", "natural"):
        return []
    if (clients := int(owners.max()) + 1) > withholding.MOST_SITES:
        return []
    return partitions.members(owners, clients)


def _test_listings(source: readers.Source, how: Reading) -> list[Listing]:
    settings = how.settings
    if not settings.test_data:
        try:
            return source.testing(how)
        except DataError as error:
            error.add_note(
                f"That is the test set of {settings.dataset}. To do without, move it out."
            )
            raise
    source = readers.source(settings.test_data)
    same = Path(settings.dataset).resolve() == Path(settings.test_data).resolve()
    if same and not source.test and not how.old:
        raise DataError(
            "dataset and test-data are the same, so the model would be tested on what it was "
            "trained on. Leave test-data out, and a part is held out."
        )
    return source.for_testing().testing(how)


def _deal(files: _Files, sites: Vector | None, settings: Settings) -> _Dealt:
    train, owners, rows = files.train, files.owners, files.train.order
    links, for_test = train.links(owners), np.zeros(len(rows), bool)
    groups = Groups.singles(len(rows)) if train.how.old else links.among(rows)
    if files.test is None:
        whose = None if owners is None else owners[rows]
        for_test = splits.for_test(train.labels[rows], groups.numbers, whose, settings)
    rows, numbers = rows[~for_test], in_order(groups.numbers[~for_test])
    if sites is None:
        rest, whose = replace(groups, numbers=numbers), None if owners is None else owners[rows]
        members = partitions.deal(train.labels[rows], rest, whose, settings)
    else:
        members = partitions.members(sites[rows], len(files.draft.clients))

    held_out = list[Split]()
    for client, own in enumerate(members if splits.any_at_clients(settings) else ()):
        if sites is None or train.how.old:
            held_out.append(splits.at_client(in_order(numbers[own]), client, settings))
        else:  # it finds its own groups, as a site would
            held_out.append(splits.at_site(links, rows[own], client))
    return _Dealt(groups, for_test, members, held_out, [rows[own] for own in members])


def _patients(files: _Files, dealt: _Dealt, settings: Settings) -> list[Vector]:
    if not (files.by_site or settings.level == "example"):
        return []
    return [withholding.patients(files.train.listing, rows, settings) for rows in dealt.rows]


def _fitted(files: _Files, dealt: _Dealt, patients: list[Vector], earlier: Schema | None) -> Schema:
    """To the rows that are neither tested on nor held out: site by site, or all as one."""
    train = files.train
    kept = [split.trained for split in dealt.splits] or [np.arange(len(own)) for own in dealt.rows]
    rows = [own[chosen] for own, chosen in zip(dealt.rows, kept, strict=True)]
    parts: list[tuple[Vector, Vector | None]] = [(np.unique(np.concatenate(rows)), None)]
    if files.by_site:
        parts = [(own, whose[k]) for own, whose, k in zip(rows, patients, kept, strict=True)]

    def moments(names: Sequence[str], windows: Vector) -> Vector:
        return np.asarray(sum(train.moments(*part, names, windows) for part in parts))

    found = [train.findings(*part, files.draft) for part in parts]
    return fitting.fitted(files.draft, found, moments, train.how.settings, earlier)
