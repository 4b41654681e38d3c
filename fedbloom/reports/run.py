"""The report of one run, at its server or at a site."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedbloom.config import changed, portable
from fedbloom.references import is_instance
from fedbloom.reports.formats import Table, capital
from fedbloom.reports.page import Page
from fedbloom.runs import curves
from fedbloom.runs.folder import Row, title
from fedbloom.runs.progress import heading
from fedbloom.runs.scores import LEADS, column_of, metrics_in, shown, sign
from fedbloom.settings import SITES, Settings
from fedbloom.tasks.metrics import Tally

MOST_ROWS = 30
KEPT_BACK = "This is left out, since differential privacy keeps back what the clients' data holds."
_SIDES = {"test": "Test set", "client": "Held out at the clients", "validation": "Validation"}
_METRICS = ("accuracy", "macro-f1", "auroc", "rmse", "mae", "r2", "loss")


def stated(scores: Mapping[str, float]) -> str:
    """The main ones, as a part of a sentence."""
    names = [n for n in ("accuracy", "auroc", "rmse", "r2") if n in scores] or ["loss"]
    return " and ".join(f"{title(name)} {shown(name, scores[name])}" for name in names)


def against_guessing(tally: Tally, classes: Sequence[str]) -> list[str]:
    """A warning, if the model does no better than the answer that needs no model."""
    if "hits" in tally.sums and (count := tally.sums["true"].sum()):
        share = tally.sums["true"].max() / count
        gain = tally.sums["hits"].sum() / count - share
        chance = (share * (1 - share) / count) ** 0.5
        name = tally.class_names(classes)[int(tally.sums["true"].argmax())]
        guess = f"the commonest answer, {name!r}, which is right for {share:.1%}"
    elif "errors" in tally.sums and "r2" in (scores := tally.scores()):
        gain, chance, guess = scores["r2"], 1 / tally.count, "the mean of the labels"
    else:
        return []
    if gain <= 1e-12:
        return [f"The model is no better than {guess}."]
    return [f"Within chance, the model is no better than {guess}."] * bool(gain < 1.64 * chance)


def score_table(row: Row) -> Table:
    """Of a row of metrics.csv."""
    lines = [
        {"Examples": name}
        | {
            capital(title(m)): shown(m, row.get(column_of(side, m)))
            for m in (*_METRICS, *metrics_in(row, side))
        }
        for side, name in _SIDES.items()
        if row.get(column_of(side, "loss")) is not None
    ]
    untested = {"Examples": "Training", "Loss": shown("loss", row.get("train-loss"))}
    return Table.of(f"After round {row['round']}.", lines or [untested])


def class_table(tally: Tally | None, classes: Sequence[str]) -> Table | None:
    if not (tally and "hits" in tally.sums):
        return None
    names, *lines = tally.class_table(classes)
    rows = [dict(zip(names, line, strict=True)) for line in lines]
    caption = "Recall is the share of a class that was found, and precision that of right answers."
    if len(rows) > MOST_ROWS:
        caption = (
            f"The {MOST_ROWS} classes with the lowest F1. per-class.csv has all {len(rows):,}."
        )
        rows = sorted(rows, key=lambda row: (not row["examples"], row["f1"]))[:MOST_ROWS]
    return Table.of(caption, [_cells("class", row) for row in rows])


def client_table(rows: Sequence[Row]) -> Table | None:
    """`rows` are those of per-client.csv."""
    if not (lead := next((m for m in LEADS if rows and all(m in row for row in rows)), "")):
        return None
    caption = "On each client's held-out examples."
    if any(row.get("classes") == 1 for row in rows):
        caption += " Where those have one class there is no AUROC, and accuracy says little."
    if len(rows) > MOST_ROWS:
        rows = sorted(rows, key=lambda row: sign(lead) * row[lead])
        middle = shown(lead, statistics.median(row[lead] for row in rows))
        caption += (
            f" These are the 10 worst and the 10 best of {len(rows):,}, whose median "
            f"{title(lead)} is {middle}. per-client.csv has all."
        )
        rows = [*rows[:10], *rows[-10:]]
    return Table.of(caption, [_cells("client", row) for row in rows])


def _cells(key: str, row: Row) -> dict[str, str]:
    counts = {capital(n): f"{int(row[n]):,}" for n in ("examples", "classes") if n in row}
    names = [name for name in (*_METRICS, *row) if name not in (key, "examples", "classes")]
    scores = {capital(title(name)): shown(name, row.get(name)) for name in names}
    return {capital(key): row[key], **counts, **scores}


@dataclass(frozen=True)
class Report:
    settings: Settings
    finding: Sequence[str]
    history: Sequence[Row]
    account: Sequence[str]  # of how the data was read
    tally: Tally | None = None
    classes: Sequence[str] = ()
    by_client: Sequence[Row] = ()
    remarks: Sequence[str] = ()

    def at_server(self, folder: Path) -> Path:
        s, page = self.settings, Page(heading(self.settings), self.finding)
        if self.tally:
            page.section("Scores", score_table(self.history[-1]))
        hidden = s.secure_aggregation and s.fraction_evaluate
        masked = "Under secure aggregation, the server sees only the sum of the clients' scores."
        self._details(page, folder, masked if hidden else client_table(self.by_client))
        command: list[str | Path] = ["run", folder / "config.toml"]
        if s.dataset == SITES:
            command = ["deploy start SERVER_FOLDER --out NEW_FOLDER"]
        # An algorithm's arguments are among the settings.
        given = (thing for name, thing in s.objects.items() if name != "algorithm")
        page.repeating(command, portable(changed(s)), any(map(is_instance, given)))
        return page.write(folder)

    def at_site(self, folder: Path, name: str, home: Path) -> Path:
        page = Page(f"{name}: {heading(self.settings)}", self.finding)
        self._details(page, folder, None)
        page.repeating(["deploy start", home], portable(changed(self.settings)))
        return page.write(folder)

    def _details(self, page: Page, folder: Path, clients: Table | str | None) -> None:
        if any((panels := curves.of_run(self.history)).values()):
            page.section("By round", curves.pictures(panels))
        page.section("By client", clients)
        table, path = class_table(self.tally, self.classes), folder / "confusion.png"
        matrix = {"The confusion matrix": path.read_bytes()} if table and path.exists() else None
        page.section("By class", table, matrix)
        page.section("Remarks", *self.remarks)
        private = self.settings.private and self.account
        page.section("How the data was read", *([KEPT_BACK] if private else self.account))
