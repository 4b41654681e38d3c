"""All that a comparison writes beside its runs, and the `Comparison` that Python gets."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from fedbloom import files
from fedbloom.comparison import findings
from fedbloom.comparison.gains import Gains
from fedbloom.comparison.outcomes import Group, Outcome, mean
from fedbloom.comparison.summary import Summary
from fedbloom.config import portable
from fedbloom.errors import legible, printable
from fedbloom.references import AN_OBJECT
from fedbloom.reports import page, run
from fedbloom.reports.formats import Table, capital, for_markdown
from fedbloom.runs import curves
from fedbloom.runs.figures import Warn
from fedbloom.runs.folder import Row, csv_text, title, with_header, write_csv
from fedbloom.runs.scores import shown, sign

# summary.toml is written first and put away last, so what stands beside it is that comparison's.
_FILES = (
    *("summary.csv", "summary.md", "summary.tex", "per-client.csv", "gains.csv", "tuning.csv"),
    *("compare.png", "compare.pdf", "report.html", "summary.toml"),
)
_MOST_COLUMNS = 10
_INTERVALS = (
    "A seed draws the held-out examples and the training. More seeds narrow an interval, but they "
    "draw from the same data: it does not cover how new examples would differ."
)


@dataclass(frozen=True, repr=False)
class Comparison:
    table: list[Row]  # the rows of summary.csv
    per_client: list[Row]  # of per-client.csv
    gains: list[Row]  # of gains.csv
    tuning: list[Row]  # of tuning.csv
    finding: list[str]
    folder: Path
    _tables: list[Table] = field(default_factory=list)
    _panels: curves.Panels = field(default_factory=dict)

    def __repr__(self) -> str:
        tables = "\n".join(table.text() for table in self._tables)
        said = "\n".join(map(printable, self.finding))
        return f"{tables}\n{said}\nReport: {legible(str(self.folder / 'report.html'))}"

    def _repr_html_(self) -> str:
        tables = "".join(table.html() for table in self._tables)
        pictures = page.pictures_html(curves.pictures(self._panels))
        return page.paragraphs_html(self.finding) + tables + pictures


def write(out: Path, asked: Mapping[str, Any], summary: Summary, warn: Warn) -> Comparison:
    """`asked` is the comparison as a file would have it."""
    groups, runs = summary.groups, [r for group in summary.groups for r in group.runs.values()]
    noun = "site" if any(outcome.named for outcome in runs) else "client"
    gains = Gains(groups, summary.metric, sorted({name for r in runs for name in r.silent}))
    finding = _finding(summary, gains, noun)
    per_client = [
        {"algorithm": group.name, "seed": seed, **row}
        for group in groups
        for seed, outcome in group.runs.items()
        for row in outcome.by_client
    ]
    rows = {"summary.csv": summary.rows, "per-client.csv": per_client}
    rows |= {"gains.csv": [gain.row() for gain in gains.all], "tuning.csv": summary.tuning()}
    described = legible(tomli_w.dumps(asked))
    if kept := _put_away(
        out, {"summary.toml": described, "summary.csv": csv_text(with_header(summary.rows))}
    ):
        warn(f"The summary of an earlier comparison is now in {kept}.")
    files.write(out / "summary.toml", described)
    for name in (name for name in rows if rows[name]):
        write_csv(out / name, with_header(rows[name]))

    by_site, choices = gains.tables(noun), [*filter(None, [findings.choices(summary)])]
    tables = [findings.table(summary), *choices, *by_site]
    texts = [
        *(table.text(for_markdown) for table in tables),
        *(f"{for_markdown(x)}\n" for x in finding),
    ]
    files.write(out / "summary.md", "\n".join(texts))
    for_paper = [findings.table(summary, brief=True), *choices, *gains.tables(noun, brief=True)]
    files.write(out / "summary.tex", "\n".join(table.latex() for table in for_paper))
    panels = curves.of_groups(_histories(groups), [summary.side])
    for name in ("compare.png", "compare.pdf"):
        curves.save(out / name, panels, warn)

    report = _page(summary, finding, noun, tables[0], choices, by_site, panels)
    report.repeating(["compare", out / "summary.toml"], portable(asked), AN_OBJECT in described)
    report.write(out)
    return Comparison(
        summary.rows,
        per_client,
        rows["gains.csv"],
        rows["tuning.csv"],
        finding,
        out,
        tables,
        panels,
    )


def _finding(summary: Summary, gains: Gains, noun: str) -> list[str]:
    groups, said = summary.groups, gains.finding(noun) + findings.finding(summary)
    if gains.all and any(outcome.dealt for group in groups for outcome in group.runs.values()):
        said.append("Each seed deals the examples anew, so a client is not the same in each.")
    if (count := sum(len(g.everything) for g in groups if g.first.settings.private)) > 1:
        said.append(f"Epsilon is that of one run. {count} ran on this data, each spending its own.")
    return said


def _page(
    summary: Summary,
    finding: list[str],
    noun: str,
    results: Table,
    choices: Sequence[Table],
    by_site: Sequence[Table],
    panels: curves.Panels,
) -> page.Page:
    groups = summary.groups
    report = page.Page(_heading(groups, by_site), finding)
    report.section(f"Does each {noun} gain?", *by_site, _INTERVALS if by_site else None)
    report.section("Results", results)
    report.section("Chosen settings", *choices)
    report.section("By round", curves.pictures(panels), _bands(groups))
    by_client = _across(groups, lambda r: r.by_client, "client", summary.metric, noun)
    report.section(f"By {noun}", by_client)
    by_class = _across(
        groups, lambda r: r.by_class.get(summary.side, ()), "class", "recall", "class"
    )
    report.section("By class", by_class)
    private = any(group.first.settings.private for group in groups)
    report.section("How the data was read", *_account(groups[0], private))
    return report


def _put_away(out: Path, new: Mapping[str, str]) -> Path | None:
    """Moves the files of another comparison into a folder of their own."""
    if not (found := [out / name for name in _FILES if (out / name).exists()]):
        return None
    old = {
        path.name: path.read_bytes().decode("utf-8-sig", "replace")
        for path in found
        if path.name in new
    }
    if "summary.toml" in old and old.items() <= new.items():
        return None
    folder = next(p for i in itertools.count(1) if not (p := out / "earlier" / str(i)).exists())
    folder.mkdir(parents=True)
    for path in found:
        path.rename(folder / path.name)
    files.sync(folder, folder.parent, out)
    return folder


def _heading(groups: Sequence[Group], by_site: Sequence[Table]) -> str:
    settings = groups[0].first.settings
    data = settings.task or Path(settings.dataset).name
    return f"Does federating pay on {data}?" if by_site else f"A comparison on {data}"


def _histories(groups: Sequence[Group]) -> dict[str, list[Sequence[Row]]]:
    return {
        curves.with_losses(group.name, len(group.runs) - len(group.sound)): [
            outcome.history for outcome in group.sound.values()
        ]
        for group in groups
    }


def _bands(groups: Sequence[Group]) -> str | None:
    if len(groups[0].runs) == 1:
        return None
    uneven = any(len({len(r.history) for r in group.sound.values()}) > 1 for group in groups)
    stopped = " A run that has stopped keeps its last value." * uneven
    return f"A line is the mean over seeds, in a band of one deviation.{stopped}"


def _account(group: Group, private: bool) -> list[str]:
    seed, outcome = next(iter(group.runs.items()))
    if not outcome.account:
        return []
    return [run.KEPT_BACK] if private else [f"For {group.name} with seed {seed}:", *outcome.account]


def _across(
    groups: Sequence[Group],
    rows: Callable[[Outcome], Sequence[Row]],
    key: str,
    metric: str,
    noun: str,
) -> Table | None:
    """A row for each group, and a column for each client or class."""
    found: dict[str, dict[str, list[float | None]]] = {}
    for group in groups:
        for row in (row for r in group.runs.values() for row in rows(r) if row["examples"]):
            found.setdefault(row[key], {}).setdefault(group.name, []).append(row.get(metric))
    if not found:
        return None
    means = {
        name: {group: mean(values) for group, values in own.items()} for name, own in found.items()
    }
    names, caption = (
        [*means],
        f"{capital(title(metric))} by {noun} after the last round, as the mean over seeds.",
    )
    if len(names) > _MOST_COLUMNS:
        caption += f" These are the {_MOST_COLUMNS} hardest of {len(names):,}."
        names.sort(key=lambda name: sign(metric) * (mean([*means[name].values()]) or 0))
        del names[_MOST_COLUMNS:]
    cells = [[g.name, *(shown(metric, means[name].get(g.name)) for name in names)] for g in groups]
    return Table(caption, ["Run", *names], cells)
