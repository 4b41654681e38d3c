"""Finds each column's centre and spread from sums, which sites can add up and mask.

A first pass gives the mean and deviation. The next takes only the values near that mean. If these
lie far closer together, a few values such as 999999 had swamped the rest. Then the rest decide the
scale, and the column goes through asinh, which draws the few in.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from fedbloom.core.wire import Vector

Measure: TypeAlias = Callable[[Vector], Vector]  # `moments` of all the training rows
_NEAR = 1.2  # deviations. Values that up to 40% of the rows hold can lie beyond that
_CLOSER = 10
_ROUNDING = 1e-4  # of the distance from the centre. A smaller deviation is measured again
_RESOLVED = 1e-6  # of that distance. A smaller one cannot be told from none
_CONSTANT = 1e-12  # of the mean
_NO_WINDOW = (0.0, -1.0)
_PASSES = 5


@dataclass
class Fit:
    """One column's, as far as the passes have come."""

    robust: bool  # or else every value counts
    count: float = 0
    mean: float = 0
    std: float = 0
    log: bool = False
    window: tuple[float, float] = (0, math.inf)  # of the next pass
    _blurred: bool = False

    def take(self, count: float, total: float, squares: float) -> None:
        """The `moments` in its window."""
        (centre, reach), self.window = self.window, _NO_WINDOW
        if not count:
            self.log |= self.robust and reach == math.inf  # its scale is not known
            return
        shift = total / count
        std = math.sqrt(abs(squares / count - shift**2))
        # Among many zeros, the near values are all one. They have no scale to give.
        closer = _RESOLVED * abs(shift) < std < self.std / _CLOSER and 2 * count > self.count
        if reach < math.inf and not (closer or (self._blurred and count == self.count)):
            return
        self.log |= self.robust and count < self.count
        self.count, self.mean, self.std = count, centre + shift, std
        blur = _ROUNDING * abs(shift)
        self._blurred = std < blur
        if (self.robust or self._blurred) and std + blur > _CONSTANT * abs(self.mean):
            reach = _NEAR * max(std, blur)
            # Small values keep their digits only if they are measured from 0.
            around_0 = abs(self.mean) < reach
            self.window = (0, reach + abs(self.mean)) if around_0 else (self.mean, reach)

    @property
    def spread(self) -> float:
        constant = self.std <= _CONSTANT * abs(self.mean)
        return max(1, _RESOLVED * abs(self.mean)) if constant else self.std


def moments(
    columns: Iterable[Vector],
    windows: Vector,
    told: Callable[[Vector, Vector], Vector] | None = None,
) -> Vector:
    """For each column's (centre, reach): how many values are within it, their distances from the
    centre summed, and the squares summed. `told(distances, within)` may narrow which count."""
    found = np.zeros((3, len(windows)))
    for i, (values, (centre, reach)) in enumerate(zip(columns, windows.tolist(), strict=True)):
        if reach >= 0:
            within = abs(distances := values - centre) <= reach
            near = distances[told(abs(distances), within) if told else within]
            found[:, i] = len(near), near.sum(), (near * near).sum()
    return found


def fit(measure: Measure, robust: Sequence[bool]) -> list[Fit]:
    fits = [*map(Fit, robust)]
    for _ in range(_PASSES):
        if all(column.window == _NO_WINDOW for column in fits):
            break
        sums = measure(np.array([column.window for column in fits], float))
        for column, own in zip(fits, sums.T.tolist(), strict=True):
            column.take(*own)
    return fits
