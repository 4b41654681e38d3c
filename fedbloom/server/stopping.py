"""Reads from a run's history whether it should end: it has diverged, or stopped improving."""

import math
from collections.abc import Sequence

from fedbloom.errors import DivergedError
from fedbloom.runs.folder import Row

# What "better" means: the first of these that the run measures.
_MONITORED = (("accuracy", 1), ("client-accuracy", 1), ("test-loss", -1), ("client-loss", -1))


def check_losses(row: Row, first: Row, trial_loss: float, cross_entropy: bool) -> None:
    """Clipping keeps a diverging run finite, so its loss is also held against where it began."""
    start = max(1.0, abs(trial_loss) if math.isfinite(trial_loss) else 0.0)
    # Any other loss may differ in scale between clients, and gets a wide margin.
    limit = 1e3 * start if cross_entropy else 1e6 * max(start, abs(first.get("train-loss", 0)))
    for column, bound in (("train-loss", limit), ("test-loss", math.inf)):
        if not (value := row.get(column, 0.0)) < bound:
            raise DivergedError(
                f"The run diverged: {column} is {value:.3g} in round {row['round']}."
            )


def best_round(history: Sequence[Row]) -> tuple[int, int]:
    """The round with the best evaluation, and how many evaluations have followed it."""
    for column, sign in _MONITORED:
        if rows := [row for row in history if row.get(column) is not None]:
            scores = [sign * row[column] for row in rows]
            best = scores.index(max(scores))
            return rows[best]["round"], len(rows) - 1 - best
    return 0, 0
