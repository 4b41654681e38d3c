"""What attackers send in place of their updates. They know those of the round's honest clients."""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import TypeAlias

import numpy as np

from fedbloom.core.wire import Vector

# From the attackers' own updates, the honest ones, and a strength that is 0 for the usual one.
Forgery: TypeAlias = Callable[[Sequence[Vector], Sequence[Vector], float], Sequence[Vector]]


def sign_flip(own: Sequence[Vector], honest: Sequence[Vector], strength: float) -> list[Vector]:
    return [-(strength or 1) * update for update in own]


def alie(own: Sequence[Vector], honest: Sequence[Vector], strength: float) -> list[Vector]:
    """A little is enough (Baruch et al., 2019): the mean, and z deviations."""
    h, mean = len(honest), _mean(honest)
    swayed = max(1, (h + len(own)) // 2 + 1 - len(own))
    z = strength or (NormalDist().inv_cdf((h - swayed) / h) if h > swayed else 0)
    return [mean + z * np.sqrt(sum((update - mean) ** 2 for update in honest) / h)] * len(own)


def ipm(own: Sequence[Vector], honest: Sequence[Vector], strength: float) -> list[Vector]:
    """Inner product manipulation (Xie et al., 2020). Usually it reverses the plain mean."""
    return [-(strength or 2 * len(honest) / len(own)) * _mean(honest)] * len(own)


def _mean(updates: Sequence[Vector]) -> Vector:
    return sum(updates, np.zeros(len(updates[0]))) / len(updates)


FORGERIES: dict[str, Forgery] = {"sign-flip": sign_flip, "alie": alie, "ipm": ipm}
