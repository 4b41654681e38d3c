"""The mean of differences that are paired by seed, with Student's 95% interval."""

import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple, Self

from scipy.special import stdtrit

from fedbloom.runs.scores import shown_change, sign

_ROUNDING = 1e-12


class Difference(NamedTuple):
    mean: float | None = None
    low: float | None = None  # it takes two seeds
    high: float | None = None

    @classmethod
    def of(
        cls, ours: Mapping[int, float | None], theirs: Mapping[int, float | None], step: float = 0
    ) -> Self:
        """Over the seeds in which both were measured.

        A score of few examples moves in such steps. Equal gaps then do not mean an exact one.
        """
        pairs = ((value, theirs.get(seed)) for seed, value in ours.items())
        gaps = [a - b for a, b in pairs if a is not None and b is not None and math.isfinite(a - b)]
        if len(gaps) < 2:
            return cls(*gaps)
        middle, error = statistics.fmean(gaps), statistics.stdev(gaps) / math.sqrt(len(gaps))
        reach = float(stdtrit(len(gaps) - 1, 0.975)) * error
        if reach < _ROUNDING < abs(middle):
            reach = step
        return cls(0.0 if abs(middle) < _ROUNDING else middle, middle - reach, middle + reach)

    def verdict(self, metric: str) -> int:
        """1 if it is clearly for the better, -1 for the worse, and else 0."""
        if self.low is None or self.high is None:
            return 0
        return sign(metric) * ((self.low > _ROUNDING) - (self.high < -_ROUNDING))

    def shown(self, metric: str) -> str:
        middle, low, high = ("" if x is None else shown_change(metric, x) for x in self)
        return f"{middle} ({low} to {high})" if low else middle

    def columns(self, name: str) -> dict[str, float | None]:
        return dict(zip([name, f"{name}-low", f"{name}-high"], self, strict=True))
