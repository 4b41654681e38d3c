"""Runs the rounds of a prepared folder, from its checkpoint to its end."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from flwr.serverapp import Grid

from fedbloom import handover
from fedbloom.algorithms import strategy_for
from fedbloom.clients.tensors import as_numpy
from fedbloom.errors import DivergedError, QuorumError, RunFolderError, SettingsError
from fedbloom.runs.checkpoint import Checkpoint
from fedbloom.runs.folder import MetricsFile, Row, RunFolder
from fedbloom.runs.progress import Listener
from fedbloom.server import outputs, preparation, sites, snapshots, stopping
from fedbloom.server.evaluation import Evaluation
from fedbloom.server.nodes import Nodes
from fedbloom.server.privacy import PrivateTraining
from fedbloom.server.training import Training
from fedbloom.strategies.layout import Layout
from fedbloom.tasks import workload as workloads
from fedbloom.tasks.task import Task
from fedbloom.tasks.trial import trial
from fedbloom.tasks.workload import Workload


def run(folder: RunFolder, grid: Grid, listener: Listener) -> None:
    """A simulation."""
    with folder.locked("writer", patience=10):
        nodes = Nodes(grid, folder.settings(), str(folder.path))
        reports = nodes.greet()
        handover.receive()
        workload = workloads.load(nodes.settings)
        if {report.model_checksum for report in reports} != {workload.model_checksum()}:
            raise SettingsError(
                "A node builds another model than the server: other layers, or other frozen values."
            )
        if nodes.settings.secure_aggregation and len(nodes.idle()) < 2:
            raise SettingsError("secure-aggregation needs two or more nodes: set num-supernodes.")
        Experiment(folder, workload, nodes, listener, trial(workload)).run()


def run_at_sites(
    folder: RunFolder, grid: Grid, listener: Listener, node_ids: Mapping[str, int]
) -> None:
    """A deployment."""
    with folder.locked("writer", patience=10):
        nodes = sites.Sites(grid, folder, node_ids, lambda text: listener({"note": text}))
        if agreement := sites.agreed(folder):
            workload = agreement.workload(nodes.settings)
        else:
            agreement, workload = nodes.negotiate()
            preparation.check_workload(workload)
            preparation.describe(folder, workload)
            folder.write(sites.FILE, agreement.model_dump_json(indent=1))
        Experiment(folder, workload, nodes, listener, trial_loss=0.0).run()


class Experiment:
    def __init__(
        self,
        folder: RunFolder,
        workload: Workload,
        nodes: Nodes,
        listener: Listener,
        trial_loss: float,
    ) -> None:
        self.folder, self.workload, self.listener = folder, workload, listener
        self.settings, self.trial_loss = workload.settings, trial_loss
        sent, found = workload.exchanged(), preparation.checksums(workload)
        if folder.checkpoint.exists():
            self.checkpoint = Checkpoint.load(folder.checkpoint)
            preparation.check_unchanged(self.checkpoint, found, folder)
        else:
            model = {name: as_numpy(tensor).copy() for name, tensor in sent.items()}
            self.checkpoint = Checkpoint(self.settings.values(), found, model)
        self.history = self.checkpoint.history

        layout = Layout(workload.trainable())
        self.strategy = strategy_for(self.settings)
        snapshots.restore(self.strategy, self.checkpoint, layout)
        sizes = workload.survey.sizes
        held_out = workload.held_out_size(sizes)
        kind = PrivateTraining if self.settings.private else Training
        self.training = kind(self.strategy, nodes, layout, sizes - held_out, self.note)
        self.evaluation = Evaluation(workload, nodes, held_out, self.note)

    def note(self, text: str) -> None:
        self.listener({"note": text})
        with self._writing():
            self.folder.log(text)

    def run(self) -> None:
        folder, history, rounds = self.folder, self.history, self.settings.num_server_rounds
        going_on = f", from round {len(history)}" if history else ""
        text = f"{outputs.title(self.settings)}{going_on}\nRun folder: {folder.path}"
        if idle := self.settings.idle():
            text += f"\nWithout effect on this run: {', '.join(idle)}."
        self.listener({"start": text, "done": len(history), "rounds": rounds})
        with self._writing():
            (folder.path / "summary.json").unlink(missing_ok=True)
            if not history:
                self.checkpoint.save(folder.checkpoint)
            table = MetricsFile(folder, history)
        try:
            with self._tensorboard() as board:
                while len(history) < rounds and not self._out_of_patience():
                    self._round(table)
                    board(history[-1])
            if not any(row.get("clients", 1) for row in history):
                raise self.strategy.quorum.failure or QuorumError("No round had a quorum.")
        except DivergedError:
            outputs.mark(folder, "diverged", len(history))
            raise
        if self.evaluation.tally is None:  # killed after its last round: the tables are still due
            self.evaluation.run(len(history), self.checkpoint.model)
        with self._writing():
            summary = outputs.finish(
                folder, self.workload, self.checkpoint, self.evaluation.tally, self.note
            )
        self.listener({"summary": summary})

    def _round(self, table: MetricsFile) -> None:
        started, s, checkpoint = time.perf_counter(), self.settings, self.checkpoint
        round_ = len(self.history) + 1
        arrays, row = self.training.run(round_, list(checkpoint.model.values()))
        row, checkpoint.model = (
            {"round": round_} | row,
            dict(zip(checkpoint.model, arrays, strict=True)),
        )
        if round_ == s.num_server_rounds or (s.evaluate_every and round_ % s.evaluate_every == 0):
            row |= self.evaluation.run(round_, checkpoint.model)
        first = self.history[0] if self.history else row
        stopping.check_losses(
            row, first, self.trial_loss, type(self.workload.task).loss is Task.loss
        )

        self.history.append(row)
        if s.patience and stopping.best_round(self.history)[0] == round_:
            checkpoint.best = checkpoint.model
        snapshots.store(self.strategy, checkpoint)
        row["seconds"] = round(time.perf_counter() - started, 4)
        with self._writing():
            checkpoint.save(self.folder.checkpoint)
            row["seconds"] = round(time.perf_counter() - started, 4)
            table.add_last(self.history)
        self.listener({"row": row})

    def _out_of_patience(self) -> bool:
        return 0 < self.settings.patience <= stopping.best_round(self.history)[1]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunFolderError(
                f"Cannot write to {self.folder.path}: {error.strerror or error}. The last "
                "checkpoint is whole."
            ) from error

    @contextmanager
    def _tensorboard(self) -> Iterator[Callable[[Row], None]]:
        if not self.settings.tensorboard:
            yield lambda _: None
            return
        from torch.utils.tensorboard import SummaryWriter

        def write(row: Row) -> None:
            for name in row.keys() - {"round"}:
                writer.add_scalar(name, row[name], row["round"])

        with SummaryWriter(
            self.folder.path / "tensorboard", purge_step=len(self.history) + 1
        ) as writer:
            yield write
