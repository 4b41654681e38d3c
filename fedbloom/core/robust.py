"""Rules that combine n updates of which up to f are bad. All updates have the same weight."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fedbloom.core.wire import Vector

_BLOCK = 2**17  # values at a time, of all rows together
_LARGEST = 1e100  # so that a sum of squares stays finite
_FLOOR, _SETTLED, _ITERATIONS = 1e-7, 1e-10, 1000  # of Weiszfeld's iteration


@dataclass(frozen=True)
class Updates:
    """It never copies them all: each pass takes a few of their columns at a time, in float64."""

    rows: Sequence[Vector]
    mixture: Vector | None = None  # each row then stands for that weighted sum of all

    def __len__(self) -> int:
        return len(self.rows)

    def blocks(self) -> Iterator[Vector]:
        width = max(256, _BLOCK // len(self))
        for start in range(0, len(self.rows[0]) or 1, width):
            block = np.array([row[start : start + width] for row in self.rows], np.float64)
            block.clip(-_LARGEST, _LARGEST, out=block)
            yield block if self.mixture is None else self.mixture @ block

    def products(self) -> Vector:
        return np.asarray(sum(block @ block.T for block in self.blocks()))

    def weighted(self, weights: Vector) -> Vector:
        return np.concatenate([weights @ block for block in self.blocks()])

    def mixed(self, f: int) -> Self:
        """Each becomes the mean of its n - f nearest, itself included (Allouah et al., 2023)."""
        distances = _distances(self.products())
        np.fill_diagonal(distances, -1)
        return replace(self, mixture=_mean_of_least(distances, len(self) - f))


def trimmed_mean(updates: Updates, f: int) -> Vector:
    """Of each coordinate, without its f largest and f smallest (Yin et al., 2018)."""
    kept = slice(f, len(updates) - f)
    return np.concatenate([np.sort(b.T.copy())[:, kept].mean(1) for b in updates.blocks()])


def median(updates: Updates, f: int = 0) -> Vector:
    return trimmed_mean(updates, (len(updates) - 1) // 2)


def krum(updates: Updates, f: int) -> Vector:
    """The mean of the n - f closest to their n - f - 2 nearest (Blanchard et al., 2017)."""
    n = len(updates)
    scores = np.sort(_distances(updates.products()))[:, 1 : n - f - 1].sum(1)
    return updates.weighted(_mean_of_least(scores, n - f))


def geometric_median(updates: Updates, f: int) -> Vector:
    """By Weiszfeld's iteration (Pillutla et al., 2022), on the weights that make up the point."""
    products = updates.products()
    distances, squares = _distances(products), products.diagonal()
    floor = max(_FLOOR**2 * float(np.median(squares)), 1 / _LARGEST)
    weights = _mean_of_least(distances[np.median(distances, 1).argmin()], len(updates) - f)
    for _ in range(_ITERATIONS):
        along = products @ weights
        inverse = np.maximum(squares - 2 * along + weights @ along, floor) ** -0.5
        weights, before = inverse / inverse.sum(), weights
        if np.abs(weights - before).max() < _SETTLED:
            break
    return updates.weighted(weights)


def _distances(products: Vector) -> Vector:
    """Squared."""
    squares = products.diagonal()
    return np.asarray(np.maximum(squares[:, None] + squares - 2 * products, 0))


def _mean_of_least(values: Vector, count: int) -> Vector:
    """The weights of a mean over the positions of the least values, in each row."""
    return np.asarray((values.argsort(kind="stable").argsort() < count) / count)


class Aggregation(NamedTuple):
    combine: Callable[[Updates, int], Vector]
    spare: int  # it needs 2 f + spare updates


AGGREGATIONS = {
    "median": Aggregation(median, 1),
    "trimmed-mean": Aggregation(trimmed_mean, 1),
    "krum": Aggregation(krum, 3),
    "geometric-median": Aggregation(geometric_median, 1),
}
