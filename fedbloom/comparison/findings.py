"""Puts a comparison's summary into words and tables for people."""

import statistics

from fedbloom.comparison.outcomes import Group, mean
from fedbloom.comparison.summary import FURTHER, Summary, spread_of
from fedbloom.comparison.variants import differing, typed
from fedbloom.errors import listed
from fedbloom.reports.formats import Table, capital
from fedbloom.runs.folder import Row, title
from fedbloom.runs.scores import shown, sign

_PLACES = {"test": "the test set", "client": "all clients' held-out examples together"}


def finding(summary: Summary) -> list[str]:
    results = {group.name: [*summary.results(group).values()] for group in summary.groups}
    means = {name: found for name in results if (found := mean(results[name])) is not None}
    lost = [row["run"] for row in summary.rows if row["diverged"]]
    said = [f"Runs of {listed(lost)} diverged, and are left out of the means."] if lost else []
    if not means:
        return said or ["No examples were held out, so there is no score to compare."]
    if odd := differing([group.first for group in summary.groups]):
        unlike = f"The rows differ in {listed(odd)}, so only those that agree there are compared."
        return [unlike, *_against_the_first(summary), *said]
    losses = {row["run"]: row["diverged"] for row in summary.rows if row["run"] in means}
    steady = [name for name in means if losses[name] == min(losses.values())]  # no lucky survivor
    signed = {name: sign(summary.metric) * means[name] for name in steady}
    top = [name for name, value in signed.items() if value >= max(signed.values()) - 1e-12]
    score = shown(summary.metric, *spread_of(results[top[0]]) if len(top) == 1 else [means[top[0]]])
    whose = f"{listed(top)} {'has' if len(top) == 1 else 'share'} {'the best ' * (len(means) > 1)}"
    first = f"{whose}{title(summary.metric)} on {_PLACES[summary.side]}: {score}."
    if summary.metric == "accuracy" and not any(run.learnt(summary.side) for run in summary.runs):
        said.append("No run is clearly better than always giving the commonest answer.")
    return [first, *_against_the_first(summary), *said]


def table(summary: Summary, brief: bool = False) -> Table:
    """`brief` fits a paper's page."""
    seeds, name = len(summary.groups[0].chosen), title(summary.metric)
    caption = f"On {_PLACES[summary.side]}, "
    caption += f"as mean ± deviation over {seeds} seeds." if seeds > 1 else "with one seed."
    if any(difference.mean is not None for _, difference in summary.differences.values()):
        unit = "in points " * (summary.metric == "accuracy")
        caption += f" The difference is {unit}from {_baseline_name(summary)}, paired by seed"
        caption += ", with its 95% interval." if seeds > 1 else "."
    if summary.patient:
        caption += " Under patience, all but the final score are those of the best round."
    if not brief and any(
        g.first.personal and r.get("auroc")
        for g, r in zip(summary.groups, summary.rows, strict=True)
    ):
        caption += " AUROC ranks the answers of different clients' own models together."
    if summary.own and summary.side == "client":
        caption += " The task's own metrics are means over the clients, by their sizes."
    if summary.patient or not brief:
        caption += (
            " The best round is chosen on validation examples."
            if summary.validated
            else f" The peak is picked on these same examples, so it flatters the {name}."
        )
    return Table.of(caption, [_cells(summary, row, brief) for row in summary.rows])


def choices(summary: Summary) -> Table | None:
    if not (tuned := [group for group in summary.groups if len(group.grid) > 1 and group.sound]):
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


def _baseline_name(summary: Summary) -> str:
    names = [*dict.fromkeys(name for name, _ in summary.differences.values() if name)]
    return names[0] if len(names) == 1 else f"{summary.groups[0].first.label} under like conditions"


def _against_the_first(summary: Summary) -> list[str]:
    known = {n: d for n, (_, d) in summary.differences.items() if d.low is not None}
    if not known:
        one = len(summary.groups) > 1 and len(summary.groups[0].chosen) == 1
        return ["One seed cannot tell a difference from chance."] * one
    parts = []
    for verdict, word in ((1, "better"), (-1, "worse"), (0, "not clearly different")):
        if names := [name for name, d in known.items() if d.verdict(summary.metric) == verdict]:
            who = listed(names) if len(names) <= 5 else f"{len(names)} runs"
            parts.append(f"{who} {'are' if names[1:] else 'is'} {word}")
    return [f"Against {_baseline_name(summary)}: {'; '.join(parts)}."]


def _cells(summary: Summary, row: Row, brief: bool) -> dict[str, str]:
    def spread(column: str, metric: str) -> str:
        return shown(metric, row[column], row[f"{column}-std"])

    metric, name, lost = summary.metric, title(summary.metric), row["diverged"]
    cells = {"Run": row["run"]}
    if not brief or any(other["diverged"] for other in summary.rows):
        cells["Seeds"] = f"{row['seeds']}" + f" ({lost} diverged)" * bool(lost)
    cells[f"Final {name}"] = (
        "diverged" if lost == row["seeds"] else spread(f"final-{metric}", metric)
    )
    if summary.patient or not brief:
        cells[f"{'Best' if summary.validated else 'Peak'} {name}"] = spread(
            f"best-{metric}", metric
        )
    cells["Difference"] = summary.differences[row["run"]][1].shown(metric)
    further = [*FURTHER[metric], *summary.own]
    if brief:
        further = summary.own[:2] or ([] if summary.patient else further[-1:])
    cells |= {capital(title(m)): spread(m, m) for m in further}
    if summary.target and (lost or row[f"final-{metric}"] is not None):
        some = f" ({row['reached-target']} of {row['seeds']})" * (
            row["reached-target"] < row["seeds"]
        )
        rounds = _plain(row["rounds-to-target"]) + some if row["reached-target"] else "never"
        cells[f"Rounds to {summary.target * 100:g}%"] = rounds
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


def _plain(value: float | None) -> str:
    return "" if value is None else f"{value:.1g}" if 0 < value < 0.1 else f"{value:,.1f}"
