"""What a run leaves in its folder besides the checkpoint, and the summary that it ends on."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torch import nn

from fedbloom import files
from fedbloom.clients.kept import Kept
from fedbloom.clients.state import DiskStore
from fedbloom.core.layout import Role
from fedbloom.core.wire import Model
from fedbloom.errors import legible
from fedbloom.models.personal import KEY
from fedbloom.runs.checkpoint import Checkpoint
from fedbloom.runs.folder import RunFolder, write_csv
from fedbloom.runs.progress import headline
from fedbloom.server import stopping
from fedbloom.server.evaluation import Evaluation
from fedbloom.settings import SITES, Settings
from fedbloom.tasks.metrics import Tally
from fedbloom.tasks.task import Task


def title(settings: Settings) -> str:
    data = settings.task or f"{Path(settings.dataset).name} with {settings.model}"
    return legible(f"{settings.algorithm} on {data}, {settings.num_clients:,} clients")


def finish(folder: RunFolder, checkpoint: Checkpoint, evaluation: Evaluation) -> str:
    from fedbloom.runs import plots  # matplotlib is slow to import

    workload, tally, note = evaluation.workload, evaluation.tally, evaluation.note
    history, settings, path = checkpoint.history, workload.settings, folder.path
    workload.save_model(path / "model.pt", checkpoint.model, workload.layout.named(Role.PERSONAL))
    if workload.own_models:
        _save_personal(folder, checkpoint.model, evaluation)
    given = (settings.objects.get(name) for name in ("model", "task"))
    if any(isinstance(thing, nn.Module | Task | partial) for thing in given):
        # The settings name its class, but not its arguments.
        folder.write("model.json", json.dumps(workload.options, indent=1))
    plots.curves(path / "curves.png", history, title(settings), note)
    classes, survey = workload.task.classes, workload.survey
    if not settings.private:  # it shows the clients' data without noise
        plots.partition(path / "partition.png", survey.sizes, survey.labels, classes, note)
    if tally and "hits" in tally.sums:
        write_csv(path / "per-class.csv", table := tally.class_table(classes))
        classes = [name for name, *_ in table[1:]]
        if "confusion" in tally.sums:
            plots.confusion(path / "confusion.png", tally.sums["confusion"], classes, note)

    seconds = sum(row["seconds"] for row in history)
    status = "stopped early" if len(history) < settings.num_server_rounds else "finished"
    how = "Finished" if status == "finished" else "Stopped early after"
    lines = [f"{how} {len(history)} rounds in {seconds:.1f} s: {headline(history[-1], True)}"]
    if tally and (verdict := _against_guessing(tally, classes)):
        lines.append(verdict)
    if checkpoint.best:
        workload.save_model(path / "best.pt", checkpoint.best)
        best = stopping.best_round(history)[0]
        lines.append(f"Best, in best.pt, was round {best}: {headline(history[best - 1], True)}")
    if failed := sum(row.get("failed", 0) for row in history):
        lines.append(f"A client was left out of a round {failed} time(s): see run.log.")
    mark(folder, status, checkpoint)
    return "\n".join([*lines, f"Run folder: {path}"])


def _save_personal(folder: RunFolder, model: Model, evaluation: Evaluation) -> None:
    """A file for each client that has trained, with what model.pt lacks. Sites keep theirs."""
    workload, states = evaluation.workload, folder.checkpoint.parent / "clients"
    at_sites = workload.settings.dataset == SITES
    if not (at_sites and workload.first_twin):  # that server's model is whole
        (folder.path / "personal").mkdir(exist_ok=True)
    shared = [name for name, role in workload.layout.roles.items() if role is not Role.PERSONAL]
    if workload.first_twin:
        shared = workload.layout.named(Role.FROZEN)
    for client, version in evaluation.nodes.owns.items() if not at_sites else ():
        path = folder.path / "personal" / f"{client}.pt"
        if own := Kept(DiskStore(states / str(client)), version).values.get(KEY):
            workload.save_model(path, {**model, **own}, shared)
        elif not path.exists():
            evaluation.note(f"Client {client} has lost its own model.")


def _against_guessing(tally: Tally, classes: Sequence[str]) -> str:
    """A warning, if the model does no better than the answer that needs no model."""
    if "hits" in tally.sums and (count := tally.sums["true"].sum()):
        share = tally.sums["true"].max() / count
        gain, chance = (
            tally.sums["hits"].sum() / count - share,
            (share * (1 - share) / count) ** 0.5,
        )
        name = classes[int(tally.sums["true"].argmax())]
        guess = f"the commonest answer, {name!r}, which is right for {share:.1%}"
    elif "errors" in tally.sums and "r2" in (scores := tally.scores()):
        gain, chance, guess = scores["r2"], 1 / tally.count, "the mean of the labels"
    else:
        return ""
    if gain <= 1e-12:
        return f"The model is no better than {guess}."
    return f"Within chance, the model is no better than {guess}." if gain < 1.64 * chance else ""


def mark(folder: RunFolder, status: str, checkpoint: Checkpoint) -> None:
    files.sync(folder.path / "metrics.csv")  # its last rows were only appended
    ended = {"status": status, "rounds": len(checkpoint.history), "checksums": checkpoint.checksums}
    folder.write("summary.json", json.dumps(ended) + "\n")
