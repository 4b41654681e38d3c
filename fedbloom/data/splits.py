"""Holds examples out, group by group: for the test set, and at each client."""

import hashlib

import numpy as np

from fedbloom import seeds
from fedbloom.core.wire import Vector
from fedbloom.data.examples import Split
from fedbloom.data.groups import Links
from fedbloom.settings import Settings


def strata(labels: Vector) -> Vector:
    """The classes, or for numbers up to ten bands of about one size."""
    if labels.dtype.kind == "i":
        return labels
    bands = min(10, max(1, len(labels) // 20))
    return np.searchsorted(np.quantile(labels, np.arange(1, bands) / bands), labels)


def for_test(labels: Vector, groups: Vector, owners: Vector | None, settings: Settings) -> Vector:
    """A seeded share of each class. Every class and every client keeps an example to train on."""
    sizes, classes = np.bincount(groups), strata(labels)
    order = seeds.generator(settings.seed, "test set").permutation(len(sizes))
    turn, free = np.argsort(order)[groups], np.ones(len(sizes), bool)
    for kinds in (classes,) if owners is None else (classes, owners):
        first = np.full(kinds.max() + 1, len(sizes))
        np.minimum.at(first, kinds, turn)
        free[order[first[first < len(sizes)]]] = False
    of_group, held = of_groups(classes, groups), np.zeros(len(sizes), bool)
    by_class = order[np.argsort(of_group[order], kind="stable")]
    for chosen in np.split(by_class, np.cumsum(np.bincount(of_group))[:-1]):
        wanted = round(int(sizes[chosen].sum()) * settings.test_fraction)
        candidates = chosen[free[chosen]]
        held[candidates[: _enough(sizes[candidates], wanted)]] = True
    return held[groups]


def of_groups(values: Vector, groups: Vector) -> Vector:
    """The value in each group's first row."""
    return values[np.diff(np.maximum.accumulate(groups), prepend=-1) > 0]


def held_out_sizes(size: Vector | int, settings: Settings) -> tuple[Vector, Vector]:
    """For its scores, and for validation. A client keeps at least one example to train on."""
    held, validation = (np.ceil(np.round(size * share, 6)) for share in _shares(settings))
    held = np.maximum(np.minimum(held, size - 1), 0)
    validation = np.maximum(np.minimum(validation, size - 1 - held), 0)
    return np.asarray(held, np.int64), np.asarray(validation, np.int64)


def any_at_clients(settings: Settings) -> bool:
    return any(_shares(settings))


def at_client(groups: Vector, client: int, settings: Settings) -> Split:
    """The validation examples come out of those for training, so the scored ones stay the same."""
    wanted = [*map(int, held_out_sizes(len(groups), settings))]
    if not any(wanted):
        return Split(np.arange(len(groups)), np.arange(0))
    order = seeds.generator(settings.seed, "holdout", client).permutation(groups.max() + 1)
    sizes, cuts = np.bincount(groups)[order], []
    for rows in wanted:
        taken = min(max(1, _enough(sizes, rows)), len(sizes) - 1) if rows else 0
        cuts.append(int(sizes[:taken].sum()))
        sizes = sizes[taken:]
    in_turn = np.argsort(np.argsort(order)[groups], kind="stable")
    held, validation, trained = np.split(in_turn, np.cumsum(cuts))
    return Split(trained, held, validation)


def at_site(links: Links, rows: Vector, client: int) -> Split:
    """A patient's id draws the lot, so that all sites that know the patient decide alike."""
    settings, groups = links.settings, links.among(rows)
    name = links.person(rows)
    if name is None or not any_at_clients(settings):
        return at_client(groups.numbers, client, settings)
    ids = links.identifiers[name]
    firsts = enumerate(of_groups(rows, groups.numbers))
    texts = (f"{settings.seed} {ids[row] or (client, group)}" for group, row in firsts)
    digests = (hashlib.blake2b(text.encode(), digest_size=4).digest() for text in texts)
    lots = np.array([int.from_bytes(digest) for digest in digests]) / 2**32
    part = np.searchsorted(np.cumsum(_shares(settings)), lots, "right")
    part[lots == lots.max()] = 2
    held, validation, trained = (np.flatnonzero(part[groups.numbers] == i) for i in range(3))
    return Split(trained, held, validation)


def of_test_set(size: int, settings: Settings) -> tuple[Vector, Vector]:
    """What is tested on, and what validates: under privacy no client's scores may be told.

    It is the same for every seed, so that no example serves both ends in a comparison.
    """
    wanted = min(round(size * settings.validation_share), size - 1)
    order = seeds.generator(0, "validation").permutation(size)
    return np.sort(order[wanted:]), np.sort(order[:wanted])


def _shares(settings: Settings) -> tuple[float, float]:
    return settings.held_share, 0 if settings.private else settings.validation_share


def _enough(sizes: Vector, wanted: int) -> int:
    """How many of these groups come nearest to so many rows."""
    return int((np.cumsum(sizes) - sizes / 2 < wanted).sum())
