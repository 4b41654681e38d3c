"""Finds what a test set of the user's own shares with the training data."""

from dataclasses import replace

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data import identifiers
from fedbloom.data.identifiers import Sign
from fedbloom.data.listing import Texts, identifiers_of
from fedbloom.data.records import Records
from fedbloom.errors import DataError


def in_test(train: Records, test: Records) -> tuple[Vector, list[str]]:
    """Which test rows are copies of a training row or share its identifier, and remarks on that."""
    count, remarks = len(train.listing), []
    links = replace(train.links(None), identifiers=identifiers_of([train.listing, test.listing]))
    ids = dict(links.identifiers)
    for name in [name for name in ids if name != links.named]:
        said = identifiers.sign(name)
        if said in (Sign.INDEX, Sign.NUMBERING) or _begins_anew(ids[name], count):
            del ids[name]
            if said >= Sign.THING and links.settings.group_column != "none":
                remarks.append(
                    f"took {name!r} to begin anew in the test set; if it names the same patients "
                    "there, set group-column"
                )
    values = _values(train, test)
    groups = replace(links, identifiers=ids, values=values).among(np.arange(len(values[0])))
    known = np.isin(groups.numbers[count:], groups.numbers[:count])
    how = " or ".join(["repeat a training example", *(f"share its {n!r}" for n in groups.by)])
    if known.all():
        advice = " If that names others there, set group-column to none." * bool(groups.by)
        raise DataError(f"{test.listing.source} is no test set: all its examples {how}.{advice}")
    if known.any() and links.settings.private:  # the test set must not depend on who takes part
        remarks.append(f"{known.sum():,} test example(s) {how}, so the scores are too high")
        return np.zeros_like(known), remarks
    if known.any():
        first = test.listing.places[int(known.argmax())]
        remarks.append(f"left out {known.sum():,} test example(s) that {how} (first: {first})")
    return known, remarks


def _begins_anew(ids: Texts, count: int) -> bool:
    """No value repeats within either set, and one has nearly all of the other's."""
    one, other = np.unique(ids.codes[:count]), np.unique(ids.codes[count:])
    shared = len(np.intersect1d(one, other, assume_unique=True))
    return len(one) + len(other) == len(ids.codes) and shared >= 0.9 * min(len(one), len(other))


def _values(train: Records, test: Records) -> list[Vector]:
    if train.images:
        return [*map(np.concatenate, zip(train.values, test.values, strict=True))]
    values = []
    for name, theirs in test.listing.columns.items():
        ours = train.listing.columns.get(name)
        if ours and ours.numbers is not None and theirs.numbers is not None:
            values.append(np.concatenate([ours.numbers, theirs.numbers]))
        elif ours and ours.texts and theirs.texts:
            values.append(Texts.joined([ours.texts, theirs.texts]).codes)
    return values
