"""What a site keeps of a finished run: the model, and its own scores. Nothing of it is sent."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fedbloom.config import to_toml
from fedbloom.core.wire import Model
from fedbloom.data import account
from fedbloom.node.loaded import Loaded
from fedbloom.reports import run
from fedbloom.runs.folder import Row, RunFolder, with_header, write_csv
from fedbloom.runs.scores import column_of
from fedbloom.tasks import batches
from fedbloom.tasks.metrics import Tally

_SCORES = "scores.jsonl"  # in the site's state of the run


def remember(state: Path, round_: int, scores: Mapping[str, float]) -> None:
    """For the curves of its report."""
    row = {"round": round_} | {column_of("client", name): value for name, value in scores.items()}
    with (state / _SCORES).open("a", encoding="utf-8") as file:
        file.write(f"\n{json.dumps(row)}")


def write(loaded: Loaded, state: Path, model: Model) -> Path:
    home, workload, client = loaded.site.home, loaded.experiment.workload, loaded.client
    dated = home / "results" / f"{time.strftime('%Y%m%d-%H%M%S')}-{state.name[:8]}"
    folder = RunFolder(next((home / "results").glob(f"*-{state.name[:8]}"), dated))
    folder.path.mkdir(parents=True, exist_ok=True)
    workload.save_model(folder.path / "model.pt", model)
    folder.write("config.toml", to_toml(workload.settings, folder.path))
    if schema := workload.task.data_schema:
        folder.write("data.json", schema.model_dump_json(indent=1))
    data, which = workload.held_out(client), "held out"
    if not batches.count(data):
        data, which = workload.train_data(client), "trained on"
    tally = workload.evaluate(data)
    scores = {"scored-on": which, "examples": tally.count, **tally.scores()}
    write_csv(folder.path / "scores.csv", with_header([scores]))
    if "hits" in tally.sums:
        write_csv(folder.path / "per-class.csv", tally.class_table(workload.task.classes))
    _report(loaded, tally, which, _history(state)).at_site(folder.path, loaded.site.name, home)
    return folder.path


def _report(loaded: Loaded, tally: Tally, which: str, history: list[Row]) -> run.Report:
    """It is for handing on, so it has no score that this site would not send."""
    s, classes = loaded.experiment.settings, loaded.experiment.workload.task.classes
    read = account.of_site(loaded.holdings(), loaded.counts).splitlines()
    if s.private:
        protected = f"Each {s.level} is protected by differential privacy"
        if s.level == "example":
            protected += f", and this site has spent epsilon {loaded.budget.spent():.3g} in all"
        kept = (
            "Its own scores have no noise, so they are only in scores.csv, which should stay here."
        )
        return run.Report(s, [f"This site has the model. {protected}.", kept], [], read)
    if which == "held out" and not loaded.counts.scored:
        few = (
            "It holds out fewer patients than min-examples, so their scores are only in scores.csv."
        )
        return run.Report(s, ["This site has the model.", few], [], read)
    finding = [
        f"At this site the model has {run.stated(tally.scores())}, on the {tally.count:,} examples "
        f"that it {which}.",
        *["It has seen those, so expect less on new ones."] * (which != "held out"),
        *["They have one class, so accuracy says little."] * (tally.row().get("classes") == 1),
        *run.against_guessing(tally, classes),
    ]
    return run.Report(s, finding, history, read, tally, classes)


def _history(state: Path) -> list[Row]:
    rows = {}
    for line in path.read_bytes().splitlines() if (path := state / _SCORES).exists() else ():
        with suppress(ValueError):  # a line that a kill cut short
            row = json.loads(line)
            rows[row["round"]] = row
    return [rows[round_] for round_ in sorted(rows)]
