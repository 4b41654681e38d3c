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


def held_out_size(size: Vector | int, settings: Settings) -> Vector:
    """A client keeps at least one example to train on."""
    share = settings.holdout if settings.fraction_evaluate else 0
    held = np.minimum(np.ceil(np.round(size * share, 6)), size - 1)
    return np.asarray(np.maximum(held, 0), np.int64)


def at_client(groups: Vector, client: int, settings: Settings) -> Split:
    if not (wanted := int(held_out_size(len(groups), settings))):
        return np.arange(len(groups)), np.arange(0)
    sizes = np.bincount(groups)
    order = seeds.generator(settings.seed, "holdout", client).permutation(len(sizes))
    held = sizes[order[: min(max(1, _enough(sizes[order], wanted)), len(sizes) - 1)]].sum()
    rows = np.argsort(np.argsort(order)[groups], kind="stable")
    return rows[held:], rows[:held]


def at_site(links: Links, rows: Vector, client: int) -> Split:
    """A patient's id draws the lot, so that all sites that know the patient decide alike."""
    settings, groups = links.settings, links.among(rows)
    name = links.person(rows)
    if name is None or not settings.fraction_evaluate:
        return at_client(groups.numbers, client, settings)
    ids = links.identifiers[name]
    firsts = enumerate(of_groups(rows, groups.numbers))
    texts = (f"{settings.seed} {ids[row] or (client, group)}" for group, row in firsts)
    digests = (hashlib.blake2b(text.encode(), digest_size=4).digest() for text in texts)
    lots = np.array([int.from_bytes(digest) for digest in digests]) / 2**32
    held = ((lots < settings.holdout) & (lots < lots.max()))[groups.numbers]
    return np.flatnonzero(~held), np.flatnonzero(held)


def _enough(sizes: Vector, wanted: int) -> int:
    """How many of these groups come nearest to so many rows."""
    return int((np.cumsum(sizes) - sizes / 2 < wanted).sum())
