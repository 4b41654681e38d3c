"""Runs the rounds of a prepared folder, from its checkpoint to its end."""

import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from flwr.serverapp import Grid

from fedbloom.core.layout import Role
from fedbloom.core.quorum import Quorum
from fedbloom.core.round import Federation
from fedbloom.errors import DivergedError, QuorumError, RunFolderError
from fedbloom.experiment import Experiment
from fedbloom.runs import scores
from fedbloom.runs.checkpoint import Checkpoint
from fedbloom.runs.folder import MetricsFile, RunFolder
from fedbloom.runs.progress import Listener, heading
from fedbloom.server import divergence, preparation, sites
from fedbloom.server.evaluation import Evaluation
from fedbloom.server.nodes import Nodes
from fedbloom.server.training import Training


def simulated(folder: RunFolder, experiment: Experiment, nodes: Nodes, listener: Listener) -> None:
    with folder.locked("writer", patience=10):
        nodes.greet(experiment.workload.model_checksum())
        Rounds(folder, experiment, nodes, listener).run()


def at_sites(
    folder: RunFolder, grid: Grid, listener: Listener, ids: Mapping[str, sites.Member]
) -> None:
    with folder.locked("writer", patience=10):
        nodes = sites.Sites(grid, folder, ids, listener)
        if agreement := sites.agreed(folder):
            experiment = agreement.experiment(nodes.settings)
            nodes.rejoin()
        else:
            agreement, experiment = nodes.negotiate()
            preparation.begin(folder, experiment)
            folder.write(sites.FILE, agreement.model_dump_json(indent=1))
        Rounds(folder, experiment, nodes, listener).run()


class Rounds:
    def __init__(
        self, folder: RunFolder, experiment: Experiment, nodes: Nodes, listener: Listener
    ) -> None:
        self.folder, self.experiment, self.listener = folder, experiment, listener
        self.settings = experiment.settings
        method, workload = experiment.method, experiment.workload
        self.checkpoint = Checkpoint.load(folder.checkpoint)
        self.history = self.checkpoint.history
        if self.history:  # an engine that restarts has loaded the data anew
            preparation.check_unchanged(self.checkpoint.checksums, workload.checksums(), folder)
        self.checkpoint.rename(list(workload.exchanged()))
        quorum = Quorum(float(self.settings.quorum))
        self.federation = Federation(method.algorithm, quorum, self.note, workload.layout)
        self.checkpoint.restore(self.federation)
        self._kept = method.kept(self.checkpoint.server, bool(self.history))
        sizes, self.nodes = workload.train_sizes(), nodes
        self.training = Training(
            method, self.federation, nodes, sizes, cache(workload.patient_counts)
        )
        nodes.owns = self.federation.ledger.owns
        self.evaluation = Evaluation(workload, nodes, self.training.attackers, self.note)

    def note(self, text: str) -> None:
        self.listener({"note": text})
        with self._writing():
            self.folder.log(text)

    def run(self) -> None:
        from fedbloom.server import outputs  # matplotlib is slow to import

        folder, history, rounds = self.folder, self.history, self.settings.num_server_rounds
        going_on = f", from round {len(history)}" if history else ""
        text = f"{heading(self.settings)}{going_on}\nRun folder: {folder.path}"
        if idle := self.settings.idle():
            text += f"\nWithout effect on this run: {', '.join(idle)}."
        if account := [*self.experiment.workload.task.data_account]:
            self.listener({"account": account})
        self.listener({"start": text, "done": len(history), "rounds": rounds})
        for remark in (remarks := [*self._remarks()]):
            self.note(remark)
        with self._writing():
            (folder.path / "summary.json").unlink(missing_ok=True)
            table = MetricsFile(folder, history)
        try:
            with self._tensorboard() as board:
                while len(history) < rounds and not self._out_of_patience():
                    self._round(table)
                    for name in history[-1].keys() - {"round"} if board else ():
                        board.add_scalar(name, history[-1][name], len(history))
            if not any(row.get("clients", 1) for row in history):
                raise self.federation.quorum.failure or QuorumError("No round had a quorum.")
            divergence.check_end(history, self.experiment)
        except DivergedError as error:
            outputs.diverged(folder, self.checkpoint, self.experiment.workload, str(error))
            raise
        if self.evaluation.tally is None:  # killed after its last round: the tables are still due
            self.evaluation.run(len(history), self.checkpoint.model)
        with self._writing():
            summary = outputs.finish(folder, self.checkpoint, self.evaluation, remarks)
        self.nodes.finish(self.checkpoint.model, self.note)
        self.listener({"summary": summary})

    def _remarks(self) -> Iterator[str]:
        yield from (*self.experiment.method.remarks(), *self.evaluation.remarks())
        if attackers := self.training.attackers:
            yield f"The clients {attackers} attack by {self.settings.attack}, and are not scored."
        if own := self.federation.layout.named(Role.PERSONAL):
            modules = [*dict.fromkeys(name.rpartition(".")[0] or name for name in own)]
            more = f" and {len(modules) - 6} more" * (len(modules) > 6)
            yield f"Each client keeps its own {', '.join(map(repr, modules[:6]))}{more}."

    def _round(self, table: MetricsFile) -> None:
        started, s, checkpoint = time.perf_counter(), self.settings, self.checkpoint
        round_ = len(self.history) + 1
        checkpoint.model, row = self.training.run(round_, checkpoint.model)
        row = {"round": round_} | row
        if round_ == s.num_server_rounds or (s.evaluate_every and round_ % s.evaluate_every == 0):
            row |= self.evaluation.run(round_, checkpoint.model)
        divergence.check_round(row, self.history[0] if self.history else row, self.experiment)

        self.history.append(row)
        if s.patience and scores.best_round(self.history, bool(s.validation_share))[0] == round_:
            checkpoint.best = checkpoint.model
        checkpoint.store(self.federation)
        checkpoint.server |= self._kept
        row["seconds"] = round(time.perf_counter() - started, 4)
        with self._writing():
            checkpoint.save(self.folder.checkpoint)
            row["seconds"] = round(time.perf_counter() - started, 4)
            table.add_last(self.history)
        self.listener({"row": row})

    def _out_of_patience(self) -> bool:
        s = self.settings
        return 0 < s.patience <= scores.best_round(self.history, bool(s.validation_share))[1]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunFolderError(
                f"Cannot write to {self.folder.path}: {error.strerror or error}. The last "
                "checkpoint is whole."
            ) from error

    def _tensorboard(self) -> AbstractContextManager[Any]:
        if not self.settings.tensorboard:
            return nullcontext()
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(self.folder.path / "tensorboard", purge_step=len(self.history) + 1)
