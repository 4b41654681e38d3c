"""Feature maps with the batch in the lanes of a vector.

PyTorch fills a CPU's vectors with channels, and small models have too few. Here a vector holds one
cell of LANES examples, and a batch is an array with a row for each such group.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from fedbloom.core.wire import Vector
from fedbloom.kernels.compiler import LANES, Floats, Offsets, compiled
from fedbloom.kernels.lanes import aligned, transpose

Sides = tuple[int, ...]


@dataclass(frozen=True)
class Maps:
    """Where the cells of one group lie. They have a border of zeros, for a padded convolution."""

    channels: int
    sides: Sides
    border: Sides

    @property
    def padded(self) -> Sides:
        return tuple(side + 2 * edge for side, edge in zip(self.sides, self.border, strict=True))

    @property
    def plane(self) -> int:
        return (math.prod(self.padded) | 1) * LANES  # odd, or channels would share the cache's sets

    def holds(self, other: "Maps") -> bool:
        return (self.channels, self.sides) == (other.channels, other.sides)

    def new(self, groups: int) -> Vector:
        array = aligned(groups, self.channels * self.plane)
        if any(self.border):
            array.fill(0)
        return array

    def planes(self) -> Vector:
        return np.arange(self.channels) * self.plane

    def grid(self, counts: Sides, steps: Sides) -> Vector:
        """The offsets in a plane of so many cells so far apart, from the border's corner."""
        cells = np.arange(math.prod(self.padded)).reshape(self.padded) * LANES
        picked = (slice(0, n * step, step) for n, step in zip(counts, steps, strict=True))
        return cells[tuple(picked)].flatten()

    def cells(self) -> Vector:
        corner = np.ravel_multi_index(self.border, self.padded) * LANES
        return np.asarray(corner + self.grid(self.sides, (1,) * len(self.sides)))

    def across(self, offsets: Vector) -> Vector:
        """Those offsets in every plane."""
        return np.add.outer(self.planes(), offsets).ravel()


class Turn:
    """A layer from an example a row to these maps or, if not `inward`, back."""

    def __init__(self, maps: Maps, examples: int, inward: bool) -> None:
        self.parameters: list[Tensor] = []
        self._maps, self._examples, self._cells = maps, examples, _all_cells(maps)
        self._there, self._back = (self.to_maps, self.to_rows)[:: 1 if inward else -1]

    def forward(self, x: Vector) -> tuple[Vector, None]:
        return self._there(x), None

    def backward(self, kept: None, dy: Vector, onward: bool) -> tuple[Vector, list[Any]]:
        return self._back(dy), []

    def to_maps(self, rows: Vector) -> Vector:
        maps = self._maps.new(-(-self._examples // LANES))
        _turn(rows, maps.ravel(), self._cells, np.empty(LANES, np.int64), True)
        return maps

    def to_rows(self, maps: Vector) -> Vector:
        rows = aligned(self._examples * len(self._cells))
        _turn(rows, maps.ravel(), self._cells, np.empty(LANES, np.int64), False)
        return rows


@lru_cache(256)
def _all_cells(maps: Maps) -> Vector:
    return maps.across(maps.cells())


@compiled
def _turn(rows: Floats, maps: Floats, cells: Offsets, starts: Offsets, inward: bool) -> None:
    """Lanes that have no example get zeros. `starts` is scratch."""
    width = len(cells)
    examples = len(rows) // width
    size = len(maps) // -(-examples // LANES)
    for first in range(0, examples, LANES):
        count, group = min(LANES, examples - first), maps[first // LANES * size :]
        for lane in range(LANES):
            starts[lane] = (first + lane) * width
        squared = width - width % LANES if count == LANES else 0
        for i in range(0, squared, LANES):
            if inward:
                transpose(rows[i:], starts, group, cells[i:])
            else:
                transpose(group, cells[i:], rows[i:], starts)
        for i in range(squared, width):
            for lane in range(LANES if inward else count):
                if inward:
                    group[cells[i] + lane] = rows[starts[lane] + i] if lane < count else 0
                else:
                    rows[starts[lane] + i] = group[cells[i] + lane]
