"""What a comparison's runs came to, and the choice among each grid's."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from fedbloom.comparison.variants import Variant, spelt
from fedbloom.errors import SettingsError
from fedbloom.runs.folder import Row, RunFolder
from fedbloom.runs.scores import LEADS, best_round, column_of, series, sign
from fedbloom.tasks.workload import Workload


@dataclass(frozen=True)
class Outcome:
    history: Sequence[Row] = ()
    diverged: bool = False
    by_client: Sequence[Row] = ()
    by_class: Mapping[str, Sequence[Row]] = field(default_factory=dict)  # of each side
    # What is known before it trains:
    patient: bool = False  # whether its result is best.pt
    test_checksum: int = 0
    account: Sequence[str] = ()
    named: bool = False  # whether the data names its clients
    dealt: bool = False  # whether the seed deals the examples to them
    silent: Sequence[str] = ()  # those that hold out too few to tell their scores

    @classmethod
    def before(cls, workload: Workload) -> Self:
        s, survey, names = workload.settings, workload.survey, workload.client_names
        return cls(
            patient=bool(s.patience),
            test_checksum=survey.test_checksum,
            account=workload.account(),
            named=bool(names),
            dealt=not (names or s.task),
            silent=workload.silent() if s.fraction_evaluate else (),
        )

    def after(self, folder: RunFolder) -> Self:
        diverged = folder.diverged()
        history = folder.history()

        def rows(name: str, key: str) -> list[Row]:
            return folder.rows(name, key) if (folder.path / name).exists() and not diverged else []

        sides = ["test", "client"] if series(history, "test-loss") else ["client"]
        names = ("per-class.csv", "per-class-at-clients.csv")
        classes = {side: rows(name, "class") for side, name in zip(sides, names, strict=False)}
        clients = rows("per-client.csv", "client")
        return replace(
            self, history=history, diverged=diverged, by_client=clients, by_class=classes
        )

    @property
    def validated(self) -> bool:
        return bool(self.curve("validation", "loss"))

    def curve(self, side: str, metric: str) -> dict[int, float]:
        return {} if self.diverged else series(self.history, column_of(side, metric))

    def best(self, side: str, metric: str) -> float | None:
        """In the round that validated best. Without validation it is the peak, which flatters."""
        curve = self.curve(side, metric)
        if self.validated:
            return curve.get(best_round(self.history, True)[0])
        return max(curve.values(), key=lambda value: sign(metric) * value, default=None)

    def final(self, side: str, metric: str) -> float | None:
        return curve[max(curve)] if (curve := self.curve(side, metric)) else None

    def result(self, side: str, metric: str) -> float | None:
        """Of the model that the run stands by."""
        return (self.best if self.patient and self.validated else self.final)(side, metric)

    @property
    def scored(self) -> list[str]:
        """The clients of its last evaluation."""
        return [row["client"] for row in self.by_client]

    def overfits(self) -> bool:
        """Whether its loss on held-out examples ends well above its lowest."""
        losses = [*self.curve("client", "loss").values()]
        return bool(losses) and losses[-1] > 1.25 * min(losses) > 0

    def learnt(self, side: str) -> bool:
        """Whether it ever beat the commonest answer by more than the best of many tries might."""
        counts = [row["examples"] for row in self.by_class.get(side, ())]
        guess = max(counts) / sum(counts) if sum(counts) else 0
        chance = 3 * math.sqrt(guess * (1 - guess) / (sum(counts) or 1))
        return max(self.curve(side, "accuracy").values(), default=0) > guess + chance


@dataclass
class Group:
    """A row of the table: an algorithm, at one value of each swept setting."""

    grid: dict[Variant, dict[int, Outcome]] = field(default_factory=dict)  # each by seed
    chosen: dict[int, Variant] = field(default_factory=dict)  # by seed

    @property
    def first(self) -> Variant:
        return next(iter(self.grid))

    @property
    def name(self) -> str:
        return self.first.group

    @property
    def runs(self) -> dict[int, Outcome]:
        return {seed: self.grid[variant][seed] for seed, variant in self.chosen.items()}

    @property
    def sound(self) -> dict[int, Outcome]:
        return {seed: run for seed, run in self.runs.items() if not run.diverged}

    @property
    def choice(self) -> str:
        points = Counter(spelt(self.chosen[seed].tried) for seed in self.sound).most_common()
        if len(points) == 1:
            return points[0][0]
        return "; ".join(f"{point} ({count} of {len(self.chosen)})" for point, count in points)

    def choose(self, together: bool) -> None:
        """For all seeds `together`, or for each by its own validation examples."""
        seeds, lead = [*self.grid[self.first]], lead_of(self.everything, "validation")
        if len(self.grid) > 1 and not all(run.diverged or run.validated for run in self.everything):
            raise SettingsError(
                f"{self.name} has runs without validation scores: see their run.log."
            )

        def merit(runs: Sequence[Outcome]) -> list[float]:
            """Fewer divergences, then the better score, then the lower loss."""
            means = {m: mean([run.result("validation", m) for run in runs]) for m in (lead, "loss")}
            signed = (-math.inf if x is None else sign(m) * x for m, x in means.items())
            return [-sum(run.diverged for run in runs), *signed]

        for seed in seeds:
            voters = seeds if together else [seed]
            merits = {v: merit([runs[s] for s in voters]) for v, runs in self.grid.items()}
            self.chosen[seed] = max(merits, key=merits.__getitem__)

    @property
    def everything(self) -> list[Outcome]:
        return [run for runs in self.grid.values() for run in runs.values()]

    def meets(self, other: "Group") -> bool:
        """Whether they are scored on the same examples, and agree in what both have swept."""
        ours, theirs = self.first, other.first
        agree = all(theirs.swept.get(name, value) == value for name, value in ours.swept.items())
        return agree and ours.split == theirs.split


def groups_of(outcomes: Mapping[tuple[Variant, int], Outcome], side: str) -> list[Group]:
    """Where each seed has its own split, one seed's validation examples are another's reported
    ones. Seeds therefore choose together only if they report on nothing but one test set.
    """
    groups: dict[str, Group] = {}
    patient = any(run.patient for run in outcomes.values())  # a best round meets only best rounds
    for (variant, seed), run in outcomes.items():
        runs = groups.setdefault(variant.group, Group()).grid.setdefault(variant, {})
        runs[seed] = replace(run, patient=patient)
    for group in groups.values():
        at_clients = side == "client" or group.first.settings.fraction_evaluate
        group.choose(not at_clients and len({run.test_checksum for run in group.everything}) == 1)
    return [*groups.values()]


def lead_of(runs: Sequence[Outcome], side: str) -> str:
    return next((m for m in LEADS if any(run.curve(side, m) for run in runs)), LEADS[0])


def mean(values: Sequence[float | None]) -> float | None:
    """Of those that were measured."""
    known = [value for value in values if value is not None and not math.isnan(value)]
    return statistics.fmean(known) if known else None
