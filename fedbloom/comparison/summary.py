"""A row for each group of runs: as numbers for summary.csv, and as tables for people."""

import math
import statistics
from collections.abc import Mapping, Sequence

from fedbloom.comparison.intervals import Difference
from fedbloom.comparison.outcomes import Group, lead_of, mean
from fedbloom.comparison.variants import differing, spelt, typed
from fedbloom.errors import listed
from fedbloom.reports.formats import Table, capital
from fedbloom.runs.folder import Row, title
from fedbloom.runs.scores import metrics_in, shown, sign

_FURTHER = {"accuracy": ("macro-f1", "auroc"), "rmse": ("mae", "r2"), "loss": ()}
_NO_METRICS = {"loss", "run", "seeds", "diverged", "target", "bytes", "seconds", "epsilon"}
_NO_METRICS |= {"against", "difference", "chosen", "folders"}  # they would take columns of ours
PLACES = {"test": "the test set", "client": "all clients' held-out examples together"}


class Summary:
    """Means and deviations are over the runs that did not diverge."""

    def __init__(self, groups: Sequence[Group], side: str, target: float | None) -> None:
        self.groups, self.side = groups, side
        self._runs = runs = [run for group in groups for run in group.sound.values()]
        self.metric = lead_of(runs, side)
        found = (m for run in runs for m in metrics_in(run.history[-1], side))
        self._own = [
            *dict.fromkeys(
                m for m in found if m not in (*_NO_METRICS, self.metric, *_FURTHER[self.metric])
            )
        ]
        self._patient = any(run.patient and run.validated for run in runs)
        peaks = [max(run.curve(side, "accuracy").values()) for run in runs if run.learnt(side)]
        if target is None and peaks:  # the highest that all of those reached
            target = math.floor(round(min(peaks) * 100, 6)) / 100
        self.target = target if self.metric == "accuracy" else None
        self._differences = {group.name: self._difference(group) for group in groups}
        self.rows = [self._row(group) for group in groups]

    def finding(self) -> list[str]:
        results = {group.name: [*self._results(group).values()] for group in self.groups}
        means = {name: found for name in results if (found := mean(results[name])) is not None}
        lost = [row["run"] for row in self.rows if row["diverged"]]
        said = [f"Runs of {listed(lost)} diverged, and are left out of the means."] if lost else []
        if not means:
            return said or ["No examples were held out, so there is no score to compare."]
        if odd := differing([group.first for group in self.groups]):
            unlike = (
                f"The rows differ in {listed(odd)}, so only those that agree there are compared."
            )
            return [unlike, *self._against_the_first(), *said]
        signed = {name: sign(self.metric) * value for name, value in means.items()}
        top = [name for name, value in signed.items() if value >= max(signed.values()) - 1e-12]
        score = shown(self.metric, *_spread(results[top[0]]) if len(top) == 1 else [means[top[0]]])
        whose = (
            f"{listed(top)} {'has' if len(top) == 1 else 'share'} {'the best ' * (len(means) > 1)}"
        )
        first = f"{whose}{title(self.metric)} on {PLACES[self.side]}: {score}."
        if self.metric == "accuracy" and not any(run.learnt(self.side) for run in self._runs):
            said.append("No run is clearly better than always giving the commonest answer.")
        return [first, *self._against_the_first(), *said]

    def table(self, brief: bool = False) -> Table:
        """`brief` fits a paper's page."""
        seeds, name = len(self.groups[0].chosen), title(self.metric)
        caption = f"On {PLACES[self.side]}, "
        caption += f"as mean ± deviation over {seeds} seeds." if seeds > 1 else "with one seed."
        if any(difference.mean is not None for _, difference in self._differences.values()):
            unit = "in points " * (self.metric == "accuracy")
            caption += f" The difference is {unit}from {self._baseline_name()}, paired by seed"
            caption += ", with its 95% interval." if seeds > 1 else "."
        if self._patient:
            caption += " Under patience, all but the final score are those of the best round."
        if not brief and any(
            g.first.personal and r.get("auroc") for g, r in zip(self.groups, self.rows, strict=True)
        ):
            caption += " AUROC ranks the answers of different clients' own models together."
        if self._patient or not brief:
            caption += (
                " The best round is chosen on validation examples."
                if self._validated
                else f" The peak is picked on these same examples, so it flatters the {name}."
            )
        return Table.of(caption, [self._cells(row, brief) for row in self.rows])

    def choices(self) -> Table | None:
        if not (tuned := [group for group in self.groups if len(group.grid) > 1 and group.sound]):
            return None
        caption = "Chosen on validation examples, which are neither trained nor reported on."
        if any(len({*group.chosen.values()}) > 1 for group in tuned):
            caption += " Each seed holds out other examples, so each chooses for itself."
        lines = [
            {"Run": g.name, "Tried": str(len(g.grid)), "Chosen": g.choice, "At an end": _ends(g)}
            for g in tuned
        ]
        if any(line["At an end"] for line in lines):
            caption += " Where a value is at an end of its grid, a better one may lie beyond."
        return Table.of(caption, lines)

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
    def _validated(self) -> bool:
        return all(run.validated for run in self._runs)

    def _results(self, group: Group) -> dict[int, float | None]:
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
        other, ours = firsts[0], self._results(group)
        if self.side == "client":  # another last round may have drawn other clients
            ours = {s: x for s, x in ours.items() if group.runs[s].scored == other.runs[s].scored}
        return other.name, Difference.of(ours, self._results(other))

    def _baseline_name(self) -> str:
        names = [*dict.fromkeys(name for name, _ in self._differences.values() if name)]
        return (
            names[0] if len(names) == 1 else f"{self.groups[0].first.label} under like conditions"
        )

    def _against_the_first(self) -> list[str]:
        known = {n: d for n, (_, d) in self._differences.items() if d.low is not None}
        if not known:
            one = len(self.groups) > 1 and len(self.groups[0].chosen) == 1
            return ["One seed cannot tell a difference from chance."] * one
        parts = []
        for verdict, word in ((1, "better"), (-1, "worse"), (0, "not clearly different")):
            if names := [name for name, d in known.items() if d.verdict(self.metric) == verdict]:
                who = listed(names) if len(names) <= 5 else f"{len(names)} runs"
                parts.append(f"{who} {'are' if names[1:] else 'is'} {word}")
        return [f"Against {self._baseline_name()}: {'; '.join(parts)}."]

    def _row(self, group: Group) -> Row:
        runs, side, metric = [*group.sound.values()], self.side, self.metric
        further = [*_FURTHER[metric], *self._own]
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
        against, difference = self._differences[group.name]
        row |= difference.columns("difference") | {"against": against}
        spent = [run.history[-1]["epsilon"] for run in runs if "epsilon" in run.history[-1]]
        more = {"epsilon": max(spent, default=None), "chosen": group.choice or None}
        more["folders"] = " ".join(variant.folder(seed) for seed, variant in group.chosen.items())
        return row | more | {"scored-on": "test" if side == "test" else "clients"}

    def _cells(self, row: Row, brief: bool) -> dict[str, str]:
        def spread(column: str, metric: str) -> str:
            return shown(metric, row[column], row[f"{column}-std"])

        metric, name, lost = self.metric, title(self.metric), row["diverged"]
        cells = {"Run": row["run"]}
        if not brief or any(other["diverged"] for other in self.rows):
            cells["Seeds"] = f"{row['seeds']}" + f" ({lost} diverged)" * bool(lost)
        cells[f"Final {name}"] = (
            "diverged" if lost == row["seeds"] else spread(f"final-{metric}", metric)
        )
        if self._patient or not brief:
            cells[f"{'Best' if self._validated else 'Peak'} {name}"] = spread(
                f"best-{metric}", metric
            )
        cells["Difference"] = self._differences[row["run"]][1].shown(metric)
        further = [*_FURTHER[metric], *self._own]
        if brief:
            further = self._own[:2] or ([] if self._patient else further[-1:])
        cells |= {capital(title(m)): spread(m, m) for m in further}
        if self.target and (lost or row[f"final-{metric}"] is not None):
            some = f" ({row['reached-target']} of {row['seeds']})" * (
                row["reached-target"] < row["seeds"]
            )
            rounds = _plain(row["rounds-to-target"]) + some if row["reached-target"] else "never"
            cells[f"Rounds to {self.target * 100:g}%"] = rounds
        cells["Epsilon"] = shown("epsilon", row["epsilon"])
        if brief:
            return cells
        sent = row["bytes"] and row["bytes"] / 1e6
        return cells | {"MB sent": _plain(sent), "Seconds": _plain(row["seconds"])}


def _ends(group: Group) -> str:
    """The settings whose most chosen value is the least or the most of three or more."""
    names = []
    for name in dict.fromkeys(name for variant in group.grid for name in variant.tried):
        tried = {typed(variant.tried.get(name)) for variant in group.grid}
        if len(tried) > 2 and all(type(value) in (int, float) for value in tried):
            chosen = statistics.mode(typed(v.tried.get(name)) for v in group.chosen.values())
            names += [name] * (chosen != 0 and chosen in (min(tried), max(tried)))
    return ", ".join(name.rpartition(".")[2] for name in names)


def _spread(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    known = [value for value in values if value is not None and math.isfinite(value)]
    return mean(known), statistics.stdev(known) if len(known) > 1 else None


def _summed_up(samples: Mapping[str, Sequence[float | None]]) -> Row:
    row: Row = {}
    for column, values in samples.items():
        row[column], row[f"{column}-std"] = _spread(values)
    return row


def _plain(value: float | None) -> str:
    return "" if value is None else f"{value:.1g}" if 0 < value < 0.1 else f"{value:,.1f}"
