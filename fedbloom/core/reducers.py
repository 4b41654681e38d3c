"""Reducers turn a round's accepted replies into one vector for each part."""

from collections.abc import Mapping
from functools import cache
from typing import ClassVar

import numpy as np
from threadpoolctl import ThreadpoolController

from fedbloom.core import robust
from fedbloom.core.algorithm import Algorithm, overrides
from fedbloom.core.wire import Vector

_BLOCK = 2**14  # values at a time, so that the float64 terms stay in the CPU's cache


class Sum:
    """A running sum, so that memory does not grow with the cohort.

    It is kept in float64. The product of a count and a float32 is exact there, so the way in
    which clients are grouped on nodes hardly ever reaches a float32 model's last bit.
    """

    excludes: ClassVar[Mapping[str, str]] = {}  # as an algorithm's
    each_client = False  # whether it needs every client's own reply, and not their node's sum
    least = 1  # replies that it needs
    secret_cohort = False  # whether nothing may show who took part, not even a round left out

    def __init__(self) -> None:
        self.parts: dict[str, Vector] = {}

    def add(self, parts: Mapping[str, Vector], scale: float) -> None:
        for name, part in parts.items():
            if name not in self.parts:
                self.parts[name] = np.zeros(len(part))
            self.add_scaled(self.parts[name], part, scale)

    def add_scaled(self, total: Vector, part: Vector, scale: float) -> None:
        for start in range(0, len(part), _BLOCK):
            block = slice(start, start + _BLOCK)
            total[block] += np.multiply(part[block], scale, dtype=np.float64)

    def reduce(self, weight: float) -> tuple[dict[str, Vector], float]:
        """The means over clients of this weight, and the weight that they were divided by."""
        return {name: part / weight for name, part in self.parts.items()}, weight


class Stack(Sum):
    """Keeps every update, for an algorithm that combines them itself. Other parts are summed."""

    excludes: ClassVar[Mapping[str, str]] = {
        "secure-aggregation": "its combine_updates needs each client's update, which masks hide",
        "dp-clip-norm": "the noise covers a sum, and not what its combine_updates does",
    }
    each_client = True

    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__()
        self._combine = algorithm.combine_updates
        self._updates: list[Vector] = []
        self._weights: list[float] = []

    def add(self, parts: Mapping[str, Vector], scale: float) -> None:
        super().add({name: part for name, part in parts.items() if name != "update"}, scale)
        self._updates.append(parts["update"])
        self._weights.append(scale)

    def reduce(self, weight: float) -> tuple[dict[str, Vector], float]:
        updates, self._updates = np.stack(self._updates), []
        combined = np.asarray(self._combine(updates, np.array(self._weights)), np.float64)
        return super().reduce(weight)[0] | {"update": combined}, weight


class Robust(Sum):
    """Keeps every reply. All parts but the update get the median, as bad clients send them too."""

    excludes: ClassVar[Mapping[str, str]] = {
        "secure-aggregation": "a robust aggregation needs each client's update, which masks hide",
        "dp-clip-norm": "the noise covers a sum, and not a robust aggregation",
    }
    each_client = True

    def __init__(self, algorithm: Algorithm) -> None:
        super().__init__()
        self._combine, spare = robust.AGGREGATIONS[algorithm.aggregation]
        self._bad, self._mixing = int(algorithm.tolerate), algorithm.mixing
        self.least = 2 * self._bad + spare
        self._rows: dict[str, list[Vector]] = {}

    def add(self, parts: Mapping[str, Vector], scale: float) -> None:
        for name, part in parts.items():
            self._rows.setdefault(name, []).append(part)

    def reduce(self, weight: float) -> tuple[dict[str, Vector], float]:
        updates = robust.Updates(self._rows.pop("update"))
        parts = {name: robust.median(robust.Updates(rows)) for name, rows in self._rows.items()}
        # These products are small. More threads only wait for cores that are busy training.
        with _libraries().limit(limits=1, user_api="blas"):
            updates = updates.mixed(self._bad) if self._mixing else updates
            return parts | {"update": self._combine(updates, self._bad)}, weight


_libraries = cache(ThreadpoolController)


def reducer_for(algorithm: Algorithm) -> Sum:
    if algorithm.aggregation != "mean":
        return Robust(algorithm)
    return Stack(algorithm) if overrides(algorithm, "combine_updates") else Sum()
