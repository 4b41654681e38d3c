"""Whether each client gains by federating: against `local`, on the same held-out examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import TypeAlias

from fedbloom.comparison.intervals import Difference
from fedbloom.comparison.outcomes import Group, mean
from fedbloom.errors import listed
from fedbloom.reports.formats import Table, capital
from fedbloom.runs.folder import Row, title
from fedbloom.runs.scores import shown, sign

_VERDICTS = {1: "gains", -1: "loses", 0: "unclear"}
_MOST_ROWS, _MOST_NAMED = 30, 3
BySeed: TypeAlias = dict[int, Row]


@dataclass(frozen=True)
class Gain:
    client: str
    run: str
    metric: str
    examples: float | None  # held out, on average
    means: dict[str, float | None]  # "alone", "federated" and "pooled"
    difference: Difference
    seeds: int  # of all that were run, those that have both its scores
    remarks: list[str]

    @property
    def verdict(self) -> int:
        return self.difference.verdict(self.metric)

    @property
    def note(self) -> str:
        verdict = _VERDICTS[self.verdict] if self.seeds else ""
        return ": ".join(filter(None, [verdict, "; ".join(self.remarks)]))

    def row(self) -> Row:
        known: Row = {"client": self.client, "algorithm": self.run, "metric": self.metric}
        known |= {"seeds": self.seeds, "examples": self.examples, **self.means}
        return known | self.difference.columns("gain") | {"note": self.note}


class Gains:
    def __init__(self, groups: Sequence[Group], lead: str, silent: Sequence[str]) -> None:
        """`silent` are clients that in some run held out too few examples to tell their scores."""
        alone = [group for group in groups if group.first.alone]
        pooled = [group for group in groups if group.first.settings.algorithm == "pooled"]
        self.lead, self._silent, self.all = lead, silent, list[Gain]()
        self._asked = False
        self._overfit = [g.name for g in groups if all(run.overfits() for run in g.runs.values())]
        for group in (group for group in groups if not any(group is g for g in alone + pooled)):
            lone, whole = (
                next((g for g in kind if g.meets(group)), None) for kind in (alone, pooled)
            )
            if lone and lone.sound and group.sound:
                self._asked = True
                sides = {"alone": lone, "federated": group, "pooled": whole}
                self.all += self._of(group, {name: _by_client(g) for name, g in sides.items()})

    def finding(self, noun: str) -> list[str]:
        if self._asked and not any(gain.seeds for gain in self.all):
            return [
                f"No {noun}'s gain can be told: secure aggregation hides their own scores, and so "
                "does holding out fewer than min-examples."
            ]
        runs = [*dict.fromkeys(gain.run for gain in self.all)]
        said = [self._sentences(run, noun) for run in runs[:_MOST_NAMED]]
        if len(runs) > _MOST_NAMED:
            said.append(f"The tables have the other {len(runs) - _MOST_NAMED} method(s).")
        if runs and not any(gain.verdict for gain in self.all):
            said.append("More seeds narrow the intervals.")
        if runs and self._overfit:
            said.append(
                f"The held-out loss of {listed(self._overfit)} rose again, which is overfitting "
                "and can distort the gains. A grid of rounds lets each stop at its best."
            )
        return said

    def tables(self, noun: str, brief: bool = False) -> list[Table]:
        """For each metric, one for each of the first methods. Where there is more, counts too."""
        found = []
        for metric in dict.fromkeys(gain.metric for gain in self.all if gain.seeds):
            by_run: dict[str, list[Gain]] = {}
            for gain in (gain for gain in self.all if gain.metric == metric):
                by_run.setdefault(gain.run, []).append(gain)
            many = max(map(len, by_run.values())) > _MOST_ROWS
            if many or len(by_run) > _MOST_NAMED:
                found.append(self._counts([*by_run], metric, noun))
            if not (many and brief):
                found += [_table(own, noun, brief) for own in [*by_run.values()][:_MOST_NAMED]]
        return found

    def _of(self, group: Group, sides: dict[str, dict[str, BySeed]]) -> list[Gain]:
        names = dict.fromkeys([*sides["federated"], *sides["alone"], *self._silent])
        rows = (row for own in sides["federated"].values() for row in own.values())
        metrics = [self.lead, *["auroc"] * any(row.get("auroc") is not None for row in rows)]
        own = {name: {side: found.get(name, {}) for side, found in sides.items()} for name in names}
        return [
            self._gain(name, group, m, own[name])
            for m in metrics
            for name in sorted(names, key=_order)
        ]

    def _gain(self, client: str, group: Group, metric: str, own: dict[str, BySeed]) -> Gain:
        scores = {
            side: {s: row.get(metric) for s, row in rows.items()} for side, rows in own.items()
        }
        alone, federated = scores["alone"], scores["federated"]
        seeds = [s for s, x in federated.items() if x is not None and alone.get(s) is not None]
        means = {side: mean([found.get(s) for s in seeds]) for side, found in scores.items()}
        rows, total = own["federated"].values(), len(group.runs)
        step = max((1 / row["examples"] for row in rows), default=0) * (metric == "accuracy")
        difference, remarks = Difference.of(federated, alone, step), []
        if seeds and not difference.verdict(metric):
            remarks.append(
                "the interval includes zero" if seeds[1:] else "one seed has no interval"
            )
        if single := sum(row.get("classes") == 1 for row in rows):
            remarks.append(f"its held-out examples have one class in {single} of {total} seeds")
        if missing := total - len(own["federated"].keys() & own["alone"].keys()):
            why = "it holds out fewer than min-examples" if client in self._silent else "no score"
            remarks.append(f"{why} in {missing} of {total} seeds")
        examples = mean([row["examples"] for row in rows])
        return Gain(client, group.name, metric, examples, means, difference, len(seeds), remarks)

    def _among(self, run: str, metric: str) -> dict[int, list[str]]:
        """The clients with each verdict."""
        found = [gain for gain in self.all if (gain.run, gain.metric) == (run, metric)]
        return {v: [gain.client for gain in found if gain.verdict == v] for v in _VERDICTS}

    def _sentences(self, run: str, noun: str) -> str:
        among, by_auroc = self._among(run, self.lead), self._among(run, "auroc")
        total = f"{sum(map(len, among.values())):,} {noun}s"

        def clear(found: dict[int, list[str]]) -> str:
            sides = {"better": found[1], "worse": found[-1]}
            return ", and ".join(f"{word} at {_some(x, noun)}" for word, x in sides.items() if x)

        text = (
            f"Whether {run} beats training alone in {title(self.lead)} is unclear at every {noun}."
        )
        if clear(among):
            text = f"Against training alone, {run}'s {title(self.lead)} is {clear(among)}"
            text += f". At {len(among[0]):,} of the {total} it is unclear." if among[0] else "."
        return text + f" In AUROC it is {clear(by_auroc)}." * bool(clear(by_auroc))

    def _counts(self, runs: list[str], metric: str, noun: str) -> Table:
        words = {1: "Gain", -1: "Lose", 0: "Unclear"}
        rows = [
            {"Run": run} | {words[v]: f"{len(n):,}" for v, n in self._among(run, metric).items()}
            for run in runs
        ]
        caption = f"How many {noun}s gain in {title(metric)}; gains.csv has each."
        return Table.of(f"{caption} By chance alone, 1 in 20 seems to differ.", rows)


def _table(gains: list[Gain], noun: str, brief: bool) -> Table:
    """Of one method and metric. A `brief` one has marks in place of words."""
    metric = gains[0].metric
    word, unit = "gain" if sign(metric) > 0 else "change", " in points" * (metric == "accuracy")
    caption = (
        f"{gains[0].run}: {title(metric)} on each {noun}'s held-out examples after the last round, "
        f"as the mean over seeds. The {word} is federated minus alone{unit}, with its 95% "
        "interval over seeds."
    )
    if len(gains) > _MOST_ROWS:
        caption += f" These are the worst and the best of {len(gains):,}."
        known = [gain for gain in gains if gain.difference.mean is not None]
        known.sort(key=lambda gain: sign(metric) * (gain.difference.mean or 0))
        gains = known if len(known) <= 20 else [*known[:10], *known[-10:]]
    notes = [gain.note for gain in gains]
    if brief:
        marks = dict(
            zip(dict.fromkeys(x for g in gains for x in g.remarks), count(1), strict=False)
        )
        notes = [", ".join(str(marks[remark]) for remark in gain.remarks) for gain in gains]
        caption += "".join(f" ({mark}) {capital(remark)}." for remark, mark in marks.items())
    rows = [
        {noun.title(): gain.client, "Examples": f"{gain.examples:,.0f}" if gain.examples else ""}
        | {side.title(): shown(metric, value) for side, value in gain.means.items()}
        | {word.title(): gain.difference.shown(metric), "Note" if brief else "Verdict": note}
        for gain, note in zip(gains, notes, strict=True)
    ]
    return Table.of(caption, rows)


def _some(names: Sequence[str], noun: str) -> str:
    if noun == "site" and len(names) <= 4:
        return listed(names)
    return f"{len(names):,} {noun}{'s' * (len(names) > 1)}"


def _by_client(group: Group | None) -> dict[str, BySeed]:
    found: dict[str, BySeed] = {}
    for seed, run in group.runs.items() if group else ():
        for row in run.by_client:
            found.setdefault(row["client"], {})[seed] = row
    return found


def _order(name: str) -> tuple[int, str]:
    return int(name) if name.isascii() and name.isdecimal() else -1, name
