"""Reads from a run's history whether it has diverged."""

import math
from collections.abc import Sequence

from fedbloom.errors import DivergedError
from fedbloom.experiment import Experiment
from fedbloom.runs.folder import Row
from fedbloom.runs.scores import column_of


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
    # A diverged run is never chosen, so where there is a choice, reported examples have no say.
    validating = bool(experiment.settings.validation_share)
    sides = ["validation"] if validating else ["test", "client"]
    accuracy = max(last.get(column_of(side, "accuracy"), 0) for side in sides)
    wild = workload.cross_entropy or last.get(f"{sides[0]}-loss", 0) > 1e3 * start
    columns = ["train-loss"] * alike + [f"{side}-loss" for side in sides if wild and accuracy < 0.5]
    peak = max((row.get(column, 0) for row in history for column in columns), default=0)
    # Privacy's noise is no divergence, and nor is an attack.
    if peak <= 10 * start or "train-loss" not in last or experiment.settings.attacked:
        return
    # The trial batch was small: have a better look at the start.
    if workload.test_data is not None and not validating:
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
