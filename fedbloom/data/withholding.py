"""What a site keeps to itself because too few of its patients share it."""

from collections.abc import Iterable, Sequence

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data import labels
from fedbloom.data.groups import Links
from fedbloom.data.listing import Listing, Texts
from fedbloom.data.schema import Feature
from fedbloom.settings import Settings

MOST_SITES = 50  # more clients than these are not taken for a deployment's sites


def patients(listing: Listing, rows: Vector, settings: Settings) -> Vector:
    """Whose each of one site's rows is."""
    return Links(listing.identifiers, (), False, None, settings).patients(rows)


def count(whose: Vector) -> int:
    return int(np.count_nonzero(np.bincount(whose)))


def common(texts: Texts, rows: Vector, whose: Vector, least: int) -> dict[str, int]:
    """The texts that so many patients hold among these rows, each with how many do."""
    # With counts it sorts, which for so many different values is several times as fast as hashing.
    pairs, _ = np.unique(whose * len(texts.values) + texts.codes[rows], return_counts=True)
    counts = np.bincount(pairs % len(texts.values)).tolist()
    return {text: n for text, n in zip(texts.values, counts, strict=False) if text and n >= least}


def named_classes(listing: Listing, sites: Iterable[tuple[Vector, Vector]], least: int) -> set[str]:
    """Those that are common at a site, as `labels.value_of`. Each gives its rows and patients."""
    assert listing.labels is not None
    texts = listing.labels.mapped(lambda label: labels.value_of(labels.clean(label)))
    return {name for rows, whose in sites for name in common(texts, rows, whose, least)}


def without_rare_units(listing: Listing, whose: Vector, least: int) -> dict[str, Feature]:
    """Each column's form. A unit is text from its cells, unless it is a percent sign."""
    forms = {name: column.form for name, column in listing.columns.items()}
    for name, column in listing.columns.items():
        worded = column.form.unit not in ("", "%")
        if worded and count(whose[~np.isnan(np.asarray(column.numbers))]) < least:
            forms[name] = column.form.model_copy(update={"unit": ""})
    return forms


def of_classes(listing: Listing, classes: Sequence[str]) -> Listing:
    """Without the examples of any other class."""
    assert listing.labels is not None
    known = labels.positions(listing.labels.mapped(labels.clean), classes) >= 0
    return listing if known.all() else listing.take(np.flatnonzero(known))


def summed(whose: Vector, least: int, distances: Vector, within: Vector) -> Vector:
    """Which of the rows `within` a window a site adds up: none, if they are of too few patients.

    Two windows' sums differ by those who lie beyond one of them. So the next farthest are left
    out with those, up to a multiple of `least`.
    """
    if beyond := count(whose[~within & ~np.isnan(distances)]):
        farthest = np.full(whose.max() + 1, -1.0)
        np.maximum.at(farthest, whose, np.nan_to_num(distances, nan=-1.0))
        out, kept = min(-(-beyond // least) * least, len(farthest)), np.ones(len(farthest), bool)
        kept[np.argpartition(-farthest, out - 1)[:out]] = False
        within = within & kept[whose]
    return within & (count(whose[within]) >= least)
