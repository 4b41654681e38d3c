"""Sums up groups of runs, as numbers for a CSV and as a table for people."""

import math
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedbloom.runs.folder import Row, title

_FURTHER = {"accuracy": ("auroc",), "rmse": ("mae", "r2"), "loss": ()}


@dataclass(frozen=True)
class Outcome:
    history: list[Row]
    diverged: bool

    def at_clients(self) -> "Outcome":
        """Without the scores of the global model on the test set."""
        kept = ("round", "train-loss", "bytes", "seconds")
        rows = [{k: v for k, v in r.items() if k in kept or "client" in k} for r in self.history]
        return Outcome(rows, self.diverged)

    def values(self, metric: str) -> dict[int, float]:
        """By round: on the test set, or else on what the clients held out."""
        for column in ("test-loss" if metric == "loss" else metric, f"client-{metric}"):
            if found := {r["round"]: r[column] for r in self.history if r.get(column) is not None}:
                return found
        return {}


@dataclass(frozen=True)
class Table:
    rows: list[dict[str, Any]]
    metric: str  # the first of "accuracy", "rmse" and "loss" that the runs have
    target: float | None

    @classmethod
    def of(cls, groups: Mapping[str, Sequence[Outcome]], target: float | None) -> "Table":
        """Means and deviations are over the runs that did not diverge."""
        sound = [run for runs in groups.values() for run in runs if not run.diverged]
        bests = [max(found.values()) for run in sound if (found := run.values("accuracy"))]
        if bests and target is None:  # the highest that every run reached
            target = math.floor(min(bests) * 100) / 100
        other = "rmse" if any(run.values("rmse") for run in sound) else "loss"
        metric = "accuracy" if bests or not sound else other
        rows = [_row(name, runs, metric, target) for name, runs in groups.items()]
        return cls(rows, metric, target)

    def markdown(self) -> str:
        accuracy = self.metric == "accuracy"
        columns: dict[str, Callable[[Row], str]] = {
            "Run": lambda row: re.sub(r"([\\`*_|<\[\]$])", r"\\\1", row["run"]),
            "Seeds": _seeds,
        }
        form = "%" if accuracy else "{:.4g}"
        for when in ("final", "best"):
            column = f"{when}-{self.metric}"
            columns[title(f"{when.title()} {self.metric}")] = partial(_spread, column, form)
        for name in _FURTHER[self.metric]:
            if any(row[name] is not None for row in self.rows):
                columns[title(name)] = partial(
                    _spread, name, "{:.4g}" if name == "mae" else "{:.3f}"
                )
        if accuracy and self.target is not None:
            columns["Macro-F1"] = partial(_spread, "macro-f1", form)
            columns[f"Rounds to {self.target * 100:g}%"] = _rounds
        columns["MB sent"] = lambda row: _plain(row["bytes"] and row["bytes"] / 1e6)
        columns["Seconds"] = lambda row: _plain(row["seconds"])
        cells = [list(columns), *([cell(row) for cell in columns.values()] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in cells)


def _row(name: str, runs: Sequence[Outcome], metric: str, target: float | None) -> dict[str, Any]:
    sound = [run for run in runs if not run.diverged]
    curves = [found for run in sound if (found := run.values(metric))]
    best = max if metric == "accuracy" else min
    samples = {
        f"final-{metric}": [curve[max(curve)] for curve in curves],
        f"best-{metric}": [best(curve.values()) for curve in curves],
        "macro-f1": _finals(sound, "macro-f1"),
    }
    row: dict[str, Any] = {"run": name, "seeds": len(runs), "diverged": len(runs) - len(sound)}
    row |= _summed_up(samples)
    goal = target if metric == "accuracy" and target is not None else math.inf
    reached = [min(hits) for c in curves if (hits := [r for r, v in c.items() if v >= goal])]
    row |= {"target": target, "reached-target": len(reached), "rounds-to-target": _mean(reached)}
    for column in ("bytes", "seconds"):
        totals = [sum(r.get(column) or 0 for r in run.history) for run in sound]
        row[column] = _mean(totals) or None
    return row | _summed_up({name: _finals(sound, name) for name in _FURTHER[metric]})


def _finals(runs: Sequence[Outcome], metric: str) -> list[float]:
    return [found[max(found)] for run in runs if (found := run.values(metric))]


def _summed_up(samples: Mapping[str, Sequence[float]]) -> Row:
    row: Row = {}
    for column, values in samples.items():
        row[column] = _mean(values)
        row[f"{column}-std"] = statistics.stdev(values) if len(values) > 1 else None
    return row


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _seeds(row: Row) -> str:
    return f"{row['seeds']}" + f" ({row['diverged']} diverged)" * bool(row["diverged"])


def _spread(column: str, form: str, row: Row) -> str:
    if row[column] is None:
        return "diverged" if row["diverged"] == row["seeds"] else ""
    values = [value for value in (row[column], row[f"{column}-std"]) if value is not None]
    if form == "%":
        return " ± ".join(f"{100 * value:.1f}" for value in values) + "%"
    return " ± ".join(map(form.format, values))


def _rounds(row: Row) -> str:
    if not row["reached-target"]:
        return "never"
    some = f" ({row['reached-target']} of {row['seeds']})"
    return _plain(row["rounds-to-target"]) + (some if row["reached-target"] < row["seeds"] else "")


def _plain(value: float | None) -> str:
    return "" if value is None else f"{value:,.1f}"
