"""Finds the rows that belong together, and so must stay on one side of every split."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedbloom.core.wire import Vector
from fedbloom.data import columns, identifiers
from fedbloom.data.identifiers import Sign
from fedbloom.data.listing import Texts
from fedbloom.data.spellings import GAPS
from fedbloom.settings import Settings

_MIX = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Groups:
    numbers: Vector  # each row's group. They count up in the order of their first rows
    by: tuple[str, ...] = ()  # the identifiers that link rows
    copies: int = 0  # rows that repeat an earlier one

    @classmethod
    def singles(cls, count: int) -> "Groups":
        return cls(np.arange(count))


@dataclass(frozen=True)
class Links:
    """What can show that two of a listing's rows belong together."""

    identifiers: Mapping[str, Texts]
    values: Sequence[Vector]  # of each feature; for images, a checksum
    images: bool
    owners: Vector | None
    settings: Settings

    def among(self, rows: Vector) -> Groups:
        return self._by_identifiers(_copies(self.values, rows, self.images), rows, clients=False)

    def patients(self, rows: Vector) -> Vector:
        """By the identifiers alone, even if that makes one patient of a whole client."""
        return self._by_identifiers(np.arange(len(rows)), rows, clients=True).numbers

    def _by_identifiers(self, numbers: Vector, rows: Vector, clients: bool) -> Groups:
        copies, by = len(rows) - int(numbers.max(initial=-1)) - 1, list[str]()
        for name, sure in self._candidates():
            own = _linked(self.identifiers[name], rows)
            if own.max(initial=-1) + 1 == len(rows):
                continue
            if not (clients and sure) and self._names_clients(name, own, rows):
                continue
            merged = _merged(numbers, own)
            # What so many rows share is a code, such as a ward's, and nobody's own.
            if sure or 5 * np.bincount(merged).max() <= max(len(rows), 50):
                numbers, by = merged, [*by, name]
        return Groups(numbers, tuple(by), copies)

    @cached_property
    def named(self) -> str | None:
        """The group-column, as the table spells it."""
        names, wanted = list(self.identifiers), self.settings.group_column
        return next((names[i] for i in columns.match([wanted], names)[0] if wanted), None)

    def person(self, rows: Vector) -> str | None:
        """The column that best names whom each of these rows is of."""
        for name in (name for name, sure in self._candidates() if sure):
            ids = self.identifiers[name]
            filled = any(ids[row] for row in rows[:100])  # another file may be the one that has it
            if filled and not self._names_clients(name, _linked(ids, rows), rows):
                return name
        return None

    def _candidates(self) -> Iterator[tuple[str, bool]]:
        if (named := self.named) is not None:
            yield named, True
        if self.settings.group_column != "none":
            others = (name for name in self.identifiers if name != named)
            sure = {name: identifiers.sign(name) in (Sign.PERSON, Sign.WHO) for name in others}
            yield from sorted(sure.items(), key=lambda item: (not item[1], columns.key(item[0])))

    def _names_clients(self, name: str, own: Vector, rows: Vector) -> bool:
        """A client that is one person is evaluated on that person."""
        owners = np.zeros_like(own) if self.owners is None else self.owners[rows]
        pairs = np.unique(owners * (own.max() + 1) + own)
        return name != self.named and len(pairs) == len(np.unique(owners))


def in_order(keys: Vector) -> Vector:
    """Number the distinct keys by their first rows."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def _repeats(keys: Vector) -> bool:
    return not np.diff(np.sort(keys)).all()


def _linked(texts: Texts, rows: Vector) -> Vector:
    """A gap links no rows."""
    codes = texts.codes[rows]
    if not _repeats(codes):
        return np.arange(len(rows))
    present, inverse, counts = np.unique(codes, return_inverse=True, return_counts=True)
    gaps = np.zeros(len(present), bool)
    gaps[counts > 1] = [texts.values[code].lower() in GAPS for code in present[counts > 1]]
    return in_order(np.where(gaps[inverse], -1 - np.arange(len(rows)), codes))


def _copies(features: Sequence[Vector], rows: Vector, images: bool) -> Vector:
    """Rows that are equal, unless chance explains it, as in a table of a few yes and no."""
    count = len(rows)
    prints = np.zeros(count, np.uint64)
    for column in (_bits(values[rows]) for values in features):
        prints = (prints ^ column ^ (column >> np.uint64(32))) * _MIX
        prints ^= prints >> np.uint64(29)
    if not _repeats(prints):
        return np.arange(count)
    equal = in_order(prints)
    sizes = np.bincount(equal)[equal]
    suspects = np.flatnonzero((sizes > 1) & (sizes <= min(count / 2, max(10, count / 10))))
    expected = np.full(
        len(suspects), 0.0 if images else count, float
    )  # if columns were independent
    for column in (_bits(values[rows]) for values in features):
        if (expected < 1).all():
            break
        values, counts = np.unique(column, return_counts=True)
        expected *= counts[np.searchsorted(values, column[suspects])] / count
    keys, copied = -1 - np.arange(count), suspects[expected < 1]
    keys[copied] = equal[copied]
    return in_order(keys)


def _bits(values: Vector) -> Vector:
    """One pattern for all zeros, and one for all gaps."""
    floats = np.add(values, 0.0, dtype=np.float64)
    floats[np.isnan(floats)] = np.inf
    return floats.view(np.uint64)


def _merged(one: Vector, other: Vector) -> Vector:
    """Rows that are together in either, also by way of other rows."""
    if (groups := one.max() + 1) == len(one):
        return other
    from scipy.sparse import coo_array, csgraph

    size = groups + other.max() + 1
    graph = coo_array((np.ones(len(one), bool), (one, groups + other)), (size, size))
    return in_order(csgraph.connected_components(graph, directed=False)[1][one])
