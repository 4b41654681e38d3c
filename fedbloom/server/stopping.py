"""Reads from a run's history whether it should end: it has diverged, or stopped improving."""

import math
from collections.abc import Sequence

from fedbloom.errors import DivergedError
from fedbloom.experiment import Experiment
from fedbloom.runs.folder import Row

# What "better" means: the first of these that the run measures.
_MONITORED = (("accuracy", 1), ("client-accuracy", 1), ("test-loss", -1), ("client-loss", -1))


def check_round(row: Row, first: Row, experiment: Experiment) -> None:
    """Clipping keeps a diverging run finite, so its loss is also held against where it began."""
    # A loss of the user's may differ in scale between clients, and gets a wide margin.
    limit = (1e3 if experiment.workload.cross_entropy else 1e6) * _start(first, experiment)
    limit = math.inf if experiment.settings.attacked else limit  # such ruin is the result
    for column, bound in (("train-loss", limit), ("test-loss", math.inf)):
        if not (value := row.get(column, 0.0)) < bound:
            raise DivergedError(f"The run diverged in round {row['round']}: {column} {value:.3g}.")


def check_end(history: Sequence[Row], experiment: Experiment) -> None:
    """A loss that rose to ten times its start has diverged, unless it came back below it."""
    workload, last, start = experiment.workload, history[-1], _start(history[0], experiment)
    if workload.cross_entropy:  # a site's server has had no trial batch, but it knows chance
        start = max(start, math.log(len(workload.task.classes) or 1))
    alike = workload.cross_entropy or experiment.settings.fraction_train == 1  # from round to round
    # A few outliers can make the test loss large, but they cannot make most answers wrong.
    accuracy = max(last.get("accuracy", 0), last.get("client-accuracy", 0))
    wild = workload.cross_entropy or last.get("test-loss", 0) > 1e3 * start
    columns = ["train-loss"] * alike + ["test-loss", "client-loss"] * (wild and accuracy < 0.5)
    peak = max((row.get(column, 0) for row in history for column in columns), default=0)
    # Privacy's noise is no divergence, and nor is an attack.
    if peak <= 10 * start or "train-loss" not in last or experiment.settings.attacked:
        return
    if workload.test_data is not None:  # the trial batch was small: have a better look at the start
        workload.renew_model()
        start = max(start, workload.evaluate(workload.test_data).scores()["loss"])
    for column in columns:
        if peak > 10 * start and last.get(column, 0) > start:
            raise DivergedError(
                f"The run diverged: its loss rose from {start:.3g} to {peak:.3g}, and {column} "
                f"ends at {last[column]:.3g}."
            )


def _start(first: Row, experiment: Experiment) -> float:
    usual = 0 if experiment.workload.cross_entropy else first.get("train-loss", 0)
    return max([1.0, *map(abs, filter(math.isfinite, (usual, experiment.trial_loss)))])


def best_round(history: Sequence[Row]) -> tuple[int, int]:
    """The round with the best evaluation, and how many evaluations have followed it."""
    for column, sign in _MONITORED:
        if rows := [row for row in history if row.get(column) is not None]:
            scores = [sign * row[column] for row in rows]
            best = scores.index(max(scores))
            return rows[best]["round"], len(rows) - 1 - best
    return 0, 0
