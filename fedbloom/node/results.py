"""What a site keeps of a finished run: the model, and its own scores. Nothing of it is sent."""

import time
from pathlib import Path

from fedbloom.config import to_toml
from fedbloom.core.wire import Model
from fedbloom.runs.folder import RunFolder, write_csv
from fedbloom.tasks import batches
from fedbloom.tasks.workload import Workload


def write(home: Path, run: str, workload: Workload, model: Model, client: int) -> Path:
    dated = home / "results" / f"{time.strftime('%Y%m%d-%H%M%S')}-{run[:8]}"
    folder = RunFolder(next((home / "results").glob(f"*-{run[:8]}"), dated))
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
    write_csv(folder.path / "scores.csv", [scores, scores.values()])
    if "hits" in tally.sums:
        write_csv(folder.path / "per-class.csv", tally.class_table(workload.task.classes))
    return folder.path
