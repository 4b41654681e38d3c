"""What a run leaves in its folder besides the checkpoint, and the summary that it ends on."""

import json
from collections.abc import Sequence
from functools import partial

from torch import nn

from fedbloom import files
from fedbloom.clients.kept import Kept
from fedbloom.clients.state import DiskStore
from fedbloom.core.layout import Role
from fedbloom.core.wire import Model
from fedbloom.models.personal import KEY
from fedbloom.reports import run
from fedbloom.runs import curves, plots
from fedbloom.runs.checkpoint import Checkpoint
from fedbloom.runs.folder import Row, RunFolder, with_header, write_csv
from fedbloom.runs.progress import heading, headline
from fedbloom.runs.scores import best_round
from fedbloom.server.evaluation import Evaluation
from fedbloom.settings import SITES
from fedbloom.tasks.task import Task
from fedbloom.tasks.workload import Workload


def finish(
    folder: RunFolder, checkpoint: Checkpoint, evaluation: Evaluation, remarks: Sequence[str]
) -> str:
    workload, tally, history = evaluation.workload, evaluation.tally, checkpoint.history
    settings, task = workload.settings, workload.task
    _save_models(folder, checkpoint, evaluation)
    _plot(folder, history, evaluation)
    beside = evaluation.tested and evaluation.held
    for name, counts in (("per-class.csv", tally), ("per-class-at-clients.csv", beside)):
        if counts and "hits" in counts.sums:
            write_csv(folder.path / name, counts.class_table(task.classes))
    names = workload.client_names
    by_client = [
        {"client": names[client] if names else str(client)} | row
        for client, row in sorted(evaluation.by_client.items())
    ]
    if by_client:
        write_csv(folder.path / "per-client.csv", with_header(by_client))

    said = run.against_guessing(tally, task.classes) if tally else []
    if checkpoint.best:
        best = best_round(history, bool(settings.validation_share))[0]
        said.append(f"Best, in best.pt, was round {best}: {headline(history[best - 1], True)}")
    if failed := sum(row.get("failed", 0) for row in history):
        said.append(f"A client was left out of a round {failed} time(s): see run.log.")
    if lacking := evaluation.unscored:
        some = ", ".join(map(evaluation.nodes.name, lacking[:8]))
        said.append(f"The last scores at the clients lack {len(lacking)} of them: {some}.")
    finding = [*_finding(history, evaluation), *said]
    report = run.Report(
        settings, finding, history, workload.account(), tally, task.classes, by_client, remarks
    )
    page = report.at_server(folder.path)

    status = "stopped early" if len(history) < settings.num_server_rounds else "finished"
    mark(folder, status, checkpoint)
    how = "Finished" if status == "finished" else "Stopped early after"
    seconds = sum(row["seconds"] for row in history)
    first = f"{how} {len(history)} rounds in {seconds:.1f} s: {headline(history[-1], True)}"
    return "\n".join([first, *said, f"Report: {page}"])


def diverged(folder: RunFolder, checkpoint: Checkpoint, workload: Workload, why: str) -> None:
    report = run.Report(workload.settings, [why], checkpoint.history, workload.account())
    report.at_server(folder.path)
    mark(folder, "diverged", checkpoint)


def _finding(history: Sequence[Row], evaluation: Evaluation) -> list[str]:
    s, tally, last = evaluation.workload.settings, evaluation.tally, history[-1]
    after = f"After {len(history)} round{'s' * (len(history) > 1)}"
    text = f"{after} there is no score, since no examples were held out for one."
    if tally:
        where = "of the test set" if "test-loss" in last else "that the clients held out"
        who = "the clients' own models have" if evaluation.workload.own_models else "the model has"
        text = (
            f"{after} {who} {run.stated(tally.scores())}, on the {tally.count:,} examples {where}."
        )
    if not s.private:
        return [text]
    spent = f"epsilon {last['epsilon']:.3g} and delta {s.dp_delta:g}"
    return [text, f"Each {s.level} is protected by differential privacy, at {spent}."]


def _plot(folder: RunFolder, history: Sequence[Row], evaluation: Evaluation) -> None:
    workload, tally = evaluation.workload, evaluation.tally
    note, path = evaluation.note, folder.path
    classes, survey = workload.task.classes, workload.survey
    curves.save(path / "curves.png", curves.of_run(history), note, heading(workload.settings))
    if not workload.settings.private:  # it shows the clients' data without noise
        plots.partition(path / "partition.png", survey.sizes, survey.labels, classes, note)
    if tally and "confusion" in tally.sums:
        names = tally.class_names(classes)
        plots.confusion(path / "confusion.png", tally.sums["confusion"], names, note)


def _save_models(folder: RunFolder, checkpoint: Checkpoint, evaluation: Evaluation) -> None:
    workload, path = evaluation.workload, folder.path
    if checkpoint.best:
        workload.save_model(path / "best.pt", checkpoint.best)
    workload.save_model(path / "model.pt", checkpoint.model, workload.layout.named(Role.PERSONAL))
    if workload.own_models:
        _save_personal(folder, checkpoint.model, evaluation)
    given = (workload.settings.objects.get(name) for name in ("model", "task"))
    if any(isinstance(thing, nn.Module | Task | partial) for thing in given):
        # The settings name its class, but not its arguments.
        folder.write("model.json", json.dumps(workload.options, indent=1))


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


def mark(folder: RunFolder, status: str, checkpoint: Checkpoint) -> None:
    files.sync(folder.path / "metrics.csv")  # its last rows were only appended
    ended = {"status": status, "rounds": len(checkpoint.history), "checksums": checkpoint.checksums}
    folder.write("summary.json", json.dumps(ended) + "\n")
