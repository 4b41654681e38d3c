"""Finds each column's centre and spread from sums, which sites can add up and mask.

A first pass gives the mean and deviation. The next takes only the values near that mean. If these
lie far closer together, a few values such as 999999 had swamped the rest. Then the rest decide the
scale, and the column goes through asinh, which draws the few in.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from fedbloom.core.wire import Vector

Measure: TypeAlias = Callable[[Vector], Vector]  # `moments` of all the training rows
_NEAR = 1.2  # deviations. Values that up to 40% of the rows hold can lie beyond that
_CLOSER = 10
_ROUNDING = 1e-4  # of the distance from the centre. A smaller deviation is measured again
_PASSES = 5


class Fit(NamedTuple):
    mean: Vector
    std: Vector
    log: Vector


def moments(columns: Iterable[Vector], windows: Vector) -> Vector:
    """For each column's (centre, reach): how many values are within it, their distances from the
    centre summed, and the squares summed."""
    found = np.zeros((3, len(windows)))
    for i, (values, (centre, reach)) in enumerate(zip(columns, windows.tolist(), strict=True)):
        if reach >= 0:
            near = (distances := values - centre)[abs(distances) <= reach]
            found[:, i] = len(near), near.sum(), (near * near).sum()
    return found


def fit(measure: Measure, robust: Vector) -> Fit:
    """Of the columns that are not `robust`, every value counts."""

    def within(centre: Vector, reach: Vector) -> tuple[Vector, Vector, Vector]:
        count, total, squares = measure(np.column_stack([centre, reach]))
        shift = total / np.maximum(count, 1)
        return count, centre + shift, np.sqrt(abs(squares / np.maximum(count, 1) - shift**2))

    centre, log = np.zeros(len(robust)), np.zeros(len(robust), bool)
    count, mean, std = within(centre, np.full(len(robust), np.inf))
    going = count > 0
    for _ in range(_PASSES - 1):
        blur = _ROUNDING * abs(mean - centre)
        if not (going := going & (robust | (std < blur)) & (std + blur > 1e-12 * abs(mean))).any():
            break
        reach = _NEAR * np.maximum(std, blur)
        centre = np.where(abs(mean) < reach, 0, mean)  # small values keep their digits from 0
        near, new_mean, new_std = within(centre, np.where(going, reach + abs(mean - centre), -1))
        spread = new_std > 1e-6 * abs(new_mean - centre)  # and not one value, as among many zeros
        closer = spread & (_CLOSER * new_std < std) & (2 * near > count) & (robust | (std < blur))
        going &= closer | ((std < blur) & (near == count))
        log |= going & robust & (near < count)
        count = np.where(going, near, count)
        mean, std = np.where(going, new_mean, mean), np.where(going, new_std, std)
    return Fit(mean, np.where(std > 1e-12 * abs(mean), std, np.maximum(1, 1e-6 * abs(mean))), log)
