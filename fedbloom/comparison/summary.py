"""A row for each group of runs: the numbers of summary.csv and tuning.csv."""

import math
import statistics
from collections.abc import Mapping, Sequence

from fedbloom.comparison.intervals import Difference
from fedbloom.comparison.outcomes import Group, lead_of, mean
from fedbloom.comparison.variants import spelt
from fedbloom.runs.folder import Row
from fedbloom.runs.scores import metrics_in

FURTHER = {"accuracy": ("macro-f1", "auroc"), "rmse": ("mae", "r2"), "loss": ()}
_NO_METRICS = {"loss", "run", "seeds", "diverged", "target", "bytes", "seconds", "epsilon"}
_NO_METRICS |= {"against", "difference", "chosen", "folders"}  # they would take columns of ours


class Summary:
    """Means and deviations are over the runs that did not diverge."""

    def __init__(self, groups: Sequence[Group], side: str, target: float | None) -> None:
        self.groups, self.side = groups, side
        self.runs = runs = [run for group in groups for run in group.sound.values()]
        self.metric = lead_of(runs, side)
        found = (m for run in runs for m in metrics_in(run.history[-1], side))
        self.own = [
            *dict.fromkeys(
                m for m in found if m not in (*_NO_METRICS, self.metric, *FURTHER[self.metric])
            )
        ]
        self.patient = any(run.patient and run.validated for run in runs)
        peaks = [max(run.curve(side, "accuracy").values()) for run in runs if run.learnt(side)]
        if target is None and peaks:  # the highest that all of those reached
            target = math.floor(round(min(peaks) * 100, 6)) / 100
        self.target = target if self.metric == "accuracy" else None
        self.differences = {group.name: self._difference(group) for group in groups}
        self.rows = [self._row(group) for group in groups]

    def tuning(self) -> list[Row]:
        """The rows of tuning.csv."""
        return [
            {"run": group.name, "tried": spelt(variant.tried), "seed": seed}
            | {"chosen": int(group.chosen[seed] is variant), "diverged": int(run.diverged)}
            | {f"validation-{m}": run.result("validation", m) for m in (self.metric, "loss")}
            | {"folder": variant.folder(seed)}
            for group in self.groups
            for variant, runs in (group.grid.items() if len(group.grid) > 1 else ())
            for seed, run in runs.items()
        ]

    @property
    def validated(self) -> bool:
        return all(run.validated for run in self.runs)

    def results(self, group: Group) -> dict[int, float | None]:
        return {seed: run.result(self.side, self.metric) for seed, run in group.runs.items()}

    def _difference(self, group: Group) -> tuple[str | None, Difference]:
        """From the first algorithm under the same conditions or, if it is alone, from its first."""
        first = self.groups[0].first.label
        firsts = [other for other in self.groups if other.first.label == first]
        if len(firsts) == len(self.groups):
            firsts = [other for other in firsts if other.first.split == group.first.split]
        else:
            firsts = [other for other in firsts if other.meets(group)]
        if not firsts or firsts[0] is group:
            return None, Difference()
        other, ours = firsts[0], self.results(group)
        if self.side == "client":  # another last round may have drawn other clients
            ours = {s: x for s, x in ours.items() if group.runs[s].scored == other.runs[s].scored}
        return other.name, Difference.of(ours, self.results(other))

    def _row(self, group: Group) -> Row:
        runs, side, metric = [*group.sound.values()], self.side, self.metric
        further = [*FURTHER[metric], *self.own]
        row: Row = {"run": group.name, "seeds": len(group.runs)}
        row["diverged"] = len(group.runs) - len(runs)
        row |= _summed_up(
            {
                f"final-{metric}": [run.final(side, metric) for run in runs],
                f"best-{metric}": [run.best(side, metric) for run in runs],
                "macro-f1": [run.result(side, "macro-f1") for run in runs],
            }
        )
        goal, curves = self.target or math.inf, (run.curve(side, metric) for run in runs)
        reached = [min(hits) for c in curves if (hits := [r for r, v in c.items() if v >= goal])]
        row |= {"target": self.target, "reached-target": len(reached)}
        row["rounds-to-target"] = mean(reached)
        for column in ("bytes", "seconds"):
            row[column] = (
                mean([sum(r.get(column) or 0 for r in run.history) for run in runs]) or None
            )
        if group.first.settings.private:  # the time of a round tells of its cohort
            row["seconds"] = None
        row |= _summed_up({m: [run.result(side, m) for run in runs] for m in further})
        against, difference = self.differences[group.name]
        row |= difference.columns("difference") | {"against": against}
        spent = [run.history[-1]["epsilon"] for run in runs if "epsilon" in run.history[-1]]
        more = {"epsilon": max(spent, default=None), "chosen": group.choice or None}
        more["folders"] = " ".join(variant.folder(seed) for seed, variant in group.chosen.items())
        return row | more | {"scored-on": "test" if side == "test" else "clients"}


def spread_of(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    known = [value for value in values if value is not None and math.isfinite(value)]
    return mean(known), statistics.stdev(known) if len(known) > 1 else None


def _summed_up(samples: Mapping[str, Sequence[float | None]]) -> Row:
    row: Row = {}
    for column, values in samples.items():
        row[column], row[f"{column}-std"] = spread_of(values)
    return row
